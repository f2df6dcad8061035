"""The executor: it runs a function on many tasks, in processes on this machine or on a cluster.

    with executor.map(function, tasks, workers=4) as results:
        for result in results: ...

The function is pickled and sent to each worker once, so it may hold a tokenizer or large tables.
If it has a method `warm_up`, a worker calls that before it takes a task. Results come in the order
of the tasks, and so does a `CorpusmillError`, whether from the function or from `tasks`.

This module imports little, since workers are started with it before NumPy is imported.
"""

import pickle
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import IO, Any, NamedTuple, Protocol, TypeVar

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.workers import Process, collect_rarely, receive, send, spawn, stop

T = TypeVar("T")
R = TypeVar("R")
OnProgress = Callable[[float], None]
_WORKER_GONE = (EOFError, OSError)


class Memory(NamedTuple):
    """The memory that the workers of a `map` may use, in bytes."""

    per_worker: int  # A cluster reserves this much for each task.
    for_tasks: int  # On this machine, the tasks under way share this much. One may always run.
    cost: Callable[[Any], int]  # This gives a task's part of `for_tasks`.


class Executor(ABC):
    is_on_this_machine = True  # Whether --memory bounds the workers.

    @abstractmethod
    def map(
        self,
        function: Callable[[T], R],
        tasks: Iterable[T],
        workers: int,
        *,
        memory: Memory | None = None,
        progress: OnProgress | None = None,
        check_node: Callable[[], None] | None = None,
    ) -> AbstractContextManager[Iterator[R]]:
        """Give the results. Leaving the context stops whatever is still under way.

        `workers` is how many fit on this machine. A list of tasks leaves the caller with nothing
        else to do, so on this machine it counts as one of them. From any other iterable, tasks are
        taken only as workers become free.

        `progress` is called with what the function passes to `report_progress` in a worker.
        A cluster's node calls `check_node` first, which raises if the node cannot take part.
        """

    def head_start(self, workers: int, module: str) -> AbstractContextManager[None]:
        """Have so many workers start up side by side and import a module, for the next `map`."""
        return nullcontext()


class ReadItem(NamedTuple):
    """One thing that a node has read."""

    source: int  # This is an index into the sources.
    summary: Any  # None tells that the node has stopped reading the source.
    task: Any  # It stays on the cluster. This stands for it among the tasks of a `map`.


class Cluster(Executor):
    """An executor whose workers are on other machines, which can also do the reading."""

    @abstractmethod
    def read(
        self, function: Callable[[T], Iterator[tuple[Any, Any]]], sources: list[T], workers: int
    ) -> AbstractContextManager[Callable[[bool], list[ReadItem]]]:
        """Have nodes run a generator of summaries and tasks on each source, a few at a time.

        This gives a function that returns the next items, and is told whether to wait for some.
        """


class Pool(Protocol):
    """The workers of one `map`, as `schedule` sees them."""

    def has_room(self, task: Any) -> bool: ...

    def submit(self, task: Any) -> Any:
        """Return the task's future."""

    def update(self, wait: bool) -> None:
        """Take note of the tasks that have ended."""

    def is_done(self, future: Any) -> bool: ...

    def result(self, future: Any) -> Any:
        """Return the function's result, or its `CorpusmillError`."""


def schedule(pool: Pool, tasks: Iterable[Any]) -> Iterator[Any]:
    """Hand over the tasks as the pool has room for them, and yield their results in order."""
    futures: deque[Any] = deque()

    def results() -> Iterator[Any]:
        while futures and pool.is_done(futures[0]):
            if isinstance(result := pool.result(futures.popleft()), CorpusmillError):
                raise result
            yield result

    failure = None
    for task in _ending_in_error(tasks):
        if isinstance(task, CorpusmillError):
            failure = task  # The tasks under way are work to keep, so they are finished first.
            break
        while not pool.has_room(task):
            yield from results()
            pool.update(wait=True)
        futures.append(pool.submit(task))
        del task  # It may be large, and the next is about to be read.
        pool.update(wait=False)
        yield from results()
    while futures:
        pool.update(wait=True)
        yield from results()
    if failure:
        raise failure


def _ending_in_error(tasks: Iterable[T]) -> Iterator[T | CorpusmillError]:
    try:
        yield from tasks
    except CorpusmillError as error:
        yield error


def attempt(function: Callable[[T], R], task: T) -> R | CorpusmillError:
    try:
        return function(task)
    except CorpusmillError as error:
        return error


def take_each(items: deque[T]) -> Iterator[T]:
    """Empty a queue as it is iterated, so that each item can be freed once it has been used."""
    while items:
        yield items.popleft()


class LocalExecutor(Executor):
    """Runs tasks in worker processes on this machine."""

    def __init__(self) -> None:
        self._spare: list[Process] = []

    @contextmanager
    def head_start(self, workers: int, module: str) -> Iterator[None]:
        self._spare += [spawn(__name__, module) for _ in range(workers - len(self._spare))]
        try:
            yield
        finally:
            self._stop_spare(keep=0)

    def _stop_spare(self, keep: int) -> None:
        while len(self._spare) > keep:
            stop(self._spare.pop())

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
        caller_works = isinstance(tasks, list)
        if isinstance(tasks, list):
            workers, tasks = max(0, min(workers, len(tasks)) - 1), take_each(deque(tasks))
        self._stop_spare(keep=workers)
        if not workers:
            yield map(function, tasks)
            return
        with closing(_Processes(function, workers, caller_works, memory, progress)) as pool:
            started, self._spare = self._spare, []
            if caller_works:
                started += [spawn(__name__) for _ in range(workers - len(started))]
            pool.add(started)
            yield schedule(pool, tasks)


