"""One training step, from a batch of rows to new weights.

A step depends only on the weights, the optimizer's state, its rows and its number. That is why a
resumed run ends with the same weights as an unbroken one, bit for bit.

The loss is the mean over all the step's targets, however the rows are divided among ranks and
micro-batches. Say that two micro-batches have 30 and 10 targets, whose losses add up to 60 and 50.
Each sum is divided by all 40 targets, so the loss is 1.5 + 1.25 = 2.75. The mean of their means
would be 3.5.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._device import accelerators
from corpusmill._device.devices import autocast, is_out_of_memory
from corpusmill._model.families import Batch
from corpusmill._model.kernels import switching
from corpusmill._parallel.shards import to_local
from corpusmill._parallel.strategies import Strategy
from corpusmill._run.checkpoint_files import not_finite_error
from corpusmill._run.recipe import Recipe
from corpusmill._run.schedules import Horizon, schedule_of
from corpusmill._train.micro_batches import MicroBatcher, count_tokens, never
from corpusmill._train.objectives import Loss, Sums
from corpusmill._train.optimizers import MAX_GRAD_NORM, build_optimizers

# The scale starts at 65,536 and halves with each overflow. Down here it is not the cause.
_LEAST_LOSS_SCALE = 1 / 16


def no_progress_error(when: str) -> CorpusmillError:
    return CorpusmillError(
        f"The gradient has overflowed fp16 {when}, so the model does not learn. The same command "
        "with --precision fp32, or bf16 where the device has it, goes on from the last checkpoint."
    )


class StepResult(NamedTuple):
    """What a step has measured, over all ranks."""

    loss: float
    lr: float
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
        recipe: Recipe,
        steps: int,
        strategy: Strategy,
        micro_batcher: MicroBatcher,
    ) -> None:
        self.model = model
        self.objective = objective
        self.strategy = strategy
        self.micro_batcher = micro_batcher
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.device = self.parameters[0].device
        self.precision = micro_batcher.execution.precision
        self.optimizers = build_optimizers(model, recipe, strategy)
        # A checkpoint stores whatever an optimizer changes in its groups after this point.
        self.groups_as_built = [dict(group) for o in self.optimizers for group in o.param_groups]
        self.horizon = Horizon(schedule_of(recipe), steps)
        # fp16 needs its loss scaled up, or small gradients vanish. Otherwise this does nothing.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        self.recipe = recipe

    def step(self, batch: Batch, step: int, should_stop: Callable[[], bool] = never) -> StepResult:
        """Train on a batch. `step` counts from 1.

        If `should_stop` says so between two micro-batches, `StepCancelledError` is raised, and
        neither the weights nor the optimizer's state have changed.
        """
        # Only here does a step wait for the device.
        lr, names, results = self.start_step(batch, step, should_stop)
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
        return StepResult(loss, lr, norm, self.strategy.sum_on_host(count_tokens(batch)), metrics)

    def start_step(
        self, batch: Batch, step: int, should_stop: Callable[[], bool] = never
    ) -> tuple[float, list[str], Tensor]:
        """Give the device all of a step's work, without waiting for any of it.

        Return the rate, the names of the loss and the metrics, and their values followed by the
        gradient's norm.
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

        # 4. Update the weights, at the rate that the schedule gives.
        lr = self.horizon.lr(step)
        self.update_weights(lr)

        results = torch.cat([means, grad_norm.reshape(1)])
        accelerators.run_pending(self.device)
        return lr, list(local_means), results

    def accumulate_gradients(
        self, batch: Batch, step: int, should_stop: Callable[[], bool] = never
    ) -> dict[str, Tensor]:
        """Compute this rank's share of the gradient. Return its share of the loss and metrics."""
        strategy, device = self.strategy, self.device
        self.model.train()
        self.zero_grad()
        targets = accelerators.scalar(self.count_targets(batch), device)
        means: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))

        for index, (rows, is_last) in enumerate(self.micro_batcher.split(batch, should_stop)):
            # Dropout follows from the step, so a checkpoint needs no state of a random generator.
            global_index = index * strategy.data_parallel_size + strategy.data_parallel_rank
            number = self.recipe.earlier_steps + step
            dropout_seed = seed_of("dropout", self.recipe.seed, number, global_index)
            micro_batches = list(self.objective.make_inputs(rows))
            for micro_batch in micro_batches:
                accelerators.seed(device, dropout_seed)
                is_final = is_last and micro_batch is micro_batches[-1]
                with strategy.final_pass(self.parameters) if is_final else nullcontext():
                    sums = self.forward(micro_batch)
                    self._backward(sums["loss"] / targets)
                for name, value in sums.items():
                    means[name] += value.detach() / targets
                accelerators.run_pending(device)
        return means

    def _backward(self, loss: Tensor) -> None:
        with switching.torch_settings(self.model, self.device):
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
        on_device = switching.to_device(model, micro_batch, device)
        with switching.torch_settings(model, device), autocast(device, self.precision):
            return self.strategy.forward(lambda: measure(model, on_device))

    def clip_gradients(self) -> Tensor:
        """Undo fp16's loss scale and limit the gradient's norm. Return the norm that it had."""
        gradients = [to_local(p.grad) for p in self.parameters if p.grad is not None]
        # The scaler checks each rank's and each optimizer's gradients on their own, but if any of
        # them has overflowed, all must skip the step.
        if self.scaler.is_enabled() and (self.strategy.shards_weights or len(self.optimizers) > 1):
            is_finite = self.strategy.grad_norm(self.parameters).isfinite()
            torch._foreach_mul_(gradients, torch.where(is_finite, 1.0, math.nan))
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)

        if not self.strategy.shards_weights:
            return torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRAD_NORM)
        norm = self.strategy.grad_norm(self.parameters)
        torch._foreach_mul_(gradients, (MAX_GRAD_NORM / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def update_weights(self, lr: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = accelerators.scalar(lr * group.get("lr_scale", 1), self.device)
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
