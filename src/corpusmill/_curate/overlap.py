"""Finding documents that overlap test sets, for --exclude.

A document overlaps a test text if it has 8 of its words in a row, or all of a shorter text. Case,
accents and punctuation do not count. Two Han characters, or four Thai letters, count as a word.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import digest
from corpusmill._base.units import MB, format_size
from corpusmill._curate.atoms import ALPHABETIC, NEWLINES, SYMBOL, UNSPACED
from corpusmill._curate.attributes import Attributes
from corpusmill._curate.passages import Passage
from corpusmill._curate.samples import Text, tokenized
from corpusmill._store.table import Bools

# A text of fewer words is left out. One of just so many must stand between punctuation marks.
FEWEST_WORDS = 3
_MAX_CHARACTERS = 25 * MB
_QUARTERS = 4  # Lengths are counted in quarters of a word.
_WRAPPED_AT = 60
_OPENING_BITS = 20

# A phrase of a test text. `opening` is a hash of its first words, and `text` counts from 1.
_PHRASE = np.dtype(
    [("hash", "<u8"), ("opening", "<u4"), ("text", "<i4"), ("words", "u1"), ("needs_breaks", "?")]
)


def _lines_of(text: Text) -> Iterator[Text]:
    """Split a text at its line breaks, except where a long line stops in mid-sentence."""
    parts: list[str] = []
    lines = text.text.split("\n")
    for number, line in enumerate(map(str.strip, lines), start=1):
        parts.append(line)
        if len(line) < _WRAPPED_AT or line[-1] in ".!?。！？" or number == len(lines):
            if joined := " ".join(parts).strip():
                yield Text(
                    joined, text.file, text.line + (number - len(parts)) * text.has_own_lines
                )
            parts = []


class Overlaps:
    """The `Measure` for --exclude. `text` is 0, or counts into `texts` from 1."""

    dtype: np.dtype[Any] = np.dtype([("text", "<i4")])

    def __init__(self, texts: list[Text], run_words: int, attributes: Attributes) -> None:
        if sum(len(text.text) for text in texts) > _MAX_CHARACTERS:
            raise CorpusmillError(
                f"--exclude has over {format_size(_MAX_CHARACTERS)} of text, and every worker "
                "holds its phrases in memory. Give only the test sets, without their training sets."
            )
        self.texts = [line for text in texts for line in _lines_of(text)]
        lines = [text.text for text in self.texts]
        stored = attributes.remembered(
            ["exclude", run_words, digest(lines)],
            lambda: _all_phrases(lines, run_words, attributes),
        )
        self.key: object = ["exclude", xxhash.xxh3_128_hexdigest(stored)]
        self.too_short = int(np.frombuffer(stored[:8], "<i8")[0])
        self._phrases = phrases = np.frombuffer(stored, _PHRASE, offset=8)
        self._hashes = phrases["hash"].copy()
        self._lengths = np.flatnonzero(np.bincount(phrases["words"])).tolist()
        # For each opening, bits say how long the phrases are that start so. Most have none.
        self._length_bits = np.zeros(1 << _OPENING_BITS, np.uint8)
        np.bitwise_or.at(self._length_bits, phrases["opening"], np.uint8(1) << phrases["words"] % 8)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"texts": []}  # A worker needs only the phrases.

    @property
    def memory(self) -> int:
        return self._phrases.nbytes + self._hashes.nbytes

    def measure(self, passage: Passage) -> NDArray[Any]:
        return np.asarray(reduce(np.maximum, map(self._matches, passage.sections())))

    def _matches(self, passage: Passage) -> NDArray[np.int32]:
        words, found = passage.words, np.zeros(len(passage), np.int32)
        bits = self._length_bits.take(_openings(words.ngrams(FEWEST_WORDS)))
        candidates = np.flatnonzero(bits)
        bits, documents = bits[candidates], words.document_of(candidates)
        for length in self._lengths:
            fits = (bits >> length % 8 & 1 > 0) & (
                candidates + length <= words.borders[documents + 1]
            )
            starts, owners = candidates[fits], documents[fits]
            hashes = words.phrases(starts, starts + length)
            phrases = self._phrases[np.searchsorted(self._hashes, hashes) % len(self._hashes)]
            is_match = phrases["hash"] == hashes
            if (is_match & phrases["needs_breaks"]).any():
                breaks = _breaks_before_words(passage)
                is_match &= ~phrases["needs_breaks"] | (breaks[starts] & breaks[starts + length])
            np.maximum.at(found, owners[is_match], phrases["text"][is_match])
        return found


def _openings(hashes: NDArray[np.uint64]) -> Ints:
    return (hashes >> np.uint64(64 - _OPENING_BITS)).view(np.int64)


def _breaks_before_words(passage: Passage) -> Bools:
    """Tell where a mark, a line break or a document's border comes before a word, or the end."""
    words, marks = passage.words, offsets(passage.flags & (SYMBOL | NEWLINES) > 0)
    breaks = np.append(np.diff(marks[words.starts], prepend=0) > 0, True)
    breaks[words.borders] = True
    return breaks


def _all_phrases(lines: list[str], run_words: int, attributes: Attributes) -> bytes:
    """Return the number of lines that are too short, and then the phrases, sorted by hash."""
    found = [
        _phrases_of(passage, owners, run_words) for passage, owners in tokenized(lines, attributes)
    ]
    phrases = np.concatenate([np.empty(0, _PHRASE), *found])
    if not len(phrases):
        raise CorpusmillError(
            f"--exclude has no text of {FEWEST_WORDS} or more words that this tokenizer knows. "
            "Check that it names the right files."
        )
    too_short = len(lines) - np.count_nonzero(np.bincount(phrases["text"]))
    _, firsts = np.unique(phrases["hash"], return_index=True)
    return np.array(too_short, "<i8").tobytes() + phrases[firsts].tobytes()


def _phrases_of(passage: Passage, owners: Ints, run_words: int) -> NDArray[Any]:
    words, run = passage.words, run_words * _QUARTERS
    flags = passage.flags[words.starts]
    before = offsets(np.where(flags & ALPHABETIC, 1, np.where(flags & UNSPACED, 2, _QUARTERS)))
    starts = np.arange(len(words))
    stops, documents = np.searchsorted(before, before[:-1] + run), words.document_of(starts)
    ends = words.borders[documents + 1]
    is_whole_text = (stops > ends) & (starts == words.borders[documents])
    sizes = before[ends] - before[starts]
    is_phrase = (stops <= ends) | (is_whole_text & (sizes >= FEWEST_WORDS * _QUARTERS))
    starts, stops = starts[is_phrase], np.minimum(stops, ends)[is_phrase]
    phrases = np.empty(len(starts), _PHRASE)
    phrases["hash"] = words.phrases(starts, stops)
    phrases["opening"] = _openings(words.phrases(starts, starts + FEWEST_WORDS))
    phrases["text"] = owners[documents[is_phrase]] + 1
    phrases["words"] = stops - starts
    phrases["needs_breaks"] = sizes[is_phrase] < (FEWEST_WORDS + 1) * _QUARTERS
    return phrases
