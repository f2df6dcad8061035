"""Deciding what a call trains: from its options and the run's state to a recipe, rows and steps."""

import math
from dataclasses import dataclass
from typing import Any

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.run_folders import find_run
from corpusmill._base.settings import non_defaults
from corpusmill._model import configs
from corpusmill._model.families import Family, family_of
from corpusmill._model.sizes import Size
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.strategies import DataParallel, FullySharded, Strategy
from corpusmill._parallel.tensor_parallel import TensorParallel
from corpusmill._rows.fim import Fim
from corpusmill._rows.selection import usual_validation_fraction
from corpusmill._rows.settings import DocumentSettings, Packing
from corpusmill._tokenize.tokenizer import Tokenizer, vocabulary
from corpusmill._train import optimizers, schedules
from corpusmill._train.data import BatchLoader, Corpora
from corpusmill._train.devices import choose_device, choose_precision, free_memory
from corpusmill._train.objectives import OBJECTIVES, choose_objective
from corpusmill._train.pretrained import Pretrained, open_to_train
from corpusmill._train.recipe import PackedAttention, Recipe, absolute_if_local, model_digest
from corpusmill._train.run import Run, RunState
from corpusmill._train.settings import TrainOptions

STRATEGIES = {kind.name: kind for kind in (Strategy, DataParallel, FullySharded, TensorParallel)}

_MIN_DEFAULT_STEPS = 100
_WEIGHT_DECAY = 0.1
# Trained weights want a gentler rate, and need little time to reach it.
_INIT_LR_FACTOR = 0.2
_INIT_MAX_WARMUP_STEPS = 50


@dataclass
class TrainerSpec:
    """What is to be trained, for how long, and how the ranks share the work."""

    tokenizer: Tokenizer
    recipe: Recipe
    steps: int
    strategy: Strategy


@dataclass
class RunSpec(TrainerSpec):
    """The same, with the rows that a language model is trained on."""

    corpora: Corpora
    loader: BatchLoader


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
    has_saved = state.has_saved or any(run.checkpoints.glob("step-*"))
    kept = state.recipe if has_saved else None
    if kept:
        assert state.corpus
        recipe = kept
        _check_corpora(corpora, recipe.objective)
        recipe.refuse_changes(options, run)
        corpora = corpora.original_versions(run, recipe, state.corpus, console)
        tokenizer = _tokenizer(corpora, recipe.objective, recipe.document_settings, console)
    else:
        recipe, tokenizer = _new_recipe(corpora, options, console)

    config = configs.config_from_dict(recipe.config)
    strategy = _checked_strategy(options.call.parallel, ranks, config, recipe.batch_size)
    if strategy.name and ranks.world_size == 1:
        console.say(f"There is one process, so --parallel {strategy.name} has nothing to share.")
        strategy = Strategy(ranks)

    family = family_of(config)
    if not kept and recipe.packing != "none" and not family.keeps_documents_apart:
        console.warn(
            f"a {config.model_type} cannot keep packed documents apart: with --packing "
            f"{recipe.packing}, those in one row attend to each other."
        )
    recipe.attention = PackedAttention(family.keeps_documents_apart, family.gap(config))
    loader = BatchLoader(recipe, corpora.members, strategy.local_rows(recipe.batch_size))

    one_epoch = math.ceil(len(loader.rows) / recipe.batch_size)
    default_steps = state.steps if kept else max(one_epoch, _MIN_DEFAULT_STEPS)
    steps = options.call.steps or default_steps
    return RunSpec(tokenizer, recipe, steps, strategy, corpora, loader)


def check_without_corpus(options: TrainOptions, ranks: Ranks) -> tuple[Family, Size]:
    """Find the mistakes that show before there is a corpus. Return the model's family and size."""
    given, call = options.recipe, options.call
    device = choose_device(call.device, ranks)
    choose_precision(call.precision, device, None)
    free_memory(device, call.device_memory)
    config, size = configs.choose_config(given.model, given.size, given.init, _load_config)
    family = family_of(config)
    choose_objective(config, options.rows.objective)
    family.check(config, options.seq_len or configs.default_seq_len(config, size))
    _checked_strategy(call.parallel, ranks, config, given.batch_size)
    return family, size


def _load_config(name: str, option: str) -> Any:
    if find_run(name):
        return open_to_train(name, option).config
    return configs.load_config(name, option)


