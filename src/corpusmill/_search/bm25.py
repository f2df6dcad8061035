"""BM25, the simple alternative to an embedder, with Lucene's formula and constants."""

import re
import unicodedata
from collections.abc import Sequence
from functools import partial

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from corpusmill._base.estimates import Floats
from corpusmill._search.pairs import UNSPACED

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


class Bm25:
    """With `letters`, words are cut to so many, which stands in for a stemmer in any language."""

    def __init__(self, passages: Sequence[str], letters: int | None = None) -> None:
        self._counter = CountVectorizer(analyzer=partial(terms_of, letters=letters), dtype=float)
        # The last text is there so that the vocabulary is never empty.
        counts = self._counter.fit_transform([*passages, "0"])[:-1].tocoo()
        lengths = np.bincount(counts.row, counts.data, len(passages))
        having = np.bincount(counts.col, minlength=counts.shape[1])
        rarity = np.log1p((len(passages) - having + 0.5) / (having + 0.5))
        damping = _K1 * (1 - _B + _B * lengths / max(lengths.mean(), 1e-9))
        counts.data = rarity[counts.col] * counts.data / (counts.data + damping[counts.row])
        self._weights = counts.T.tocsr()

    def scores(self, queries: Sequence[str]) -> Floats:
        return np.asarray((self._counter.transform(queries) @ self._weights).toarray())
