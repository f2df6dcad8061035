"""Splitting stored ids into atoms, which make words out of tokens without decoding any text.

An atom is a part of one token that is all of one kind, with the spaces before it. A table gives
each token's atoms, so that those of a whole passage are one look-up:

    tokens    " Anka"    "ra"    "'ya"        "...\\n"
    atoms     " Anka"    "ra"    "'"  "ya"    "..."  "\\n"

Each atom has a polynomial hash of its letters, in which case and accents do not count. Those
hashes combine, so a word has the same hash however the tokenizer has cut it.
"""

import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._base.hashing import scrambled, seed_of
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._tokenize.tokenizer import Tokenizer

Hashes = NDArray[np.uint64]

# An atom is of one of these kinds. A letter of a script without spaces is an atom by itself.
LETTERS, DIGITS, UNSPACED, SYMBOL, SPACES, NEWLINES = (1 << bit for bit in range(6))
WORD = LETTERS | DIGITS | UNSPACED
BLANK = SPACES | NEWLINES
AFTER_SPACE = 1 << 6  # The atom starts with white space.
ALPHABETIC = 1 << 7  # It is an unspaced letter that stands for a sound, and not for a syllable.

_HAN_AND_KANA = re.compile(
    "[\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af]"
)
_THAI_LAO_BURMESE_AND_KHMER = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
_VARIATION_SELECTORS = range(0xFE00, 0xFE10)
_ACCENTS = dict.fromkeys(range(0x300, 0x370)) | {ord("ı"): "i"}
_BASE = 0x9E3779B97F4A7C15
_MODULUS = 1 << 64
_INVERSE_BASE = pow(_BASE, -1, _MODULUS)
_MAX_JOINED = 1 << 17  # The table forgets its split characters when it has so many.


class RunningHash:
    """The polynomial hash of any run of items, from each item's hash and the base to its length."""

    def __init__(self, hashes: Hashes, powers: Hashes, inverses: Hashes) -> None:
        self.powers, self.inverses = _running(np.multiply, powers), _running(np.multiply, inverses)
        self.sums = _running(np.add, hashes * self.powers[:-1])

    def of(self, starts: Ints, stops: Ints) -> Hashes:
        return (self.sums.take(stops) - self.sums.take(starts)) * self.inverses.take(starts)


def _running(operation: np.ufunc, values: Hashes) -> Hashes:
    """Accumulate from the operation's identity on, so that there is one more result than values."""
    results = np.empty(len(values) + 1, np.uint64)
    results[0] = operation.identity
    operation.accumulate(values, out=results[1:])
    return results


class Columns(NamedTuple):
    """Facts of some characters or atoms, with an entry for each in every column."""

    flags: NDArray[np.uint8]
    symbol: NDArray[np.uint32]  # This is the code point of the last character.
    characters: NDArray[np.int64]
    ink: NDArray[np.int64]  # So many of the characters are not white space.
    bytes: NDArray[np.int64]
    # These three are the arguments of `RunningHash`, to which white space adds nothing.
    hash: Hashes
    power: Hashes
    inverse: Hashes
    # And to these, symbols add nothing either.
    word_hash: Hashes
    word_power: Hashes
    word_inverse: Hashes


def _kind_of(character: str) -> int:
    code, category = ord(character), unicodedata.category(character)
    if character.isspace():
        return NEWLINES if character == "\n" else SPACES
    # A soft hyphen or a zero-width joiner is part of its word.
    if (category[0] not in "LMN" and category != "Cf") or code in _VARIATION_SELECTORS:
        return SYMBOL
    if _HAN_AND_KANA.match(character):
        return UNSPACED
    if _THAI_LAO_BURMESE_AND_KHMER.match(character):
        return UNSPACED | ALPHABETIC
    return DIGITS if category[0] == "N" else LETTERS


def _folded(character: str) -> str:
    """Drop the case and the accents. All four forms of the Turkish i become one."""
    if character.isspace() or unicodedata.category(character) == "Cf":
        return ""
    return unicodedata.normalize("NFKD", character).casefold().translate(_ACCENTS)


def _character_facts(code: int) -> tuple[int, ...]:
    character = chr(code)
    kind, folded = _kind_of(character), _folded(character)
    value = 0
    for letter in reversed(folded):
        value = (value * _BASE + seed_of(ord(letter))) % _MODULUS
    power, inverse = (pow(base, len(folded), _MODULUS) for base in (_BASE, _INVERSE_BASE))
    return kind, len(character.encode(errors="replace")), value, power, inverse


