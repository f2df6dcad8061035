"""`prepare` and `explain`, from the request to the published manifest."""

import time
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.errors import CorpusmillError, UnreachableError, explain_os_errors
from corpusmill._base.executor import Executor
from corpusmill._base.files import location
from corpusmill._base.ownership import refuse_part_of_run
from corpusmill._base.units import first_few
from corpusmill._base.urls import is_url
from corpusmill._prepare import report
from corpusmill._prepare.estimate import estimate_tokens
from corpusmill._prepare.job import Job
from corpusmill._prepare.request import CorpusSpec, Request
from corpusmill._prepare.scan import unseen_sources
from corpusmill._prepare.settings import PrepareOptions
from corpusmill._read.passed_over import tell_of_passed_over
from corpusmill._read.probe import probe
from corpusmill._read.problems import listing_all_problems
from corpusmill._read.sources import Inputs, SourceList, find_sources, paths_of, unreachable_source
from corpusmill._read.text_field import PLAIN_CHAT
from corpusmill._shape.settings import ShapeSettings
from corpusmill._shape.shaper import for_examples
from corpusmill._store import inventory
from corpusmill._store.documents import Documents
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.manifest import REVISION, Manifest, fingerprint_of, readers_of
from corpusmill._store.token_statistics import unknown_share


class Prepared(NamedTuple):
    folder: CorpusFolder
    manifest: Manifest
    report: dict[str, Any]  # This is what `--json` prints.


def prepare(
    inputs: Inputs, options: PrepareOptions, executor: Executor, console: Console
) -> Prepared:
    """Do the command."""
    if out := options.job.out:
        with explain_os_errors(out):
            refuse_part_of_run(location(out))
    return ensure_corpus(_spec_of(inputs, options), executor, console)


def explain(inputs: Inputs, options: PrepareOptions, console: Console) -> dict[str, Any]:
    """Do the command, and return what `--json` prints."""
    with explain_os_errors(options.job.out or "the corpus"):
        request, found = _resolve(_spec_of(inputs, options), console)
        job = _run(request, found, None, console)
        if not job.chunks_to_do:
            _refuse_empty(request, _manifest(request, job), found)
        outcome = _outcome(request, job)
    if outcome["up_to_date"]:
        console.say(f"{request.folder} is up to date. `prepare` would tokenize nothing.")
    else:
        work = "tokenize into" if job.chunks_to_do else "tokenize nothing, and update"
        console.say(f"`prepare` would {work} {request.folder}.")
    for line in report.reason_lines(outcome["reasons"]):
        console.say(line)
    counts = {"chunks": job.chunks, "chunks_to_do": job.chunks_to_do}
    return {"corpus": str(request.folder.path)} | outcome | counts


def _spec_of(inputs: Inputs, options: PrepareOptions) -> CorpusSpec:
    if options.tokenize.tokenizer is None:
        raise CorpusmillError("--tokenizer is needed.")
    return CorpusSpec(
        inputs=inputs,
        out=options.job.out,
        tokenizer=options.tokenize.tokenizer,
        shape=options.shape,
        read=options.read,
        job=options.job,
        added_tokens=options.tokenize.add_token,
        parses_special_tokens=options.tokenize.special_tokens == "parse",
        engine=options.tokenize.engine,
    )


def ensure_corpus(spec: CorpusSpec, executor: Executor, console: Console) -> Prepared:
    """Do whatever is not done yet for the corpus to be as the spec says, and tell of it."""
    began = time.monotonic()
    with explain_os_errors(spec.out or "the corpus"):
        request, found = _resolve(spec, console)
        job = _run(request, found, executor, console)
        folder, manifest = request.folder, _manifest(request, job)
        _refuse_empty(request, manifest, found)
        outcome = _outcome(request, job)  # It compares with the folder as it was.
        _publish(request, job, manifest)
    summary = report.describe(folder, manifest, found.passed_over) | outcome
    # A call that has nothing to do reads no chunk.
    share = None if outcome["up_to_date"] else unknown_share(Documents(folder, manifest))
    summary["unknown_share"] = share
    summary["omissions"] = report.first_omissions(folder, manifest)
    summary["documents_tokenized"] = job.documents_tokenized
    summary["seconds"] = round(time.monotonic() - began, 3)
    for line in report.sentences(summary, folder, manifest):
        console.say(line)
    if passed_over := summary["passed_over"]:
        tell_of_passed_over(passed_over, report.files_read(manifest), console)
    if share and (warning := report.unknown_tokens(share, manifest)):
        console.warn(warning)
    if isinstance(spec.shape, ShapeSettings) and (warning := report.likely_mistake(manifest)):
        console.warn(warning)
    return Prepared(folder, manifest, summary)


def likely_tokens(spec: CorpusSpec, console: Console) -> float:
    """Guess the tokens of the whole input, from a small part of it. Nothing is written."""
    with explain_os_errors(spec.out or "the corpus"):
        request, found = _resolve(spec, console)
        stops = request.job.on_error == "stop"
        with listing_all_problems(found.sources, request.read, request.wanted, stops):
            return estimate_tokens(request, found.sources)


def has_same_records(spec: CorpusSpec) -> bool:
    """Tell whether the inputs give the records that the corpus was made of. Nothing is written."""
    with explain_os_errors(spec.out or "the corpus"):
        request, found = _resolve(spec, console := SilentConsole())
        return _run(request, found, None, console).changes.has_same_records()


