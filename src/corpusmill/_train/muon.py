"""Muon: momentum whose singular values are all brought near 1 before it is applied.

A layer's gradient is ruled by a few directions, and this gives the others their turn (Jordan et
al., 2024). The update is scaled to the usual size of AdamW's, so that a learning rate means the
same for both (Liu et al., 2025).

`torch.optim.Muon` would not do. It knows neither sharded nor fused matrices, and it computes in
bf16, which a T4 and most CPUs only emulate.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from corpusmill._parallel.shards import shard_of, to_local
from corpusmill._parallel.strategies import Strategy

_MOMENTUM = 0.9
_ADAMW_RMS = 0.2  # This is the root mean square of a typical AdamW update at a rate of 1.
_ITERATIONS = 5
_QUINTIC = (3.4445, -4.7750, 2.0315)  # Repeated, it takes 0.003 to 1 into 0.7 to 1.2.
_STACK_NUMEL = 1 << 24  # Matrices of one shape are done together, up to so many numbers.


def orthogonalize(matrices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Bring the singular values of each matrix of a stack near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype).mT
    x: Tensor = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    x = x.to(dtype or (torch.float16 if x.is_cuda else x.dtype))
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


class Muon(torch.optim.Optimizer):
    """In a group with "fused": 3, each matrix is three that lie side by side on its longer side."""

    # fp16's scaler then hands over `found_inf`, instead of waiting for the device to read it.
    _step_supports_amp_scaling = True

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, weight_decay: float, strategy: Strategy
    ) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "fused": 1})
        self._strategy = strategy
        self.dtype: torch.dtype | None = None  # This overrides the precision of `orthogonalize`.

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Under fp16 the gradients must have been unscaled."""
        found_inf = getattr(self, "found_inf", None)
        is_skipped = found_inf.reshape(()) > 0 if isinstance(found_inf, Tensor) else None
        for group in self.param_groups:
            lr = group["lr"] if is_skipped is None else torch.where(is_skipped, 0.0, group["lr"])
            for parameters in _alike(group["params"]):
                directions = self._directions(parameters, is_skipped)
                updates = _updates(directions, group["fused"], self.dtype) * lr
                kept = 1 - lr * group["weight_decay"]
                for parameter, update in zip(parameters, updates, strict=True):
                    weights, spec = shard_of(parameter)
                    weights.mul_(kept).sub_(spec.extract(update) if spec else update)

    def _directions(self, parameters: list[nn.Parameter], is_skipped: Tensor | None) -> Tensor:
        """Advance the momenta, and return Nesterov's directions as a stack of full matrices."""
        directions = []
        for parameter in parameters:
            state = self.state[parameter]
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            gradient, momentum = to_local(parameter.grad), to_local(state["momentum"])
            if is_skipped is not None:
                gradient = torch.where(is_skipped, momentum, gradient)
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            directions.append(shard_of(gradient.lerp(momentum, _MOMENTUM), like=parameter))
        return self._strategy.stack_in_full(directions)


def _alike(parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Group the parameters that have a gradient by shape. Every rank finds the same groups."""
    by_shape = defaultdict(list)
    for parameter in parameters:
        if parameter.grad is not None:
            by_shape[shard_of(parameter).full_shape].append(parameter)
    for shape, members in by_shape.items():
        count = max(1, _STACK_NUMEL // math.prod(shape))
        for start in range(0, len(members), count):
            yield members[start : start + count]


def _updates(directions: Tensor, fused: int, dtype: torch.dtype | None) -> Tensor:
    longer = 1 if directions.shape[1] > directions.shape[2] else 2
    parts = torch.cat(directions.chunk(fused, longer))
    updates = orthogonalize(parts, dtype) * (_ADAMW_RMS * math.sqrt(max(parts.shape[1:])))
    return torch.cat(updates.chunk(fused), longer)
