"""Pools, which make chunks out of chunk inputs, and the one that runs on this machine."""

import pickle
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from corpusmill._base.console import Console
from corpusmill._base.units import MB
from corpusmill._base.workers import Process, death_message, receive, send, spawn, stop
from corpusmill._prepare.budget import MemoryBudget
from corpusmill._prepare.chunking import ChunkInput
from corpusmill._prepare.encoding import RecordMessage, WorkerSetup
from corpusmill._prepare.head_start import WORKER
from corpusmill._prepare.request import Request
from corpusmill._prepare.worker import (
    Failed,
    Finished,
    Progressed,
    Reply,
    Task,
    Worker,
)
from corpusmill._read.blocks import BLOCK_SIZE, NUMBER
from corpusmill._read.sources import Source
from corpusmill._store.manifest import FileGroup

_BYTES_PER_PROCESS = 2 * MB  # Less text is done before another process has started.


class PoolContext(NamedTuple):
    """All that a pool is given. It has no way to call the job that drives it."""

    request: Request
    setup: WorkerSetup
    budget: MemoryBudget
    console: Console
    advance: Callable[[float], None]  # It moves the progress bar on by so many bytes of input.


class Outcome(NamedTuple):
    key: str
    reply: Finished | Failed


# A pool tells of a chunk that has ended, or of a chunk input that it has read ahead.
Events = Iterator[Outcome | ChunkInput]


class Pool:
    """Makes chunks. A method that may wait yields what happens meanwhile, and must be iterated."""

    reads_files = False  # Whether `read_ahead` is worth calling.
    is_on_this_machine = True  # Whether --memory bounds its workers.

    def start(self, count: int) -> None:
        """Get ready for about this many chunks."""

    def submit(self, chunk_input: ChunkInput, is_last: bool) -> Events:
        """Wait for room, then hand the chunk input over."""
        raise NotImplementedError

    def poll(self) -> Events:
        """Yield what has happened, without waiting."""
        raise NotImplementedError

    def drain(self) -> Events:
        """Wait until every submitted chunk has ended."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def read_ahead(self, sources: list[Source]) -> None:
        """Begin to read these large files on other machines."""

    def wait_for_file(self, source: Source) -> Events:
        """Wait until a file that is read ahead has been read to its end."""
        return iter(())

    def take_file(self, source: Source) -> tuple[FileGroup, list[ChunkInput]] | None:
        """Return what was read of a file. None leaves the reading to the caller."""
        return None


PoolFactory = Callable[[PoolContext], Pool]


@dataclass(eq=False)
class _Slot:
    """A worker process, and the chunk that it is making, if any."""

    process: Process
    is_set_up: threading.Event = field(default_factory=threading.Event)
    key: str | None = None
    file_bytes: int = 0
    memory: int = 0


class LocalPool(Pool):
    """Worker processes within the memory budget. A single worker runs in the caller's process."""

    def __init__(self, context: PoolContext, early: list[Process] | None = None) -> None:
        """`early` are processes that `head_start` has started. A used one leaves the list."""
        self._setup, self._budget, self._advance = context.setup, context.budget, context.advance
        self._in_process = Worker(context.setup)
        self._early = early or []
        self._slots: list[_Slot] = []
        if self._budget.workers == 1:
            for process in self._early:
                process.kill()
        self._replies: queue.SimpleQueue[tuple[_Slot, Reply | None]] = queue.SimpleQueue()

    def start(self, count: int) -> None:
        """Have this many processes under way, so that they start up side by side."""
        while len(self._slots) < min(count, self._budget.workers) and self._budget.workers > 1:
            slot = _Slot(self._early.pop() if self._early else spawn(WORKER))
            self._slots.append(slot)
            threading.Thread(target=self._listen, args=(slot,), daemon=True).start()

    def _listen(self, slot: _Slot) -> None:
        """Pass a worker's replies on, and then None when it has died."""
        requests, replies = slot.process.stdin, slot.process.stdout
        assert requests
        assert replies
        with replies, suppress(EOFError, OSError, ValueError):
            try:
                send(requests, pickle.dumps(self._setup))
            finally:
                slot.is_set_up.set()
            while True:
                self._replies.put((slot, receive(replies, Reply)))
        self._replies.put((slot, None))

    def submit(self, chunk_input: ChunkInput, is_last: bool) -> Events:
        key, file_bytes = chunk_input.key, chunk_input.file_bytes
        # A job of one chunk starts at once in this process, and others join in when they can.
        if self._budget.workers == 1 or (is_last and not self._slots):
            fitting = self._budget.for_chunks // self._budget.memory_for(chunk_input)
            processes = min(self._budget.workers, fitting, chunk_input.size // _BYTES_PER_PROCESS)
            messages, helpers = list(messages_of(chunk_input)), max(0, processes - 1)
            reply = self._in_process.run(
                key, messages, lambda share: self._advance(share * file_bytes), helpers
            )
            yield Outcome(key, reply)
            return
        memory = self._budget.memory_for(chunk_input)
        while not (slot := self._free_slot(memory)):
            yield from self._receive()
        slot.key, slot.file_bytes, slot.memory = key, file_bytes, memory
        assert slot.process.stdin
        messages = list(messages_of(chunk_input))
        with suppress(BrokenPipeError):  # The worker's listener reports its death.
            slot.is_set_up.wait()
            for message in (Task(key, len(messages)), *messages):
                send(slot.process.stdin, message)

    def _free_slot(self, memory: int) -> _Slot | None:
        busy = [slot for slot in self._slots if slot.key]
        if busy and sum(slot.memory for slot in busy) + memory > self._budget.for_chunks:
            return None
        self.start(len(busy) + 1)
        return next((slot for slot in self._slots if not slot.key), None)

    def poll(self) -> Events:
        while not self._replies.empty():
            yield from self._receive()

    def drain(self) -> Events:
        while any(slot.key for slot in self._slots):
            yield from self._receive()

    def _receive(self) -> Events:
        slot, reply = self._replies.get()
        if isinstance(reply, Progressed):
            self._advance(reply.share * slot.file_bytes)
            return
        key, slot.key = slot.key, None
        if reply is None:
            self._slots.remove(slot)
            stop(slot.process)
            reply = Failed(f"{death_message(slot.process)}, with a lower --memory if this recurs.")
        if key:
            yield Outcome(key, reply)

    def close(self) -> None:
        # All are killed first, so that they free their memory side by side.
        for slot in self._slots:
            slot.process.kill()
        while self._slots:
            stop(self._slots.pop().process)


def messages_of(chunk_input: ChunkInput) -> Iterator[RecordMessage]:
    """Pack the blocks for a worker, joining small ones. They are taken out to free memory."""
    data: list[bytes] = []
    tables: list[bytes] = []
    size, key = 0, ""
    for segment, blocks in zip(chunk_input.segments, chunk_input.blocks, strict=True):
        while blocks:
            block = blocks.pop(0)
            if data and (size >= BLOCK_SIZE // 2 or (block.file.text_key or "") != key):
                yield RecordMessage(b"".join(data), b"".join(tables), key)
                data, tables, size = [], [], 0
            table = np.array(block.table, np.int64)
            table[:, NUMBER] -= segment.first_line
            data.append(block.data)
            tables.append(table.tobytes())
            size, key = size + len(block.data) + table.nbytes, block.file.text_key or ""
    yield RecordMessage(b"".join(data), b"".join(tables), key)
