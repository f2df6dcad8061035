"""`pretrain`: tokenizer, corpus and training in one run folder, each done once."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, plain_os_errors
from corpusmill._base.settings import Settings, build, flag
from corpusmill._encode.settings import EncodeSettings
from corpusmill._prepare import commands
from corpusmill._prepare.settings import PREPARE_SETTINGS, JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import find_sources
from corpusmill._shape.settings import ShapeSettings
from corpusmill._store.folder import Folder
from corpusmill._train import configs, hardware, session
from corpusmill._train.families import family_of
from corpusmill._train.models import library_silenced
from corpusmill._train.run import Record, Run
from corpusmill._train.settings import RecipeSettings, SessionSettings
from corpusmill._train.stopping import Clock
from corpusmill._vocabulary.command import train_tokenizer
from corpusmill._vocabulary.settings import VocabularySettings


def pretrain(
    inputs: list[str], options: Mapping[str, Any], console: Console, began: float
) -> dict[str, Any]:
    call = build(SessionSettings, options)
    run = Run(call.out)
    corpus, sources = Folder(run.corpus), _sources(inputs, options)
    with plain_os_errors(run):
        record = run.record_or_new()
        if record.recipe and record.has_saved:
            _refuse_changes(run, record, sources)
            if not _is_intact(corpus):
                console.say(f"{corpus} is not whole. Reading the input again to mend it.")
                kept = {name: v for name, v in (record.sources or {}).items() if name != "inputs"}
                _prepare(inputs, {**options, **kept}, run, str(run.tokenizer), console)
        else:
            _begin(inputs, options, run, record, console)
    return session.train(corpus, None, options, console, began)


def _only(options: Mapping[str, Any], *kinds: type[Settings]) -> dict[str, Any]:
    names = {name for kind in kinds for name in kind.__struct_fields__}
    return {name: value for name, value in options.items() if name in names and value is not None}


def _sources(inputs: list[str], options: Mapping[str, Any]) -> dict[str, object]:
    """What decides the tokenizer and the corpus. Inputs count by name: their path may change."""
    given = _only(options, VocabularySettings, EncodeSettings, ShapeSettings, ReadSettings)
    given.pop("engine", None)
    given["inputs"] = [os.path.basename(os.path.abspath(path)) for path in inputs]
    plain: dict[str, object] = msgspec.json.decode(msgspec.json.encode(given, enc_hook=os.fspath))
    return plain


def _refuse_changes(run: Run, record: Record, sources: dict[str, object]) -> None:
    if record.sources is None:
        raise CorpusmillError(f"The run {run} was made by `train`. Go on with that command.")
    for name, given in sources.items():
        if given != (kept := record.sources.get(name)):
            option = "the input" if name == "inputs" else flag(name)
            was = f"no {option}" if kept is None else f"{option} {kept}"
            raise CorpusmillError(
                f"The run {run} began with {was}, and this call has {option} {given}. "
                "Give the same as before, or name another --out for a new run."
            )


def _is_intact(corpus: Folder) -> bool:
    """By sizes, and by what `cache verify` has found. Every read is checked later anyway."""
    try:
        chunks, verified = list(corpus.read().chunks()), corpus.read_ledger().verified
        return all(
            corpus.chunk(c.name).stat().st_size == c.size and (c.name in verified or not verified)
            for c in chunks
        )
    except (CorpusmillError, FileNotFoundError):
        return False


def _begin(
    inputs: list[str], options: Mapping[str, Any], run: Run, record: Record, console: Console
) -> None:
    # Whatever can be wrong with the training's options is found before hours of tokenizing.
    recipe, call = build(RecipeSettings, options), build(SessionSettings, options)
    build(JobSettings, options)
    Clock(call, 0)
    hardware.choose_precision(call.precision, hardware.choose_device(call.device), None)
    with library_silenced():
        config, size = configs.base_config(recipe)
    family = family_of(config)
    family.check(config, recipe.seq_len or configs.default_seq_len(config, size))
    find_sources(inputs, build(ReadSettings, options))
    tokenizer = options.get("tokenizer") or (recipe.init and configs.weights_of(recipe.init))
    if tokenizer and (unused := _only(options, VocabularySettings)):
        raise CorpusmillError(
            f"{flag(min(unused))} is for training a tokenizer, and this run takes that of "
            f"{tokenizer}. Leave it out."
        )
    record.sources = _sources(inputs, options)
    run.save(record)
    if not tokenizer:
        suited = {"kind": family.tokenizer_kind, "vocab_size": size.vocab_size}
        given = {name: value for name, value in options.items() if value is not None}
        train_tokenizer(inputs, suited | given | {"out": run.tokenizer}, console, keep=True)
    _prepare(inputs, options, run, tokenizer or str(run.tokenizer), console)


def _prepare(
    inputs: list[str], options: Mapping[str, Any], run: Run, tokenizer: str, console: Console
) -> None:
    where = {"tokenizer": tokenizer, "out": run.corpus}
    commands.prepare(inputs, _only(options, *PREPARE_SETTINGS) | where, console)
