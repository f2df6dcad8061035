"""A model with its optimizer. A step depends only on their state, its rows and its number."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch
from torch import Tensor

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._rows.masking import IGNORED
from corpusmill._train.checkpoints import Stored, not_finite
from corpusmill._train.families import Batch, family_of
from corpusmill._train.hardware import autocast, evenly
from corpusmill._train.loss import loss_sum, targets_of
from corpusmill._train.recipe import Recipe
from corpusmill._train.run import Choices

_CLIP = 1.0
_MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class AbandonedError(Exception):
    """A step was given up before it changed anything."""


def weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Tied ones only once."""
    yield from model.named_parameters()
    lasting = model.state_dict().keys()
    yield from ((name, buffer) for name, buffer in model.named_buffers() if name in lasting)


def load_weights(model: Any, stored: Stored) -> None:
    for name, tensor in weights(model):
        stored.read_into(name, tensor)


class Learner:
    def __init__(self, model: Any, recipe: Recipe, choices: Choices, console: Console) -> None:
        self.model, self._recipe, self._console = model, recipe, console
        self._family = family_of(model.config)
        self._device = next(model.parameters()).device
        self._adopt(choices)
        learnt = [p for p in model.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in learnt if p.dim() > 1], "weight_decay": recipe.weight_decay},
            {"params": [p for p in learnt if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, recipe.lr, betas=(0.9, 0.98), fused=True)
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=choices.precision == "fp16")

    def _adopt(self, choices: Choices) -> None:
        self.choices = choices
        if choices.recompute:
            renamed = getattr(self.model, "activation_checkpointing_enable", None)
            (renamed or self.model.gradient_checkpointing_enable)({"use_reentrant": False})

    def _parts(self, batch: Batch) -> Iterator[Batch]:
        size = self.choices.micro_batch_size
        for at in range(0, len(batch["labels"]), size):
            yield {name: rows[at : at + size].to(self._device) for name, rows in batch.items()}

    def _targets(self, batch: Batch) -> int:
        return max(1, int((targets_of(batch["labels"], self._family) != IGNORED).sum()))

    def gradient(self, batch: Batch, step: int, is_stopping: Callable[[], bool] = bool) -> float:
        """Of the mean loss over all the step's targets, however it is split. Returns that loss."""
        self.model.train()
        self._optimizer.zero_grad()
        targets, total = self._targets(batch), torch.zeros((), device=self._device)
        for number, part in enumerate(self._parts(batch)):
            if is_stopping():
                raise AbandonedError
            # Dropout follows from the step, so that a checkpoint needs no generator's state.
            torch.manual_seed(seed_of("dropout", self._recipe.seed, step, number))
            with autocast(self._device, self.choices.precision):
                loss = loss_sum(self.model, self._family, part) / targets
            self.scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
            total += loss.detach()
        return total.item()

    def step(
        self, batch: Batch, step: int, lr: float, is_stopping: Callable[[], bool] = bool
    ) -> tuple[float, float]:
        """Returns the loss, and the gradient's norm before clipping."""
        loss = self._fitting(lambda: self.gradient(batch, step, is_stopping))
        self.scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), _CLIP).item()
        # In fp16 an overflowing gradient is routine: the scaler skips the step and scales down.
        if not math.isfinite(loss) or not (math.isfinite(norm) or self.scaler.is_enabled()):
            what = "gradient" if math.isfinite(loss) else "loss"
            raise CorpusmillError(not_finite(f"The {what} of step {step}"))
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        try:
            self.scaler.step(self._optimizer)
        except torch.OutOfMemoryError:
            raise CorpusmillError(
                f"The optimizer's state does not fit on {self._device}. Choose a smaller --size."
            ) from None
        self.scaler.update()
        self._optimizer.zero_grad()
        return loss, norm

    def _fitting(self, work: Callable[[], float]) -> float:
        """The estimate of memory can be wrong, and another program can take some."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                pass  # leave the handler first: the error holds the failed pass's tensors
            rows, can = self.choices.micro_batch_size, self.model.supports_gradient_checkpointing
            if rows == 1 and (self.choices.recompute or not can):
                raise CorpusmillError(
                    f"{self._device} ran out of memory with one row at a time. "
                    "Close other programs that use it, or choose a smaller --size or --seq-len."
                )
            change: dict[str, Any] = {"recompute": True}
            if rows > 1:
                change = {"micro_batch_size": evenly(self._recipe.batch_size, rows * 3 // 4)}
            self._adopt(msgspec.structs.replace(self.choices, **change))
            self._console.say(f"Out of memory; going on with {describe(self.choices)}.")

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> float:
        def total() -> float:
            with autocast(self._device, self.choices.precision):
                return sum(loss_sum(self.model, self._family, p).item() for p in self._parts(batch))

        self.model.eval()
        return self._fitting(total) / self._targets(batch)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from weights(self.model)
        for name, parameter in self.model.named_parameters():
            for moment, tensor in self._optimizer.state.get(parameter, {}).items():
                yield f"{name}:{moment}", tensor

    def load(self, stored: Stored) -> None:
        load_weights(self.model, stored)
        self._optimizer.state.clear()
        for name, parameter in self.model.named_parameters():
            for moment in (moment for moment in _MOMENTS if f"{name}:{moment}" in stored):
                tensor = parameter.new_empty(() if moment == "step" else parameter.shape)
                stored.read_into(f"{name}:{moment}", tensor)
                self._optimizer.state[parameter][moment] = tensor
        if stored.about.scaler:
            self.scaler.load_state_dict(stored.about.scaler)


def describe(choices: Choices) -> str:
    recomputed = ", activations recomputed" if choices.recompute else ""
    rows = choices.micro_batch_size
    return f"{choices.precision} on {choices.device}, micro-batch {rows}{recomputed}"
