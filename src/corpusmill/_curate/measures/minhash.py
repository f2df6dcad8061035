"""MinHash signatures of documents' word 5-grams, by one-permutation hashing.

A 5-gram's hash chooses one of 128 bins, and each bin keeps its least hash. Two documents then
agree in a bin as often as their Jaccard similarity says. A signature keeps a byte of each bin.

An example has a signature for each of several parts, and is like another only if all of them are:
its answers, a preference pair's rejected answer, and its questions together with its answers. A
short answer such as "yes" says nothing by itself, so its signature also has a hash of all that
leads up to it. The answers are the text that is trained on, which is every field of a template
without --train-on.

A document is never taken for a copy if its ids do not tell its text: if over `MOST_UNKNOWN` of a
part's tokens are unknown, or a short answer follows an image or an unknown token.
"""

from collections import Counter
from functools import reduce
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.arrays import offsets
from corpusmill._base.hashing import draws
from corpusmill._curate.measures.examples import Examples
from corpusmill._curate.measures.words import Hashes, Passage, RunningHash, totals
from corpusmill._store.table import Bools

Bands = NDArray[np.uint8]  # It is indexed [document, band, bin]. Each part has `BANDS` bands.

BANDS, BAND_BINS = 21, 6  # A pair at 0.8 agrees in all of some band with a chance of 99.8%.
BINS = BANDS * BAND_BINS
_SHINGLE = 5
MOST_UNKNOWN = 0.05
_HASHED_BINS = 128  # The top seven bits of a hash give its bin. The last two bins are not stored.
_EMPTY = np.uint64(2**64 - 1)

# An empty bin borrows from the first full one in an order of its own, which starts with itself.
_draws = draws(_HASHED_BINS**2, "minhash donors").reshape(_HASHED_BINS, -1)
np.fill_diagonal(_draws, 0)
_DONORS = np.argsort(_draws, axis=1, kind="stable")
_RANKS = np.argsort(_DONORS, axis=1).T.astype(np.uint8, order="C")  # It is indexed [donor, bin].
# Each bin has its own factor, or the bins that borrow one hash would also share one byte.
_FACTORS = draws(_HASHED_BINS, "minhash factors") | np.uint64(1)


class Signatures:
    """The `Measure` for --near-duplicates. `holds` counts the corpus's kinds of document."""

    def __init__(self, holds: Counter[str]) -> None:
        self.parts = 3 if holds["pairs"] else 2 if holds["marked"] else 1
        self.key: object = "minhash" if self.parts == 1 else ["minhash", self.parts]
        self.dtype: np.dtype[Any] = np.dtype([("bands", "u1", (self.parts * BANDS, BAND_BINS))])

    def measure(self, passage: Passage) -> NDArray[Any]:
        if self.parts == 1:
            return _bytes_of(_filled_minima(passage))
        examples = Examples(passage)
        minima = [_filled_minima(part) for part in _parts_of(examples, self.parts)]
        if examples.have_short_answers.any():
            prompts = reduce(np.add, map(_whole_hashes, examples.all_but_answers().sections()))
            minima[0] ^= (prompts * examples.have_short_answers)[:, None]
        return np.concatenate(list(map(_bytes_of, minima)), axis=1)


class Unreadable:
    """The `Measure` that marks the documents whose ids do not tell enough to be compared.

    One unknown token can stand for a whole sentence, so different texts may have the same ids. So
    may questions about different images.
    """

    dtype: np.dtype[Any] = np.dtype([("is_unreadable", "?")])

    def __init__(self, signatures: Signatures) -> None:
        self._parts = signatures.parts
        self.key: object = "unreadable" if self._parts == 1 else ["unreadable", self._parts]

    def measure(self, passage: Passage) -> NDArray[Any]:
        if self._parts == 1:
            return _has_unknown(passage, MOST_UNKNOWN)
        examples = Examples(passage)
        found = [_has_unknown(part, MOST_UNKNOWN) for part in _parts_of(examples, self._parts)]
        is_prompt_hidden = _has_unknown(examples.all_but_answers(), 0) | examples.have_images
        return reduce(np.logical_or, found, is_prompt_hidden & examples.have_short_answers)


def distances(first: Bands, second: Bands) -> NDArray[np.uint8]:
    """Count the bins in which signatures differ, in the part that has most of those."""
    is_other = (first != second).reshape(len(first), first.shape[1] // BANDS, BINS)
    return np.asarray(is_other.view(np.uint8).sum(axis=2, dtype=np.uint8).max(axis=1))


def band_numbers(bands: Bands) -> Hashes:
    """Pad each band's six bytes to a number."""
    padded = np.zeros((*bands.shape[:2], 8), np.uint8)
    padded[..., :BAND_BINS] = bands
    return padded.view("<u8")[..., 0]


def _parts_of(examples: Examples, count: int) -> list[Passage]:
    rejected = [examples.answers(is_rejected=True)] if count == 3 else []
    return [examples.answers(), examples.own_text(), *rejected]


def _has_unknown(passage: Passage, share: float) -> Bools:
    unknown = totals(passage.ids == passage.table.unknown, passage.borders)
    return np.asarray(unknown > share * np.diff(passage.borders))


def _whole_hashes(passage: Passage) -> Hashes:
    """Signs count here, since 7 + 0 and 7 - 0 are two questions. Case and spaces do not."""
    running, borders = (
        RunningHash(passage.atoms["hash"], passage.atoms["size"]),
        passage.atom_borders,
    )
    return running.of(borders[:-1], borders[1:])


def _bytes_of(minima: Hashes) -> NDArray[np.uint8]:
    return ((minima * _FACTORS)[:, :BINS] >> np.uint64(56)).astype(np.uint8)


def _filled_minima(passage: Passage) -> Hashes:
    minima = reduce(np.minimum, map(_minima, passage.sections()))
    # A document without words is like only its exact copies.
    for document in np.flatnonzero(minima.min(axis=1) == _EMPTY):
        ids = passage.ids[passage.borders[document] : passage.borders[document + 1]]
        minima[document] = xxhash.xxh3_64_intdigest(ids.tobytes()) >> 1
    _fill_empty_bins(minima)
    return minima


def _minima(passage: Passage) -> Hashes:
    words = passage.words
    minima = np.full(len(passage) * _HASHED_BINS, _EMPTY)
    first_bins = np.arange(len(passage)) * _HASHED_BINS

    def add(hashes: Hashes, first_bins: NDArray[Any]) -> None:
        np.minimum.at(minima, (hashes >> np.uint64(57)).view(np.int64) + first_bins, hashes)

    shingles = words.ngrams(_SHINGLE)
    shingles[words.crossing(_SHINGLE)] = _EMPTY
    add(shingles, np.repeat(first_bins, words.counts)[: len(shingles)])
    short = np.flatnonzero((words.counts > 0) & (words.counts < _SHINGLE))
    add(words.phrases(words.borders[short], words.borders[short + 1]), first_bins[short])
    return minima.reshape(len(passage), _HASHED_BINS)


def _fill_empty_bins(minima: Hashes) -> None:
    sparse = np.flatnonzero(minima.max(axis=1) == _EMPTY)
    if len(sparse):
        is_full = minima[sparse] != _EMPTY
        ranks = _RANKS.take(np.flatnonzero(is_full) % _HASHED_BINS, axis=0)
        best = np.minimum.reduceat(ranks, offsets(is_full.sum(axis=1))[:-1], axis=0)
        minima[sparse] = minima[sparse[:, None], _DONORS[np.arange(_HASHED_BINS), best]]
