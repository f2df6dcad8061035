"""How alike two texts are to a model: the cosine of their vectors.

Some published models were made for just that, and then beat what a few examples can teach.
"""

from collections.abc import Sequence

import numpy as np

from corpusmill._base.estimates import Floats
from corpusmill._tasks.embedder import Embedder
from corpusmill._tasks.examples import Example
from corpusmill._tasks.scores import numbers_of

_FITTED_ON = 200  # A straight line from the cosine to the number needs no more examples.


def cosines(embedder: Embedder, pairs: Sequence[Example]) -> Floats:
    vectors = embedder.queries([text for pair in pairs for text in pair.texts])
    return np.asarray((vectors[0::2] * vectors[1::2]).sum(1), np.float64)


def by_cosine(
    embedder: Embedder, known: Sequence[Example], examples: Sequence[Example]
) -> list[float]:
    """Predict the examples' numbers, on the scale of the `known` ones."""
    some = known[:: max(1, len(known) // _FITTED_ON)]
    inputs = np.column_stack([cosines(embedder, some), np.ones(len(some))])
    slope, intercept = np.linalg.lstsq(inputs, numbers_of(some))[0]
    return list((slope * cosines(embedder, examples) + intercept).tolist())
