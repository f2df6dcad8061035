"""How several ranks share a step: by rows (ddp), or by rows and weights (fsdp).

`tensor_parallel` has the third way. Gradients always travel in fp32. All ranks take the micro-batch
that fits the one with least memory.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from corpusmill._base import machine
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import plural
from corpusmill._model.families import FAMILIES, family_of
from corpusmill._model.kernels.switching import layers_of
from corpusmill._parallel.sharded_init import init_sharded_weights, meta_model
from corpusmill._parallel.shards import ShardSpec, move_model, shard_of, to_local
from corpusmill._parallel.strategy import Strategy

T = TypeVar("T")
TensorT = TypeVar("TensorT", bound=Tensor)

_BUCKET_NUMEL = 1 << 24  # One all-reduce carries about this many numbers.
_OVERLAPPED_NUMEL = 1 << 22  # A smaller bucket starts earlier, and a larger one travels faster.


class Distributed(Strategy):
    """What the strategies for several ranks share."""

    _group: Any = None

    def check_batch_size(self, batch_size: int) -> None:
        size = self.data_parallel_size
        if batch_size < size:
            raise CorpusmillError(
                f"--parallel {self.name} gives every rank its own rows, and a step has "
                f"{plural(batch_size, 'row')} for {size} ranks. Start fewer ranks, or a new run "
                f"with --batch-size {size} or more."
            )

    def connect(self, device: torch.device) -> None:
        self._group = self.ranks.model_group(device)

    def max_on_host(self, value: int) -> int:
        return max(self.ranks.all_gather(value))

    def sum_on_host(self, value: float) -> float:
        if not self.shards_rows:
            return value
        return sum(map(float, self.ranks.all_gather(repr(value))))  # JSON itself has no NaN.

    def sum_on_device(self, values: Tensor) -> Tensor:
        if self.shards_rows:
            dist.all_reduce(values, group=self._group)
        return values

    def _all_reduce(self, tensors: list[Tensor]) -> None:
        """Sum tensors over the ranks, in place and in few exchanges."""
        for bucket in _buckets(tensors, _BUCKET_NUMEL):
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            dist.all_reduce(flat, group=self._group)
            sums = flat.split([tensor.numel() for tensor in bucket])  # type: ignore[no-untyped-call]
            for tensor, values in zip(bucket, sums, strict=True):
                tensor.copy_(values.view_as(tensor))


class Sharded(Distributed):
    """Each rank holds a part of the weights, of their gradients and of the optimizer's state."""

    shards_weights = True

    def build_model(self, config: Any, seed: int, device: torch.device) -> Any:
        """The weights are zero until they are loaded or initialised."""
        model = meta_model(config)
        family_of(config).prepare_for_training(model)
        self._distribute(model, device)
        return model.train()

    def _distribute(self, model: Any, device: torch.device) -> None:
        """Put this rank's part of the model on the device."""
        raise NotImplementedError

    def init_weights(self, model: Any, seed: int) -> None:
        init_sharded_weights(model, seed)

    def grad_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        shards = [shard_of(p.grad, like=p) for p in parameters if p.grad is not None]
        # A gradient that every rank holds in full must count only once.
        counted = [shard.local for shard in shards if shard.spec or self.ranks.is_rank0]
        square = nn.utils.get_total_norm(counted).square()
        dist.all_reduce(square, group=self._group)
        return square.sqrt()

    def clip_gradients(self, parameters: list[nn.Parameter], max_norm: float) -> Tensor:
        norm = self.grad_norm(parameters)
        gradients = [to_local(p.grad) for p in parameters if p.grad is not None]
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def local(self, tensor: Any) -> Tensor:
        return to_local(tensor)

    def stack_in_full(self, tensors: list[Tensor], like: list[nn.Parameter]) -> Tensor:
        shards = [shard_of(tensor, like=p) for tensor, p in zip(tensors, like, strict=True)]
        if not any(shard.spec for shard in shards):
            return torch.stack(tensors)
        # Each number is 0 on all ranks but one, so the sum is exact.
        stack = shards[0].local.new_zeros(len(shards), *shards[0].full_shape)
        for shard, full in zip(shards, stack, strict=True):
            if shard.spec or self.ranks.is_rank0:
                shard.copy_into(full)
        dist.all_reduce(stack, group=self._group)
        return stack

    def local_part(self, full: Tensor, like: nn.Parameter) -> Tensor:
        spec = shard_of(like).spec
        return spec.extract(full) if spec else full


