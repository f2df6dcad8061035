"""The signals that the rules judge: those of Gopher and FineWeb, and how the tokenizer fits.

They are computed from the first 65,536 stored ids of a document. A signal that the ids cannot give
is NaN, which passes every threshold.

A passage is divided into terms, which are what the Gopher and FineWeb rules call words.

Their thresholds were set with spaCy, to which a punctuation mark is a word too. So this follows its
rules in outline. A mark at either end of a word is split off, and one inside it only sometimes:

    ( well - known ) os.path , 3.14 ... and / or      each space here is a border between terms
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._curate.measures.words import (
    AFTER_SPACE,
    ALPHABETIC,
    BLANK,
    DIGITS,
    LAST_CODE,
    LETTERS,
    NEWLINES,
    SPACES,
    SYMBOL,
    UNSPACED,
    WORD,
    Atoms,
    Hashes,
    Passage,
    RunningHash,
    hashes_of,
    mixed,
    totals,
)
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


TOP_NGRAMS, REPEATED_NGRAMS = range(2, 5), range(5, 11)
MAX_STOP_WORDS = 64
OF_LINES = (
    "bullet-lines",
    "ellipsis-lines",
    "punctuated-lines",
    "short-lines",
    "lines-per-word",
    "repeated-lines",
    "repeated-line-characters",
    "repeated-paragraphs",
    "repeated-paragraph-characters",
)
NAMES = (
    *("words", "word-length", "letter-words", "hashes", "ellipses"),
    *(f"top-{n}-gram" for n in TOP_NGRAMS),
    *(f"repeated-{n}-grams" for n in REPEATED_NGRAMS),
    *OF_LINES,
    *("bytes-per-token", "unknown-tokens"),
)

_SHORT_LINE = 30
_BULLETS = symbol_set("•-")
_SENTENCE_ENDS = symbol_set(".!?‼‽⁇⁈⁉。！？．｡؟۔।॥።፧։။។")
_PLACE_BITS, _DOCUMENT_SHIFT = 22, 53

Signals = Iterator[tuple[str, NDArray[Any]]]


class QualitySignals:
    """The `Measure` for --rules. `stop_words` has a bit for each of those that a document has."""

    dtype: np.dtype[Any] = np.dtype([*((name, "<f4") for name in NAMES), ("stop-words", "<u8")])

    def __init__(self, stop_words: Sequence[str], keeps_lines: bool) -> None:
        self.stop_words, self.keeps_lines = list(stop_words), keeps_lines
        self._stop_hashes = hashes_of(self.stop_words) if stop_words else np.empty(0, np.uint64)
        self.key: object = ["signals", self.stop_words]

    def measure(self, passage: Passage) -> NDArray[Any]:
        head = next(passage.sections())
        text, rows = _Text(head), np.zeros(len(passage), self.dtype)
        signals = [text.of_words(), text.of_ngrams(), text.of_tokens()]
        unknown = ((name, np.array(np.nan)) for name in OF_LINES)
        signals.append(text.of_lines() if self.keeps_lines else unknown)
        for group in signals:
            for name, values in group:
                rows[name] = values
        rows["words"] *= len(passage.ids) / len(head.ids)
        rows["stop-words"] = text.stop_words(self._stop_hashes)
        return rows


def _share(part: NDArray[Any], whole: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(part / np.maximum(whole, 1))


def _grouped(hashes: Hashes, documents: Ints) -> tuple[Ints, Bools]:
    """Sort items by document and hash. Return their order, and which equal the one before."""
    keys = documents.view(np.uint64) << np.uint64(_DOCUMENT_SHIFT)
    keys |= mixed(hashes) >> np.uint64(64 - _DOCUMENT_SHIFT + _PLACE_BITS) << np.uint64(_PLACE_BITS)
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys.sort()
    groups = keys >> np.uint64(_PLACE_BITS)
    is_repeat = np.zeros(len(keys), bool)
    is_repeat[1:] = groups[1:] == groups[:-1]
    return (keys & np.uint64(2**_PLACE_BITS - 1)).view(np.int64), is_repeat


class _Text:
    """A passage with the running sums that all signals share."""

    def __init__(self, passage: Passage) -> None:
        self._passage, self._count = passage, len(passage)
        self._running = RunningHash(passage.atoms["hash"], passage.atoms["size"])
        # These count the characters before each atom, with and without white space.
        self._characters = offsets(passage.atoms["characters"])
        self._ink = offsets(ink_of(passage.atoms) * (passage.flags & NEWLINES == 0))
        self._lengths = np.diff(self._characters[passage.atom_borders])
        starts = term_starts(passage)
        self._terms = np.append(starts, len(passage.flags))  # These are the terms' borders.
        self._term_borders = np.searchsorted(starts, passage.atom_borders)
        self._term_counts = np.diff(self._term_borders)
        self._term_documents = np.repeat(np.arange(self._count), self._term_counts)
        self._term_ink = self._ink.take(self._terms)
        self._term_sums = self._running.sums.take(self._terms)
        self._term_inverses = self._running.inverses.take(self._terms)

    def _ngram_hashes(self, starts: Ints | slice, stops: Ints | slice) -> Hashes:
        return (self._term_sums[stops] - self._term_sums[starts]) * self._term_inverses[starts]

    def _by_document(self, documents: Ints, values: NDArray[Any] | None = None) -> NDArray[Any]:
        return np.bincount(documents, values, self._count)

    def of_words(self) -> Signals:
        passage, flags, borders = self._passage, self._passage.flags, self._term_borders
        has_letter = totals(flags & (LETTERS | UNSPACED) > 0, self._terms) > 0
        is_word = has_letter | (totals(flags & DIGITS > 0, self._terms) > 0)
        words = totals(is_word, borders)
        yield "words", words
        yield "letter-words", _share(totals(has_letter, borders), self._term_counts)
        length = _share(totals(np.diff(self._term_ink) * is_word, borders), words)
        if (flags & UNSPACED).any():  # The terms of such a script are only stand-ins.
            length[totals(flags & UNSPACED > 0, passage.atom_borders) > words / 2] = np.nan
        yield "word-length", length

        symbols = np.flatnonzero(flags & SYMBOL > 0)
        atoms = passage.atoms.take(symbols)
        codes, sizes = atoms["symbol"], ink_of(atoms)
        borders = np.searchsorted(symbols, passage.atom_borders)
        yield "hashes", _share(totals(sizes * (codes == ord("#")), borders), self._term_counts)
        ellipses = sizes * (codes == ord("…")) + sizes // 3 * (codes == ord("."))
        yield "ellipses", _share(totals(ellipses, borders), self._term_counts)

    def stop_words(self, wanted: Hashes) -> NDArray[np.uint64]:
        found = np.zeros(self._count, np.uint64)
        if len(wanted):
            hashes = self._ngram_hashes(slice(-1), slice(1, None))
            may_be_one = np.zeros(1 << 16, bool)
            may_be_one[wanted >> np.uint64(48)] = True
            terms = np.flatnonzero(may_be_one.take((hashes >> np.uint64(48)).view(np.int64)))
            # Two stop words may differ only by an accent, and then the first stands for both.
            distinct, numbers = np.unique(wanted, return_index=True)
            places = np.searchsorted(distinct, hashes[terms]).clip(max=len(distinct) - 1)
            is_one = (distinct[places] == hashes[terms]).astype(np.uint64)
            bits = is_one << numbers[places].astype(np.uint64)
            np.bitwise_or.at(found, self._term_documents[terms], bits)
        return found

    def of_ngrams(self) -> Signals:
        """An n-gram can repeat only where both its shorter ones do, so each round does less."""
        documents = self._term_documents
        may_repeat, is_inside = np.ones(len(documents), bool), documents[:-1] == documents[1:]
        for n in (*TOP_NGRAMS, *REPEATED_NGRAMS):
            starts = np.flatnonzero(may_repeat[:-1] & may_repeat[1:] & is_inside)
            hashes = self._ngram_hashes(starts, starts + n)
            order, is_repeat = _grouped(hashes, documents.take(starts))
            repeats = np.flatnonzero(is_repeat)
            later, earlier = starts.take(order.take(repeats)), starts.take(order.take(repeats - 1))
            if n in TOP_NGRAMS:
                yield f"top-{n}-gram", self._commonest(earlier, later, n) / self._lengths
            else:
                yield f"repeated-{n}-grams", self._covered(np.sort(later), n) / self._lengths
            may_repeat[:] = False
            may_repeat[earlier] = may_repeat[later] = True

    def _commonest(self, earlier: Ints, later: Ints, n: int) -> Ints:
        """Count the characters in all uses of each document's commonest n-gram, if one repeats.

        Each use in `later` repeats the one in `earlier`, and those of one n-gram follow each other.
        """
        is_edge = np.ones(len(later) + 1, bool)
        is_edge[1:-1] = earlier[1:] != later[:-1]
        edges = np.flatnonzero(is_edge)
        firsts, counts = earlier.take(edges[:-1]), edges[1:] - edges[:-1] + 1
        sizes = self._term_ink[firsts + n] - self._term_ink[firsts] + n - 1
        best = np.zeros(self._count, np.int64)
        np.maximum.at(best, self._term_documents[firsts], counts << 32 | sizes)
        return (best >> 32) * (best & 0xFFFFFFFF)

    def _covered(self, repeats: Ints, n: int) -> NDArray[Any]:
        """Count the characters of repeated n-grams that do not overlap, as Gopher does."""
        run_starts = np.maximum.accumulate(repeats * (np.diff(repeats, prepend=-2) > 1))
        taken = repeats[(repeats - run_starts) % n == 0]
        starts = np.maximum(taken, np.append(0, taken + n)[:-1])
        sizes = self._term_ink[taken + n] - self._term_ink[starts]
        return self._by_document(self._term_documents[taken], sizes)

    def of_lines(self) -> Signals:
        passage, flags = self._passage, self._passage.flags
        is_border = np.append(True, flags & NEWLINES > 0)
        is_border[passage.atom_borders] = True
        borders = np.flatnonzero(is_border)
        stops = borders[1:] - (flags[borders[1:] - 1] & NEWLINES > 0)
        breaks = offsets(self._characters[borders[1:]] - self._characters[stops])
        all_breaks = np.diff(breaks[np.searchsorted(borders, passage.atom_borders)])
        yield "lines-per-word", _share(all_breaks, self._term_counts)

        # From here on, blank lines are left out.
        has_ink = self._ink[stops] > self._ink[borders[:-1]]
        starts, stops, breaks = borders[:-1][has_ink], stops[has_ink], breaks[:-1][has_ink]
        documents = np.searchsorted(passage.atom_borders, starts, "right") - 1
        lines = self._by_document(documents)
        inked = np.flatnonzero(flags & (SPACES | NEWLINES) == 0)
        first = passage.atoms["symbol"][inked[np.searchsorted(inked, starts)]]
        last_atoms = passage.atoms.take(inked[np.searchsorted(inked, stops) - 1])
        last, last_size = last_atoms["symbol"], ink_of(last_atoms)
        trails_off = (last == ord("…")) | ((last == ord(".")) & (last_size >= 3))
        is_short = self._characters[stops] - self._characters[starts] <= _SHORT_LINE
        for name, is_such, among in (
            ("bullet-lines", _BULLETS[first], all_breaks + 1),
            ("ellipsis-lines", trails_off, all_breaks + 1),
            ("punctuated-lines", _SENTENCE_ENDS[last], lines),
            ("short-lines", is_short, lines),
        ):
            yield name, _share(self._by_document(documents[is_such]), among)

        yield from self._repeats("line", starts, stops, documents)
        opens = (np.diff(breaks, prepend=0) > 1) | (np.diff(documents, prepend=-1) > 0)
        yield from self._repeats(
            "paragraph", starts[opens], stops[np.roll(opens, -1)], documents[opens]
        )

    def _repeats(self, unit: str, starts: Ints, stops: Ints, documents: Ints) -> Signals:
        sizes = self._characters[stops] - self._characters[starts]
        # The size stands in for the white space, which the hash leaves out.
        order, is_repeat = _grouped(
            self._running.of(starts, stops) + sizes.view(np.uint64), documents
        )
        repeats = order[is_repeat]
        counts = self._by_document(documents[repeats])
        yield f"repeated-{unit}s", _share(counts, self._by_document(documents))
        characters = self._by_document(documents[repeats], sizes[repeats])
        yield f"repeated-{unit}-characters", characters / self._lengths

    def of_tokens(self) -> Signals:
        passage, tokens = self._passage, np.diff(self._passage.borders)
        sizes = passage.table.token_sizes.take(passage.ids)
        yield "bytes-per-token", np.add.reduceat(sizes, passage.borders[:-1]) / tokens
        unknown = np.flatnonzero(passage.ids == passage.table.unknown)
        yield "unknown-tokens", np.diff(np.searchsorted(unknown, passage.borders)) / tokens
