"""`pretrain`: tokenizer, corpus and training in one run folder, each done once."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError, plain_os_errors
from corpusmill._base.settings import Settings, build, flag
from corpusmill._base.units import some
from corpusmill._base.urls import is_url
from corpusmill._cache import inventory
from corpusmill._encode.settings import EncodeSettings
from corpusmill._encode.tokenizer import load_tokenizer
from corpusmill._prepare import commands
from corpusmill._prepare.settings import PREPARE_SETTINGS, JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Inputs, absolute, find_sources, names_of, paths_of
from corpusmill._rows.settings import ExampleSettings
from corpusmill._shape.settings import ShapeSettings
from corpusmill._store.folder import Folder
from corpusmill._train import configs, hardware, session, setup
from corpusmill._train.families import family_of
from corpusmill._train.heartbeat import Heartbeat
from corpusmill._train.joining import joined
from corpusmill._train.models import library_silenced
from corpusmill._train.ranks import Ranks
from corpusmill._train.run import Record, Run
from corpusmill._train.settings import RecipeSettings, SessionSettings
from corpusmill._train.stopping import Clock
from corpusmill._vocabulary.command import train_tokenizer
from corpusmill._vocabulary.settings import VocabularySettings

_SOURCE_SETTINGS = (VocabularySettings, EncodeSettings, ShapeSettings, ReadSettings)


def pretrain(
    inputs: Inputs,
    options: Mapping[str, Any],
    console: Console,
    began: float,
    share: Callable[[Ranks, Folder], None] = lambda ranks, corpus: None,
) -> dict[str, Any]:
    """`share` brings the first rank's corpus to machines that have no disk in common with it."""
    call = build(SessionSettings, options)
    run = Run(call.out)
    corpus = Folder(run.corpus)
    with joined(call) as ranks:  # the first rank makes the corpus while the others wait
        console = ranks.console(console)
        if ranks.led(lambda: _make_corpus(inputs, options, run, console, ranks)):
            share(ranks, corpus)
            if not all(seen := ranks.gather(corpus.manifest.exists())):
                raise CorpusmillError(
                    f"Rank {seen.index(False)} does not see {corpus}. Give `pretrain` an --out "
                    "that all machines share, or copy that corpus to each and use `train`."
                )
            try:
                return session.train(corpus.path, options, console, began)
            except DamagedError:
                with ranks.apart():
                    if ranks.is_first:
                        inventory.verify(corpus, console)
        ranks.led(lambda: _mend(inputs, options, run, console))
        share(ranks, corpus)
        return session.train(corpus.path, options, console, began)


def _make_corpus(
    inputs: Inputs, options: Mapping[str, Any], run: Run, console: Console, ranks: Ranks
) -> bool:
    """Unless training has begun. Returns whether it is there."""
    with plain_os_errors(run):
        record = run.record_or_new()
        if record.recipe and record.has_saved:
            _refuse_changes(run, record, _sources(inputs, options))
            _compare_text(inputs, options, run, console)
        else:
            _begin(inputs, options, run, record, console, ranks)
    return Folder(run.corpus).manifest.exists()


def _only(options: Mapping[str, Any], *kinds: type[Settings]) -> dict[str, Any]:
    names = {name for kind in kinds for name in kind.__struct_fields__}
    return {name: value for name, value in options.items() if name in names and value is not None}


def _sources(inputs: Inputs, options: Mapping[str, Any]) -> dict[str, Any]:
    """What decides the tokenizer and the corpus, as far as it was given."""
    given = _only(options, *_SOURCE_SETTINGS) | {"inputs": names_of(inputs)}
    given.pop("engine", None)
    return msgspec.json.decode(msgspec.json.encode(given, enc_hook=os.fspath), type=dict[str, Any])


def _refuse_changes(run: Run, record: Record, sources: dict[str, Any]) -> None:
    if record.sources is None:
        raise CorpusmillError(f"The run {run} was made by `train`. Go on with that command.")
    usual = {f.name: f.default for kind in _SOURCE_SETTINGS for f in msgspec.structs.fields(kind)}
    for name, given in sources.items():
        kept = record.sources.get(name)
        if given != kept and not (kept is None and given in (usual[name], [])):
            option = "the input" if name == "inputs" else flag(name)
            was = f"no {option}" if kept is None else f"{option} {kept}"
            raise CorpusmillError(
                f"The run {run} began with {was}, and this call has {option} {given}. "
                "Give the same as before, or name another --out for a new run."
            )


