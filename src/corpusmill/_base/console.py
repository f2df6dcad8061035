"""Messages and progress, on stderr. Users' text is printed as text, never as markup or escapes."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from corpusmill._base.redaction import redacted
from corpusmill._base.units import format_duration

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_EVERY = 10.0  # Without a terminal, progress is logged after so many seconds.

Update = Callable[[float, str], None]


def printable(text: str) -> str:
    """Escape the characters with which a text could control a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class Console:
    """Where a command's messages go. With `quiet`, only warnings are printed."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet

    def say(self, message: str) -> None:
        self.say_with_secret(redacted(message))

    def say_with_secret(self, message: str) -> None:
        """Keep a URL's query, for an address that the user is to open."""
        if not self._quiet:
            print(printable(message), file=sys.stderr, flush=True)

    def warn(self, message: str) -> None:
        print(printable(f"Warning: {redacted(message)}"), file=sys.stderr, flush=True)

    @contextmanager
    def progress(self, title: str, total: float | None, done: float = 0) -> Iterator[Update]:
        """Yield `update(done, detail)`, which draws a bar or, in a log, prints now and then."""
        began = logged = time.monotonic()

        def describe(now_done: float, detail: str) -> str:
            if not total or not done < now_done < total:
                return detail
            left = (total - now_done) * (time.monotonic() - began) / (now_done - done)
            return f"{now_done / total:.0%}, {detail}, {format_duration(left)} left"

        def log(now_done: float, detail: str) -> None:
            nonlocal logged
            if time.monotonic() - logged >= _LOG_EVERY:
                logged = time.monotonic()
                self.say(f"{title}: {describe(now_done, detail)}")

        if self._quiet or not sys.stderr.isatty():
            yield log
            return

        import rich.console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = (title, BarColumn(24), TextColumn("{task.description}", markup=False))
        with Progress(*columns, console=rich.console.Console(stderr=True), transient=True) as bar:
            task = bar.add_task("", total=total, completed=int(done))
            yield lambda now_done, detail: bar.update(
                task, completed=now_done, description=describe(now_done, detail)
            )


class SilentConsole(Console):
    """Prints nothing, for work whose messages and warnings are given elsewhere."""

    def __init__(self) -> None:
        super().__init__(quiet=True)

    def warn(self, message: str) -> None:
        pass
