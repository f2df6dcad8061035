"""The executor whose workers are Ray's. A task always gives one result, so Ray may repeat it.

The records that a node reads stay in Ray's object store, and reading is as deterministic as
tokenizing. So recovery from a lost node is left to Ray.
"""

import logging
import os
import pickle
import platform
import socket
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import xxhash

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, first_line, require
from corpusmill._base.executor import (
    Cluster,
    Memory,
    OnProgress,
    ReadItem,
    attempt,
    reporting_to,
    schedule,
)
from corpusmill._base.units import MB, plural
from corpusmill._base.workers import collect_rarely

T = TypeVar("T")
R = TypeVar("R")

_RETRIES = 5  # A task whose process or node dies is repeated so often.
_RECOUNT = 5.0  # The cores are counted again after so many seconds, since nodes come and go.
_CORES_PER_READER = 3  # A reader that unpacks and downloads keeps about so many cores busy.

_WAIT = 10  # These are seconds. Ray itself would try for many minutes.
_STORE_PER_WORKER = 150 * MB  # That holds a worker's chunk and its next.


class RayExecutor(Cluster):
    """It is connected only while it has work. `max_tasks` limits those that are under way."""

    def __init__(self, address: str, max_tasks: int | None, console: Console) -> None:
        check_address(address)
        self.is_on_this_machine = address == "local"
        self._address, self._max_tasks, self._console = address, max_tasks, console
        self._session: _Session | None = None

    @contextmanager
    def _connected(self, workers: int) -> Iterator["_Session"]:
        """`workers` is the size of a cluster that is started here."""
        if self._session:  # A `map` shares the connection of the `read` that feeds it.
            yield self._session
            return
        is_users = is_connected()
        with connection(self._address, workers) as ray:
            nodes = plural(sum(node["Alive"] for node in ray.nodes()), "node")
            cores = int(ray.cluster_resources().get("CPU", 0))
            waiting = "" if cores else " Waiting for a node with cores to join."
            self._console.say(f"Ray has {plural(cores, 'core')} on {nodes}.{waiting}")
            self._session = _Session(ray, is_users)
            try:
                yield self._session
            finally:
                self._session = None

    @contextmanager
    def map(
        self,
        function: Callable[[T], R],
        tasks: Iterable[T],
        workers: int,
        *,
        memory: Memory | None = None,
        progress: OnProgress | None = None,
        check_node: Callable[[], None] | None = None,
    ) -> Iterator[Iterator[R]]:
        with self._connected(workers) as session:
            pickled = PickledFunction.of_caller(function, check_node)
            pool = _Tasks(session, pickled, self._max_tasks, memory, progress)
            try:
                yield schedule(pool, tasks)
            finally:
                session.cancel(pool.running)

    @contextmanager
    def read(
        self, function: Callable[[T], Iterator[tuple[Any, Any]]], sources: list[T], workers: int
    ) -> Iterator[Callable[[bool], list[ReadItem]]]:
        with self._connected(workers) as session:
            readers = _Readers(session, function, sources)
            try:
                yield readers.items
            finally:
                session.cancel(readers.running)


class _Session:
    """An open connection."""

    def __init__(self, ray: Any, is_users: bool) -> None:
        self.ray, self._is_users = ray, is_users
        self._cores, self._next_count = 0, 0.0

    @property
    def cores(self) -> int:
        if time.monotonic() >= self._next_count:
            self._cores = max(1, int(self.ray.cluster_resources().get("CPU", 0)))
            self._next_count = time.monotonic() + _RECOUNT
        return self._cores

    def ready(self, tasks: Iterable[Any], wait: bool) -> list[Any]:
        if not (awaited := list(tasks)):
            return []
        if wait:
            self.ray.wait(awaited, timeout=_RECOUNT)
        return list(self.ray.wait(awaited, num_returns=len(awaited), timeout=0)[0])

    def cancel(self, tasks: Iterable[Any]) -> None:
        # Our own connection takes its tasks with it. Ray cancels in the background, and can abort
        # the process if it is shut down meanwhile.
        if self._is_users:
            for task in tasks:
                self.ray.cancel(task)


class PickledFunction(NamedTuple):
    """The function of a `map`, as the nodes get it."""

    code: str
    pickled: bytes  # Ray itself would hand over the function's arrays read-only.

    @classmethod
    def of_caller(
        cls, function: object, check_node: Callable[[], None] | None
    ) -> "PickledFunction":
        return cls(_source_digest(), pickle.dumps((function, check_node)))

    def load(self) -> Any:
        """Return the function, or raise if this node cannot take part."""
        if self.code != _source_digest():
            raise CorpusmillError("its corpusmill differs from this machine's. Install the same.")
        function, check_node = pickle.loads(self.pickled)
        if check_node:
            check_node()
        return function


def _source_digest() -> str:
    """Hash the package's source, since clones of different days can have one version number."""
    state = xxhash.xxh3_128()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        state.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return state.hexdigest()