def atoms_of(texts: list[str]) -> tuple[Columns, Ints]:
    """Split texts, none of which is empty. Return the atoms, and how many each text has."""
    codes = np.frombuffer("".join(texts).encode("utf-32-le", "replace"), np.uint32)
    text_borders = offsets(np.fromiter(map(len, texts), np.int64, len(texts)))
    distinct = np.flatnonzero(np.bincount(codes))
    facts = np.array([_character_facts(code) for code in distinct.tolist()], np.uint64)
    rows = np.zeros(distinct[-1] + 1, np.intp)
    rows[distinct] = np.arange(len(distinct))
    kinds, sizes, *polynomials = facts.T.take(rows.take(codes), axis=1)
    kinds = kinds.astype(np.uint8)

    kind, previous = kinds[1:], kinds[:-1]
    is_border = np.ones(len(codes) + 1, bool)
    is_other_symbol = (kind == SYMBOL) & (codes[1:] != codes[:-1])
    is_border[1:-1] = (kind != previous) | (kind & UNSPACED > 0) | is_other_symbol
    is_border[1:-1] &= (previous != SPACES) | (kind == NEWLINES)
    is_border[text_borders] = True
    borders = np.flatnonzero(is_border)
    starts, stops = borders[:-1], borders[1:]

    flags = kinds[stops - 1] | np.where(kinds[starts] == SPACES, AFTER_SPACE, 0).astype(np.uint8)
    running, is_word = RunningHash(*polynomials), flags & WORD > 0
    hashes = running.of(starts, stops)
    powers = running.powers[stops] * running.inverses[starts]
    inverses = running.inverses[stops] * running.powers[starts]
    columns = Columns(
        flags,
        codes[stops - 1],
        stops - starts,
        np.diff(offsets(kinds & BLANK == 0)[borders]),
        np.diff(offsets(sizes.astype(np.int64))[borders]),
        hashes,
        powers,
        inverses,
        np.where(is_word, hashes, 0),
        np.where(is_word, powers, 1),
        np.where(is_word, inverses, 1),
    )
    return columns, np.diff(np.searchsorted(borders, text_borders))


def hashes_of(words: list[str]) -> Hashes:
    """Hash whole words as a passage's words are hashed."""
    atoms, counts = atoms_of(words)
    borders = offsets(counts)
    return RunningHash(atoms.hash, atoms.power, atoms.inverse).of(borders[:-1], borders[1:])


class AtomTable:
    """The atoms of each token of one tokenizer.

    Byte-level BPE spreads a rare character over several tokens. Each such run of tokens is entered
    as a token of its own when it is first met.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        texts, info = TokenTexts(tokenizer), tokenizer.info
        self.keeps_spaces = texts.keeps_spaces
        self.token_bytes = list(map(texts.bytes_of, range(info.vocab_size)))
        for id in info.markers:
            self.token_bytes[id] = b"\n"
        # GPT-2 names an unknown token, which is its EOS and stands for no text.
        self.unknown = -1 if info.roles.get("unk") == info.eos else info.roles.get("unk", -1)
        if self.unknown >= 0:
            self.token_bytes[self.unknown] = " \ufffd".encode()
        self._continues = np.array([b"\x80" <= data < b"\xc0" for data in self.token_bytes])
        self._forget_joined()

    def _forget_joined(self) -> None:
        self.columns, counts = atoms_of(list(map(_text, self.token_bytes)))
        self._nothing = len(counts)  # This further token has no atoms.
        self._counts = np.append(counts, 0)
        self._firsts = offsets(counts)
        self._joined: dict[int, int] = {}

    def decode(self, ids: NDArray[Any]) -> str:
        """Return the text, with a line break for each special token."""
        return b"".join(map(self.token_bytes.__getitem__, ids.tolist())).decode(errors="ignore")

    def look_up(self, ids: NDArray[Any], borders: Ints) -> tuple[Ints, Ints]:
        """Return the atoms of documents as rows of `columns`, and the documents' borders there."""
        tokens = self._with_joined(ids.astype(np.intp), borders)
        counts = self._counts.take(tokens)
        starts = offsets(counts)
        rows = np.repeat(self._firsts.take(tokens) - starts[:-1], counts)
        rows += np.arange(len(rows))
        return rows, starts[borders]

    def _with_joined(self, tokens: Ints, borders: Ints) -> Ints:
        """Replace each run of tokens that share characters with one token and then `_nothing`s."""
        continues = self._continues.take(tokens)
        continues[borders[:-1]] = False
        if not continues.any():
            return tokens
        if len(self._joined) > _MAX_JOINED:
            self._forget_joined()
        places = np.flatnonzero(continues | np.roll(continues, -1))
        heads = np.flatnonzero(~continues[places])
        sizes = np.diff(heads, append=len(places))
        steps = np.arange(len(places)) - np.repeat(heads, sizes)
        keys = np.add.reduceat(
            scrambled((tokens[places] + (steps << 32)).view(np.uint64), 0), heads
        )
        distinct, examples, inverse = np.unique(keys, return_index=True, return_inverse=True)
        new = {}
        for key, example in zip(distinct.tolist(), examples.tolist(), strict=True):
            if key not in self._joined:
                run = tokens[places[heads[example]] :][: sizes[example]].tolist()
                new[key] = _text(b"".join(self.token_bytes[id] for id in run))
        if new:
            self._enter(new)
        tokens[places] = self._nothing
        tokens[places[heads]] = np.array([self._joined[key] for key in distinct.tolist()])[inverse]
        return tokens

    def _enter(self, texts: dict[int, str]) -> None:
        self._joined.update((key, id) for id, key in enumerate(texts, len(self._counts)))
        columns, counts = atoms_of(list(texts.values()))
        self._firsts = np.append(self._firsts, len(self.columns.flags) + offsets(counts)[:-1])
        self._counts = np.append(self._counts, counts)
        self.columns = Columns._make(
            np.append(self.columns[n], new) for n, new in enumerate(columns)
        )


def _text(data: bytes) -> str:
    return data.decode(errors="replace") or " "
