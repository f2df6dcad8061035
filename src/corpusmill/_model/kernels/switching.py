"""Switching a stock model to some of the kernels and back, and running it with them.

A kernel is known by its name, which runs store. No weight and nothing that is saved changes.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from corpusmill._model.families import Batch, BigBird, Longformer, family_of
from corpusmill._model.kernels import attention, long_rows
from corpusmill._model.kernels.attention import Attention, Pattern, Pieces

Kernels = tuple[str, ...]

FLASH, EFFICIENT = "flash-attention", "efficient-attention"
PIECEWISE, BLOCKWISE = "piecewise-attention", "blockwise-attention"
FUSED_LOSS, TF32, BF16_MUON, COMPILED = "fused-loss", "tf32", "bf16-muon", "compiled"
ATTENTIONS: dict[str, Attention] = {
    FLASH: attention.flash,
    EFFICIENT: attention.efficient,
    PIECEWISE: attention.piecewise,
    BLOCKWISE: attention.blockwise,
}

_IMPLEMENTATION = "corpusmill"  # `transformers` builds no mask for a name that it has none for.
# All layers of all models in a process share one limit on recompiling, which is 8 by default.
_MOST_COMPILATIONS = 256


class _InUse:
    """The kernels that a model uses now, and the way to undo that."""

    def __init__(self, names: Kernels) -> None:
        self.names = names
        self.attend = next((ATTENTIONS[name] for name in names if name in ATTENTIONS), None)
        self.undo = ExitStack()
        self.stock_implementation: str | None = None  # This is set if a kernel has replaced it.


_NONE = _InUse(())


def _in_use(model: Any) -> _InUse:
    in_use: _InUse = vars(model).get("kernels_in_use", _NONE)
    return in_use


def kernels_of(model: Any) -> Kernels:
    return _in_use(model).names


def layers_of(model: Any) -> nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def use_kernels(model: Any, names: Kernels) -> None:
    """Have the model compute with these kernels, and no others. With none it is stock again."""
    _in_use(model).undo.close()
    in_use = vars(model)["kernels_in_use"] = _InUse(names)
    if in_use.attend:
        _replace_attention(model, in_use)
    if COMPILED in names:
        for layer in layers_of(model):
            _replace_forward(layer, _compiled_in_training(layer), in_use.undo)


def _replace_attention(model: Any, in_use: _InUse) -> None:
    family, config, undo = family_of(model.config), model.config, in_use.undo
    if isinstance(family, Longformer | BigBird):
        forward: Callable[..., Any] = long_rows.bigbird_attention
        if isinstance(family, Longformer):
            forward = long_rows.longformer_attention
        for layer in layers_of(model):
            # With a bound method all layers share one compiled graph. With a partial they do not.
            module = layer.get_submodule("attention.self")
            _replace_forward(module, MethodType(forward, module), undo)
    else:
        transformers.AttentionInterface.register(_IMPLEMENTATION, _attention_forward)
        in_use.stock_implementation = config._attn_implementation  # noqa: SLF001
        _switch_attention(config, _IMPLEMENTATION, undo)


def _switch_attention(config: Any, implementation: str, undo: ExitStack) -> None:
    undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)  # noqa: SLF001
    config._attn_implementation = implementation  # noqa: SLF001


@contextmanager
def stock_attention(model: Any) -> Iterator[None]:
    """Let a causal model generate for a while. The kernels know no cache of keys and values."""
    with ExitStack() as undo:
        if stock := _in_use(model).stock_implementation:
            _switch_attention(model.config, stock, undo)
        yield


def _replace_forward(module: nn.Module, forward: Callable[..., Any], undo: ExitStack) -> None:
    if "forward" in vars(module):
        undo.callback(setattr, module, "forward", module.forward)
    else:
        undo.callback(delattr, module, "forward")
    module.forward = forward


def _attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: Attention,
    pieces: Pieces,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """`transformers` calls this with (row, head, token, channel), and what we gave the model."""
    rows, heads, length, _channels = query.shape
    # Rotary embeddings and norms leave queries and keys in fp32, and autocast skips our operators.
    tensors = [x.to(value.dtype).transpose(1, 2).flatten(0, 1) for x in (query, key, value)]
    if (group := heads // key.shape[1]) > 1:
        tensors[1:] = [x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in tensors[1:]]
    reach = sliding_window - 1 if sliding_window and sliding_window < length else None
    pattern = Pattern(module.is_causal, reach, scaling, dropout)
    attended = attend(tensors[0], tensors[1], tensors[2], pieces, pattern)
    return attended.reshape(rows, length, heads, -1), None


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile one graph for fixed shapes. A graph break is an error, so it cannot pass unseen."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def _compiled_in_training(layer: Any) -> Callable[..., Any]:
    eager, compiled = layer.forward, compile_function(layer.forward)
    # Later releases recompute inside `forward`, where the compiler would refuse some layers.
    recomputes_inside = "__call__" not in vars(GradientCheckpointingLayer)

    def once(*args: Any, **kwargs: Any) -> Any:
        layer.gradient_checkpointing = False
        try:
            return compiled(*args, **kwargs)
        finally:
            layer.gradient_checkpointing = True

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():  # Evaluation is too short to repay a graph of its own.
            return eager(*args, **kwargs)
        if recomputes_inside and layer.gradient_checkpointing:
            return checkpoint(partial(once, **kwargs), *args, use_reentrant=False)
        return compiled(*args, **kwargs)

    return forward


@contextmanager
def torch_settings(model: Any, device: torch.device) -> Iterator[None]:
    """Set what is global in torch, around the model's forward and backward passes."""
    with ExitStack() as undo:
        if device.type == "cuda":
            # With a mask, cuDNN gives NaN gradients at some lengths (pytorch#196678).
            cuda: Any = torch.backends.cuda
            undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())
            cuda.enable_cudnn_sdp(False)
        if TF32 in kernels_of(model):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high")
        if COMPILED in kernels_of(model):
            undo.enter_context(torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS))  # noqa: SLF001
        yield


