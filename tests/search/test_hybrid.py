"""Neither of the two methods of `search` may drag the better one down."""

import numpy as np
import pytest

from corpusmill._search.scoring import Embedded, Retrieval
from corpusmill._tasks.embedder import PassageVectors
from corpusmill._tasks.examples import Example

COUNT, WIDTH = 300, 64


def words(rng, count):
    """Some are common and most are rare, as in a language."""
    return [f"w{number}" for number in rng.zipf(1.2, count) % 5000]


def retrieval(rng, own_words):
    """Each query has eight words, and so many of them are its passage's."""
    passages = [words(rng, 60) for _ in range(COUNT)]
    queries = [[*rng.choice(own, own_words), *words(rng, 8 - own_words)] for own in passages]
    pairs = zip(queries, passages, strict=True)
    return Retrieval("test", [Example((" ".join(q),), (" ".join(p),)) for q, p in pairs])


def embedded(rng, test, likeness):
    """Each query's vector is noise, plus so much of its passage's."""
    passages = rng.normal(size=(COUNT, WIDTH))
    queries = likeness * passages + rng.normal(size=passages.shape)
    queries, passages = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (queries, passages))
    spans = np.array([(0, len(text)) for text in test.passages])
    return Embedded(queries, PassageVectors(passages, np.ones(COUNT, int), spans))


@pytest.mark.parametrize(
    ("own_words", "likeness", "is_trained", "most_lost"),
    # In the last case, a wrong passage sometimes has all of a query's words by chance.
    [(6, 0.0, False, 0.01), (6, 0.1, True, 0.01), (0, 1.0, True, 0.1)],
    ids=["any model", "a weak embedder", "other words"],
)
def test_the_better_method_is_nearly_matched_where_the_other_is_useless(
    own_words, likeness, is_trained, most_lost
):
    rng = np.random.default_rng(0)
    test = retrieval(rng, own_words)
    found = embedded(rng, test, likeness)
    worse, better = sorted(x["mrr"].value for x in (test.by_cosine(found), test.by_words[1].scores))
    assert better - worse > 0.7
    assert test.by_hybrid(found, is_trained)["mrr"].value > better - most_lost


def test_two_middling_methods_are_better_together():
    rng = np.random.default_rng(0)
    test = retrieval(rng, 3)
    found = embedded(rng, test, 0.35)
    better = max(x["mrr"].value for x in (test.by_cosine(found), test.by_words[1].scores))
    assert test.by_hybrid(found, is_trained=True)["mrr"].value > better + 0.05


def test_a_passage_gains_from_the_words_in_its_other_windows():
    passages = [
        "red hinge and more . flat door and more",
        "red hinge and more",
        "flat door and more",
    ]
    test = Retrieval("test", [Example(("red hinge flat door",), (passages[0],))], passages[1:])
    spans = np.array([(0, 19), (20, 39), (0, 18), (0, 18)])
    alike = PassageVectors(np.ones((4, 1)), np.array([2, 1, 1]), spans)
    assert test.by_hybrid(Embedded(np.ones((1, 1)), alike), True)["mrr"].value == 1
