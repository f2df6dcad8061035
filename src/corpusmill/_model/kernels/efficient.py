"""CUDA's memory-efficient attention for sequences of varying length, as an operator of our own.

torch's operator cannot be compiled: the function that gives the shapes of its backward pass has the
wrong signature. Ours calls the same kernels, and tells the compiler the shapes itself.
"""

from typing import Any

import torch
from torch import Tensor

_LOG_SUM_ALIGNMENT = 32


@torch.library.custom_op("corpusmill::efficient_attention", mutates_args=())
def efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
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


@efficient_attention.register_fake
def _shapes(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, longest: int, *_: Any
) -> tuple[Tensor, Tensor]:
    shape = offsets.shape[0] - 1, query.shape[2], longest + -longest % _LOG_SUM_ALIGNMENT
    return query.new_empty(query.shape), query.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("corpusmill::efficient_attention_backward", mutates_args=())
def _gradients(
    grad: Tensor, saved: list[Tensor], longest: int, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, offsets, attended, log_sums = saved
    no_seed = offsets.new_empty((), dtype=torch.long)  # Only dropout reads it.
    grad_query, grad_key, grad_value, _ = torch.ops.aten._efficient_attention_backward(  # noqa: SLF001
        *(grad, query, key, value, None, attended, offsets, offsets, longest, longest, log_sums),
        dropout_p=0.0,
        philox_seed=no_seed,
        philox_offset=no_seed,
        custom_mask_type=int(is_causal),
        bias_requires_grad=False,
        scale=scale,
    )
    return grad_query, grad_key, grad_value


@_gradients.register_fake
def _shapes_of_gradients(grad: Tensor, saved: list[Tensor], *_: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in saved[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.options = inputs[4:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, list(ctx.saved_tensors), *ctx.options), None, None, None, None


efficient_attention.register_autograd(_backward, setup_context=_save)
