"""How much memory training needs on a device, and the largest micro-batch that fits there."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.units import format_size
from corpusmill._device.devices import autocast, is_out_of_memory
from corpusmill._model.families import BigBird, family_of
from corpusmill._model.kernels import switching
from corpusmill._model.loss import tokens_per_slice
from corpusmill._parallel.ranks import is_connection_error
from corpusmill._parallel.shards import to_local
from corpusmill._train.micro_batches import even_micro_batch_size
from corpusmill._train.objectives import Loss
from corpusmill._train.optimizers import total_state_bytes
from corpusmill._train.spec import TrainerSpec

_CPU_TOKENS = 2048  # A CPU is no faster with more tokens than this at once.
_BACKWARD_HEADROOM = 1.5  # The backward pass holds more than the activations that were saved.
USE_LESS = (
    "Choose a smaller --size or --seq-len, or split the model over devices (--parallel fsdp). "
    "With --init, --lora 16 needs far less."
)


class MemoryEstimate(NamedTuple):
    """The bytes that training needs on one device."""

    fixed: int
    per_row: int
    per_recomputed_row: int

    def total(self, rows: int, recompute: bool) -> int:
        return self.fixed + rows * (self.per_recomputed_row if recompute else self.per_row)


def estimate_memory(
    model: Any, objective: Loss, spec: TrainerSpec, precision: str
) -> MemoryEstimate:
    """Work out what training needs. Trying would not do: a CPU out of memory raises no error."""
    width = model.get_input_embeddings().weight.shape[1]
    weights = sum(to_local(p).nbytes for p in model.parameters())
    frozen = sum(p.nbytes for p in model.parameters() if spec.recipe.lora and not p.requires_grad)
    weights -= frozen
    fixed = (
        frozen
        + int(2.5 * weights)  # That covers the weights, their gradients and a half-precision copy.
        + total_state_bytes(model, spec.recipe, lambda p: to_local(p).numel())
        + spec.strategy.exchange_bytes(weights)
    )
    if not spec.recipe.task:
        output = model.get_output_embeddings().weight
        vocab_size, width = output.shape
        # The loss keeps its own gradient of the output matrix, or only a half-precision copy.
        fixed += (8 if output.requires_grad else 2) * output.numel()
        fixed += 8 * tokens_per_slice(output.device) * vocab_size  # It holds the logits twice.
    activations = _measure_activations(model, objective, spec, precision)
    # Recomputation keeps only each layer's input, and the activations of two layers.
    layers = max(getattr(model.config, "num_hidden_layers", 1), 1)
    layer_inputs = 4 * layers * spec.recipe.seq_len * width
    recomputed = min(activations, 2 * activations // layers + layer_inputs)
    per_row, per_recomputed_row = (
        int(saved * _BACKWARD_HEADROOM) + _unsaved_bytes(model, spec.recipe.seq_len)
        for saved in (activations, recomputed)
    )
    return MemoryEstimate(fixed, per_row, per_recomputed_row)


def _unsaved_bytes(model: Any, seq_len: int) -> int:
    """The stock BigBird fills in every head's full attention matrix, only to return it."""
    is_bigbird = isinstance(family_of(model.config), BigBird)
    if not is_bigbird or switching.BLOCKWISE in switching.kernels_of(model):
        return 0
    return 4 * int(model.config.num_attention_heads) * seq_len**2


def _measure_activations(model: Any, objective: Loss, spec: TrainerSpec, precision: str) -> int:
    """Count the bytes that one row's forward pass would save, without saving them."""
    device = next(model.parameters()).device
    prepared = next(
        objective.make_inputs(objective.example_row(model.config.get_text_config().vocab_size // 2))
    )
    row = switching.to_device(model, prepared, device)
    weight_shapes = {shape for p in model.parameters() for shape in (p.shape, p.shape[::-1])}
    total = 0

    def count_and_discard(tensor: Tensor) -> None:
        nonlocal total
        is_weight = tensor.shape in weight_shapes and tensor.dim() <= 2
        if not is_weight:  # A view may be smaller than its storage, and a broadcast one larger.
            total += min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())

    counting = torch.autograd.graph.saved_tensors_hooks(count_and_discard, lambda saved: saved)
    try:
        with counting, autocast(device, precision):
            spec.strategy.forward(lambda: objective.loss(model, row))
    except (RuntimeError, ValueError, IndexError) as error:
        if is_connection_error(error):
            raise
        message = (
            f"The model cannot compute one row of {spec.recipe.seq_len:,} tokens "
            f"({first_line(error)}). Check its configuration, or lower --seq-len."
        )
        if is_out_of_memory(error):  # Any other error strikes all ranks alike.
            raise spec.strategy.ranks.local_error(message) from error
        raise CorpusmillError(message) from error
    return total


def choose_micro_batch(
    memory: MemoryEstimate,
    free: int,
    rows: int,
    seq_len: int,
    device: torch.device,
    can_recompute: bool,
) -> tuple[int, bool]:
    """Return how many of a rank's rows to compute at once, and whether to recompute activations."""
    limit = min(rows, max(1, _CPU_TOKENS // seq_len)) if device.type == "cpu" else rows
    for recompute in (False, True) if can_recompute else (False,):
        fitting = [size for size in range(1, limit + 1) if memory.total(size, recompute) <= free]
        if fitting:
            return even_micro_batch_size(rows, max(fitting)), recompute
    raise CorpusmillError(
        f"Training needs about {format_size(memory.total(1, can_recompute))} of memory for one "
        f"row, and {format_size(free)} are free on {device}. {USE_LESS}"
    )
