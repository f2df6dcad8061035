"""Schedules: the learning rate of each step.

To add one, write a class here and enter it in `SCHEDULES`. New runs use the one that
`NEW_RUN_SCHEDULE` names, and their recipes keep that name.
"""

import math
import sys
from typing import Protocol

from corpusmill._train.recipe import Recipe, look_up


class Schedule(Protocol):
    """Gives each step its rate. `step` counts from 1, and `steps` is the length of the run."""

    def __init__(self, recipe: Recipe) -> None: ...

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

    def __init__(self, recipe: Recipe) -> None:
        self._peak = recipe.lr
        self._warmup_steps = recipe.warmup_steps

    def lr(self, step: int, steps: int) -> float:
        warmup = step / self._warmup_steps
        decay = (steps + 1 - step) / (steps + 1 - self.decay_start(steps))
        return self._peak * min(1.0, warmup) * min(1.0, decay)

    def decay_start(self, steps: int) -> int:
        return steps - int(steps * self._DECAY_SHARE)

    def steps_to_decay_from(self, step: int) -> int:
        return math.ceil(step / (1 - self._DECAY_SHARE))

    def describe(self) -> str:
        return (
            f"{self._peak:g}; warm-up over {self._warmup_steps:,} steps, "
            f"linear decay over the last {self._DECAY_SHARE:.0%}"
        )


class LinearDecay(Schedule):
    """Rises in a line, and falls in a line until the end. Such a run cannot be extended."""

    def __init__(self, recipe: Recipe) -> None:
        self._peak = recipe.lr
        self._warmup_steps = recipe.warmup_steps

    def lr(self, step: int, steps: int) -> float:
        decay = (steps + 1 - step) / max(1, steps + 1 - self._warmup_steps)
        return self._peak * min(step / self._warmup_steps, decay)

    def decay_start(self, steps: int) -> int:
        return 0

    def steps_to_decay_from(self, step: int) -> int:
        return sys.maxsize

    def describe(self) -> str:
        return f"{self._peak:g}; warm-up over {self._warmup_steps:,} steps, then linear decay"


SCHEDULES: dict[str, type[Schedule]] = {"wsd": WarmupStableDecay, "linear": LinearDecay}
NEW_RUN_SCHEDULE = "wsd"  # A run that has begun keeps the one in its recipe.


def schedule_of(recipe: Recipe) -> Schedule:
    return look_up(SCHEDULES, recipe.schedule)(recipe)
