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
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from corpusmill._model.families import Batch, family_of
from corpusmill._model.forward import (
    KERNELS_ATTRIBUTE,
    ON_HOST,
    ReferenceKernels,
    dtype_of_products,
    kernels_of,
    target_hidden_states,
    tokens_per_slice,
    without_autocast,
)
from corpusmill._model.kernels import fused_loss
from corpusmill._model.kernels.attention import ATTENTIONS, Attention, Pattern, Pieces, find_pieces

FUSED_LOSS, TF32, BF16_MUON, COMPILED = "fused-loss", "tf32", "bf16-muon", "compiled"
TARGETS_ONLY = "targets-only"

_IMPLEMENTATION = "corpusmill"  # `transformers` builds no mask for a name that it has none for.
_HOST_OFFSETS = f"piece_offsets{ON_HOST}"
# All layers of all models in a process share one limit on recompiling, which is 8 by default.
_MOST_COMPILATIONS = 256


class FastKernels(ReferenceKernels):
    """The kernels that a model uses now, and the way to undo that."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.attend = next((ATTENTIONS[name] for name in names if name in ATTENTIONS), None)
        self.undo = ExitStack()
        self.stock_implementation: str | None = None  # This is set if a kernel has replaced it.

    def prepare(self, batch: Batch) -> Batch:
        if not self.attend:
            return batch
        numbers, offsets = find_pieces(batch["position_ids"], batch["attention_mask"])
        return batch | {"piece_numbers": numbers, "piece_offsets": offsets, _HOST_OFFSETS: offsets}

    @contextmanager
    def torch_settings(self) -> Iterator[None]:
        with ExitStack() as undo:
            if TF32 in self.names:
                before = torch.get_float32_matmul_precision()
                undo.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("high")
            if COMPILED in self.names:
                undo.enter_context(torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS))  # noqa: SLF001
            yield

    def hidden_states(self, model: Any, batch: Batch, static_shapes: bool) -> Tensor:
        if not self.attend:
            return super().hidden_states(model, batch, static_shapes)
        family, offsets = family_of(model.config), (batch["piece_offsets"], batch[_HOST_OFFSETS])
        if COMPILED in self.names:  # Of all shapes, only the number of pieces varies.
            for each in offsets:
                torch._dynamo.maybe_mark_dynamic(each, 0)  # noqa: SLF001
        pieces = Pieces(batch["piece_numbers"], *offsets, batch["input_ids"].shape[1])
        inputs = {
            "input_ids": batch["input_ids"],
            "position_ids": family.position_ids(batch, model.config),
            # Given no mask, GPT-2 would wait for the device, to look for padding among the ids.
            "attention_mask": batch["attention_mask"],
        }
        return family.hidden_states(model, inputs, self.attend, pieces)

    def target_hidden_states(self, model: Any, batch: Batch, static_shapes: bool) -> Tensor:
        """Past the last attention no token reads another, so only the targets need to go on."""
        family, last = family_of(model.config), layers_of(model)[-1]
        # The long families' stock code cuts its padding off afterwards, and activation
        # checkpointing would run the layer again without the hook.
        may_select = TARGETS_ONLY in self.names and (self.attend or not family.has_long_rows)
        if not may_select or last.gradient_checkpointing:
            return super().target_hidden_states(model, batch, static_shapes)
        indices = batch["target_indices"]
        padded = functional.pad(indices, (0, -len(indices) % fused_loss.ALIGNMENT))

        def select(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(x.flatten(0, 1).index_select(0, padded)[None] for x in inputs)

        with last.get_submodule("attention.output").register_forward_pre_hook(select):
            return self.hidden_states(model, batch, static_shapes)[0, : len(indices)]

    def cross_entropy_sum(
        self, model: Any, batch: Batch, transform: Callable[[Tensor], Tensor]
    ) -> Tensor:
        if FUSED_LOSS not in self.names or not torch.is_grad_enabled():
            return super().cross_entropy_sum(model, batch, transform)
        indices, output = batch["target_indices"], model.get_output_embeddings()
        padding = (0, -len(indices) % fused_loss.ALIGNMENT)
        padded = batch | {"target_indices": functional.pad(indices, padding)}
        hidden = transform(target_hidden_states(model, padded, False))
        softmax: fused_loss.Softmax = fused_loss.softmax_gradient
        if COMPILED in self.names:
            softmax = fused_loss.compiled_softmax_gradient(compile_function)
        dtype = dtype_of_products(output.weight)
        # bf16 logits leave room for twice the tokens. In fp16 their summed gradient might overflow.
        size = tokens_per_slice(hidden.device) * (2 if dtype == torch.bfloat16 else 1)
        with without_autocast(hidden.device):
            total: Tensor = fused_loss.FusedCrossEntropy.apply(  # type: ignore[no-untyped-call]
                hidden.float(), output.weight, output.bias, batch["targets"], dtype, size, softmax
            )
        return total


def layers_of(model: Any) -> nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def use_kernels(model: Any, names: tuple[str, ...]) -> None:
    """Have the model compute with these kernels, and no others. With none it is stock again."""
    if earlier := vars(model).pop(KERNELS_ATTRIBUTE, None):
        earlier.undo.close()
    if not names:
        return
    kernels = vars(model)[KERNELS_ATTRIBUTE] = FastKernels(names)
    if kernels.attend:
        _replace_attention(model, kernels)
    if COMPILED in names:
        # The number of targets varies, and a graph is for fixed shapes.
        for layer in layers_of(model)[: -1 if TARGETS_ONLY in names else None]:
            _replace_forward(layer, _compiled_in_training(layer), kernels.undo)


def _replace_attention(model: Any, kernels: FastKernels) -> None:
    config = model.config
    if replacements := family_of(config).own_attention(model):
        for module, forward in replacements:
            # With a bound method all layers share one compiled graph. With a partial they do not.
            _replace_forward(module, MethodType(forward, module), kernels.undo)
    else:
        transformers.AttentionInterface.register(_IMPLEMENTATION, _attention_forward)
        kernels.stock_implementation = config._attn_implementation  # noqa: SLF001
        _switch_attention(config, _IMPLEMENTATION, kernels.undo)


def _switch_attention(config: Any, implementation: str, undo: ExitStack) -> None:
    undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)  # noqa: SLF001
    config._attn_implementation = implementation  # noqa: SLF001


@contextmanager
def stock_attention(model: Any) -> Iterator[None]:
    """Let a causal model generate for a while. The kernels know no cache of keys and values."""
    kernels = kernels_of(model)
    with ExitStack() as undo:
        if isinstance(kernels, FastKernels) and kernels.stock_implementation:
            _switch_attention(model.config, kernels.stock_implementation, undo)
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
