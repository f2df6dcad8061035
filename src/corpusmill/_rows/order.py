"""The training order: a pure function from (seed, position in the run) to a row.

Each epoch permutes blocks of neighbouring rows, then all the rows within each window of blocks. A
slow disk thus reads long stretches, while a batch still draws from all over the corpus.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.hashing import permutation

BLOCK = 128  # rows
WINDOW = 128  # blocks


@lru_cache(maxsize=4)
def _epoch(rows: int, seed: int, epoch: int) -> tuple[list[NDArray[np.int64]], NDArray[np.int64]]:
    """The blocks of each window, and the position at which each window starts."""
    blocks = permutation(-(-rows // BLOCK), "blocks", seed, epoch)
    windows = np.array_split(blocks, -(-len(blocks) // WINDOW))  # even, so none mixes badly
    sizes = [np.minimum(rows - window * BLOCK, BLOCK).sum() for window in windows]
    return windows, np.cumsum([0, *sizes])


@lru_cache(maxsize=4)
def _window(rows: int, seed: int, epoch: int, window: int) -> NDArray[np.int64]:
    members = (_epoch(rows, seed, epoch)[0][window][:, None] * BLOCK + np.arange(BLOCK)).ravel()
    members = members[members < rows]
    return members[permutation(len(members), "rows", seed, epoch, window)]


def row_at(position: int, rows: int, seed: int) -> int:
    epoch, position = divmod(position, rows)
    starts = _epoch(rows, seed, epoch)[1]
    window = int(np.searchsorted(starts, position, "right")) - 1
    return int(_window(rows, seed, epoch, window)[position - starts[window]])
