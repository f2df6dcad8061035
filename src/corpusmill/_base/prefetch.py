"""Reads that start before they are needed, side by side, since a slow drive mostly waits."""

import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import chain, islice
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_THREADS = 16
_ITEMS_AT_ONCE = 4
_SLOW = 0.002  # A read is slow if it spends so many seconds off the processor.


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
    """Reads the keys that are expected in threads, but only once a read has been slow.

    On a fast disk the threads would only fight for Python's lock.
    """

    def __init__(self, read: Callable[[K], V], limit: int = 1 << 30) -> None:
        self._read, self._limit, self._process = read, limit, 0
        self._coming: dict[K, Future[V] | None] = {}
        self._is_slow = False

    def _in_flight(self) -> dict[K, Future[V] | None]:
        """A forked process cannot wait for its parent's reads, so it starts with none."""
        if self._process != os.getpid():
            self._coming, self._process = {}, os.getpid()
            weakref.finalize(self, _cancel, self._coming, self._process)
        return self._coming

    def expect(self, keys: Iterable[K]) -> None:
        """Announce keys that will be taken soon. Beyond the limit, the oldest are forgotten."""
        coming = self._in_flight()
        for key in keys:
            if not coming.setdefault(key) and self._is_slow:
                coming[key] = _threads(self._process).submit(self._read, key)
            if len(coming) > self._limit and (oldest := coming.pop(next(iter(coming)))):
                oldest.cancel()

    def take(self, key: K) -> V:
        """Wait for a read that is under way, or do it now."""
        if (future := self._in_flight().pop(key, None)) and not future.cancel():
            return future.result()
        idle = time.monotonic() - time.thread_time()
        found = self._read(key)
        if not self._is_slow and time.monotonic() - time.thread_time() - idle > _SLOW:
            self._is_slow = True
            self.expect(list(self._coming))
        return found


def side_by_side(streams: Iterable[Iterator[V]], threads: int) -> Generator[V, None, None]:
    """Yield the items of all the streams, from several at a time if there are several threads."""
    if threads == 1:
        yield from chain.from_iterable(streams)
        return

    def some_of(stream: Iterator[V]) -> list[V]:
        return list(islice(stream, _ITEMS_AT_ONCE))

    waiting = iter(streams)
    with ThreadPoolExecutor(threads) as pool:
        reading = deque((s, pool.submit(some_of, s)) for s in islice(waiting, threads))
        while reading:
            stream, future = reading.popleft()
            items = future.result()
            if following := stream if items else next(waiting, None):
                reading.append((following, pool.submit(some_of, following)))
            yield from items
