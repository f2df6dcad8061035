"""BM25, which ranks texts by the words of a query, with Lucene's formula and constants."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from corpusmill._base.arrays import Ints
from corpusmill._base.estimates import Floats
from corpusmill._search.pairs import UNSPACED

STEM = 5  # Cutting words to so many letters stands in for a stemmer in any language.
_K1, _B = 1.2, 0.75
_UNSPACED = re.compile(f"([{UNSPACED}]+)")  # There, a term is any two neighbouring characters.


class _Separators(dict[int, int]):
    """Maps all but letters, marks and digits to spaces. A pattern would split at Hindi's vowels."""

    def __missing__(self, code: int) -> int:
        self[code] = code if unicodedata.category(chr(code))[0] in "LMN" else ord(" ")
        return self[code]


_SEPARATORS = _Separators()


def terms_of(text: str, letters: int | None = None) -> list[str]:
    """Return a text's words, or their first letters. Turkish's four i's all count as one."""
    text = unicodedata.normalize("NFKC", text).replace("İ", "i").replace("ı", "i").casefold()
    terms = []
    for number, part in enumerate(_UNSPACED.split(text.translate(_SEPARATORS))):
        if number % 2:
            terms += [part[start : start + 2] for start in range(max(1, len(part) - 1))]
        else:
            terms += [word[:letters] for word in part.split()]
    return terms


class Terms(NamedTuple):
    """The hashed terms of some texts, one text after the other."""

    hashes: NDArray[np.uint32]
    counts: Ints

    @classmethod
    def of(cls, texts: Sequence[str], letters: int | None = STEM) -> "Terms":
        terms = [terms_of(text, letters) for text in texts]
        hashes = (zlib.crc32(term.encode()) for own in terms for term in own)
        return cls(np.fromiter(hashes, np.uint32), np.fromiter(map(len, terms), np.int64))


class Bm25:
    """Scores texts for some queries, so that only the terms of those queries need be counted."""

    def __init__(self, queries: Terms) -> None:
        self._known = np.unique(queries.hashes)
        self._queries = self.count(queries)

    def count(self, terms: Terms) -> Any:
        """Return a sparse row of counts for each text, with a column for each term of a query."""
        places = np.flatnonzero(np.isin(terms.hashes, self._known, kind="sort"))
        rows = np.searchsorted(np.cumsum(terms.counts), places, "right")
        columns = np.searchsorted(self._known, terms.hashes[places])
        shape = len(terms.counts), len(self._known)
        return sparse.csr_matrix((np.ones(len(rows)), (rows, columns)), shape)

    def fit(self, counts: Any, lengths: Ints) -> "Bm25":
        """Take what `count` has given for all the texts, and how many terms each has."""
        weights = counts.tocoo(copy=True)
        having = np.bincount(weights.col, minlength=len(self._known))
        self._rarity = np.log1p((len(lengths) - having + 0.5) / (having + 0.5))
        damping = _K1 * (1 - _B + _B * lengths / max(lengths.mean(), 1e-9))
        weights.data *= self._rarity[weights.col] / (weights.data + damping[weights.row])
        self._weights = weights.T.tocsr()
        return self

    @classmethod
    def of(cls, queries: Sequence[str], texts: Sequence[str], letters: int | None) -> "Bm25":
        bm25, terms = cls(Terms.of(queries, letters)), Terms.of(texts, letters)
        return bm25.fit(bm25.count(terms), terms.counts)

    def scores(self, some: slice) -> Floats:
        """Give some of the queries a row each."""
        return np.asarray((self._queries[some] @ self._weights).toarray())

    def shares(self, some: slice) -> Floats:
        """Return the scores as shares of the most that any text could get for their query."""
        most = np.maximum(self._queries[some] @ self._rarity, 1e-9)
        return np.asarray(self.scores(some) / most[:, None])
