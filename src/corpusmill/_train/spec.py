"""Deciding what a call trains: from its options and the run's state to a recipe, rows and steps."""

import math
from dataclasses import dataclass
from fractions import Fraction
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
from corpusmill._model.building import fresh_model
from corpusmill._model.families import Family, family_of
from corpusmill._model.kernels.switching import COMPILED, FUSED_LOSS
from corpusmill._model.sizes import Size
from corpusmill._parallel.distributed import DataParallel, FullySharded
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.shards import move_model
from corpusmill._parallel.strategy import Strategy
from corpusmill._parallel.tensor_parallel import TensorParallel
from corpusmill._run.adapting import adapted_model
from corpusmill._run.data import BatchLoader, Corpora
from corpusmill._run.folder import Execution, Run, RunState
from corpusmill._run.held_out import settle_fraction
from corpusmill._run.recipe import PackedAttention, Recipe
from corpusmill._run.settings import CallSettings, TrainOptions
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train import branching, defaults
from corpusmill._train.autotune.build import Built, build_trainer
from corpusmill._train.autotune.workload import DeviceOptions, TrialBudget, Workload
from corpusmill._train.objectives import (
    TokenPrediction,
    check_corpora,
    choose_objective,
    objective_of,
    tokenizer_for,
)
from corpusmill._train.optimizers import optimizer_of

STRATEGIES = {kind.name: kind for kind in (Strategy, DataParallel, FullySharded, TensorParallel)}


@dataclass
class TrainerSpec:
    """What is to be trained, for how long, and how the ranks share the work."""

    recipe: Recipe
    steps: int
    strategy: Strategy

    def build_trainer(
        self, saved: Execution | None, call: CallSettings, console: Console, steps_done: int = 0
    ) -> Built:
        """All ranks call this. `saved` is how the run was computed so far."""
        seconds = min(call.time_limit or math.inf, call.budget or math.inf)
        budget = TrialBudget(self.steps, steps_done, seconds)
        workload, options = workload_of(self.recipe), device_options(call)
        return build_trainer(workload, self.strategy, options, budget, console, saved)


def device_options(call: CallSettings) -> DeviceOptions:
    return DeviceOptions(
        call.device, call.precision, call.kernels, call.micro_batch_size, call.device_memory
    )


def workload_of(recipe: Recipe) -> Workload:
    objective = objective_of(recipe)
    share = objective.target_share() if isinstance(objective, TokenPrediction) else 1.0
    build = _build_task_model if recipe.task else adapted_model if recipe.lora else None
    unsuited = (FUSED_LOSS, COMPILED) if recipe.preference else ()
    return Workload(
        config=recipe.config,
        objective=partial(objective_of, recipe),
        optimizer=optimizer_of(recipe),
        batch_size=recipe.batch_size,
        seq_len=recipe.seq_len,
        mean_length=recipe.mean_length,
        target_share=None if recipe.task else share,
        build_model=partial(build, recipe) if build else None,
        has_frozen_matrices=bool(recipe.lora),
        unsuited_kernels=dict.fromkeys(unsuited, "it does not know preference pairs"),
        seed=recipe.seed,
        earlier_steps=recipe.earlier_steps,
    )


