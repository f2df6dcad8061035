"""How the ranks share a step: not at all, by rows (ddp), or by rows and weights (fsdp).

`tensor_parallel` has the fourth way. The learner knows only `Strategy`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from corpusmill._base import machine
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import plural
from corpusmill._train import hollow, models
from corpusmill._train.families import FAMILIES, family_of
from corpusmill._train.ranks import Ranks
from corpusmill._train.shards import Cut, Shard, held, move, shard_of

_BUCKET = 1 << 24  # numbers in one exchange


class Strategy:
    """One process does it all."""

    name: str | None = None
    splits_rows = False
    splits_weights = False
    loss_factor = 1  # for the way back

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        # The place of this rank among those that have different rows, and their number.
        self.place, self.places = (ranks.rank, ranks.count) if self.splits_rows else (0, 1)
        self._group: Any = None

    def check(self, config: Any) -> None:
        """Refuse a model that cannot be shared in this way."""

    def check_batch(self, rows: int) -> None:
        if rows < self.places:
            raise CorpusmillError(
                f"--parallel {self.name} gives every rank its own rows, and a step has "
                f"{plural(rows, 'row')} for {self.places} ranks. Start fewer ranks, or a new run "
                f"with --batch-size {self.places} or more."
            )

    def own(self, rows: int) -> range:
        return range(rows * self.place // self.places, rows * (self.place + 1) // self.places)

    def most(self, rows: int) -> int:
        """That one rank gets."""
        return -(-rows // self.places)

    def total(self, amount: float) -> float:
        """Of something that was measured on this rank's rows. As text, since JSON has no NaN."""
        return sum(map(float, self.ranks.gather(repr(amount)))) if self.places > 1 else amount

    def add_up(self, loss: Tensor) -> Tensor:
        if self.places > 1:
            dist.all_reduce(loss, group=self._group)
        return loss

    def connect(self, device: torch.device) -> None:
        if self.ranks.count > 1:
            self._group = self.ranks.group(device)

    def build(self, config: Any, seed: int, device: torch.device) -> Any:
        """The model. Split weights are zero until they are loaded, or `draw` is called."""
        model = hollow.skeleton(config) if self.splits_weights else models.fresh_model(config, seed)
        family_of(config).adapt(model)
        self._place(model, device)
        return model.train()

    def _place(self, model: Any, device: torch.device) -> None:
        move(model, device)

    def draw(self, model: Any, seed: int) -> None:
        if self.splits_weights:
            hollow.draw_weights(model, seed)

    def passing_memory(self) -> int:
        """Bytes that a pass needs for weights, besides this rank's own."""
        return 0

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        """Anything that computes with the model."""
        return work()

    def combine(self, parameters: list[nn.Parameter]) -> None:
        """Make the gradients those of the whole step, once all its passes are done."""

    def norm(self, parameters: list[nn.Parameter]) -> Tensor:
        """Of the whole model's gradient."""
        shards: list[Shard] = [shard_of(p.grad, p) for p in parameters if p.grad is not None]
        counted = [shard.held for shard in shards if shard.cut or self.ranks.is_first]
        square = nn.utils.get_total_norm(counted).square()
        dist.all_reduce(square, group=self._group)
        return square.sqrt()

    def _sum(self, tensors: list[Tensor]) -> None:
        """Over the ranks, in place, and in few exchanges."""
        buckets: list[list[Tensor]] = []
        room = 0
        for tensor in tensors:
            if tensor.numel() > room:
                buckets.append([])
                room = _BUCKET
            buckets[-1].append(tensor)
            room -= tensor.numel()
        for bucket in buckets:
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            dist.all_reduce(flat, group=self._group)
            for tensor, sums in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):  # type: ignore[no-untyped-call]
                tensor.copy_(sums.view_as(tensor))


class Replicated(Strategy):
    """Gradients are summed once a step, in a fixed order.

    torch's wrapper regroups them after a process's first step, so that with three ranks a resumed
    run would round differently, and it cannot go on after a rank has run out of memory.
    """

    name, splits_rows = "ddp", True

    def combine(self, parameters: list[nn.Parameter]) -> None:
        idle = self.ranks.gather([n for n, p in enumerate(parameters) if p.grad is None])
        unused = set(idle[0]).intersection(*idle)
        for number in set(idle[self.ranks.rank]) - unused:  # an expert that others' rows reached
            parameters[number].grad = torch.zeros_like(parameters[number])
        self._sum([p.grad for p in parameters if p.grad is not None])


class _Root(nn.Module):
    """FSDP gathers a module's weights when it is called, and the loss never calls the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class FullySharded(Strategy):
    """A layer is whole only while it computes; what lies outside the layers, during a pass."""

    name, splits_rows, splits_weights = "fsdp", True, True

    def check(self, config: Any) -> None:
        if not family_of(config).model_type:
            raise CorpusmillError(
                f"--parallel fsdp can split {', '.join(FAMILIES)}, and this model is a "
                f"{config.model_type}. Use --parallel ddp."
            )

    def _place(self, model: Any, device: torch.device) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        if device.type == "cpu":  # or the layers that come and go take twice the whole model's room
            machine.release_large_at_once()
        mesh, self._root = DeviceMesh.from_group(self._group, device.type), _Root(model)
        layers = next(m for m in model.modules() if isinstance(m, nn.ModuleList))
        in_layers = sum(p.nbytes for p in layers.parameters())
        outside = sum(p.nbytes for p in model.parameters()) - in_layers
        # Weights, gradients and the buffer of their exchange; the next layer is fetched ahead.
        self._passing = 3 * (outside + 2 * in_layers // len(layers))
        for unit in (*layers, self._root):
            move(unit, device)
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        for parameter in model.parameters():
            parameter.cut = Cut.even(parameter.shape, 0, self.ranks.rank, self.ranks.count)
            assert parameter.cut.held_shape == held(parameter).shape
        self.loss_factor = self.ranks.count  # FSDP takes the mean of the ranks' gradients

    def passing_memory(self) -> int:
        return self._passing

    def run(self, work: Callable[[], Tensor]) -> Tensor:
        loss: Tensor = self._root(work)
        return loss
