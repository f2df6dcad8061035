"""The training order: a pure function from a seed and a position in the run to a row.

Each epoch shuffles the row blocks, and then all the rows within each window of blocks. So a slow
disk gets long reads, while a batch still draws from all over the corpus. With 8 rows, blocks of 2
rows, windows of 2 blocks and the seed 0, the first epoch comes about like this:

    blocks                     [0 1] [2 3] [4 5] [6 7]
    shuffled, in windows       [6 7] [0 1]  |  [2 3] [4 5]
    each window shuffled       1 6 0 7  |  5 4 2 3

A position is found from its epoch and its window alone, so resuming needs no state.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from corpusmill._base.arrays import Ints
from corpusmill._base.hashing import permutation

_BLOCK_TOKENS = 1 << 17
WINDOW = 128  # A window has at most this many blocks.


def block_rows(seq_len: int) -> int:
    """Return the number of rows in a row block."""
    return max(1, _BLOCK_TOKENS // seq_len)


class Order(NamedTuple):
    """The order of `rows` rows, in blocks of `block` rows, over any number of epochs."""

    rows: int
    block: int
    seed: int

    def row_at(self, position: int) -> int:
        return int(self.rows_from(position)[0])

    def rows_from(self, position: int) -> Ints:
        """Return the rows from a position to the end of its window."""
        epoch, position = divmod(position, self.rows)
        starts = _windows(self, epoch).starts
        window = int(np.searchsorted(starts, position, "right")) - 1
        return _shuffled_rows(self, epoch, window)[position - starts[window] :]

    def positions_of(self, rows: Ints, epoch: int) -> Iterator[int]:
        """Yield the positions at which an epoch has these rows, in order."""
        blocks, starts = _windows(self, epoch)
        their_blocks = set((rows // self.block).tolist())
        for window, numbers in enumerate(blocks):
            if not their_blocks.isdisjoint(numbers.tolist()):
                places = np.flatnonzero(np.isin(_shuffled_rows(self, epoch, window), rows))
                yield from (epoch * self.rows + starts[window] + places).tolist()

    def rows_at(self, positions: range) -> Ints:
        """Return the rows at consecutive positions, which must lie in the first epoch."""
        starts = _windows(self, 0).starts
        first, last = np.searchsorted(starts, [positions[0], positions[-1]], "right") - 1
        windows = [_shuffled_rows(self, 0, window) for window in range(first, last + 1)]
        offset = positions.start - starts[first]
        return np.concatenate(windows)[offset : offset + len(positions)]


class _Windows(NamedTuple):
    """The windows of one epoch."""

    blocks: list[Ints]  # These are the numbers of each window's blocks.
    starts: Ints  # Each window starts at this position of the epoch.


@lru_cache(maxsize=4)
def _windows(order: Order, epoch: int) -> _Windows:
    block_count = -(-order.rows // order.block)
    blocks = permutation(block_count, "blocks", order.seed, epoch)
    # The windows are of about equal size, since a small last one would mix badly.
    windows = np.array_split(blocks, -(-block_count // WINDOW))
    # The corpus's last block may have fewer rows than the others.
    sizes = [np.minimum(order.rows - window * order.block, order.block).sum() for window in windows]
    return _Windows(windows, np.cumsum([0, *sizes]))


@lru_cache(maxsize=4)
def _shuffled_rows(order: Order, epoch: int, window: int) -> Ints:
    first_rows = _windows(order, epoch).blocks[window] * order.block
    rows = (first_rows[:, None] + np.arange(order.block)).ravel()
    rows = rows[rows < order.rows]
    return rows[permutation(len(rows), "rows", order.seed, epoch, window)]
