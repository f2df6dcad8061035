"""Deciding what a call trains: from its options and the run's state to a recipe, rows and steps."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._device.devices import (
    check_precision,
    choose_device,
    free_memory,
)
from corpusmill._model import configs
from corpusmill._model.families import Family, family_of
from corpusmill._model.sizes import Size
from corpusmill._parallel.distributed import DataParallel, FullySharded
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.strategy import Strategy
from corpusmill._parallel.tensor_parallel import TensorParallel
from corpusmill._run.changes import recipe_changes, refuse_changes
from corpusmill._run.corpora import Corpora
from corpusmill._run.data import BatchLoader, RunData
from corpusmill._run.folder import Execution, Run
from corpusmill._run.held_out import with_true_validation
from corpusmill._run.recipe import DataSpec, Objective, OptimizerSpec, Recipe
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train import branching, defaults
from corpusmill._train.autotune.build import Built, build_trainer
from corpusmill._train.autotune.workload import DeviceOptions, TrialBudget, Workload
from corpusmill._train.call import Call
from corpusmill._train.defaults import Sizing
from corpusmill._train.objectives import (
    CORPUS_LOSSES,
    TokenPrediction,
    check_corpora,
    choose_objective,
    loss_of,
    tokenizer_for,
)
from corpusmill._train.optimizers import optimizer_of
from corpusmill._train.settings import CallSettings, TrainOptions
from corpusmill._train.starts import asked_starter, starter_of
from corpusmill._train.step import WholeBatchLoss

STRATEGIES = {kind.name: kind for kind in (Strategy, DataParallel, FullySharded, TensorParallel)}


def resolve(
    call: Call, corpora: Corpora, options: TrainOptions, sizing: Sizing
) -> tuple[RunData, Strategy, int]:
    """Keep the run's recipe if anything has been saved under it, and otherwise make a new one.

    Return the data, how the ranks share the work, and the length that is asked for.
    """
    run, state, console = call.run, call.state, call.console
    state.refuse_if_fine_tuned(run)
    kept = state.recipe if run.has_saved(state) else None
    if kept:
        assert state.corpus
        recipe = kept
        check_corpora(corpora, recipe.objective.name)
        refuse_changes(run, recipe_changes(recipe, options.given_for_recipe()))
        corpora = corpora.original_versions(run, recipe, state.corpus, console)
        if state.additions:
            corpora = corpora.with_additions(recipe.data.corpora[0].fingerprint, state.additions)
        tokenizer = tokenizer_for(corpora, recipe.objective.name, recipe.data.per_document)
    else:
        refuse_to_finish_new_run(call.settings)
        corpora.refuse_if_unfit()
        if options.recipe.branch:
            corpora = branching.as_parent_had(corpora, options.recipe.branch, state.additions)
        state.additions = corpora.additions
        recipe, tokenizer = fresh_recipe(corpora, options, sizing, call.ranks, console)
        is_given = "validation_fraction" in options.given
        may_grow = not (is_given or options.recipe.branch)
        recipe = with_true_validation(recipe, corpora.versions, is_given, may_grow, console)

    strategy, spec = strategy_for(recipe, call.settings, call.ranks, console), recipe.data
    if not kept and spec.packing != "none" and not spec.attention.keeps_documents_apart:
        console.warn(
            f"a {recipe.model.config['model_type']} cannot keep packed documents apart: with "
            f"--packing {spec.packing}, those in one row attend to each other."
        )
    local_rows = strategy.local_rows(spec.batch_size)
    loader = BatchLoader(recipe, corpora.versions, local_rows, corpora.additions)
    usual = state.steps if kept else defaults.default_steps(recipe, corpora, len(loader.rows))
    steps = _steps_asked(call.settings, sizing.tokens, recipe, loader) or usual
    return RunData(recipe, corpora, tokenizer, loader), strategy, steps


def fresh_recipe(
    corpora: Corpora, options: TrainOptions, sizing: Sizing, ranks: Ranks, console: Console
) -> tuple[Recipe, Tokenizer]:
    if options.recipe.branch:
        return branching.branch_recipe(corpora, options, console)
    sharing_rows = STRATEGIES[options.call.parallel](ranks).data_parallel_size
    return defaults.new_recipe(corpora, options, sizing, sharing_rows, console)


def strategy_for(recipe: Recipe, call: CallSettings, ranks: Ranks, console: Console) -> Strategy:
    config = configs.config_from_dict(recipe.model.config)
    strategy = _checked_strategy(call.parallel, ranks, config, recipe.data.batch_size)
    starter_of(recipe).check_call(call)
    CORPUS_LOSSES[recipe.objective.name].check_call(call)
    if strategy.name and ranks.world_size == 1:
        console.say(f"There is one process, so --parallel {strategy.name} has nothing to share.")
        return Strategy(ranks)
    return strategy


def workload_of(
    config: dict[str, Any], objective: Objective, data: DataSpec, optimizer: OptimizerSpec
) -> Workload:
    """Describe the work of a step on a plain language model."""
    loss = loss_of(objective, data)
    rows = loss.rows_per_example if isinstance(loss, WholeBatchLoss) else 1
    return Workload(
        config=config,
        objective=partial(loss_of, objective, data),
        optimizer=optimizer_of(optimizer),
        batch_size=data.batch_size * rows,
        compares_rows=isinstance(loss, WholeBatchLoss),
        seq_len=data.seq_len,
        mean_length=data.mean_length,
        target_share=loss.target_share(),
        unsuited_kernels=loss.unsuited_kernels,
    )


def trainer_for(
    recipe: Recipe,
    strategy: Strategy,
    call: CallSettings,
    trials: TrialBudget,
    console: Console,
    saved: Execution | None = None,
) -> Built:
    """All ranks call this. `saved` is how the run was computed so far."""
    plain = workload_of(recipe.model.config, recipe.objective, recipe.data, recipe.optimizer)
    seeded = replace(plain, seed=recipe.seed, earlier_steps=recipe.schedule.earlier_steps)
    options = DeviceOptions(
        call.device, call.precision, call.kernels, call.micro_batch_size, call.device_memory
    )
    workload = starter_of(recipe).adapt(seeded)
    built = build_trainer(workload, strategy, options, trials, console, saved)
    trainer = built.trainer
    if recipe.objective.sampled_logits and isinstance(trainer.objective, TokenPrediction):
        # Any counts do for a timing. A run gives its own in `prepare`.
        trainer.objective.sample_by(trainer, torch.ones(trainer.model.config.vocab_size))
    return built


def _steps_asked(
    call: CallSettings, tokens: int | None, recipe: Recipe, loader: BatchLoader
) -> int | None:
    """--finish is added to a run's usual command, so it overrules the length that that gives."""
    if call.finish:
        return None
    if tokens:
        return math.ceil(tokens / (recipe.data.batch_size * loader.rows.tokens_per_row))
    if call.epochs:
        return math.ceil(call.epochs * len(loader.rows) / recipe.data.batch_size)
    return call.steps


