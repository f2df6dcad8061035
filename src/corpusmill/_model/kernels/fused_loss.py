"""The cross-entropy with few passes over the logits, and with matrices of well-aligned sizes.

The plain loss copies each slice of logits to fp32 and goes over it eight times. Here they stay in
the run's precision, and one kernel does the softmax. The vocabulary is padded in here only.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from corpusmill._model.forward import LossWithGradients

# Tensor cores want sizes that this divides, and a CPU generates code for every new size.
ALIGNMENT = 64

Softmax = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def softmax_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's loss in fp32, and its gradient by the logits. `targets` is a column."""
    probabilities = logits.softmax(1)
    # The target's own probability may have been rounded to 0, but the highest one has not.
    highest = probabilities.amax(1, keepdim=True).float()
    losses = logits.amax(1, keepdim=True) - highest.log() - logits.gather(1, targets)
    return losses, probabilities.scatter_(1, targets, (-losses).expm1().to(logits.dtype))


def _softmax_gradient_in_fp32(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """This is the same for a compiler, which keeps the fp32 numbers in registers."""
    wide = logits.float()
    log_sum = wide.logsumexp(1, keepdim=True)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    gradient = (wide - log_sum).exp() - is_target.float()
    return log_sum - wide.gather(1, targets), gradient.to(logits.dtype)


@cache
def compiled_softmax_gradient(compile: Callable[[Softmax], Softmax]) -> Softmax:
    compiled = compile(_softmax_gradient_in_fp32)

    def for_any_number_of_rows(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        # A view would make the compiled code depend on the size of what it is a view of.
        logits, targets = logits.detach(), targets.clone()
        for tensor in (logits, targets):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)  # noqa: SLF001
        return compiled(logits, targets)

    return for_any_number_of_rows


class FusedCrossEntropy(LossWithGradients):
    """`hidden` has a multiple of `ALIGNMENT` rows, and those beyond the targets do not count."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        dtype: torch.dtype,
        slice_size: int,
        softmax: Softmax,
    ) -> Tensor:
        vocab_size, count = len(weight), len(targets)
        padding = -vocab_size % ALIGNMENT
        inputs = hidden.to(dtype)
        matrix = inputs.new_empty(vocab_size + padding, weight.shape[1])
        matrix[:vocab_size], matrix[vocab_size:] = weight, 0
        offset = None if bias is None else functional.pad(bias.to(dtype), (0, padding))
        targets = functional.pad(targets, (0, len(hidden) - count))[:, None]

        loss = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight) if weight.requires_grad else None
        grad_bias = None if bias is None else torch.zeros_like(bias)
        for start in range(0, len(hidden), slice_size):
            rows = slice(start, start + slice_size)
            logits = functional.linear(inputs[rows], matrix, offset)
            logits[:, vocab_size:] = -torch.inf
            losses, grad_logits = softmax(logits, targets[rows])
            del logits
            loss += losses[: count - start].sum()
            grad_logits[count - start :] = 0
            grad_hidden[rows] = grad_logits @ matrix
            if grad_weight is not None:
                grad_weight += (grad_logits.T @ inputs[rows])[:vocab_size]
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)[:vocab_size]
            del grad_logits
        ctx.gradients = grad_hidden, grad_weight, grad_bias
        return loss
