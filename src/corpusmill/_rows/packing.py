"""Which pieces of which documents share a row. It needs only lengths, and drops nothing."""

from bisect import bisect_left, insort
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from corpusmill._base.arrays import Ints

Solid = list[tuple[int, int, int]]  # stretches that must not be split, with the images in each


class PackingInput(NamedTuple):
    """A group of documents to pack."""

    lengths: Ints
    overheads: Ints  # what each piece of a document needs besides its own tokens
    solid: dict[int, Solid]
    most_images: int = 0  # in a row of several documents
    shortest: int = 0  # a piece that costs less will be dropped, so it must take no room


class Pieces(NamedTuple):
    """In row order. Rows are numbered over all the groups that a packer has been given."""

    rows: Ints
    documents: Ints  # within the group
    offsets: Ints
    lengths: Ints


class Packer(Protocol):
    # This frozen name is part of `plan_key`. Every packer needs its own, even a subclass.
    key: ClassVar[str]

    def __init__(self, seq_len: int) -> None: ...
    def pack(self, load: PackingInput) -> Pieces: ...


def _fitting(offset: int, size: int, solid: Solid) -> int:
    return next((start - offset for start, stop, _ in solid if start < offset + size < stop), size)


def _with_images(offset: int, size: int, solid: Solid, room: int) -> tuple[int, int]:
    """The size of a piece with at most `room` images, and the room left."""
    size = _fitting(offset, size, solid)
    for start, _, images in solid:
        if offset <= start < offset + size:
            if images > room:
                return start - offset, room
            room -= images
    return size, room


def split(load: PackingInput, seq_len: int) -> tuple[Ints, Ints, Ints]:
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


class BinPacker:
    """The base of packers that put whole pieces into rows."""

    key: ClassVar[str] = "corpusmill._rows.packing.Binned"

    def __init__(self, seq_len: int) -> None:
        self._seq_len, self._rows = seq_len, 0

    def bins(self, costs: Ints) -> tuple[Ints, Ints]:
        """The pieces in row order, and the bin of each. Here a row for each piece."""
        return np.arange(len(costs)), np.arange(len(costs))

    def pack(self, load: PackingInput) -> Pieces:
        documents, offsets, sizes = split(load, self._seq_len)
        costs = sizes + load.overheads[documents]
        packed, short = (
            np.flatnonzero(which) for which in (costs >= load.shortest, costs < load.shortest)
        )
        order, bins = self.bins(costs[packed])
        order, bins = np.append(packed[order], short), np.append(bins, len(costs) + 1 + short)
        rows = self._rows + np.cumsum(np.diff(bins, prepend=-1) != 0) - 1
        self._rows = int(rows[-1]) + 1 if len(rows) else self._rows
        return Pieces(rows, documents[order], offsets[order], sizes[order])


class BestFitPacker(BinPacker):
    """Best-fit decreasing: only documents longer than a row are split (Ding et al., 2024)."""

    key = "corpusmill._rows.packing.BestFit"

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


class ConcatPacker:
    """Documents end to end, cut wherever a row is full. A row may span two groups."""

    key: ClassVar[str] = "corpusmill._rows.packing.Concat"
    OVERLAP = 0  # tokens that a full row hands on to the next

    def __init__(self, seq_len: int) -> None:
        self._seq_len, self._row, self._free, self._images = seq_len, 0, seq_len, 0

    def pack(self, load: PackingInput) -> Pieces:
        pieces: list[int] = []
        row, free, most = self._row, self._free, load.most_images or self._seq_len
        pairs = zip(load.lengths.tolist(), load.overheads.tolist(), strict=True)
        for document, (length, overhead) in enumerate(pairs):
            offset = 0
            while offset < length:
                size = min(length - offset, free - overhead)
                if load.solid and size > 0:
                    solid = load.solid.get(document, [])
                    size, room = _with_images(offset, size, solid, most - self._images)
                    self._images = most - room
                if size > 0:
                    pieces += row, document, offset, size
                    offset += size
                    free -= size + overhead
                if size <= 0 or not free:
                    row, free, self._images = row + 1, self._seq_len, 0
                    offset -= self.OVERLAP * (size > 0)
        self._row, self._free = row, free
        return Pieces(*np.array(pieces, np.int64).reshape(-1, 4).T)


PACKERS: dict[str, type[Packer]] = {
    "concat": ConcatPacker,
    "best-fit": BestFitPacker,
    "none": BinPacker,
}
