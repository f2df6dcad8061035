"""`pretrain`: a tokenizer, a corpus and training in one run folder, each done only once."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError, explain_os_errors
from corpusmill._base.run_folders import find_run
from corpusmill._base.settings import Settings, changed, flag, parse
from corpusmill._base.units import first_few
from corpusmill._base.urls import is_url
from corpusmill._curate.command import Cluster, check_choices, curate
from corpusmill._curate.conditions import Function
from corpusmill._curate.report import text_of
from corpusmill._curate.settings import (
    FILE_SETTINGS,
    CurateOptions,
    CurateSettings,
    SelectionSettings,
)
from corpusmill._model.building import silence_transformers
from corpusmill._parallel.ranks import Ranks, join_ranks
from corpusmill._prepare.command import prepare
from corpusmill._prepare.pool import PoolFactory
from corpusmill._prepare.settings import PrepareOptions
from corpusmill._pretrain import scoring
from corpusmill._pretrain.settings import PretrainOptions, SourceOptions, choices_of
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Inputs, absolute, find_sources, names_of, paths_of
from corpusmill._store import inventory
from corpusmill._store.documents import Documents
from corpusmill._store.folder import CorpusFolder
from corpusmill._tokenize.tokenizer import load_tokenizer
from corpusmill._train import budget
from corpusmill._train.branching import open_parent
from corpusmill._train.command import train
from corpusmill._train.loop import Callback
from corpusmill._train.pacing import open_ledger
from corpusmill._train.run import Run, RunState
from corpusmill._train.settings import TrainOptions
from corpusmill._train.spec import check_without_corpus
from corpusmill._vocabulary.command import train_tokenizer
from corpusmill._vocabulary.settings import TokenizerOptions, TokenizerSettings, VocabularySettings


class Helpers(NamedTuple):
    """What a call is given besides its options."""

    pool: PoolFactory
    cluster: Cluster | None = None
    functions: Sequence[Function] = ()  # These were given as `where`.
    callback: Callback | None = None


def pretrain(
    inputs: Inputs,
    options: PretrainOptions,
    console: Console,
    began: float,
    helpers: Helpers,
    send_corpus: Callable[[Ranks, CorpusFolder], None] = lambda ranks, corpus: None,
) -> dict[str, Any]:
    """Make the corpus on rank 0, unless the run has it, and train on all ranks.

    `send_corpus` copies it to machines that have no disk in common with rank 0.
    """
    call, test_sets = options.call, scoring.eval_options(options)
    with join_ranks(call.parallel, call.rank_timeout, call.out) as ranks, ExitStack() as claims:
        console = ranks.console(console)
        builder = _CorpusBuilder(inputs, options, Run(call.out), helpers, console, began, claims)

        def train_on_all_ranks() -> dict[str, Any]:
            folders = [builder.corpus]
            if ranks.on_rank0(builder.is_curated):
                folders.append(builder.selection)
            for folder in folders:
                send_corpus(ranks, folder)
                _require_on_all_ranks(folder, ranks)
            result = train(folders[-1].path, options, console, began, helpers.callback)
            claims.close()  # While it is scored, the run is finished and must look so.
            if test_sets and result["status"] == "finished":
                result |= ranks.on_rank0(lambda: scoring.score(builder.run, test_sets, console))
            return result

        if test_sets:
            ranks.on_rank0(lambda: scoring.check_files(test_sets))
        if ranks.on_rank0(lambda: builder.build_or_check(ranks)):
            try:
                return train_on_all_ranks()
            except DamagedError:
                ranks.on_rank0(builder.find_damage)
        # A drive has lost all of the corpus, or a part.
        ranks.on_rank0(builder.repair)
        return train_on_all_ranks()


def _require_on_all_ranks(corpus: CorpusFolder, ranks: Ranks) -> None:
    sees_corpus = ranks.all_gather(corpus.manifest.exists())
    if not all(sees_corpus):
        raise CorpusmillError(
            f"Rank {sees_corpus.index(False)} does not see {corpus}. Give `pretrain` an --out "
            "that all machines share, or copy that corpus to each and use `train`."
        )


@dataclass
class _CorpusBuilder:
    """Looks after the tokenizer and the corpus inside a run. Only rank 0 calls its methods."""

    inputs: Inputs
    options: PretrainOptions
    run: Run
    helpers: Helpers
    console: Console
    began: float
    claims: ExitStack  # What is entered here lasts until the call ends.

    @property
    def corpus(self) -> CorpusFolder:
        return CorpusFolder(self.run.corpus)

    @property
    def selection(self) -> CorpusFolder:
        return CorpusFolder(self.run.selection)

    def is_curated(self) -> bool:
        state = self.run.read_state()
        if state.has_saved and state.corpus:
            return bool(state.corpus.curation)
        return bool(self._choices(self.options).as_flags() or self.helpers.functions)

    def _choices(self, source: PretrainOptions | SourceOptions) -> CurateSettings:
        return choices_of(source, bool(self.helpers.functions))

    def build_or_check(self, ranks: Ranks) -> bool:
        """Build the corpus, or once training has begun, check that the call asks for the same one.

        Return whether the corpus is there.
        """
        with explain_os_errors(self.run):
            state = self.run.read_state_or_new()
            state.refuse_if_fine_tuned(self.run)
            if state.recipe and state.has_saved:
                self._refuse_other_options(state)
                self._refuse_other_text()
            else:
                self._build(state, ranks)
        folders = [self.corpus, self.selection] if self.is_curated() else [self.corpus]
        return all(folder.manifest.exists() for folder in folders)

    def _build(self, state: RunState, ranks: Ranks) -> None:
        options, run = self.options, self.run
        # Whatever can be wrong with the options is found before hours of tokenizing.
        with silence_transformers():
            family, size = check_without_corpus(self._with_likely_size(ranks), ranks)
        find_sources(self.inputs, options.read)
        reading = ReadSettings(encoding=options.read.encoding)
        choices, vocabulary = self._choices(options), options.vocabulary
        check_choices(choices, reading, list(options.shape.keep_field))
        if vocabulary.language and not (vocabulary.lowercase or choices.language):
            self.console.warn(
                "by itself --language only decides how --lowercase works. To drop the other "
                "languages, add --language-share 0.5 or any other flag of `curate`."
            )
        tokenizer = self._given_tokenizer()
        if not tokenizer:
            vocab_size = size.vocab_size
            # A measurement can come out otherwise after a kill, and no work must be lost to that.
            is_same_budget = state.budget and state.budget.seconds == options.call.budget
            if is_same_budget and state.sources and budget.chooses_size(options):
                vocab_size = int(state.sources.get("vocab_size", vocab_size))
            values: dict[str, Any] = {"kind": family.tokenizer_kind, "vocab_size": vocab_size}
            # A run that began without the space keeps the tokenizer and the chunks that it has.
            may_have_space = state.sources is None or "prefix_space" in state.sources
            is_bpe = (vocabulary.kind or family.tokenizer_kind) == "bpe"
            if family.is_masked and is_bpe and may_have_space:
                values["prefix_space"] = True
            options = _with_vocabulary_defaults(options, values)

        run.create(state)
        ledger = open_ledger(run, state, options.call, self.began)
        # The beat goes on while the rows are planned, or the run would look stopped then.
        self.claims.enter_context(run.heartbeat(self.console, ledger.write if ledger else None))
        state.budget = ledger.budget if ledger else None
        state.sources = _stored_sources(self.inputs, options)
        run.write_state(state)
        if not tokenizer:
            self._train_tokenizer(options.vocabulary)
        self._prepare(options, tokenizer or str(run.tokenizer))

    def _with_likely_size(self, ranks: Ranks) -> TrainOptions:
        if not budget.chooses_size(self.options):
            return self.options
        return budget.with_plan(self.options, budget.rough_size(self.options, ranks).name, 1)

    def _given_tokenizer(self) -> str | None:
        """Return that of --tokenizer, --branch or --init, or None if one is to be trained."""
        options = self.options
        tokenizer = options.tokenize.tokenizer
        if not tokenizer and options.recipe.branch:
            tokenizer = str(open_parent(options.recipe.branch).run.path)
        if not tokenizer and options.recipe.init:
            tokenizer = options.recipe.init
            # A finished model's copy frames texts as its users do, and older runs began on that.
            run = find_run(tokenizer)
            if run and not run.checkpoint and (run.path / "model").is_dir():
                tokenizer = str(run.path / "model")
        unused = options.given_in(options.vocabulary)
        if self._choices(options).language:
            del unused["language"]
        if tokenizer and unused:
            raise CorpusmillError(
                f"{flag(min(unused))} is for training a tokenizer, and this run takes that of "
                f"{tokenizer}. Leave it out."
            )
        return tokenizer

    def _train_tokenizer(self, vocabulary: VocabularySettings) -> None:
        first_language = vocabulary.language and vocabulary.language.partition(",")[0]
        options = TokenizerOptions(
            vocabulary=changed(vocabulary, language=first_language),
            tokenizer=TokenizerSettings(out=str(self.run.tokenizer), seed=self.options.rows.seed),
            tokenize=self.options.tokenize,
            job=self.options.job,
            shape=self.options.shape,
            read=self.options.read,
        )
        train_tokenizer(self.inputs, options, self.console, keep=True)

    def _prepare(self, source: PretrainOptions | SourceOptions, tokenizer: str) -> None:
        """`source` decides the corpus. The engine and the job's settings are always this call's."""
        engine = self.options.tokenize.engine
        options = PrepareOptions(
            tokenize=changed(source.tokenize, tokenizer=tokenizer, engine=engine),
            job=changed(self.options.job, out=str(self.run.corpus)),
            shape=source.shape,
            read=source.read,
        )
        folder, manifest, _ = prepare(self.inputs, options, self.console, self.helpers.pool)
        if self.is_curated():
            self._curate(Documents(folder, manifest), source)

    def _curate(self, corpus: Documents, source: PretrainOptions | SourceOptions) -> None:
        options = CurateOptions(
            curate=self._choices(source),
            selection=SelectionSettings(out=str(self.run.selection)),
            job=self.options.job,
            # The other settings of reading describe the inputs, and not a sample or a test set.
            read=ReadSettings(encoding=source.read.encoding),
        )
        result = curate(corpus, options, self.helpers.functions, self.console, self.helpers.cluster)
        self.console.say(text_of(result))

    def _refuse_other_options(self, state: RunState) -> None:
        if state.sources is None:
            raise CorpusmillError(
                f"The run {self.run} was made by `train`. Go on with that command."
            )
        # A default that the first call left out may be spelt out in this one.
        original = {"inputs": state.sources.get("inputs")}
        for group in _source_groups(_parse_sources(state.sources)):
            original |= _as_stored(group)
        for name, given in _stored_sources(self.inputs, self.options).items():
            if _comparable(name, given) != _comparable(name, original[name]):
                option = "the input" if name == "inputs" else flag(name)
                kept = state.sources.get(name)
                was = f"no {option}" if kept is None else f"{option} {kept}"
                raise CorpusmillError(
                    f"The run {self.run} began with {was}, and this call has {option} {given}. "
                    "Give the same as before, or name another --out for a new run."
                )

    def _refuse_other_text(self) -> None:
        """Compare by size alone, since the text is not read again. It need not even be there."""
        paths = paths_of(self.inputs)
        if any(map(is_url, paths)):
            return
        try:
            manifest = self.corpus.read()
            sources = find_sources(self.inputs, self.options.read).sources
            size = sum(source.size for source in sources)
        except (CorpusmillError, OSError):
            return
        if size == sum(input.size for group in manifest.file_groups for input in group.inputs):
            return
        if manifest.arguments != list(map(absolute, paths)):
            raise CorpusmillError(
                f"The run {self.run} began on {first_few(manifest.arguments)}, and "
                f"{first_few(paths)} is other text. Give the same as before, or name another --out "
                "for a new run."
            )
        self.console.warn(
            f"{first_few(paths)} has changed. This run stays on the text that it began with, even "
            "if it is extended. To train on the new text, name another --out."
        )

    def find_damage(self) -> None:
        """Check every chunk, so that the next `prepare` knows which to redo."""
        inventory.verify(self.corpus, self.console)

    def repair(self) -> None:
        """Prepare again what is missing of the corpus, with the options that the run began with."""
        state, corpus = self.run.read_state(), self.corpus
        names = first_few(paths_of(self.inputs))
        self.console.warn(f"{corpus} is damaged. Mending it from {names}.")
        copies = [self.run.tokenizer]
        if state.corpus:
            copies.append(corpus.local_tokenizer(state.corpus.tokenizer))
        tokenizer = next(filter(_holds_tokenizer, copies), self.run.tokenizer)
        self._prepare(_parse_sources(state.sources or {}), str(tokenizer))
        if self.is_curated() and state.recipe:
            if not self.selection.version(state.recipe.fingerprint).exists():
                raise CorpusmillError(
                    f"{self.selection} cannot be mended, because {names} or a file that chose its "
                    "documents has changed. Put it back as it was, and run the same command."
                )
            return
        is_other_version = state.recipe and corpus.read().fingerprint != state.recipe.fingerprint
        if is_other_version and inventory.verify(corpus, self.console)["problems"]:
            raise CorpusmillError(
                f"{corpus} cannot be mended, because {names} has changed since the run began. "
                "Put the text back as it was, and run the same command."
            )


def _with_vocabulary_defaults(
    options: PretrainOptions, defaults: dict[str, Any]
) -> PretrainOptions:
    """Fill in the tokenizer that suits the model. It counts as given, so the run stores it."""
    values = defaults | options.given_in(options.vocabulary)
    vocabulary = changed(options.vocabulary, **values)
    return msgspec.structs.replace(
        options, vocabulary=vocabulary, given=options.given.union(values)
    )


def _stored_sources(inputs: Inputs, options: PretrainOptions) -> dict[str, Any]:
    """Return the inputs, and those of the given options that decide the tokenizer and corpus."""
    sources: dict[str, Any] = {"inputs": names_of(inputs)}
    for group in _source_groups(options):
        sources |= options.given_in(group)
    sources.pop("engine", None)
    return _as_stored(sources)


def _comparable(name: str, value: Any) -> str:
    """A size is text on the command line and may be a number in Python, and a file may move."""
    if name in FILE_SETTINGS and value:
        value = names_of(value if isinstance(value, list) else [value])
    return str(value)


def _source_groups(options: PretrainOptions | SourceOptions) -> tuple[Settings, ...]:
    # The vocabulary comes after `curate`, so that its --language is the one that is stored.
    return options.curate, options.vocabulary, options.tokenize, options.shape, options.read


def _as_stored(values: object) -> dict[str, Any]:
    """Return values as they come back from JSON, where a tuple is a list."""
    return dict(msgspec.json.decode(msgspec.json.encode(values)))


def _parse_sources(sources: dict[str, Any]) -> SourceOptions:
    """Parse a run's stored options, which may be as they were typed, such as "600" for a number."""
    return parse(SourceOptions, {name: v for name, v in sources.items() if name != "inputs"})


def _holds_tokenizer(folder: Path) -> bool:
    try:
        load_tokenizer(str(folder / "tokenizer.json"))
    except CorpusmillError:
        return False
    return True
