"""Spikes: the rule that tells them, and a run's spikes.jsonl.

A spike is a step at which the loss or the gradient's norm jumps. One bad row among good ones often
hides in the noise of the loss, and yet doubles the norm.

Old weights are not kept and the viewer has no torch, so the run scores a spike's rows itself.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from statistics import median

import msgspec

from corpusmill._base.files import read_bytes
from corpusmill._base.journal import Journal, whole_lines
from corpusmill._run.folder import Run

# A jump is so many times the median change from one step to the next. The norm has a longer tail.
WATCHED = {"loss": 5, "grad_norm": 8}
WINDOW = 50  # The rule looks back so many steps.
_LEVEL_STEPS = 10  # Both fall quickly at first, so their level is that of fewer.
_LEAST_JUMP = 0.05
_MOST_BYTES = 1 << 20

# Each piece of a row has its mean loss and its number of targets. A row that was scored as a
# whole has one such entry.
RowLosses = list[tuple[float, int]]


class Jump(msgspec.Struct):
    level: float  # The metric was about this before.
    value: float


class Spike(msgspec.Struct, omit_defaults=True):
    """One line of the file."""

    step: int
    jumps: dict[str, Jump]  # They go by the metric's name.
    rows: list[RowLosses] = []  # They were measured after the step, without dropout.
    why_no_rows: str = ""

    @property
    def height(self) -> float:
        return max(jump.value / max(jump.level, _LEAST_JUMP) for jump in self.jumps.values())


def spike_of(step: int, recent: Mapping[str, Sequence[float]]) -> Spike | None:
    """Judge a step by the values of some `WATCHED` metrics, each of which end with its own."""
    jumps = {}
    for name, values in recent.items():
        *earlier, value = values[-WINDOW - 1 :]
        if len(earlier) < _LEVEL_STEPS:
            continue
        level = median(earlier[-_LEVEL_STEPS:])
        changes = (abs(after - before) for before, after in pairwise(earlier))
        if value - level > _LEAST_JUMP and value - level > WATCHED[name] * median(changes):
            jumps[name] = Jump(level, value)
    return Spike(step, jumps) if jumps else None


def mean_loss(losses: RowLosses) -> float:
    targets = sum(count for _, count in losses)
    return sum(loss * count for loss, count in losses) / max(1, targets)


class SpikeFile(Journal[Spike]):
    def __init__(self, run: Run) -> None:
        super().__init__(run.spikes, Spike)

    def of_step(self, step: int) -> Iterator[Spike]:
        """Parse no other step's rows, since the page asks for every row that it shows."""
        with suppress(FileNotFoundError):
            for line in read_bytes(self.path).splitlines():
                if line.startswith(b'{"step":%d,' % step):
                    yield from whole_lines(line, Spike)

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
        for other in sorted(self.read(), key=lambda x: (x.step != spike.step, -x.height)):
            size += len(msgspec.json.encode(other)) + 1
            if kept and size > _MOST_BYTES // 2:
                break
            kept.append(other)
        self.rewrite(sorted(kept, key=lambda x: x.step))
