"""Making an example fit a row. A template's own text and an image are never cut from within."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._rows.settings import Side
from corpusmill._tokenize.spans import CONTENT, IMAGE


@dataclass
class KeptLengths:
    """How much of each of a sequence's marks stays."""

    lengths: Ints
    loses_start: NDArray[np.bool_]
    is_whole: bool = True  # else it has lost its end, and gets no EOS


class Truncator(Protocol):
    @property
    def key(self) -> str:
        """This frozen text is part of `plan_key`. It holds every setting of the cutter."""

    def __call__(
        self, sequences: list[NDArray[np.void]], room: int, tail: int
    ) -> list[KeptLengths] | None:
        """Given each sequence's marks, and the room that opens up without an EOS. None drops it."""


def level_for(lengths: Ints, room: int) -> int:
    """The most that each part may keep, for all of them to fit. Negative if there is no room."""
    if room < 0:
        return -1
    ordered = np.sort(lengths)
    before = np.cumsum(ordered) - ordered
    levels = (room - before) // np.arange(len(ordered), 0, -1)
    return int(next(iter(levels[levels < ordered]), room))


def shared_evenly(lengths: Ints, room: int) -> Ints:
    """The longest lose most, and together they fill the room."""
    kept = np.minimum(lengths, level_for(lengths, room))
    kept[np.flatnonzero(kept < lengths)[: room - kept.sum()]] += 1
    return kept


def truncated(lengths: Ints, marks: NDArray[np.void], room: int) -> Ints:
    kept = np.clip(room - (np.cumsum(lengths) - lengths), 0, lengths)
    return np.where((marks["flags"] & IMAGE > 0) & (kept < lengths), 0, kept)


@dataclass(frozen=True)
class PromptTruncator:
    side: Side
    names: tuple[int, ...]  # of the fields to cut; none: all that is not trained on

    @property
    def key(self) -> str:
        return f"PromptCutter(side='{self.side}', names={tuple(self.names)})"

    def __call__(
        self, sequences: list[NDArray[np.void]], room: int, tail: int
    ) -> list[KeptLengths] | None:
        # Both answers of a pair must follow the same prompt, so the longer one decides.
        longest = max(sequences, key=lambda marks: int(marks["length"].sum()))
        lengths, may_go = longest["length"].astype(np.int64), self._may_go(longest)
        spare = room - int(lengths[~may_go].sum())
        is_trained = longest["weight"] != 0
        answers = np.count_nonzero(np.diff(is_trained.astype(int), prepend=0) > 0)
        # Answers to questions that have all but gone would teach nothing good.
        least = 0 if self.names else 1 if answers == 1 else room // 4
        if level_for(lengths[may_go], spare) >= least and spare >= 0:
            shares = shared_evenly(lengths[may_go], spare)
        elif self.names:
            return None
        else:
            shares = np.minimum(lengths[may_go], max(room // 4, 1))
        return [self._apply(marks, shares, room, tail) for marks in sequences]

    def _may_go(self, marks: NDArray[np.void]) -> NDArray[np.bool_]:
        chosen = np.isin(marks["name"], self.names) if self.names else marks["weight"] == 0
        return np.asarray(chosen & (marks["flags"] & CONTENT > 0))

    def _apply(self, marks: NDArray[np.void], shares: Ints, room: int, tail: int) -> KeptLengths:
        lengths = marks["length"].astype(np.int64)
        parts = np.flatnonzero(self._may_go(marks))[: len(shares)]
        lengths[parts] = np.minimum(lengths[parts], shares[: len(parts)])
        loses_start = np.full(len(marks), self.side == "start")
        if lengths.sum() <= room:
            return KeptLengths(lengths, loses_start)
        kept = truncated(lengths, marks, room + tail)
        return KeptLengths(kept, loses_start & (lengths < marks["length"]), is_whole=False)
