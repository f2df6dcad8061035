"""The model of a run with --lora: the frozen weights of --init, with adapters.

Checkpoints hold only the adapters, so such a run needs its --init for as long as it trains.
"""

from typing import Any

import psutil
import torch

from corpusmill._base.console import SilentConsole
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._model import lora
from corpusmill._model.building import copy_weights, weights_digest
from corpusmill._model.configs import config_from_dict
from corpusmill._model.families import family_of
from corpusmill._parallel.sharded_init import meta_model
from corpusmill._parallel.shards import count_parameters, edit_in_full, move_model
from corpusmill._run.recipe import Recipe

_DIGEST = "digest_of_init"


def adapted_model(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> Any:
    """Build the model with new adapters. The frozen matrices never exist but in `dtype`."""
    from corpusmill._run.pretrained import open_to_train  # That module builds such models too.

    assert recipe.init
    assert recipe.lora
    source = open_to_train(recipe.init)
    trained, _, missing = source.load(SilentConsole(), keep_dtype=True)
    if missing:
        raise CorpusmillError(
            f"{source.described} has no language-model head, which --lora would leave untrained. "
            "Leave out --lora."
        )
    config = config_from_dict(recipe.config)
    model = meta_model(config)
    family_of(config).prepare_for_training(model)
    for layer in lora.adapted_layers(model).values():
        layer.weight = torch.nn.Parameter(layer.weight.to(dtype))
    move_model(model, device)
    copy_weights(trained, model, edit_in_full)
    vars(model)[_DIGEST] = weights_digest(trained)
    torch.manual_seed(seed_of("adapters", recipe.seed))
    lora.add_adapters(model, recipe.lora.rank, recipe.lora.alpha, recipe.lora.trains_embeddings)
    return model.train()


def checked_init(model: Any, recipe: Recipe, expected: str) -> str:
    """Return the digest of the frozen weights, which must be the `expected` one if there is any."""
    return require_same_init(vars(model)[_DIGEST], recipe, expected)


def require_same_init(found: str, recipe: Recipe, expected: str) -> str:
    if expected and found != expected:
        raise CorpusmillError(
            f"The weights of --init {recipe.init} have changed since this run began, and it still "
            "needs them. Put them back, or name another --out for a new run."
        )
    return found


def model_to_merge(recipe: Recipe, init_digest: str) -> Any:
    """Build it on the CPU: in fp32, where merging loses nothing, if there is room for that."""
    fp32_bytes = 4 * count_parameters(meta_model(config_from_dict(recipe.config)))
    has_room = 1.25 * fp32_bytes < psutil.virtual_memory().available
    model = adapted_model(recipe, torch.device("cpu"), torch.float32 if has_room else torch.float16)
    checked_init(model, recipe, init_digest)
    return model


def merge(model: Any) -> Any:
    """Return the plain model, with all its weights of one type."""
    model = lora.merged(model)
    is_half = any(parameter.dtype == torch.float16 for parameter in model.parameters())
    return model.half() if is_half else model


@torch.no_grad()
def ready_to_merge(model: Any, recipe: Recipe) -> Any:
    """Put a trained model's adapters on the weights of --init as those were before rounding."""
    if all(parameter.dtype == torch.float32 for parameter in model.parameters()):
        return model
    exact = model_to_merge(recipe, vars(model)[_DIGEST])
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            exact.get_parameter(name).copy_(parameter)
    return exact
