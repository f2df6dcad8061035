"""Spikes of the training loss: the rule that tells them, and a run's spikes.jsonl.

Old weights are not kept and the viewer has no torch, so the run scores a spike's rows itself.
"""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median

import msgspec

from corpusmill._base.journal import Journal
from corpusmill._run.folder import Run

WINDOW = 50  # The rule looks back so many steps.
_LEVEL_STEPS = 10  # The loss falls quickly at first, so its level is that of fewer.
_LEAST_RISE = 0.05
_CHANGES = 6  # A spike rises by so many times the median change from one step to the next.
_MOST_BYTES = 1 << 20

# Each piece of a row has its mean loss and its number of targets. A row that was scored as a
# whole has one such entry.
RowLosses = list[tuple[float, int]]


class Spike(msgspec.Struct, omit_defaults=True):
    """One line of the file."""

    step: int
    loss: float  # This is the step's own, as in metrics.jsonl.
    level: float  # The loss was about this before.
    rows: list[RowLosses] = []  # They were measured after the step, without dropout.
    why_no_rows: str = ""


def spike_of(step: int, loss: float, earlier: Sequence[float]) -> Spike | None:
    """Judge a step by the losses that came before it."""
    if len(earlier) < _LEVEL_STEPS:
        return None
    level = median(earlier[-_LEVEL_STEPS:])
    if loss - level <= _LEAST_RISE:
        return None
    change = median(abs(after - before) for before, after in pairwise(earlier[-WINDOW:]))
    return Spike(step, loss, level) if loss - level > _CHANGES * change else None


def mean_loss(losses: RowLosses) -> float:
    targets = sum(count for _, count in losses)
    return sum(loss * count for loss, count in losses) / max(1, targets)


class SpikeFile(Journal[Spike]):
    def __init__(self, run: Run) -> None:
        super().__init__(run.path / "spikes.jsonl", Spike)

    def go_back_to(self, step: int) -> None:
        """Forget the later steps, which are taken again."""
        spikes = self.read()
        if any(spike.step > step for spike in spikes):
            self.rewrite(spike for spike in spikes if spike.step <= step)

    def add(self, spike: Spike) -> None:
        """A full file keeps the new spike, and the highest others that fit in half its room."""
        self.append(spike)
        if self.path.stat().st_size <= _MOST_BYTES:
            return
        kept: list[Spike] = []
        size = 0
        for other in sorted(self.read(), key=lambda x: (x.step != spike.step, x.level - x.loss)):
            size += len(msgspec.json.encode(other)) + 1
            if kept and size > _MOST_BYTES // 2:
                break
            kept.append(other)
        self.rewrite(sorted(kept, key=lambda x: x.step))
