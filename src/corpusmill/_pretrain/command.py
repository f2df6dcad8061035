"""`pretrain`: tokenizer, corpus and training in one run folder, each done once."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError, explain_os_errors
from corpusmill._base.settings import changed, flag, parse
from corpusmill._base.units import first_few
from corpusmill._base.urls import is_url
from corpusmill._prepare import command
from corpusmill._prepare.pool import PoolFactory
from corpusmill._prepare.settings import PrepareOptions
from corpusmill._pretrain.settings import PretrainOptions, SourceOptions
from corpusmill._read.sources import Inputs, absolute, find_sources, names_of, paths_of
from corpusmill._store import inventory
from corpusmill._store.folder import CorpusFolder
from corpusmill._tokenize.tokenizer import load_tokenizer
from corpusmill._train import configs, hardware, session, setup
from corpusmill._train.families import family_of
from corpusmill._train.heartbeat import Heartbeat
from corpusmill._train.joining import joined
from corpusmill._train.models import library_silenced
from corpusmill._train.ranks import Ranks
from corpusmill._train.run import Run, RunState
from corpusmill._vocabulary.command import train_tokenizer
from corpusmill._vocabulary.settings import TokenizerOptions, TokenizerSettings


def pretrain(
    inputs: Inputs,
    options: PretrainOptions,
    console: Console,
    began: float,
    pool: PoolFactory,
    share: Callable[[Ranks, CorpusFolder], None] = lambda ranks, corpus: None,
) -> dict[str, Any]:
    """`share` brings the first rank's corpus to machines that have no disk in common with it."""
    call = options.call
    run = Run(call.out)
    corpus = CorpusFolder(run.corpus)
    with joined(call) as ranks:  # the first rank makes the corpus while the others wait
        console = ranks.console(console)
        if ranks.led(lambda: _make_corpus(inputs, options, run, console, ranks, pool)):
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
        ranks.led(lambda: _mend(inputs, options, run, console, pool))
        share(ranks, corpus)
        return session.train(corpus.path, options, console, began)


def _make_corpus(
    inputs: Inputs,
    options: PretrainOptions,
    run: Run,
    console: Console,
    ranks: Ranks,
    pool: PoolFactory,
) -> bool:
    """Unless training has begun. Returns whether it is there."""
    with explain_os_errors(run):
        record = run.record_or_new()
        if record.recipe and record.has_saved:
            _refuse_changes(run, record, _sources(inputs, options))
            _compare_text(inputs, options, run, console)
        else:
            _begin(inputs, options, run, record, console, ranks, pool)
    return CorpusFolder(run.corpus).manifest.exists()


def _sources(inputs: Inputs, options: PretrainOptions) -> dict[str, Any]:
    """What decides the tokenizer and the corpus, as far as it was given."""
    given: dict[str, Any] = {"inputs": names_of(inputs)}
    for group in (options.vocabulary, options.tokenize, options.shape, options.read):
        given |= options.given_in(group)
    given.pop("engine", None)
    return dict(msgspec.json.decode(msgspec.json.encode(given)))


def _kept_options(sources: dict[str, Any]) -> SourceOptions:
    """A run may hold them as they were typed, such as "600" for a number."""
    return parse(SourceOptions, {name: v for name, v in sources.items() if name != "inputs"})


def _refuse_changes(run: Run, record: RunState, sources: dict[str, Any]) -> None:
    if record.sources is None:
        raise CorpusmillError(f"The run {run} was made by `train`. Go on with that command.")
    options, values = _kept_options(record.sources), {"inputs": record.sources.get("inputs")}
    for group in (options.vocabulary, options.tokenize, options.shape, options.read):
        values |= msgspec.json.decode(msgspec.json.encode(group))
    for name, given in sources.items():
        kept = record.sources.get(name)
        if given != values[name]:
            option = "the input" if name == "inputs" else flag(name)
            was = f"no {option}" if kept is None else f"{option} {kept}"
            raise CorpusmillError(
                f"The run {run} began with {was}, and this call has {option} {given}. "
                "Give the same as before, or name another --out for a new run."
            )


