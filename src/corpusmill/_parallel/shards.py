"""The part of a tensor that one rank holds.

A strategy that shards a parameter gives it the attribute `shard_spec`. That is all that saving,
loading and initialising know of the strategy, so a checkpoint made under one resumes under any.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor, nn

from corpusmill._parallel.ranks import Ranks


class ShardSpec(msgspec.Struct, frozen=True, array_like=True):
    """Which slices of a tensor a rank holds, end to end. Checkpoints store it.

    GPT-2 keeps its query, key and value matrices side by side. At width 4, rank 1 of 2 holds the
    second half of each, as a tensor of shape (4, 6):

        ShardSpec.even((4, 12), dim=1, rank=1, world_size=2, fused=3).ranges
        ((2, 4), (6, 8), (10, 12))
    """

    shape: tuple[int, ...]  # This is the shape of the full tensor.
    dim: int
    ranges: tuple[tuple[int, int], ...]  # Each is a start and a stop along `dim`.

    @classmethod
    def even(
        cls, shape: tuple[int, ...], dim: int, rank: int, world_size: int, fused: int = 1
    ) -> "ShardSpec":
        """Split as `torch.chunk` does. Of `fused` tensors side by side, each is split alike."""
        size = shape[dim] // fused
        per_rank = math.ceil(size / world_size)
        start, stop = min(size, rank * per_rank), min(size, (rank + 1) * per_rank)
        ranges = tuple((n * size + start, n * size + stop) for n in range(fused))
        return cls(tuple(shape), dim, ranges)

    @classmethod
    def full(cls, shape: tuple[int, ...]) -> "ShardSpec":
        """Describe a tensor that is not sharded."""
        return cls(tuple(shape), 0, ((0, shape[0]),))

    @property
    def local_shape(self) -> tuple[int, ...]:
        size = sum(stop - start for start, stop in self.ranges)
        return (*self.shape[: self.dim], size, *self.shape[self.dim + 1 :])

    def boxes(self) -> Iterator[tuple[list[range], list[int]]]:
        """Yield each slice's indices in the full tensor, and their offsets from the local ones.

        Both have an entry for each dimension. The class's example starts with the indices
        [range(0, 4), range(2, 4)] and the offsets [0, 2].
        """
        local_start = 0
        for start, stop in self.ranges:
            box, offsets = list(map(range, self.shape)), [0] * len(self.shape)
            box[self.dim] = range(start, stop)
            offsets[self.dim] = start - local_start
            yield box, offsets
            local_start += stop - start

    def extract(self, full: Tensor) -> Tensor:
        """Return a copy of this shard of a full tensor."""
        slices = [full.narrow(self.dim, start, stop - start) for start, stop in self.ranges]
        return torch.cat(slices, self.dim)

    def insert(self, local: Tensor, full: Tensor) -> None:
        """Copy this shard to its place in a full tensor."""
        sizes = [stop - start for start, stop in self.ranges]
        slices = local.split(sizes, self.dim)  # type: ignore[no-untyped-call]
        for (start, stop), values in zip(self.ranges, slices, strict=True):
            full.narrow(self.dim, start, stop - start).copy_(values)


class Shard(NamedTuple):
    """The values that this rank holds of a tensor. With no `spec`, every rank holds them all."""

    local: Tensor
    spec: ShardSpec | None

    @property
    def full_shape(self) -> tuple[int, ...]:
        return self.spec.shape if self.spec else tuple(self.local.shape)

    def copy_into(self, full: Tensor) -> None:
        (self.spec or ShardSpec.full(self.full_shape)).insert(self.local, full)

    def copy_from(self, full: Tensor) -> None:
        self.local.copy_(self.spec.extract(full) if self.spec else full)

    def gather_on_rank0(self, ranks: Ranks) -> Tensor | None:
        """Return the full tensor on rank 0's CPU, and None on the others. All ranks call this."""
        if not self.spec:
            return self.local.cpu() if ranks.is_rank0 else None
        specs = ranks.all_gather(self.spec, ShardSpec)
        local = self.local.cpu().contiguous()
        if not ranks.is_rank0:
            ranks.send_to_rank0(local)
            return None
        full = local.new_empty(self.full_shape)
        self.spec.insert(local, full)
        for rank, spec in enumerate(specs[1:], start=1):
            spec.insert(ranks.receive(local.new_empty(spec.local_shape), rank), full)
        return full


def to_local(tensor: Any) -> Tensor:
    """Return the values on this rank. FSDP's tensors pose as full ones and hide them."""
    detached: Tensor = tensor.detach()
    return detached.to_local() if hasattr(detached, "to_local") else detached


def shard_of(tensor: Tensor, like: Tensor | None = None) -> Shard:
    """Return this rank's shard of a parameter, or of a tensor that is sharded `like` one."""
    spec = getattr(tensor if like is None else like, "shard_spec", None)
    return Shard(to_local(tensor), spec if tensor.dim() else None)


@contextmanager
def edit_in_full(tensor: Tensor) -> Iterator[Tensor]:
    """Lend out a parameter at its full shape on the CPU, and keep the changes to this rank's shard.

    The values that belong to other ranks are undefined.
    """
    shard = shard_of(tensor)
    if shard.local.device.type == "cpu" and not shard.spec:
        yield shard.local
        return
    full = torch.empty(shard.full_shape, dtype=shard.local.dtype)
    shard.copy_into(full)
    yield full
    shard.copy_from(full)


def named_shards(model: Any) -> Iterator[tuple[str, Shard]]:
    """Yield the parameters and the persistent buffers. Tied parameters come only once."""
    for name, parameter in model.named_parameters():
        yield name, shard_of(parameter)
    persistent = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in persistent:
            yield name, shard_of(buffer)


def full_numel(parameter: Tensor) -> int:
    """Count a parameter's numbers over all ranks."""
    return math.prod(shard_of(parameter).full_shape)


def count_parameters(model: Any) -> int:
    return sum(map(full_numel, model.parameters()))


def move_model(model: nn.Module, device: torch.device) -> None:
    """Move a model and, unlike `Module.to`, keep its tied parameters tied on any device.

    A parameter on `meta` becomes zeros in the shape of this rank's shard.
    """
    moved: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old.device.type == device.type:
                continue
            if old not in moved:
                moved[old] = _moved_parameter(old, device)
            setattr(module, name, moved[old])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, buffer.to(device))


def _moved_parameter(old: nn.Parameter, device: torch.device) -> nn.Parameter:
    if old.is_meta:
        shape = old.shard_spec.local_shape if hasattr(old, "shard_spec") else old.shape
        data = old.new_zeros(shape, device=device)
    else:
        data = old.detach().to(device)
    new = nn.Parameter(data, old.requires_grad)
    vars(new).update(vars(old))
    return new
