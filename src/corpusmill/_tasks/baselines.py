"""The simple alternatives to a model: linear models that count words, and the nearest example.

Their cost is bounded, since every score waits for one. Beyond the bounds they learn from a sample.
"""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge, SGDClassifier
from sklearn.svm import LinearSVC

from corpusmill._base.estimates import Floats
from corpusmill._base.hashing import permutation
from corpusmill._tasks.examples import Example

T = TypeVar("T")
Texts = Sequence[str]  # An example has one text, or two.

MOST_CHARACTERS = 30_000_000
MOST_LABELS = 200  # Each label is a model of its own.
_MOST_FOR_NGRAMS = 3_000_000  # With more text, whole words do about as well.
_MOST_FEATURES = 150_000
_MOST_TAGGED_WORDS = 300_000
_AT_ONCE = 1024
_CELLS_AT_ONCE = 4_000_000
_WORD = r"\w+|[^\w\s]"


def sample_of(items: Sequence[T], sizes: Sequence[int], most: int) -> list[T]:
    """Return all the items, or as many random ones as have `most` in size together."""
    order = permutation(len(items), "baseline")
    count = np.searchsorted(np.cumsum(np.array(sizes)[order]), most, "right")
    return [items[index] for index in sorted(order[: max(1, int(count))])]


def _parts(items: Sequence[T], size: int = _AT_ONCE) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


