"""NumPy helpers that every stage uses."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def offsets(sizes: NDArray[Any]) -> Ints:
    """Return where runs of these sizes begin and the last one ends: [2, 3] gives [0, 2, 5]."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
