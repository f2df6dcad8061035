"""From a call's settings and what the run has recorded to a model, an optimizer and their rows."""

import math
import platform
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import non_defaults
from corpusmill._corpus import documents_of
from corpusmill._rows.fim import Fim
from corpusmill._rows.masking import IGNORED
from corpusmill._rows.selection import usual_validation_fraction
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train import accelerators, configs, hardware, models, passes
from corpusmill._train.corpora import Corpora
from corpusmill._train.families import Batch, family_of
from corpusmill._train.feed import Feed
from corpusmill._train.learner import Learner
from corpusmill._train.ranks import Ranks
from corpusmill._train.recipe import Reach, Recipe, model_digest, place_of
from corpusmill._train.run import Choices, CorpusFacts, Run, RunState
from corpusmill._train.settings import CallSettings, TrainOptions
from corpusmill._train.shards import move
from corpusmill._train.strategies import FullySharded, Replicated, Strategy
from corpusmill._train.tensor_parallel import TensorParallel

_LEAST_STEPS = 100


@dataclass
class Plan:
    """What is to be trained, on which rows, for how long."""

    corpora: Corpora
    tokenizer: Tokenizer
    recipe: Recipe
    feed: Feed
    steps: int
    strategy: Strategy

    def facts(self) -> CorpusFacts:
        return msgspec.structs.replace(self.corpora.facts(), tokenizer=self.tokenizer.info)


def strategy_of(session: CallSettings, ranks: Ranks) -> Strategy:
    kinds = {kind.name: kind for kind in (Strategy, Replicated, FullySharded, TensorParallel)}
    return kinds[session.parallel](ranks)


def plan(
    corpora: Corpora,
    run: Run,
    record: RunState,
    options: TrainOptions,
    console: Console,
    ranks: Ranks | None = None,
) -> Plan:
    # Until something is saved there is nothing to stay true to.
    kept = record.recipe if record.has_saved or any(run.checkpoints.glob("step-*")) else None
    if kept:
        kept.refuse_changes(options, run)
        corpora = corpora.as_begun(run, record, kept, console)
    tokenizer = corpora.tokenizer(console)
    if (kept or options.rows).objective == "fim":
        fim = Fim.of(tokenizer, kept.example_settings if kept else options.examples)
        tokenizer = tokenizer.with_tokens(fim.added)
    recipe = kept or _new_recipe(options, corpora, tokenizer, console)
    config = configs.restored(recipe.config)
    family, session, ranks = family_of(config), options.call, ranks or Ranks()
    strategy = strategy_of(session, ranks)
    strategy.check(config)
    strategy.check_batch(recipe.batch_size)
    if strategy.name and ranks.count == 1:
        console.say(f"There is one process, so --parallel {strategy.name} has nothing to share.")
        strategy = Strategy(ranks)
    if not kept and recipe.packing != "none" and not family.keeps_apart:
        console.warn(
            f"a {config.model_type} cannot keep packed documents apart: with --packing "
            f"{recipe.packing}, those in one row attend to each other."
        )
    recipe.reach = Reach(family.keeps_apart, family.gap(config))
    feed = Feed(corpora.members, recipe, strategy.own(recipe.batch_size))
    one_pass = max(math.ceil(len(feed.rows) / recipe.batch_size), _LEAST_STEPS)
    steps = session.steps or (record.steps if kept else one_pass)
    return Plan(corpora, tokenizer, recipe, feed, steps, strategy)