@dataclass(eq=False)
class _Future:
    task: Any
    cost: int
    is_sent: threading.Event = field(default_factory=threading.Event)
    result: Any = None

    def take_task(self) -> Any:
        task, self.task = self.task, None
        return task


class _Progressed(NamedTuple):
    amount: float


class _Processes:
    """The `Pool` of this machine. A thread for each worker feeds it from the queue of tasks.

    A worker takes a task only once it has warmed up. So a caller that works too never waits for
    one to start, and a small job takes no longer than it would without them.
    """

    def __init__(
        self,
        function: Callable[[Any], Any],
        limit: int,
        caller_works: bool,
        memory: Memory | None,
        progress: OnProgress | None,
    ) -> None:
        self._function, self._limit, self._caller_works = function, limit, caller_works
        self._memory, self._progress = memory, progress
        self._workers: dict[Process, threading.Thread] = {}
        self._unfinished: set[_Future] = set()
        self._waiting: SimpleQueue[_Future | None] = SimpleQueue()
        self._events: SimpleQueue[_Future | _Progressed] = SimpleQueue()

    def add(self, processes: list[Process]) -> None:
        pickled = pickle.dumps(self._function) if processes else b""
        for process in processes:
            thread = threading.Thread(target=self._feed, args=(process, pickled), daemon=True)
            self._workers[process] = thread
            thread.start()

    def has_room(self, task: Any) -> bool:
        if self._caller_works or not self._unfinished:
            return True
        used = sum(future.cost for future in self._unfinished)
        fits = not self._memory or used + self._memory.cost(task) <= self._memory.for_tasks
        return fits and len(self._unfinished) < self._limit

    def submit(self, task: Any) -> _Future:
        future = _Future(task, self._memory.cost(task) if self._memory else 0)
        self._unfinished.add(future)
        self._waiting.put(future)
        if not self._caller_works:
            if len(self._workers) < len(self._unfinished):
                self.add([spawn(__name__)])
            future.is_sent.wait()  # So the caller holds only one task at a time.
        return future

    def update(self, wait: bool) -> None:
        if wait and self._caller_works and self._events.empty():
            self._run_one_here()
        while wait or not self._events.empty():
            event, wait = self._events.get(), False
            if isinstance(event, _Future):
                self._unfinished.remove(event)
            elif self._progress:
                self._progress(event.amount)

    def _run_one_here(self) -> None:
        try:
            future = self._waiting.get_nowait()
        except Empty:
            return
        assert future
        future.result = attempt(self._function, future.take_task())
        self._events.put(future)

    def is_done(self, future: _Future) -> bool:
        return future not in self._unfinished

    def result(self, future: _Future) -> Any:
        return future.result

    def _feed(self, process: Process, function: bytes) -> None:
        """Run in a thread. A worker that has died fails each task that it takes."""
        try:
            send(process.stdin, function)
            receive(process.stdout, bytes)
        except _WORKER_GONE:
            if self._caller_works:  # It has taken no task, so it is not missed.
                return
        while future := self._waiting.get():
            try:
                future.result = self._exchange(process, future)
            except _WORKER_GONE:
                future.result = self._death_of(process)
            except Exception as error:  # It cannot be pickled. The caller must not wait for ever.
                future.result = CorpusmillError(f"A task could not reach its worker: {error!r}.")
            future.is_sent.set()
            self._events.put(future)

    def _exchange(self, process: Process, future: _Future) -> Any:
        assert process.stdin
        if self._caller_works:  # After each write, this thread must wait for Python's lock.
            process.stdin.write(pickle.dumps(future.take_task()))
        else:  # A large task is not copied.
            pickle.dump(future.take_task(), process.stdin)
        process.stdin.flush()
        future.is_sent.set()
        while isinstance(reply := pickle.loads(receive(process.stdout, bytes)), _Progressed):
            self._events.put(reply)
        return reply

    def _death_of(self, process: Process) -> CorpusmillError:
        advice = ", with a lower --memory if this recurs" if self._memory else ""
        return CorpusmillError(
            f"A worker process ended with status {process.wait()}; the system may have run out of "
            f"memory. Finished work is kept. Run the same command again{advice}."
        )

    def close(self) -> None:
        # All are killed first, so that they free their memory side by side.
        for process in self._workers:
            process.kill()
            self._waiting.put(None)
        for process, thread in self._workers.items():
            process.wait()
            # A process that a hook has forked may keep the pipes open, and the thread waiting.
            thread.join(timeout=1)
            if not thread.is_alive():
                stop(process)


_listeners: list[OnProgress] = []


def report_progress(amount: float) -> None:
    """Pass an amount to the `progress` of the `map` whose function is running in this worker."""
    for listener in _listeners:
        listener(amount)


@contextmanager
def reporting_to(listener: OnProgress) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Run a worker. Its pickles never leave the pipes between it and its caller."""
    function = pickle.loads(receive(requests, bytes))
    if warm_up := getattr(function, "warm_up", None):
        with suppress(CorpusmillError, OSError):  # The first task meets it again, and reports it.
            warm_up()
    collect_rarely()
    send(replies, b"")
    with reporting_to(lambda amount: send(replies, pickle.dumps(_Progressed(amount)))):
        while True:
            send(replies, pickle.dumps(attempt(function, _next_task(requests))))


def _next_task(requests: IO[bytes]) -> Any:
    try:
        return pickle.load(requests)
    except pickle.UnpicklingError:  # The caller has died while it sent the task.
        raise EOFError from None
