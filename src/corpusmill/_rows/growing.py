"""The training order of a corpus that gains text while a run trains on it.

Each part has its turn once the part before it has had a whole pass, so no row comes twice while
there is a new one. After the newest part's pass, all the parts take turns. Say that A has 3 rows,
and B, of 2, is added while the run is at position 2, or only at position 4:

    position    0   1   2   3   4   5   6   7   8
    added at 2  A0  A1  A2  B0  B1  A3  A4  A5  B2
    added at 4  A0  A1  A2  A3  B0  B1  A4  A5  A6

A3 is position 3 of A's own training order, which is in its second epoch. A new part changes no
position that the run has reached, so every checkpoint stays good.
"""

import sys
from bisect import bisect_right
from collections.abc import Sequence

from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.mixture import RowMixture


class GrowingRows(RowMixture):
    def __init__(self, parts: Sequence[RowDataset], added_at: Sequence[int], start: int) -> None:
        """Each part but the first came at its position in `added_at`. The run begins at `start`."""
        super().__init__(parts, None)
        self._start, self._sizes = start, list(map(len, parts))
        self._turns = [0]  # Each part's first row has this position.
        for size, position in zip(self._sizes, added_at, strict=False):
            self._turns.append(max(self._turns[-1] + size, position))
        self.starts = self.positions_after(0)

    @property
    def unrepeated(self) -> int:
        return self._turns[-1] + self._sizes[-1] - self._start

    def positions_after(self, count: int) -> list[int]:
        positions, stop = [0] * len(self.parts), self._start + count
        ends = [*self._turns[1:], stop]
        for newest, (turn, end) in enumerate(zip(self._turns, ends, strict=True)):
            rounds, rest = divmod(max(0, min(end, stop) - turn), sum(self._sizes[: newest + 1]))
            for number in (newest, *range(newest)):
                taken = min(rest, self._sizes[number])
                positions[number] += rounds * self._sizes[number] + taken
                rest -= taken
        return positions

    def locate(self, position: int) -> tuple[int, int]:
        before, after = self.positions_after(position), self.positions_after(position + 1)
        return next((number, at) for number, at in enumerate(before) if after[number] > at)

    def position_of(self, number: int, position_in_corpus: int) -> int:
        return bisect_right(
            range(sys.maxsize),
            position_in_corpus,
            key=lambda position: self.positions_after(position + 1)[number],
        )
