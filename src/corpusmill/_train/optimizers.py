"""Optimizers: which `torch.optim` classes update which parameters, and what their state costs.

To add one, write a class here and enter it in `OPTIMIZERS`. `defaults` names the one that a new run
gets, and its recipe keeps that name. Checkpoints hold whatever state it keeps (see
`training_state`). The estimates of memory and disk follow from its methods, and the model card
has its name, or its title in `OPTIMIZER_TITLES`.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from corpusmill._model.forward import kernels_of
from corpusmill._model.initial_weights import layer_number
from corpusmill._model.kernels.switching import BF16_MUON
from corpusmill._parallel.shards import shard_of
from corpusmill._parallel.strategy import Strategy
from corpusmill._run.recipe import OptimizerSpec, look_up

_TABLE = re.compile(r"embed|wte|wpe|lm_head\.weight|decoder\.weight")

_TOKEN_TABLE = re.compile(
    r"((word|tok)_embeddings|embed_(tokens|in|out)|wte|lm_head|decoder|vocab_projector)\.weight$"
)

_MOMENTUM = 0.9
_ADAMW_RMS = 0.2  # This is the root mean square of a typical AdamW update at lr 1.
# Each iteration applies a x + b x^3 + c x^5 to the singular values. The five take 0.003 to 1 into
# 0.7 to 1.2. The three are minimax fits, one after another, and take 0.008 to 1 into 0.64 to 1.36.
_QUINTICS = {
    5: ((3.4445, -4.7750, 2.0315),) * 5,
    3: ((7.9344, -21.9258, 15.7115), (3.7236, -2.7305, 0.5210), (2.8416, -2.0867, 0.4508)),
}
_STACK_NUMEL = 1 << 24  # Matrices of one shape are done together, up to so many numbers.


class Optimizer(Protocol):
    """A way to update a model, with one torch optimizer or with several side by side."""

    def __init__(self, spec: OptimizerSpec) -> None: ...

    def build(
        self, parameters: dict[str, nn.Parameter], strategy: Strategy
    ) -> list[torch.optim.Optimizer]:
        """Put each trainable parameter into exactly one group of one torch optimizer.

        Before each step, a group's "lr" is set to the learning rate times its "lr_scale", if it
        has one, and to 0 during its "frozen_steps". An update that needs a whole matrix gets it
        from `strategy.stack_in_full`.
        """

    def state_bytes(self, name: str, parameter: nn.Parameter) -> float:
        """Return the bytes of state that are kept for each number in this parameter."""


class AdamW(Optimizer):
    """AdamW on every parameter, with weight decay on the matrices only."""

    _BETAS = (0.9, 0.98)
    _EPSILON = 1e-8

    def __init__(self, spec: OptimizerSpec) -> None:
        self._spec = spec

    def build(
        self, parameters: dict[str, nn.Parameter], strategy: Strategy
    ) -> list[torch.optim.Optimizer]:
        groups = self._groups(parameters)
        options: dict[str, Any] = {"fused": True}
        if strategy.needs_static_shapes:
            # The step count must be data, since a constant would be compiled into the graph.
            options = {"capturable": True, "foreach": False}
        return [torch.optim.AdamW(groups, 0.0, self._BETAS, self._EPSILON, **options)]

    def _groups(self, parameters: dict[str, nn.Parameter]) -> list[dict[str, Any]]:
        matrices = [p for p in parameters.values() if p.dim() > 1]
        vectors = [p for p in parameters.values() if p.dim() <= 1]
        return [
            {"params": matrices, "weight_decay": self._spec.weight_decay},
            {"params": vectors, "weight_decay": 0.0},
        ]

    def state_bytes(self, name: str, parameter: nn.Parameter) -> float:
        return 8  # It keeps two moments in fp32.


class FastHeadAdamW(AdamW):
    """AdamW for `finetune`. The last layer starts from nothing, so it learns faster."""

    def _groups(self, parameters: dict[str, nn.Parameter]) -> list[dict[str, Any]]:
        last_layer = list(parameters)[-1].rpartition(".")[0]
        head = {name: p for name, p in parameters.items() if name.startswith(f"{last_layer}.")}
        body = {name: p for name, p in parameters.items() if name not in head}
        faster = [group | {"lr_scale": self._spec.lr_scale} for group in super()._groups(head)]
        tables = [body.pop(name) for name in list(body) if _TOKEN_TABLE.search(name)]
        of_tables = {"params": tables, "weight_decay": self._spec.weight_decay}
        return [*super()._groups(body), *faster, of_tables | {"lr_scale": self._spec.table_scale}]


class TransferAdamW(AdamW):
    """AdamW for trained layers below a head, and above token vectors, that may have more to learn.

    Those layers wait at first, so that the head's early errors do not undo what they know.
    """

    def _groups(self, parameters: dict[str, nn.Parameter]) -> list[dict[str, Any]]:
        spec = self._spec
        rules: dict[str, dict[str, Any]] = {
            "tables": {"lr_scale": spec.table_scale},
            "trained": {"frozen_steps": spec.frozen_steps},
            "head": {"lr_scale": spec.lr_scale},
        }
        parts: dict[str, dict[str, nn.Parameter]] = {part: {} for part in rules}
        for name, parameter in parameters.items():
            parts[self._part_of(name)][name] = parameter
        plain = super()._groups
        return [group | rules[part] for part, own in parts.items() for group in plain(own)]

    def _part_of(self, name: str) -> str:
        if (layer := layer_number(name)) is not None:
            return "trained" if layer < self._spec.trained_layers else "head"
        if _TOKEN_TABLE.search(name):
            return "tables"
        return "trained" if _TABLE.search(name) else "head"


class MuonWithAdamW(AdamW):
    """Muon on the matrices of the layers, and AdamW on the rest, where embeddings learn faster."""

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
        muon = Muon(groups, 0.0, self._spec.weight_decay, strategy, self._spec.iterations)
        return [*adamw, muon] if matrices else adamw

    def _groups(self, parameters: dict[str, nn.Parameter]) -> list[dict[str, Any]]:
        tables = {name: p for name, p in parameters.items() if _TABLE.search(name) and p.dim() == 2}
        others = {name: p for name, p in parameters.items() if name not in tables}
        # A faster group needs a higher epsilon too, or its keys' biases drift with the rounding.
        scale = self._spec.others_scale
        rules = {"lr_scale": scale, "eps": self._EPSILON * scale**2}
        faster = [group | rules for group in super()._groups(others)]
        return [super()._groups(tables)[0] | {"lr_scale": self._spec.lr_scale}, *faster]

    def state_bytes(self, name: str, parameter: nn.Parameter) -> float:
        return 4 if _is_layer_matrix(name, parameter) else 8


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
    "adamw-transfer": TransferAdamW,
    "muon": MuonWithAdamW,
}


def optimizer_of(spec: OptimizerSpec) -> Optimizer:
    return look_up(OPTIMIZERS, spec.name)(spec)


def build_optimizers(
    model: Any, kind: Optimizer, strategy: Strategy, precision: str = "fp32"
) -> list[torch.optim.Optimizer]:
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizers = kind.build(trainable, strategy)
    for optimizer in optimizers:
        if isinstance(optimizer, Muon):
            optimizer.dtype = _muon_dtype(model, precision)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    uses = Counter(parameter for group in groups for parameter in group["params"])
    for name, parameter in trainable.items():
        if uses[parameter] != 1:
            raise ValueError(
                f"{type(kind).__name__} puts {name} in {uses[parameter]} groups, not 1."
            )
    return optimizers


def _muon_dtype(model: Any, precision: str) -> torch.dtype:
    """Muon's numbers lie near 1, where fp16 is the finer of a GPU's two half precisions."""
    if next(model.parameters()).is_cuda and precision != "fp32":
        return torch.float16
    return torch.bfloat16 if BF16_MUON in kernels_of(model).names else torch.float32


def total_state_bytes(model: Any, optimizer: Optimizer, numel: Callable[[Tensor], int]) -> int:
    """Estimate the size of the optimizer's state. `numel` counts on one rank, or over all."""
    trainable = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    return round(sum(optimizer.state_bytes(name, p) * numel(p) for name, p in trainable))


