"""ModelZoo's own ways to pack rows and to truncate examples."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._rows.packing import BinPacker, ConcatPacker, PackingInput, Pieces
from corpusmill._rows.truncation import KeptLengths, truncated
from corpusmill._tokenize.spans import CONTENT, name_hash

_PROMPT_NAMES = [name_hash(name) for name in ("prompt", "user")]
_ANSWER_NAMES = [name_hash(name) for name in ("completion", "assistant")]


class NextFitPacker(BinPacker):
    """VSL pretraining's next-fit decreasing: a row takes pieces until one does not fit.

    In rows of 8, the lengths 3, 6, 2, 4, 1 are sorted, and become [6], [4, 3], [2, 1]. The 2 would
    fit beside the 6, but a row that has been left is never taken up again.
    """

    RESERVED = 0  # Pieces that share a row leave this many of its positions free.

    def bins(self, costs: Ints) -> tuple[Ints, Ints]:
        order = np.argsort(-costs, kind="stable")
        bins = []
        row = free = 0
        for cost in costs[order].tolist():
            if cost > free:
                row += 1
                free = self._seq_len - self.RESERVED
            free -= cost
            bins.append(row)
        return order, np.array(bins, np.int64)


class ShiftedNextFitPacker(NextFitPacker):
    """Next-fit decreasing for causal rows, which have one more position for the shift.

    ModelZoo lets only a piece that is alone in its row use that position.
    """

    RESERVED = 1


class BackwardMergePacker(BinPacker):
    """VSL fine-tuning's packing: last first, each row joins the nearest earlier one with room.

    Every example starts in a row of its own. In rows of 8, the lengths 3, 6, 2, 4, 1 go so:

        [3] [6] [2] [4, 1]       The 1 joins the 4.
        [3] [6] [2, 4, 1]        Those two join the 2, and nothing else fits together.
    """

    def bins(self, costs: Ints) -> tuple[Ints, Ints]:
        totals = costs.copy()
        members = [[piece] for piece in range(len(costs))]
        for row in range(len(costs) - 1, 0, -1):
            fits = totals[row - 1 :: -1] <= self._seq_len - totals[row]
            nearest = int(fits.argmax())
            if fits[nearest]:
                target = row - 1 - nearest
                totals[target] += totals[row]
                members[target] += members[row]
                members[row] = []
        order = np.array([piece for pieces in members for piece in pieces], np.int64)
        return order, np.repeat(np.arange(len(costs)), [len(pieces) for pieces in members])


class OverlappingPacker(ConcatPacker):
    """Documents end to end, where every row begins with the last token of the one before."""

    OVERLAP = 1


class PerDocumentOverlappingPacker(OverlappingPacker):
    """Overlapping rows that each hold one document: in rows of 3, abcdef gives abc, cde and ef."""

    def pack(self, group: PackingInput) -> Pieces:
        stride = self._seq_len - 1
        row_counts = np.maximum(-(-(group.lengths - 1) // stride), 1)
        documents = np.repeat(np.arange(len(row_counts)), row_counts)
        first_rows = np.cumsum(row_counts) - row_counts
        offsets = (np.arange(len(documents)) - first_rows[documents]) * stride
        lengths = np.minimum(group.lengths[documents] - offsets, self._seq_len)
        rows = self._row + np.arange(len(documents))
        self._row += len(documents)
        return Pieces(rows, documents, offsets, lengths)


def _lengths(marks: NDArray[np.void]) -> Ints:
    return marks["length"].astype(np.int64)


@dataclass(frozen=True)
class KeepStartTruncator:
    """Keeps the start of each sequence, as MLM, BERT and the embedding modes do."""

    def __call__(
        self, sequences: list[NDArray[np.void]], room: int, tail: int
    ) -> list[KeptLengths]:
        kept = []
        for marks in sequences:
            lengths = truncated(_lengths(marks), marks, room + tail)
            kept.append(KeptLengths(lengths, np.zeros(len(marks), bool), is_whole=False))
        return kept


@dataclass(frozen=True)
class TurnTruncator:
    """Fine-tuning's `truncate_to_msl`: prompts lose tokens, the longest first, and then answers.

    No turn is truncated below `max_turn_length`, and its closing token stays. An answer always
    loses its end. An example that still does not fit is dropped.
    """

    keeps_prompt_end: bool
    max_turn_length: int

    def __call__(
        self, sequences: list[NDArray[np.void]], room: int, tail: int
    ) -> list[KeptLengths] | None:
        marks = sequences[0]
        lengths = _lengths(marks)
        is_content = marks["flags"] & CONTENT > 0
        # ModelZoo counts a turn's closing token as part of it. That is the next mark, if it has the
        # turn's name and is not content.
        is_closing = ~is_content & (marks["name"] == np.roll(marks["name"], 1))
        closing_lengths = np.roll(np.where(is_closing, lengths, 0), -1)
        for names in (_PROMPT_NAMES, _ANSWER_NAMES):
            regions = np.flatnonzero(is_content & np.isin(marks["name"], names))
            for region in regions[np.argsort(-lengths[regions], kind="stable")]:
                floor = max(self.max_turn_length - closing_lengths[region], 0)
                excess = lengths.sum() - room
                lengths[region] -= np.clip(excess, 0, max(lengths[region] - floor, 0))
        if lengths.sum() > room:
            return None
        loses_start = np.isin(marks["name"], _PROMPT_NAMES) & self.keeps_prompt_end
        return [KeptLengths(lengths, loses_start)]


@dataclass(frozen=True)
class PairTruncator:
    """DPO's truncation: the prompt keeps its last `max_prompt_length` tokens, then answers fit."""

    max_prompt_length: int

    def __call__(
        self, sequences: list[NDArray[np.void]], room: int, tail: int
    ) -> list[KeptLengths]:
        kept = []
        longest_answer = max(int(m["length"][m["weight"] != 0].sum()) for m in sequences)
        for marks in sequences:
            lengths, is_prompt = _lengths(marks), marks["weight"] == 0
            prompt_room = min(int(lengths[is_prompt].sum()), self.max_prompt_length)
            if prompt_room >= room:  # ModelZoo crashes here. The answer gets up to half of the row.
                prompt_room = room - min(longest_answer, room // 2)
            # The prompt is reversed, so that truncating it keeps its end.
            reversed_prompt = truncated(lengths[is_prompt][::-1], marks[is_prompt], prompt_room)
            lengths[is_prompt] = reversed_prompt[::-1]
            kept.append(KeptLengths(truncated(lengths, marks, room), is_prompt))
        return kept
