"""The training order: a pure function from (seed, position in the run) to a row.

Each epoch permutes blocks of neighbouring rows, then all the rows within each window of blocks. A
slow disk thus reads long stretches, while a batch still draws from all over the corpus.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.hashing import permutation

_BLOCK_TOKENS = 1 << 17
WINDOW = 128  # blocks


def block_rows(seq_len: int) -> int:
    return max(1, _BLOCK_TOKENS // seq_len)


class Order(NamedTuple):
    rows: int
    block: int  # rows
    seed: int

    def row_at(self, position: int) -> int:
        return int(self.rows_from(position)[0])

    def rows_from(self, position: int) -> NDArray[np.int64]:
        """To the end of that position's window."""
        epoch, position = divmod(position, self.rows)
        starts = _epoch(self, epoch)[1]
        window = int(np.searchsorted(starts, position, "right")) - 1
        return _window(self, epoch, window)[position - starts[window] :]

    def rows_at(self, positions: range) -> NDArray[np.int64]:
        """Within the first epoch."""
        starts = _epoch(self, 0)[1]
        first, last = np.searchsorted(starts, [positions[0], positions[-1]], "right") - 1
        rows = np.concatenate([_window(self, 0, window) for window in range(first, last + 1)])
        return rows[positions.start - starts[first] :][: len(positions)]


@lru_cache(maxsize=4)
def _epoch(order: Order, epoch: int) -> tuple[list[NDArray[np.int64]], NDArray[np.int64]]:
    """The blocks of each window, and the position at which each window starts."""
    rows, block, seed = order
    blocks = permutation(-(-rows // block), "blocks", seed, epoch)
    windows = np.array_split(blocks, -(-len(blocks) // WINDOW))  # even, so none mixes badly
    sizes = [np.minimum(rows - window * block, block).sum() for window in windows]
    return windows, np.cumsum([0, *sizes])


@lru_cache(maxsize=4)
def _window(order: Order, epoch: int, window: int) -> NDArray[np.int64]:
    rows, block, seed = order
    members = (_epoch(order, epoch)[0][window][:, None] * block + np.arange(block)).ravel()
    members = members[members < rows]
    return members[permutation(len(members), "rows", seed, epoch, window)]
