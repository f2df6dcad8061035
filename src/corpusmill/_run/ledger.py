"""Counting the time of all of a run's calls, for --budget."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_optional_json, write_json
from corpusmill._run.folder import Run, RunState, TimeBudget
from corpusmill._run.metrics import read_metrics, seconds_trained

_UNCOUNTED_SHARE = 0.002  # A kill may leave this share of the budget uncounted.


class BudgetSpentError(CorpusmillError):
    """Preparing has taken all the time."""


def _call_name(began: float) -> str:
    return f"{os.getpid()}-{began:.3f}"


def seconds_of_calls(run: Run, budget: TimeBudget) -> dict[str, float]:
    """The run's state knows the sum as of its last save, in case a drive has lost the file."""
    return read_optional_json(run.time, dict[str, float]) or {"earlier": budget.spent}


class TimeLedger:
    """Keeps the seconds of each call in time.json, so that what a kill has lost counts too."""

    def __init__(self, run: Run, budget: TimeBudget, began: float) -> None:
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
    run: Run, state: RunState, seconds: float | None, began: float
) -> TimeLedger | None:
    """Return the ledger of the budget that holds: these seconds, or else those that the run has."""
    has_saved = run.has_saved(state)
    seconds = seconds or (state.budget.seconds if state.budget and has_saved else None)
    if not seconds:
        return None
    if state.budget:
        return TimeLedger(run, TimeBudget(seconds, state.budget.spent), began)
    spent = seconds_trained(read_metrics(run), state.recipe) if has_saved and state.recipe else 0
    return TimeLedger(run, TimeBudget(seconds, spent), began)
