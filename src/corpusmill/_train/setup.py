"""From a call's settings and what the run has recorded to a model, an optimizer and their rows."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._corpus import Corpus, open_corpus
from corpusmill._encode.tokenizer import Tokenizer, load_stored
from corpusmill._store.folder import Folder
from corpusmill._train import configs, hardware, models
from corpusmill._train.families import Batch, family_of
from corpusmill._train.feed import Feed
from corpusmill._train.learner import Learner
from corpusmill._train.recipe import Recipe, model_digest, place_of
from corpusmill._train.run import Choices, CorpusFacts, Record, Run
from corpusmill._train.settings import RecipeSettings, SessionSettings

_LEAST_STEPS = 100
_VALIDATION_DOCUMENTS = 2000


@dataclass
class Plan:
    """What is to be trained, on which rows, for how long."""

    corpus: Corpus
    tokenizer: Tokenizer
    recipe: Recipe
    feed: Feed
    steps: int

    def facts(self) -> CorpusFacts:
        corpus = self.corpus
        return CorpusFacts(str(corpus.path), len(corpus), corpus.tokens, self.tokenizer.info)


def plan(
    corpus: Corpus,
    run: Run,
    record: Record,
    settings: RecipeSettings,
    steps: int | None,
    console: Console,
) -> Plan:
    # Until something is saved there is nothing to stay true to.
    kept = record.recipe if record.has_saved or any(run.checkpoints.glob("step-*")) else None
    if kept:
        kept.refuse_changes(settings, run)
    corpus = _version(corpus, run, record, kept, console)
    tokenizer = load_stored(corpus.tokenizer_path, corpus._documents.tokenizer)
    recipe = kept or _new_recipe(settings, corpus, tokenizer, console)
    config = configs.restored(recipe.config)
    family = family_of(config)
    if not kept and recipe.packing != "none" and not family.keeps_apart:
        console.warn(
            f"a {config.model_type} cannot keep packed documents apart: with --packing "
            f"{recipe.packing}, those in one row attend to each other."
        )
    feed = Feed(corpus, recipe, family.gap(config))
    one_pass = max(math.ceil(len(feed.rows) / recipe.batch_size), _LEAST_STEPS)
    return Plan(corpus, tokenizer, recipe, feed, steps or (record.steps if kept else one_pass))


def _version(
    corpus: Corpus, run: Run, record: Record, kept: Recipe | None, console: Console
) -> Corpus:
    folder = Folder(corpus.path)
    if kept is None or corpus.fingerprint == kept.fingerprint:
        return corpus
    if folder.version(kept.fingerprint).exists():
        console.say(f"{folder} has a newer version. This run stays on the one that it began with.")
        return open_corpus(folder, kept.fingerprint)
    assert record.corpus
    was, now = record.corpus, corpus._documents.tokenizer
    if now.identity != kept.tokenizer:
        how = f"another tokenizer ({now.name}, not {was.tokenizer.name})"
    else:
        how = f"other text ({len(corpus):,} documents, where that had {was.documents:,})"
    raise CorpusmillError(
        f"The run {run} began on the corpus {was.path}, and the corpus {folder} has {how}. Give "
        f"that corpus, or start a new run in another --out; --init {run} takes its model along."
    )


def _new_recipe(
    settings: RecipeSettings, corpus: Corpus, tokenizer: Tokenizer, console: Console
) -> Recipe:
    config, size = configs.base_config(settings)
    family = family_of(config)
    seq_len = settings.seq_len or configs.default_seq_len(config, size)
    configs.fit(config, tokenizer.info, seq_len, settings)
    if settings.init:
        models.check_same_tokenizer(settings.init, tokenizer, console)
    model = settings.model or family.name or config.model_type
    held_out = min(0.01, _VALIDATION_DOCUMENTS / len(corpus))
    given = settings
    return Recipe(
        fingerprint=corpus.fingerprint,
        tokenizer=tokenizer.info.identity,
        model=model,
        model_digest=model_digest(model),
        size=size.name,
        init=given.init and place_of(given.init),
        init_type=given.init and configs.load(given.init, "--init").model_type,
        config=configs.stored(config),
        objective=family.objective,
        seq_len=seq_len,
        batch_size=given.batch_size or max(1, size.step_tokens // seq_len),
        # Trained weights want a gentler rate, and need little time to reach it.
        lr=given.lr or round(size.lr * family.lr_factor * (0.2 if given.init else 1), 10),
        warmup_steps=given.warmup_steps or min(size.warmup_steps, 50 if given.init else 10**9),
        weight_decay=0.1 if given.weight_decay is None else given.weight_decay,
        dropout=given.dropout,
        seed=given.seed or 0,
        packing=given.packing or family.packing,
        mask_probability=given.mask_probability or 0.15,
        whole_word_masking=bool(given.whole_word_masking),
        validation_fraction=held_out
        if given.validation_fraction is None
        else given.validation_fraction,
    )


def build_learner(
    plan: Plan, saved: Choices | None, session: SessionSettings, console: Console
) -> tuple[Learner, int]:
    """A learner with fresh weights, and the memory that it will need."""
    recipe, device = plan.recipe, hardware.choose_device(session.device)
    precision = hardware.choose_precision(session.precision, device, saved)
    free = hardware.free_memory(device, session)
    model = models.fresh_model(configs.restored(recipe.config), recipe.seed)
    family = family_of(model.config)
    family.adapt(model)
    model.to(device).train()
    needs = hardware.measure_needs(model, family, _blank_row(plan, device), precision)
    can_recompute = bool(model.supports_gradient_checkpointing)
    is_as_saved = saved is not None and (saved.device, saved.precision) == (device.type, precision)
    if rows := session.micro_batch_size and min(session.micro_batch_size, recipe.batch_size):
        recompute = can_recompute and needs.of(rows, False) > free
    elif saved and is_as_saved and needs.of(saved.micro_batch_size, saved.recompute) <= free:
        rows, recompute = saved.micro_batch_size, saved.recompute
    else:
        shape = (recipe.batch_size, recipe.seq_len)
        rows, recompute = hardware.choose_micro_batch(needs, free, shape, device, can_recompute)
    choices = Choices(device.type, precision, rows, recompute)
    return Learner(model, recipe, choices, console), needs.of(rows, recompute)


def _blank_row(plan: Plan, device: torch.device) -> Batch:
    """A row of the right shape, with as many targets as a real one has at most."""
    recipe, positions = plan.recipe, torch.arange(plan.recipe.seq_len)[None]
    ids: Any = torch.full_like(positions, plan.tokenizer.info.vocab_size // 2)
    share = recipe.mask_probability if recipe.objective == "mlm" else 1.0
    row = {
        "input_ids": ids,
        "labels": ids.masked_fill(positions > share * recipe.seq_len, -100),
        "position_ids": positions,
        "attention_mask": torch.ones_like(positions),
    }
    return {name: tensor.to(device) for name, tensor in row.items()}
