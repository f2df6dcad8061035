"""Optimizers: which `torch.optim` classes update which parameters, and what their state costs.

To add one, write a class here and enter it in `OPTIMIZERS`. `defaults` names the one that a new run
gets, and its recipe keeps that name. Checkpoints hold whatever state it
keeps (see `training_state`). The estimates of memory and disk and the model card follow from its
methods.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from corpusmill._device import accelerators
from corpusmill._model.kernels.switching import BF16_MUON, kernels_of
from corpusmill._parallel.shards import shard_of
from corpusmill._parallel.strategies import Strategy
from corpusmill._run.recipe import Recipe, look_up
from corpusmill._train.muon import Muon

MAX_GRAD_NORM = 1.0
_TABLE = re.compile(r"embed|wte|wpe|lm_head\.weight|decoder\.weight")


class Optimizer(Protocol):
    """A way to update a model, with one torch optimizer or with several side by side."""

    def __init__(self, recipe: Recipe) -> None: ...

    def build(
        self, parameters: dict[str, nn.Parameter], strategy: Strategy
    ) -> list[torch.optim.Optimizer]:
        """Put each trainable parameter into exactly one group of one torch optimizer.

        Before each step, a group's "lr" is set to the schedule's rate times its "lr_scale", if it
        has one. An update that needs a whole matrix must mind `strategy.shards_weights`.
        """

    def state_bytes(self, name: str, parameter: nn.Parameter) -> float:
        """Return the bytes of state that are kept for each number in this parameter."""

    def describe(self) -> str:
        """Name the optimizer and its settings for the model card."""


class AdamW(Optimizer):
    """AdamW on every parameter, with weight decay on the matrices only."""

    _BETAS = (0.9, 0.98)
    _EPSILON = 1e-8

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def build(
        self, parameters: dict[str, nn.Parameter], strategy: Strategy
    ) -> list[torch.optim.Optimizer]:
        groups = self._groups(parameters)
        options: dict[str, Any] = {"fused": True}
        if accelerators.needs_static_shapes(next(iter(parameters.values())).device):
            # The step count must be data, since a constant would be compiled into the graph.
            options = {"capturable": True, "foreach": False}
        return [torch.optim.AdamW(groups, self._recipe.lr, self._BETAS, self._EPSILON, **options)]

    def _groups(self, parameters: dict[str, nn.Parameter]) -> list[dict[str, Any]]:
        matrices = [p for p in parameters.values() if p.dim() > 1]
        vectors = [p for p in parameters.values() if p.dim() <= 1]
        return [
            {"params": matrices, "weight_decay": self._recipe.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]

    def state_bytes(self, name: str, parameter: nn.Parameter) -> float:
        return 8  # It keeps two moments in fp32.

    def describe(self) -> str:
        return f"AdamW, weight decay {self._recipe.weight_decay:g}"


class FastHeadAdamW(AdamW):
    """AdamW for `finetune`. The last layer starts from nothing, so it gets a higher rate."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        assert recipe.task
        self._scale = recipe.task.head_lr_scale

    def _groups(self, parameters: dict[str, nn.Parameter]) -> list[dict[str, Any]]:
        last_layer = list(parameters)[-1].rpartition(".")[0]
        head = {name: p for name, p in parameters.items() if name.startswith(f"{last_layer}.")}
        body = {name: p for name, p in parameters.items() if name not in head}
        faster = [group | {"lr_scale": self._scale} for group in super()._groups(head)]
        return super()._groups(body) + faster

    def describe(self) -> str:
        return f"{super().describe()}, {self._scale:g} times the rate for the last layer"


class MuonWithAdamW(AdamW):
    """Muon on the matrices of the layers, and AdamW on the rest, with a higher rate for tables."""

    _BETAS = (0.8, 0.99)
    # The gradient of a key's bias is only rounding error, which a lower value would blow up.
    _EPSILON = 1e-6

    def build(
        self, parameters: dict[str, nn.Parameter], strategy: Strategy
    ) -> list[torch.optim.Optimizer]:
        matrices = {name: p for name, p in parameters.items() if _is_layer_matrix(name, p)}
        adamw = super().build({n: p for n, p in parameters.items() if n not in matrices}, strategy)
        groups = [
            {"params": [p for n, p in matrices.items() if _fused(n, p) == fused], "fused": fused}
            for fused in (1, 3)
        ]
        muon = Muon(groups, self._recipe.lr, self._recipe.weight_decay, strategy)
        return [*adamw, muon] if matrices else adamw

    def _groups(self, parameters: dict[str, nn.Parameter]) -> list[dict[str, Any]]:
        assert self._recipe.tuning
        tables = {name: p for name, p in parameters.items() if _TABLE.search(name) and p.dim() == 2}
        others = {name: p for name, p in parameters.items() if name not in tables}
        scale = {"lr_scale": self._recipe.tuning.embedding_lr_scale}
        return [super()._groups(tables)[0] | scale, *super()._groups(others)]

    def state_bytes(self, name: str, parameter: nn.Parameter) -> float:
        return 4 if _is_layer_matrix(name, parameter) else 8

    def describe(self) -> str:
        assert self._recipe.tuning
        return (
            f"Muon for the layers' matrices, and for the rest {super().describe()}, "
            f"{self._recipe.tuning.embedding_lr_scale:g} times the rate for embeddings"
        )


def _is_layer_matrix(name: str, parameter: nn.Parameter) -> bool:
    """`transformers` numbers its layers. A very thin matrix is a gate or a router, and no map."""
    shape = shard_of(parameter).full_shape
    is_in_layer = re.search(r"\.\d+\.", name) and not _TABLE.search(name)
    return bool(is_in_layer) and len(shape) == 2 and min(shape) >= 8


def _fused(name: str, parameter: nn.Parameter) -> int:
    """Return 3 for a matrix that holds the queries, keys and values."""
    shape = shard_of(parameter).full_shape
    is_named_so = name.endswith(("c_attn.weight", "qkv.weight"))
    return 3 if is_named_so and max(shape) == 3 * min(shape) else 1


OPTIMIZERS: dict[str, type[Optimizer]] = {
    "adamw": AdamW,
    "adamw-fast-head": FastHeadAdamW,
    "muon": MuonWithAdamW,
}


def optimizer_of(recipe: Recipe) -> Optimizer:
    return look_up(OPTIMIZERS, recipe.optimizer)(recipe)


def build_optimizers(model: Any, recipe: Recipe, strategy: Strategy) -> list[torch.optim.Optimizer]:
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizers = optimizer_of(recipe).build(trainable, strategy)
    for optimizer in optimizers:
        if isinstance(optimizer, Muon) and BF16_MUON in kernels_of(model):
            optimizer.dtype = torch.bfloat16
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    uses = Counter(parameter for group in groups for parameter in group["params"])
    for name, parameter in trainable.items():
        if uses[parameter] != 1:
            raise ValueError(f"{recipe.optimizer} puts {name} in {uses[parameter]} groups, not 1.")
    return optimizers


def total_state_bytes(model: Any, recipe: Recipe, numel: Callable[[Tensor], int]) -> int:
    """Estimate the size of the optimizer's state. `numel` counts on one rank, or over all."""
    optimizer = optimizer_of(recipe)
    trainable = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return round(sum(optimizer.state_bytes(name, p) * numel(p) for name, p in trainable))
