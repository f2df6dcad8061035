"""How the ranks share a step: not at all, by rows (ddp), or by rows and weights (fsdp).

`tensor_parallel` has the fourth way. The training step knows only the methods of `Strategy`.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from corpusmill._base import machine
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import plural
from corpusmill._model.building import fresh_model
from corpusmill._model.families import FAMILIES, family_of
from corpusmill._model.kernels.switching import layers_of
from corpusmill._parallel.overlap import OverlappedExchange, buckets
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.sharded_init import init_sharded_weights, meta_model
from corpusmill._parallel.shards import Shard, ShardSpec, move_model, shard_of, to_local

T = TypeVar("T")

_BUCKET_NUMEL = 1 << 24  # One all-reduce carries about this many numbers.


class Strategy:
    """The base class, in which one process does everything."""

    name: str | None = None
    shards_rows = False
    shards_weights = False
    backward_scale = 1  # The loss is multiplied by this before the backward pass.

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.data_parallel_rank = ranks.rank if self.shards_rows else 0
        self.data_parallel_size = ranks.world_size if self.shards_rows else 1
        self._group: Any = None

    # Before training

    def check_model(self, config: Any) -> None:
        """Refuse a model that cannot be shared in this way."""

    def check_batch_size(self, batch_size: int) -> None:
        size = self.data_parallel_size
        if batch_size < size:
            raise CorpusmillError(
                f"--parallel {self.name} gives every rank its own rows, and a step has "
                f"{plural(batch_size, 'row')} for {size} ranks. Start fewer ranks, or a new run "
                f"with --batch-size {size} or more."
            )

    def use_fast_exchange(self, half_dtype: torch.dtype | None) -> None:
        """Turn on what saves time between GPUs. For sharded weights, do so before `build_model`."""

    def connect(self, device: torch.device) -> None:
        """Set up the process group through which tensors travel."""
        if self.ranks.world_size > 1:
            self._group = self.ranks.model_group(device)

    def build_model(self, config: Any, seed: int, device: torch.device) -> Any:
        """Build the model. Sharded weights are zero until they are loaded or initialised."""
        model = meta_model(config) if self.shards_weights else fresh_model(config, seed)
        family_of(config).prepare_for_training(model)
        self._distribute(model, device)
        return model.train()

    def _distribute(self, model: Any, device: torch.device) -> None:
        """Put this rank's part of the model on the device."""
        move_model(model, device)

    def init_weights(self, model: Any, seed: int) -> None:
        """Give fresh weights to a model that `build_model` has left without any."""
        if self.shards_weights:
            init_sharded_weights(model, seed)

    def exchange_bytes(self, weight_bytes: int) -> int:
        """Return the memory that a step needs for what the ranks exchange."""
        return 0

    # Dividing a batch

    def local_rows(self, batch_size: int) -> range:
        """Return this rank's rows of a batch. Of 5 rows, two ranks get 0 to 1, and 2 to 4."""
        rank, size = self.data_parallel_rank, self.data_parallel_size
        return range(batch_size * rank // size, batch_size * (rank + 1) // size)

    def max_local_rows(self, batch_size: int) -> int:
        """Return the most rows that any rank gets of a batch."""
        return math.ceil(batch_size / self.data_parallel_size)

    def sum_on_host(self, value: float) -> float:
        """Add up a number that each rank has measured on its rows, without using the device."""
        if self.data_parallel_size == 1:
            return value
        return sum(map(float, self.ranks.all_gather(repr(value))))  # JSON itself has no NaN.

    def sum_on_device(self, values: Tensor) -> Tensor:
        """Add up, in place, a tensor that each rank has measured on its rows."""
        if self.data_parallel_size > 1:
            dist.all_reduce(values, group=self._group)
        return values

    # During a step

    def forward(self, compute: Callable[[], T]) -> T:
        """Call a function that computes with the model, with its weights made ready."""
        return compute()

    def final_pass(self, parameters: list[nn.Parameter]) -> AbstractContextManager[None]:
        """Wrap the forward and backward pass that completes this rank's gradients."""
        return nullcontext()

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Make the gradients those of the whole batch, once all its micro-batches are done."""

    def grad_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        """Return the norm of the whole model's gradient."""
        shards = [shard_of(p.grad, like=p) for p in parameters if p.grad is not None]
        if not self.shards_weights:
            return nn.utils.get_total_norm([shard.local for shard in shards])
        # A gradient that every rank holds in full must count only once.
        counted = [shard.local for shard in shards if shard.spec or self.ranks.is_rank0]
        square = nn.utils.get_total_norm(counted).square()
        dist.all_reduce(square, group=self._group)
        return square.sqrt()

    def stack_in_full(self, shards: list[Shard]) -> Tensor:
        """Give every rank a stack of these tensors, whose full shapes are the same."""
        if not any(shard.spec for shard in shards):
            return torch.stack([shard.local for shard in shards])
        # Each number is 0 on all ranks but one, so the sum is exact.
        stack = shards[0].local.new_zeros(len(shards), *shards[0].full_shape)
        for shard, full in zip(shards, stack, strict=True):
            if shard.spec or self.ranks.is_rank0:
                shard.copy_into(full)
        dist.all_reduce(stack, group=self._group)
        return stack

    def _all_reduce(self, tensors: list[Tensor]) -> None:
        """Sum tensors over the ranks, in place and in few exchanges."""
        for bucket in buckets(tensors, _BUCKET_NUMEL):
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            dist.all_reduce(flat, group=self._group)
            sums = flat.split([tensor.numel() for tensor in bucket])  # type: ignore[no-untyped-call]
            for tensor, values in zip(bucket, sums, strict=True):
                tensor.copy_(values.view_as(tensor))


class DataParallel(Strategy):
    """Every rank has the whole model. Gradients are summed once a step, in a fixed order.

    torch's `DistributedDataParallel` regroups them after a process's first step, so that with three
    ranks a resumed run would round differently. Nor can it go on after a rank runs out of memory.
    """

    name = "ddp"
    shards_rows = True
    _overlaps = False
    _exchange: OverlappedExchange | None = None

    def use_fast_exchange(self, half_dtype: torch.dtype | None) -> None:
        self._overlaps = True

    def exchange_bytes(self, weight_bytes: int) -> int:
        return weight_bytes if self._overlaps else 0

    def final_pass(self, parameters: list[nn.Parameter]) -> AbstractContextManager[None]:
        if not self._overlaps:
            return nullcontext()
        if self._exchange is None:
            self._exchange = OverlappedExchange(parameters, self._group)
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


class _FsdpRoot(nn.Module):
    """FSDP gathers a module's weights when it is called, but our loss calls only parts of a model.

    So the loss is computed inside a call of this module.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


class FullySharded(Strategy):
    """A layer is gathered only while it computes, and the rest of the model during a pass."""

    name = "fsdp"
    shards_rows = True
    shards_weights = True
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
