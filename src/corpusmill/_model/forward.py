"""The forward pass of a language model, from a batch on the host to its cross-entropy.

That is computed only where there is a target, and in slices. With a vocabulary of 50,000, the
logits of a batch are larger than all the other activations of a small model together. Here they
exist for a few hundred tokens at a time.

Besides the model's inputs, a batch has `target_indices`, which point into its flattened rows, and
`targets`, the ids to predict there. Both were found on the host, so nothing waits for the device.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from corpusmill._model.families import Batch, family_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
KERNELS_ATTRIBUTE = "kernels_in_use"
ON_HOST = "_on_host"  # What has a name that ends so is not copied to the device.
_CPU_SLICE = 256
_GPU_SLICE = 2048


class ReferenceKernels:
    """Computes a model as `transformers` does. `kernels.switching` puts fast ones in its place."""

    names: tuple[str, ...] = ()

    def prepare(self, batch: Batch) -> Batch:
        """Add what the kernels must know of the rows' values. This runs on the host."""
        return batch

    def torch_settings(self) -> AbstractContextManager[None]:
        return nullcontext()

    def hidden_states(self, model: Any, batch: Batch, static_shapes: bool) -> Tensor:
        """Run the model below its head."""
        inputs = _model_inputs(model, batch, static_shapes)
        hidden: Tensor = model.base_model(**inputs).last_hidden_state
        return hidden

    def target_hidden_states(self, model: Any, batch: Batch, static_shapes: bool) -> Tensor:
        hidden = self.hidden_states(model, batch, static_shapes)
        return hidden.flatten(0, 1).index_select(0, batch["target_indices"])

    def cross_entropy_sum(
        self, model: Any, batch: Batch, transform: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Run the model, and sum its losses. `transform` is its head, up to the output matrix."""
        hidden = transform(target_hidden_states(model, batch, False)).float()
        output, cap = model.get_output_embeddings(), family_of(model.config).logit_cap(model.config)
        loss: Tensor = _SlicedCrossEntropy.apply(  # type: ignore[no-untyped-call]
            *(hidden, output.weight, output.bias, batch["targets"]),
            *(getattr(output, "vocab_shard", None), cap, torch.is_grad_enabled()),
        )
        return loss


_REFERENCE = ReferenceKernels()


def kernels_of(model: Any) -> ReferenceKernels:
    kernels: ReferenceKernels = vars(model).get(KERNELS_ATTRIBUTE, _REFERENCE)
    return kernels


def to_device(model: Any, batch: Batch, device: torch.device) -> Batch:
    """Add what the kernels need, and start the copies without waiting for earlier work to end."""
    batch = kernels_of(model).prepare(batch)
    moving = {name: x for name, x in batch.items() if not name.endswith(ON_HOST)}
    if device.type == "cuda":
        return batch | {n: x.pin_memory().to(device, non_blocking=True) for n, x in moving.items()}
    return batch | {name: x.to(device) for name, x in moving.items()}


@contextmanager
def torch_settings(model: Any, device: torch.device) -> Iterator[None]:
    """Set what is global in torch, around the model's forward and backward passes."""
    with ExitStack() as undo:
        if device.type == "cuda":
            # With a mask, cuDNN gives NaN gradients at some lengths (pytorch#196678).
            cuda: Any = torch.backends.cuda
            undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
            cuda.enable_cudnn_sdp(False)
        undo.enter_context(kernels_of(model).torch_settings())
        yield


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


def tokens_per_slice(device: torch.device) -> int:
    """Return how many tokens have logits at once."""
    return _CPU_SLICE if device.type == "cpu" else _GPU_SLICE


def cross_entropy_sum(model: Any, batch: Batch, static_shapes: bool) -> Tensor:
    """Run the model, and return the sum of its losses over the batch's targets."""
    transform = family_of(model.config).head_transform(model)
    # A compiler lays out its own buffers, and would only unroll the slices.
    if static_shapes or transform is None:
        logits = target_logits(model, batch, static_shapes)
        return functional.cross_entropy(logits, batch["targets"], reduction="sum")
    return kernels_of(model).cross_entropy_sum(model, batch, transform)


def _is_autocast(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def dtype_of_products(weight: Tensor) -> torch.dtype:
    is_autocast = _is_autocast(weight.device)
    return torch.get_autocast_dtype(weight.device.type) if is_autocast else weight.dtype


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if _is_autocast(device) else nullcontext()


def target_logits(model: Any, batch: Batch, static_shapes: bool) -> Tensor:
    """Run the model, and return a row of fp32 logits for each target, all at once."""
    transform = family_of(model.config).head_transform(model)
    if transform is None:
        all_logits: Tensor = model(**_model_inputs(model, batch, static_shapes)).logits
        return all_logits.flatten(0, 1).index_select(0, batch["target_indices"]).float()
    output = model.get_output_embeddings()
    if hasattr(output, "vocab_shard"):
        raise NotImplementedError("Under tensor parallelism no rank has all the logits.")
    return _logits(model, transform(target_hidden_states(model, batch, static_shapes)))


def target_losses(model: Any, batch: Batch) -> Tensor:
    """Run the model, and return each target's loss, for an objective that weights them itself.

    The weights are not known yet, so each slice of logits is computed again in the backward pass.
    """
    transform, targets = family_of(model.config).head_transform(model), batch["targets"]
    if transform is None:
        return functional.cross_entropy(
            target_logits(model, batch, False), targets, reduction="none"
        )

    def losses(hidden: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(_logits(model, hidden), targets, reduction="none")

    hidden = transform(target_hidden_states(model, batch, False))
    size = tokens_per_slice(hidden.device)
    *slices, last = zip(hidden.split(size), targets.split(size), strict=True)  # type: ignore[no-untyped-call]
    recomputed = [checkpoint(losses, *each, use_reentrant=False) for each in slices]
    return torch.cat([*recomputed, losses(*last)])  # The backward pass starts with the last.


def _logits(model: Any, hidden: Tensor) -> Tensor:
    logits: Tensor = model.get_output_embeddings()(hidden).float()
    cap = family_of(model.config).logit_cap(model.config)
    return cap * torch.tanh(logits / cap) if cap else logits


def _model_inputs(model: Any, batch: Batch, static_shapes: bool) -> dict[str, Any]:
    family = family_of(model.config)
    if static_shapes:
        return family.static_inputs(batch, model.config)
    return family.inputs(batch, model.config)


def target_hidden_states(model: Any, batch: Batch, static_shapes: bool) -> Tensor:
    return kernels_of(model).target_hidden_states(model, batch, static_shapes)


class VocabShard(NamedTuple):
    """The token ids whose embeddings one rank holds under tensor parallelism."""

    ids: range
    group: Any

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return whether each id is on this rank, and its row here (0 if it is not)."""
        is_local = (ids >= self.ids.start) & (ids < self.ids.stop)
        return is_local, (ids - self.ids.start) * is_local


def _all_reduce(shard: VocabShard | None, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
    """Reduce over the ranks that share the vocabulary, if it is sharded."""
    if shard:
        dist.all_reduce(tensor, op, shard.group)
    return tensor


class LossWithGradients(torch.autograd.Function):
    """A loss that finds its gradients in the forward pass, so that no logits are kept.

    Its `forward` leaves the gradients of its first inputs in `ctx.gradients`.
    """

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        scaled = [None if grad is None else grad.mul_(grad_loss) for grad in gradients]
        return (*scaled, *[None] * (len(ctx.needs_input_grad) - len(scaled)))


class _SlicedCrossEntropy(LossWithGradients):
    """The plain loss, in fp32.

    The gradient of a token's loss by its logits is the softmax, less 1 at the target:

        logits            1       2       3     The target is the last.
        exp(x - max)   0.135   0.368   1.000    They sum to 1.503, so the loss is log 1.503 = 0.408.
        grad_logits    0.090   0.245  -0.335
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        shard: VocabShard | None,
        cap: float | None,
        needs_grad: bool,
    ) -> Tensor:
        dtype = dtype_of_products(weight)
        with without_autocast(hidden.device):
            inputs, matrix = hidden.to(dtype), weight.to(dtype)
            loss = hidden.new_zeros((), dtype=torch.float32)
            grad_hidden = torch.empty_like(hidden)
            grad_weight = torch.zeros_like(weight) if needs_grad and weight.requires_grad else None
            grad_bias = torch.zeros_like(bias) if needs_grad and bias is not None else None
            if shard:
                is_local, targets = shard.locate(targets)
            else:
                is_local = torch.ones_like(targets)
            size = min(tokens_per_slice(hidden.device), max(len(hidden), 1))
            # All slices share one buffer, since fresh memory this large costs page faults.
            buffer = inputs.new_empty(size, len(weight))

            for start in range(0, len(hidden), size):
                rows = slice(start, start + size)
                part, part_targets = inputs[rows], targets[rows, None]
                has_target = is_local[rows, None].float()
                logits = torch.mm(part, matrix.T, out=buffer[: len(part)]).float()
                if bias is not None:
                    logits += bias
                if cap:
                    grad_of_cap = 1 - logits.div_(cap).tanh_().square()
                    logits *= cap
                logits -= _all_reduce(shard, logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
                target_logit = logits.gather(1, part_targets) * has_target
                exps = logits.exp_()
                exp_sum = exps.sum(1, keepdim=True)
                target_logit, exp_sum = _all_reduce(shard, torch.stack([target_logit, exp_sum]))
                loss += (exp_sum.log() - target_logit).sum()
                if not needs_grad:
                    continue

                grad_logits = exps.div_(exp_sum).scatter_add_(1, part_targets, -has_target)
                if cap:
                    grad_logits *= grad_of_cap
                if grad_bias is not None:
                    grad_bias += grad_logits.sum(0)
                if dtype != grad_logits.dtype:
                    grad_logits = buffer[: len(part)].copy_(grad_logits)
                if grad_weight is not None and dtype == grad_weight.dtype:
                    grad_weight.addmm_(grad_logits.T, part)
                elif grad_weight is not None:
                    grad_weight += grad_logits.T @ part
                grad_hidden[rows] = grad_logits @ matrix
                del logits, exps, grad_logits  # The next slice needs their memory.
        if needs_grad:
            ctx.gradients = _all_reduce(shard, grad_hidden), grad_weight, grad_bias
        return loss
