"""A model with its optimizer. A step depends only on their state, its rows and its number."""

import math
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._rows.masking import IGNORED
from corpusmill._train import accelerators, passes
from corpusmill._train.families import Batch, family_of
from corpusmill._train.hardware import autocast, evenly
from corpusmill._train.loss import loss_sum, targets_of
from corpusmill._train.optimizer import Optimizer
from corpusmill._train.recipe import Recipe
from corpusmill._train.run import Choices
from corpusmill._train.shards import Shard, weights
from corpusmill._train.stored import Stored, not_finite
from corpusmill._train.strategies import Strategy

T = TypeVar("T")


class AbandonedError(Exception):
    """A step was given up before it changed anything."""


class _ShortOfMemoryError(Exception):
    """On some rank, and all of them know."""


class _State(IntEnum):
    """What a rank tells the others before each pass, and after the last."""

    FINE = 0
    SHORT_OF_MEMORY = 1
    STOPPING = 2


def load_weights(model: Any, stored: Stored) -> None:
    for name, shard in weights(model):
        stored.read_into(name, shard)


class Learner:
    """Its batches are the rows of this rank. All ranks call its methods together."""

    def __init__(
        self, model: Any, recipe: Recipe, choices: Choices, strategy: Strategy, console: Console
    ) -> None:
        self.model, self._recipe, self._console = model, recipe, console
        self._strategy, self._ranks = strategy, strategy.ranks
        self._family = family_of(model.config)
        self._device = next(model.parameters()).device
        self._adopt(choices)
        self.optimizer = Optimizer(model, recipe, choices.precision, strategy)

    def _adopt(self, choices: Choices) -> None:
        self.choices = choices
        if choices.recompute:
            accelerators.recompute(self.model, self._device)

    def _agree(self, state: _State) -> None:
        worst = max(self._ranks.gather(state))
        if worst:
            raise AbandonedError if worst == _State.STOPPING else _ShortOfMemoryError

    def _parts(self, batch: Batch, is_stopping: Callable[[], bool]) -> Iterator[tuple[int, Batch]]:
        """As many on every rank, since a pass may need them all."""
        size, compiles = self.choices.micro_batch_size, accelerators.compiles(self._device)
        for number, at in enumerate(range(0, max(self._ranks.gather(len(batch["labels"]))), size)):
            self._agree(_State.STOPPING if is_stopping() else _State.FINE)
            rows = passes.rows_at(batch, range(at, at + size), size if compiles else 1)
            parts = passes.of_one_shape(rows, self._family, self._recipe) if compiles else [rows]
            for part in parts:
                yield number, {name: tensor.to(self._device) for name, tensor in part.items()}

    def _targets(self, batch: Batch) -> int:
        own = int((targets_of(batch["labels"], self._family) != IGNORED).sum())
        return max(1, int(self._strategy.total(own)))

    def _loss(self, part: Batch) -> Tensor:
        with autocast(self._device, self.choices.precision):
            return self._strategy.run(lambda: loss_sum(self.model, self._family, part))

    def _gradient(self, batch: Batch, step: int, is_stopping: Callable[[], bool]) -> Tensor:
        strategy, device = self._strategy, self._device
        self.model.train()
        self.optimizer.forget_gradient()
        targets = accelerators.scalar(self._targets(batch), device)
        total = torch.zeros((), device=device)
        for number, part in self._parts(batch, is_stopping):
            # Dropout follows from the step, so that a checkpoint needs no generator's state.
            turn = number * strategy.places + strategy.place
            accelerators.seed(device, seed_of("dropout", self._recipe.seed, step, turn))
            loss = self._loss(part) / targets
            self.optimizer.backward(loss * strategy.loss_factor)
            total += loss.detach()
            accelerators.run_pending(device)
        return total

    def gradient(self, batch: Batch, step: int) -> float:
        """Of the mean loss over all the step's targets, however it is split. Returns that loss."""
        return self._strategy.add_up(self._gradient(batch, step, bool)).item()

    def step(
        self, batch: Batch, step: int, lr: float, is_stopping: Callable[[], bool] = bool
    ) -> tuple[float, float]:
        """Returns the loss, and the gradient's norm before clipping."""
        own = self._fitting(lambda: self._gradient(batch, step, is_stopping))
        figures = torch.stack([self._strategy.add_up(own), self.optimizer.step(lr)])
        accelerators.run_pending(self._device)
        loss, norm = figures.tolist()  # the one time that a step waits for the device
        # In fp16 an overflowing gradient is routine: the scaler skips the step and scales down.
        if not math.isfinite(loss) or not (math.isfinite(norm) or self.choices.precision == "fp16"):
            what = "gradient" if math.isfinite(loss) else "loss"
            raise CorpusmillError(not_finite(f"The {what} of step {step}"))
        return loss, norm

    def _fitting(self, work: Callable[[], T]) -> T:
        """The estimate of memory can be wrong, and another program can take some."""
        while True:
            try:
                result = self._attempt(work)
                self._agree(_State.SHORT_OF_MEMORY if result is None else _State.FINE)
                assert result is not None
                return result
            except _ShortOfMemoryError:
                self._shrink()

    def _attempt(self, work: Callable[[], T]) -> T | None:
        """The error must be gone before the next try: it holds the failed pass's tensors."""
        try:
            return work()
        except torch.OutOfMemoryError:
            if not self._strategy.splits_weights:
                return None
        rows = self.choices.micro_batch_size
        less = f"--micro-batch-size {rows // 2}" if rows > 1 else "more ranks"
        raise self._ranks.error_of_one(  # the others are inside the pass, waiting for this one
            f"{self._device} ran out of memory with a micro-batch of {rows}. "
            f"The same command with {less} goes on from the last checkpoint."
        )

    def _shrink(self) -> None:
        rows, can = self.choices.micro_batch_size, self.model.supports_gradient_checkpointing
        if rows == 1 and (self.choices.recompute or not can):
            raise CorpusmillError(
                f"{self._device} ran out of memory with one row at a time. "
                "Close other programs that use it, or choose a smaller --size or --seq-len."
            )
        change: dict[str, Any] = {"recompute": True}
        if rows > 1:
            most = self._strategy.most(self._recipe.batch_size)
            change = {"micro_batch_size": evenly(most, rows * 3 // 4)}
        self._adopt(msgspec.structs.replace(self.choices, **change))
        self._console.say(f"Out of memory; going on with {describe(self.choices)}.")

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> float:
        """`batch` is the same on all ranks, and may have fewer rows than they are."""
        own = passes.rows_at(batch, self._strategy.own(len(batch["labels"])))

        def total() -> float:
            losses = []
            for _, part in self._parts(own, bool):
                losses.append(self._loss(part))
                accelerators.run_pending(self._device)
            return float(sum(torch.stack(losses).tolist()))

        self.model.eval()
        return self._strategy.total(self._fitting(total)) / self._targets(own)

    def tensors(self) -> list[tuple[str, Shard]]:
        return [*weights(self.model), *self.optimizer.moments()]

    def load(self, stored: Stored) -> None:
        load_weights(self.model, stored)
        self.optimizer.load(stored)
        accelerators.run_pending(self._device)


def describe(choices: Choices) -> str:
    recomputed = ", activations recomputed" if choices.recompute else ""
    shared = f", {choices.parallel} over {choices.ranks} ranks" if choices.parallel else ""
    rows = choices.micro_batch_size
    return f"{choices.precision} on {choices.device}{shared}, micro-batch {rows}{recomputed}"
