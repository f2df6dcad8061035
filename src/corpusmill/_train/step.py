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
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corpusmill._base.hashing import seed_of
from corpusmill._model.families import Batch
from corpusmill._parallel.shards import to_local
from corpusmill._parallel.strategies import Strategy
from corpusmill._train import accelerators
from corpusmill._train.checkpoint_files import not_finite_error
from corpusmill._train.devices import autocast
from corpusmill._train.micro_batches import MicroBatcher, count_tokens, never
from corpusmill._train.objectives import Loss, Sums
from corpusmill._train.optimizers import MAX_GRAD_NORM, build_optimizers
from corpusmill._train.recipe import Recipe
from corpusmill._train.schedules import Horizon, schedule_of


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

        # 5. Read the results. Except under fp16, only here does a step wait for the device.
        results = torch.cat([means, grad_norm.reshape(1)])
        accelerators.run_pending(self.device)
        *values, norm = results.tolist()
        metrics = dict(zip(local_means, values, strict=True))
        loss = metrics.pop("loss")
        if not math.isfinite(loss):
            raise not_finite_error(f"The loss of step {step}")
        # In fp16 an overflowing gradient is routine: the scaler skips the step and scales down.
        if not math.isfinite(norm) and not self.scaler.is_enabled():
            raise not_finite_error(f"The gradient of step {step}")
        return StepResult(loss, lr, norm, self.strategy.sum_on_host(count_tokens(batch)), metrics)

    def accumulate_gradients(
        self, batch: Batch, step: int, should_stop: Callable[[], bool] = never
    ) -> dict[str, Tensor]:
        """Compute this rank's share of the gradient. Return its share of the loss and metrics."""
        strategy, device = self.strategy, self.device
        self.model.train()
        self.zero_grad()
        targets = accelerators.scalar(self.count_targets(batch), device)
        means: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))

        for index, rows in enumerate(self.micro_batcher.split(batch, should_stop)):
            # Dropout follows from the step, so a checkpoint needs no state of a random generator.
            global_index = index * strategy.data_parallel_size + strategy.data_parallel_rank
            number = self.recipe.earlier_steps + step
            dropout_seed = seed_of("dropout", self.recipe.seed, number, global_index)
            for micro_batch in self.objective.make_inputs(rows):
                accelerators.seed(device, dropout_seed)
                sums = self.forward(micro_batch)
                loss = sums["loss"] / targets
                self.scaler.scale(loss * strategy.backward_scale).backward()  # type: ignore[no-untyped-call]
                for name, value in sums.items():
                    means[name] += value.detach() / targets
                accelerators.run_pending(device)
        return means

    def count_targets(self, batch: Batch) -> int:
        """Count, over all ranks, what the loss is divided by. It is at least 1."""
        return max(1, int(self.strategy.sum_on_host(self.objective.count(batch))))

    def forward(
        self, micro_batch: Batch, measure: Callable[[Any, Batch], Sums] | None = None
    ) -> Sums:
        """Run the model, and return the objective's sums, or those of `measure` if it is given."""
        measure = measure or self.objective.loss
        on_device = {name: tensor.to(self.device) for name, tensor in micro_batch.items()}
        with autocast(self.device, self.precision):
            return self.strategy.forward(lambda: measure(self.model, on_device))

    def clip_gradients(self) -> Tensor:
        """Undo fp16's loss scale and limit the gradient's norm. Return the norm that it had."""
        gradients = [to_local(p.grad) for p in self.parameters if p.grad is not None]
        # The scaler checks each rank's and each optimizer's gradients on their own, but if any of
        # them has overflowed, all must skip the step.
        if self.scaler.is_enabled() and (self.strategy.shards_weights or len(self.optimizers) > 1):
            has_overflowed = not self.strategy.grad_norm(self.parameters).isfinite()
            if has_overflowed:
                for gradient in gradients:
                    gradient.fill_(math.inf)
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
            except torch.OutOfMemoryError:  # An optimizer allocates its state in its first step.
                raise self.strategy.ranks.local_error(
                    f"The optimizer's state does not fit on {self.device}. Choose a smaller --size."
                ) from None
        self.scaler.update()
        self.zero_grad()

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
