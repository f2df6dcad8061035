"""Noticing a second call on the same folder, on drives that have no locks.

A call keeps a beat in a file. It rewrites that once a minute, since a mounted drive uploads every
write, and within seconds when another machine's call knocks. A new call that finds a live beat
refuses to start. If two have started all the same, the one that sees the other's stops unsaved.
"""

import os
import platform
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

import msgspec
import psutil

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_optional_json, write_json

BEAT_SECONDS = 5.0  # So often a call looks for a rival, and for a knock.
_WRITE_SECONDS = 60.0
_STALE_SECONDS = 180.0


class _Beat(msgspec.Struct):
    """The content of heartbeat.json."""

    host: str
    pid: int
    token: str
    time: float


def _process_token(pid: int) -> str | None:
    """Identify a living process in a way that tells it from a later one with the same id."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{platform.node()}-{pid}-{process.create_time() - psutil.boot_time():.1f}"
    return None


def _own_beat() -> _Beat:
    pid = os.getpid()
    return _Beat(platform.node(), pid, _process_token(pid) or str(pid), time.time())


def is_beating(path: Path) -> bool | None:
    """Tell whether the call that claimed a folder lives, without writing. None: it has left."""
    beat = read_optional_json(path, _Beat)
    if beat and beat.host == platform.node():
        return _process_token(beat.pid) == beat.token
    try:
        return time.time() - (beat.time if beat else path.stat().st_mtime) < _STALE_SECONDS
    except FileNotFoundError:
        return None


@contextmanager
def beating(path: Path) -> Iterator[None]:
    """Keep a beat that claims nothing, until the block ends or the file is deleted."""
    ended = threading.Event()

    def keep_beating() -> None:
        while not ended.wait(_WRITE_SECONDS) and os.path.exists(path):
            with suppress(OSError):
                write_json(path, _own_beat())

    write_json(path, _own_beat())
    thread = threading.Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        with suppress(OSError):
            path.unlink()


class Heartbeat:
    """Claims a folder for the length of a `with` block."""

    def __init__(
        self, path: Path, what: str, console: Console, on_beat: Callable[[bool], None] | None = None
    ) -> None:
        """`what` is as in "the run a". `on_beat` hears of each beat, and whether it is the last."""
        self._on_beat = on_beat or (lambda is_last: None)
        self._path, self._knock, self._what = path, path.with_suffix(".knock"), what
        self._written_at = 0.0
        self._console = console
        self._token = _own_beat().token
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)
        self._rival: _Beat | None = None
        # A beat with one of these tokens is no rival's, however late a drive shows it.
        self._ignored_tokens = {self._token}

    def __enter__(self) -> Self:
        if not self._is_first() and (other := self._read_other()):
            if self._is_alive(other):
                subject = self._what[0].upper() + self._what[1:]
                raise CorpusmillError(
                    f"{subject} is in use by process {other.pid} on {other.host}. "
                    "Stop that one first, or name another --out."
                )
            self._ignored_tokens.add(other.token)
        self._beat()
        self._on_beat(False)
        self._thread.start()
        return self

    def _is_first(self) -> bool:
        """Create the file. Of two calls that start together on one machine, only one can."""
        try:
            self._path.open("xb").close()
        except FileExistsError:
            with suppress(OSError):
                if not self._path.stat().st_size:  # The other call is about to write its beat.
                    time.sleep(BEAT_SECONDS / 10)
            return False
        return True

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._ended.set()
        self._thread.join()
        if not self._rival and not self._read_other():
            with suppress(OSError):
                self._on_beat(True)
                self._path.unlink()

    def check(self) -> None:
        """Give way to a call that has taken over, as one may where a drive shows changes late."""
        if rival := self._rival:
            raise CorpusmillError(
                f"Process {rival.pid} on {rival.host} has taken over {self._what}, so this "
                "one stopped without saving. Keep only one of them running."
            )

    def check_now(self) -> None:
        """Do as `check` does, but read the file first instead of relying on the last beat."""
        if rival := self._rival or self._read_other():
            self._rival = rival
        self.check()

    def _read_other(self) -> _Beat | None:
        """Return the beat in the file, if it is recent and another call's."""
        beat = read_optional_json(self._path, _Beat)
        if beat is None or beat.token in self._ignored_tokens:
            return None
        return beat if time.time() - beat.time < _STALE_SECONDS else None

    def _is_alive(self, other: _Beat) -> bool:
        if other.host == platform.node():
            return _process_token(other.pid) == other.token
        self._console.say(f"{other.host} used {self._what} just now; checking that it has stopped.")
        write_json(self._knock, self._token)
        deadline = time.monotonic() + 2.2 * BEAT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 20)
            latest = self._read_other()
            if latest != other:
                return latest is not None
        return False

    def _beat(self) -> None:
        beat = _Beat(platform.node(), os.getpid(), self._token, time.time())
        self._knock.unlink(missing_ok=True)
        write_json(self._path, beat)
        self._written_at = time.monotonic()

    def _keep_beating(self) -> None:
        while not self._ended.wait(BEAT_SECONDS):
            if rival := self._read_other():
                self._rival = rival
                return
            with suppress(OSError):
                if self._knock.exists() or time.monotonic() - self._written_at >= _WRITE_SECONDS:
                    self._beat()
                self._on_beat(False)
