"""AdamW with clipping and fp16's loss scale, for a model that is whole or split."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from corpusmill._train import accelerators
from corpusmill._train.recipe import Recipe
from corpusmill._train.shards import Shard, held, shard_of
from corpusmill._train.stored import Stored
from corpusmill._train.strategies import Strategy

_CLIP = 1.0
_MOMENTS = ("exp_avg", "exp_avg_sq", "step")


class Optimizer:
    def __init__(self, model: Any, recipe: Recipe, precision: str, strategy: Strategy) -> None:
        self._named = dict(model.named_parameters())
        self._learnt = learnt = [p for p in self._named.values() if p.requires_grad]
        self._strategy, self._device = strategy, learnt[0].device
        groups = [
            {"params": [p for p in learnt if p.dim() > 1], "weight_decay": recipe.weight_decay},
            {"params": [p for p in learnt if p.dim() <= 1], "weight_decay": 0.0},
        ]
        how: dict[str, Any] = {"fused": True}
        if accelerators.compiles(self._device):  # the step's number as data, not as a constant
            how = {"capturable": True, "foreach": False}
        self._adam = torch.optim.AdamW(groups, recipe.lr, betas=(0.9, 0.98), **how)
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=precision == "fp16")

    def forget_gradient(self) -> None:
        self._adam.zero_grad()

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()  # type: ignore[no-untyped-call]

    def step(self, lr: float) -> Tensor:
        """Returns the gradient's norm before clipping."""
        self._strategy.combine(self._learnt)
        norm = self._clip()
        for group in self._adam.param_groups:
            group["lr"] = accelerators.scalar(lr, self._device)
        try:
            self.scaler.step(self._adam)
        except torch.OutOfMemoryError:
            raise self._strategy.ranks.error_of_one(
                f"The optimizer's state does not fit on {self._device}. Choose a smaller --size."
            ) from None
        self.scaler.update()
        self.forget_gradient()
        return norm

    def _clip(self) -> Tensor:
        if not self._strategy.splits_weights:
            self.scaler.unscale_(self._adam)
            return torch.nn.utils.clip_grad_norm_(self._learnt, _CLIP)
        gradients = [held(p.grad) for p in self._learnt if p.grad is not None]
        if self.scaler.is_enabled() and not self._strategy.norm(self._learnt).isfinite():
            for gradient in gradients:  # an overflow on one rank must make all skip the step
                gradient.fill_(math.inf)
        self.scaler.unscale_(self._adam)
        norm = self._strategy.norm(self._learnt)
        torch._foreach_mul_(gradients, (_CLIP / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def moments(self) -> Iterator[tuple[str, Shard]]:
        for name, parameter in self._named.items():
            for moment, tensor in self._adam.state.get(parameter, {}).items():
                yield f"{name}:{moment}", shard_of(tensor, parameter)

    def load(self, stored: Stored) -> None:
        self._adam.state.clear()
        for name, parameter in self._named.items():
            for moment in (moment for moment in _MOMENTS if f"{name}:{moment}" in stored):
                tensor = torch.empty((), device=self._device)
                if moment != "step":
                    tensor = torch.empty_like(parameter)
                stored.read_into(f"{name}:{moment}", shard_of(tensor, parameter))
                self._adam.state[parameter][moment] = tensor
        if stored.about.scaler:
            self.scaler.load_state_dict(stored.about.scaler)
