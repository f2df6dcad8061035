"""Choosing the device, the precision and the largest micro-batch that fits."""

import gc
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from corpusmill._base import machine
from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.units import format_size
from corpusmill._train import accelerators
from corpusmill._train.families import Batch, Family
from corpusmill._train.loss import chunk_size, loss_sum
from corpusmill._train.ranks import Ranks, is_of_the_link
from corpusmill._train.run import Choices
from corpusmill._train.settings import CallSettings
from corpusmill._train.shards import held
from corpusmill._train.strategies import Strategy

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU_TOKENS = 2048  # a CPU is no faster on more at once
SMALLER = "Choose a smaller --size or --seq-len, or split the model over devices (--parallel fsdp)."
_HEADROOM = 1.5  # for what the way back holds besides the saved activations


def choose_device(name: str, ranks: Ranks) -> torch.device:
    if ranks.count > 1:
        return _device_of_rank(name, ranks)
    if name in accelerators.KINDS:
        return accelerators.open_device(name)
    present = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind in present if present[kind]))
    kind, _, index = name.partition(":")
    if kind not in present or (index and not index.isdecimal()):
        raise CorpusmillError(
            f"--device cannot be {name}. Choose auto, cpu, cuda, cuda:N, mps, xla or hpu."
        )
    if not present[kind] or (kind == "cuda" and int(index or 0) >= torch.cuda.device_count()):
        raise CorpusmillError(
            f"--device {name} is not there for torch {torch.__version__}. On Colab, choose a GPU "
            "under Runtime > Change runtime type; or leave out --device."
        )
    return torch.device(name)


def _device_of_rank(name: str, ranks: Ranks) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise CorpusmillError(
            f"--device cannot be {name} with --parallel. Choose auto, cpu or cuda; each rank then "
            "takes its own GPU of those in CUDA_VISIBLE_DEVICES."
        )
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if ranks.local_rank >= (count := torch.cuda.device_count()):
        raise CorpusmillError(
            f"Each rank needs a GPU of its own, and torch {torch.__version__} finds {count} on "
            "this machine. Lower torchrun's --nproc-per-node, or give --device cpu."
        )
    torch.cuda.set_device(ranks.local_rank)
    return torch.device("cuda", ranks.local_rank)


def _has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated, as torch offers it on a T4 and most CPUs, it is slower than fp32."""
    if accelerators.compiles(device):
        return not accelerators.is_emulated(device)
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def choose_precision(name: str, device: torch.device, saved: Choices | None) -> str:
    if name == "bf16" and device.type == "cuda" and not _has_bf16(device):
        raise CorpusmillError(
            "This GPU has no bf16. Use --precision fp16, or leave the option out."
        )
    if name == "fp16" and accelerators.compiles(device):
        raise CorpusmillError(
            f"--precision fp16 needs loss scaling, which --device {device.type} lacks. Use bf16."
        )
    if name != "auto":
        return name
    is_saved_here = saved is not None and saved.device == device.type
    if saved and is_saved_here and (saved.precision != "bf16" or _has_bf16(device)):
        return saved.precision
    return "bf16" if _has_bf16(device) else "fp16" if device.type == "cuda" else "fp32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    is_mixed = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if is_mixed else None, enabled=is_mixed)


def free_memory(device: torch.device, settings: CallSettings, sharers: int = 1) -> int:
    """For the model and all that training it takes. Ask before the model is built."""
    if settings.device_memory is not None:
        return settings.device_memory
    gc.collect()  # in a notebook, an earlier call's model may still be held
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(0.95 * torch.cuda.mem_get_info(device)[0])
    if device.type == "mps":
        return int(0.8 * torch.mps.recommended_max_memory())
    if accelerators.compiles(device) and not accelerators.is_emulated(device):
        return int(0.9 * accelerators.free_memory(device))
    unused = machine.memory() - sharers * machine.resident()
    return int(0.85 * min(psutil.virtual_memory().available, unused)) // sharers


class Needs(NamedTuple):
    """Bytes of memory."""

    fixed: int
    row: int
    recomputed_row: int

    def of(self, rows: int, recompute: bool) -> int:
        return self.fixed + rows * (self.recomputed_row if recompute else self.row)


def measure_needs(
    model: Any, family: Family, row: Batch, precision: str, strategy: Strategy
) -> Needs:
    """Count what one row's forward pass would keep, without keeping it: a CPU that runs out of
    memory gives no error to catch, so trying is no way to find out."""
    device = row["input_ids"].device
    weights = sum(held(p).nbytes for p in model.parameters())
    shapes = {shape for p in model.parameters() for shape in (p.shape, p.shape[::-1])}
    activations = 0

    def count(tensor: Tensor) -> None:
        nonlocal activations
        if tensor.shape not in shapes or tensor.dim() > 2:
            activations += min(
                tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes()
            )

    counting = torch.autograd.graph.saved_tensors_hooks(count, lambda x: x)
    try:
        with counting, autocast(device, precision):
            strategy.run(lambda: loss_sum(model, family, row))
    except (RuntimeError, ValueError, IndexError) as error:
        if is_of_the_link(error):
            raise
        is_alone = isinstance(error, torch.OutOfMemoryError)
        raise (strategy.ranks.error_of_one if is_alone else CorpusmillError)(
            f"The model cannot compute one row of {row['input_ids'].shape[1]:,} tokens "
            f"({first_line(error)}). Check its configuration, or lower --seq-len."
        ) from error
    output = model.get_output_embeddings().weight
    # Weights, gradients, two moments and a copy in low precision; then the loss's buffers.
    fixed = int(weights * 4.5) + 8 * output.numel() + 8 * chunk_size(device) * len(output)
    fixed += strategy.passing_memory()
    layers = max(getattr(model.config, "num_hidden_layers", 1), 1)
    inputs = 4 * layers * row["input_ids"].numel() * output.shape[1]
    recomputed = min(activations, 2 * activations // layers + inputs)
    return Needs(fixed, int(activations * _HEADROOM), int(recomputed * _HEADROOM))


def choose_micro_batch(
    needs: Needs, free: int, batch: tuple[int, int], device: torch.device, can_recompute: bool
) -> tuple[int, bool]:
    """Rows at once, and whether activations have to be recomputed."""
    rows, seq_len = batch
    most = min(rows, max(1, _CPU_TOKENS // seq_len)) if device.type == "cpu" else rows
    for recompute in (False, True)[: 1 + can_recompute]:
        if fitting := [n for n in range(1, most + 1) if needs.of(n, recompute) <= free]:
            return evenly(rows, fitting[-1]), recompute
    raise CorpusmillError(
        f"Training needs about {format_size(needs.of(1, can_recompute))} of memory for one row, "
        f"and {format_size(free)} are free on {device}. {SMALLER}"
    )


def evenly(rows: int, most: int) -> int:
    """The smallest micro-batch that needs no more passes than `most` does."""
    return -(-rows // -(-rows // most))
