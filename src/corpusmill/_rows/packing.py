"""Packing: which pieces of which units share a row. It needs only lengths, and drops nothing.

A unit is a document as `units` has prepared it. In rows of 10, units of the lengths 7, 6, 3 and 4
are packed like this:

    concat      7 3 | 3 3 4        The second unit is split where the row is full.
    best-fit    7 3 | 6 4          Only a unit that is longer than a row would be split.
    none        7 | 6 | 3 | 4
"""

from bisect import bisect_left, insort
from typing import NamedTuple, Protocol

import numpy as np

from corpusmill._base.arrays import Ints


class ImageRun(NamedTuple):
    """Tokens of a unit that must stay in one row: one or more images, with their margins."""

    start: int
    stop: int
    images: int


class PackingInput(NamedTuple):
    """A group of units to pack."""

    lengths: Ints
    overheads: Ints  # Each piece of a unit takes this much room besides its share of the length.
    image_runs: dict[int, list[ImageRun]]  # The keys are indices of units.
    most_images: int = 0  # `ConcatPacker` puts at most this many in a row. 0 sets no limit.
    shortest_piece: int = 0  # A piece that takes less room will be left out afterwards.


class Pieces(NamedTuple):
    """A packer's result. Each array has an entry for each piece, in the order of the rows."""

    rows: Ints  # Rows are numbered across all the groups that the packer has been given.
    units: Ints  # This is the index of the piece's unit in its group.
    offsets: Ints  # The piece starts this far into its unit.
    lengths: Ints


class Packer(Protocol):
    """Packs one group after another. A packer serves one plan, so it may keep a row open."""

    def __init__(self, seq_len: int) -> None: ...
    def pack(self, group: PackingInput, /) -> Pieces: ...