def _compare_text(inputs: Inputs, options: Mapping[str, Any], run: Run, console: Console) -> None:
    """By size alone, since the text is not read again. It need not even be there."""
    paths = paths_of(inputs)
    if any(map(is_url, paths)):
        return
    try:
        manifest = Folder(run.corpus).read()
        now = sum(
            source.size for source in find_sources(inputs, build(ReadSettings, options)).sources
        )
    except (CorpusmillError, OSError):
        return
    if now == sum(input.size for stretch in manifest.stretches for input in stretch.inputs):
        return
    if manifest.arguments != list(map(absolute, paths)):
        raise CorpusmillError(
            f"The run {run} began on {some(manifest.arguments)}, and {some(paths)} is other "
            "text. Give the same as before, or name another --out for a new run."
        )
    console.say(f"{some(paths)} has changed. This run stays on the text that it began with.")


def _mend(inputs: Inputs, options: Mapping[str, Any], run: Run, console: Console) -> None:
    """Make again what a drive has lost of the corpus."""
    record, corpus = run.record(), Folder(run.corpus)
    names = some(paths_of(inputs))
    console.warn(f"{corpus} is damaged. Mending it from {names}.")
    copies = [
        run.tokenizer,
        *([corpus.local_tokenizer(record.corpus.tokenizer)] if record.corpus else []),
    ]
    whole = next((str(copy) for copy in copies if _is_tokenizer(copy)), str(run.tokenizer))
    kept = {name: value for name, value in (record.sources or {}).items() if name != "inputs"}
    _prepare(inputs, {**options, **kept}, run, whole, console)
    is_stale = record.recipe and corpus.read().fingerprint != record.recipe.fingerprint
    if is_stale and inventory.verify(corpus, console)["problems"]:
        raise CorpusmillError(
            f"{corpus} cannot be mended, because {names} has changed since the run began. "
            "Put the text back as it was, and run the same command."
        )


def _is_tokenizer(folder: Path) -> bool:
    try:
        load_tokenizer(str(folder / "tokenizer.json"))
    except CorpusmillError:
        return False
    return True


def _begin(
    inputs: Inputs,
    options: Mapping[str, Any],
    run: Run,
    record: Record,
    console: Console,
    ranks: Ranks,
) -> None:
    # Whatever can be wrong with the training's options is found before hours of tokenizing.
    recipe, call = build(RecipeSettings, options), build(SessionSettings, options)
    build(JobSettings, options)
    build(ExampleSettings, options)
    Clock(call, 0)
    device = hardware.choose_device(call.device, ranks)
    hardware.choose_precision(call.precision, device, None)
    hardware.free_memory(device, call)
    with library_silenced():
        config, size = configs.base_config(recipe)
    family = family_of(config)
    configs.objective_of(config, recipe)
    family.check(config, recipe.seq_len or configs.default_seq_len(config, size))
    strategy = setup.strategy_of(call, ranks)
    strategy.check(config)
    if recipe.batch_size:
        strategy.check_batch(recipe.batch_size)
    find_sources(inputs, build(ReadSettings, options))
    tokenizer = options.get("tokenizer") or (recipe.init and configs.weights_of(recipe.init))
    if tokenizer and (unused := _only(options, VocabularySettings)):
        raise CorpusmillError(
            f"{flag(min(unused))} is for training a tokenizer, and this run takes that of "
            f"{tokenizer}. Leave it out."
        )
    if not tokenizer:
        suited = {"kind": family.tokenizer_kind, "vocab_size": size.vocab_size}
        options = suited | {name: value for name, value in options.items() if value is not None}
    if not run.marker.exists():
        run.save(record)
    with Heartbeat(run, console):
        record.sources = _sources(inputs, options)
        run.save(record)
        if not tokenizer:
            train_tokenizer(inputs, {**options, "out": run.tokenizer}, console, keep=True)
        _prepare(inputs, options, run, tokenizer or str(run.tokenizer), console)


def _prepare(
    inputs: Inputs, options: Mapping[str, Any], run: Run, tokenizer: str, console: Console
) -> None:
    where = {"tokenizer": tokenizer, "out": run.corpus}
    commands.prepare(inputs, _only(options, *PREPARE_SETTINGS) | where, console)
