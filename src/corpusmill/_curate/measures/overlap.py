"""Finding the documents that overlap test sets: for --exclude, and for the files that are scored.

A document overlaps a test set if it has one of its phrases, or is a copy of one of its records.
But not every phrase is evidence:

- Unrelated laws or manuals share many runs of 8 words. So the phrases of a scored running text
  count only where they make 50 words, most of a line of a text file, or most of a document.
- Stock phrases, which many documents have, count only where they are most of a document.
  But a test's long record that some dozens of documents quote has leaked, and is no stock phrase.
- Boilerplate, such as a system prompt, never counts. It is a stock phrase that several test texts
  have too, or half of the corpus.

A phrase is 8 words in a row, or all of a shorter text. Case, accents and punctuation do not count.
Two Han characters, or four Thai letters, count as a word. If the scored files have n times
`MAX_CHARACTERS`, only every nth phrase is looked for, so an overlap must be that much longer.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._base.hashing import digest
from corpusmill._base.units import MB
from corpusmill._curate.attributes import Attributes
from corpusmill._curate.measures.words import (
    ALPHABETIC,
    NEWLINES,
    SYMBOL,
    UNSPACED,
    Passage,
    passages_of,
    totals,
)
from corpusmill._curate.samples import Text, draw_documents, read_ends_and_middles, tokenized
from corpusmill._store.documents import Documents
from corpusmill._store.table import Bools

# A text of fewer words is left out. One of just so many must stand between punctuation marks.
FEWEST_WORDS = 3
_QUARTERS = 4  # Lengths are counted in quarters of a word.
_OPENING_BITS = 20

# A phrase of a test text. `opening` is a hash of its first words, and `text` counts from 1.
_PHRASE = np.dtype(
    [("hash", "<u8"), ("opening", "<u4"), ("text", "<i4"), ("words", "u1"), ("needs_breaks", "?")]
)

MAX_CHARACTERS = 25 * MB
_WRAPPED_AT = 60
_SAMPLED, _SAMPLED_TOKENS = 2000, 4096
_STOCK_DOCUMENTS = 10  # A phrase is stock if more of the sampled documents have it.
# A line of one phrase is stock if so many have it, and they stand for over 10 in the corpus.
_STOCK_SHORT_DOCUMENTS = 3
_MOST_LEAKS = 100  # What more of a corpus's documents have is stock, however long it is.
_RECORD_WORDS = 13
_BOILERPLATE_LINES = 3  # It is boilerplate if so many lines of the test sets have it too.
_RUNNING_CHARACTERS = 600  # A longer field is running text.
_PASSAGE_WORDS = 50
_SENTENCE_ENDS = ".!?。！？"
_RARE, _LINE, _RUNNING, _STOCK, _BOILERPLATE = range(5)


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

    def count_documents(self, passages: Iterable[Passage]) -> NDArray[np.int32]:
        """Count, for each phrase, the documents that have it."""
        counts = np.zeros(len(self), np.int32)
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
    del found
    too_short = len(lines) - np.count_nonzero(np.bincount(phrases["text"]))
    phrases = phrases[np.argsort(phrases["hash"], kind="stable")]
    is_first = np.append(True, phrases["hash"][1:] != phrases["hash"][:-1])[: len(phrases)]
    phrases = phrases[is_first]
    return b"".join([np.array(too_short, "<i8").data, phrases.view(np.uint8).data])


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


class TestSet(NamedTuple):
    """The texts of one file or folder."""

    texts: list[Text]
    # These are its records in the corpus's own form, by which even the shortest are found.
    documents: Documents | None = None
    may_be_running_text: bool = False

    @property
    def key(self) -> str:
        """Ids that were made elsewhere have no texts."""
        if self.texts or self.documents is None:
            return digest([text.text for text in self.texts])
        return self.documents.fingerprint


def _lines_of(text: Text) -> Iterator[Text]:
    """Split a text at its line breaks, except where a long line stops in mid-sentence."""
    parts: list[str] = []
    lines = text.text.split("\n")
    for number, line in enumerate(map(str.strip, lines), start=1):
        parts.append(line)
        if len(line) < _WRAPPED_AT or line[-1] in _SENTENCE_ENDS or number == len(lines):
            if joined := " ".join(parts).strip():
                yield Text(
                    joined, text.file, text.line + (number - len(parts)) * text.has_own_lines
                )
            parts = []


def _kind_of(line: Text, whole: Text) -> int:
    """Sort a line of what may be running text. A text file may also be a list of sentences."""
    if not whole.has_own_lines:
        return _RUNNING if len(whole.text) > _RUNNING_CHARACTERS else _RARE
    is_heading = len(line.text) < _WRAPPED_AT and line.text[-1] not in _SENTENCE_ENDS
    return _RUNNING if is_heading else _LINE


def _hash_of(ids: NDArray[Any]) -> int:
    return xxhash.xxh3_64_intdigest(ids.astype("<u4").tobytes())


class Overlaps:
    """The `Measure` for test sets. `text` is 0, or 1 more than what `place_of` takes."""

    dtype: np.dtype[Any] = np.dtype([("text", "<i4")])

    def __init__(
        self,
        sets: Sequence[TestSet],
        run_words: int,
        attributes: Attributes,
        spares_stock: bool = True,
    ) -> None:
        self._texts: list[Text] = []
        line_kinds, is_record = [], []
        for test in sets:
            for text in test.texts:
                for line in _lines_of(text):
                    self._texts.append(line)
                    line_kinds.append(_kind_of(line, text) if test.may_be_running_text else _RARE)
                    is_record.append(not text.has_own_lines and "\n" not in text.text.strip())
        self._corpora = [test.documents for test in sets if test.documents]
        lines = [text.text for text in self._texts]
        # With only some phrases of a large text, memory is bounded and longer overlaps are found.
        characters = sum(len(text.text) for test in sets for text in test.texts)
        stride = max(1, math.ceil(characters / MAX_CHARACTERS))
        key = ["exclude", run_words, digest(lines), *[stride] * (stride > 1)]
        stored = attributes.remembered(
            key, lambda: all_phrases(lines, run_words, stride, attributes)
        )
        self.phrases = Phrases(stored)
        self._kinds = np.array(line_kinds, np.uint8)[self.phrases.table["text"] - 1]
        self._phrases_by_text = np.bincount(self.phrases.table["text"]).astype(np.int32)
        if spares_stock and len(self.phrases):
            words = np.where(is_record, _RECORD_WORDS, _PASSAGE_WORDS)
            self._spare_stock(key, lines, np.maximum(words - run_words + 1, 2), attributes)
        records = (corpus.document(n) for corpus in self._corpora for n in range(len(corpus)))
        hashes = np.fromiter(map(_hash_of, records), np.uint64)
        self._copies, firsts = np.unique(hashes, return_index=True)
        self._copy_texts = len(lines) + 1 + firsts
        rest = (self._kinds.tobytes() if self._kinds.any() else b"") + hashes.tobytes()
        hasher = xxhash.xxh3_128(stored)
        hasher.update(rest)
        self.key: object = ["exclude", hasher.hexdigest()]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_texts": [], "_corpora": []}  # A worker needs only the hashes.

    @property
    def memory(self) -> int:
        return int(self.phrases.memory + self._kinds.nbytes + 2 * self._copies.nbytes)

    def stock_lines(self) -> list[Text]:
        numbers = np.unique(self.phrases.table["text"][self._kinds >= _STOCK])
        return [self._texts[number - 1] for number in numbers.tolist()]

    def place_of(self, number: int) -> tuple[str, int]:
        """Return the file and the line of a test text."""
        if number < len(self._texts):
            return self._texts[number].file, self._texts[number].line
        number -= len(self._texts)
        for corpus in self._corpora:
            if number < len(corpus):
                break
            number -= len(corpus)
        origin = corpus.origin(number)
        return origin.file, origin.number

    def _spare_stock(
        self, key: object, lines: list[str], long_lines: Ints, attributes: Attributes
    ) -> None:
        """Tell rare phrases from stock ones and boilerplate, by a sample of the corpus.

        Each line is long if it has as many phrases as `long_lines` says.
        """
        stored = attributes.remembered(["common", key], lambda: self._common(lines, attributes))
        phrases, counts, repeats = np.frombuffer(stored, "<i4").reshape(3, -1)
        sampled = min(_SAMPLED, len(attributes.corpus))
        in_corpus = counts * (len(attributes.corpus) / sampled)
        texts = self.phrases.table["text"][phrases]
        own_phrases = self._phrases_by_text[texts]
        is_stock = np.where(own_phrases == 1, in_corpus, counts) > _STOCK_DOCUMENTS
        has_leaked = (own_phrases >= long_lines[texts - 1]) & (in_corpus <= _MOST_LEAKS)
        has_leaked &= self._kinds[phrases] == _RARE
        is_boilerplate = is_stock & (repeats >= _BOILERPLATE_LINES)
        is_boilerplate |= counts > max(_BOILERPLATE_LINES, sampled / 2)
        self._kinds[phrases[is_stock]] = np.where(has_leaked, _LINE, _STOCK)[is_stock]
        self._kinds[phrases[is_boilerplate]] = _BOILERPLATE

    def _common(self, lines: list[str], attributes: Attributes) -> bytes:
        """List the phrases that several documents have, with how many do, and how many lines."""
        corpus = attributes.corpus
        drawn = draw_documents(corpus, _SAMPLED, "stock")
        sample = read_ends_and_middles(corpus, drawn, _SAMPLED_TOKENS)
        borders = offsets(np.array(list(map(len, sample))))
        counts = self.phrases.count_documents(
            passages_of(attributes.table, np.concatenate(sample), borders)
        )
        common = np.flatnonzero(counts >= _STOCK_SHORT_DOCUMENTS)
        if not len(common):
            return b""
        own = tokenized(lines[:: math.ceil(len(lines) / (10 * _SAMPLED))], attributes)
        repeats = self.phrases.count_documents(passage for passage, _ in own)
        return np.array([common, counts[common], repeats[common]], "<i4").tobytes()

    def measure(self, passage: Passage) -> NDArray[Any]:
        found = reduce(np.maximum, map(self._matches, passage.sections()))
        if len(self._copies):
            documents = (passage.ids[a:b] for a, b in pairwise(passage.borders.tolist()))
            hashes = np.fromiter(map(_hash_of, documents), np.uint64)
            places = np.searchsorted(self._copies, hashes) % len(self._copies)
            is_new = (self._copies[places] == hashes) & (found == 0)
            found[is_new] = self._copy_texts[places[is_new]]
        return np.asarray(found)

    def _matches(self, passage: Passage) -> NDArray[np.int32]:
        texts = np.zeros((_BOILERPLATE + 1, len(passage)), np.int32)  # It has a row for each kind.
        all_hits = list(self.phrases.find(passage))
        for hits in all_hits:
            places = self._kinds[hits.phrases], hits.documents
            np.maximum.at(texts, places, self.phrases.table["text"][hits.phrases])
        rare, lines, running, stock, _ = texts
        if not (lines.any() or running.any() or stock.any()):
            return np.asarray(rare)
        rare = np.maximum(rare, self._lines_mostly_in(passage, all_hits))
        running = np.maximum(lines, running)
        has_passage = self._covered(passage, all_hits, _RUNNING) >= _PASSAGE_WORDS
        is_mostly_test = 2 * self._covered(passage, all_hits, _STOCK) > passage.words.counts
        others = np.where(running > 0, running, stock) * (has_passage | is_mostly_test)
        return np.where(rare > 0, rare, others)

    def _lines_mostly_in(self, passage: Passage, all_hits: list[Hits]) -> NDArray[np.int32]:
        """Return, for each document, a line of which it has over half the phrases."""
        count = len(passage)
        pairs = np.unique(np.concatenate([h.phrases * count + h.documents for h in all_hits]))
        phrases, documents = np.divmod(pairs[self._kinds[pairs // count] == _LINE], count)
        texts = self.phrases.table["text"][phrases].astype(np.int64)
        pairs, shared = np.unique(texts * count + documents, return_counts=True)
        texts, documents = np.divmod(pairs, count)
        is_most = 2 * shared > self._phrases_by_text[texts]
        found = np.zeros(count, np.int32)
        np.maximum.at(found, documents[is_most], texts[is_most].astype(np.int32))
        return found

    def _covered(self, passage: Passage, all_hits: list[Hits], last_kind: int) -> Ints:
        """Count each document's words that lie in a phrase of this kind or an earlier one."""
        changes = np.zeros(len(passage.words) + 1, np.int32)
        for hits in all_hits:
            starts = hits.starts[self._kinds[hits.phrases] <= last_kind]
            changes[starts] += 1
            changes[starts + hits.length] -= 1
        return totals(np.cumsum(changes[:-1]) > 0, passage.words.borders)
