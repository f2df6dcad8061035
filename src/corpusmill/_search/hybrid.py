"""Hybrid search: one score from an embedder's cosine and from BM25.

An embedder misses names and rare words, and BM25 misses what is said in other words. So a window
gets its cosine, plus a bonus for its share of the query's words. No fixed weight would do, nor
would fusing ranks: the worse of the two methods would drag the better one down.
"""

from typing import Any

import numpy as np
from scipy import sparse

from corpusmill._base.arrays import Ints
from corpusmill._base.estimates import Floats
from corpusmill._search.bm25 import Bm25, Terms

# Embedders spread their cosines very differently, so the bonus counts in standard deviations.
_DEVIATIONS_FOR_ALL_WORDS = 40
_UNTRAINED_FACTOR = 10  # A model that has not learnt to embed can be sure of a wrong window.
_TINY = 1e-9


class Hybrid:
    """Scores all the windows that are searched, for some queries."""

    def __init__(
        self, queries: Terms, counts: Any, lengths: Ints, owners: Ints, is_trained: bool
    ) -> None:
        """Each window has a row of `Bm25.count`, a number of terms, and the index of its text."""
        windows = np.arange(len(owners))
        joined = sparse.csr_matrix((np.ones(len(owners)), (owners, windows)))
        self._in_windows = Bm25(queries).fit(counts, lengths)
        self._in_texts = Bm25(queries).fit(joined @ counts, joined @ lengths)
        self._owners = owners
        self._weight = _DEVIATIONS_FOR_ALL_WORDS * (1 if is_trained else _UNTRAINED_FACTOR)

    def scores(self, cosines: Floats, some: slice) -> Floats:
        """Each of these queries has a row, with a column for every window."""
        # A query's words may lie in several windows of the text that answers it.
        shares = (self._in_windows.shares(some) + self._in_texts.shares(some)[:, self._owners]) / 2
        # The method whose best window stands out more has the greater say.
        trust = _peak(shares) / np.maximum(_peak(cosines), 1)
        # A few shared words are mostly chance, and the square leaves little of them.
        return np.asarray(cosines + self._weight * trust * _spread(cosines) * shares**2)


def _spread(scores: Floats) -> Floats:
    return np.asarray(np.maximum(scores.std(axis=1, keepdims=True), _TINY))


def _peak(scores: Floats) -> Floats:
    """Return by how many standard deviations each row's best score is above its mean."""
    lead = scores.max(axis=1, keepdims=True) - scores.mean(axis=1, keepdims=True)
    return np.asarray(lead / _spread(scores))