def _check_same_tokenizer(init: Pretrained, tokenizer: Tokenizer, console: Console) -> None:
    """Refuse embeddings that were trained under another vocabulary. Added tokens are fine."""
    try:
        old = vocabulary(msgspec.json.decode(init.tokenizer.json))
    except CorpusmillError:
        console.warn(f"{init.described} has no tokenizer to compare with the corpus's tokenizer.")
        return
    new = vocabulary(msgspec.json.decode(tokenizer.json))
    if any(new.get(token) != id for token, id in old.items()):
        raise CorpusmillError(
            f"{init.described} was trained with another tokenizer than the corpus's "
            f"({tokenizer.info.name}). Prepare the corpus with --tokenizer {init.name}."
        )


def _checked_strategy(
    name: str | None, ranks: Ranks, config: Any, batch_size: int | None
) -> Strategy:
    strategy = STRATEGIES[name](ranks)
    strategy.check_model(config)
    if batch_size:
        strategy.check_batch_size(batch_size)
    return strategy


def _check_corpora(corpora: Corpora, objective: str) -> None:
    for corpus in corpora.members:
        OBJECTIVES[objective].check_corpus(corpus)


def _tokenizer(
    corpora: Corpora, objective: str, per_document: DocumentSettings, console: Console
) -> Tokenizer:
    """Return the model's tokenizer, which is the corpus's with any tokens that the rows add."""
    tokenizer = corpora.load_tokenizer(console)
    if OBJECTIVES[objective].row_objective == "fim":
        return tokenizer.with_tokens(Fim.of(tokenizer, per_document).added)
    return tokenizer


def _new_recipe(
    corpora: Corpora, options: TrainOptions, console: Console
) -> tuple[Recipe, Tokenizer]:
    """Fill in what was not given with what suits the model's family and size, and the corpus."""
    given, rows = options.recipe, options.rows
    config, size = configs.choose_config(given.model, given.size, given.init, _load_config)
    family = family_of(config)
    objective = choose_objective(config, rows.objective)
    row_objective = OBJECTIVES[objective].row_objective
    _check_corpora(corpora, objective)
    tokenizer = _tokenizer(corpora, objective, options.per_document, console)
    seq_len = options.seq_len or configs.default_seq_len(config, size)
    configs.fit_to_corpus(config, tokenizer.info, seq_len, given.init, given.dropout)

    lr, warmup_steps = size.lr * family.lr_factor, size.warmup_steps
    if given.init:
        _check_same_tokenizer(open_to_train(given.init), tokenizer, console)
        lr, warmup_steps = lr * _INIT_LR_FACTOR, min(warmup_steps, _INIT_MAX_WARMUP_STEPS)
    validation_fraction = rows.validation_fraction
    if "validation_fraction" not in options.given:
        validation_fraction = usual_validation_fraction(max(map(len, corpora.members)))
    model = given.model or family.name or config.model_type

    recipe = Recipe(
        fingerprint=corpora.members[0].fingerprint,
        mixture=corpora.entries() if len(corpora.members) > 1 else [],
        tokenizer=tokenizer.info.identity,
        model=model,
        model_digest=model_digest(model),
        size=size.name,
        init=given.init and absolute_if_local(given.init),
        init_type=given.init and _load_config(given.init, "--init").model_type,
        config=configs.config_to_dict(config),
        dropout=given.dropout,
        objective=objective,
        rows_like=row_objective if row_objective != objective else None,
        seq_len=seq_len,
        packing=rows.packing or _default_packing(family, corpora, options.per_document),
        mask_probability=rows.mask_probability,
        whole_word_masking=rows.whole_word,
        examples=non_defaults(options.per_document),
        needs_target=True,
        validation_fraction=validation_fraction,
        seed=rows.seed,
        batch_size=given.batch_size or max(1, size.tokens_per_step // seq_len),
        optimizer=optimizers.NEW_RUN_OPTIMIZER,
        weight_decay=_WEIGHT_DECAY if given.weight_decay is None else given.weight_decay,
        schedule=schedules.NEW_RUN_SCHEDULE,
        lr=given.lr or round(lr, 10),
        warmup_steps=given.warmup_steps or warmup_steps,
    )
    return recipe, tokenizer


def _default_packing(family: Family, corpora: Corpora, per_document: DocumentSettings) -> Packing:
    """`concat` splits documents between rows, which suits neither examples nor truncation."""
    truncates = bool(per_document.cut_field) or per_document.too_long == "cut"
    has_examples = any(corpus.holds["examples"] for corpus in corpora.members)
    if family.packing == "concat" and (truncates or has_examples):
        return "best-fit"
    return family.packing
