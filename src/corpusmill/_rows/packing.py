"""Which pieces of which documents share a row. It needs only lengths, and drops nothing."""

from bisect import bisect_left, insort
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class Load(NamedTuple):
    """A group of documents to pack."""

    lengths: Ints
    overheads: Ints  # what each piece of a document needs besides its own tokens
    solid: dict[int, list[tuple[int, int]]]  # a document's stretches that must not be split


class Pieces(NamedTuple):
    """In row order. Rows are numbered over all the groups that a packer has been given."""

    rows: Ints
    documents: Ints  # within the group
    offsets: Ints
    lengths: Ints


class Packer(Protocol):
    def __init__(self, seq_len: int) -> None: ...
    def pack(self, load: Load) -> Pieces: ...


def _fitting(offset: int, size: int, solid: list[tuple[int, int]]) -> int:
    return next((start - offset for start, stop in solid if start < offset + size < stop), size)


def split(load: Load, seq_len: int) -> tuple[Ints, Ints, Ints]:
    """Documents in pieces of at most a row: which, from where, how long."""
    lengths, rooms = load.lengths, seq_len - load.overheads
    counts, by_hand = -(-lengths // rooms), {}
    for document, solid in load.solid.items():
        offsets = [0]
        while offsets[-1] + rooms[document] < lengths[document]:
            offsets.append(offsets[-1] + _fitting(offsets[-1], int(rooms[document]), solid))
        counts[document], by_hand[document] = len(offsets), offsets
    documents, firsts = np.repeat(np.arange(len(lengths)), counts), np.cumsum(counts) - counts
    starts = (np.arange(len(documents)) - firsts[documents]) * rooms[documents]
    for document, offsets in by_hand.items():
        starts[firsts[document] :][: len(offsets)] = offsets
    stops = np.roll(starts, -1)
    return documents, starts, np.where(stops, stops, lengths[documents]) - starts


class Binned:
    """The base of packers that put whole pieces into rows."""

    def __init__(self, seq_len: int) -> None:
        self._seq_len, self._rows = seq_len, 0

    def bins(self, costs: Ints) -> tuple[Ints, Ints]:
        """The pieces in row order, and the bin of each. Here a row for each piece."""
        return np.arange(len(costs)), np.arange(len(costs))

    def pack(self, load: Load) -> Pieces:
        documents, offsets, sizes = split(load, self._seq_len)
        order, bins = self.bins(sizes + load.overheads[documents])
        rows = self._rows + np.cumsum(np.diff(bins, prepend=-1) != 0) - 1
        self._rows = int(rows[-1]) + 1 if len(rows) else self._rows
        return Pieces(rows, documents[order], offsets[order], sizes[order])


class BestFit(Binned):
    """Best-fit decreasing: only documents longer than a row are split (Ding et al., 2024)."""

    def bins(self, costs: Ints) -> tuple[Ints, Ints]:
        # A bin is named after its first piece. An open one is kept as free * count + name.
        count, bins = len(costs), np.arange(len(costs))
        is_large = 2 * costs > self._seq_len  # no two of them share a row
        small = np.flatnonzero(~is_large)
        small = small[np.argsort(-costs[small] * count + small)]
        least, empty = int(costs.min(initial=self._seq_len)) * count, self._seq_len * count
        opened = (empty - costs * count + bins)[is_large]
        open_bins, chosen = np.sort(opened[opened >= least]).tolist(), []
        for piece, cost in zip(small.tolist(), (costs[small] * count).tolist(), strict=True):
            at = bisect_left(open_bins, cost)
            left = (open_bins.pop(at) if at < len(open_bins) else empty + piece) - cost
            chosen.append(left)
            if left >= least:
                insort(open_bins, left, 0, at)
        bins[small] = np.array(chosen, np.int64) % max(count, 1)
        # Rows in the order of their largest pieces keep reading close to the corpus's order.
        order = np.argsort(bins, kind="stable")
        return order, bins[order]


class Concat:
    """Documents end to end, cut wherever a row is full. A row may span two groups."""

    def __init__(self, seq_len: int) -> None:
        self._seq_len, self._row, self._free = seq_len, 0, seq_len

    def pack(self, load: Load) -> Pieces:
        pieces: list[int] = []
        row, free = self._row, self._free
        pairs = zip(load.lengths.tolist(), load.overheads.tolist(), strict=True)
        for document, (length, overhead) in enumerate(pairs):
            offset = 0
            while offset < length:
                size = min(length - offset, free - overhead)
                if load.solid and size > 0:
                    size = _fitting(offset, size, load.solid.get(document, []))
                if size <= 0:
                    row, free = row + 1, self._seq_len
                    continue
                pieces += row, document, offset, size
                offset += size
                free -= size + overhead
        self._row, self._free = row, free
        return Pieces(*np.array(pieces, np.int64).reshape(-1, 4).T)


PACKERS: dict[str, type[Packer]] = {"concat": Concat, "best-fit": BestFit, "none": Binned}
