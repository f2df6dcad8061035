"""Handing chunks to workers, within the memory budget."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from corpusmill._base.processes import Process, obituary, receive, send, spawn, stop
from corpusmill._prepare.budget import Budget
from corpusmill._prepare.cutting import Draft
from corpusmill._prepare.head_start import WORKER
from corpusmill._prepare.mill import Batch, Setup
from corpusmill._prepare.worker import Advanced, Failed, Made, Reply, Task, Worker
from corpusmill._read.blocks import BLOCK, NUMBER
from corpusmill._read.sources import Source


@dataclass(eq=False)
class _Process:
    popen: Process
    is_set_up: threading.Event = field(default_factory=threading.Event)
    key: str | None = None
    weight: int = 0
    cost: int = 0


class Pool:
    def __init__(
        self,
        setup: Setup,
        budget: Budget,
        early: list[Process],
        on_advance: Callable[[float], None],
        on_end: Callable[[str, Made | Failed], None],
    ) -> None:
        self._setup, self._budget = setup, budget
        self._on_advance, self._on_end = on_advance, on_end
        self._own, self._early = Worker(setup), early
        self._processes: list[_Process] = []
        if budget.workers == 1:
            for process in early:
                process.kill()
        self._replies: queue.SimpleQueue[tuple[_Process, Reply | None]] = queue.SimpleQueue()

    def start(self, count: int) -> None:
        """Have this many processes under way, so that they start up side by side."""
        while len(self._processes) < min(count, self._budget.workers) and self._budget.workers > 1:
            process = _Process(self._early.pop() if self._early else spawn(WORKER))
            self._processes.append(process)
            threading.Thread(target=self._listen, args=(process,), daemon=True).start()

    def _listen(self, process: _Process) -> None:
        requests, replies = process.popen.stdin, process.popen.stdout
        assert requests
        assert replies
        with replies, suppress(EOFError, OSError, ValueError):
            try:
                send(requests, self._setup)
            finally:
                process.is_set_up.set()
            while True:
                self._replies.put((process, receive(replies, Reply)))
        self._replies.put((process, None))

    def submit(self, draft: Draft, is_last: bool) -> None:
        """Wait for a worker and for memory, then hand the draft over."""
        cost, key, weight = self._budget.cost_of(draft), draft.key, draft.weight
        if self._budget.workers == 1 or (is_last and not self._processes):
            batches = list(batches_of(draft))
            self._on_end(key, self._own.run(key, batches, lambda s: self._on_advance(s * weight)))
            return
        while True:
            busy = [process for process in self._processes if process.key]
            if not busy or sum(process.cost for process in busy) + cost <= self._budget.spare:
                self.start(len(busy) + 1)
                if len(busy) < len(self._processes):
                    break
            self._hear()
        process = next(process for process in self._processes if not process.key)
        process.key, process.weight, process.cost = key, weight, cost
        assert process.popen.stdin
        batches = list(batches_of(draft))
        with suppress(BrokenPipeError):  # its listener reports the death
            process.is_set_up.wait()
            for message in (Task(key, len(batches)), *batches):
                send(process.popen.stdin, message)

    def drafted(self, source: Source) -> None:
        """Only a cluster reads files for the caller."""

    def poll(self) -> None:
        while not self._replies.empty():
            self._hear()

    def drain(self) -> None:
        while any(process.key for process in self._processes):
            self._hear()

    def _hear(self) -> None:
        process, reply = self._replies.get()
        if isinstance(reply, Advanced):
            self._on_advance(reply.share * process.weight)
            return
        key, process.key = process.key, None
        if reply is None:
            self._processes.remove(process)
            stop(process.popen)
            reply = Failed(f"{obituary(process.popen)}, with a lower --memory if this recurs.")
        if key:
            self._on_end(key, reply)

    def close(self) -> None:
        for process in self._processes:  # they free their memory side by side
            process.popen.kill()
        while self._processes:
            stop(self._processes.pop().popen)


def batches_of(draft: Draft) -> Iterator[Batch]:
    """The draft's blocks, with small ones joined. The draft lets go of them."""
    data: list[bytes] = []
    tables: list[bytes] = []
    size, key = 0, ""
    for segment, blocks in zip(draft.segments, draft.blocks, strict=True):
        while blocks:
            block = blocks.pop(0)
            if data and (size >= BLOCK // 2 or (block.file.key or "") != key):
                yield Batch(b"".join(data), b"".join(tables), key)
                data, tables, size = [], [], 0
            table = np.array(block.table, np.int64)
            table[:, NUMBER] -= segment.first_line
            data.append(block.data)
            tables.append(table.tobytes())
            size, key = size + len(block.data) + table.nbytes, block.file.key or ""
    yield Batch(b"".join(data), b"".join(tables), key)