def _build_task_model(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> Any:
    assert recipe.task
    config = configs.config_from_dict(recipe.config)
    model = fresh_model(config, recipe.seed, recipe.head)
    family_of(config).prepare_for_task(model)
    model.get_input_embeddings().requires_grad_(not recipe.task.freezes_embeddings)
    move_model(model, device)
    return model.train()


@dataclass
class RunSpec(TrainerSpec):
    """The same, with the rows that a language model is trained on."""

    tokenizer: Tokenizer
    corpora: Corpora
    loader: BatchLoader

    @property
    def useful_steps(self) -> int | None:
        """After these steps, every corpus has had as many passes as help."""
        passes, rows = self.recipe.useful_passes, self.loader.rows
        if passes is None:
            return None
        needed = (
            (passes * len(part) - start) / rate
            for part, rate, start in zip(rows.parts, rows.rates, rows.starts, strict=True)
        )
        # A branch may start with those passes behind it, and still gets one.
        return math.ceil(max([Fraction(len(rows)), *needed]) / self.recipe.batch_size)


def resolve_spec(
    corpora: Corpora,
    run: Run,
    state: RunState,
    options: TrainOptions,
    ranks: Ranks,
    console: Console,
) -> RunSpec:
    """Keep the run's recipe if anything has been saved under it, and otherwise make a new one."""
    state.refuse_if_fine_tuned(run)
    kept = state.recipe if run.has_saved(state) else None
    if kept:
        assert state.corpus
        recipe = kept
        check_corpora(corpora, recipe.objective)
        recipe.refuse_changes(options, run)
        corpora = corpora.original_versions(run, recipe, state.corpus, console)
        tokenizer = tokenizer_for(corpora, recipe.objective, recipe.document_settings)
    else:
        refuse_to_finish_new_run(options.call)
        corpora.refuse_if_unfit()
        recipe, tokenizer = fresh_recipe(corpora, options, ranks, console)
        settle_fraction(recipe, corpora.members, "validation_fraction" in options.given, console)

    config = configs.config_from_dict(recipe.config)
    strategy = strategy_for(recipe, options.call, ranks, console)
    family = family_of(config)
    if not kept and recipe.packing != "none" and not family.keeps_documents_apart:
        console.warn(
            f"a {config.model_type} cannot keep packed documents apart: with --packing "
            f"{recipe.packing}, those in one row attend to each other."
        )
    if not (kept and recipe.attention):
        recipe.attention = PackedAttention(family.keeps_documents_apart, family.gap(config))
    loader = BatchLoader(recipe, corpora.members, strategy.local_rows(recipe.batch_size))

    usual = state.steps if kept else defaults.default_steps(recipe, corpora, len(loader.rows))
    steps = _steps_asked(options.call, recipe, loader) or usual
    return RunSpec(recipe, steps, strategy, tokenizer, corpora, loader)


def fresh_recipe(
    corpora: Corpora, options: TrainOptions, ranks: Ranks, console: Console
) -> tuple[Recipe, Tokenizer]:
    if options.recipe.branch:
        return branching.branch_recipe(corpora, options, console)
    sharing_rows = STRATEGIES[options.call.parallel](ranks).data_parallel_size
    return defaults.new_recipe(corpora, options, sharing_rows, console)


def strategy_for(recipe: Recipe, call: CallSettings, ranks: Ranks, console: Console) -> Strategy:
    config = configs.config_from_dict(recipe.config)
    strategy = _checked_strategy(call.parallel, ranks, config, recipe.batch_size)
    if strategy.shards_weights and (recipe.lora or recipe.preference):
        what = "--lora" if recipe.lora else "--objective dpo"
        raise CorpusmillError(f"{what} does not run under --parallel {strategy.name}. Use ddp.")
    if strategy.name and ranks.world_size == 1:
        console.say(f"There is one process, so --parallel {strategy.name} has nothing to share.")
        return Strategy(ranks)
    return strategy


def _steps_asked(call: CallSettings, recipe: Recipe, loader: BatchLoader) -> int | None:
    """--finish is added to a run's usual command, so it overrules the length that that gives."""
    if call.finish:
        return None
    if call.tokens:
        return math.ceil(call.tokens / (recipe.batch_size * loader.rows.tokens_per_row))
    if call.epochs:
        return math.ceil(call.epochs * len(loader.rows) / recipe.batch_size)
    return call.steps


def refuse_to_finish_new_run(call: CallSettings) -> None:
    if call.finish:
        raise CorpusmillError(
            f"--finish ends a run that has begun, and {Run(call.out)} has saved nothing. "
            "Check --out, or leave out --finish."
        )


def check_without_corpus(options: TrainOptions, ranks: Ranks) -> tuple[Family, Size]:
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
        config, size = configs.choose_config(
            given.model, given.size, given.init, defaults.load_config
        )
    family = family_of(config)
    objective = choose_objective(config, options.rows.objective)
    if not given.branch:  # Whether the objective is dpo may be left to the corpus.
        defaults.check_adapting(options, config, "dpo" if given.beta else objective)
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
