"""Keeping to --budget: counting the time of all of a run's calls, and moving its last step."""

import math
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_optional_json, write_json
from corpusmill._run.folder import Budget, Run, RunState
from corpusmill._run.metrics import read_metrics, seconds_trained
from corpusmill._run.settings import CallSettings
from corpusmill._train.stopping import Clock

_TOLERANCE = 0.015  # The end is moved once it would be off by this share of the budget.
_MOST_LOST = 0.025  # A kill loses no more than this share of the budget.
_WINDOW = 0.1  # The speed is that of the last such share of the budget.
_MIN_STEPS, _MIN_SHARE, _ENOUGH_SECONDS = 3, 0.01, 60  # A speed is trusted after so much.
_SHORTEST_DECAY = 0.02  # A run that is already late still takes this share of its steps to decay.


_UNCOUNTED_SHARE = 0.002  # A kill may leave this share of the budget uncounted.


class BudgetSpentError(CorpusmillError):
    """Preparing has taken all the time."""


def _call_name(began: float) -> str:
    return f"{os.getpid()}-{began:.3f}"


def seconds_of_calls(run: Run, budget: Budget) -> dict[str, float]:
    """The run's state knows the sum as of its last save, in case a drive has lost the file."""
    return read_optional_json(run.time, dict[str, float]) or {"earlier": budget.spent}


class TimeLedger:
    """Keeps the seconds of each call in time.json, so that what a kill has lost counts too."""

    def __init__(self, run: Run, budget: Budget, began: float) -> None:
        """This call counts from the monotonic time `began`."""
        self.budget = budget
        self._path = run.time
        self._began = began
        self._written = -math.inf
        self._call = _call_name(began)
        calls = seconds_of_calls(run, budget)
        self._others = {call: seconds for call, seconds in calls.items() if call != self._call}

    def spent(self) -> float:
        return sum(self._others.values()) + time.monotonic() - self._began

    def left(self) -> float:
        return self.budget.seconds - self.spent()

    def write(self, is_last: bool) -> None:
        """Write seldom under a long budget, since a mounted drive uploads every write."""
        seconds = round(time.monotonic() - self._began, 1)
        if is_last or seconds - self._written >= _UNCOUNTED_SHARE * self.budget.seconds:
            write_json(self._path, self._others | {self._call: seconds})
            self._written = seconds


@contextmanager
def refunding_mistakes(run: Run, began: float) -> Iterator[None]:
    """Take a call off the run's budget if it ends in the user's mistake before any step."""

    def last_logged() -> int:
        return os.stat(run.metrics).st_mtime_ns if os.path.exists(run.metrics) else 0

    logged = last_logged()
    try:
        yield
    except CorpusmillError as error:
        with suppress(OSError):
            calls = read_optional_json(run.time, dict[str, float]) or {}
            is_mistake = last_logged() == logged and not isinstance(error, BudgetSpentError)
            if is_mistake and calls.pop(_call_name(began), None) is not None:
                write_json(run.time, calls)
        raise


def open_ledger(
    run: Run, state: RunState, settings: CallSettings, began: float
) -> TimeLedger | None:
    """Return the ledger of the budget that holds: this call's, or else the one that the run has."""
    has_saved = run.has_saved(state)
    kept = state.budget.seconds if state.budget and has_saved else None
    seconds = settings.budget or kept
    if not seconds or settings.length not in (None, "budget") or settings.finish:
        return None
    if state.budget:
        return TimeLedger(run, Budget(seconds, state.budget.spent), began)
    spent = seconds_trained(read_metrics(run), state.recipe) if has_saved and state.recipe else 0
    return TimeLedger(run, Budget(seconds, spent), began)


class Pacer:
    """Watches the speed of this call, with its measurements and saves, on whatever device."""

    def __init__(self, ledger: TimeLedger, clock: Clock, most_steps: int | None) -> None:
        """The run ends after `most_steps`, even if there is time left."""
        self._most_steps = most_steps or sys.maxsize
        self._ledger = ledger
        self._budget = ledger.budget
        self._clock = clock
        clock.save_every(_MOST_LOST * self._budget.seconds)
        self._ends: deque[float] = deque()  # The recent steps ended with so many seconds spent.

    def progress(self) -> tuple[float, float]:
        return self._budget.seconds, self._ledger.spent()

    def last_step(self, step: int, steps: int) -> int:
        """Call this after each step. It returns `steps`, unless the run should end elsewhere."""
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
