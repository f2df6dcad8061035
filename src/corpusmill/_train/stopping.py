"""When to save and when to stop: by steps, by the clock, or because a signal asks."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from corpusmill._train.settings import CallSettings


class Clock:
    def __init__(self, settings: CallSettings, began: float) -> None:
        self._steps, self._seconds = settings.checkpoint_every
        self._deadline = None if settings.time_limit is None else began + settings.time_limit
        self._saved_at = time.monotonic()
        self._longest_step = 0.0
        self.save_takes = 1.0
        self.signal: int | None = None

    def is_save_due(self, step: int) -> bool:
        if self._steps:
            return step % self._steps == 0
        return time.monotonic() - self._saved_at >= self._seconds

    def saved(self, took: float) -> None:
        self._saved_at, self.save_takes = time.monotonic(), took

    def stepped(self, took: float) -> None:
        self._longest_step = max(self._longest_step, took)

    def is_time_up(self) -> bool:
        """Whether another step and a save might not fit."""
        needed = 1.2 * self._longest_step + 2 * self.save_takes + 1
        return self._deadline is not None and time.monotonic() + needed > self._deadline

    def is_stopping(self) -> bool:
        return self.signal is not None

    @contextmanager
    def catching_signals(self, is_launched: bool) -> Iterator[None]:
        """The first signal asks for a save. A second one has its usual effect, unless a launcher
        passes signals on: then one request may well arrive twice."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def restore() -> None:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

        def catch(number: int, frame: FrameType | None) -> None:
            self.signal = number
            if not is_launched:
                restore()

        before = {
            number: signal.signal(number, catch) for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            yield
        finally:
            restore()
