"""Dividing a passage into terms, which are what the Gopher and FineWeb rules call words.

Their thresholds were set with spaCy, to which a punctuation mark is a word too. So this follows its
rules in outline. A mark at either end of a word is split off, and one inside it only sometimes:

    ( well - known ) os.path , 3.14 ... and / or      each space here is a border between terms
"""

import numpy as np

from corpusmill._base.arrays import Ints
from corpusmill._curate.atoms import (
    AFTER_SPACE,
    ALPHABETIC,
    BLANK,
    DIGITS,
    LAST_CODE,
    LETTERS,
    SYMBOL,
    UNSPACED,
    WORD,
    Atoms,
)
from corpusmill._curate.passages import Passage, mixed
from corpusmill._store.table import Bools


def symbol_set(symbols: str) -> Bools:
    """Make a table that tells for a code point whether it is one of these."""
    table = np.zeros(LAST_CODE + 1, bool)
    table[list(map(ord, symbols))] = True
    return table


def ink_of(atoms: Atoms) -> Ints:
    """Count the characters of words or symbols, without the white space before them."""
    return np.asarray(atoms["characters"].astype(np.int64) - atoms["blanks"])


_STICKS_BEFORE = symbol_set("-./@\\^|~+")  # These stay with the word that they come before,
_STICKS_AFTER = symbol_set("-/@\\^|~+=$")  # and these with the word that they follow.
_SPLITS_WORDS = symbol_set("-–—~:<>=/")  # These are split off before a letter,
_SPLITS_NUMBERS = symbol_set("-+*^")  # and these between digits.
_APOSTROPHES = symbol_set("'’")
_ALWAYS_SPLITS = symbol_set("…，。、！？；：（）「」『』《》")


def term_starts(passage: Passage) -> Ints:
    """Return the atom at which each term starts."""
    flags = passage.flags
    touches = np.zeros(len(flags) + 1, bool)  # No white space lies before the atom.
    touches[1:-1] = (flags[1:] & (AFTER_SPACE | BLANK) == 0) & (flags[:-1] & BLANK == 0)
    touches[passage.atom_borders] = False
    is_word = flags & WORD > 0
    continues = touches.copy()
    continues[1:-1] &= is_word[1:] & is_word[:-1]
    _split_unspaced(passage, continues)
    _join_symbols(passage, touches, continues)
    return np.flatnonzero((flags & BLANK == 0) & ~continues[:-1])


def _split_unspaced(passage: Passage, continues: Bools) -> None:
    """Without a dictionary, words are stood in for: half of all Han characters end one.

    In Thai a quarter of the letters do. The letter decides, so a phrase is always split alike.
    """
    letters = np.flatnonzero(passage.flags & UNSPACED)
    draws = mixed(passage.atoms["hash"][letters]) >> np.uint64(62)
    limits = np.where(passage.flags[letters] & ALPHABETIC, 1, 2)
    continues[letters[draws < limits] + 1] = False


def _join_symbols(passage: Passage, touches: Bools, continues: Bools) -> None:
    flags = passage.flags
    symbols = np.flatnonzero(flags & SYMBOL > 0)
    atoms = passage.atoms.take(symbols)
    codes = atoms["symbol"].astype(np.intp)
    if not passage.table.keeps_spaces:  # WordPiece has forgotten which marks lay inside words.
        inner = symbols[_APOSTROPHES[codes]]
        inner = inner[(inner > 0) & (inner + 1 < len(flags))]
        inner = inner[(flags[inner - 1] & flags[inner + 1] & LETTERS) > 0]
        continues[inner] = continues[inner + 1] = True
        continues[passage.atom_borders] = False
        return
    follows_symbol = touches[symbols] & (flags[symbols - 1] & SYMBOL > 0)
    is_same_again = follows_symbol & (codes == np.roll(codes, 1))
    run_borders = np.append(np.flatnonzero(~follows_symbol), len(symbols))
    firsts, stops = symbols[run_borders[:-1]], symbols[run_borders[1:] - 1] + 1
    # Each symbol gets the kinds of atom that touch its run of symbols on either side.
    sizes = np.diff(run_borders)
    left = np.repeat(flags[firsts - 1] * touches[firsts], sizes) & WORD
    right = np.repeat(flags.take(stops, mode="clip") * touches[stops], sizes) & WORD
    is_last = np.append(~follows_symbol[1:], True)[: len(symbols)]
    is_alone = ~follows_symbol & is_last

    splits = _ALWAYS_SPLITS[codes]
    splits |= (codes == ord(".")) & (ink_of(atoms) > 1)
    splits |= is_alone & (right == LETTERS) & _SPLITS_WORDS[codes]
    splits |= is_alone & (left & right == LETTERS) & (codes == ord(","))
    splits |= is_alone & (left & right == DIGITS) & _SPLITS_NUMBERS[codes]
    is_inner = (left > 0) & (right > 0) & ~splits
    sticks_before = (left == 0) & _STICKS_BEFORE[codes]
    sticks_after = (right == 0) & _STICKS_AFTER[codes]
    continues[symbols[is_inner | sticks_after | is_same_again]] = True
    continues[symbols[is_inner | sticks_before] + 1] = True
    continues &= touches
