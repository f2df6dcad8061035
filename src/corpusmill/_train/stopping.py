"""When to save and when to stop: by steps, by the clock, or because a signal asks."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from corpusmill._base.units import MB
from corpusmill._run.settings import CallSettings

_SLOW_DRIVE = 20 * MB  # It writes this much a second.
_STEPS_PER_EVALUATION = 3  # Until it has been timed, a measurement is taken to last so many steps.


class Clock:
    """Keeps one call's time. Each rank has its own, so the ranks must agree on what it says."""

    def __init__(self, settings: CallSettings, began: float) -> None:
        self._interval = settings.checkpoint_every
        self._shorter_interval = math.inf
        self._deadline = None if settings.time_limit is None else began + settings.time_limit
        self._saved_at = time.monotonic()
        self._longest_step = 0.0
        self._last_save = 1.0
        self._last_evaluation: float | None = None
        self.signal: int | None = None

    def record_step(self, seconds: float) -> None:
        self._longest_step = max(self._longest_step, seconds)

    def expect_save(self, size: float) -> None:
        """Guess how long a save of so many bytes takes, until one has been timed."""
        self.record_save(size / _SLOW_DRIVE)

    def record_evaluation(self, seconds: float) -> None:
        self._last_evaluation = seconds

    def record_save(self, seconds: float) -> None:
        """Note how long a save takes, and start the wait for the next one."""
        self._saved_at = time.monotonic()
        self._last_save = seconds

    def record_start_of_save(self) -> None:
        """Start the wait for the next save, while this one goes on in the background."""
        self._saved_at = time.monotonic()

    def save_every(self, seconds: float) -> None:
        """Shorten the time between saves, but never so far that they take a tenth of it."""
        self._shorter_interval = seconds

    def seconds_to_stop(self) -> float:
        """Estimate how long a last measurement and two saves take."""
        evaluation = self._last_evaluation or _STEPS_PER_EVALUATION * self._longest_step
        return 1.2 * evaluation + 2 * self._last_save + 1

    def is_save_due(self, step: int) -> bool:
        if self._interval.steps:
            return step % self._interval.steps == 0
        seconds = min(self._interval.seconds, max(self._shorter_interval, 10 * self._last_save))
        return time.monotonic() - self._saved_at >= seconds

    def is_time_up(self) -> bool:
        """Return whether another step, a save and a last measurement might overrun the limit."""
        needed = 1.2 * self._longest_step + self.seconds_to_stop()
        return self._deadline is not None and time.monotonic() + needed > self._deadline

    def is_stop_requested(self) -> bool:
        return self.signal is not None

    @contextmanager
    def catch_signals(self, has_launcher: bool) -> Iterator[None]:
        """Turn SIGINT and SIGTERM into a request to save and stop.

        A second signal has its usual effect, except under a launcher such as torchrun. That passes
        signals on, so one request may well arrive twice.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def restore_handlers() -> None:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

        def request_stop(number: int, frame: FrameType | None) -> None:
            self.signal = number
            if not has_launcher:
                restore_handlers()

        numbers = (signal.SIGINT, signal.SIGTERM)
        previous = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            restore_handlers()
