"""Truncating a document so that it fits one row.

A truncator works on marks and never sees the ids. Take the template "{title}|{text}|{claims}",
trained on the claims, with a token for each character. Its prompt is the title and the text.

    row length    row                                 what happens
    20            BOS QZ | 0123456789 | XQXQ EOS      Everything fits.
    14            BOS QZ | 6789 | XQXQ EOS            The longest field of the prompt loses first.
    10            BOS Z | 9 | XQXQ EOS                The prompt's fields share what room there is.
    8             BOS Z | 9 | XQX                     The answer loses its end, and so its EOS.

The prompt keeps a quarter of the row, since an answer to a lost question would teach nothing good.

The template's own text ("|") and images are lost only with the document's end, and an image is
never kept in part.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._rows.settings import Side
from corpusmill._store.table import Bools
from corpusmill._tokenize.spans import CONTENT, IMAGE


@dataclass
class KeptLengths:
    """What stays of one sequence. Each array has an entry for each of the sequence's marks."""

    lengths: Ints
    loses_start: Bools  # Where this is false, a mark that is shortened loses its end.
    is_whole: bool = True  # If this is false, the sequence has lost its end and gets no EOS.


class Truncator(Protocol):
    """Decides which tokens a document loses when it is longer than a row.

    It is a dataclass, whose fields enter the plan's key.
    """

    def __call__(
        self, sequences: list[NDArray[np.void]], room: int, tail: int
    ) -> list[KeptLengths] | None:
        """Return what stays of each sequence, or None to leave the document out.

        `sequences` has the marks of each sequence: two for a preference pair, and otherwise one.
        Each may keep `room` tokens, and `tail` more if it gives up its EOS.
        """


@dataclass(frozen=True)
class PromptTruncator:
    """Shortens the prompt, or the named fields, before it touches anything else."""

    side: Side
    names: tuple[int, ...]  # These hashes name the fields. With none, the prompt is shortened.
    keeps_quarter: bool = False  # Without this, a single answer may leave its prompt one token.

    def __call__(
        self, sequences: list[NDArray[np.void]], room: int, tail: int
    ) -> list[KeptLengths] | None:
        # Both answers of a pair must follow the same prompt, so the longer sequence decides.
        longest = max(sequences, key=lambda marks: int(marks["length"].sum()))
        lengths = longest["length"].astype(np.int64)
        may_shrink = self._may_shrink(longest)
        spare = room - int(lengths[~may_shrink].sum())
        if spare >= 0 and _common_limit(lengths[may_shrink], spare) >= self._floor(longest, room):
            least = room // 4 if self.keeps_quarter else 0
            limits = _shared_evenly(lengths[may_shrink], max(spare, least))
        elif self.names:
            return None
        else:
            # Each part of the prompt keeps up to a quarter of the room, and the end is lost.
            limits = np.minimum(lengths[may_shrink], max(room // 4, 1))
        return [self._apply(marks, limits, room, tail) for marks in sequences]

    def _may_shrink(self, marks: NDArray[np.void]) -> Bools:
        is_chosen = np.isin(marks["name"], self.names) if self.names else marks["weight"] == 0
        return np.asarray(is_chosen & (marks["flags"] & CONTENT > 0))

    def _floor(self, marks: NDArray[np.void], room: int) -> int:
        """Return the length below which no mark is shortened to save the document's end."""
        if self.names:
            return 0
        is_trained = marks["weight"] != 0
        answers = np.count_nonzero(np.diff(is_trained.astype(int), prepend=0) > 0)
        # A dialogue had better lose its last turns, since answers to questions that have all but
        # gone would teach nothing good.
        return 1 if answers == 1 else room // 4

    def _apply(self, marks: NDArray[np.void], limits: Ints, room: int, tail: int) -> KeptLengths:
        """Hold the marks that may shrink to `limits`, and drop the end if that is not enough."""
        lengths = marks["length"].astype(np.int64)
        shrinking = np.flatnonzero(self._may_shrink(marks))[: len(limits)]
        lengths[shrinking] = np.minimum(lengths[shrinking], limits[: len(shrinking)])
        loses_start = np.full(len(marks), self.side == "start")
        if lengths.sum() <= room:
            return KeptLengths(lengths, loses_start)
        kept = truncated(lengths, marks, room + tail)
        return KeptLengths(kept, loses_start & (lengths < marks["length"]), is_whole=False)


def truncated(lengths: Ints, marks: NDArray[np.void], room: int) -> Ints:
    """Return the marks' lengths when only the first `room` tokens stay. No image stays in part."""
    starts = np.cumsum(lengths) - lengths
    kept = np.clip(room - starts, 0, lengths)
    is_partial_image = (marks["flags"] & IMAGE > 0) & (kept < lengths)
    return np.where(is_partial_image, 0, kept)


def _common_limit(lengths: Ints, room: int) -> int:
    """Return the highest limit on every length under which their sum fits the room.

    For the lengths 2, 10 and 7 and a room of 11 it is 4, since 2 + 4 + 4 fits and 2 + 5 + 5 does
    not. If the lengths fit as they are, it is `room`.
    """
    ascending = np.sort(lengths)
    # Each candidate keeps the shorter lengths whole, and divides what is left among the others.
    shorter = np.cumsum(ascending) - ascending
    candidates = (room - shorter) // np.arange(len(ascending), 0, -1)
    binding = candidates[candidates < ascending]
    return int(binding[0]) if len(binding) else room


def _shared_evenly(lengths: Ints, room: int) -> Ints:
    """Shorten the longest lengths until they all just fill the room: 2, 10, 7 in 11 is 2, 5, 4."""
    kept = np.minimum(lengths, _common_limit(lengths, room))
    left_over = room - kept.sum()
    kept[np.flatnonzero(kept < lengths)[:left_over]] += 1
    return kept
