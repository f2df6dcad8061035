"""The model of a run with --lora: the frozen weights of --init, with adapters.

Checkpoints hold only the adapters, so such a run needs its --init for as long as it trains.
"""

from collections.abc import Callable
from typing import Any

import psutil
import torch

from corpusmill._base.hashing import seed_of
from corpusmill._model import lora
from corpusmill._model.building import copy_weights, weights_digest
from corpusmill._model.configs import config_from_dict
from corpusmill._model.families import family_of
from corpusmill._parallel.sharded_init import meta_model
from corpusmill._parallel.shards import count_parameters, edit_in_full, move_model
from corpusmill._run.folder import RunState
from corpusmill._run.recipe import Lora, Recipe

_DIGEST = "digest_of_init"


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


def model_to_merge(state: RunState, trained: Any) -> Any:
    """Build it on the CPU: in fp32, where merging loses nothing, if there is room for that."""
    assert state.recipe
    room = psutil.virtual_memory().available + sum(p.nbytes for p in trained.parameters())
    has_room = 1.25 * 4 * count_parameters(trained) < room
    dtype = torch.float32 if has_room else torch.float16
    model = adapted_model(state.recipe, trained, torch.device("cpu"), dtype)
    state.require_same_init(init_digest(model))
    return model


def merge(model: Any) -> Any:
    """Return the plain model, with all its weights of one type."""
    model = lora.merged(model)
    is_half = any(parameter.dtype == torch.float16 for parameter in model.parameters())
    return model.half() if is_half else model


@torch.no_grad()
def ready_to_merge(model: Any, state: RunState, load_trained: Callable[[], Any]) -> Any:
    """Put a trained model's adapters on the weights of --init as those were before rounding."""
    if all(parameter.dtype == torch.float32 for parameter in model.parameters()):
        return model
    exact = model_to_merge(state, load_trained())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            exact.get_parameter(name).copy_(parameter)
    return exact