class Muon(torch.optim.Optimizer):
    """Momentum whose singular values are all brought near 1 before it is applied.

    A layer's gradient is ruled by a few directions, and this gives the others their turn (Jordan et
    al., 2024). The update is scaled to the usual size of AdamW's, so that a learning rate means the
    same for both (Liu et al., 2025). In a group with "fused": 3, each matrix is three that lie side
    by side on its longer side.

    `torch.optim.Muon` would not do. It knows neither sharded nor fused matrices, and it computes in
    bf16, which a T4 and most CPUs only emulate. The update needs whole matrices, so where they are
    sharded every rank gathers a few at a time, computes their update, and keeps its own part.
    """

    # fp16's scaler then hands over `found_inf`, instead of waiting for the device to read it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        groups: list[dict[str, Any]],
        lr: float,
        weight_decay: float,
        strategy: Strategy,
        iterations: int = 5,
    ) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "fused": 1})
        self._strategy, self._iterations = strategy, iterations
        self._shapes = {p: shard_of(p).full_shape for g in self.param_groups for p in g["params"]}
        self.dtype = torch.float32  # It orthogonalizes in this precision.

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Under fp16 the gradients must have been unscaled."""
        found_inf = getattr(self, "found_inf", None)
        is_skipped = found_inf.reshape(()) > 0 if isinstance(found_inf, Tensor) else None
        for group in self.param_groups:
            lr = group["lr"] if is_skipped is None else torch.where(is_skipped, 0.0, group["lr"])
            for parameters in self._alike(group["params"]):
                directions = self._directions(parameters, is_skipped)
                updates = self._updates(directions, group["fused"]) * lr
                kept = 1 - lr * group["weight_decay"]
                for parameter, update in zip(parameters, updates, strict=True):
                    local_update = self._strategy.local_part(update, like=parameter)
                    self._strategy.local(parameter).mul_(kept).sub_(local_update)

    def _alike(self, parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
        """Group the parameters that have a gradient by shape. Every rank finds the same groups."""
        by_shape = defaultdict(list)
        for parameter in parameters:
            if parameter.grad is not None:
                by_shape[self._shapes[parameter]].append(parameter)
        for shape, members in by_shape.items():
            count = max(1, _STACK_NUMEL // math.prod(shape))
            for start in range(0, len(members), count):
                yield members[start : start + count]

    def _directions(self, parameters: list[nn.Parameter], is_skipped: Tensor | None) -> Tensor:
        """Advance the momenta, and return Nesterov's directions as a stack of full matrices."""
        local, directions = self._strategy.local, []
        for parameter in parameters:
            state = self.state[parameter]
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            gradient, momentum = local(parameter.grad), local(state["momentum"])
            if is_skipped is not None:
                gradient = torch.where(is_skipped, momentum, gradient)
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            directions.append(gradient.lerp(momentum, _MOMENTUM))
        return self._strategy.stack_in_full(directions, like=parameters)

    def _updates(self, directions: Tensor, fused: int) -> Tensor:
        longer = 1 if directions.shape[1] > directions.shape[2] else 2
        parts = torch.cat(directions.chunk(fused, longer)) if fused > 1 else directions
        updates = orthogonalize(parts, self.dtype, self._iterations)
        updates *= _ADAMW_RMS * math.sqrt(max(parts.shape[1:]))
        return torch.cat(updates.chunk(fused), longer) if fused > 1 else updates


def orthogonalize(
    matrices: Tensor, dtype: torch.dtype = torch.float32, iterations: int = 5
) -> Tensor:
    """Bring the singular values of each matrix of a stack near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype, iterations).mT
    x = (matrices / _norms(matrices)).to(dtype)
    for index, (a, b, c) in enumerate(_QUINTICS[iterations]):
        gram = x @ x.mT
        if not index and iterations < 5:
            # The Gram matrix gives a tighter bound on the largest singular value, at no cost.
            factor = _norms(gram.float()).clamp(min=1 / x.shape[1]).rsqrt().to(dtype)
            x, gram = x * factor, gram * factor * factor
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


def _norms(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return norms + 1e-12