def _new_recipe(
    options: TrainOptions,
    corpora: Corpora,
    tokenizer: Tokenizer,
    console: Console,
) -> Recipe:
    settings, rows, examples = options.recipe, options.rows, non_defaults(options.examples)
    config, size = configs.base_config(settings)
    family, objective = family_of(config), configs.objective_of(config, rows.objective)
    seq_len = options.seq_len or configs.default_seq_len(config, size)
    configs.fit(config, tokenizer.info, seq_len, settings)
    if settings.init:
        models.check_same_tokenizer(settings.init, tokenizer, console)
    model = settings.model or family.name or config.model_type
    held_out = usual_validation_fraction(max(map(len, corpora.members)))
    keeps_whole = "cut_field" in examples or examples.get("too_long") == "cut"
    keeps_whole |= any(documents_of(corpus).holds["examples"] for corpus in corpora.members)
    packing = "best-fit" if keeps_whole and family.packing == "concat" else family.packing
    given = settings
    return Recipe(
        fingerprint=corpora.members[0].fingerprint,
        mixture=corpora.parts() if len(corpora.members) > 1 else [],
        examples=examples,
        needs_target=True,
        tokenizer=tokenizer.info.identity,
        model=model,
        model_digest=model_digest(model),
        size=size.name,
        init=given.init and place_of(given.init),
        init_type=given.init and configs.load(given.init, "--init").model_type,
        config=configs.stored(config),
        objective=objective,
        seq_len=seq_len,
        batch_size=given.batch_size or max(1, size.step_tokens // seq_len),
        # Trained weights want a gentler rate, and need little time to reach it.
        lr=given.lr or round(size.lr * family.lr_factor * (0.2 if given.init else 1), 10),
        warmup_steps=given.warmup_steps or min(size.warmup_steps, 50 if given.init else 10**9),
        weight_decay=0.1 if given.weight_decay is None else given.weight_decay,
        dropout=given.dropout,
        seed=rows.seed,
        packing=rows.packing or packing,
        mask_probability=rows.mask_probability,
        whole_word_masking=rows.whole_word,
        validation_fraction=rows.validation_fraction
        if "validation_fraction" in options.given
        else held_out,
    )


def build_learner(
    plan: Plan, saved: Choices | None, session: CallSettings, console: Console
) -> tuple[Learner, int]:
    """A learner, and the memory that it will need on each device."""
    recipe, strategy, ranks = plan.recipe, plan.strategy, plan.strategy.ranks
    sharers = ranks.gather(platform.node()).count(platform.node())
    with ranks.apart():
        device = hardware.choose_device(session.device, ranks)
        precision = hardware.choose_precision(session.precision, device, saved)
        free = hardware.free_memory(device, session, sharers)
    ranks.insist_on_same({"--device": device.type, "--precision": precision})
    free = min(ranks.gather(free))
    if accelerators.is_emulated(device):
        console.warn("XLA runs on the CPU here. For a TPU, install libtpu and set PJRT_DEVICE=TPU.")
    model, needs = _build_model(plan, device, precision)
    needs = max(ranks.gather(needs, hardware.Needs))
    can_recompute = bool(model.supports_gradient_checkpointing)
    most = strategy.most(recipe.batch_size)
    choices = partial(Choices, device.type, precision, parallel=strategy.name, ranks=ranks.count)
    is_as_saved = saved is not None and saved == choices(saved.micro_batch_size, saved.recompute)
    if rows := session.micro_batch_size and min(session.micro_batch_size, most):
        recompute = can_recompute and needs.of(rows, False) > free
    elif saved and is_as_saved and needs.of(saved.micro_batch_size, saved.recompute) <= free:
        rows, recompute = saved.micro_batch_size, saved.recompute
    else:
        shape = (most, recipe.seq_len)
        rows, recompute = hardware.choose_micro_batch(needs, free, shape, device, can_recompute)
    learner = Learner(model, recipe, choices(rows, recompute), strategy, console)
    return learner, needs.of(rows, recompute)


def _build_model(plan: Plan, device: torch.device, precision: str) -> tuple[Any, hardware.Needs]:
    recipe, strategy = plan.recipe, plan.strategy
    # A device that compiles would spend a graph on measuring, and cannot tell a tensor's size.
    first_home = torch.device("cpu") if accelerators.compiles(device) else device
    strategy.connect(device)
    with strategy.ranks.apart():
        try:
            model = strategy.build(configs.restored(recipe.config), recipe.seed, first_home)
        except torch.OutOfMemoryError:
            raise CorpusmillError(
                f"The model does not fit on {device}. {hardware.SMALLER}"
            ) from None
    family, row = family_of(model.config), _blank_row(plan, first_home)
    if accelerators.compiles(device):
        model.set_attn_implementation("eager")  # XLA's autocast does not reach the fused kind
        row = next(passes.of_one_shape(row, family, recipe))
    needs = hardware.measure_needs(model, family, row, precision, strategy)
    move(model, device)
    return model, needs


def _blank_row(plan: Plan, device: torch.device) -> Batch:
    """A row of the right shape, with as many targets as a real one has at most."""
    recipe, positions = plan.recipe, torch.arange(plan.recipe.seq_len)[None]
    ids: Any = torch.full_like(positions, plan.tokenizer.info.vocab_size // 2)
    share = recipe.mask_probability if recipe.objective == "mlm" else 1.0
    row = {
        "input_ids": ids,
        "labels": ids.masked_fill(positions > share * recipe.seq_len, IGNORED),
        "position_ids": positions,
        "attention_mask": torch.ones_like(positions),
    }
    return {name: tensor.to(device) for name, tensor in row.items()}
