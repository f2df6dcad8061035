"""Sampled softmax: in training, a target competes with a sample of the vocabulary.

A small model spends more on its logits than on its layers. So each step draws candidates: all the
common tokens, and the rarer ones by chance. Each logit is lowered by the log of that chance, which
leaves the best model the same as under the whole softmax (Bengio and Senecal, 2008).

All rows of a step share the candidates, so the gradient does not depend on ranks or micro-batches.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from corpusmill._model.families import Batch, family_of
from corpusmill._model.forward import (
    LossWithGradients,
    dtype_of_products,
    target_hidden_states,
    tokens_per_slice,
    without_autocast,
)
from corpusmill._model.kernels.fused_loss import ALIGNMENT

SCORED_IDS = "scored_ids"  # A batch with these, the candidates and then the targets, is sampled.
_FLATTENING = 0.75  # A token's chance grows with this power of its count, as in word2vec.


class Candidates:
    """Draws the tokens that a step's targets compete with."""

    def __init__(self, token_counts: Tensor, columns: int) -> None:
        """Of the logits' `columns`, the first stays empty."""
        self._count = columns - 1
        self.chances = _chances((token_counts.double() + 1) ** _FLATTENING, self._count)
        self.draw(0)

    def draw(self, seed: int) -> None:
        """Lay the chances end to end in a random order, and take the token at every whole step."""
        generator = torch.Generator().manual_seed(seed)
        order = torch.randperm(len(self.chances), generator=generator)
        points = torch.arange(self._count) + torch.rand((), generator=generator).double()
        places = torch.searchsorted(self.chances[order].cumsum(0), points, right=True)
        self._ids = functional.pad(order[places.clamp(max=len(order) - 1)], (1, 0))
        self._columns = torch.zeros_like(order)
        self._columns[self._ids[1:]] = torch.arange(1, len(self._ids))

    def inputs(self, targets: Tensor) -> Batch:
        """Return what `sampled_cross_entropy_sum` needs beside the usual batch."""
        targets = functional.pad(targets, (0, -len(targets) % ALIGNMENT))
        ids = torch.cat([self._ids, targets])
        return {
            SCORED_IDS: ids,
            "log_chances": self.chances[ids].log().float(),
            "repeated_columns": self._columns[targets],  # A target is no rival of itself.
        }


def _chances(weights: Tensor, total: int) -> Tensor:
    """Scale the weights so that they add up to `total`, with none above 1."""
    falling = weights.sort(descending=True).values
    rests = falling.flip(0).cumsum(0).flip(0)
    # Entry n is the factor for the rest, if the n heaviest are certain.
    factors = (total - torch.arange(total)) / rests[:total]
    return (weights * factors.max()).clamp(max=1)


def sampled_cross_entropy_sum(model: Any, batch: Batch) -> Tensor:
    """Run the model. The result has the sampled gradient, and estimates the whole softmax's sum."""
    output, indices = model.get_output_embeddings(), batch["target_indices"]
    ids, log_chances, repeated = (
        batch[name] for name in (SCORED_IDS, "log_chances", "repeated_columns")
    )
    transform = family_of(model.config).head_transform(model)
    assert transform
    padded = functional.pad(indices, (0, len(repeated) - len(indices)))
    hidden = transform(target_hidden_states(model, batch | {"target_indices": padded}, False))
    hidden, dtype = hidden.float(), dtype_of_products(output.weight)
    with without_autocast(hidden.device):
        vectors = output.weight.index_select(0, ids)
        offsets = -log_chances
        if output.bias is not None:
            offsets = offsets + output.bias.index_select(0, ids)
        sizes = [len(ids) - len(repeated), len(repeated)]
        (matrix, own_vectors), (bias, own_offsets) = (
            torch.split(x, sizes) for x in (vectors, offsets)
        )
        own_logits = (hidden * own_vectors).sum(1) + own_offsets
        of_targets = log_chances[len(matrix) :][: len(indices)]
        loss: Tensor = _SampledCrossEntropy.apply(  # type: ignore[no-untyped-call]
            hidden, matrix, bias, own_logits, repeated, of_targets, dtype
        )
    return loss


class _SampledCrossEntropy(LossWithGradients):
    """`log_chances` are those of the targets. The rows beyond them do not count."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        own_logits: Tensor,
        repeated: Tensor,
        log_chances: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:
        inputs, matrix, offset = (x.to(dtype) for x in (hidden, weight, bias))
        # In fp16 the summed gradient of more tokens might overflow.
        size = tokens_per_slice(hidden.device) * (1 if dtype == torch.float16 else 2)
        count = len(log_chances)
        log_sums, grad_hidden = torch.empty_like(own_logits), torch.empty_like(hidden)
        grad_weight, grad_bias = torch.zeros_like(weight), torch.zeros_like(bias)
        missed = torch.empty_like(own_logits)  # This is the probability of all but the target.
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = functional.linear(inputs[rows], matrix, offset)
            logits[:, 0] = -torch.inf
            shares = logits.scatter_(1, repeated[rows, None], -torch.inf).softmax(1)
            log_sums[rows] = logits.amax(1) - shares.amax(1).float().log()
            del logits
            missed[rows] = (log_sums[rows] - own_logits[rows]).sigmoid()
            missed[count:] = 0
            # The logits' gradient is `missed` times `shares`. Scaling the small factors is cheaper.
            scale = missed[rows, None]
            grad_hidden[rows] = (shares @ matrix) * scale
            grad_weight += shares.T @ (inputs[rows] * scale).to(dtype)
            grad_bias += (scale.T.to(dtype) @ shares)[0]
        ctx.gradients = grad_hidden, grad_weight, grad_bias, -missed
        # Without its correction, a target stands against an estimate of the whole vocabulary.
        return functional.softplus((log_sums - own_logits)[:count] - log_chances).sum()
