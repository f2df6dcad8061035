"""One call of `curate`: measure what is missing, judge, and write the selection and the summary."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from corpusmill._base.console import Console
from corpusmill._base.errors import (
    CorpusmillError,
    DamagedError,
    NothingLeftError,
    explain_os_errors,
)
from corpusmill._base.executor import Executor
from corpusmill._base.ownership import SELECTION_MARKER, refuse_foreign, refuse_part_of_run
from corpusmill._base.units import first_few
from corpusmill._curate import conditions
from corpusmill._curate.attributes import Attributes, fitting_workers
from corpusmill._curate.choices import Choices, changes_since
from corpusmill._curate.clusters import Comparison, find_clusters
from corpusmill._curate.dropped import Drops, Entries
from corpusmill._curate.filters import OVERLAP
from corpusmill._curate.judge import Columns, judge
from corpusmill._curate.measures.language import Languages
from corpusmill._curate.measures.overlap import TestSet
from corpusmill._curate.report import Report, language_doubts
from corpusmill._curate.rules import parse_thresholds, thresholds_in
from corpusmill._curate.settings import CurateOptions, CurateSettings
from corpusmill._curate.sizes import SampleMemory
from corpusmill._curate.survey import survey
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import names_of
from corpusmill._store import selected
from corpusmill._store.documents import Documents
from corpusmill._store.folder import CorpusFolder

_SURVEYED = CurateSettings(near_duplicates=True, rules=True)


def curate(
    corpus: Documents,
    options: CurateOptions,
    functions: Sequence[conditions.Function],
    console: Console,
    executor: Executor,
) -> Report:
    """Run the command. Only `pretrain` may keep a selection inside a run."""
    out = CorpusFolder(options.selection.out) if options.selection.out else None
    if out:
        with explain_os_errors(out):
            refuse_part_of_run(out.path)
    settings, read, job = options.curate, options.read, options.job
    return select(corpus, settings, out, executor, console, read=read, job=job, functions=functions)


def select(
    corpus: Documents,
    settings: CurateSettings,
    out: CorpusFolder | None,
    executor: Executor,
    console: Console,
    *,
    read: ReadSettings,
    job: JobSettings,
    functions: Sequence[conditions.Function] = (),
    scored: Mapping[str, TestSet] | None = None,
    is_first_revision: bool = False,
) -> Report:
    """Judge a corpus, and write the selection if there is an `out`.

    Without any choice, the usual ones are only tried. `Choices` explains the last arguments.
    """
    began = time.monotonic()
    settings.check()
    if isinstance(corpus, selected.SelectedDocuments):
        raise CorpusmillError(
            f"{corpus.folder} is a selection. Curate {corpus.corpus_folder} with the new choices "
            f"and the old ones ({corpus.selection.curation.choices or 'none'}): what has been "
            "measured is not measured again."
        )
    is_plain = not (settings.as_flags() or functions)
    with explain_os_errors(out or corpus.folder):
        if out:
            refuse_foreign(out.path, SELECTION_MARKER, "a selection")
        attributes = Attributes(corpus)
        fitting_workers(attributes, job)  # Too little memory is refused before any file is read.
        tried = _SURVEYED if is_plain else settings
        files = SampleMemory.of(tried, read, scored or {})
        workers = fitting_workers(attributes, job, files.in_worker, files.in_caller)
        choices = Choices(
            tried, attributes, console, read, functions, scored or {}, is_first_revision
        )
        attributes.measure(choices.to_measure, executor, workers, console)
        entries, report = _judge(attributes, choices, console)
        if is_plain:
            report.keep_all()
            entries.drops.codes[:] = 0
        for warning in report.warnings:
            console.warn(warning)
        if out:
            flags = "" if is_plain else choices.describe()
            report.notes += [] if is_first_revision else _notes_on_earlier(out, flags)
            _write(out, corpus, choices, entries, report)
        del entries
        if is_plain:
            clusters = find_clusters(
                attributes, Comparison.of(attributes), settings.similarity, console
            )
            report.survey = survey(attributes, clusters)
    report.documents_measured = attributes.documents_measured
    report.seconds = round(time.monotonic() - began, 3)
    return report


def check_choices(
    settings: CurateSettings, read: ReadSettings, kept_fields: list[str], scored: Sequence[str]
) -> None:
    """Find the mistakes that show before there is a corpus. `scored` files have no size limit."""
    settings.check()
    conditions.parse_conditions(settings.where, kept_fields)
    parse_thresholds(settings.threshold)
    if settings.rules_file:
        thresholds_in(settings.rules_file)
    if settings.language:
        Languages().indices_of(settings.language)
    SampleMemory.of(settings, read, dict.fromkeys(scored, TestSet([])))


def _notes_on_earlier(out: CorpusFolder, flags: str) -> list[str]:
    with suppress(DamagedError):
        earlier = selected.read_selection(out)
        if changes := changes_since(earlier.request):
            return [f"{out} was made by an earlier release, and is judged again: {changes}."]
        if (old := earlier.curation.choices) != flags:
            return [f"This replaces what {out} held, which had the choices: {old or 'none'}."]
    return []


def _judge(attributes: Attributes, choices: Choices, console: Console) -> tuple[Entries, Report]:
    columns, drops = Columns(attributes, choices.measures, console), Drops(len(attributes.corpus))
    least_score = judge(columns, choices.settings, choices.functions, drops.record).least_score
    if columns.scores is not None:
        drops.blame_scores_for_orphans(columns.scores)
    languages = columns.count_languages()
    del columns  # Its scores make room for the entries' lines.
    entries = Entries(attributes, choices, drops)
    return entries, Report.of(attributes, choices, entries, languages, least_score)


def _write(
    out: CorpusFolder, corpus: Documents, choices: Choices, entries: Entries, report: Report
) -> None:
    if report.dropped.get(OVERLAP) == len(corpus):
        raise CorpusmillError(
            f"Every document overlaps {first_few(names_of(choices.settings.exclude))}, so none "
            "is left. Give a test set of other text."
        )
    if not report.documents:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in report.dropped.items())
        cause = "".join(f"{doubt} " for doubt in language_doubts(choices, entries))
        raise NothingLeftError(
            f"No document of {corpus.folder} would be kept: {counts}. {cause}Leave out --out to "
            "see examples of each, and loosen a choice."
        )
    selected.claim(out)
    entries.write_all(selected.dropped_file(out))
    is_plain = report.would_drop is not None
    flags = "" if is_plain else choices.describe()
    curation = selected.Curation(flags, report.documents, report.dropped)
    is_kept, request = entries.drops.codes == 0, choices.as_request(is_plain)
    written = selected.write_selection(out, corpus, is_kept, report.tokens, curation, request)
    report.out, report.fingerprint = str(out.path), written.fingerprint