def to_device(model: Any, batch: Batch, device: torch.device) -> Batch:
    """Add what the kernels need, and start the copies without waiting for earlier work to end."""
    if _in_use(model).attend:
        numbers, offsets = attention.find_pieces(batch["position_ids"], batch["attention_mask"])
        batch = batch | {"piece_numbers": numbers, "piece_offsets": offsets}
    if device.type == "cuda":
        return {name: x.pin_memory().to(device, non_blocking=True) for name, x in batch.items()}
    return {name: x.to(device) for name, x in batch.items()}


def hidden_states(model: Any, batch: Batch) -> Tensor | None:
    """Run the model below its head with an attention kernel. Return None if it uses none."""
    attend, family = _in_use(model).attend, family_of(model.config)
    if not attend:
        return None
    offsets = batch["piece_offsets"]
    if COMPILED in kernels_of(model):  # Of all shapes, only the number of pieces varies.
        torch._dynamo.maybe_mark_dynamic(offsets, 0)  # noqa: SLF001
    pieces = Pieces(batch["piece_numbers"], offsets, batch["input_ids"].shape[1])
    inputs = {
        "input_ids": batch["input_ids"],
        "position_ids": family.position_ids(batch, model.config),
        # Given no mask, GPT-2 would wait for the device, to look for padding among the ids.
        "attention_mask": batch["attention_mask"],
    }
    if isinstance(family, Longformer):
        return long_rows.longformer_hidden_states(model.base_model, inputs, attend, pieces)
    if isinstance(family, BigBird):
        return long_rows.bigbird_hidden_states(model.base_model, inputs)
    no_cache = {} if family.is_masked else {"use_cache": False}
    hidden: Tensor = model.base_model(
        **inputs, **no_cache, attend=attend, pieces=pieces
    ).last_hidden_state
    return hidden
