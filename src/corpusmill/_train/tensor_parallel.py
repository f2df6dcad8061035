"""Tensor parallelism: every rank computes all rows, with its share of each matrix.

A block's first matrices are split by their outputs (whole heads, in attention) and its last by its
inputs, so that a block costs one sum over the ranks each way (Shoeybi et al., Megatron-LM). The
embeddings and the output matrix are split by tokens.

The parts are plain tensors in the model's own layout. torch's `parallelize_module` has no place for
GPT-2's fused and transposed matrices, and its tensors do not mix with others in fused AdamW.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._train.families import FAMILIES, Block, family_of
from corpusmill._train.loss import Tokens
from corpusmill._train.shards import Cut, move
from corpusmill._train.strategies import Strategy


def _summed(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Enter(torch.autograd.Function):
    """From what all ranks have to what each computes alone."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        return _summed(slope, ctx.group), None


class _Leave(torch.autograd.Function):
    """And back."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, group: Any) -> Tensor:
        return _summed(share, group)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        return slope, None


_enter: Any = _Enter.apply
_leave: Any = _Leave.apply


class TensorParallel(Strategy):
    name, splits_weights = "tensor", True

    def check(self, config: Any) -> None:
        count = self.ranks.count
        if not family_of(config).splits:
            able = ", ".join(name for name, family in FAMILIES.items() if family.splits)
            raise CorpusmillError(
                f"--parallel tensor can split {able}, and this model is a {config.model_type}. "
                "Use --parallel fsdp or ddp."
            )
        # Each group of query heads needs its key and value head on the same rank.
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        if heads % count:
            what = "attention" if heads == config.num_attention_heads else "key and value"
            fitting = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
            raise CorpusmillError(
                f"--parallel tensor gives every rank whole heads, and this model's {heads} {what} "
                f"heads do not divide among {count} ranks. Choose the number of ranks from "
                f"{fitting}, or use --parallel fsdp."
            )

    def _place(self, model: Any, device: torch.device) -> None:
        for block in family_of(model.config).blocks(model, self.ranks.count):
            self._split(block)
        table, output = model.get_input_embeddings(), model.get_output_embeddings()
        for parameter in (table.weight, *output.parameters()):
            self._cut(parameter, 0)
        output.tokens = Tokens(range(*table.weight.cut.spans[0]), self._group)
        table.forward = partial(_look_up, table, output.tokens)
        move(model, device)

    def _cut(self, parameter: Any, dim: int, fused: int = 1) -> None:
        parameter.cut = Cut.even(parameter.shape, dim, self.ranks.rank, self.ranks.count, fused)

    def _split(self, block: Block) -> None:
        outputs = 0 if isinstance(block.last, nn.Linear) else 1  # GPT-2 stores them transposed
        for layer in block.first:
            self._cut(layer.weight, outputs, block.fused)
            if layer.bias is not None:
                self._cut(layer.bias, 0, block.fused)
            if outputs:
                layer.nf = layer.weight.cut.held_shape[1]
        self._cut(block.last.weight, 1 - outputs)
        seam = _Seam(block, self._group, self.ranks.rank)
        block.entry.register_forward_pre_hook(seam.enter, with_kwargs=True)
        block.last.forward = seam.leave

    def combine(self, parameters: list[nn.Parameter]) -> None:
        """What is not split has one gradient everywhere, but for a GPU's order of rounding."""
        common = [p.grad for p in parameters if p.grad is not None and not hasattr(p, "cut")]
        self._sum(common)
        for gradient in common:
            gradient /= self.ranks.count


class _Seam:
    """The two ends of a block."""

    def __init__(self, block: Block, group: Any, rank: int) -> None:
        self._last, self._group, self._rank = block.last, group, rank
        self._has_dropout = block.dropout > 0
        self._seed = 0

    def enter(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        if self._has_dropout:  # outside a block all ranks must draw alike, and inside it not
            self._seed = int(torch.randint(1 << 62, ()))
            torch.manual_seed(seed_of(self._seed, self._rank))
        if args:
            return (_enter(args[0], self._group), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": _enter(kwargs["hidden_states"], self._group)}

    def leave(self, hidden: Tensor) -> Tensor:
        if self._has_dropout:
            torch.manual_seed(self._seed)
        last = self._last
        matrix = last.weight if isinstance(last, nn.Linear) else last.weight.T
        total: Tensor = _leave(functional.linear(hidden, matrix), self._group)
        return total if last.bias is None else total + last.bias


def _look_up(table: nn.Embedding, tokens: Tokens, ids: Tensor) -> Tensor:
    own, places = tokens.find(ids)
    pad = table.padding_idx
    pad = pad - tokens.ids.start if pad is not None and pad in tokens.ids else None
    found: Tensor = _leave(
        functional.embedding(places, table.weight, pad) * own[..., None], tokens.group
    )
    return found
