"""--branch: a new run that goes on from a checkpoint of another, its parent.

It takes over the weights, the optimizer's state and the place in each corpus that the two share.
Its own steps count from 1. Once it has saved, it no longer needs its parent.
"""

import math
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.files import display_path
from corpusmill._base.hashing import seed_of
from corpusmill._base.ownership import find_run
from corpusmill._base.settings import changed, flag, non_defaults
from corpusmill._corpus import open_documents
from corpusmill._model import configs
from corpusmill._model.families import family_of
from corpusmill._parallel.ranks import Ranks
from corpusmill._run.checkpoint_files import CheckpointReader, Header
from corpusmill._run.checkpoints import Checkpoints, decay_start_of
from corpusmill._run.data import Corpora, mixed_rows, order_of
from corpusmill._run.pretrained import RunModel
from corpusmill._run.recipe import Branch, Recipe
from corpusmill._run.settings import TrainOptions
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train.defaults import default_packing
from corpusmill._train.objectives import tokenizer_for
from corpusmill._train.step import Trainer
from corpusmill._train.training_state import restore_state

_FIXED = ("model", "size", "init", "recipe", "seed", "objective", "dropout", "lora", "beta")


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
        steps = Checkpoints(run.run, run.state, Ranks(), Console()).committed_steps()
        if step not in steps:
            kept = ", ".join(map(str, reversed(steps))) or "none"
            raise CorpusmillError(
                f"The run {run.run} has no checkpoint of step {step}. It has kept: {kept}."
            )
        folder = folder._replace(checkpoint=run.run.checkpoint(step))
    parent = RunModel(source, "--branch", folder)
    if parent.recipe.task:
        raise CorpusmillError(f"--branch {source} was made by `finetune`. Name a run of `train`.")
    if parent.recipe.preference:
        raise CorpusmillError(f"--branch {source} is a run on preference pairs. Use --init.")
    return parent


def branch_recipe(
    corpora: Corpora, options: TrainOptions, console: Console
) -> tuple[Recipe, Tokenizer]:
    """Return the parent's recipe, with the corpora and the options of this call."""
    source = options.recipe.branch
    assert source
    parent = open_parent(source)
    old, changes = parent.recipe, changes_from(parent, options)
    per_document = changed(old.document_settings, **options.given_in(options.per_document))
    tokenizer = tokenizer_for(corpora, old.objective, per_document)
    if tokenizer.info.identity != old.tokenizer:
        raise CorpusmillError(
            f"{parent.described} was trained with another tokenizer than the corpus's "
            f"({tokenizer.info.name}). Prepare the corpus with --tokenizer {parent.run}."
        )
    if "seq_len" in changes:
        changes["config"] = _config_for_rows(parent, changes["seq_len"])
        tokens_per_step = old.batch_size * old.seq_len
        batch_size = options.recipe.batch_size or tokens_per_step // changes["seq_len"]
        changes["batch_size"] = max(1, batch_size)
    if not options.rows.packing and old.packing == "concat":
        packing = default_packing(family_of(parent.config), corpora, per_document)
        is_same_data = corpora.entries() == old.corpora and per_document == old.document_settings
        changes["packing"] = old.packing if is_same_data else packing
    recipe = msgspec.structs.replace(
        old,
        fingerprint=corpora.members[0].fingerprint,
        mixture=corpora.entries() if len(corpora.members) > 1 else [],
        examples=non_defaults(per_document),
        **changes,
    )

    checkpoint, header = _checkpoint_of(parent, console)
    has_decayed = header.step > decay_start_of(header, parent.state.horizon)
    warms_up = has_decayed or recipe.lr > old.lr or options.recipe.warmup_steps
    tokens_left = (header.steps - header.step) * old.batch_size * old.seq_len
    recipe.branch = Branch(
        source=os.path.abspath(os.path.expanduser(source)),
        checkpoint=str(checkpoint),
        parent_key=old.key,
        earlier_steps=0 if warms_up else old.earlier_steps + header.step,
        steps_left=math.ceil(tokens_left / (recipe.batch_size * recipe.seq_len)),
        orders=_orders(parent, header.step, corpora),
    )
    return recipe, tokenizer


def changes_from(parent: RunModel, options: TrainOptions) -> dict[str, Any]:
    """Return the fields of the recipe that a call changes, and refuse what a branch cannot."""
    changes = {}
    for name, kept, given in parent.recipe.changes(options):
        if name in _FIXED:
            was = f"no {flag(name)}" if kept is None else f"{flag(name)} {kept}"
            raise CorpusmillError(
                f"{parent.described} began with {was}, and a branch cannot have {flag(name)} "
                f"{given}. Leave that out, or use --init in place of --branch."
            )
        if name != "branch" and name in Recipe.__struct_fields__:
            changes[name] = given
    return changes


def _config_for_rows(parent: RunModel, seq_len: int) -> dict[str, Any]:
    config, longest = parent.config, configs.longest_row(parent.config)
    family = family_of(config)
    family.check(config, seq_len)
    if not longest or seq_len <= longest:
        return parent.recipe.config
    if not family.is_rotary:
        raise CorpusmillError(
            f"{parent.described} knows {longest} positions, too few for --seq-len {seq_len}. "
            "Lower --seq-len. A masked model can also get more positions under --init."
        )
    return parent.recipe.config | {"max_position_embeddings": seq_len}


def _checkpoint_of(parent: RunModel, console: Console) -> tuple[Path, Header]:
    checkpoint = parent.checkpoint
    if not checkpoint:
        checkpoints = Checkpoints(parent.run, parent.state, Ranks(), console)
        checkpoint = parent.run.checkpoint(checkpoints.restore(lambda reader: None).step)
    return checkpoint, _read(checkpoint, parent.recipe.key).header


def _orders(parent: RunModel, step: int, corpora: Corpora) -> list[tuple[int, int]]:
    """Find how far the parent has come in each corpus, so that the branch repeats no rows."""
    old = parent.recipe
    given = {corpus.fingerprint: corpus for corpus in corpora.members}
    fingerprints = [entry.fingerprint for entry in old.corpora]
    positions = [order_of(old, 0)[1] + step * old.batch_size] * len(fingerprints)
    if old.mixture and given.keys() & set(fingerprints):
        members = [
            given.get(fingerprint)
            or open_documents(parent.run.corpus_folder(path, fingerprint), fingerprint)
            for fingerprint, path in zip(fingerprints, parent.corpus.paths, strict=True)
        ]
        positions = mixed_rows(old, members, "train").positions_after(step * old.batch_size)
    reached = {
        fingerprint: (order_of(old, index)[0], positions[index])
        for index, fingerprint in enumerate(fingerprints)
    }
    return [
        reached.pop(corpus.fingerprint, (seed_of("branch", old.seed, index) >> 1, 0))
        for index, corpus in enumerate(corpora.members)
    ]


def restore_parent(trainer: Trainer, branch: Branch) -> None:
    reader = _read(Path(branch.checkpoint), branch.parent_key)
    try:
        restore_state(trainer, reader)
    except DamagedError as error:
        raise _unusable(error) from None


def _read(checkpoint: Path, recipe_key: str) -> CheckpointReader:
    try:
        reader = CheckpointReader(checkpoint)
    except DamagedError as error:
        raise _unusable(error) from None
    if reader.header.recipe_key != recipe_key:
        raise _unusable(f"{display_path(checkpoint)} belongs to another run.")
    return reader


def _unusable(cause: object) -> CorpusmillError:
    return CorpusmillError(f"{cause} Name another of the run's checkpoints, as --branch RUN@STEP.")
