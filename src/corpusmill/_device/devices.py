"""Choosing the device, and finding out what it has: precisions, speed and free memory."""

import gc
import math
import os
import re
import subprocess
import time
from contextlib import AbstractContextManager, nullcontext

import psutil
import torch
import transformers

from corpusmill._base import machine
from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._device import accelerators
from corpusmill._model.forward import DTYPES
from corpusmill._parallel.ranks import Ranks

_LEAST_HALF_GAIN = 1.3  # Products must be this much quicker to pay for the casts around them.
_CPU_MATRICES, _GPU_MATRICES = (512, 2048), (4096, 8192)  # The second size is for the peak rate.
_OUT_OF_MEMORY = re.compile(
    r"(MPS backend|CUDA error:) out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC(ATION)?_FAILED"
)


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
        if kind == "cuda" and (unused := unusable_accelerator()):
            raise CorpusmillError(f"--device {name} cannot be used, although {unused}")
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


def unusable_accelerator() -> str | None:
    """Say so if this machine has a GPU or TPU that "auto" does not find, and what to do."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if gpu := _ask_nvidia_smi():
        name, _, driver = gpu.rpartition(", ")
        cause = "is built without CUDA. Install a build with CUDA, as pytorch.org describes."
        if torch.version.cuda:
            cause = (
                f"needs a driver for CUDA {torch.version.cuda}, and this one is {driver}. Update "
                "the driver, or install a torch for an older CUDA."
            )
        return f"there is a GPU ({name}) that goes unused: torch {torch.__version__} {cause}"
    if any(name in os.environ for name in ("TPU_ACCELERATOR_TYPE", "COLAB_TPU_ADDR")):
        return "there is a TPU that goes unused. Give --device xla, or choose a GPU runtime."
    return None


def _lands_on_cpu(device_name: str) -> bool:
    has_gpu = torch.cuda.is_available() or torch.mps.is_available()
    return device_name == "cpu" or (device_name == "auto" and not has_gpu)


def refuse_unasked_cpu(device_name: str, earlier_device: str | None) -> None:
    """Keep "auto" from spending an accelerator's hours on a CPU, which also fixes a model's size.

    `earlier_device` is the kind of device that the run has been on, if it has begun.
    """
    if device_name != "auto" or not _lands_on_cpu(device_name):
        return
    anyway = "To train on the CPU all the same, add --device cpu."
    if unused := unusable_accelerator():
        raise CorpusmillError(f"Nothing was trained, since {unused} {anyway}")
    if earlier_device not in (None, "cpu"):
        remedy = "Go on where there is a GPU; on Colab, see Runtime > Change runtime type"
        if earlier_device in accelerators.KINDS:
            remedy = f"Add --device {earlier_device}"
        raise CorpusmillError(
            f"This run has been on {earlier_device}, and would now be on the CPU, which is far "
            f"slower. {remedy}. Nothing is lost meanwhile. {anyway}"
        )


def _ask_nvidia_smi() -> str | None:
    """Return the first GPU's name and driver, as in "Tesla T4, 550.54"."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        found = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return found.stdout.partition("\n")[0].strip()


def require_working(device: torch.device) -> None:
    """torch finds a GPU even if it was built for other generations, and fails only on using it."""
    if device.type != "cuda":
        return
    try:
        torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        raise CorpusmillError(
            f"torch {torch.__version__} cannot compute on the {name_of(device)} "
            f"({first_line(error)}). Install a build for this GPU, end any program that holds it, "
            "or give --device cpu."
        ) from None


def wait(device: torch.device) -> None:
    """Return once the device has done all that it was given."""
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)


class SpoiltDeviceError(CorpusmillError):
    """A kernel's fault has made the GPU useless to this process, whatever it tries next."""


def require_unspoilt(device: torch.device, kernel: str) -> None:
    try:
        wait(device)
    except RuntimeError as error:
        raise SpoiltDeviceError(
            f"The trial of {kernel} has left {device} unusable ({first_line(error)}). Run the "
            "command again in a new process, which will leave it out, or add --kernels reference."
        ) from None


