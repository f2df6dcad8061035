"""A fast path for the commonest rows: causal ones, of documents without marks.

It builds a whole batch at once, and a property test holds its rows equal to `RowDataset.label`'s.
A row block is kept as lists of array views, so a token is copied only once, into its batch. The row
"< a b c > < d _" (BOS, EOS and padding) is kept as

    ids          [<] [a b c] [>] [<] [d] [_]
    positions    [0 1 2 3 4] [0 1] [-1]

The labels and the attention mask follow from the positions.
"""

from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._rows.collating import StackedRows
from corpusmill._rows.masking import IGNORED
from corpusmill._rows.source import BlockCache, RowSource


class _PlainBlock(NamedTuple):
    """The views of all a block's rows. A list for each row would keep the garbage collector busy.

    Row `i` of the block has `ids[id_borders[i] : id_borders[i + 1]]`, and likewise its positions.
    """

    ids: list[NDArray[Any]]
    positions: list[Ints]  # Padding has the position -1.
    id_borders: list[int]
    position_borders: list[int]


def _read_block(source: RowSource, all_positions: Ints, first: int) -> _PlainBlock:
    """Read the block that starts at row `first`. `all_positions` counts from 0 to a row's end."""
    seq_len, gap, framing = source.layout.seq_len, source.layout.gap, source.layout.framing
    pieces, borders = source.plan.pieces(first, min(first + source.block, len(source)))
    bodies = source.documents.gather(pieces["start"], pieces["length"])
    frames = np.hstack([pieces["head"], pieces["tail"]]).tolist()
    dtype = bodies[0].dtype
    head, tail = np.array(framing.head, dtype), np.array(framing.tail, dtype)
    pad_ids = np.broadcast_to(dtype.type(source.pad), seq_len)
    pad_positions = np.broadcast_to(-1, seq_len)

    ids, positions = [], []
    id_borders, position_borders = [0], [0]
    for first_piece, stop_piece in pairwise(borders):
        free = seq_len
        for piece in range(first_piece, stop_piece):
            head_start, head_stop, tail_start, tail_stop = frames[piece]
            body = bodies[piece]
            if head_stop > head_start:
                ids.append(head[head_start:head_stop])
            ids.append(body)
            if tail_stop > tail_start:
                ids.append(tail[tail_start:tail_stop])
            size = head_stop - head_start + len(body) + tail_stop - tail_start
            positions.append(all_positions if size == seq_len else all_positions[:size])
            padding = gap if piece + 1 < stop_piece else free - size
            if padding:
                ids.append(pad_ids[:padding])
                positions.append(pad_positions[:padding])
            free -= size + padding
        id_borders.append(len(ids))
        position_borders.append(len(positions))
    return _PlainBlock(ids, positions, id_borders, position_borders)


class PlainReader(BlockCache[_PlainBlock]):
    """Gives labelled rows, a batch at a time, from a cache of up to `blocks` row blocks."""

    def __init__(self, source: RowSource, blocks: int) -> None:
        all_positions = np.arange(source.layout.seq_len)
        super().__init__(source, blocks, partial(_read_block, source, all_positions))

    def rows(self, numbers: Iterable[int]) -> StackedRows:
        rows_per_block, seq_len = self._source.block, self._source.layout.seq_len
        id_views, position_views = [], []
        for row in numbers:
            block_ids, block_positions, id_borders, position_borders = self.block_of(row)
            index = row % rows_per_block
            id_views += block_ids[id_borders[index] : id_borders[index + 1]]
            position_views += block_positions[position_borders[index] : position_borders[index + 1]]
        ids = np.concatenate(id_views).astype(np.int64)
        positions = np.concatenate(position_views)

        labels = ids.copy()
        untrained = np.flatnonzero(positions <= 0)  # These start a piece, or are padding.
        labels[untrained] = IGNORED
        padding = untrained[positions[untrained] < 0]
        positions[padding] = 0
        attention = np.ones(len(ids), np.int64)
        attention[padding] = 0
        arrays = (ids, labels, positions, attention)
        return StackedRows(*(array.reshape(-1, seq_len) for array in arrays))
