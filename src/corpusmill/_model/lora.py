"""LoRA, through `peft`: a trained model is frozen, and the matrices of its layers get adapters.

What is trained is still the `transformers` model, with the adapters inside it.
"""

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from corpusmill._base.errors import require

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_WRAPPER = "peft_wrapper"  # It is kept among the model's attributes, but is not one of its modules.


def require_peft() -> Any:
    peft = require("peft", "lora", "--lora")
    _overlook_old_torchao(peft.import_utils.is_torchao_available)
    return peft


def _overlook_old_torchao(is_available: Callable[[], bool]) -> None:
    """Colab has a torchao that peft cannot use, and that no model of ours needs.

    peft 0.19 to 0.21 then refuse every model, and later releases warn. They remember what they
    found, so they are asked once while it is hidden.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            is_available()
    except ImportError:
        modules: dict[str, Any] = sys.modules
        imported, modules["torchao"] = modules.get("torchao"), None
        try:
            is_available()
        finally:
            del modules["torchao"]
            if imported:
                modules["torchao"] = imported


def adapted_layers(model: Any) -> dict[str, Any]:
    """Return the layers that get an adapter. `transformers` numbers those that are not a head."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and re.search(r"\.\d+\.", name)
        and module.weight.requires_grad
    }


def add_adapters(model: Any, rank: int, alpha: float, trains_embeddings: bool) -> None:
    peft, layers = require_peft(), adapted_layers(model)
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=alpha,
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
    )
    vars(model)[_WRAPPER] = peft.get_peft_model(model, config)
    for layer in _layers_with_adapters(model):
        layer.cast_input_dtype_enabled = False  # It would copy each input to fp32, and back.
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.requires_grad_(trains_embeddings)


def has_adapters(model: Any) -> bool:
    return _WRAPPER in vars(model)


def _layers_with_adapters(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "lora_B")]


def count_in_adapters(model: Any) -> int:
    return sum(p.numel() for name, p in model.named_parameters() if ".lora_" in name)


def store_frozen_as(model: Any, dtype: torch.dtype) -> None:
    """Autocast would round these matrices in every pass anyway, and keep a copy of each."""
    for layer in _layers_with_adapters(model):
        weight = layer.base_layer.weight
        weight.data = weight.data.to(dtype)


@contextmanager
def with_trained_looking_adapters(model: Any) -> Iterator[None]:
    """Half of each new adapter is 0, so the other half has no gradient for a trial to check."""
    matrices = [layer.lora_B.default.weight.data for layer in _layers_with_adapters(model)]
    generator = torch.Generator().manual_seed(0)
    for matrix in matrices:
        matrix.copy_(torch.randn(matrix.shape, generator=generator) * 1e-3)
    yield  # After an error the model is given up, and its device may no longer work.
    for matrix in matrices:
        matrix.zero_()


def save_adapters(model: Any, folder: Path, base: str, is_causal: bool) -> None:
    """Write a folder for `PeftModel.from_pretrained`. `base` names the model that it belongs to."""
    wrapper = vars(model)[_WRAPPER]
    config = wrapper.peft_config["default"]
    config.base_model_name_or_path, config.target_modules = base, sorted(config.target_modules)
    config.task_type = "CAUSAL_LM" if is_causal else None  # PEFT has no type for a masked model.
    with_embeddings = model.get_input_embeddings().weight.requires_grad
    wrapper.save_pretrained(folder, save_embedding_layers=with_embeddings)


def merged(model: Any) -> Any:
    """Add the adapters into the matrices, in place. The result is a plain model."""
    return vars(model).pop(_WRAPPER).merge_and_unload()