def _resolve(spec: CorpusSpec, console: Console) -> tuple[Request, SourceList]:
    """Check the spec and list its sources. If it does not tell the shape, probe for that."""
    request = Request(spec)
    found = _find(request, console)
    if isinstance(spec.shape, ShapeSettings) and request.wanted.leaves_text_to_be_found:
        # Sources that an earlier call read as plain text need no probe. A file as large as a chunk
        # is not kept for the job, which may read it from its middle or on another machine.
        unseen = unseen_sources(request, found.sources)
        stops_at_bad_record = request.job.on_error == "stop"
        keep_below = 0 if request.wanted.kept else request.chunk_size  # The probe reads text alone.
        if examples := probe(unseen, request.read, stops_at_bad_record, keep_below):
            request = Request(replace(spec, shape=for_examples(spec.shape, examples)))
    return request, found


def _run(request: Request, found: SourceList, executor: Executor | None, console: Console) -> Job:
    """Without an executor, the job only finds out what there is to do."""
    new_job = partial(Job, request, found.sources, console, executor)
    job = new_job()
    if executor:
        request.folder.claim()
        if not request.spec.is_temporary:
            inventory.remember(request.folder)
    stops = request.job.on_error == "stop"
    try:
        with listing_all_problems(found.sources, request.read, request.wanted, stops):
            wrong = job.run()
        if wrong:
            console.warn(
                f"{wrong.engine} gave wrong ids: {wrong.problem}. The reference engine now redoes "
                "all that it made."
            )
            (job := new_job()).run()
    except CorpusmillError as error:
        # A reader does not know the tokenizer, whose own chat template is the better advice.
        if error.add_flags[-2:] == PLAIN_CHAT and "chat_template" in request.tokenizer.config:
            raise CorpusmillError(error.message, [*error.add_flags[:-2], "--chat"]) from None
        raise
    return job


def _find(request: Request, console: Console) -> SourceList:
    """List the sources. Remote ones that give no answer are taken to be as the corpus has them."""
    try:
        return find_sources(request.spec.inputs, request.read)
    except UnreachableError as error:
        earlier = request.earlier
        is_same_call = (
            earlier and earlier.arguments == request.arguments and request.is_as_earlier()
        )
        if not earlier or not is_same_call or not all(map(is_url, request.arguments)):
            raise
        inputs = list(earlier.stamps())
        if {input.query_key for input in inputs} - {""} != set(request.query_keys):
            raise
        console.warn(f"{error} Meanwhile the corpus is used as it was made, unchecked.")
        return SourceList(
            [unreachable_source(i.path, i.size, i.stamp, i.query_key, error) for i in inputs]
        )


def _manifest(request: Request, job: Job) -> Manifest:
    info, spec = request.tokenizer.info, request.spec
    file_groups, starts = job.assembly.file_groups, [0] if spec.slice else []
    if before := spec.before:
        file_groups = before.file_groups + file_groups
        starts = [*before.slice_starts, len(before.file_groups)]
    return Manifest(
        fingerprint=fingerprint_of(info, file_groups),
        tokenizer=info,
        arguments=request.arguments,
        reading=request.reading,
        shaping=request.shaping,
        file_groups=file_groups,
        image_dir=request.shape.image_dir,
        made_by=REVISION,
        shape_revision=request.shape_revision,
        is_unjoined=request.is_unjoined,
        readers=readers_of((x for group in file_groups for x in group.inputs), request.read.format),
        slices=spec.slices,
        slice_starts=starts,
    )


def _outcome(request: Request, job: Job) -> dict[str, Any]:
    earlier, cache = request.earlier, job.cache
    is_same = earlier is not None and earlier.fingerprint == _manifest(request, job).fingerprint
    up_to_date = is_same and not job.chunks_to_do and not cache.borrowed
    return {"up_to_date": up_to_date, "reasons": job.reasons()}


def _refuse_empty(request: Request, manifest: Manifest, found: SourceList) -> None:
    if manifest.documents or manifest.share < 1:  # A further slice may have some.
        return
    summary = report.describe(request.folder, manifest, found.passed_over)
    cause = "It holds no record"
    if summary["skipped"]:
        counts = ", ".join(f"{count:,} {why}" for why, count in summary["skipped"].items())
        cause = f"Every record was skipped ({counts})"
    elif summary["passed_over"]:
        cause += f"; {first_few(list(summary['passed_over']))} could not be read"
    step = report.first_bad(manifest) or "Check that these are the right files and the right field"
    if "scanned-pdf" in summary["skipped"]:
        step = "A scanned PDF has no text until a program for OCR, such as OCRmyPDF, adds it"
    elif "unreadable-pdf" in summary["skipped"]:
        step = "A PDF's fonts do not say what their letters are. A program for OCR can read them"
    raise CorpusmillError(
        f"The corpus of {first_few(paths_of(request.spec.inputs))} would be empty. {cause}. {step}."
    )


def _publish(request: Request, job: Job, manifest: Manifest) -> None:
    folder = request.folder
    request.tokenizer.save(folder.tokenizer(manifest.tokenizer))
    job.cache.save()
    is_new = manifest != request.earlier or request.has_other_slices
    if is_new or not folder.skipped.exists():
        report.write_skipped(folder, manifest)
    if is_new or not folder.omitted.exists():
        report.write_omitted(folder, manifest)
    folder.publish(manifest.fingerprint, manifest)
    # A slice that was whole already leaves the progress of a later one alone.
    if not (request.spec.slice and request.earlier and not job.chunks_to_do):
        folder.progress.unlink(missing_ok=True)
