"""--branch: a new run that goes on from a checkpoint of another, its parent.

It takes over the weights, the optimizer's state and the place in each corpus that the two share.
Its own steps count from 1. Once it has saved, it no longer needs its parent.
"""

import math
import os
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import seed_of
from corpusmill._base.ownership import find_run
from corpusmill._base.settings import changed
from corpusmill._corpus import open_documents
from corpusmill._model import configs
from corpusmill._model.families import family_of
from corpusmill._parallel.ranks import Ranks
from corpusmill._rows.subset import usual_validation_fraction
from corpusmill._run.changes import recipe_changes
from corpusmill._run.checkpoint_files import CheckpointReader, Header
from corpusmill._run.checkpoints import Checkpoints, decay_start_of
from corpusmill._run.corpora import Corpora
from corpusmill._run.data import mixed_rows, order_of
from corpusmill._run.folder import Addition
from corpusmill._run.pretrained import RunModel
from corpusmill._run.recipe import Branch, Recipe, Task, ValidationSpec
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train import sheets
from corpusmill._train.defaults import default_packing
from corpusmill._train.objectives import tokenizer_for
from corpusmill._train.passes import useful_passes
from corpusmill._train.settings import TrainOptions
from corpusmill._train.starts import reading_parent

_FIXED = (
    "model",
    "size",
    "init",
    "transfer",
    "recipe",
    "seed",
    "objective",
    "dropout",
    "lora",
    "beta",
)


def open_parent(source: str) -> RunModel:
    """Open RUN, RUN@STEP or a checkpoint's folder."""
    at_step = None if find_run(source) else re.fullmatch(r"(.+)@(\d[\d,_]*)", source)
    folder = find_run(at_step[1] if at_step else source)
    if not folder:
        raise CorpusmillError(
            f"--branch {source} is not a run. Name a run, RUN@STEP or a checkpoint. "
            "A model without its optimizer goes under --init."
        )
    if at_step:
        step = int(re.sub(r"\D", "", at_step[2]))
        run = RunModel(source, "--branch", folder)
        steps = run.run.committed_steps()
        if step not in steps:
            kept = ", ".join(map(str, reversed(steps))) or "none"
            raise CorpusmillError(
                f"The run {run.run} has no checkpoint of step {step}. It has kept: {kept}."
            )
        folder = folder._replace(checkpoint=run.run.checkpoint(step))
    parent = RunModel(source, "--branch", folder)
    if isinstance(parent.recipe.objective, Task):
        raise CorpusmillError(f"--branch {source} was made by `finetune`. Name a run of `train`.")
    if parent.recipe.objective.has_pairs:
        raise CorpusmillError(f"--branch {source} is a run on preference pairs. Use --init.")
    return parent


def as_parent_had(corpora: Corpora, source: str, own: list[Addition]) -> Corpora:
    """Split a sample into the parts by which it grew, so that the parent's order goes on in it."""
    parent = open_parent(source)
    additions = own or parent.state.additions
    if not additions or [c.fingerprint for c in corpora.members] != [additions[-1].whole]:
        return corpora
    return corpora.with_additions(parent.recipe.data.corpora[0].fingerprint, additions)


def branch_recipe(
    corpora: Corpora, options: TrainOptions, console: Console
) -> tuple[Recipe, Tokenizer]:
    """Return the parent's recipe, with the corpora and the options of this call."""
    source = options.recipe.branch
    assert source
    parent = open_parent(source)
    old, changes = parent.recipe, changes_from(parent, options)
    per_document = changed(old.data.per_document, **options.given_in(options.per_document))
    tokenizer = tokenizer_for(corpora, old.objective.name, per_document)
    if tokenizer.info.identity != old.data.tokenizer:
        raise CorpusmillError(
            f"{parent.described} was trained with another tokenizer than the corpus's "
            f"({tokenizer.info.name}). Prepare the corpus with --tokenizer {parent.run}."
        )
    model, tokens_per_step = old.model, old.data.batch_size * old.data.seq_len
    if "seq_len" in changes:
        model = replace(model, config=_config_for_rows(parent, changes["seq_len"]))
        batch_size = options.recipe.batch_size or tokens_per_step // changes["seq_len"]
        changes["batch_size"] = max(1, batch_size)
    is_same_data = (corpora.entries(), per_document) == (old.data.corpora, old.data.per_document)
    if not options.rows.packing and old.data.packing == "concat" and not is_same_data:
        changes["packing"] = default_packing(family_of(parent.config), corpora, per_document)
    new = old.with_options(changes)

    checkpoint, header = _checkpoint_of(parent, console)
    has_decayed = header.step > decay_start_of(header, parent.state.scheduler)
    warms_up = has_decayed or new.schedule.lr > old.schedule.lr or options.recipe.warmup_steps
    earlier_steps = 0 if warms_up else old.schedule.earlier_steps + header.step
    tokens_left = (header.steps - header.step) * tokens_per_step
    orders = _orders(parent, header.step, corpora)
    recipe = replace(
        new,
        model=model,
        start=Branch(
            given=os.path.abspath(os.path.expanduser(source)),
            source=str(checkpoint),
            parent_key=parent.state.key,
            parent_start=old.start,
            steps_left=math.ceil(tokens_left / (new.data.batch_size * new.data.seq_len)),
        ),
        data=replace(new.data, corpora=corpora.entries(), per_document=per_document, orders=orders),
        # Where the steps count from 0 again, layers that have thawed must not freeze again.
        optimizer=replace(new.optimizer, frozen_steps=0) if warms_up else new.optimizer,
        schedule=replace(new.schedule, earlier_steps=earlier_steps),
        validation=replace(new.validation, start_competes=False),
    )
    if old.unregularized and not is_same_data:
        recipe = _without_regularization(recipe).with_options(changes)
    if old.learns_answers:
        recipe = _after_sheet(recipe, corpora, options)
    return recipe, tokenizer


