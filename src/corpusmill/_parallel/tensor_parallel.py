"""Tensor parallelism: every rank computes all rows, with its shard of each matrix.

A sublayer's input projections are sharded by their outputs (whole heads, in attention), and its
output projection by its inputs. It then costs one sum over the ranks in the forward pass and one
in the backward pass (Shoeybi et al., Megatron-LM). The embeddings and the output matrix are sharded
by token id.

The shards are plain tensors in the model's own layout. torch's `parallelize_module` has no place
for GPT-2's fused and transposed matrices, and its tensors do not mix with others in fused AdamW.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._model.families import FAMILIES, Sublayer, family_of
from corpusmill._model.forward import VocabShard
from corpusmill._parallel.distributed import Sharded
from corpusmill._parallel.shards import ShardSpec, move_model


class TensorParallel(Sharded):
    """Shards every large matrix, and gives all ranks the same rows."""

    name = "tensor"

    def check_model(self, config: Any) -> None:
        world_size = self.ranks.world_size
        if not family_of(config).has_tensor_parallel:
            able = ", ".join(name for name, f in FAMILIES.items() if f.has_tensor_parallel)
            raise CorpusmillError(
                f"--parallel tensor can split {able}, and this model is a {config.model_type}. "
                "Use --parallel fsdp or ddp."
            )
        # Each group of query heads needs its key and value head on the same rank.
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        if heads % world_size:
            what = "attention" if heads == config.num_attention_heads else "key and value"
            divisors = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
            raise CorpusmillError(
                f"--parallel tensor gives every rank whole heads, and this model's {heads} {what} "
                f"heads do not divide among {world_size} ranks. Choose the number of ranks from "
                f"{divisors}, or use --parallel fsdp."
            )

    def _distribute(self, model: Any, device: torch.device) -> None:
        for sublayer in family_of(model.config).shard_sublayers(model, self.ranks.world_size):
            self._shard_sublayer(sublayer)
        embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
        for parameter in (embedding.weight, *output.parameters()):
            self._shard(parameter, dim=0)
        output.vocab_shard = VocabShard(range(*embedding.weight.shard_spec.ranges[0]), self._group)
        embedding.forward = partial(_sharded_embedding, embedding, output.vocab_shard)
        move_model(model, device)

    def _shard(self, parameter: Any, dim: int, fused: int = 1) -> None:
        rank, world_size = self.ranks.rank, self.ranks.world_size
        parameter.shard_spec = ShardSpec.even(parameter.shape, dim, rank, world_size, fused)

    def _shard_sublayer(self, sublayer: Sublayer) -> None:
        # GPT-2's `Conv1D` is a linear layer that stores its matrix transposed.
        is_conv1d = not isinstance(sublayer.output_projection, nn.Linear)
        output_dim, input_dim = (1, 0) if is_conv1d else (0, 1)
        for projection in sublayer.input_projections:
            self._shard(projection.weight, output_dim, sublayer.fused)
            if projection.bias is not None:
                self._shard(projection.bias, 0, sublayer.fused)
            if is_conv1d:
                projection.nf = projection.weight.shard_spec.local_shape[output_dim]
        self._shard(sublayer.output_projection.weight, input_dim)
        hooks = _SublayerHooks(sublayer, self._group, self.ranks.rank)
        sublayer.module.register_forward_pre_hook(hooks.before_forward, with_kwargs=True)
        sublayer.output_projection.forward = hooks.project_output

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Average the gradients that are not sharded, which differ only by a GPU's rounding."""
        replicated = [
            p.grad for p in parameters if p.grad is not None and not hasattr(p, "shard_spec")
        ]
        self._all_reduce(replicated)
        for gradient in replicated:
            gradient /= self.ranks.world_size


class _SublayerHooks:
    """Communicates at the two ends of a sharded sublayer.

    Outside a sublayer all ranks must draw the same dropout masks, and inside it different ones.
    So each rank switches to a seed of its own on the way in, and to a common one on the way out.
    """

    def __init__(self, sublayer: Sublayer, group: Any, rank: int) -> None:
        self._projection = sublayer.output_projection
        self._has_dropout = sublayer.dropout > 0
        self._group = group
        self._rank = rank
        self._common_seed = 0

    def before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self._has_dropout:
            self._common_seed = int(torch.randint(1 << 62, ()))
            torch.manual_seed(seed_of(self._common_seed, self._rank))
        if args:
            return (_copy_to_ranks(args[0], self._group), *args[1:]), kwargs
        hidden = _copy_to_ranks(kwargs["hidden_states"], self._group)
        return args, kwargs | {"hidden_states": hidden}

    def project_output(self, hidden: Tensor) -> Tensor:
        """Apply the output projection, and add its bias once, after the sum over the ranks."""
        if self._has_dropout:
            torch.manual_seed(self._common_seed)
        projection = self._projection
        matrix = projection.weight if isinstance(projection, nn.Linear) else projection.weight.T
        total: Tensor = _sum_over_ranks(functional.linear(hidden, matrix), self._group)
        return total if projection.bias is None else total + projection.bias


def _sharded_embedding(embedding: nn.Embedding, shard: VocabShard, ids: Tensor) -> Tensor:
    """Look up the ids that this rank holds. The other ranks fill in the rest, through the sum."""
    is_local, local_ids = shard.locate(ids)
    pad_id = embedding.padding_idx
    local_pad_id = pad_id - shard.ids.start if pad_id is not None and pad_id in shard.ids else None
    vectors = functional.embedding(local_ids, embedding.weight, local_pad_id) * is_local[..., None]
    total: Tensor = _sum_over_ranks(vectors, shard.group)
    return total


def _all_reduced(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _CopyToRanks(torch.autograd.Function):
    """Megatron's f: it passes its input on, and sums the gradient over the ranks."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _all_reduced(grad_output, ctx.group), None


class _SumOverRanks(torch.autograd.Function):
    """Megatron's g: it sums its input over the ranks, and passes the gradient on."""

    @staticmethod
    def forward(ctx: Any, partial_sum: Tensor, group: Any) -> Tensor:
        return _all_reduced(partial_sum, group)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output, None


_copy_to_ranks: Any = _CopyToRanks.apply
_sum_over_ranks: Any = _SumOverRanks.apply
