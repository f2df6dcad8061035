"""TPUs (`xla`) and Gaudi (`hpu`): devices that compile what they run, once for each shape.

Their runtimes come from the vendors and are imported only when --device names them.
A step reaches them through the strategy `CompilingDevice`.

So that every pass has the same shapes:

- A short last micro-batch, in training and validation, is filled with rows that have no target.
- A masked model's head runs on a fixed number of positions, found on the host. If whole-word
  masking overshoots it, the rows pass again for the rest.
- The learning rate, the step's number and the count of targets are data, and not constants.

A step waits for the device once, for its loss. Longformer also asks in each pass whether a token is
global. Attention is the plain kind, and the logits of a micro-batch exist at once.
"""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.strategy import Strategy

_RUNTIMES = {
    "xla": (
        "torch_xla",
        "Its last release is for torch 2.9: pip install 'torch==2.9.*' 'torch_xla[tpu]==2.9.*'",
    ),
    "hpu": ("habana_frameworks.torch.core", "Use Intel's Gaudi container, or install its software"),
}
KINDS = tuple(_RUNTIMES)


def needs_static_shapes(device: torch.device) -> bool:
    """Return whether the device compiles a graph, and another for every new shape."""
    return device.type in KINDS


def _runtime(kind: str) -> Any:
    return importlib.import_module(_RUNTIMES[kind][0])


def _hpu() -> Any:
    return importlib.import_module("habana_frameworks.torch.hpu")


def open_device(kind: str) -> torch.device:
    """Load the runtime, and check that its device is there and can train."""
    module, remedy = _RUNTIMES[kind]
    has_chosen = "PJRT_DEVICE" in os.environ  # Otherwise importing torch_xla sets it.
    try:
        runtime = _runtime(kind)
    except (ImportError, OSError, RuntimeError, AssertionError) as error:
        raise CorpusmillError(
            f"--device {kind} needs {module.partition('.')[0]}, which does not load beside torch "
            f"{torch.__version__} ({first_line(error)}). {remedy}. Or leave out --device."
        ) from None
    if kind == "hpu":
        if not _hpu().is_available():
            raise CorpusmillError(
                "--device hpu finds no Gaudi. Check `hl-smi`, or leave out --device."
            )
        return torch.device("hpu")
    try:
        device: torch.device = runtime.device()
    except (RuntimeError, ValueError, OSError) as error:
        raise CorpusmillError(
            f"--device xla finds no device ({first_line(error)}). Set PJRT_DEVICE=TPU, and end "
            "any other process that holds the TPU."
        ) from None
    if is_emulated(device) and not has_chosen:
        raise CorpusmillError(
            "--device xla finds no TPU, and would train on the CPU. Install libtpu on a machine "
            "that has one, or set PJRT_DEVICE=CPU to try XLA without."
        )
    try:  # torch counts the devices only once, in a process's first backward pass.
        torch.ones(1, device=device, requires_grad=True).sum().backward()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        raise CorpusmillError(
            f"--device xla cannot compute gradients ({first_line(error):.80}). That happens in a "
            "process that has trained on another device before. Start a new one."
        ) from None
    return device


def is_emulated(device: torch.device) -> bool:
    """Return whether torch_xla has fallen back on the CPU, as it does if it finds no TPU."""
    return device.type == "xla" and _runtime("xla").runtime.device_type() == "CPU"


def free_memory(device: torch.device) -> int:
    if device.type == "hpu":
        return int(_hpu().mem_get_info()[0])
    info = _runtime("xla").core.xla_model.get_memory_info(device)
    return int(info["bytes_limit"] - info["bytes_used"])


def run_pending(device: torch.device) -> None:
    """Start the operations that were recorded so far, without waiting for their results."""
    if device.type == "xla":
        _runtime("xla").sync()
    elif device.type == "hpu":
        _runtime("hpu").mark_step()


class CompilingDevice(Strategy):
    """One process trains on a TPU or a Gaudi."""

    needs_static_shapes = True

    def __init__(self, ranks: Ranks, device: torch.device) -> None:
        super().__init__(ranks)
        self._device = device

    def seed(self, number: int) -> None:
        """`number` has 64 bits, and Gaudi takes 32."""
        super().seed(number)
        if self._device.type == "xla":
            _runtime("xla").manual_seed(number)
        elif self._device.type == "hpu":
            _hpu().manual_seed_all(number >> 32)

    def scalar(self, value: float) -> torch.Tensor:
        """Pass it as data. As a constant of the graph, each new value would be compiled anew."""
        return torch.tensor([float(value)]).to(self._device)[0]

    def run_pending(self) -> None:
        run_pending(self._device)

    def enable_activation_checkpointing(self, model: Any) -> None:
        super().enable_activation_checkpointing(model)
        if self._device.type == "xla":
            # XLA's compiler would see that torch's version does the work twice, and undo it.
            checkpoint = importlib.import_module("torch_xla.utils.checkpoint").checkpoint
            for module in model.modules():
                if hasattr(module, "_gradient_checkpointing_func"):
                    module._gradient_checkpointing_func = checkpoint  # noqa: SLF001


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Put XLA's error in plain words. It comes when a graph runs, too late to retry the step."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise CorpusmillError(
            f"The device ran out of memory ({first_line(error)}). The same command with a lower "
            "--micro-batch-size goes on from the last checkpoint."
        ) from None
