"""Summing the ranks' gradients while the backward pass is still computing the rest of them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

T = TypeVar("T", bound=Tensor)

_BUCKET_NUMEL = 1 << 22  # A smaller bucket starts earlier, and a larger one travels faster.


def buckets(tensors: Sequence[T], most_numel: int) -> Iterator[list[T]]:
    bucket: list[T] = []
    numel = 0
    for tensor in tensors:
        if bucket and numel + tensor.numel() > most_numel:
            yield bucket
            bucket, numel = [], 0
        bucket.append(tensor)
        numel += tensor.numel()
    if bucket:
        yield bucket


class OverlappedExchange:
    """Sends each bucket of gradients as soon as it is complete, last layers first.

    Every rank sends every bucket once, in the same order, even if its pass runs out of memory. So
    the ranks stay in step, and can take the step again. That is why the buffers exist beforehand.
    """

    def __init__(self, parameters: list[nn.Parameter], group: Any) -> None:
        self._group = group
        self._buckets = list(buckets(parameters[::-1], _BUCKET_NUMEL))
        self._buffers = [b[0].new_empty(sum(p.numel() for p in b)) for b in self._buckets]
        self._sent: list[Any] = []
        self._complete: set[Tensor] = set()

    @contextmanager
    def during_backward(self) -> Iterator[None]:
        self._sent.clear()
        self._complete.clear()
        try:
            with ExitStack() as hooks:
                for bucket in self._buckets:
                    for p in bucket:
                        hooks.enter_context(p.register_post_accumulate_grad_hook(self._on_gradient))  # type: ignore[no-untyped-call]
                yield
        finally:
            while len(self._sent) < len(self._buckets):
                self._send_next()
            for exchange in self._sent:  # On a GPU this orders the streams, and the host goes on.
                exchange.wait()

    def collect(self) -> None:
        """Replace each gradient by the sum over the ranks."""
        for index in range(len(self._buckets)):
            for parameter, part in self._parts(index):
                if parameter.grad is not None:
                    parameter.grad.copy_(part)

    def _on_gradient(self, parameter: Tensor) -> None:
        self._complete.add(parameter)
        for bucket in self._buckets[len(self._sent) :]:
            if not self._complete.issuperset(bucket):
                return
            self._send_next()

    @torch.no_grad()
    def _send_next(self) -> None:
        index = len(self._sent)
        for parameter, part in self._parts(index):
            if parameter.grad is None:
                part.zero_()
            else:
                part.copy_(parameter.grad)
        self._sent.append(dist.all_reduce(self._buffers[index], group=self._group, async_op=True))

    def _parts(self, index: int) -> Iterator[tuple[nn.Parameter, Tensor]]:
        bucket = self._buckets[index]
        parts = torch.split(self._buffers[index], [p.numel() for p in bucket])
        return ((p, part.view_as(p)) for p, part in zip(bucket, parts, strict=True))
