"""NumPy helpers that every stage uses."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def offsets(sizes: NDArray[Any]) -> Ints:
    """Return where runs of these sizes begin and the last one ends: [2, 3] gives [0, 2, 5]."""
    borders = np.empty(len(sizes) + 1, np.int64)
    borders[0] = 0
    np.add.accumulate(sizes, dtype=np.int64, out=borders[1:])
    return borders