class DataParallel(Distributed):
    """Every rank has the whole model. Gradients are summed once a step, in a fixed order.

    torch's `DistributedDataParallel` regroups them after a process's first step, so that with three
    ranks a resumed run would round differently. Nor can it go on after a rank runs out of memory.
    """

    name = "ddp"
    shards_rows = True
    _overlaps = False
    _exchange: "_OverlappedExchange | None" = None

    def use_fast_exchange(self, half_dtype: torch.dtype | None) -> None:
        self._overlaps = True

    def exchange_bytes(self, weight_bytes: int) -> int:
        return weight_bytes if self._overlaps else 0

    def final_pass(self, parameters: list[nn.Parameter]) -> AbstractContextManager[None]:
        if not self._overlaps:
            return nullcontext()
        if self._exchange is None:
            self._exchange = _OverlappedExchange(parameters, self._group)
        return self._exchange.during_backward()

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        # In a mixture of experts, a parameter may have a gradient on some ranks only.
        unused_here = [index for index, p in enumerate(parameters) if p.grad is None]
        unused_everywhere = set(unused_here).intersection(*self.ranks.all_gather(unused_here))
        for index in set(unused_here) - unused_everywhere:
            parameters[index].grad = torch.zeros_like(parameters[index])
        if self._exchange:
            self._exchange.collect()
        else:
            self._all_reduce([p.grad for p in parameters if p.grad is not None])


def _buckets(tensors: Sequence[TensorT], most_numel: int) -> Iterator[list[TensorT]]:
    bucket: list[TensorT] = []
    numel = 0
    for tensor in tensors:
        if bucket and numel + tensor.numel() > most_numel:
            yield bucket
            bucket, numel = [], 0
        bucket.append(tensor)
        numel += tensor.numel()
    if bucket:
        yield bucket


class _OverlappedExchange:
    """Sends each bucket of gradients as soon as the backward pass has completed it.

    Every rank sends every bucket once, in the same order, even if its pass runs out of memory. So
    the ranks stay in step, and can take the step again. That is why the buffers exist beforehand.
    """

    def __init__(self, parameters: list[nn.Parameter], group: Any) -> None:
        self._group = group
        self._buckets = list(_buckets(parameters[::-1], _OVERLAPPED_NUMEL))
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


class _FsdpRoot(nn.Module):
    """FSDP gathers a module's weights when it is called, but our loss calls only parts of a model.

    So the loss is computed inside a call of this module.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


class FullySharded(Sharded):
    """A layer is gathered only while it computes, and the rest of the model during a pass."""

    name = "fsdp"
    shards_rows = True
    _gather_dtype: torch.dtype | None = None

    def use_fast_exchange(self, half_dtype: torch.dtype | None) -> None:
        self._gather_dtype = half_dtype

    def exchange_bytes(self, weight_bytes: int) -> int:
        return self._gather_bytes

    def check_model(self, config: Any) -> None:
        if not family_of(config).has_known_layers:
            raise CorpusmillError(
                f"--parallel fsdp can split {', '.join(FAMILIES)} and models built like Llama, "
                f"and this one is a {config.model_type}. Use --parallel ddp."
            )

    def _distribute(self, model: Any, device: torch.device) -> None:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        if device.type == "cpu":
            # Otherwise the layers that come and go take twice the room of the whole model.
            machine.release_large_at_once()
        layers = layers_of(model)
        layer_bytes = sum(p.nbytes for p in layers.parameters())
        other_bytes = sum(p.nbytes for p in model.parameters()) - layer_bytes
        # Two layers are gathered at once, each with weights, gradients and an exchange buffer.
        self._gather_bytes = 3 * (other_bytes + 2 * layer_bytes // len(layers))

        mesh = DeviceMesh.from_group(self._group, device.type)
        self._root = _FsdpRoot(model)
        # Autocast would round the layers' matrices anyway. Embeddings and sums stay in fp32.
        half = MixedPrecisionPolicy(self._gather_dtype, torch.float32, cast_forward_inputs=False)
        for unit in (*layers, self._root):
            move_model(unit, device)
            policy = (
                half if self._gather_dtype and unit is not self._root else MixedPrecisionPolicy()
            )
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        rank, world_size = self.ranks.rank, self.ranks.world_size
        for parameter in model.parameters():
            parameter.shard_spec = ShardSpec.even(parameter.shape, 0, rank, world_size)
            assert parameter.shard_spec.local_shape == to_local(parameter).shape
        self.backward_scale = world_size  # FSDP averages the ranks' gradients, and we want the sum.

    def forward(self, compute: Callable[[], T]) -> T:
        result: T = self._root(compute)
        return result
