"""Attention within the pieces of packed rows, with no mask of row length by row length.

All rows of a micro-batch are taken as one sequence, in which each piece of a document, and each
stretch of padding, attends only to itself. Queries, keys and values are (token, head, channel).
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

FLASH, EFFICIENT = "flash-attention", "efficient-attention"
PIECEWISE, BLOCKWISE = "piecewise-attention", "blockwise-attention"

_LOG_SUM_ALIGNMENT, _WORKSPACE_ALIGNMENT = 32, 64
# The efficient kernel's workspace is kept to so many fp32 copies of the queries. A trial's rows
# have more pieces than that, so that it checks the groups too.
_WORKSPACE_COPIES = 3
_BLOCKS_TO_FILL_A_GPU = 1024
_LEAST_BLOCK, _QUERY_BLOCK = 32, 256
_KEY_STEP = 128  # A CPU generates code for every new size, so there are to be few sizes.
_MOST_KEPT_SCORES = 1024  # With more keys than this for a query, memory matters more than speed.


class Pieces(NamedTuple):
    """Where the pieces lie. With positions 0 1 2 0 1 and then three tokens of padding:

    numbers    1 1 1 2 2 3 3 3
    offsets    0 3 5 8
    """

    numbers: Tensor
    offsets: Tensor
    offsets_on_host: Tensor
    longest: int  # No piece is longer than this. It is the row length, so that it never changes.


class Pattern(NamedTuple):
    """What a layer asks of attention."""

    is_causal: bool
    reach: int | None  # A token sees others at most this far away, or with None its whole piece.
    scale: float | None
    dropout: float


Attention = Callable[[Tensor, Tensor, Tensor, Pieces, Pattern], Tensor]


def find_pieces(positions: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the numbers and offsets of `Pieces`. Do this on the host, since it reads values."""
    is_text = mask.bool()
    is_first = torch.where(is_text, positions == 0, is_text.roll(1, dims=1))
    is_first[:, 0] = True
    is_first = is_first.flatten()
    offsets = functional.pad(is_first.nonzero()[:, 0], (0, 1), value=len(is_first))
    return is_first.cumsum(0, dtype=torch.int32), offsets.int()


def flash(query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, pattern: Pattern) -> Tensor:
    """FlashAttention for sequences of varying length, which needs half precision and sm80.

    `varlen_attn` calls the same operator, but without dropout, and its arguments vary by release.
    """
    reach = pattern.reach
    outputs = torch.ops.aten._flash_attention_forward(  # noqa: SLF001
        *(query, key, value, pieces.offsets, pieces.offsets, pieces.longest, pieces.longest),
        dropout_p=pattern.dropout,
        is_causal=pattern.is_causal,
        return_debug_mask=False,
        scale=pattern.scale,
        window_size_left=reach,
        window_size_right=0 if reach is not None and pattern.is_causal else reach,
    )
    attended: Tensor = outputs[0]
    return attended


def efficient(
    query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, pattern: Pattern
) -> Tensor:
    """The memory-efficient kernel, which a T4 has too."""
    if pattern.reach is not None:
        return blockwise(query, key, value, pieces, pattern)
    assert not pattern.dropout
    attended: Tensor = _efficient_operator(
        *(query[None], key[None], value[None], pieces.offsets, pieces.offsets_on_host),
        *(pieces.longest, pattern.is_causal, pattern.scale),
    )[0]
    return attended.squeeze(0)


def piecewise(
    query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, pattern: Pattern
) -> Tensor:
    """Each block of a row's queries gets the keys of the pieces that it touches.

    This suits a CPU, which loses nothing by reading where those lie.
    """
    if pattern.reach is not None:
        return blockwise(query, key, value, pieces, pattern)
    length = pieces.longest
    numbers = pieces.numbers.view(-1, length)
    query, key, value = (x.reshape(-1, length, *x.shape[1:]) for x in (query, key, value))
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    attended = []
    for index, queries in enumerate(torch.split(query, _QUERY_BLOCK, 1)):
        own = slice(index * _QUERY_BLOCK, (index + 1) * _QUERY_BLOCK)
        allowed = numbers[:, own, None] == numbers[:, None]
        if pattern.is_causal:
            allowed = allowed.tril(own.start)
        first, last = allowed.flatten(0, 1).any(0).nonzero()[[0, -1], 0].tolist()
        seen = slice(first - first % _KEY_STEP, last - last % _KEY_STEP + _KEY_STEP)
        bias = _bias(allowed[:, :, seen], query)
        keys, values = key[:, :, seen], value[:, :, seen]
        block = attend_in_blocks(
            queries.transpose(1, 2), keys, values, bias, pattern.scale, pattern.dropout
        )
        attended.append(block.transpose(1, 2))
    return torch.cat(attended, 1).flatten(0, 1)


def blockwise(
    query: Tensor, key: Tensor, value: Tensor, pieces: Pieces, pattern: Pattern
) -> Tensor:
    """A sliding window. Each block of queries gets the blocks of keys that its windows touch."""
    reach = pieces.longest if pattern.reach is None else pattern.reach
    size = max(_LEAST_BLOCK, math.ceil(reach / 2))
    before = math.ceil(reach / size)
    after = 0 if pattern.is_causal else before

    # The padding that fills the last block is a piece of its own, with the number 0.
    numbers = _blocks(pieces.numbers, size)
    indices = torch.arange((before + 1 + after) * size, device=query.device) - before * size
    distance = indices[before * size : (before + 1) * size, None] - indices
    is_near = (distance <= reach) & (distance >= (0 if pattern.is_causal else -reach))
    allowed = (numbers[:, :, None] == _with_neighbours(numbers, before, after)[:, None]) & is_near

    attended = attend_in_blocks(
        _blocks(query, size).transpose(1, 2),
        _with_neighbours(_blocks(key, size), before, after).transpose(1, 2),
        _with_neighbours(_blocks(value, size), before, after).transpose(1, 2),
        _bias(allowed, query),
        pattern.scale,
        pattern.dropout,
    )
    return attended.transpose(1, 2).flatten(0, 1)[: len(query)]


