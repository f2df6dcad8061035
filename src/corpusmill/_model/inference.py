"""Quicker ways to compute what a model computes, for one that will be neither trained nor saved."""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from corpusmill._base.machine import has_amd_processor


def tune_for_inference(model: Any, precision: str) -> None:
    """Change a model in place. Its outputs change only by rounding."""
    # torch multiplies fp32 matrices with MKL, which leaves much of an AMD processor unused.
    prefers_onednn = (
        (model.device.type, model.dtype, precision) == ("cpu", torch.float32, "fp32")
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        and has_amd_processor()
    )
    if prefers_onednn:
        limit_kernel_caches()
    for module in model.modules():
        if type(module) is NewGELUActivation:  # It takes eight passes over its input, for one.
            vars(module)["forward"] = partial(functional.gelu, approximate="tanh")
        elif prefers_onednn and type(module) is nn.Linear:
            vars(module)["forward"] = partial(_linear, module.weight, module.bias)
        elif prefers_onednn and type(module) is Conv1D:  # It is GPT-2's transposed `Linear`.
            transposed = module.weight.data.T.contiguous()
            module.weight.data = transposed.T
            vars(module)["forward"] = partial(_linear, transposed, module.bias)


def limit_kernel_caches() -> None:
    """oneDNN and torch keep kernels for 1,024 shapes: gigabytes, if each batch has new ones."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return functional.linear(inputs.to_mkldnn(), weight, bias).to_dense()
