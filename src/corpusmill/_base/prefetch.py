"""Reads that start before they are needed, side by side, since a slow drive mostly waits."""

import os
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_THREADS = 16
_SLOW = 0.002  # seconds that a read spends off the processor


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A fork inherits no threads, so each process has its own."""
    return ThreadPoolExecutor(_THREADS, "corpusmill-read")


def _cancel(coming: dict[Any, Future[Any] | None], process: int) -> None:
    if process == os.getpid():
        for future in filter(None, coming.values()):
            future.cancel()
    coming.clear()


class Prefetcher(Generic[K, V]):
    """No thread starts until a read has had to wait: on a fast disk they only fight for Python."""

    def __init__(self, read: Callable[[K], V], most: int = 1 << 30) -> None:
        self._read, self._most, self._process = read, most, 0
        self._coming: dict[K, Future[V] | None] = {}
        self._is_slow = False

    def _own(self) -> dict[K, Future[V] | None]:
        if self._process != os.getpid():
            self._coming, self._process = {}, os.getpid()
            weakref.finalize(self, _cancel, self._coming, self._process)
        return self._coming

    def expect(self, keys: Iterable[K]) -> None:
        """Beyond `most` of them, those that were expected first are forgotten."""
        coming = self._own()
        for key in keys:
            if not coming.setdefault(key) and self._is_slow:
                coming[key] = _threads(self._process).submit(self._read, key)
            if len(coming) > self._most and (oldest := coming.pop(next(iter(coming)))):
                oldest.cancel()

    def take(self, key: K) -> V:
        if (future := self._own().pop(key, None)) and not future.cancel():
            return future.result()
        idle = time.monotonic() - time.thread_time()
        found = self._read(key)
        if not self._is_slow and time.monotonic() - time.thread_time() - idle > _SLOW:
            self._is_slow = True
            self.expect(list(self._coming))
        return found
