"""One call of `curate`: measure what is missing, judge, and write the selection and the summary."""

import time
from collections.abc import Sequence
from typing import Any

from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.executor import Executor
from corpusmill._base.ownership import SELECTION_MARKER, refuse_foreign, refuse_part_of_run
from corpusmill._base.units import first_few
from corpusmill._curate import conditions, report, survey
from corpusmill._curate.attributes import Attributes
from corpusmill._curate.clusters import find_clusters
from corpusmill._curate.dropped import Drops, Entries
from corpusmill._curate.filters import OVERLAP
from corpusmill._curate.judge import Columns, judge
from corpusmill._curate.language import Languages
from corpusmill._curate.overlap import TestSet, check_size
from corpusmill._curate.rules import parse_thresholds, thresholds_in
from corpusmill._curate.samples import read_texts
from corpusmill._curate.settings import CurateOptions, CurateSettings
from corpusmill._curate.verdicts import Choices, RunNeeds
from corpusmill._curate.workers import fitting_workers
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
    needs: RunNeeds | None = None,
) -> dict[str, Any]:
    """Return what `--json` prints. Without any choice, the usual ones are only tried."""
    began, settings = time.monotonic(), options.curate
    settings.check()
    if isinstance(corpus, selected.SelectedDocuments):
        raise CorpusmillError(
            f"{corpus.folder} is a selection. Curate {corpus.corpus_folder} with the new choices "
            f"and the old ones ({corpus.selection.curation.choices or 'none'}): what has been "
            "measured is not measured again."
        )
    out = CorpusFolder(options.selection.out) if options.selection.out else None
    is_plain = not (settings.as_flags() or functions)
    with explain_os_errors(out or corpus.folder):
        if out:
            if not needs:  # `pretrain` keeps its selection inside its run.
                refuse_part_of_run(out.path)
            refuse_foreign(out.path, SELECTION_MARKER, "a selection")
        attributes = Attributes(corpus)
        fitting_workers(attributes, options.job)
        tried = _SURVEYED if is_plain else settings
        choices = Choices(tried, functions, options.read, attributes, console, needs or RunNeeds())
        workers = fitting_workers(attributes, options.job, choices.memory)
        attributes.measure(choices.to_measure, executor, workers, console)
        result = _select(attributes, choices, is_plain, out, console)
        if is_plain:
            clusters = find_clusters(attributes, settings.similarity, choices.unreadable, console)
            result["validation"] = survey.validation_leak(corpus, clusters)
            result |= survey.survey_sample(attributes)
    seconds = round(time.monotonic() - began, 3)
    return result | {"documents_measured": attributes.documents_measured, "seconds": seconds}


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
    for name in settings.like:
        read_texts(name, read, SilentConsole())
    names = (name for name in settings.exclude if name not in scored)
    check_size([TestSet(read_texts(name, read, SilentConsole())) for name in names])


def _select(
    attributes: Attributes,
    choices: Choices,
    is_plain: bool,
    out: CorpusFolder | None,
    console: Console,
) -> dict[str, Any]:
    corpus, columns = attributes.corpus, Columns(attributes, choices.measures, console)
    drops = Drops(len(corpus))
    is_kept, least_score = judge(columns, choices.settings, choices.functions, drops.record)
    if columns.scores is not None:
        drops.blame_scores_for_orphans(columns.scores)
    languages = columns.count_languages()
    del columns
    documents, tokens = drops.count(attributes.lengths)
    reasons = {
        reason: code for code, reason in enumerate(drops.reasons) if code and documents[code]
    }
    dropped = {reason: documents[code] for reason, code in reasons.items()}
    entries = Entries(attributes, choices, drops)
    result: dict[str, Any] = {
        "corpus": str(corpus.folder.path),
        "out": str(out.path) if out else None,
        "corpus_documents": len(corpus),
        "corpus_tokens": corpus.tokens,
        "documents": documents[0],
        "tokens": tokens[0],
        "dropped": dropped,
        "dropped_tokens": {reason: tokens[code] for reason, code in reasons.items()},
        "examples": {r: report.examples_of(r, attributes, drops, entries) for r in reasons},
        "thresholds": choices.rules.limits_for(choices.settings, languages)
        if choices.rules
        else {},
        "least_score": least_score,
        "languages": languages,
        "notes": list(report.notes_of(choices, drops)),
        "warnings": [] if is_plain else list(report.warnings_of(choices, drops, dropped)),
    }
    if is_plain:
        drops.codes[:], is_kept[:] = 0, True
        result |= {"documents": len(corpus), "tokens": corpus.tokens, "would_drop": dropped}
        result |= {"dropped": {}, "dropped_tokens": {}}
    for warning in result["warnings"]:
        console.warn(warning)
    if out:
        if dropped.get(OVERLAP) == len(corpus):
            raise CorpusmillError(
                f"Every document overlaps {first_few(names_of(choices.settings.exclude))}, so none "
                "is left. Give a test set of other text."
            )
        if not result["documents"]:
            counts = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
            raise CorpusmillError(
                f"No document of {corpus.folder} would be kept: {counts}. Leave out --out to see "
                "examples of each, and loosen a choice."
            )
        selected.claim(out)
        entries.write_all(selected.dropped_file(out))
        curation = selected.Curation(
            "" if is_plain else choices.describe(), result["documents"], result["dropped"]
        )
        written = selected.write_selection(
            out,
            corpus,
            is_kept,
            result["tokens"],
            curation,
            choices.as_request(is_plain),
        )
        result["fingerprint"] = written.fingerprint
    return result