@contextmanager
def _quietly() -> Iterator[None]:
    """A baseline need not converge, and may have as many classes as examples."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("ignore", UserWarning)
        yield


class _Counts:
    """TF-IDF of words and pairs of words, and of character n-grams within words."""

    def __init__(self, known: Sequence[Texts]) -> None:
        texts = [text for own in known for text in own]
        usual = {"sublinear_tf": True, "max_features": _MOST_FEATURES}
        size = sum(map(len, texts))
        has_ngrams = size <= _MOST_FOR_NGRAMS
        lengths = (1, 2 if size <= 3 * _MOST_FOR_NGRAMS else 1)
        self._counters = [TfidfVectorizer(token_pattern=_WORD, ngram_range=lengths, **usual)]
        if has_ngrams:
            self._counters.append(TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **usual))
        width = len(known[0])
        # The last text is there so that the vocabulary is never empty.
        fitted = [counter.fit_transform([*texts, "."])[:-1] for counter in self._counters]
        self.known = self._joined(fitted, width)

    def of(self, examples: Sequence[Texts]) -> Any:
        texts = [text for own in examples for text in own]
        return self._joined([c.transform(texts) for c in self._counters], len(examples[0]))

    @staticmethod
    def _joined(matrices: list[Any], width: int) -> Any:
        """Of two texts, what they share and where they differ say more than each alone."""
        blocks = matrices
        if width == 2:
            blocks = []
            for first, second in ((matrix[0::2], matrix[1::2]) for matrix in matrices):
                shared = first.multiply(second)
                cosine = sparse.csr_matrix(shared.sum(1))
                blocks += [2 * cosine, shared, abs(first - second) / 2, first / 4, second / 4]
        return sparse.hstack(blocks, format="csr")


def _within_bounds(known: Sequence[Example]) -> list[Example]:
    return sample_of(known, [sum(map(len, example.texts)) for example in known], MOST_CHARACTERS)


def _predicted(model: Any, counts: _Counts, examples: Sequence[Example]) -> list[Any]:
    parts = _parts([example.texts for example in examples])
    return [guess for part in parts for guess in model.predict(counts.of(part)).tolist()]


def linear_classes(known: Sequence[Example], examples: Sequence[Example]) -> list[str]:
    known = _within_bounds(known)
    labels = [example.labels[0] for example in known]
    if len(set(labels)) == 1:
        return labels[:1] * len(examples)
    counts = _Counts([example.texts for example in known])
    with _quietly():
        model = LinearSVC(tol=0.01, random_state=0).fit(counts.known, labels)
    return _predicted(model, counts, examples)


def linear_label_sets(
    known: Sequence[Example], examples: Sequence[Example]
) -> list[tuple[str, ...]]:
    known = _within_bounds(known)
    counts, models = _Counts([example.texts for example in known]), {}
    always = set(known[0].labels).intersection(*(example.labels for example in known))
    for label in sorted({label for example in known for label in example.labels} - always):
        # Most texts lack any one label, and without weights it would hardly ever be given.
        model = LinearSVC(tol=0.01, class_weight="balanced", random_state=0)
        with _quietly():
            models[label] = model.fit(counts.known, [label in x.labels for x in known])
    guesses = []
    for part in _parts([example.texts for example in examples]):
        features = counts.of(part)
        has = {label: model.predict(features) for label, model in models.items()}
        guesses += [(*always, *(x for x in has if has[x][row])) for row in range(len(part))]
    return guesses


def counted_cosines(pairs: Sequence[Example]) -> Floats:
    """Tell how alike two texts are by their character n-grams, with no training."""
    counter = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    counts = counter.fit_transform([text for pair in pairs for text in pair.texts])
    return np.asarray(counts[0::2].multiply(counts[1::2]).sum(1)).ravel()


def linear_numbers(known: Sequence[Example], examples: Sequence[Example]) -> list[float]:
    known = _within_bounds(known)
    counts = _Counts([example.texts for example in known])
    model = Ridge(random_state=0).fit(counts.known, [float(x.labels[0]) for x in known])
    return _predicted(model, counts, examples)


def linear_tags(known: Sequence[Example], examples: Sequence[Example]) -> list[list[str]]:
    """Tag each word by its spelling and its neighbours."""
    known = sample_of(known, [len(example.texts) for example in known], _MOST_TAGGED_WORDS)
    tags = [tag for example in known for tag in example.labels]
    if len(set(tags)) == 1:
        return [tags[:1] * len(example.texts) for example in examples]
    counter = DictVectorizer(sort=False)
    features = counter.fit_transform(_word_features(known))
    passes = min(30, max(5, math.ceil(1_000_000 / len(tags))))
    model = SGDClassifier(alpha=2 / len(tags), max_iter=passes, tol=None, random_state=0)
    with _quietly():
        model.fit(_with_small_indices(features), tags)
    guesses = []
    for part in _parts(examples):
        found = iter(model.predict(counter.transform(_word_features(part))).tolist())
        guesses += [[next(found) for _ in example.texts] for example in part]
    return guesses


def _with_small_indices(matrix: Any) -> Any:
    """DictVectorizer may give 64-bit indices, which SGD refuses."""
    indices = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return sparse.csr_matrix((matrix.data, *indices), matrix.shape)


def _word_features(examples: Sequence[Example]) -> Iterator[dict[str, str]]:
    for example in examples:
        words = ["", *(word.lower() for word in example.texts), ""]
        shapes = ["", *map(_shape, example.texts), ""]
        for at, word in enumerate(words[1:-1], start=1):
            yield {
                "word": word,
                "before": words[at - 1],
                "after": words[at + 1],
                "shape": shapes[at],
                "shapes": " ".join(shapes[at - 1 : at + 2]),
                **{f"start{length}": word[:length] for length in (3, 5)},
                **{f"end{length}": word[-length:] for length in (1, 2, 3, 4)},
            }


def _shape(word: str) -> str:
    """Ankara'da gives Xx'x."""
    kinds = (
        "X" if c.isupper() else "x" if c.isalpha() else "0" if c.isdigit() else c for c in word
    )
    return re.sub(r"(.)\1+", r"\1", "".join(kinds))


def nearest(known: Sequence[str], texts: Sequence[str]) -> list[int]:
    """Return, for each text, the index of the known one that is most like it."""
    counts = _Counts([(text,) for text in known])
    by_feature, found = counts.known.T.tocsr(), list[int]()
    same = {text: index for index, text in enumerate(known)}
    for part in _parts(texts, max(1, min(_AT_ONCE, _CELLS_AT_ONCE // len(known)))):
        likeness = (counts.of([(text,) for text in part]) @ by_feature).toarray()
        found += map(same.get, part, likeness.argmax(1).tolist())
    return found


def nearest_labels(known: Sequence[Example], examples: Sequence[Example]) -> list[Sequence[str]]:
    known = _within_bounds(known)
    texts = [[" ".join(example.texts) for example in own] for own in (known, examples)]
    return [known[index].labels for index in nearest(*texts)]