def _compare_text(inputs: Inputs, options: PretrainOptions, run: Run, console: Console) -> None:
    """By size alone, since the text is not read again. It need not even be there."""
    paths = paths_of(inputs)
    if any(map(is_url, paths)):
        return
    try:
        manifest = CorpusFolder(run.corpus).read()
        now = sum(source.size for source in find_sources(inputs, options.read).sources)
    except (CorpusmillError, OSError):
        return
    if now == sum(input.size for group in manifest.file_groups for input in group.inputs):
        return
    if manifest.arguments != list(map(absolute, paths)):
        raise CorpusmillError(
            f"The run {run} began on {first_few(manifest.arguments)}, and {first_few(paths)} is "
            "other "
            "text. Give the same as before, or name another --out for a new run."
        )
    console.say(f"{first_few(paths)} has changed. This run stays on the text that it began with.")


def _mend(
    inputs: Inputs, options: PretrainOptions, run: Run, console: Console, pool: PoolFactory
) -> None:
    """Make again what a drive has lost of the corpus."""
    record, corpus = run.record(), CorpusFolder(run.corpus)
    names = first_few(paths_of(inputs))
    console.warn(f"{corpus} is damaged. Mending it from {names}.")
    copies = [
        run.tokenizer,
        *([corpus.local_tokenizer(record.corpus.tokenizer)] if record.corpus else []),
    ]
    whole = next((str(copy) for copy in copies if _is_tokenizer(copy)), str(run.tokenizer))
    kept = _kept_options(record.sources or {})
    tokenize = changed(kept.tokenize, engine=options.tokenize.engine)
    options = msgspec.structs.replace(options, tokenize=tokenize, shape=kept.shape, read=kept.read)
    _prepare(inputs, options, run, whole, console, pool)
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
    options: PretrainOptions,
    run: Run,
    record: RunState,
    console: Console,
    ranks: Ranks,
    pool: PoolFactory,
) -> None:
    # Whatever can be wrong with the training's options is found before hours of tokenizing.
    recipe, call = options.recipe, options.call
    device = hardware.choose_device(call.device, ranks)
    hardware.choose_precision(call.precision, device, None)
    hardware.free_memory(device, call)
    with library_silenced():
        config, size = configs.base_config(recipe)
    family = family_of(config)
    configs.objective_of(config, options.rows.objective)
    family.check(config, options.seq_len or configs.default_seq_len(config, size))
    strategy = setup.strategy_of(call, ranks)
    strategy.check(config)
    if recipe.batch_size:
        strategy.check_batch(recipe.batch_size)
    find_sources(inputs, options.read)
    tokenizer = options.tokenize.tokenizer or (recipe.init and configs.weights_of(recipe.init))
    if tokenizer and (unused := options.given_in(options.vocabulary)):
        raise CorpusmillError(
            f"{flag(min(unused))} is for training a tokenizer, and this run takes that of "
            f"{tokenizer}. Leave it out."
        )
    if not tokenizer:
        suited = {"kind": family.tokenizer_kind, "vocab_size": size.vocab_size}
        vocabulary = changed(options.vocabulary, **suited | options.given_in(options.vocabulary))
        options = msgspec.structs.replace(
            options, vocabulary=vocabulary, given=options.given.union(suited)
        )
    if not run.marker.exists():
        run.save(record)
    with Heartbeat(run, console):
        record.sources = _sources(inputs, options)
        run.save(record)
        if not tokenizer:
            train_tokenizer(inputs, _tokenizer_options(options, run), console, keep=True)
        _prepare(inputs, options, run, tokenizer or str(run.tokenizer), console, pool)


def _tokenizer_options(options: PretrainOptions, run: Run) -> TokenizerOptions:
    return TokenizerOptions(
        vocabulary=options.vocabulary,
        tokenizer=TokenizerSettings(out=str(run.tokenizer), seed=options.rows.seed),
        tokenize=options.tokenize,
        job=options.job,
        shape=options.shape,
        read=options.read,
    )


def _prepare(
    inputs: Inputs,
    options: PretrainOptions,
    run: Run,
    tokenizer: str,
    console: Console,
    pool: PoolFactory,
) -> None:
    tokenize, job = (
        changed(options.tokenize, tokenizer=tokenizer),
        changed(options.job, out=str(run.corpus)),
    )
    own = PrepareOptions(tokenize=tokenize, job=job, shape=options.shape, read=options.read)
    command.prepare(inputs, own, console, pool)
