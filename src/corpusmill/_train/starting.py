"""The weights before a run's first step: fresh ones, those of --init, or a parent's checkpoint."""

from typing import Any

import torch

from corpusmill._base.console import Console, SilentConsole
from corpusmill._model.building import copy_weights
from corpusmill._model.initial_weights import set_initial_weights
from corpusmill._parallel.shards import edit_in_full
from corpusmill._run.adapting import adapted_model
from corpusmill._run.pretrained import open_to_train
from corpusmill._train.branching import restore_parent
from corpusmill._train.spec import RunSpec
from corpusmill._train.step import Trainer
from corpusmill._train.training_state import stored_shards


def start(trainer: Trainer, spec: RunSpec, console: Console) -> None:
    """Make a trainer that has just been built ready for step 1. All ranks call this."""
    recipe, strategy, model = spec.recipe, spec.strategy, trainer.model
    step = None
    with strategy.ranks.independently():
        if recipe.branch:
            restore_parent(trainer, recipe.branch)
        elif not recipe.lora:  # A model with adapters is built from --init.
            strategy.init_weights(model, recipe.seed)
            if recipe.init:
                step = _copy_trained(recipe.init, model, strategy.shards_weights, console)
            elif recipe.tuning:
                counts = torch.from_numpy(spec.loader.count_targets(model.config.vocab_size))
                set_initial_weights(model, recipe.seed, counts, edit_in_full)
    # A run that is still training may save between one rank's look and another's.
    strategy.ranks.require_same({"the step of --init": step})


def start_again(trainer: Trainer, spec: RunSpec) -> None:
    """Put back the weights of --init, after training. All ranks call this."""
    if not spec.recipe.lora:
        start(trainer, spec, SilentConsole())
        return
    with spec.strategy.ranks.independently():
        untrained = adapted_model(spec.recipe, torch.device("cpu"), torch.float16)
        for (_, shard), (_, first) in zip(
            stored_shards(trainer.model), stored_shards(untrained), strict=True
        ):
            shard.local.copy_(first.local)


def _copy_trained(init: str, model: Any, is_sharded: bool, console: Console) -> int | None:
    """Overwrite the fresh weights with those that --init has. Return its step, if it is a run."""
    source = open_to_train(init)
    trained, step, missing = source.load(console, keep_dtype=is_sharded)
    if missing or not trained.get_output_embeddings():
        console.warn(
            f"{source.described} has no language-model head, so that starts from fresh weights."
        )
    copy_weights(trained, model, edit_in_full)
    return step
