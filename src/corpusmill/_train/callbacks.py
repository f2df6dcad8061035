"""What listens to the training loop. `fit` makes the list, and a job may add to it."""

import sys
from collections import deque
from collections.abc import Callable

from corpusmill._base.units import plural
from corpusmill._model.families import Batch
from corpusmill._run.checkpoints import Checkpoints, Restored
from corpusmill._run.ledger import TimeLedger
from corpusmill._run.metrics import Line, count_skipped, parse_metrics
from corpusmill._run.status import Ending
from corpusmill._train.call import Call
from corpusmill._train.step import Fp16OverflowError

UserFunction = Callable[[Line], object]  # It stops the run by returning False.

_TOLERANCE = 0.015  # The end is moved once it would be off by this share of the budget.
_MOST_LOST = 0.025  # A kill loses no more than this share of the budget.
_WINDOW = 0.1  # The speed is that of the last such share of the budget.
_MIN_STEPS, _MIN_SHARE, _ENOUGH_SECONDS = 3, 0.01, 60  # A speed is trusted after so much.
_SHORTEST_DECAY = 0.02  # A run that is already late still takes this share of its steps to decay.


class Callback:
    """It may talk to other ranks only in `on_batch` and `after_step`, and if all have it."""

    ends_early = False  # It will end the run before its last step, at a time that nobody knows.

    def on_start(self, restored: Restored) -> None:
        """The loop is about to go on from here."""

    def on_batch(self, line: Line, batch: Batch) -> None:
        """The weights have just been trained on this batch, of which these are this rank's rows."""

    def on_evaluation(self, step: int, is_last: bool) -> None:
        """The model is in `eval` mode, without gradients. With `is_last` the call stops here."""

    def on_log(self, line: Line) -> bool:
        """A step has been logged. Return whether the run is to stop."""
        return False

    def after_step(self, line: Line) -> None:
        """This comes between a step's logging and its checkpoint."""

    def on_stop(self, step: int, scores: Line) -> None:
        """The call has saved, and stops. The scores are those that no step's line has had."""

    def close(self) -> None:
        """This is called even after an error."""


class UserCallback(Callback):
    """Gives a user's function a copy of each line. Only rank 0 has one."""

    def __init__(self, call: Call, function: UserFunction) -> None:
        self._call, self._function = call, function

    def on_log(self, line: Line) -> bool:
        try:
            return self._function(dict(line)) is False
        except Exception as error:
            # Its words stay out of the run's folder, since they may quote a webhook or a key.
            self._call.failure = Ending("failed", f"Its callback raised {type(error).__name__}.")
            raise


class OverflowCount(Callback):
    """Tells of the steps that fp16 has skipped, and ends a run that has had no others."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._skipped = 0

    def on_start(self, restored: Restored) -> None:
        self._skipped = count_skipped(parse_metrics(restored.metrics))

    def after_step(self, line: Line) -> None:
        if not count_skipped([line]):
            return
        self._skipped += 1
        if self._skipped == line["step"] == self._call.state.steps:
            raise Fp16OverflowError("in every step")
        if self._skipped == 1:
            self._call.console.say(
                f"Step {line['step']:,} overflowed fp16, so it was skipped. "
                "A few such steps are normal."
            )

    def on_stop(self, step: int, scores: Line) -> None:
        if self._skipped:
            steps = plural(step, "step")
            self._call.console.say(f"{self._skipped:,} of {steps} skipped for overflow.")


class KeepToBudget(Callback):
    """Moves the last step so that it comes when the budget is spent, at this call's speed."""

    def __init__(
        self, call: Call, ledger: TimeLedger, checkpoints: Checkpoints, most_steps: int | None
    ) -> None:
        """The run ends after `most_steps`, even if there is time left."""
        self._call, self._checkpoints = call, checkpoints
        self._ledger, self._budget, self._clock = ledger, ledger.budget, call.clock
        self._most_steps = most_steps or sys.maxsize
        self._ends: deque[float] = deque()  # The recent steps ended with so many seconds spent.
        call.clock.save_every(_MOST_LOST * self._budget.seconds)

    def after_step(self, line: Line) -> None:
        state, step = self._call.state, line["step"]
        steps = self._call.ranks.all_gather(self._last_step(step, state.steps))[0]
        if steps != state.steps:
            self._checkpoints.move_end(state.scheduler.moved(step, steps))

    def _last_step(self, step: int, steps: int) -> int:
        """Return `steps`, unless the run should end elsewhere."""
        now = self._budget.spent = self._ledger.spent()
        seconds_per_step = self._speed(now)
        if not seconds_per_step or step == steps:
            return steps
        seconds_left = self._budget.seconds - now - self._clock.seconds_to_stop()
        miss = abs((steps - step) * seconds_per_step - seconds_left)
        if miss <= max(_TOLERANCE * self._budget.seconds, seconds_per_step):
            return steps
        least = min(steps - step, max(1, int(_SHORTEST_DECAY * step)))
        in_time = step + max(least, int(seconds_left / seconds_per_step))
        return min(in_time, max(self._most_steps, steps))

    def _speed(self, now: float) -> float | None:
        """Return the seconds of a step, once enough have been timed. A call's first never is."""
        ends, whole = self._ends, self._budget.seconds
        ends.append(now)
        while len(ends) > _MIN_STEPS + 1 and now - ends[1] > _WINDOW * whole:
            ends.popleft()
        timed = now - ends[0]
        if len(ends) <= _MIN_STEPS or timed < min(_MIN_SHARE * whole, _ENOUGH_SECONDS):
            return None
        return timed / (len(ends) - 1)