def _without_regularization(recipe: Recipe) -> Recipe:
    """The parent's dropout and weight decay were for many passes over its own text."""
    former, config = recipe.unregularized, recipe.model.config
    return replace(
        recipe.with_options(former),
        model=replace(recipe.model, config={n: former.get(n, x) for n, x in config.items()}),
        data=replace(recipe.data, useful_passes=useful_passes(recipe.objective.rows_like)),
        unregularized={},
    )


def _after_sheet(recipe: Recipe, corpora: Corpora, options: TrainOptions) -> Recipe:
    """The parent learnt a sheet's answers. The branch's own data says whether it does too."""
    if sheets.is_sheet(corpora, options, recipe.objective.name):
        sheet = sheets.sheet_of(corpora, recipe.max_length)
        return replace(recipe, validation=replace(recipe.validation, sheet=sheet))
    usual = usual_validation_fraction(max(map(len, corpora.members)))
    fraction = options.given_for_recipe().get("validation_fraction", usual)
    return replace(
        recipe,
        data=replace(recipe.data, useful_passes=useful_passes(recipe.objective.rows_like)),
        validation=ValidationSpec(fraction=fraction, best_margin=0.0),
    )


def changes_from(parent: RunModel, options: TrainOptions) -> dict[str, Any]:
    """Return the options that a call changes, and refuse those that a branch cannot."""
    changes = list(recipe_changes(parent.recipe, options.given_for_recipe()))
    for change in changes:
        if change.name in _FIXED:
            raise CorpusmillError(
                f"{parent.described} began with {change.was()}, and a branch cannot have "
                f"{change.now()}. Leave that out, or use --init in place of --branch."
            )
    return {change.name: change.given for change in changes}


def _config_for_rows(parent: RunModel, seq_len: int) -> dict[str, Any]:
    config, longest = parent.config, configs.longest_row(parent.config)
    family = family_of(config)
    family.check(config, seq_len)
    if not longest or seq_len <= longest:
        return parent.recipe.model.config
    if not family.is_rotary:
        raise CorpusmillError(
            f"{parent.described} knows {longest} positions, too few for --seq-len {seq_len}. "
            "Lower --seq-len. A masked model can also get more positions under --init."
        )
    return parent.recipe.model.config | {"max_position_embeddings": seq_len}


def _checkpoint_of(parent: RunModel, console: Console) -> tuple[Path, Header]:
    checkpoint = parent.checkpoint
    if not checkpoint:
        checkpoints = Checkpoints(parent.run, parent.state, Ranks(), console)
        newest = checkpoints.restore(lambda reader: None, parent.state.scheduler)
        checkpoint = parent.run.checkpoint(newest.step)
    with reading_parent():
        return checkpoint, CheckpointReader(checkpoint).require_of_run(parent.state.key).header


def _orders(parent: RunModel, step: int, corpora: Corpora) -> list[tuple[int, int]]:
    """Find how far the parent has come in each corpus, so that the branch repeats no rows."""
    old = parent.recipe
    given = {corpus.fingerprint: corpus for corpus in corpora.members}
    fingerprints = [entry.fingerprint for entry in old.data.corpora]
    positions = [order_of(old, 0)[1] + step * old.data.batch_size] * len(fingerprints)
    if len(fingerprints) > 1 and given.keys() & set(fingerprints):
        members = [
            given.get(fingerprint)
            or open_documents(parent.run.corpus_folder(path, fingerprint), fingerprint)
            for fingerprint, path in zip(fingerprints, parent.corpus.paths, strict=True)
        ]
        positions = mixed_rows(old, members, "train").positions_after(step * old.data.batch_size)
    reached = {
        fingerprint: (order_of(old, index)[0], positions[index])
        for index, fingerprint in enumerate(fingerprints)
    }
    return [
        reached.pop(corpus.fingerprint, (seed_of("branch", old.seed, index) >> 1, 0))
        for index, corpus in enumerate(corpora.members)
    ]
