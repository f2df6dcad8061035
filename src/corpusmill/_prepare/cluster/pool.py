"""Handing chunks to a Ray cluster, and large files too, so that no one machine reads them all.

Nodes only propose drafts. The caller still decides which need making, and puts them in order.
"""

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from corpusmill._base.console import Console
from corpusmill._base.errors import first_line
from corpusmill._base.files import shown, temporary_name, write_bytes
from corpusmill._base.units import plural
from corpusmill._prepare.budget import Budget
from corpusmill._prepare.cluster import tasks
from corpusmill._prepare.cluster.connection import connection
from corpusmill._prepare.cutting import Draft
from corpusmill._prepare.mill import Setup
from corpusmill._prepare.pool import batches_of
from corpusmill._prepare.request import Request
from corpusmill._prepare.scan import Drafted
from corpusmill._prepare.worker import Failed, Made
from corpusmill._read.sources import Source

_RETRIES = 5  # of a task whose process or node dies
_CORES_A_READER = 3  # one that unpacks and downloads keeps about so many busy
_RECOUNT = 5.0  # seconds: nodes come and go


@dataclass
class _File:
    source: Source
    drafts: list[Draft] = field(default_factory=list)
    end: tasks.Read | None = None
    is_over: bool = False


class RayPool:
    def __init__(
        self,
        request: Request,
        setup: Setup,
        budget: Budget,
        console: Console,
        on_draft: Callable[[Draft], None],
        on_end: Callable[[str, Made | Failed], None],
    ) -> None:
        self._request, self._setup, self._budget, self._console = request, setup, budget, console
        self._on_draft, self._on_end = on_draft, on_end
        self._stack = ExitStack()
        self._making: dict[Any, str] = {}  # a task's result to its chunk's key
        self._files: dict[str, _File] = {}
        self._unread: deque[_File] = deque()
        self._reading: dict[Any, _File] = {}
        self._load: Any = None  # the records of the draft that `on_draft` is given
        self._counted, self._cores, self._has_warned = 0.0, 0, False

    @cached_property
    def _ray(self) -> Any:
        """Not before there is work for it."""
        ray = self._stack.enter_context(
            connection(self._request.job.ray or "", self._budget.workers)
        )
        nodes = sum(node["Alive"] for node in ray.nodes())
        cores = int(ray.cluster_resources().get("CPU", 0))
        waiting = "" if cores else " Waiting for a node with cores to join."
        self._console.say(f"Ray has {plural(cores, 'core')} on {plural(nodes, 'node')}.{waiting}")
        return ray

    @cached_property
    def _terms(self) -> Any:
        request, ray = self._request, self._ray
        write_bytes(sign := temporary_name(request.folder.path / "ray"), b"")
        self._stack.enter_context(suppress(OSError))
        self._stack.callback(sign.unlink)
        return ray.put(tasks.Terms.of_caller(self._setup, sign))

    @cached_property
    def _make(self) -> Any:
        return self._ray.remote(max_retries=_RETRIES, memory=self._budget.worker)(tasks.make)

    @cached_property
    def _read(self) -> Any:
        # With a core each, readers that wait for their chunks to be taken could hold them all.
        return self._ray.remote(
            num_cpus=0,
            max_retries=_RETRIES,
            scheduling_strategy="SPREAD",
            _generator_backpressure_num_objects=4,
        )(tasks.read)

    def _room(self) -> int:
        """Twice the cores: none waits for its next chunk, and an autoscaler sees the demand."""
        if time.monotonic() > self._counted + _RECOUNT:
            self._cores = max(1, int(self._ray.cluster_resources().get("CPU", 0)))
            self._counted = time.monotonic()
        return (self._request.job.workers or 2 * self._cores) - len(self._making)

    def start(self, count: int) -> None:
        """Ray starts its processes as it needs them."""

    def submit(self, draft: Draft, is_last: bool) -> None:
        load = self._load
        if draft.blocks:
            while self._room() <= 0:
                self._hear(None)
            load = self._ray.put((draft.key, list(batches_of(draft))))
        self._making[self._make.remote(self._terms, draft.key, load)] = draft.key

    def read(self, sources: list[Source]) -> None:
        self._files = {source.path: _File(source) for source in sources}
        self._unread = deque(self._files.values())

    def drafted(self, source: Source) -> Drafted | None:
        """None leaves the file to the caller, which then meets any error in its turn."""
        if not (file := self._files.pop(source.path, None)):
            return None
        while not file.is_over:
            self._hear(None, takes_drafts=True)
        known = self._request.wanted.found
        if not file.end or any(
            known.setdefault(k, v) != v for k, v in file.end.text_fields.items()
        ):
            return None
        return file.end.stretch, file.drafts

    def poll(self) -> None:
        if self._making or self._reading or self._unread:
            self._hear(0, takes_drafts=True)

    def drain(self) -> None:
        while self._making:
            self._hear(None)

    def _hear(self, timeout: float | None, takes_drafts: bool = False) -> None:
        ray, awaited = self._ray, [*self._making]
        if takes_drafts and self._room() > 0:
            while self._unread and len(self._reading) <= self._cores // _CORES_A_READER + 1:
                file = self._unread.popleft()
                self._reading[self._read.remote(self._request.drafter, file.source)] = file
            awaited += self._reading
        ray.wait(awaited, timeout=_RECOUNT if timeout is None else timeout)
        for ready in ray.wait(awaited, num_returns=len(awaited), timeout=0)[0]:
            if ready in self._making:
                self._on_end(self._making.pop(ready), self._reply(ready))
            elif self._room() > 0:
                self._take(ready)

    def _reply(self, result: Any) -> Made | Failed:
        try:
            reply: Made | Failed = self._ray.get(result)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            return Failed(
                f"A Ray task failed ({type(cause).__name__}: {first_line(cause)}). Finished work "
                "is kept. Check that every node has corpusmill installed and memory to spare, "
                "then run the same command."
            )
        return reply

    def _take(self, reader: Any) -> None:
        file = self._reading[reader]
        try:
            message = self._ray.get(next(reader))
            load = next(reader) if isinstance(message, Draft) else None
        except StopIteration:
            message = None
            self._tell_unseen(file)
        except self._ray.exceptions.RayError:
            message = None
        if isinstance(message, Draft):
            file.drafts.append(message)
            self._load = load
            self._on_draft(message)
            self._load = None
        else:
            file.end, file.is_over = message, True
            del self._reading[reader]

    def _tell_unseen(self, file: _File) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._console.say(
                f"Not every node sees {shown(file.source.path)}, so it is read on this machine."
            )

    def close(self) -> None:
        with self._stack:
            for task in (*self._making, *self._reading):  # the connection may be the user's
                self._ray.cancel(task)