ATTENTIONS: dict[str, Attention] = {
    FLASH: flash,
    EFFICIENT: efficient,
    PIECEWISE: piecewise,
    BLOCKWISE: blockwise,
}


def attend_in_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Do as `scaled_dot_product_attention` does."""
    if query.device.type != "cpu" or key.shape[2] > _MOST_KEPT_SCORES:
        return functional.scaled_dot_product_attention(
            query, key, value, bias, dropout, scale=scale
        )
    # In bf16 on a CPU, the fused kernel takes two to three times as long as these products.
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.contiguous().mT
    return functional.dropout(scores.add_(bias).softmax(-1), dropout) @ value


def _bias(allowed: Tensor, like: Tensor) -> Tensor:
    """Turn booleans of (block, query, key) into what is added to the scores of every head."""
    return torch.where(allowed[:, None], like.new_zeros(()), -math.inf)


def _blocks(tokens: Tensor, size: int) -> Tensor:
    """Turn (token, ...) into (block, token of the block, ...)."""
    if missing := -len(tokens) % size:
        tokens = torch.cat([tokens, tokens.new_zeros(missing, *tokens.shape[1:])])
    return tokens.reshape(-1, size, *tokens.shape[1:])


def _with_neighbours(blocks: Tensor, before: int, after: int) -> Tensor:
    """Lengthen each block by those around it: with one on either side, A B C gives 0AB ABC BC0."""
    joined: Tensor = _WithNeighbours.apply(blocks, before, after)  # type: ignore[no-untyped-call]
    return joined


class _WithNeighbours(torch.autograd.Function):
    """The long blocks overlap in memory. `unfold` does that too, but its backward pass is slow."""

    @staticmethod
    def forward(ctx: Any, blocks: Tensor, before: int, after: int) -> Tensor:
        ctx.before, ctx.after = before, after
        count, size, *rest = blocks.shape
        padded = functional.pad(blocks, (0, 0) * (blocks.dim() - 1) + (before, after)).contiguous()
        return padded.as_strided((count, (before + 1 + after) * size, *rest), padded.stride())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        parts = grad.chunk(ctx.before + 1 + ctx.after, dim=1)
        total = parts[ctx.before].clone()
        for shift, part in enumerate(parts, start=-ctx.before):
            if shift < 0:
                total[:shift] += part[-shift:]
            elif shift > 0:
                total[shift:] += part[:-shift]
        return total, None, None


# torch's memory-efficient operator cannot be compiled: the function that gives the shapes of its
# backward pass has the wrong signature. Ours calls the same kernels, and gives the shapes itself.
@torch.library.custom_op("corpusmill::efficient_attention", mutates_args=())
def _efficient_operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    on_host: Tensor,
    longest: int,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Take (1, token, head, channel). Also return the log of each softmax's sum."""
    attended, log_sums, *_ = torch.ops.aten._efficient_attention_forward(  # noqa: SLF001
        *(query, key, value, None, offsets, offsets, longest, longest),
        dropout_p=0.0,
        custom_mask_type=int(is_causal),
        compute_log_sumexp=True,
        scale=scale,
    )
    return attended, log_sums


@_efficient_operator.register_fake
def _shapes(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    on_host: Tensor,
    longest: int,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    shape = offsets.shape[0] - 1, query.shape[2], longest + -longest % _LOG_SUM_ALIGNMENT
    return query.new_empty(query.shape), query.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("corpusmill::efficient_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor, saved: list[Tensor], is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel gives every piece the workspace that the longest needs.

    That is gigabytes for many sentences beside one long text, so they are taken in groups.
    """
    query, key, value, offsets, on_host, attended, log_sums = saved
    borders, heads = on_host.tolist(), query.shape[2]
    lengths = [stop - start for start, stop in pairwise(borders)]
    room = max(lengths) + -max(lengths) % _WORKSPACE_ALIGNMENT
    size = max(1, _WORKSPACE_COPIES * borders[-1] // room)
    no_seed = offsets.new_empty((), dtype=torch.long)  # Only dropout reads it.
    groups = []
    for first in range(0, len(lengths), size):
        stop = min(first + size, len(lengths))
        tokens, longest = slice(borders[first], borders[stop]), max(lengths[first:stop])
        own = offsets[first : stop + 1] - tokens.start
        # Splitting the keys makes the kernel zero all its workspace, and only few pieces need it.
        is_ample = size < len(lengths) and (stop - first) * heads >= _BLOCKS_TO_FILL_A_GPU
        gradients = torch.ops.aten._efficient_attention_backward(  # noqa: SLF001
            *(x[:, tokens] for x in (grad, query, key, value)),
            *(None, attended[:, tokens], own, own, longest, longest, log_sums[first:stop]),
            dropout_p=0.0,
            philox_seed=no_seed,
            philox_offset=no_seed,
            custom_mask_type=int(is_causal),
            bias_requires_grad=False,
            scale=scale,
            num_splits_key=1 if is_ample else None,
        )
        groups.append(gradients[:3])
    grad_query, grad_key, grad_value = (
        torch.cat(parts, 1) if len(parts) > 1 else parts[0] for parts in zip(*groups, strict=True)
    )
    return grad_query, grad_key, grad_value


@_gradients.register_fake
def _shapes_of_gradients(grad: Tensor, saved: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in saved[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, list(ctx.saved_tensors), *ctx.options), *[None] * 5


_efficient_operator.register_autograd(_backward, setup_context=_save)
