"""Handing chunks to a Ray cluster, and large files too, so that no one machine reads them all.

Nodes only propose chunk inputs. The caller still decides which need making, and puts them in order.
"""

import time
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from corpusmill._base.files import display_path, temporary_name, write_bytes
from corpusmill._base.units import plural
from corpusmill._integrations.ray import tasks
from corpusmill._integrations.ray.connection import (
    RECOUNT,
    RETRIES,
    connection,
    failure_message,
    is_connected,
)
from corpusmill._prepare.chunking import ChunkInput
from corpusmill._prepare.pool import Events, Outcome, Pool, PoolContext, messages_of
from corpusmill._prepare.worker import Failed, Finished
from corpusmill._read.sources import Source
from corpusmill._store.manifest import FileGroup

_CORES_PER_READER = 3  # A reader that unpacks and downloads keeps about so many cores busy.


@dataclass
class _FileInFlight:
    source: Source
    chunk_inputs: list[ChunkInput] = field(default_factory=list)
    group: FileGroup | None = None  # It is set once a node has read the file to its end.
    is_over: bool = False


class RayPool(Pool):
    reads_files = True

    def __init__(self, context: PoolContext) -> None:
        self._request, self._setup, self._budget, self._console, _ = context
        self.is_on_this_machine = self._request.job.ray == "local"
        self._stack = ExitStack()
        self._is_users_connection = is_connected()
        self._making: dict[Any, str] = {}  # It maps a task's result to its chunk's key.
        self._files: dict[str, _FileInFlight] = {}
        self._unread: deque[_FileInFlight] = deque()
        self._reading: dict[Any, _FileInFlight] = {}
        self._counted, self._cores, self._has_warned = 0.0, 0, False

    @cached_property
    def _ray(self) -> Any:
        """Connect only when there is work for the cluster."""
        ray = self._stack.enter_context(
            connection(self._request.job.ray or "", self._budget.workers)
        )
        nodes = sum(node["Alive"] for node in ray.nodes())
        cores = int(ray.cluster_resources().get("CPU", 0))
        waiting = "" if cores else " Waiting for a node with cores to join."
        self._console.say(f"Ray has {plural(cores, 'core')} on {plural(nodes, 'node')}.{waiting}")
        return ray

    @cached_property
    def _contract(self) -> Any:
        request, ray = self._request, self._ray
        write_bytes(witness := temporary_name(request.folder.path / "ray"), b"")
        self._stack.enter_context(suppress(OSError))
        self._stack.callback(witness.unlink)
        return ray.put(tasks.NodeContract.of_caller(self._setup, witness))

    @cached_property
    def _make(self) -> Any:
        return self._ray.remote(max_retries=RETRIES, memory=self._budget.per_worker)(tasks.make)

    @cached_property
    def _read(self) -> Any:
        # If each reader reserved a core, waiting readers could hold all cores and starve the rest.
        return self._ray.remote(
            num_cpus=0,
            max_retries=RETRIES,
            scheduling_strategy="SPREAD",
            _generator_backpressure_num_objects=4,
        )(tasks.read)

    def _room(self) -> int:
        """Allow two tasks a core, so that none waits and an autoscaler sees the demand."""
        if time.monotonic() > self._counted + RECOUNT:
            self._cores = max(1, int(self._ray.cluster_resources().get("CPU", 0)))
            self._counted = time.monotonic()
        return (self._request.job.workers or 2 * self._cores) - len(self._making)

    def submit(self, chunk_input: ChunkInput, is_last: bool) -> Events:
        key, payload = chunk_input.key, chunk_input.handle
        if chunk_input.blocks:
            while self._room() <= 0:
                yield from self._receive(None)
            payload = self._ray.put((key, list(messages_of(chunk_input))))
        self._making[self._make.remote(self._contract, key, payload)] = key

    def read_ahead(self, sources: list[Source]) -> None:
        self._files = {source.path: _FileInFlight(source) for source in sources}
        self._unread = deque(self._files.values())

    def wait_for_file(self, source: Source) -> Events:
        file = self._files.get(source.path)
        while file and not file.is_over:
            yield from self._receive(None, reads_on=True)

    def take_file(self, source: Source) -> tuple[FileGroup, list[ChunkInput]] | None:
        """If a node failed, the caller reads the file, and meets the error as a local job would."""
        file = self._files.pop(source.path, None)
        return (file.group, file.chunk_inputs) if file and file.group else None

    def poll(self) -> Events:
        if self._making or self._reading or self._unread:
            yield from self._receive(0, reads_on=True)

    def drain(self) -> Events:
        while self._making:
            yield from self._receive(None)

    def _receive(self, timeout: float | None, reads_on: bool = False) -> Events:
        """Wait for tasks. With `reads_on`, also start readers and take what they have read."""
        ray, awaited = self._ray, [*self._making]
        if reads_on and self._room() > 0:
            while self._unread and len(self._reading) <= self._cores // _CORES_PER_READER + 1:
                file = self._unread.popleft()
                self._reading[self._read.remote(self._request.chunker, file.source)] = file
            awaited += self._reading
        ray.wait(awaited, timeout=RECOUNT if timeout is None else timeout)
        for ready in ray.wait(awaited, num_returns=len(awaited), timeout=0)[0]:
            if ready in self._making:
                yield Outcome(self._making.pop(ready), self._reply(ready))
            elif self._room() > 0:
                yield from self._take(ready)

    def _reply(self, result: Any) -> Finished | Failed:
        try:
            reply: Finished | Failed = self._ray.get(result)
        except self._ray.exceptions.RayError as error:
            return Failed(failure_message(error))
        return reply

    def _take(self, reader: Any) -> Events:
        file = self._reading[reader]
        try:
            message = self._ray.get(next(reader))
            handle = next(reader) if isinstance(message, ChunkInput) else None
        except StopIteration:
            message = None
            self._tell_unseen(file)
        except self._ray.exceptions.RayError:
            message = None
        if isinstance(message, ChunkInput):
            file.chunk_inputs.append(message)
            message.handle = handle
            yield message
            message.handle = None  # Ray frees the records once no task needs them.
        else:
            file.group, file.is_over = message, True
            del self._reading[reader]

    def _tell_unseen(self, file: _FileInFlight) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._console.say(
                f"Not every node sees {display_path(file.source.path)}, so it is read on this "
                "machine."
            )

    def close(self) -> None:
        with self._stack:
            # Our own connection takes its tasks with it. Ray cancels in the background, and can
            # abort the process if it is shut down meanwhile.
            if self._is_users_connection:
                for task in (*self._making, *self._reading):
                    self._ray.cancel(task)
