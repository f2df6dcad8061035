"""`prepare` and `explain`, from the request to the published manifest."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, UnreachableError, plain_os_errors
from corpusmill._base.processes import Process
from corpusmill._base.units import some
from corpusmill._base.urls import is_url
from corpusmill._prepare import report
from corpusmill._prepare.job import Job, WrongEngineError
from corpusmill._prepare.request import Request, Translated
from corpusmill._read.layouts import as_found
from corpusmill._read.sources import Found, Inputs, find_sources, paths_of, unreachable
from corpusmill._store import registry
from corpusmill._store.folder import Folder
from corpusmill._store.manifest import Manifest, fingerprint_of


def prepare(
    inputs: Inputs,
    options: Mapping[str, Any],
    console: Console,
    early: list[Process] | None = None,
    translated: Translated | None = None,
) -> tuple[Folder, Manifest, dict[str, Any]]:
    began = time.monotonic()
    with plain_os_errors(options.get("out") or "the corpus"):
        run = partial(_run, inputs, console, early or [], translated, is_dry=False)
        request, found, job = as_found(options, run)
        folder, manifest = request.folder, _manifest(request, job)
        _refuse_empty(request, manifest, found)
        outcome = _outcome(request, job)  # before the folder changes
        _publish(request, job, manifest)
    account = report.describe(folder, manifest, found.passed_over) | outcome
    account["documents_tokenized"] = job.documents_tokenized
    account["seconds"] = round(time.monotonic() - began, 3)
    for line in report.sentences(account, folder, manifest):
        console.say(line)
    if not translated and (doubt := report.doubt(manifest)):
        console.warn(doubt)
    return folder, manifest, account


def _run(
    inputs: Inputs,
    console: Console,
    early: list[Process],
    translated: Translated | None,
    options: Mapping[str, Any],
    *,
    is_dry: bool,
) -> tuple[Request, Found, Job]:
    request = Request(inputs, options, translated)
    found = _find(request, console)
    new_job = partial(Job, request, found.sources, console, is_dry=is_dry, early=early)
    job = new_job()
    if not is_dry:
        request.folder.claim()
        registry.remember(request.folder)
    try:
        job.run()
    except WrongEngineError as error:
        console.warn(f"{error}. The reference engine now redoes all that it made.")
        (job := new_job()).run()
    return request, found, job


def explain(inputs: Inputs, options: Mapping[str, Any], console: Console) -> dict[str, Any]:
    with plain_os_errors(options.get("out") or "the corpus"):
        run = partial(_run, inputs, console, [], None, is_dry=True)
        request, found, job = as_found(options, run)
        if not job.chunks_to_do:
            _refuse_empty(request, _manifest(request, job), found)
        outcome = _outcome(request, job)
    if outcome["up_to_date"]:
        console.say(f"{request.folder} is up to date. `prepare` would tokenize nothing.")
    else:
        work = "tokenize" if job.chunks_to_do else "tokenize nothing, and update"
        console.say(f"`prepare` would {work} {'into ' * bool(job.chunks_to_do)}{request.folder}.")
    for line in report.why(outcome["reasons"]):
        console.say(line)
    counts = {"chunks": job.chunks, "chunks_to_do": job.chunks_to_do}
    return {"corpus": str(request.folder.path)} | outcome | counts


def _find(request: Request, console: Console) -> Found:
    try:
        return find_sources(request.inputs, request.read)
    except UnreachableError as error:
        earlier = request.earlier
        is_same_call = (
            earlier and earlier.arguments == request.arguments and request.is_as_earlier()
        )
        if not earlier or not is_same_call or not all(map(is_url, request.arguments)):
            raise
        console.warn(f"{error} Meanwhile the corpus is used as it was made, unchecked.")
        inputs = (input for stretch in earlier.stretches for input in stretch.inputs)
        return Found([unreachable(i.path, i.size, i.stamp, error) for i in inputs])


def _manifest(request: Request, job: Job) -> Manifest:
    info, stretches = request.tokenizer.info, job.assembly.stretches
    return Manifest(
        fingerprint=fingerprint_of(info, stretches),
        tokenizer=info,
        arguments=request.arguments,
        reading=request.reading,
        shaping=request.shaping,
        stretches=stretches,
        image_dir=request.image_dir,
    )


def _outcome(request: Request, job: Job) -> dict[str, Any]:
    earlier, stock = request.earlier, job.stock
    is_same = earlier is not None and earlier.fingerprint == _manifest(request, job).fingerprint
    up_to_date = is_same and not job.chunks_to_do and not stock.borrowed
    return {"up_to_date": up_to_date, "reasons": job.reasons()}


def _refuse_empty(request: Request, manifest: Manifest, found: Found) -> None:
    if manifest.documents:
        return
    account = report.describe(request.folder, manifest, found.passed_over)
    cause = "It holds no record"
    if account["skipped"]:
        counts = ", ".join(f"{count:,} {why}" for why, count in account["skipped"].items())
        cause = f"Every record was skipped ({counts})"
    elif account["passed_over"]:
        cause += f"; {some(list(account['passed_over']))} could not be read"
    step = report.first_bad(manifest) or "Check that these are the right files and the right field"
    raise CorpusmillError(
        f"The corpus of {some(paths_of(request.inputs))} would be empty. {cause}. {step}."
    )


def _publish(request: Request, job: Job, manifest: Manifest) -> None:
    folder = request.folder
    request.tokenizer.save(folder.tokenizer(manifest.tokenizer))
    job.stock.save()
    if manifest != request.earlier or not folder.skipped.exists():
        report.list_skipped(folder, manifest)
    folder.publish(manifest)
    folder.progress.unlink(missing_ok=True)
