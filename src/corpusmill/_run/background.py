"""Writing a checkpoint while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import psutil

from corpusmill._base import machine
from corpusmill._parallel.shards import Shard
from corpusmill._run.checkpoint_files import TrainingState


def has_room_for_copy(state: TrainingState) -> bool:
    needed = 2 * sum(shard.local.nbytes for shard in state.tensors.values())
    return needed < min(psutil.virtual_memory().available, machine.memory() - machine.resident())


def copy_to_host(state: TrainingState) -> TrainingState:
    """Copy the tensors, which the next step is going to change."""
    tensors = {
        name: Shard(shard.local.to("cpu", copy=True), shard.spec)
        for name, shard in state.tensors.items()
    }
    return state._replace(tensors=tensors)


class Background:
    """Does one piece of work at a time on a thread, and hands its error back to the caller."""

    def __init__(self) -> None:
        self._work: Future[None] | None = None

    def start(self, work: Callable[[], None]) -> None:
        self.wait()
        thread = ThreadPoolExecutor(1)
        self._work = thread.submit(work)
        thread.shutdown(wait=False)

    def check(self) -> None:
        """Raise the error of work that has ended with one."""
        if self._work and self._work.done():
            self.wait()

    def wait(self) -> None:
        work, self._work = self._work, None
        if work:
            work.result()
