"""Noticing a second call on the same run, on drives that have no locks."""

import os
import platform
import threading
import time
from contextlib import suppress
from types import TracebackType
from typing import Self

import msgspec
import psutil

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_optional_json, write_json
from corpusmill._train.run import Run

BEAT = 5.0  # seconds
_SURELY_DEAD = 120.0


class _Beat(msgspec.Struct):
    host: str
    pid: int
    token: str
    time: float


def _token_of(pid: int) -> str | None:
    """Tells a process from a later one with its id."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return f"{platform.node()}-{pid}-{process.create_time() - psutil.boot_time():.1f}"
    return None


class Heartbeat:
    def __init__(self, run: Run, console: Console) -> None:
        self._run, self._console = run, console
        self._token = _token_of(os.getpid()) or str(os.getpid())
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, daemon=True)
        self._rival: _Beat | None = None
        self._dead = {self._token}  # whose beats are no rival's, however late a drive shows them

    def __enter__(self) -> Self:
        if (other := self._other()) and self._is_alive(other):
            raise CorpusmillError(
                f"The run {self._run} is in use by process {other.pid} on {other.host}. "
                "Stop that one first, or name another --out."
            )
        self._dead |= {other.token} if other else set()
        self._beat()
        self._thread.start()
        return self

    def _other(self) -> _Beat | None:
        beat = read_optional_json(self._run.heartbeat, _Beat)
        is_fresh = beat is not None and time.time() - beat.time < _SURELY_DEAD
        return beat if beat and is_fresh and beat.token not in self._dead else None

    def _is_alive(self, other: _Beat) -> bool:
        if other.host == platform.node():
            return _token_of(other.pid) == other.token
        self._console.say(f"{other.host} used this run a moment ago; checking that it has stopped.")
        deadline = time.monotonic() + 2.2 * BEAT
        while time.monotonic() < deadline:
            time.sleep(BEAT / 20)
            if (now := self._other()) != other:
                return now is not None
        return False

    def _beat(self) -> None:
        write_json(
            self._run.heartbeat, _Beat(platform.node(), os.getpid(), self._token, time.time())
        )

    def _keep_beating(self) -> None:
        while not self._ended.wait(BEAT):
            if rival := self._other():
                self._rival = rival
                return
            with suppress(OSError):
                self._beat()

    def check(self, look: bool = False) -> None:
        """Give way to a call that has taken over, as one may where a drive shows changes late."""
        if rival := self._rival or (self._other() if look else None):
            self._rival = rival
            raise CorpusmillError(
                f"Process {rival.pid} on {rival.host} has taken over the run {self._run}, so this "
                "one stopped without saving. Keep only one of them running."
            )

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._ended.set()
        self._thread.join()
        if not self._rival and not self._other():
            with suppress(OSError):
                self._run.heartbeat.unlink()
