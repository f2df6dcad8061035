"""Refusing a call whose input has been edited since its run began."""

from contextlib import suppress
from dataclasses import replace

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.settings import changed
from corpusmill._corpus import open_documents
from corpusmill._prepare.command import has_same_records
from corpusmill._prepare.request import CorpusSpec
from corpusmill._pretrain import input_files, stored_options
from corpusmill._pretrain.settings import PretrainOptions, SourceOptions
from corpusmill._read.objects import PythonRecords
from corpusmill._read.sources import Inputs, paths_of
from corpusmill._run.changes import free_folder
from corpusmill._run.folder import Run, RunState
from corpusmill._store.documents import Documents
from corpusmill._store.folder import CorpusFolder


def corpus_spec(
    run: Run,
    inputs: Inputs,
    tokenizer: str,
    call: PretrainOptions,
    source: PretrainOptions | SourceOptions,
) -> CorpusSpec:
    """`source` decides the corpus. The engine and the job's settings are always this call's."""
    return CorpusSpec(
        inputs=inputs,
        out=str(run.corpus),
        tokenizer=tokenizer,
        shape=source.shape,
        read=source.read,
        job=call.job,
        added_tokens=source.tokenize.add_token,
        parses_special_tokens=source.tokenize.special_tokens == "parse",
        engine=call.tokenize.engine,
    )


def trained_documents(run: Run, state: RunState) -> Documents | None:
    """Open what the run trains on, unless a drive has lost it."""
    assert state.recipe
    with suppress(CorpusmillError):
        folder = run.selection if state.corpus and state.corpus.curation else run.corpus
        return open_documents(CorpusFolder(folder), state.recipe.data.corpora[0].fingerprint)
    return None


def refuse_edited_input(
    run: Run, state: RunState, inputs: Inputs, options: PretrainOptions, console: Console
) -> None:
    assert state.source_options is not None
    original = stored_options.original_options(state.source_options, options)
    files = noted = input_files.noted_files(run)
    if not noted and (documents := trained_documents(run, state)):
        files = input_files.files_of(documents.manifest)
    edits = input_files.Edits([], [], [], [])
    if files and not isinstance(inputs, PythonRecords):
        tests = input_files.test_files(options, original)
        edits = input_files.find_edits(inputs, original.read, files, tests, options.job.trust_sizes)
    # Records in memory have no digest, and neither have the files of a run without notes.
    is_small = sum(file.size for file in files) <= input_files.CHECKED_BYTES
    has_no_digest = isinstance(inputs, PythonRecords) or not noted
    is_in_doubt = edits.touched or (state.has_ended and has_no_digest)
    if is_small and is_in_doubt and not edits.are_certain:
        is_other = _gives_other_corpus(run, inputs, options, original)
        if is_other is not None:
            names = edits.touched or paths_of(inputs)
            edits = input_files.Edits(names if is_other else [], [], [], [])
    if not any(edits):
        return
    what = f"{edits.describe()} since the run {run} began"
    if stored_options.is_first_revision(state.source_options) and not state.has_ended:
        console.warn(f"{what}. The run goes on with the text that it began with.")
        return
    doubt = "" if edits.are_certain else " If only the time is new, add --trust-sizes."
    raise CorpusmillError(
        f"{what}, and a run stays on its text.{doubt} Put the text back as it was to go on, or "
        f"give {display_path(run.corpus)} as the input. To train a new model on the text as it is "
        "now:",
        add_flags=["--out", free_folder(run.path)],
    )


def _gives_other_corpus(
    run: Run, inputs: Inputs, options: PretrainOptions, original: SourceOptions
) -> bool | None:
    """Read the input again. None means that something else could pass for an edit of it."""
    corpus = CorpusFolder(run.corpus)
    with suppress(CorpusmillError):
        manifest = corpus.read()
        if original.shape.hook or not manifest.made_by:
            return None
        tests, files = input_files.test_files(options, original), input_files.files_of(manifest)
        inputs = input_files.without_tests(inputs, original.read, tests, files)
        tokenizer = str(corpus.local_tokenizer(manifest.tokenizer))
        spec = corpus_spec(run, inputs, tokenizer, options, original)
        job = changed(spec.job, chunk_size=manifest.reading["chunk_size"], on_error="skip")
        return not has_same_records(replace(spec, job=job))
    return None
