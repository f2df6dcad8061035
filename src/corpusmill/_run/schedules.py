"""Schedules: the learning rate of each step, and what becomes of it when a run's end is moved.

To add one, write a class here and enter it in `SCHEDULES`. `defaults` names the one that a new run
gets, and its recipe keeps that name.
"""

import math
import sys
from typing import NamedTuple, Protocol

import msgspec

from corpusmill._run.recipe import ScheduleSpec, look_up


class Schedule(Protocol):
    """Gives each step its learning rate. `step` counts from 1, and `steps` is the run's length."""

    def __init__(self, spec: ScheduleSpec) -> None: ...

    def lr(self, step: int, steps: int) -> float: ...

    def decay_start(self, steps: int) -> int:
        """Return the last step whose rate would be the same in any longer run.

        Its checkpoint is kept, since raising --steps goes on from there.
        """

    def steps_to_decay_from(self, step: int) -> int:
        """Return a length of run, as short as is practical, whose decay starts no earlier."""

    def describe(self) -> str:
        """Describe the schedule for the model card."""


class WarmupStableDecay(Schedule):
    """Rises in a line, stays at the peak, and falls in a line over the last fifth of the steps.

    With 20 steps, of which 4 warm up, these are the shares of the peak rate:

        step     1     2     3    4 to 16    17    18    19    20
        share  0.25  0.5   0.75      1       0.8   0.6   0.4   0.2
    """

    _DECAY_SHARE = 0.2

    def __init__(self, spec: ScheduleSpec) -> None:
        self._peak = spec.lr
        self._warmup_steps = spec.warmup_steps
        self._earlier = spec.earlier_steps

    def lr(self, step: int, steps: int) -> float:
        warmup = (self._earlier + step) / self._warmup_steps
        decay = (steps + 1 - step) / (steps + 1 - self.decay_start(steps))
        return self._peak * min(1.0, warmup) * min(1.0, decay)

    def decay_start(self, steps: int) -> int:
        return max(0, steps - int((self._earlier + steps) * self._DECAY_SHARE))

    def steps_to_decay_from(self, step: int) -> int:
        return math.ceil((self._earlier + step) / (1 - self._DECAY_SHARE)) - self._earlier

    def describe(self) -> str:
        return (
            f"{self._peak:g}; warm-up over {self._warmup_steps:,} steps, "
            f"linear decay over the last {self._DECAY_SHARE:.0%}"
        )


class LongDecay(WarmupStableDecay):
    """The same, with a decay over the second half of the steps."""

    _DECAY_SHARE = 0.5


class LinearDecay(Schedule):
    """Rises in a line, and falls in a line until the end. Such a run cannot be extended."""

    def __init__(self, spec: ScheduleSpec) -> None:
        self._peak = spec.lr
        self._warmup_steps = spec.warmup_steps

    def lr(self, step: int, steps: int) -> float:
        decay = (steps + 1 - step) / max(1, steps + 1 - self._warmup_steps)
        return self._peak * min(step / self._warmup_steps, decay)

    def decay_start(self, steps: int) -> int:
        return 0

    def steps_to_decay_from(self, step: int) -> int:
        return sys.maxsize

    def describe(self) -> str:
        return f"{self._peak:g}; warm-up over {self._warmup_steps:,} steps, then linear decay"


SCHEDULES: dict[str, type[Schedule]] = {
    "wsd": WarmupStableDecay,
    "long-decay": LongDecay,
    "linear": LinearDecay,
}


def schedule_of(spec: ScheduleSpec) -> Schedule:
    return look_up(SCHEDULES, spec.name)(spec)


class Decay(msgspec.Struct, frozen=True):
    """A decay that --finish or --budget has set, in place of the schedule's own."""

    start: int  # This is the last step before the rate falls.
    step: int  # The end was last moved after this step, whose rate was `lr`.
    lr: float


class Scheduler(NamedTuple):
    """Where a run ends, and the learning rates that lead there.

    Moving the end never makes the learning rate jump. Say that a run of 10 steps decays over the
    last 5, and after step 7 its end is moved to step 8. These are the shares of the peak:

        step      5     6     7     8     9    10
        before    1   5/6   4/6   3/6   2/6   1/6
        after     1   5/6   4/6   2/6
    """

    schedule: Schedule
    steps: int
    decay: Decay | None = None

    @property
    def decay_start(self) -> int:
        return self.decay.start if self.decay else self.schedule.decay_start(self.steps)

    def lr(self, step: int) -> float:
        decay = self.decay
        if not decay:
            return self.schedule.lr(step, self.steps)
        if step > decay.step:
            return decay.lr * (self.steps + 1 - step) / (self.steps + 1 - decay.step)
        # These steps are taken again if a kill has lost them.
        undecayed = self.schedule.lr(step, self.schedule.steps_to_decay_from(step))
        if step <= decay.start:
            return undecayed
        return undecayed + (decay.lr - undecayed) * (step - decay.start) / (
            decay.step - decay.start
        )

    def moved(self, step: int, steps: int) -> "Scheduler":
        """Return that of a run that has taken `step` steps, and is now to end at `steps`."""
        if steps == self.steps:
            return self
        plain = Scheduler(self.schedule, steps)
        if not step or step <= min(self.decay_start, plain.decay_start):
            return plain
        return plain._replace(decay=Decay(min(step, self.decay_start), step, self.lr(step)))

    def finishing(self, step: int, least_steps: int = 1) -> "Scheduler":
        """Return the scheduler of a run that decays from `step` on, for a fifth as long again."""
        return self.moved(step, min(self.steps, step + max(least_steps, step // 5)))

    def describe(self) -> str:
        text = self.schedule.describe()
        return f"{text}, moved to start after step {self.decay.start:,}" if self.decay else text