class _Tasks:
    """The `Pool` of a cluster. A future is Ray's reference to a result."""

    def __init__(
        self,
        session: _Session,
        function: PickledFunction,
        max_tasks: int | None,
        memory: Memory | None,
        progress: OnProgress | None,
    ) -> None:
        self._session, self._max_tasks, self._progress = session, max_tasks, progress
        needs = {"memory": memory.per_worker} if memory else {}
        self._run = session.ray.remote(max_retries=_RETRIES, **needs)(_run)
        self._function = session.ray.put(function)
        self.running: set[Any] = set()

    def has_room(self, task: Any) -> bool:
        """Allow two tasks a core, so that none waits and an autoscaler sees the demand."""
        return len(self.running) < (self._max_tasks or 2 * self._session.cores)

    def submit(self, task: Any) -> Any:
        self.running.add(future := self._run.remote([self._function], task))
        return future

    def update(self, wait: bool) -> None:
        self.running.difference_update(self._session.ready(self.running, wait))

    def is_done(self, future: Any) -> bool:
        return future not in self.running

    def result(self, future: Any) -> Any:
        ray = self._session.ray
        try:
            result, amount = ray.get(future)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            return CorpusmillError(
                f"A Ray task failed ({type(cause).__name__}: {first_line(cause)}). Finished work "
                "is kept. Check that every node has corpusmill installed and memory to spare, "
                "then run the same command."
            )
        if self._progress:
            self._progress(amount)
        return result


# Ray keeps its processes, so each loads the function of a `map` only once.
_functions: dict[Any, Callable[[Any], Any]] = {}


def _run(references: list[Any], task: Any) -> tuple[Any, float]:
    """Run on a node. Return the result, and the sum of the progress that was reported.

    The reference to the function comes in a list, so that Ray does not fetch it for every task.
    """
    import ray

    (reference,) = references
    if reference not in _functions:
        _functions.clear()
        try:
            _functions[reference] = ray.get(reference).load()
        except CorpusmillError as error:
            return CorpusmillError(f"The Ray node {platform.node()} cannot take part: {error}"), 0
        collect_rarely()
    amounts: list[float] = []
    with reporting_to(amounts.append):
        return attempt(_functions[reference], task), sum(amounts)


class _Readers:
    """The generators of a `read`. Each gets only two items ahead of the caller."""

    def __init__(self, session: _Session, function: object, sources: list[Any]) -> None:
        self._session, self._function = session, function
        self._unread = deque(enumerate(sources))
        # If each reader reserved a core, waiting readers could hold all cores and starve the rest.
        self._read = session.ray.remote(
            num_cpus=0,
            max_retries=_RETRIES,
            scheduling_strategy="SPREAD",
            _generator_backpressure_num_objects=4,
        )(_read)
        self.running: dict[Any, int] = {}  # It maps a generator to the index of its source.

    def items(self, wait: bool) -> list[ReadItem]:
        while self._unread and len(self.running) <= self._session.cores // _CORES_PER_READER + 1:
            index, source = self._unread.popleft()
            self.running[self._read.remote(self._function, source)] = index
        return [self._next_item(reader) for reader in self._session.ready(self.running, wait)]

    def _next_item(self, reader: Any) -> ReadItem:
        ray = self._session.ray
        try:
            return ReadItem(self.running[reader], ray.get(next(reader)), next(reader))
        except (StopIteration, ray.exceptions.RayError):
            return ReadItem(self.running.pop(reader), None, None)


def _read(function: Callable[[Any], Iterator[tuple[Any, Any]]], source: Any) -> Iterator[Any]:
    """Run on a node. A summary and its task are two objects, so that the caller fetches one."""
    for summary, task in function(source):
        yield summary
        yield task


def check_address(address: str) -> None:
    if address.startswith("ray://"):
        raise CorpusmillError(
            f"--ray {address}: Ray Client cannot stream results. Run the command on a node of the "
            "cluster, or through `ray job submit`, with --ray auto."
        )
    if address not in ("local", "auto") and not address.rpartition(":")[2].isdigit():
        raise CorpusmillError(
            f"--ray cannot be {address!r}. Give local, auto, or the head's address and port as "
            "`ray start` prints them."
        )


def is_connected() -> bool:
    """Tell whether the caller's program has a connection, without paying for Ray's import."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextmanager
def connection(address: str, workers: int) -> Iterator[Any]:
    """Yield the `ray` module. A connection that the caller's program has made is left open."""
    ray = require("ray", "ray", "--ray")
    with ExitStack() as stack:
        if not ray.is_initialized():
            options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
            if address == "local":
                stack.enter_context(kept_to_this_machine())
                options |= {"num_cpus": workers, "num_gpus": 0, "include_dashboard": False}
                options["object_store_memory"] = (workers + 1) * _STORE_PER_WORKER
            stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints about lost nodes.
            stack.callback(ray.shutdown)
            _connect(ray, address, options)
        yield ray


@contextmanager
def kept_to_this_machine() -> Iterator[None]:
    """Keep a cluster that we start from reaching beyond this machine.

    Ray has no option to listen on loopback only, nor to do without its API server, which asks the
    clouds' metadata services where it runs even when usage reports are off.
    """
    from ray._private import node, ray_constants

    quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, quiet),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False, create=True),
        patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None, create=True),
    ):
        yield


def _connect(ray: Any, address: str, options: dict[str, Any]) -> None:
    try:
        if address not in ("local", "auto"):
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _WAIT).close()
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            ray.init(address, **options)
    except Exception as error:  # A refusal, another version and a missing token share no class.
        step = (
            "Leave out --ray to use this machine's cores without it"
            if address == "local"
            else "Check with `ray status` that the cluster is up and that this machine is a node"
        )
        raise CorpusmillError(f"--ray {address} failed ({first_line(error)}). {step}.") from error
