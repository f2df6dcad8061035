"""Which pieces of which documents share a row. It needs only lengths, and drops nothing."""

from bisect import bisect_left, insort
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class Pieces(NamedTuple):
    """In row order. Rows are numbered over all the groups that a packer has been given."""

    rows: Ints
    documents: Ints  # within the group
    offsets: Ints
    lengths: Ints

    @classmethod
    def of(cls, pieces: list[tuple[int, int, int, int]]) -> "Pieces":
        return cls(*np.array(pieces, np.int64).reshape(-1, 4).T)


class Packer(Protocol):
    def __init__(self, seq_len: int, overhead: int) -> None: ...
    def pack(self, lengths: Ints) -> Pieces: ...


def _split(lengths: Ints, room: int) -> tuple[Ints, Ints, Ints]:
    """Documents in pieces of at most a row."""
    counts = -(-lengths // room)
    documents = np.repeat(np.arange(len(lengths)), counts)
    offsets = (np.arange(len(documents)) - np.repeat(np.cumsum(counts) - counts, counts)) * room
    return documents, offsets, np.minimum(lengths[documents] - offsets, room)


class Alone:
    """A row for each piece."""

    def __init__(self, seq_len: int, overhead: int) -> None:
        self._room, self._rows = seq_len - overhead, 0

    def pack(self, lengths: Ints) -> Pieces:
        documents, offsets, sizes = _split(lengths, self._room)
        first, self._rows = self._rows, self._rows + len(documents)
        return Pieces(np.arange(first, self._rows), documents, offsets, sizes)


class Concat:
    """Documents end to end, cut wherever a row is full. A row may span two groups."""

    def __init__(self, seq_len: int, overhead: int) -> None:
        self._seq_len, self._overhead = seq_len, overhead
        self._row, self._free = 0, seq_len

    def pack(self, lengths: Ints) -> Pieces:
        pieces, row, free, overhead = [], self._row, self._free, self._overhead
        for document, length in enumerate(lengths.tolist()):
            offset = 0
            while offset < length:
                if free <= overhead:
                    row, free = row + 1, self._seq_len
                size = min(length - offset, free - overhead)
                pieces.append((row, document, offset, size))
                offset += size
                free -= size + overhead
        self._row, self._free = row, free
        return Pieces.of(pieces)


class BestFit:
    """Best-fit decreasing: only documents longer than a row are split (Ding et al., 2024)."""

    def __init__(self, seq_len: int, overhead: int) -> None:
        self._seq_len, self._overhead, self._rows = seq_len, overhead, 0

    def pack(self, lengths: Ints) -> Pieces:
        documents, offsets, sizes = _split(lengths, self._seq_len - self._overhead)
        # A bin is named after its first piece. An open one is kept as free * count + name.
        count, costs = len(sizes), sizes + self._overhead
        bins = np.arange(count)
        partial = np.flatnonzero(costs < self._seq_len)
        partial = partial[np.argsort(-costs[partial], kind="stable")]
        open_bins: list[int] = []
        chosen = []
        for piece, cost in zip(partial.tolist(), costs[partial].tolist(), strict=True):
            at = bisect_left(open_bins, cost * count)
            found = open_bins.pop(at) if at < len(open_bins) else self._seq_len * count + piece
            chosen.append(found % count)
            if (left := found - cost * count) // count > self._overhead:
                insort(open_bins, left)
        bins[partial] = chosen
        # Rows in the order of their largest pieces keep reading close to the corpus's order.
        order = np.argsort(bins, kind="stable")
        rows = self._rows + np.cumsum(np.diff(bins[order], prepend=-1) != 0) - 1
        self._rows = int(rows[-1]) + 1 if count else self._rows
        return Pieces(rows, documents[order], offsets[order], sizes[order])


PACKERS: dict[str, type[Packer]] = {"concat": Concat, "best-fit": BestFit, "none": Alone}
