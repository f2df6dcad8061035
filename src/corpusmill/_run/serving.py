"""Putting a trained model on a device for use: in fp32, or in half precision if only that fits."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from corpusmill._base import machine
from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import format_size
from corpusmill._device import devices
from corpusmill._model.building import convert_weights
from corpusmill._model.forward import DTYPES
from corpusmill._model.heads import Head, auto_class
from corpusmill._run.pretrained import Pretrained, Weights

_FP32_SHARE = 0.7  # Of a GPU's free memory, the rest is needed for activations and logits.


def load_for_use(
    source: Pretrained,
    device: torch.device,
    console: Console,
    head: Head = "language",
    precision: str = "auto",
) -> Weights:
    """Load a model onto a device. A half `precision` is that of the weights only if it must be."""
    if head == "language":
        source.require_language_model()
    fp32_bytes = 4 * _count_weights(source.config, head)
    stored_as = _choose_precision(source, fp32_bytes, device, precision)
    if stored_as == "fp32" and fp32_bytes < _free_on_host():
        weights = source.load(console, head)
        weights.model.to(device)
    else:
        weights = source.load_onto(device, DTYPES[stored_as], console, head)
    if head == "language":
        source.require_head(weights)
    if stored_as == "fp16" and precision == "auto" and _overflows(weights.model):
        stored_as = "bf16"  # Gemma needs its range. A T4 computes in it too, only more slowly.
        convert_weights(weights.model, device, torch.bfloat16)
    if stored_as == "fp16":
        _refuse_overflows(weights.model, source)
    if stored_as != "fp32":
        console.say(
            f"{source.name} is loaded in {stored_as}, since {device} has no room for its "
            f"{format_size(fp32_bytes)} in fp32."
        )
    return weights


def _count_weights(config: Any, head: Head) -> int:
    """Return 0 if the configuration does not tell how much memory the model takes."""
    if getattr(config, "quantization_config", None):
        return 0
    try:
        with torch.device("meta"):
            model = auto_class(config, head).from_config(copy.deepcopy(config))
    except Exception:  # Loading it in earnest will say what is wrong.
        return 0
    return sum(parameter.numel() for parameter in model.parameters())


def _free_on_host() -> int:
    return min(int(psutil.virtual_memory().available), machine.memory() - machine.resident())


def _choose_precision(source: Pretrained, fp32_bytes: int, device: torch.device, asked: str) -> str:
    if device.type == "cpu":  # The system can take memory back from other programs.
        comfortable, most = _free_on_host(), machine.memory()
    else:
        most = devices.free_memory(device, None)
        comfortable = int(_FP32_SHARE * most)
    if fp32_bytes <= comfortable or (asked == "fp32" and fp32_bytes <= most):
        return "fp32"
    has = f"and {device} has room for {format_size(most)}"
    if fp32_bytes // 2 > most:
        raise CorpusmillError(
            f"{source.described} takes {format_size(fp32_bytes // 2)} even in half precision, "
            f"{has}. Use a smaller model, or a --device with more memory."
        )
    if asked == "fp32":
        raise CorpusmillError(
            f"{source.described} takes {format_size(fp32_bytes)} in fp32, {has}. "
            "Leave out --precision."
        )
    if asked != "auto":
        return asked
    return devices.half_precision(device) or ("bf16" if device.type == "cpu" else "fp16")


@torch.no_grad()
def _overflows(model: Any) -> bool:
    ids = torch.arange(8, device=model.device)[None]
    return not model(input_ids=ids)[0].isfinite().all()


def _refuse_overflows(model: Any, source: Pretrained) -> None:
    """The likeliest of NaN logits is a token like any other, so nothing else would notice."""

    def check(module: Any, inputs: Any, outputs: Any) -> None:
        if outputs[0].isnan().any():
            raise CorpusmillError(
                f"{source.described} overflows in fp16 on this input, and there is no room for it "
                "in fp32. Give --device cpu, or use a GPU with bf16."
            )

    for module in {model, model.base_model}:
        module.register_forward_hook(check)


@contextmanager
def explain_full_device(name: str, device: torch.device, remedy: str) -> Iterator[None]:
    """Put it in plain words if a device runs out of memory while the model `name` computes."""
    try:
        yield
    except RuntimeError as error:
        if not devices.is_out_of_memory(error):
            raise
        raise CorpusmillError(f"{device} ran out of memory with {name}. {remedy}.") from None
