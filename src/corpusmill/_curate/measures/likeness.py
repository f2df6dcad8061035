"""How like a sample of good text a document is, by a linear classifier.

Its features are hashed words and pairs of words. It is a logistic regression that learns to tell
stretches of the sample from stretches of the corpus, and a document's score is its words' mean.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import digest, scrambled, seed_of
from corpusmill._base.units import MB, plural
from corpusmill._curate.attributes import Attributes
from corpusmill._curate.measures.words import Passage, passages_of, totals
from corpusmill._curate.samples import Text, draw_documents, read_middles, tokenized

_BITS = 20
_STRETCH = 32  # An example has up to so many words.
_FEWEST_WORDS = 20
_SAMPLE_CHARACTERS, _PIECE_CHARACTERS = 2 * MB, 2000
_CORPUS_DOCUMENTS, _CORPUS_TOKENS = 2000, 200
_STEPS, _RATE, _DAMPING = 25, 0.5, 4.0
_SCALE = 1024  # The weights are stored as whole numbers, so that their sums are exact.
_PRIOR_WORDS = 16  # A short document's score is drawn towards the corpus's mean, which is 0.


def _features(passage: Passage) -> tuple[Ints, Ints]:
    """Return the feature of each word, and that of its pair with the next one."""
    words, shift = passage.words, np.uint64(64 - _BITS)
    singles, pairs = words.ngrams(1), np.zeros(len(words), np.uint64)
    pairs[:-1] = words.ngrams(2)
    pairs[words.crossing(2)] = 0
    return (singles >> shift).view(np.int64), (pairs >> shift).view(np.int64)


class Likeness:
    """The `Measure` for --like."""

    dtype: np.dtype[Any] = np.dtype([("score", "<f4")])

    def __init__(self, texts: list[Text], attributes: Attributes) -> None:
        pieces = _draw_pieces(texts)
        stored = attributes.remembered(["like", digest(pieces)], lambda: _learn(pieces, attributes))
        self._weights = np.frombuffer(stored, "<i2", 1 << _BITS)
        # This is how well it tells stretches that it has not seen, if there are enough of those.
        self.accuracy: float | None = int(np.frombuffer(stored[-2:], "<i2")[0]) / 1000 or None
        self.key: object = ["like", xxhash.xxh3_128_hexdigest(stored)]

    def measure(self, passage: Passage) -> NDArray[Any]:
        head = next(passage.sections())
        singles, pairs = (self._weights.take(f).astype(np.int64) for f in _features(head))
        sums = totals(singles + pairs, head.words.borders)
        return np.asarray(sums / _SCALE / (head.words.counts + _PRIOR_WORDS), np.float32)


def _draw_pieces(texts: list[Text]) -> list[str]:
    """Take an even part of a large sample. Short texts are joined, as in a document."""
    borders = offsets(np.fromiter((len(text.text) + 1 for text in texts), np.int64))
    starts = range(0, borders[-1] - 1, _PIECE_CHARACTERS)
    drawn = sorted(starts, key=lambda start: seed_of("like", start))

    def piece(start: int) -> str:
        """Joining all the texts would take up to four times their memory."""
        stop = start + _PIECE_CHARACTERS
        first, last = np.searchsorted(borders[:-1], [start, stop], "right") - 1
        own = zip(texts[first : last + 1], borders[first : last + 1].tolist(), strict=True)
        parts = (text.text[max(0, start - at) : stop - at] for text, at in own)
        return "\n".join(parts)[:_PIECE_CHARACTERS]

    return list(map(piece, drawn[: _SAMPLE_CHARACTERS // _PIECE_CHARACTERS]))


class _Examples(NamedTuple):
    features: Ints  # There are two rows, with a column for each word.
    sizes: Ints  # Each example has so many consecutive words.
    documents: Ints  # Each is a part of this document.

    @classmethod
    def of(cls, passages: Iterable[Passage]) -> "_Examples":
        features, counts = [np.empty((2, 0), np.int64)], [np.empty(0, np.int64)]
        for passage in passages:
            features.append(np.array(_features(passage)))
            counts.append(passage.words.counts)
        words = np.concatenate(counts)
        parts = -(-words // _STRETCH)
        documents = np.repeat(np.arange(len(words)), parts)
        earlier = (np.arange(len(documents)) - offsets(parts)[documents]) * _STRETCH
        sizes = np.minimum(words[documents] - earlier, _STRETCH)
        return cls(np.concatenate(features, axis=1), sizes, documents)


def _learn(pieces: list[str], attributes: Attributes) -> bytes:
    """Return the weights, and after them the accuracy in thousandths."""
    corpus = attributes.corpus
    ids = read_middles(corpus, draw_documents(corpus, _CORPUS_DOCUMENTS, "like"), _CORPUS_TOKENS)
    borders = offsets(np.array([len(middle) for middle in ids]))
    usual = _Examples.of(passages_of(attributes.table, np.concatenate(ids), borders))
    good = _Examples.of(passage for passage, _ in tokenized(pieces, attributes))
    if good.sizes.sum() < _FEWEST_WORDS or not usual.sizes.sum():
        raise CorpusmillError(
            f"--like has {plural(int(good.sizes.sum()), 'word')} that this tokenizer knows, and "
            "there is nothing to learn from. Give at least a few pages of good text."
        )
    both = _Examples(*(np.concatenate(pair, axis=-1) for pair in zip(good, usual, strict=True)))
    is_good = np.arange(len(both.sizes)) < len(good.sizes)
    is_held_out = scrambled(both.documents.view(np.uint64), 0) % np.uint64(10) == 0
    if min(good.documents[-1], usual.documents[-1]) < 100:
        is_held_out[:] = False
    weights, margins = _fit(both, is_good, ~is_held_out)

    accuracy = 0.0
    if is_held_out.any():
        is_right = (margins > 0) == is_good
        accuracy = sum(is_right[is_held_out & (is_good == side)].mean() / 2 for side in (0, 1))
    weights -= weights[usual.features].mean()
    stored = np.append(weights * _SCALE, accuracy * 1000).round().clip(-32767, 32767)
    return stored.astype("<i2").tobytes()


def _fit(examples: _Examples, is_good: Any, is_trained: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Run AdaGrad on all examples at once. Return each feature's weight and each example's margin.

    Both classes weigh the same. The damping keeps a rare word from being learnt by heart.
    """
    used = np.flatnonzero(np.bincount(examples.features.ravel(), minlength=1 << _BITS))
    numbers = np.zeros(1 << _BITS, np.int64)
    numbers[used] = np.arange(len(used))
    features, starts = numbers[examples.features], offsets(examples.sizes)[:-1]
    counts = np.bincount(is_good[is_trained], minlength=2)
    importance = is_trained * (counts.min() / counts)[is_good.astype(np.int64)]
    weights, squares = np.zeros(len(used)), np.zeros(len(used))
    margins = np.zeros(len(starts))
    for _ in range(_STEPS):
        errors = importance * (0.5 + 0.5 * np.tanh(margins / 2) - is_good)
        by_word = np.repeat(errors, examples.sizes)
        gradient = sum(np.bincount(row, by_word, len(used)) for row in features)
        squares += gradient * gradient
        weights -= _RATE * gradient / (np.sqrt(squares) + _DAMPING)
        margins = np.add.reduceat(weights.take(features).sum(axis=0), starts) / np.sqrt(_STRETCH)
    by_feature = np.zeros(1 << _BITS)
    by_feature[used] = weights
    return by_feature, margins
