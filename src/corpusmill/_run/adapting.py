"""The model of a run with --lora: the frozen weights of --init, with adapters.

Checkpoints hold only the adapters, so such a run needs its --init for as long as it trains.
"""

from collections.abc import Callable
from typing import Any

import torch

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._base.units import format_size
from corpusmill._device.devices import free_memory
from corpusmill._model import lora
from corpusmill._model.building import convert_weights, copy_weights, weights_digest
from corpusmill._model.configs import config_from_dict
from corpusmill._model.families import family_of
from corpusmill._parallel.sharded_init import meta_model
from corpusmill._parallel.shards import count_parameters, edit_in_full, move_model
from corpusmill._run.folder import RunState
from corpusmill._run.recipe import Lora, Recipe

_DIGEST = "digest_of_init"
_CPU = torch.device("cpu")
_HALF = torch.float16  # bf16 has too few digits for the adapters' small changes.
_HEADROOM = 1.1  # Merging a matrix takes a copy of it.


def adapted_model(recipe: Recipe, trained: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Build the model with new adapters. The frozen matrices never exist but in `dtype`."""
    start = recipe.start.origin
    assert isinstance(start, Lora)
    config = config_from_dict(recipe.model.config)
    model = meta_model(config)
    family_of(config).prepare_for_training(model)
    for layer in lora.adapted_layers(model).values():
        layer.weight = torch.nn.Parameter(layer.weight.to(dtype))
    move_model(model, device)
    copy_weights(trained, model, edit_in_full)
    vars(model)[_DIGEST] = weights_digest(trained)
    torch.manual_seed(seed_of("adapters", recipe.seed))
    lora.add_adapters(model, start.rank, start.alpha, start.trains_embeddings)
    return model.train()


def init_digest(model: Any) -> str:
    """Identify the weights of --init. A model without adapters must not have trained yet."""
    return str(vars(model).get(_DIGEST) or weights_digest(model))


def _room_on_host() -> float:
    """Weights that are mapped from their files take none of it."""
    return free_memory(_CPU, None) / _HEADROOM


def model_to_merge(state: RunState, trained: Any) -> Any:
    """Build it on the CPU: in fp32, where merging loses nothing, if there is room for that."""
    half_bytes, room = 2 * count_parameters(trained), _room_on_host()
    if half_bytes > room:
        raise CorpusmillError(
            f"Merging the adapters takes {format_size(half_bytes)} of memory, and there is room "
            f"for {format_size(int(room))}. Let the run finish, which merges them where it "
            "trains, or use a larger machine."
        )
    return model_to_merge_on(_CPU, 2 * half_bytes <= room, state, trained)


def model_to_merge_on(device: torch.device, in_fp32: bool, state: RunState, trained: Any) -> Any:
    assert state.recipe
    model = adapted_model(state.recipe, trained, device, torch.float32 if in_fp32 else _HALF)
    state.require_same_init(init_digest(model))
    return model


def merge(model: Any) -> Any:
    """Return the plain model, with all its weights of one type."""
    model = lora.merged(model)
    if any(parameter.dtype == _HALF for parameter in model.parameters()):
        convert_weights(model, model.device, _HALF)
    return model


@torch.no_grad()
def ready_to_merge(model: Any, state: RunState, load_trained: Callable[[], Any]) -> Any:
    """Put a trained model's adapters on the weights of --init as those were before rounding.

    Without room for those, the model is merged where it is, which takes no more memory.
    """
    if all(parameter.dtype == torch.float32 for parameter in model.parameters()):
        return model
    if 4 * count_parameters(model) > _room_on_host():
        lora.store_frozen_as(model, _HALF)
        return model
    exact = model_to_merge_on(_CPU, True, state, load_trained())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            exact.get_parameter(name).copy_(parameter)
    return exact
