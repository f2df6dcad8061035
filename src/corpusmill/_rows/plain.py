"""The commonest rows, a batch at a time: causal ones, of documents without marks.

A block is kept as the runs that its rows consist of, so a token is first copied into its batch.
The rows equal what laying them out gives.
"""

from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._rows.collating import Together
from corpusmill._rows.masking import IGNORED
from corpusmill._rows.source import BlockCache, RowSource


class _Runs(NamedTuple):
    """Flat, since a list for each row would keep the garbage collector busy."""

    ids: list[NDArray[Any]]
    positions: list[NDArray[np.int64]]  # -1 on padding
    id_edges: list[int]  # where each row's runs begin and end
    position_edges: list[int]


def _runs(sheet: RowSource, counting: NDArray[np.int64], first: int) -> _Runs:
    length, gap = sheet.layout.seq_len, sheet.layout.gap
    pieces, borders = sheet.plan.pieces(first, min(first + sheet.block, len(sheet)))
    bodies = sheet.documents.gather(pieces["start"], pieces["length"])
    head, tail = (np.array(ids, bodies[0].dtype) for ids in sheet.layout.framing[:2])
    pads, blanks = np.broadcast_to(head.dtype.type(sheet.pad), length), np.broadcast_to(-1, length)
    frames = np.hstack([pieces["head"], pieces["tail"]]).tolist()
    ids, positions, id_edges, position_edges = runs = _Runs([], [], [0], [0])
    for start, stop in pairwise(borders):
        free = length
        for at in range(start, stop):
            head_from, head_to, tail_from, tail_to = frames[at]
            if head_to > head_from:
                ids.append(head[head_from:head_to])
            ids.append(body := bodies[at])
            if tail_to > tail_from:
                ids.append(tail[tail_from:tail_to])
            size = head_to - head_from + len(body) + tail_to - tail_from
            positions.append(counting if size == length else counting[:size])
            blank = gap if at + 1 < stop else free - size
            if blank:
                ids.append(pads[:blank])
                positions.append(blanks[:blank])
            free -= size + blank
        id_edges.append(len(ids))
        position_edges.append(len(positions))
    return runs


class PlainReader(BlockCache[_Runs]):
    def __init__(self, sheet: RowSource, blocks: int) -> None:
        super().__init__(sheet, blocks, partial(_runs, sheet, np.arange(sheet.layout.seq_len)))

    def rows(self, numbers: Iterable[int]) -> Together:
        size, block_of, length = self._sheet.block, self.block_of, self._sheet.layout.seq_len
        id_runs, position_runs = [], []
        for row in numbers:
            (its_ids, its_positions, id_edges, position_edges), at = block_of(row), row % size
            id_runs += its_ids[id_edges[at] : id_edges[at + 1]]
            position_runs += its_positions[position_edges[at] : position_edges[at + 1]]
        ids, positions = np.concatenate(id_runs).astype(np.int64), np.concatenate(position_runs)
        labels, attention = ids.copy(), np.ones(len(ids), np.int64)
        untrained = np.flatnonzero(positions <= 0)
        labels[untrained] = IGNORED
        padding = untrained[positions[untrained] < 0]
        positions[padding] = attention[padding] = 0
        return Together(*(a.reshape(-1, length) for a in (ids, labels, positions, attention)))
