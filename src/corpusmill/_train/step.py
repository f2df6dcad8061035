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
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._device.devices import is_out_of_memory
from corpusmill._model.families import Batch
from corpusmill._model.forward import autocast, to_device, torch_settings
from corpusmill._parallel.strategy import Strategy
from corpusmill._run.checkpoint_files import not_finite_error
from corpusmill._run.recipe import MAX_GRAD_NORM
from corpusmill._train.micro_batches import MicroBatcher, count_tokens, never
from corpusmill._train.optimizers import Optimizer, build_optimizers

# A mean over a few examples has far larger gradients than one over thousands of tokens. At the
# usual scale, a short `finetune` would lose its first steps to overflows.
_LOSS_SCALE_FOR_TOKENS, _LOSS_SCALE_FOR_EXAMPLES = 2.0**16, 2.0**10
# The scale halves with each overflow. Down here it is not the cause.
_LEAST_LOSS_SCALE = 1 / 16

Sums = dict[str, Tensor]  # Each is a scalar on the device: a sum over one micro-batch.


class Loss(Protocol):
    """Turns rows into a loss. Only `loss` runs on the device, and the rest on the host."""

    unsuited_kernels: Mapping[str, str] = {}  # Each has its reason.

    def target_share(self) -> float | None:
        """Return the share of a full row that gets logits over the vocabulary, if any does."""

    def count(self, rows: Batch) -> int:
        """Count what the sums are divided by. A row whose labels are all -100 counts nothing."""

    def begin_step(self, seed: int) -> None:
        """Make the random choices that all of a step's rows share, on every rank alike."""
        return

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

    loss: float  # Only in fp16 may this and the norm be infinite or NaN.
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
        micro_batcher: MicroBatcher,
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
        self.optimizers = build_optimizers(model, optimizer, strategy, self.precision)
        # A checkpoint stores whatever an optimizer changes in its groups after this point.
        self.groups_as_built = [dict(group) for o in self.optimizers for group in o.param_groups]
        # fp16 needs its loss scaled up, or small gradients vanish. Otherwise this does nothing.
        scale = _LOSS_SCALE_FOR_TOKENS if objective.target_share() else _LOSS_SCALE_FOR_EXAMPLES
        self.scaler = torch.amp.GradScaler(
            self.device.type, scale, enabled=self.precision == "fp16"
        )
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
        if not self.scaler.is_enabled():
            for name, value in (("loss", loss), ("gradient", norm)):
                if not math.isfinite(value):
                    raise not_finite_error(f"The {name} of step {step}")
        elif not math.isfinite(norm):  # The scaler has skipped the step, and halved its scale.
            scale = self.scaler.get_scale()
            if not math.isfinite(loss):  # The forward pass has overflowed, and it knows no scale.
                self.scaler.update(2 * scale)
            elif scale < _LEAST_LOSS_SCALE:
                raise Fp16OverflowError(f"at step {step:,}, however small the loss scale")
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
        self.objective.begin_step(seed_of("step", self._seed, self._earlier_steps + step))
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


class Fp16OverflowError(CorpusmillError):
    """The model cannot be trained in fp16. Its weights are sound, as those steps were skipped."""

    def __init__(self, when: str) -> None:
        self.cause = f"The model has overflowed fp16 {when}"
        super().__init__(
            f"{self.cause}, so it does not learn. The same command with --precision fp32, or bf16 "
            "where the device has it, goes on from the last checkpoint."
        )
