"""How much memory training needs on a device, and the largest micro-batch that fits there."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.units import format_size
from corpusmill._device.devices import is_out_of_memory
from corpusmill._model.families import family_of
from corpusmill._model.forward import autocast, kernels_of, to_device, tokens_per_slice
from corpusmill._model.kernels.attention import ATTENTIONS
from corpusmill._parallel.ranks import is_connection_error
from corpusmill._parallel.shards import to_local
from corpusmill._parallel.strategy import Strategy
from corpusmill._train.autotune.workload import Workload
from corpusmill._train.micro_batches import even_micro_batch_size
from corpusmill._train.optimizers import total_state_bytes

_CPU_TOKENS = 2048  # A CPU is no faster with more tokens than this at once.
_CPU_TOKENS_TO_COMPARE = 4096  # More would spare second passes, for gigabytes of activations.
_BACKWARD_HEADROOM = 1.5  # The backward pass holds more than the activations that were saved.
USE_LESS = (
    "Choose a smaller --size or --seq-len, or split the model over devices (--parallel fsdp). "
    "With --init, --lora 16 needs far less."
)


class MemoryEstimate(NamedTuple):
    """The bytes that training needs on one device."""

    fixed: int
    per_row: int
    per_checkpointed_row: int  # This holds with activation checkpointing.

    def total(self, rows: int, checkpoints: bool) -> int:
        return self.fixed + rows * (self.per_checkpointed_row if checkpoints else self.per_row)


def estimate_memory(
    model: Any, workload: Workload, strategy: Strategy, precision: str
) -> MemoryEstimate:
    """Work out what training needs. Trying would not do: a CPU out of memory raises no error."""
    width = model.get_input_embeddings().weight.shape[1]
    weights = sum(to_local(p).nbytes for p in model.parameters())
    frozen = 0
    if workload.has_frozen_matrices:
        frozen = sum(p.nbytes for p in model.parameters() if not p.requires_grad)
    weights -= frozen
    fixed = (
        frozen
        + int(2.5 * weights)  # That covers the weights, their gradients and a half-precision copy.
        + total_state_bytes(model, workload.optimizer, lambda p: to_local(p).numel())
        + strategy.exchange_bytes(weights)
    )
    if workload.target_share is not None:
        output = model.get_output_embeddings().weight
        vocab_size, width = output.shape
        # The loss keeps its own gradient of the output matrix, or only a half-precision copy.
        fixed += (8 if output.requires_grad else 2) * output.numel()
        # It holds a slice's logits twice, and twice more for the gradient of a cap.
        copies = 4 if family_of(model.config).logit_cap(model.config) else 2
        fixed += 4 * copies * tokens_per_slice(output.device) * vocab_size
    activations = _measure_activations(model, workload, strategy, precision)
    # Activation checkpointing keeps only each layer's input, and the activations of two layers.
    layers = max(getattr(model.config, "num_hidden_layers", 1), 1)
    layer_inputs = 4 * layers * workload.seq_len * width
    checkpointed = min(activations, 2 * activations // layers + layer_inputs)
    per_row, per_checkpointed_row = (
        int(saved * _BACKWARD_HEADROOM) + _unsaved_bytes(model, workload)
        for saved in (activations, checkpointed)
    )
    return MemoryEstimate(fixed, per_row, per_checkpointed_row)


def _unsaved_bytes(model: Any, workload: Workload) -> int:
    """Return what a row needs only for a moment, where that is more than the headroom allows."""
    family, total = family_of(model.config), 0
    if not ATTENTIONS.keys() & kernels_of(model).names:
        total += family.stock_attention_bytes(model.config, workload.seq_len)
    if workload.target_share is not None and family.head_transform(model) is None:
        # A head that is not known gives all its logits at once.
        total += 8 * workload.seq_len * len(model.get_output_embeddings().weight)
    return total


def _measure_activations(model: Any, workload: Workload, strategy: Strategy, precision: str) -> int:
    """Count the bytes that one row's forward pass would save, without saving them."""
    device = next(model.parameters()).device
    objective = workload.objective(strategy.needs_static_shapes)
    prepared = next(
        objective.make_inputs(objective.example_row(model.config.get_text_config().vocab_size // 2))
    )
    row = to_device(model, prepared, device)
    weight_shapes = {shape for p in model.parameters() for shape in (p.shape, p.shape[::-1])}
    total = 0

    def count_and_discard(tensor: Tensor) -> None:
        nonlocal total
        is_weight = tensor.shape in weight_shapes and tensor.dim() <= 2 and not _is_computed(tensor)
        if not is_weight:  # A view may be smaller than its storage, and a broadcast one larger.
            total += min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())

    counting = torch.autograd.graph.saved_tensors_hooks(count_and_discard, lambda saved: saved)
    try:
        with counting, autocast(device, precision):
            strategy.forward(lambda: objective.loss(model, row))
    except (RuntimeError, ValueError, IndexError) as error:
        if is_connection_error(error):
            raise
        message = (
            f"The model cannot compute one row of {workload.seq_len:,} tokens "
            f"({first_line(error)}). Check its configuration, or lower --seq-len."
        )
        if is_out_of_memory(error):  # Any other error strikes all ranks alike.
            raise strategy.ranks.local_error(message) from error
        raise CorpusmillError(message) from error
    return total


def _is_computed(tensor: Tensor) -> bool:
    """Tell an activation from a weight of its shape, which has at most been cast and transposed."""
    node = tensor.grad_fn
    while node and node.name() in ("ToCopyBackward0", "TBackward0"):
        node = node.next_functions[0][0]
    return bool(node and node.next_functions)


def choose_micro_batch(
    memory: MemoryEstimate,
    free: int,
    rows: int,
    seq_len: int,
    device: torch.device,
    can_checkpoint: bool,
    compares_rows: bool = False,
) -> tuple[int, bool]:
    """Return how many rows to compute at once, and whether to use activation checkpointing."""
    tokens = _CPU_TOKENS_TO_COMPARE if compares_rows else _CPU_TOKENS
    limit = min(rows, max(1, tokens // seq_len)) if device.type == "cpu" else rows
    for checkpoints in (False, True) if can_checkpoint else (False,):
        fitting = [size for size in range(1, limit + 1) if memory.total(size, checkpoints) <= free]
        if fitting:
            return even_micro_batch_size(rows, max(fitting)), checkpoints
    raise CorpusmillError(
        f"Training needs about {format_size(memory.total(1, can_checkpoint))} of memory for one "
        f"row, and {format_size(free)} are free on {device}. {USE_LESS}"
    )
