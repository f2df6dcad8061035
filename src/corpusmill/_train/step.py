"""One training step, from a batch of rows to new weights.

A step depends only on the weights, the optimizer's state, its rows, its number and its learning
rate. That is why a resumed run ends with the same weights as an unbroken one, bit for bit.

The loss is the mean over all the step's targets, however the rows are divided among ranks and
micro-batches. Say that two micro-batches have 30 and 10 targets, whose losses add up to 60 and 50.
Each sum is divided by all 40 targets, so the loss is 1.5 + 1.25 = 2.75. The mean of their means
would be 3.5.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, runtime_checkable

import msgspec
import torch
from torch import Tensor

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._device.devices import is_out_of_memory
from corpusmill._model.families import Batch
from corpusmill._model.forward import autocast, to_device, torch_settings
from corpusmill._model.kernels.switching import COMPILED
from corpusmill._parallel.strategy import Strategy
from corpusmill._rows.masking import IGNORED
from corpusmill._run.checkpoint_files import not_finite_error
from corpusmill._run.folder import Execution
from corpusmill._run.recipe import MAX_GRAD_NORM
from corpusmill._train.optimizers import Optimizer, build_optimizers

T = TypeVar("T")

# The scale starts at 65,536 and halves with each overflow. Down here it is not the cause.
_LEAST_LOSS_SCALE = 1 / 16
_STEPS_UNTIL_GROWING = 200  # The wait doubles each time that memory runs out again.


class StepCancelledError(Exception):
    """Raised on every rank when any rank is asked to stop, before the step has changed anything."""


def never() -> bool:
    """Serve as `should_stop` for work that is not to be interrupted."""
    return False


Sums = dict[str, Tensor]  # Each is a scalar on the device: a sum over one micro-batch.


class Loss(Protocol):
    """Turns rows into a loss. Only `loss` runs on the device, and the rest on the host."""

    unsuited_kernels: ClassVar[dict[str, str]] = {}  # Each has its reason.

    def target_share(self) -> float | None:
        """Return the share of a full row that gets logits over the vocabulary, if any does."""

    def count(self, rows: Batch) -> int:
        """Count what the sums are divided by. A row whose labels are all -100 counts nothing."""

    def make_inputs(self, rows: Batch) -> Iterator[Batch]:
        """Turn a micro-batch of rows into the input of `loss`, or rarely into several.

        Whatever depends on the rows' values is found here, so that `loss` never waits for a GPU.
        """

    def loss(self, model: Any, batch: Batch) -> Sums:
        """Return the summed "loss", and any other metrics, under the same names every time."""

    def example_row(self, token: int) -> Batch:
        """Make a row of this token that needs as much memory as any real row."""


@runtime_checkable
class WholeBatchLoss(Loss, Protocol):
    """A loss that compares the rows' vectors with one another, and so is no sum over the rows."""

    rows_per_example: int

    def groups(self, rows: Batch, device: torch.device) -> Iterator[Batch]:
        """Do as `make_inputs` does, in as many parts as are quickest. The rows keep their order."""

    def encode(self, model: Any, batch: Batch) -> Sums:
        """Return the rows' "vectors"."""

    def of_vectors(self, model: Any, vectors: Tensor, batch: Batch) -> Tensor:
        """Return the summed loss, from the vectors of all rows. The batch is on the host."""


class StepResult(NamedTuple):
    """What a step has measured, over all ranks."""

    loss: float
    grad_norm: float  # This is the norm before clipping.
    tokens: float
    metrics: dict[str, float]  # The objective adds these.


