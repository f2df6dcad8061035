"""MinHash signatures of documents' word 5-grams, by one-permutation hashing.

A 5-gram's hash chooses one of 128 bins, and each bin keeps its least hash. Two documents then
agree in a bin as often as their Jaccard similarity says. A signature keeps a byte of each bin.
"""

from functools import reduce
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.arrays import offsets
from corpusmill._base.hashing import draws
from corpusmill._curate.measures.words import Hashes, Passage, totals

BANDS, BAND_BINS = 21, 6  # A pair at 0.8 agrees in all of some band with a chance of 99.8%.
BINS = BANDS * BAND_BINS
_SHINGLE = 5
_MOST_UNKNOWN = 0.05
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
    """The `Measure` for --near-duplicates."""

    key: object = "minhash"
    dtype: np.dtype[Any] = np.dtype([("bands", "u1", (BANDS, BAND_BINS))])

    def measure(self, passage: Passage) -> NDArray[Any]:
        minima = reduce(np.minimum, map(_minima, passage.sections()))
        # A document without words is like only its exact copies.
        for document in np.flatnonzero(minima.min(axis=1) == _EMPTY):
            ids = passage.ids[passage.borders[document] : passage.borders[document + 1]]
            minima[document] = xxhash.xxh3_64_intdigest(ids.tobytes()) >> 1
        _fill_empty_bins(minima)
        return ((minima * _FACTORS)[:, :BINS] >> np.uint64(56)).astype(np.uint8)


class Unreadable:
    """The `Measure` that marks the documents which have too many unknown tokens to be compared.

    One such token can stand for a whole sentence, so different texts may have the same ids.
    """

    key: object = "unreadable"
    dtype: np.dtype[Any] = np.dtype([("is_unreadable", "?")])

    def measure(self, passage: Passage) -> NDArray[Any]:
        unknown = totals(passage.ids == passage.table.unknown, passage.borders)
        return np.asarray(unknown > _MOST_UNKNOWN * np.diff(passage.borders))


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
