"""Hybrid search: one score from an embedder's cosine and from BM25.

An embedder misses names and rare words, and BM25 misses what is said in other words. So a window
gets its cosine, plus a bonus for its share of the query's words. Fusing ranks would not do: that
gives the worse of the two methods an equal say, and then loses to the better one.
"""

import numpy as np

from corpusmill._base.estimates import Floats

# Embedders spread their cosines very differently, so the bonus counts in standard deviations.
_DEVIATIONS_FOR_ALL_WORDS = 12


def hybrid_scores(cosines: Floats, shares: Floats) -> Floats:
    """Each query has a row, with a column for every window that is searched."""
    spread = cosines.std(axis=1, keepdims=True)
    return np.asarray(cosines + _DEVIATIONS_FOR_ALL_WORDS * spread * shares)