class ConcatPacker:
    """Puts units end to end, and splits one wherever a row is full. A row may span two groups."""

    # The next row starts with this many of a full row's last tokens. A format that shifts the
    # labels can set it to 1, so that the first token of a row is predicted too, in the row before.
    OVERLAP = 0

    def __init__(self, seq_len: int) -> None:
        self._seq_len = seq_len
        # These describe the open row: its number, its free positions and its count of images.
        self._row = 0
        self._free = seq_len
        self._images = 0

    def pack(self, group: PackingInput, /) -> Pieces:
        if group.image_runs or self.OVERLAP:
            return self._pack_piece_by_piece(group)
        return self._pack_unit_by_unit(group)

    def _pack_unit_by_unit(self, group: PackingInput) -> Pieces:
        """Give the same result, with no step of Python for the rows inside a long unit."""
        seq_len, lengths, overheads = self._seq_len, group.lengths, group.overheads
        # Positions count through all the rows, with what is left empty at their ends.
        end, starts = (self._row + 1) * seq_len - self._free, []
        for length, overhead in zip(lengths.tolist(), overheads.tolist(), strict=True):
            used, room = end % seq_len, seq_len - overhead
            if used >= room:
                end, used = end + seq_len - used, 0
            starts.append(end)
            end += length + overhead * -(-(used + length) // room)
        if end // seq_len > self._row:
            self._images = 0
        self._row, self._free = end // seq_len, seq_len - end % seq_len

        first_rows, used_before = np.divmod(np.array(starts, np.int64), seq_len)
        rooms = seq_len - overheads
        counts = -(-(used_before + lengths) // rooms)
        units = np.repeat(np.arange(len(lengths)), counts)
        earlier_pieces = np.arange(len(units)) - np.repeat(np.cumsum(counts) - counts, counts)
        room_of_piece = np.repeat(rooms, counts)
        row_starts = earlier_pieces * room_of_piece - np.repeat(used_before, counts)
        offsets = np.maximum(row_starts, 0)
        stops = np.minimum(row_starts + room_of_piece, np.repeat(lengths, counts))
        return Pieces(
            np.repeat(first_rows, counts) + earlier_pieces, units, offsets, stops - offsets
        )

    def _pack_piece_by_piece(self, group: PackingInput) -> Pieces:
        pieces: list[int] = []  # Each piece adds four numbers, in the order of `Pieces`.
        row, free = self._row, self._free
        most_images = group.most_images or self._seq_len
        units = zip(group.lengths.tolist(), group.overheads.tolist(), strict=True)
        for unit, (length, overhead) in enumerate(units):
            offset = 0
            while offset < length:
                size = min(length - offset, free - overhead)
                if group.image_runs and size > 0:
                    runs = group.image_runs.get(unit, [])
                    size = self._admit_images(offset, size, runs, most_images)
                if size > 0:
                    pieces += row, unit, offset, size
                    offset += size
                    free -= size + overhead
                    if free:
                        continue
                    offset -= self.OVERLAP
                # The row is full, or has no room for the next piece.
                row += 1
                free = self._seq_len
                self._images = 0
        self._row, self._free = row, free
        return Pieces(*np.array(pieces, np.int64).reshape(-1, 4).T)

    def _admit_images(self, offset: int, size: int, runs: list[ImageRun], most_images: int) -> int:
        """Count a piece's images into the open row. Return its size up to one that does not fit."""
        size = _size_outside_images(offset, size, runs)
        for run in runs:
            if offset <= run.start < offset + size:
                if self._images + run.images > most_images:
                    return run.start - offset
                self._images += run.images
        return size


class BinPacker:
    """Splits only units that are longer than a row, and gives each piece a row to itself.

    A subclass overrides `bins` to let pieces share rows.
    """

    def __init__(self, seq_len: int) -> None:
        self._seq_len = seq_len
        self._next_row = 0

    def bins(self, costs: Ints) -> tuple[Ints, Ints]:
        """Assign pieces to bins, given the room that each takes. A bin becomes a row.

        Return the pieces' indices in the order of the rows, and the bin of each in that order.
        Bins may have any numbers from 0 to `len(costs)`.
        """
        return np.arange(len(costs)), np.arange(len(costs))

    def pack(self, group: PackingInput, /) -> Pieces:
        units, offsets, sizes = _split_long_units(group, self._seq_len)
        costs = sizes + group.overheads[units]
        is_short = costs < group.shortest_piece
        kept, short = np.flatnonzero(~is_short), np.flatnonzero(is_short)
        order, bins = self.bins(costs[kept])
        # A short piece will be left out, so it must take no room from others. It gets its own bin.
        order = np.append(kept[order], short)
        bins = np.append(bins, len(costs) + 1 + short)
        starts_row = np.diff(bins, prepend=-1) != 0
        rows = self._next_row + np.cumsum(starts_row) - 1
        if len(rows):
            self._next_row = int(rows[-1]) + 1
        return Pieces(rows, units[order], offsets[order], sizes[order])


class BestFitPacker(BinPacker):
    """Best-fit decreasing (Ding et al., 2024).

    From the longest down, each piece goes into the fullest bin that has room for it. Take rows of
    10, and pieces of the lengths 7, 3, 6, 4, 5 and 5:

        7 and 6 take over half a row, so each opens a bin    [7]    [6]
        5 fits neither, and opens a third                    [7]    [6]    [5]
        5 fits only the third                                [7]    [6]    [5 5]
        4 fits only the second                               [7]    [6 4]  [5 5]
        3 fits only the first                                [7 3]  [6 4]  [5 5]
    """

    def bins(self, costs: Ints) -> tuple[Ints, Ints]:
        # A bin has the number of the piece that opened it. For speed, an open bin is one integer,
        # free room * count + number. These sort by free room, and the remainder is the number.
        count = len(costs)
        bins = np.arange(count)
        empty_bin = self._seq_len * count
        least_useful = int(costs.min(initial=self._seq_len)) * count  # No piece fits a fuller bin.

        is_large = 2 * costs > self._seq_len  # No two large pieces share a bin.
        large_bins = (empty_bin - costs * count + bins)[is_large]
        open_bins = np.sort(large_bins[large_bins >= least_useful]).tolist()

        small = np.flatnonzero(~is_large)
        small = small[np.argsort(-costs[small] * count + small)]  # Ties keep the corpus's order.
        chosen_bins = []
        for piece, cost in zip(small.tolist(), (costs[small] * count).tolist(), strict=True):
            tightest = bisect_left(open_bins, cost)
            if tightest < len(open_bins):
                chosen = open_bins.pop(tightest) - cost
            else:
                chosen = empty_bin + piece - cost
            chosen_bins.append(chosen)
            if chosen >= least_useful:
                insort(open_bins, chosen, 0, tightest)
        bins[small] = np.array(chosen_bins, np.int64) % max(count, 1)

        # Rows in the order of the pieces that opened them keep reading close to the corpus's order.
        order = np.argsort(bins, kind="stable")
        return order, bins[order]


PACKERS: dict[str, type[Packer]] = {
    "concat": ConcatPacker,
    "best-fit": BestFitPacker,
    "none": BinPacker,
}


def _split_long_units(group: PackingInput, seq_len: int) -> tuple[Ints, Ints, Ints]:
    """Split the units into pieces that fit a row. Return each piece's unit, offset and length."""
    lengths, rooms = group.lengths, seq_len - group.overheads
    counts = -(-lengths // rooms)
    offsets_around_images = {}
    for unit, runs in group.image_runs.items():
        starts, room = [0], int(rooms[unit])
        while starts[-1] + room < lengths[unit]:
            starts.append(starts[-1] + _size_outside_images(starts[-1], room, runs))
        counts[unit] = len(starts)
        offsets_around_images[unit] = starts

    units = np.repeat(np.arange(len(lengths)), counts)
    first_pieces = np.cumsum(counts) - counts
    offsets = (np.arange(len(units)) - first_pieces[units]) * rooms[units]
    for unit, starts in offsets_around_images.items():
        offsets[first_pieces[unit] : first_pieces[unit] + len(starts)] = starts
    # A piece ends where the next starts, unless that is at 0 and so belongs to another unit.
    next_offsets = np.roll(offsets, -1)
    stops = np.where(next_offsets, next_offsets, lengths[units])
    return units, offsets, stops - offsets


def _size_outside_images(offset: int, size: int, runs: list[ImageRun]) -> int:
    """Shorten a piece that would end inside an image run, so that it ends before that run."""
    for run in runs:
        if run.start < offset + size < run.stop:
            return run.start - offset
    return size
