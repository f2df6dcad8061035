"""The phrases of test texts, and finding them in passages.

A phrase is 8 words in a row, or all of a shorter text. Case, accents and punctuation do not count.
Two Han characters, or four Thai letters, count as a word.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._curate.atoms import ALPHABETIC, NEWLINES, SYMBOL, UNSPACED
from corpusmill._curate.attributes import Attributes
from corpusmill._curate.passages import Passage
from corpusmill._curate.samples import tokenized
from corpusmill._store.table import Bools

# A text of fewer words is left out. One of just so many must stand between punctuation marks.
FEWEST_WORDS = 3
_QUARTERS = 4  # Lengths are counted in quarters of a word.
_OPENING_BITS = 20

# A phrase of a test text. `opening` is a hash of its first words, and `text` counts from 1.
_PHRASE = np.dtype(
    [("hash", "<u8"), ("opening", "<u4"), ("text", "<i4"), ("words", "u1"), ("needs_breaks", "?")]
)


class Hits(NamedTuple):
    """The places in a passage that have a phrase of one length."""

    phrases: Ints  # These index `Phrases.table`.
    documents: Ints
    starts: Ints  # These count the passage's words.
    length: int


class Phrases:
    """The phrases that `all_phrases` has stored."""

    def __init__(self, stored: bytes) -> None:
        self.too_short = int(np.frombuffer(stored[:8], "<i8")[0])
        self.table = table = np.frombuffer(stored, _PHRASE, offset=8)
        self._hashes = table["hash"].copy()
        self._lengths = np.flatnonzero(np.bincount(table["words"])).tolist()
        # For each opening, bits say how long the phrases are that start so. Most have none.
        self._length_bits = np.zeros(1 << _OPENING_BITS, np.uint8)
        np.bitwise_or.at(self._length_bits, table["opening"], np.uint8(1) << table["words"] % 8)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def memory(self) -> int:
        return self.table.nbytes + self._hashes.nbytes

    def find(self, passage: Passage) -> Iterator[Hits]:
        words = passage.words
        bits = self._length_bits.take(_openings(words.ngrams(FEWEST_WORDS)))
        candidates = np.flatnonzero(bits)
        bits, documents = bits[candidates], words.document_of(candidates)
        for length in self._lengths:
            fits = (bits >> length % 8 & 1 > 0) & (
                candidates + length <= words.borders[documents + 1]
            )
            starts, owners = candidates[fits], documents[fits]
            hashes = words.phrases(starts, starts + length)
            indices = np.searchsorted(self._hashes, hashes) % len(self._hashes)
            phrases = self.table[indices]
            is_match = phrases["hash"] == hashes
            if (is_match & phrases["needs_breaks"]).any():
                breaks = _breaks_before_words(passage)
                is_match &= ~phrases["needs_breaks"] | (breaks[starts] & breaks[starts + length])
            yield Hits(indices[is_match], owners[is_match], starts[is_match], length)

    def count_documents(self, passages: Iterable[Passage]) -> Ints:
        """Count, for each phrase, the documents that have it."""
        counts = np.zeros(len(self), np.int64)
        for passage in passages:
            for hits in self.find(passage):
                pairs = np.unique(hits.phrases * len(passage) + hits.documents)
                np.add.at(counts, pairs // len(passage), 1)
        return counts


def _openings(hashes: NDArray[np.uint64]) -> Ints:
    return (hashes >> np.uint64(64 - _OPENING_BITS)).view(np.int64)


def _breaks_before_words(passage: Passage) -> Bools:
    """Tell where a mark, a line break or a document's border comes before a word, or the end."""
    words, marks = passage.words, offsets(passage.flags & (SYMBOL | NEWLINES) > 0)
    breaks = np.append(np.diff(marks[words.starts], prepend=0) > 0, True)
    breaks[words.borders] = True
    return breaks


def all_phrases(lines: list[str], run_words: int, stride: int, attributes: Attributes) -> bytes:
    """Return the number of lines that are too short, and then the phrases, sorted by hash.

    A phrase starts at a line's first word, and at every `stride`th after it.
    """
    found = [
        _phrases_of(passage, owners, run_words, stride)
        for passage, owners in tokenized(lines, attributes)
    ]
    phrases = np.concatenate([np.empty(0, _PHRASE), *found])
    too_short = len(lines) - np.count_nonzero(np.bincount(phrases["text"]))
    _, firsts = np.unique(phrases["hash"], return_index=True)
    return np.array(too_short, "<i8").tobytes() + phrases[firsts].tobytes()


def _phrases_of(passage: Passage, owners: Ints, run_words: int, stride: int) -> NDArray[Any]:
    words, run = passage.words, run_words * _QUARTERS
    flags = passage.flags[words.starts]
    before = offsets(np.where(flags & ALPHABETIC, 1, np.where(flags & UNSPACED, 2, _QUARTERS)))
    starts = np.arange(len(words))
    stops, documents = np.searchsorted(before, before[:-1] + run), words.document_of(starts)
    ends, places = words.borders[documents + 1], starts - words.borders[documents]
    is_whole_text = (stops > ends) & (places == 0)
    sizes = before[ends] - before[starts]
    is_phrase = (stops <= ends) | (is_whole_text & (sizes >= FEWEST_WORDS * _QUARTERS))
    is_phrase &= places % stride == 0
    starts, stops = starts[is_phrase], np.minimum(stops, ends)[is_phrase]
    phrases = np.empty(len(starts), _PHRASE)
    phrases["hash"] = words.phrases(starts, stops)
    phrases["opening"] = _openings(words.phrases(starts, starts + FEWEST_WORDS))
    phrases["text"] = owners[documents[is_phrase]] + 1
    phrases["words"] = stops - starts
    phrases["needs_breaks"] = sizes[is_phrase] < (FEWEST_WORDS + 1) * _QUARTERS
    return phrases
