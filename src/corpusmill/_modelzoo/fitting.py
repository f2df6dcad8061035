"""ModelZoo's ways of packing and truncating. Each `key` is frozen, as part of `plan_key`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._rows.packing import BinPacker, ConcatPacker, PackingInput, Pieces
from corpusmill._rows.truncation import KeptLengths, truncated
from corpusmill._tokenize.spans import CONTENT, name_hash

_PROMPTS = [name_hash(name) for name in ("prompt", "user")]
_ANSWERS = [name_hash(name) for name in ("completion", "assistant")]


class LongestFirst(BinPacker):
    """For VSL pretraining: a row takes pieces until one does not fit."""

    key = "corpusmill._cerebras.fitting.LongestFirst"
    SPARE = 0

    def bins(self, costs: Ints) -> tuple[Ints, Ints]:
        order, bins = np.argsort(-costs, kind="stable"), []
        row, free = 0, 0
        for cost in costs[order].tolist():
            if cost > free:
                row, free = row + 1, self._seq_len - self.SPARE
            free -= cost
            bins.append(row)
        return order, np.array(bins, np.int64)


class LongestFirstShifted(LongestFirst):
    """Only a window that is alone uses the position that the shift frees."""

    key = "corpusmill._cerebras.fitting.LongestFirstShifted"
    SPARE = 1


class MergingBack(BinPacker):
    """For VSL fine-tuning: from the last on, each example joins the nearest earlier that fits."""

    key = "corpusmill._cerebras.fitting.MergingBack"

    def bins(self, costs: Ints) -> tuple[Ints, Ints]:
        totals, members = costs.copy(), [[piece] for piece in range(len(costs))]
        for last in range(len(costs) - 1, 0, -1):
            fits = totals[last - 1 :: -1] <= self._seq_len - totals[last]
            if fits[distance := int(fits.argmax())]:
                totals[last - 1 - distance] += totals[last]
                members[last - 1 - distance] += members[last]
                members[last] = []
        order = np.array([piece for own in members for piece in own], np.int64)
        return order, np.repeat(np.arange(len(costs)), list(map(len, members)))


class Overlapping(ConcatPacker):
    """Every window begins with the last token of the one before."""

    key = "corpusmill._cerebras.fitting.Overlapping"
    OVERLAP = 1


class OverlappingAlone(Overlapping):
    """The same within each document."""

    key = "corpusmill._cerebras.fitting.OverlappingAlone"

    def pack(self, load: PackingInput) -> Pieces:
        stride = self._seq_len - 1
        counts = np.maximum(-(-(load.lengths - 1) // stride), 1)
        documents = np.repeat(np.arange(len(counts)), counts)
        offsets = (np.arange(len(documents)) - (np.cumsum(counts) - counts)[documents]) * stride
        first, self._row = self._row, self._row + len(documents)
        sizes = np.minimum(load.lengths[documents] - offsets, self._seq_len)
        return Pieces(np.arange(first, self._row), documents, offsets, sizes)


def _lengths(marks: NDArray[np.void]) -> Ints:
    return marks["length"].astype(np.int64)


@dataclass(frozen=True)
class KeepStart:
    @property
    def key(self) -> str:
        return "KeepStart()"

    def __call__(
        self, sequences: list[NDArray[np.void]], room: int, tail: int
    ) -> list[KeptLengths]:
        return [
            KeptLengths(
                truncated(_lengths(m), m, room + tail), np.zeros(len(m), bool), is_whole=False
            )
            for m in sequences
        ]


@dataclass(frozen=True)
class Turns:
    """Prompts lose tokens, the longest first, and then answers. Their closing tokens stay."""

    keeps_end: bool
    least: int

    @property
    def key(self) -> str:
        return f"Turns(keeps_end={self.keeps_end}, least={self.least})"

    def __call__(
        self, sequences: list[NDArray[np.void]], room: int, tail: int
    ) -> list[KeptLengths] | None:
        marks, lengths = sequences[0], _lengths(sequences[0])
        is_content = marks["flags"] & CONTENT > 0
        # ModelZoo counts a turn's closing token as part of it.
        closes = ~is_content & (marks["name"] == np.roll(marks["name"], 1))
        closing = np.roll(lengths * closes, -1)
        for names in (_PROMPTS, _ANSWERS):
            regions = np.flatnonzero(is_content & np.isin(marks["name"], names))
            for region in regions[np.argsort(-lengths[regions], kind="stable")]:
                spare = lengths[region] - max(self.least - closing[region], 0)
                lengths[region] -= np.clip(lengths.sum() - room, 0, max(spare, 0))
        loses_start = np.isin(marks["name"], _PROMPTS) & self.keeps_end
        return [KeptLengths(lengths, loses_start)] if lengths.sum() <= room else None


@dataclass(frozen=True)
class PromptThenAnswer:
    longest_prompt: int

    @property
    def key(self) -> str:
        return f"PromptThenAnswer(longest_prompt={self.longest_prompt})"

    def __call__(
        self, sequences: list[NDArray[np.void]], room: int, tail: int
    ) -> list[KeptLengths]:
        kept = []
        answer = max(int(m["length"][m["weight"] != 0].sum()) for m in sequences)
        for marks in sequences:
            lengths, is_prompt = _lengths(marks), marks["weight"] == 0
            most = min(int(lengths[is_prompt].sum()), self.longest_prompt)
            if most >= room:  # where ModelZoo crashes
                most = room - min(answer, room // 2)
            lengths[is_prompt] = truncated(lengths[is_prompt][::-1], marks[is_prompt], most)[::-1]
            kept.append(KeptLengths(truncated(lengths, marks, room), is_prompt))
        return kept
