"""Splitting a rank's rows into as many micro-batches as its memory needs."""

import math
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, TypeVar

import msgspec
import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._device.devices import is_out_of_memory
from corpusmill._model.families import Batch
from corpusmill._model.kernels.switching import COMPILED
from corpusmill._parallel.strategy import Strategy
from corpusmill._rows.masking import IGNORED
from corpusmill._run.folder import Execution

T = TypeVar("T")

_STEPS_UNTIL_GROWING = 200  # The wait doubles each time that memory runs out again.


class StepCancelledError(Exception):
    """Raised on every rank when any rank is asked to stop, before the step has changed anything."""


def never() -> bool:
    """Serve as `should_stop` for work that is not to be interrupted."""
    return False


class _AnyRankOutOfMemoryError(Exception):
    """Raised on every rank when any rank runs out of memory."""


class _Status(IntEnum):
    """What a rank tells the others before each micro-batch, and after the last."""

    OK = 0
    OUT_OF_MEMORY = 1
    STOPPING = 2


class MicroBatcher:
    """Splits a rank's rows into micro-batches, and makes those smaller when memory runs out.

    A forward pass may need every rank. So all ranks take the same number of micro-batches, and
    before each they tell one another whether any has run out of memory or has been asked to stop.
    """

    def __init__(
        self,
        model: Any,
        execution: Execution,
        batch_size: int,
        strategy: Strategy,
        console: Console,
    ) -> None:
        self._model = model
        self._device = next(model.parameters()).device
        self.max_rows = strategy.max_local_rows(batch_size)
        self._strategy = strategy
        self._console = console
        self.execution = self._planned = execution
        self._steps_to_wait = _STEPS_UNTIL_GROWING // 2
        self._steps_since_shrinking = 0
        if execution.recompute:
            strategy.enable_activation_checkpointing(model)

    def split(
        self, batch: Batch, should_stop: Callable[[], bool] = never
    ) -> Iterator[tuple[Batch, bool]]:
        """Yield each micro-batch, and whether it is the last.

        A rank that has run out of rows gets one without targets.
        """
        size = self.execution.micro_batch_size
        is_compiled = COMPILED in self.execution.kernels
        at_least = size if is_compiled or self._strategy.needs_static_shapes else 1
        most_rows = self._strategy.max_on_host(count_rows(batch))
        for start in range(0, most_rows, size):
            self._exchange(_Status.STOPPING if should_stop() else _Status.OK)
            yield take_rows(batch, range(start, start + size), at_least), start + size >= most_rows

    def retry_if_out_of_memory(self, work: Callable[[], T]) -> T:
        """Do work that calls `split`, and start it again with less memory until it fits.

        The estimate of memory can be wrong, and another program can take some.
        """
        while True:
            try:
                result = self._attempt(work)
                self._exchange(_Status.OUT_OF_MEMORY if result is None else _Status.OK)
                assert result is not None
                return result
            except _AnyRankOutOfMemoryError:
                self._use_less_memory()

    def count_step(self) -> None:
        """Return to the planned micro-batch after a while, since memory may have been freed."""
        self._steps_since_shrinking += 1
        if self.execution.has_shrunk and self._steps_since_shrinking >= self._steps_to_wait:
            if self.execution.recompute and not self._planned.recompute:
                self._strategy.disable_activation_checkpointing(self._model)
            self.execution = self._planned
            self._console.say(f"Trying {self.execution.describe()} again.")

    def _exchange(self, status: _Status) -> None:
        worst = self._strategy.max_on_host(status)
        if worst == _Status.STOPPING:
            raise StepCancelledError
        if worst == _Status.OUT_OF_MEMORY:
            raise _AnyRankOutOfMemoryError

    def _attempt(self, work: Callable[[], T]) -> T | None:
        """Return None if memory runs out. The error must go, as it holds the pass's tensors."""
        try:
            return work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if not self._strategy.shards_weights:
                return None
        raise self.error_in_shared_pass()

    def error_in_shared_pass(self) -> CorpusmillError:
        """Memory has run out while the other ranks wait inside the pass, and cannot be told."""
        size = self.execution.micro_batch_size
        remedy = f"--micro-batch-size {size // 2}" if size > 1 else "more ranks"
        return self._strategy.ranks.local_error(
            f"{self._device} ran out of memory with a micro-batch of {size}. "
            f"The same command with {remedy} goes on from the last checkpoint."
        )

    def _use_less_memory(self) -> None:
        if not self.execution.has_shrunk:
            self._steps_to_wait *= 2
        self._steps_since_shrinking = 0
        self.execution = msgspec.structs.replace(self.execution, has_shrunk=True)
        size = self.execution.micro_batch_size
        if size > 1:
            smaller = even_micro_batch_size(self.max_rows, size * 3 // 4)
            self.execution = msgspec.structs.replace(self.execution, micro_batch_size=smaller)
        elif self._model.supports_gradient_checkpointing and not self.execution.recompute:
            self.execution = msgspec.structs.replace(self.execution, recompute=True)
            self._strategy.enable_activation_checkpointing(self._model)
        else:
            raise CorpusmillError(
                f"{self._device} ran out of memory with one row at a time. "
                "Close other programs that use it, or choose a smaller --size or --seq-len."
            )
        self._console.say(f"Out of memory; going on with {self.execution.describe()}.")


def count_rows(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def count_tokens(batch: Batch) -> int:
    """Count the tokens that are not padding, on both sides if the rows are preference pairs."""
    return sum(int(mask.sum()) for name, mask in batch.items() if name.endswith("attention_mask"))


def take_rows(batch: Batch, rows: range, at_least: int = 1) -> Batch:
    """Take those of the rows that exist, and fill up to `at_least` with rows without targets."""
    taken = {name: tensor[rows.start : rows.stop] for name, tensor in batch.items()}
    missing = at_least - count_rows(taken)
    if missing > 0:
        for name, tensor in batch.items():
            filler = tensor[:1].expand(missing, *tensor.shape[1:])
            if name.endswith("labels"):  # A pair has `chosen_labels` and `rejected_labels`.
                filler = torch.full_like(filler, IGNORED)
            taken[name] = torch.cat([taken[name], filler])
    return taken


def even_micro_batch_size(rows: int, limit: int) -> int:
    """Return the smallest size that needs no more micro-batches than `limit` does.

    With a limit of 8, 10 rows need two micro-batches, and 5 + 5 takes less memory than 8 + 2.
    """
    return math.ceil(rows / math.ceil(rows / limit))