def keeping_generators() -> AbstractContextManager[None]:
    """Give the caller's random generators back as they were. Seeding the CPU's seeds all GPUs'."""
    # A fork of a process that has used CUDA cannot ask it, and can still train on the CPU.
    can_ask = torch.cuda.is_available() and not torch.cuda._is_in_bad_fork()  # noqa: SLF001
    gpus = torch.cuda.device_count() if can_ask else 0
    keeping: AbstractContextManager[None] = torch.random.fork_rng(range(gpus), device_type="cuda")
    return keeping


def name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":  # Virtual machines give one name to many generations.
        bf16 = ", bf16" if _has_native_bf16(device) else ""
        return f"{machine.processor()} ({torch.backends.cpu.get_cpu_capability()}{bf16})"
    return device.type


def identity_of(device: torch.device) -> str:
    """Name the device and the libraries, for which a choice of precision and kernels holds."""
    return f"{name_of(device)}, torch {torch.__version__}, transformers {transformers.__version__}"


def check_precision(name: str, device: torch.device) -> None:
    if name == "bf16" and device.type == "cuda" and not _has_native_bf16(device):
        raise CorpusmillError(
            "This GPU has no bf16. Use --precision fp16, or leave the option out."
        )
    if name == "fp16" and accelerators.needs_static_shapes(device):
        raise CorpusmillError(
            f"--precision fp16 needs loss scaling, which --device {device.type} lacks. Use bf16."
        )


def half_precision(device: torch.device) -> str | None:
    """Return the half precision that the device has hardware for, if any."""
    if _has_native_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" else None


def likely_precision(device: torch.device) -> str:
    """Choose without a model. A CPU's flags do not tell which is quicker, so products are timed."""
    half = half_precision(device)
    if half and device.type == "cpu":
        is_quicker = matrix_rate(device, half) > _LEAST_HALF_GAIN * matrix_rate(device, "fp32")
        return half if is_quicker else "fp32"
    return half or "fp32"


def is_sm80_or_later(device: torch.device) -> bool:
    """Such a GPU has bf16, TF32 and FlashAttention. A T4 is sm75."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def _has_native_bf16(device: torch.device) -> bool:
    """torch emulates bf16 on a T4 and on most CPUs, and there it is slower than fp32."""
    if accelerators.needs_static_shapes(device):
        return not accelerators.is_emulated(device)
    has_avx512_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return is_sm80_or_later(device) or (device.type == "cpu" and bool(has_avx512_bf16()))


def matrix_rate(device: torch.device, precision: str, is_peak: bool = False) -> float:
    """Measure the operations a second of a product of square matrices, at its quickest.

    With `is_peak` they are large enough to fill any device, and that takes longer.
    """
    size = (_CPU_MATRICES if device.type == "cpu" else _GPU_MATRICES)[is_peak]
    # A GPU multiplies constants more quickly than the numbers that a model has.
    matrix = torch.randn(size, size, generator=torch.Generator()).to(device, DTYPES[precision])
    seconds = math.inf
    for _ in range(8):
        began = time.perf_counter()
        corner = (matrix @ matrix)[0, 0]
        accelerators.run_pending(device)
        corner.item()
        seconds = min(seconds, time.perf_counter() - began)
    return 2 * size**3 / seconds


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's own allocator raises `OutOfMemoryError`. MPS, cuBLAS and cuDNN do not."""
    is_worded_so = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    return isinstance(error, torch.OutOfMemoryError) or bool(is_worded_so)


def reusing_memory(device_name: str, parallel: str | None = None) -> AbstractContextManager[None]:
    """Keep freed tensors' memory while a CPU trains, unless the weights are sharded to save it."""
    is_cpu = _lands_on_cpu(device_name)
    is_sharded = parallel in ("fsdp", "tensor")
    return machine.keeping_freed_memory() if is_cpu and not is_sharded else nullcontext()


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
