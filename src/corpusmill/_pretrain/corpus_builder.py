"""Making, checking, growing and mending the corpus inside a `pretrain` run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from corpusmill._base import machine
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.executor import Executor
from corpusmill._base.files import display_path
from corpusmill._base.ownership import find_run
from corpusmill._base.settings import changed, flag
from corpusmill._base.units import first_few
from corpusmill._corpus import open_documents
from corpusmill._curate.command import check_choices
from corpusmill._curate.conditions import Function
from corpusmill._device.devices import choose_device, refuse_unasked_cpu
from corpusmill._model.sizes import Size
from corpusmill._parallel.ranks import Ranks
from corpusmill._prepare.request import CorpusSpec
from corpusmill._pretrain import input_files, sample_plan, stored_options
from corpusmill._pretrain.input_files import corpus_spec, refuse_edited_input, trained_documents
from corpusmill._pretrain.run_text import Curating, RunText
from corpusmill._pretrain.settings import (
    PretrainOptions,
    SourceOptions,
    choices_of,
)
from corpusmill._read.formats import text_size
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Inputs, Source, absolute, find_sources, paths_of
from corpusmill._run.folder import Run, RunState
from corpusmill._store import inventory
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.selected import SelectedDocuments
from corpusmill._tokenize.tokenizer import load_tokenizer
from corpusmill._train import budget, transferring
from corpusmill._train.branching import open_parent
from corpusmill._train.call import Call
from corpusmill._train.callbacks import UserFunction
from corpusmill._train.resolving import check_without_corpus
from corpusmill._train.shortage import TextShortageError
from corpusmill._vocabulary import choosing
from corpusmill._vocabulary.command import TokenizerSpec, ensure_tokenizer
from corpusmill._vocabulary.settings import VocabularySettings

_BYTES_PER_TOKEN = 4


class Helpers(NamedTuple):
    """What a call is given besides its options."""

    executor: Executor
    functions: Sequence[Function] = ()  # These were given as `where`.
    callback: UserFunction | None = None


@dataclass
class CorpusBuilder:
    """Looks after the tokenizer and the corpus inside a run. Only rank 0 calls its methods."""

    inputs: Inputs
    options: PretrainOptions
    call: Call
    helpers: Helpers

    def __post_init__(self) -> None:
        self.run, self.console = self.call.run, self.call.console
        self._text: RunText | None = None

    @property
    def corpus(self) -> CorpusFolder:
        return CorpusFolder(self.run.corpus)

    @property
    def selection(self) -> CorpusFolder:
        return CorpusFolder(self.run.selection)

    def is_curated(self) -> bool:
        state = self.run.read_state()
        if self.run.has_saved(state) and state.corpus:
            return bool(state.corpus.curation)
        return bool(choices_of(self.options).as_flags() or self.helpers.functions)

    @property
    def _is_given_own_corpus(self) -> bool:
        """With its own corpus as the input, a run goes on whatever has become of its text."""
        return list(map(absolute, paths_of(self.inputs))) == [str(self.run.corpus)]

    def share(self) -> float:
        """Return the share of the input that the run has, or 1 if no more can be had."""
        plan = self.run.read_state().sample
        return plan.shares[-1] if plan and not self._is_given_own_corpus else 1.0

    def build_or_check(self, ranks: Ranks) -> bool:
        """Build the corpus, or once training has begun, check that the call asks for the same one.

        Return whether the corpus is there.
        """
        state = self.call.state
        state.refuse_if_fine_tuned(self.run)
        if self.run.has_saved(state):
            self._check(state)
        else:
            self._build(state, ranks)
        folders = [self.corpus, self.selection] if self.is_curated() else [self.corpus]
        return all(folder.manifest.exists() for folder in folders)

    def _build(self, state: RunState, ranks: Ranks) -> None:
        options, run = self.options, self.run
        # Whatever can be wrong with the options is found before hours of tokenizing.
        sources = find_sources(self.inputs, options.read).sources
        refuse_unasked_cpu(options.call.device, state.device)
        likely = self._likely_size(sources, ranks)
        if options.recipe.transfer:
            transferring.check_source(options.recipe.transfer)
        takes_layers = transferring.takes_layers(options.recipe)
        size_name = likely.name if likely and not takes_layers else options.recipe.size
        family, size = check_without_corpus(options, size_name, ranks)
        state.planned_device = choose_device(options.call.device, ranks).type
        reading = ReadSettings(encoding=options.read.encoding)
        vocabulary, scored = options.vocabulary, options.scoring.files
        check_choices(choices_of(options), reading, list(options.shape.keep_field), scored)
        tests = input_files.test_files(options)
        inputs = input_files.without_tests(self.inputs, options.read, tests)
        tokenizer = self._given_tokenizer()
        source = self._source() if takes_layers and not tokenizer else None
        in_budget = cache(partial(budget.rough_tokens, options, ranks, size))
        if not tokenizer:
            vocab_size = (likely or size).vocab_size
            # A measurement can come out otherwise after a kill, and no work must be lost to that.
            is_same_budget = state.budget and state.budget.seconds == options.call.budget
            if is_same_budget and state.source_options and budget.chooses_size(options):
                vocab_size = int(state.source_options.get("vocab_size", vocab_size))
            values: dict[str, Any] = {"kind": family.tokenizer_kind, "vocab_size": vocab_size}
            if family.is_masked and (vocabulary.kind or family.tokenizer_kind) == "bpe":
                # A run that began without the space keeps the tokenizer and the chunks that it has.
                values["prefix_space"] = (state.source_options or {}).get("prefix_space", True)
            values |= sample_plan.tokenizer_defaults(state, options, sources, in_budget)
            options = _with_vocabulary_defaults(options, values)

        self.call.claim()
        state.budget = self.call.ledger.budget if self.call.ledger else None
        state.source_options = stored_options.stored_sources(self.inputs, options)
        run.write_state(state)
        input_files.note_files(run, sources, tests)
        if left_out := [file.path for file in input_files.noted_files(run) if file.is_test]:
            names = first_few(list(map(display_path, left_out)))
            self.console.say(f"Left out of the input, as a test: {names}.")
        if not tokenizer:
            self._make_tokenizer(inputs, options.vocabulary, source)
        spec = corpus_spec(run, inputs, tokenizer or str(run.tokenizer), self.options, options)
        sample_plan.plan_sample(state, options, spec, in_budget, self.console)
        run.write_state(state)
        self._text = self._new_text(spec, options, is_first_revision=False)
        self._text.make_first(state)

    def _new_text(
        self, spec: CorpusSpec, source: PretrainOptions | SourceOptions, is_first_revision: bool
    ) -> RunText:
        executor, functions, _ = self.helpers
        curation = Curating(source, functions, is_first_revision) if self.is_curated() else None
        return RunText(self.run, spec, curation, executor, self.console)

    def _text_as_it_began(self, state: RunState) -> RunText:
        """Go by the run's first options, files and tokenizer, whatever this call gives."""
        documents, copies = trained_documents(self.run, state), [self.run.tokenizer]
        if documents:  # The run's own copy may have gained tokens, as for fill-in-the-middle.
            copies.insert(0, documents.tokenizer_folder())
        elif state.corpus:
            copies.append(self.corpus.local_tokenizer(state.corpus.tokenizer))
        tokenizer = next(filter(_holds_tokenizer, copies), self.run.tokenizer)
        assert state.source_options
        stored, noted = state.source_options, input_files.noted_files(self.run)
        original = stored_options.original_options(stored, self.options)
        if not noted and documents:
            noted = input_files.files_of(documents.manifest)
        is_old = stored_options.is_first_revision(stored)
        # Without a list of the files, a test file that was named only later may be one of them.
        named = [original, self.options] if noted else [] if is_old else [original]
        tests = input_files.test_files(*named)
        inputs = input_files.without_tests(self.inputs, original.read, tests, noted)
        spec = corpus_spec(self.run, inputs, str(tokenizer), self.options, original)
        return self._new_text(spec, original, is_old)

    def take_more(self, shortage: TextShortageError) -> None:
        self.call.claim()
        state = self.run.read_state()
        if self.run.has_saved(state) or not self._text:
            self._require_source_of_more(state)
            self._text = self._text_as_it_began(state)
        self._text.grow(state, shortage)

    def _require_source_of_more(self, state: RunState) -> None:
        needs = f"{self.run} has a sample of its input, and needs more text for this length"
        otherwise = f"Or give {self.corpus} as the input, and the run repeats the text that it has."
        if not input_files.is_present(self.inputs, self.options.read):
            names = first_few(paths_of(self.inputs))
            raise CorpusmillError(f"{needs}, but {names} is not there. Put it back. {otherwise}")
        documents = trained_documents(self.run, state)
        request = documents.selection.request if isinstance(documents, SelectedDocuments) else None
        if request and request.has_function and not self.helpers.functions:
            raise CorpusmillError(
                f"{needs}. Give the `where` function that it began with, to judge that. {otherwise}"
            )

    def _likely_size(self, sources: Sequence[Source], ranks: Ranks) -> Size | None:
        """Return the size that --budget would buy from scratch, whose vocabulary suits the time."""
        if not budget.chooses_size(self.options):
            return None
        # A data set or a stream may not tell its size.
        text = sum(text_size(source.path, source.size) or math.inf for source in sources)
        return budget.rough_size(self.options, ranks, text / _BYTES_PER_TOKEN)

    def _source(self) -> choosing.Source | None:
        """Return the tokenizer of --transfer, unless the options describe a new one."""
        vocabulary, name = self.options.vocabulary, self.options.recipe.transfer
        assert name
        if vocabulary.asks_for_new:
            return None
        tokenizer = transferring.tokenizer_of(transferring.open_source(name))
        return choosing.Source(tokenizer, vocabulary.vocab_size, may_replace=True)

    def _given_tokenizer(self) -> str | None:
        """Return that of --tokenizer, --branch or --init, or None if one is to be trained."""
        options = self.options
        tokenizer = options.tokenize.tokenizer
        if not tokenizer and options.recipe.branch:
            tokenizer = str(open_parent(options.recipe.branch).run.path)
        if not tokenizer and options.recipe.init:
            tokenizer = options.recipe.init
            # A finished model's copy frames texts as its users do.
            run = find_run(tokenizer)
            if run and not run.checkpoint and (run.path / "model").is_dir():
                tokenizer = str(run.path / "model")
        unused = options.given_in(options.vocabulary)
        unused.pop("language", None)
        if tokenizer and unused:
            raise CorpusmillError(
                f"{flag(min(unused))} is for training a tokenizer, and this run takes that of "
                f"{tokenizer}. Leave it out."
            )
        return tokenizer

    def _make_tokenizer(
        self, inputs: Inputs, vocabulary: VocabularySettings, source: choosing.Source | None
    ) -> None:
        first_language = vocabulary.language and vocabulary.language.partition(",")[0]
        options = self.options
        spec = TokenizerSpec(
            inputs=inputs,
            out=str(self.run.tokenizer),
            vocabulary=changed(vocabulary, language=first_language),
            added_tokens=options.tokenize.add_token,
            seed=options.rows.seed,
            read=options.read,
            shape=options.shape,
            memory=options.job.memory,
            stops_at_bad_record=options.job.on_error == "stop",
            source=source,
        )
        ensure_tokenizer(spec, self.console, in_run=True)
        machine.release_freed()  # The workers that come next need the trainer's memory.

    def _check(self, state: RunState) -> None:
        """Refuse a call that asks for another corpus than the one that the run has."""
        run, stored = self.run, state.source_options
        if stored is None:
            raise CorpusmillError(f"The run {run} was made by `train`. Go on with that command.")
        inputs = None if self._is_given_own_corpus else self.inputs
        stored_options.refuse_other_options(run, stored, inputs, self.options)
        if inputs is not None:
            refuse_edited_input(run, state, inputs, self.options, self.console)
        if late := stored_options.late_exclusions(stored, self.options):
            more = ", and any more that it takes are chosen as those were" * (self.share() < 1)
            self.console.warn(
                f"{run} began without --exclude {first_few(late)}, and goes on with the documents "
                f"that it has{more}. `eval` tells whether it has trained on a file's text."
            )

    def find_damage(self) -> None:
        """Check every chunk, so that the next `prepare` knows which to redo."""
        inventory.verify(self.corpus, self.console)

    def repair(self) -> None:
        """Prepare again what is missing of the corpus, with the options that the run began with."""
        state, corpus = self.run.read_state(), self.corpus
        if self._is_given_own_corpus:
            raise CorpusmillError(
                f"{corpus} is damaged, and can be mended only from the text that the run began "
                "with. Give that as the input."
            )
        names = first_few(paths_of(self.inputs))
        self.console.say(f"{corpus} is damaged. Mending it from {names}.")
        text = self._text_as_it_began(state)
        prepared = text.mend(state, lambda: _has_selection(self.run, state))
        documents = trained_documents(self.run, state)
        if documents and documents.manifest.fingerprint in {each.fingerprint for each in prepared}:
            return
        if not documents or inventory.verify(corpus, self.console)["problems"]:
            others = " or a file that chose its documents" * self.is_curated()
            release = (
                " If it has not, this release reads its pages or documents otherwise: mend the "
                "corpus with the release that began the run."
            ) * bool(prepared[0].readers)
            raise CorpusmillError(
                f"{corpus} cannot be mended, because {names}{others} has changed since the run "
                f"began. Put the text back as it was, and run the same command.{release}"
            )


def _has_selection(run: Run, state: RunState) -> bool:
    try:
        open_documents(CorpusFolder(run.selection))
    except CorpusmillError:
        return False
    return trained_documents(run, state) is not None


def _with_vocabulary_defaults(
    options: PretrainOptions, defaults: dict[str, Any]
) -> PretrainOptions:
    """Fill in the tokenizer that suits the model. It counts as given, so the run stores it."""
    values = defaults | options.given_in(options.vocabulary)
    vocabulary = changed(options.vocabulary, **values)
    return msgspec.structs.replace(
        options, vocabulary=vocabulary, given=options.given.union(values)
    )


def _holds_tokenizer(folder: Path) -> bool:
    try:
        load_tokenizer(str(folder / "tokenizer.json"))
    except CorpusmillError:
        return False
    return True
