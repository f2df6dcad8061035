"""What all stages say of NumPy's arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def offsets(sizes: NDArray[Any]) -> Ints:
    """Where runs of these sizes begin, and the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])