class Trainer:
    """A model with all that it takes to train it.

    Every rank has one, and they call its methods together, each with its own rows of the batch.
    """

    def __init__(
        self,
        model: Any,
        objective: Loss,
        optimizer: Optimizer,
        strategy: Strategy,
        micro_batcher: "MicroBatcher",
        seed: int = 0,
        earlier_steps: int = 0,
    ) -> None:
        """Dropout follows from `seed`. A branch counts on from its parent's `earlier_steps`."""
        self.model = model
        self.objective = objective
        self.strategy = strategy
        self.micro_batcher = micro_batcher
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.device = self.parameters[0].device
        self.precision = micro_batcher.execution.precision
        self.optimizers = build_optimizers(model, optimizer, strategy)
        # A checkpoint stores whatever an optimizer changes in its groups after this point.
        self.groups_as_built = [dict(group) for o in self.optimizers for group in o.param_groups]
        # fp16 needs its loss scaled up, or small gradients vanish. Otherwise this does nothing.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        self._seed, self._earlier_steps = seed, earlier_steps

    def step(
        self, batch: Batch, step: int, lr: float, should_stop: Callable[[], bool] = never
    ) -> StepResult:
        """Train on a batch. `step` counts from 1.

        If `should_stop` says so between two micro-batches, `StepCancelledError` is raised, and
        neither the weights nor the optimizer's state have changed.
        """
        # Only here does a step wait for the device.
        names, results = self.start_step(batch, step, lr, should_stop)
        *values, norm = results.tolist()
        metrics = dict(zip(names, values, strict=True))
        loss = metrics.pop("loss")
        if not math.isfinite(loss):
            raise not_finite_error(f"The loss of step {step}")
        # In fp16 an overflowing gradient is routine: the scaler skips the step and scales down.
        if not math.isfinite(norm):
            if not self.scaler.is_enabled():
                raise not_finite_error(f"The gradient of step {step}")
            if self.scaler.get_scale() < _LEAST_LOSS_SCALE:
                raise no_progress_error(f"at step {step:,}, however small the loss scale")
        self.micro_batcher.count_step()
        return StepResult(loss, norm, self.strategy.sum_on_host(count_tokens(batch)), metrics)

    def start_step(
        self, batch: Batch, step: int, lr: float, should_stop: Callable[[], bool] = never
    ) -> tuple[list[str], Tensor]:
        """Give the device all of a step's work, without waiting for any of it.

        Return the names of the loss and the metrics, and their values and then the gradient's norm.
        """
        # 1. Run the forward and backward passes on this rank's rows.
        local_means = self.micro_batcher.retry_if_out_of_memory(
            lambda: self.accumulate_gradients(batch, step, should_stop)
        )

        # 2. Add up the ranks' losses and gradients.
        means = self.strategy.sum_on_device(torch.stack(list(local_means.values())))
        self.strategy.reduce_gradients(self.parameters)

        # 3. Clip the gradient.
        grad_norm = self.clip_gradients()

        # 4. Update the weights.
        self.update_weights(lr, step)

        results = torch.cat([means, grad_norm.reshape(1)])
        self.strategy.run_pending()
        return list(local_means), results

    def accumulate_gradients(
        self, batch: Batch, step: int, should_stop: Callable[[], bool] = never
    ) -> dict[str, Tensor]:
        """Compute this rank's share of the gradient. Return its share of the loss and metrics."""
        strategy, device = self.strategy, self.device
        self.model.train()
        self.zero_grad()
        targets = strategy.scalar(self.count_targets(batch))
        if isinstance(self.objective, WholeBatchLoss):
            return {
                "loss": self._cache_gradients(self.objective, batch, targets, step, should_stop)
            }
        means: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))

        for index, (rows, is_last) in enumerate(self.micro_batcher.split(batch, should_stop)):
            # Dropout follows from the step, so a checkpoint needs no state of a random generator.
            global_index = index * strategy.data_parallel_size + strategy.data_parallel_rank
            dropout_seed = seed_of("dropout", self._seed, self._earlier_steps + step, global_index)
            micro_batches = list(self.objective.make_inputs(rows))
            for micro_batch in micro_batches:
                strategy.seed(dropout_seed)
                is_final = is_last and micro_batch is micro_batches[-1]
                with strategy.final_pass(self.parameters) if is_final else nullcontext():
                    sums = self.forward(micro_batch)
                    self._backward(sums["loss"] / targets)
                for name, value in sums.items():
                    means[name] += value.detach() / targets
                strategy.run_pending()
        return means

    def _cache_gradients(
        self,
        objective: WholeBatchLoss,
        batch: Batch,
        targets: Tensor | float,
        step: int,
        should_stop: Callable[[], bool],
    ) -> Tensor:
        """Give a whole batch's loss its gradient, with one micro-batch in memory (GradCache).

        Only one micro-batch keeps its activations. The loss gives the others' vectors a
        gradient, which a second pass with the same dropout carries on into the weights.
        """

        def encode(index: int, rows: Batch) -> Tensor:
            self.strategy.seed(seed_of("dropout", self._seed, step, index))
            groups = objective.groups(rows, self.device)
            if self.micro_batcher.execution.recompute:  # A Longformer knows one length at a time.
                groups = objective.make_inputs(rows)
            return torch.cat([self.forward(x, objective.encode)["vectors"] for x in groups])

        # Walking backwards ends with the longest rows, whose second pass is the one to spare.
        parts = [rows for rows, _ in self.micro_batcher.split(batch)]
        vectors: dict[int, Tensor] = {}
        for index in reversed(range(len(parts))):
            with torch.set_grad_enabled(index == 0):
                vectors[index] = encode(index, parts[index]).requires_grad_()
        loss = (
            objective.of_vectors(self.model, torch.cat([*vectors.values()][::-1]), batch) / targets
        )
        self._backward(loss)
        for index, (rows, _) in enumerate(self.micro_batcher.split(batch, should_stop)):
            if index:
                again = encode(index, rows)
                with torch_settings(self.model, self.device):
                    again.backward(vectors[index].grad)  # type: ignore[no-untyped-call]
        return loss.detach()

    def _backward(self, loss: Tensor) -> None:
        with torch_settings(self.model, self.device):
            self.scaler.scale(loss * self.strategy.backward_scale).backward()  # type: ignore[no-untyped-call]

    def count_targets(self, batch: Batch) -> int:
        """Count, over all ranks, what the loss is divided by. It is at least 1."""
        return max(1, int(self.strategy.sum_on_host(self.objective.count(batch))))

    def forward(
        self, micro_batch: Batch, measure: Callable[[Any, Batch], Sums] | None = None
    ) -> Sums:
        """Run the model, and return the objective's sums, or those of `measure` if it is given."""
        measure = measure or self.objective.loss
        model, device = self.model, self.device
        on_device = to_device(model, micro_batch, device)
        with torch_settings(model, device), autocast(device, self.precision):
            return self.strategy.forward(lambda: measure(model, on_device))

    def clip_gradients(self) -> Tensor:
        """Undo fp16's loss scale and limit the gradient's norm. Return the norm that it had."""
        strategy = self.strategy
        # The scaler checks each rank's and each optimizer's gradients on their own, but if any of
        # them has overflowed, all must skip the step.
        if self.scaler.is_enabled() and (strategy.shards_weights or len(self.optimizers) > 1):
            gradients = [strategy.local(p.grad) for p in self.parameters if p.grad is not None]
            is_finite = strategy.grad_norm(self.parameters).isfinite()
            torch._foreach_mul_(gradients, torch.where(is_finite, 1.0, math.nan))
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        return strategy.clip_gradients(self.parameters, MAX_GRAD_NORM)

    def update_weights(self, lr: float, step: int = 1) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                is_frozen = self._earlier_steps + step <= group.get("frozen_steps", 0)
                scale = 0 if is_frozen else group.get("lr_scale", 1)
                group["lr"] = self.strategy.scalar(lr * scale)
            try:
                self.scaler.step(optimizer)
            except RuntimeError as error:  # An optimizer allocates its state in its first step.
                if not is_out_of_memory(error):
                    raise
                raise self.strategy.ranks.local_error(
                    f"The optimizer's state does not fit on {self.device}. Choose a smaller --size."
                ) from None
        self.scaler.update()
        self.zero_grad()

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()


def no_progress_error(when: str) -> CorpusmillError:
    return CorpusmillError(
        f"The gradient has overflowed fp16 {when}, so the model does not learn. The same command "
        "with --precision fp32, or bf16 where the device has it, goes on from the last checkpoint."
    )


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
        # The other ranks are inside the pass, waiting for this one, so they cannot be told.
        size = self.execution.micro_batch_size
        remedy = f"--micro-batch-size {size // 2}" if size > 1 else "more ranks"
        raise self._strategy.ranks.local_error(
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
