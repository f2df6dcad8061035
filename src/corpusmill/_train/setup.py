"""Building a trainer on this machine: the model on its device, and a micro-batch that fits."""

import platform
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.units import format_size
from corpusmill._model.building import fresh_model
from corpusmill._model.configs import config_from_dict
from corpusmill._model.loss import tokens_per_slice
from corpusmill._parallel.ranks import is_connection_error
from corpusmill._parallel.shards import move_model, to_local
from corpusmill._train import accelerators
from corpusmill._train.devices import autocast, choose_device, choose_precision, free_memory
from corpusmill._train.micro_batches import MicroBatcher, even_micro_batch_size
from corpusmill._train.objectives import Loss, objective_of
from corpusmill._train.optimizers import total_state_bytes
from corpusmill._train.recipe import Recipe
from corpusmill._train.run import Execution
from corpusmill._train.settings import CallSettings
from corpusmill._train.spec import TrainerSpec
from corpusmill._train.step import Trainer

_CPU_TOKENS = 2048  # A CPU is no faster with more tokens than this at once.
_BACKWARD_HEADROOM = 1.5  # The backward pass holds more than the activations that were saved.
_USE_LESS = (
    "Choose a smaller --size or --seq-len, or split the model over devices (--parallel fsdp)."
)


class MemoryEstimate(NamedTuple):
    """The bytes that training needs on one device."""

    fixed: int
    per_row: int
    per_recomputed_row: int

    def total(self, rows: int, recompute: bool) -> int:
        return self.fixed + rows * (self.per_recomputed_row if recompute else self.per_row)


def build_trainer(
    spec: TrainerSpec, saved: Execution | None, settings: CallSettings, console: Console
) -> tuple[Trainer, int]:
    """Return a trainer, and the bytes that it will need on each device.

    `saved` is how the run was computed so far. It is used again wherever it still fits.
    """
    recipe, strategy, ranks = spec.recipe, spec.strategy, spec.strategy.ranks
    local_ranks = ranks.all_gather(platform.node()).count(platform.node())
    with ranks.independently():
        device = choose_device(settings.device, ranks)
        precision = choose_precision(settings.precision, device, saved)
        free = free_memory(device, settings.device_memory, local_ranks)
    ranks.require_same({"--device": device.type, "--precision": precision})
    free = min(ranks.all_gather(free))
    if accelerators.is_emulated(device):
        console.warn("XLA runs on the CPU here. For a TPU, install libtpu and set PJRT_DEVICE=TPU.")

    objective = objective_of(recipe, accelerators.needs_static_shapes(device))
    model = _build_model(spec, device)
    memory = estimate_memory(model, objective, spec, precision)
    move_model(model, device)
    memory = max(ranks.all_gather(memory, MemoryEstimate))

    can_recompute = bool(model.supports_gradient_checkpointing)
    max_rows = strategy.max_local_rows(recipe.batch_size)
    here = Execution(device.type, precision, 1, False, strategy.name, ranks.world_size)
    if settings.micro_batch_size:
        rows = min(settings.micro_batch_size, max_rows)
        recompute = can_recompute and memory.total(rows, recompute=False) > free
    elif saved and _still_fits(saved, here, memory, free):
        rows, recompute = saved.micro_batch_size, saved.recompute
    else:
        length = recipe.task.mean_length if recipe.task else recipe.seq_len
        rows, recompute = choose_micro_batch(memory, free, max_rows, length, device, can_recompute)
    execution = msgspec.structs.replace(here, micro_batch_size=rows, recompute=recompute)

    micro_batcher = MicroBatcher(model, execution, recipe.batch_size, strategy, console)
    trainer = Trainer(model, objective, recipe, spec.steps, strategy, micro_batcher)
    return trainer, memory.total(rows, recompute)


def _build_model(spec: TrainerSpec, device: torch.device) -> Any:
    """Build the model where its memory can be measured, which for XLA and Gaudi is the CPU.

    They would spend a graph on the measurement, and cannot tell a tensor's size.
    """
    is_compiled = accelerators.needs_static_shapes(device)
    spec.strategy.connect(device)
    with spec.strategy.ranks.independently():
        config = config_from_dict(spec.recipe.config)
        try:
            build_on = torch.device("cpu") if is_compiled else device
            if spec.recipe.task:
                model = _build_task_model(config, spec.recipe, build_on)
            else:
                model = spec.strategy.build_model(config, spec.recipe.seed, build_on)
        except torch.OutOfMemoryError:
            raise CorpusmillError(f"The model does not fit on {device}. {_USE_LESS}") from None
    if is_compiled:
        model.set_attn_implementation("eager")  # XLA's autocast does not reach the fused kind.
    return model


def _build_task_model(config: Any, recipe: Recipe, device: torch.device) -> Any:
    assert recipe.task
    model = fresh_model(config, recipe.seed, recipe.head)
    model.get_input_embeddings().requires_grad_(not recipe.task.freezes_embeddings)
    move_model(model, device)
    return model.train()


def estimate_memory(
    model: Any, objective: Loss, spec: TrainerSpec, precision: str
) -> MemoryEstimate:
    """Work out what training needs. Trying would not do: a CPU out of memory raises no error."""
    width = model.get_input_embeddings().weight.shape[1]
    weights = sum(to_local(p).nbytes for p in model.parameters())
    fixed = (
        int(2.5 * weights)  # That covers the weights, their gradients and a half-precision copy.
        + total_state_bytes(model, spec.recipe, lambda p: to_local(p).numel())
        + spec.strategy.gather_bytes
    )
    if not spec.recipe.task:
        output = model.get_output_embeddings().weight
        vocab_size, width = output.shape
        fixed += 8 * output.numel()  # The loss keeps its own gradient of the output matrix.
        fixed += 8 * tokens_per_slice(output.device) * vocab_size  # It holds the logits twice.
    activations = _measure_activations(model, objective, spec, precision)
    # Recomputation keeps only each layer's input, and the activations of two layers.
    layers = max(getattr(model.config, "num_hidden_layers", 1), 1)
    layer_inputs = 4 * layers * spec.recipe.seq_len * width
    recomputed = min(activations, 2 * activations // layers + layer_inputs)
    return MemoryEstimate(
        fixed, int(activations * _BACKWARD_HEADROOM), int(recomputed * _BACKWARD_HEADROOM)
    )


def _measure_activations(model: Any, objective: Loss, spec: TrainerSpec, precision: str) -> int:
    """Count the bytes that one row's forward pass would save, without saving them."""
    device = next(model.parameters()).device
    prepared = next(
        objective.make_inputs(objective.example_row(spec.tokenizer.info.vocab_size // 2))
    )
    row = {name: tensor.to(device) for name, tensor in prepared.items()}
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
        if isinstance(error, torch.OutOfMemoryError):  # Any other error strikes all ranks alike.
            raise spec.strategy.ranks.local_error(message) from error
        raise CorpusmillError(message) from error
    return total


def _still_fits(saved: Execution, here: Execution, memory: MemoryEstimate, free: int) -> bool:
    """Tell whether the two differ only in their micro-batches, and the saved one still fits."""
    rows, recompute = saved.micro_batch_size, saved.recompute
    is_same = saved == msgspec.structs.replace(here, micro_batch_size=rows, recompute=recompute)
    return is_same and memory.total(rows, recompute) <= free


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
        f"row, and {format_size(free)} are free on {device}. {_USE_LESS}"
    )
