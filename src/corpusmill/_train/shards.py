"""The part of a tensor that one rank holds.

A parameter that is split has a `cut`. It is all that saving, loading and initialising need to know
of a strategy, which is why a checkpoint made under one resumes under any other.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor, nn


class Cut(msgspec.Struct, frozen=True, array_like=True):
    shape: tuple[int, ...]  # of the whole
    dim: int
    spans: tuple[tuple[int, int], ...]  # along `dim`; the rank holds them end to end

    @classmethod
    def even(cls, shape: torch.Size, dim: int, rank: int, ranks: int, fused: int = 1) -> "Cut":
        """As `torch.chunk` cuts. Of `fused` tensors stored side by side, each is cut alike."""
        size = shape[dim] // fused
        start, stop = (min(size, n * -(-size // ranks)) for n in (rank, rank + 1))
        spans = tuple((n * size + start, n * size + stop) for n in range(fused))
        return cls(tuple(shape), dim, spans)

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Cut":
        return cls(tuple(shape), 0, ((0, shape[0]),))

    @property
    def held_shape(self) -> tuple[int, ...]:
        size = sum(stop - start for start, stop in self.spans)
        return (*self.shape[: self.dim], size, *self.shape[self.dim + 1 :])

    def boxes(self) -> Iterator[tuple[list[range], list[int]]]:
        """For each span, its indices in the whole and their distance from those in the part."""
        at = 0
        for start, stop in self.spans:
            box, shift = list(map(range, self.shape)), [0] * len(self.shape)
            box[self.dim], shift[self.dim] = range(start, stop), start - at
            yield box, shift
            at += stop - start

    def take(self, whole: Tensor) -> Tensor:
        return torch.cat([whole.narrow(self.dim, a, b - a) for a, b in self.spans], self.dim)

    def put(self, held: Tensor, whole: Tensor) -> None:
        parts = held.split([b - a for a, b in self.spans], self.dim)  # type: ignore[no-untyped-call]
        for (start, stop), part in zip(self.spans, parts, strict=True):
            whole.narrow(self.dim, start, stop - start).copy_(part)


class Shard(NamedTuple):
    held: Tensor
    cut: Cut | None  # None: every rank holds all of it

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cut.shape if self.cut else tuple(self.held.shape)

    def spread(self, whole: Tensor) -> None:
        """Copy what is held to its place in `whole`."""
        (self.cut or Cut.whole(self.shape)).put(self.held, whole)

    def fill(self, whole: Tensor) -> None:
        self.held.copy_(self.cut.take(whole) if self.cut else whole)

    @contextmanager
    def edited(self) -> Iterator[Tensor]:
        """As if it were whole. What belongs to other ranks is neither set nor kept."""
        if self.held.device.type == "cpu" and not self.cut:
            yield self.held
            return
        self.spread(whole := torch.empty(self.shape, dtype=self.held.dtype))
        yield whole
        self.fill(whole)


def held(tensor: Any) -> Tensor:
    """FSDP's tensors stand for the whole, and hide their part."""
    plain: Tensor = tensor.detach()
    return plain.to_local() if hasattr(plain, "to_local") else plain


def shard_of(tensor: Tensor, parameter: Tensor | None = None) -> Shard:
    """A gradient or a moment is cut like its `parameter`."""
    cut = getattr(tensor if parameter is None else parameter, "cut", None)
    return Shard(held(tensor), cut if tensor.dim() else None)


def weights(model: Any) -> Iterator[tuple[str, Shard]]:
    """Tied ones only once."""
    yield from ((name, shard_of(p)) for name, p in model.named_parameters())
    lasting = model.state_dict().keys()
    yield from ((name, shard_of(b)) for name, b in model.named_buffers() if name in lasting)


def count_parameters(model: Any) -> int:
    return sum(math.prod(shard_of(p).shape) for p in model.parameters())


def move(model: nn.Module, device: torch.device) -> None:
    """Unlike `Module.to`, this keeps ties on any device. A meta parameter becomes zeros."""
    new: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old.device.type == device.type:
                continue
            if old not in new:
                shape = old.cut.held_shape if hasattr(old, "cut") else old.shape
                data = (
                    old.new_zeros(shape, device=device) if old.is_meta else old.detach().to(device)
                )
                new[old] = nn.Parameter(data, old.requires_grad)
                vars(new[old]).update(vars(old))
            setattr(module, name, new[old])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, buffer.to(device))
