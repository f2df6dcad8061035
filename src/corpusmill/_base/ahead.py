"""Reads that start before they are needed, side by side, since a slow drive mostly waits."""

import os
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_THREADS = 16


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A fork inherits no threads, so each process has its own."""
    return ThreadPoolExecutor(_THREADS, "corpusmill-read")


def _cancel(coming: dict[Any, Future[Any]], process: int) -> None:
    if process == os.getpid():
        for future in coming.values():
            future.cancel()
    coming.clear()


class Ahead(Generic[K, V]):
    def __init__(self, read: Callable[[K], V], most: int = 1 << 30) -> None:
        self._read, self._most, self._process = read, most, 0
        self._coming: dict[K, Future[V]] = {}

    def _own(self) -> dict[K, Future[V]]:
        if self._process != os.getpid():
            self._coming, self._process = {}, os.getpid()
            weakref.finalize(self, _cancel, self._coming, self._process)
        return self._coming

    def expect(self, keys: Iterable[K]) -> None:
        """Beyond `most` of them, those that were expected first are forgotten."""
        coming = self._own()
        for key in keys:
            if key not in coming:
                coming[key] = _threads(self._process).submit(self._read, key)
                if len(coming) > self._most:
                    coming.pop(next(iter(coming))).cancel()

    def take(self, key: K) -> V:
        future = self._own().pop(key, None)
        return self._read(key) if future is None or future.cancel() else future.result()
