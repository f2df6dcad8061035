"""The loss, summed over targets. The output matrix runs only where there is one, in chunks.

With a vocabulary of 50,000 the logits of a batch are larger than all other activations of a small
model together. Here they exist for a few hundred tokens at a time.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from corpusmill._rows.masking import IGNORED
from corpusmill._train.families import Batch, Family

_CPU_CHUNK, _GPU_CHUNK = 256, 2048


def chunk_size(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK


def targets_of(labels: Tensor, family: Family) -> Tensor:
    """What each position is to predict."""
    if family.objective == "mlm":
        return labels
    return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


class Tokens(NamedTuple):
    """One rank's share of a vocabulary that is split."""

    ids: range
    group: Any

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each is here, and where. Those that are not point at the first."""
        own = (ids >= self.ids.start) & (ids < self.ids.stop)
        return own, (ids - self.ids.start) * own


def _over(tokens: Tokens | None, tensor: Tensor, how: Any = dist.ReduceOp.SUM) -> Tensor:
    """Over the whole vocabulary."""
    if tokens:
        dist.all_reduce(tensor, how, tokens.group)
    return tensor


class _ChunkedLoss(torch.autograd.Function):
    """Works out the gradients on the way forward, so that no logits are kept or computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        tokens: Tokens | None,
        learn: bool,
    ) -> Tensor:
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        with torch.autocast(kind, enabled=False):
            inputs, matrix = hidden.to(dtype), weight.to(dtype)
            loss = hidden.new_zeros((), dtype=torch.float32)
            d_hidden = torch.empty_like(hidden)
            d_weight = torch.zeros_like(weight) if learn else None
            d_bias = torch.zeros_like(bias) if learn and bias is not None else None
            size = min(chunk_size(hidden.device), max(len(hidden), 1))
            # One buffer for all chunks: fresh memory this large costs page faults every time.
            buffer = inputs.new_empty(size, len(weight))
            own, targets = tokens.find(targets) if tokens else (torch.ones_like(targets), targets)
            for at in range(0, len(hidden), size):
                part, wanted = inputs[at : at + size], targets[at : at + size, None]
                is_here = own[at : at + size, None].float()
                logits = torch.mm(part, matrix.T, out=buffer[: len(part)]).float()
                if bias is not None:
                    logits += bias
                logits -= _over(tokens, logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
                right = logits.gather(1, wanted) * is_here
                right, total = _over(
                    tokens, torch.stack([right, logits.exp_().sum(1, keepdim=True)])
                )
                loss += (total.log() - right).sum()
                if d_weight is None:
                    continue
                slope = logits.div_(total).scatter_add_(1, wanted, -is_here)
                if d_bias is not None:
                    d_bias += slope.sum(0)
                if dtype == d_weight.dtype:
                    d_weight.addmm_(slope.T, part)
                else:
                    slope = buffer[: len(part)].copy_(slope)
                    d_weight += slope.T @ part
                d_hidden[at : at + size] = slope @ matrix
        ctx.gradients = (_over(tokens, d_hidden) if learn else None, d_weight, d_bias)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if g is None else g.mul_(scale) for g in gradients), None, None, None)


def loss_sum(model: Any, family: Family, batch: Batch) -> Tensor:
    """A batch for a device that compiles brings its `places` and `targets`, padded to one size."""
    if is_fixed := "places" in batch:
        places, targets = batch["places"], batch["targets"]
    else:
        targets = targets_of(batch["labels"], family).flatten()
        targets = targets[places := (targets != IGNORED).nonzero().squeeze(1)]
    inputs = (family.fixed_inputs if is_fixed else family.inputs)(batch, model.config)
    if (head := family.head(model)) is None:
        logits = model(**inputs).logits.flatten(0, 1).index_select(0, places)
        return functional.cross_entropy(logits.float(), targets, reduction="sum")
    hidden = model.base_model(**inputs).last_hidden_state.flatten(0, 1).index_select(0, places)
    output, apply = model.get_output_embeddings(), _ChunkedLoss.apply
    if is_fixed:  # a compiler lays out its own buffers, and would only unroll the chunks
        return functional.cross_entropy(output(head(hidden)).float(), targets, reduction="sum")
    tokens, learn = getattr(output, "tokens", None), torch.is_grad_enabled()
    loss: Tensor = apply(  # type: ignore[no-untyped-call]
        head(hidden).float(), output.weight, output.bias, targets, tokens, learn
    )
    return loss