def refuse_to_finish_new_run(call: CallSettings) -> None:
    if call.finish:
        raise CorpusmillError(
            f"--finish ends a run that has begun, and {Run(call.out)} has saved nothing. "
            "Check --out, or leave out --finish."
        )


def check_without_corpus(
    options: TrainOptions, size_name: str | None, ranks: Ranks
) -> tuple[Family, Size]:
    """Find the mistakes that show before there is a corpus. Return the model's family and size."""
    given, call = options.recipe, options.call
    refuse_to_finish_new_run(call)
    device = choose_device(call.device, ranks)
    check_precision(call.precision, device)
    free_memory(device, call.device_memory)
    if given.branch:
        parent = branching.open_parent(given.branch)
        branching.changes_from(parent, options)
        config, size = parent.config, configs.size_of(parent.config)
    else:
        config, size, _ = asked_starter(options).choose_config(given, size_name)
    family = family_of(config)
    objective = choose_objective(config, options.rows.objective)
    if not given.branch:
        asked_starter(options).check_options(options, config)
        # Whether the objective is dpo may be left to the corpus.
        CORPUS_LOSSES["dpo" if given.beta else objective].check_options(options, config)
    family.check(config, options.seq_len or configs.default_seq_len(config, size))
    _checked_strategy(call.parallel, ranks, config, given.batch_size)
    return family, size


def _checked_strategy(
    name: str | None, ranks: Ranks, config: Any, batch_size: int | None
) -> Strategy:
    strategy = STRATEGIES[name](ranks)
    strategy.check_model(config)
    if batch_size:
        strategy.check_batch_size(batch_size)
    return strategy
