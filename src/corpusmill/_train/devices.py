"""Choosing the device and the precision, and finding out how much memory is free there."""

import gc

import psutil
import torch

from corpusmill._base import machine
from corpusmill._base.errors import CorpusmillError
from corpusmill._parallel.ranks import Ranks
from corpusmill._train import accelerators
from corpusmill._train.run import Execution

_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str, ranks: Ranks) -> torch.device:
    """Return the device that --device names, or for "auto" the best one that is there."""
    if ranks.world_size > 1:
        return _device_of_rank(name, ranks)
    if name in accelerators.KINDS:
        return accelerators.open_device(name)
    available = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind in available if available[kind]))
    kind, _, index = name.partition(":")
    if kind not in available or (index and not index.isdecimal()):
        raise CorpusmillError(
            f"--device cannot be {name}. Choose auto, cpu, cuda, cuda:N, mps, xla or hpu."
        )
    if not available[kind] or (kind == "cuda" and int(index or 0) >= torch.cuda.device_count()):
        raise CorpusmillError(
            f"--device {name} is not there for torch {torch.__version__}. On Colab, choose a GPU "
            "under Runtime > Change runtime type; or leave out --device."
        )
    return torch.device(name)


def choose_eager_device(name: str, command: str) -> torch.device:
    """Choose for a command whose batches have every shape, each of which a TPU would compile."""
    if name in accelerators.KINDS:
        raise CorpusmillError(
            f"`{command}` does not run on --device {name}. Give cpu, cuda or mps."
        )
    return choose_device(name, Ranks())


def _device_of_rank(name: str, ranks: Ranks) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise CorpusmillError(
            f"--device cannot be {name} with --parallel. Choose auto, cpu or cuda; each rank then "
            "takes its own GPU of those in CUDA_VISIBLE_DEVICES."
        )
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if ranks.local_rank >= gpus:
        raise CorpusmillError(
            f"Each rank needs a GPU of its own, and torch {torch.__version__} finds {gpus} on "
            "this machine. Lower torchrun's --nproc-per-node, or give --device cpu."
        )
    torch.cuda.set_device(ranks.local_rank)
    return torch.device("cuda", ranks.local_rank)


def choose_precision(name: str, device: torch.device, saved: Execution | None) -> str:
    """Check --precision. For "auto", keep the run's earlier one where this device has it."""
    if name == "bf16" and device.type == "cuda" and not _has_native_bf16(device):
        raise CorpusmillError(
            "This GPU has no bf16. Use --precision fp16, or leave the option out."
        )
    if name == "fp16" and accelerators.needs_static_shapes(device):
        raise CorpusmillError(
            f"--precision fp16 needs loss scaling, which --device {device.type} lacks. Use bf16."
        )
    if name != "auto":
        return name
    has_bf16 = _has_native_bf16(device)
    if saved and saved.device == device.type and (saved.precision != "bf16" or has_bf16):
        return saved.precision
    if has_bf16:
        return "bf16"
    return "fp16" if device.type == "cuda" else "fp32"


def _has_native_bf16(device: torch.device) -> bool:
    """torch emulates bf16 on a T4 and on most CPUs, and there it is slower than fp32."""
    if accelerators.needs_static_shapes(device):
        return not accelerators.is_emulated(device)
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    has_avx512_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return device.type == "cpu" and bool(has_avx512_bf16())


def autocast(device: torch.device, precision: str) -> torch.autocast:
    return torch.autocast(device.type, _HALF_DTYPES.get(precision), enabled=precision != "fp32")


def free_memory(device: torch.device, limit: int | None, local_ranks: int = 1) -> int:
    """Return the bytes that one rank may use for training. Ask before the model is built.

    `limit` is --device-memory. The `local_ranks` of one machine share its CPU's memory.
    """
    if limit is not None:
        return limit
    gc.collect()  # In a notebook, an earlier call's model may still be held.
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(0.95 * torch.cuda.mem_get_info(device)[0])
    if device.type == "mps":
        return int(0.8 * torch.mps.recommended_max_memory())
    if accelerators.needs_static_shapes(device) and not accelerators.is_emulated(device):
        return int(0.9 * accelerators.free_memory(device))
    unused = machine.memory() - local_ranks * machine.resident()
    return int(0.85 * min(psutil.virtual_memory().available, unused)) // local_ranks
