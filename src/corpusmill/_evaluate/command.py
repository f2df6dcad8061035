"""One call of `eval`: check all that it names, then score the models one after another."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from corpusmill._base.console import Console, printable
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import atomic_write
from corpusmill._base.hashing import digest
from corpusmill._base.redaction import redacted_url
from corpusmill._base.units import format_size, plural
from corpusmill._device.devices import check_precision, choose_eager_device, keeping_generators
from corpusmill._evaluate import caveats, report, text_scores
from corpusmill._evaluate.job_test import JobTest
from corpusmill._evaluate.jobs import job_tests
from corpusmill._evaluate.pairs import Pair, pairs_test_set, read_pairs, score_pairs
from corpusmill._evaluate.report import ModelReport, ScoredPairs, ScoredText
from corpusmill._evaluate.scorers import CausalScorer, MaskedScorer, Progress, Scorer
from corpusmill._evaluate.settings import EvalOptions
from corpusmill._evaluate.texts import Text, TextReader, text_test_set
from corpusmill._evaluate.trained_on import count_overlaps
from corpusmill._evaluate.validation import validation_texts
from corpusmill._model.building import silence_transformers
from corpusmill._model.families import family_of
from corpusmill._parallel.shards import count_parameters
from corpusmill._read.sources import names_of, storable
from corpusmill._run.card_files import refresh_card
from corpusmill._run.folder import parent_of
from corpusmill._run.pretrained import (
    MODEL_FORMS,
    Pretrained,
    RunModel,
    open_pretrained,
    run_behind,
)
from corpusmill._run.reading import Reading, fitting_reading, readings_of
from corpusmill._run.recipe import Transfer
from corpusmill._run.results import Result, Score, keep_result
from corpusmill._run.serving import explain_full_device, load_for_use
from corpusmill._run.splits import training_splits
from corpusmill._tasks.scorecard import Scorecard

_LONGEST_CONTEXT = 4096
_MASKED_CONTEXT = 128  # Each token of a text costs a forward pass over this many.
_SHORTEST_CONTEXT = 4
_DETAILS_START = b'{"good_score": '


class _Pairs(NamedTuple):
    name: str
    pairs: list[Pair]
    caveats: list[str]


class _Tests(NamedTuple):
    """All that one model is scored on."""

    texts: list[Text]
    pairs: list[_Pairs]


def evaluate(names: Sequence[str], options: EvalOptions, console: Console) -> list[ModelReport]:
    settings = options.eval
    if not names:
        raise CorpusmillError(f"No model was given. {MODEL_FORMS}")
    device = choose_eager_device(options.compute.device, "eval")
    check_precision(options.compute.precision, device)
    with (
        explain_os_errors("eval"),
        silence_transformers(),
        keeping_generators(),
        tempfile.TemporaryDirectory(prefix="corpusmill-") as scratch,
    ):
        # A mistake in the last file must not show only after the first model has taken an hour.
        _check_details(options)
        pairs = [read_pairs(path, options.read, settings.limit, console) for path in settings.pairs]
        models = [_open(name, options) for name in names]
        reader = TextReader(Path(scratch), options.job, console)
        jobs = job_tests(models, options, console)
        if settings.text or settings.pairs or settings.test:
            readings = _readings_by_model(models, options, console)
            tests = [
                _tests_of(model, own, pairs, reader, options, console)
                for model, own in zip(models, readings, strict=True)
            ]
        else:
            tests = [_Tests(texts, []) for texts in validation_texts(models, reader)]
        reports = [
            _ModelCall(model, device, options, console).score(own, own_jobs)
            for model, own, own_jobs in zip(models, tests, jobs, strict=True)
        ]
        if settings.details:
            with explain_os_errors(settings.details):
                _write_details(Path(settings.details).expanduser(), reports)
    return reports


def _open(name: str, options: EvalOptions) -> Pretrained:
    settings = options.eval
    if Path(name).is_file() and (settings.text or settings.pairs or settings.test):
        raise CorpusmillError(
            f"{name} is a file, and stands where a model should. Put --text, --pairs or --test "
            "before each file, name their folder, or put their pattern in quotes."
        )
    model = open_pretrained(name)
    if settings.text or settings.pairs or not settings.test:
        model.require_language_model()
    seq_len = options.eval.seq_len
    if seq_len is not None and not _SHORTEST_CONTEXT <= seq_len <= (model.seq_len or seq_len):
        longest = f"{model.seq_len:,}" if model.seq_len else "any number"
        raise CorpusmillError(
            f"--seq-len cannot be {seq_len} for {name}. Give from {_SHORTEST_CONTEXT} to {longest}."
        )
    if model.tokenizer.info.vocab_size > model.config.get_text_config().vocab_size:
        raise CorpusmillError(
            f"The tokenizer of {name} has more tokens than the model. Save the two together."
        )
    return model


def _readings_by_model(
    models: list[Pretrained], options: EvalOptions, console: Console
) -> list[list[Reading]]:
    """Each model reads a file as it was trained. One that has no such way takes another's."""
    given, trained = Reading(options.shape, options.read), list(map(readings_of, models))
    readings: list[list[Reading]] = [[] for _ in models]
    for argument in options.eval.text:
        fitting = [fitting_reading(argument, given, own) for own in trained]
        # Stored ids mean nothing under another tokenizer.
        usual = next((found for found in fitting if found and not found.shape.ids_key), given)
        for model, own, reading in zip(models, readings, fitting, strict=True):
            own.append(reading or usual)
            if reading:
                console.say(f"{argument} is read as {model.name} was trained: {reading.as_flags()}")
    return readings


def _tests_of(
    model: Pretrained,
    readings: list[Reading],
    pairs: list[list[Pair]],
    reader: TextReader,
    options: EvalOptions,
    console: Console,
) -> _Tests:
    """Read the files for one model, and look for their text in what it has trained on."""
    files = list(zip(options.eval.text, readings, strict=True))
    tests = _Tests(
        [reader.read(argument, model.tokenizer, reading) for argument, reading in files],
        [_Pairs(redacted_url(n), p, []) for n, p in zip(options.eval.pairs, pairs, strict=True)],
    )
    if (files or pairs) and (run := run_behind(model)):
        try:
            sets = [text_test_set(t, *file) for t, file in zip(tests.texts, files, strict=True)]
            sets += map(pairs_test_set, pairs)
            counts = count_overlaps(training_splits(run), sets, console)
            found = [[caveats.overlap(count)] if count else [] for count in counts]
        except CorpusmillError as error:
            console.say(f"The training text of {model.name} is not searched for the files: {error}")
            found = [[caveats.NOT_CHECKED]] * (len(files) + len(pairs))
        lists = [text.caveats for text in tests.texts] + [listed.caveats for listed in tests.pairs]
        for own, more in zip(lists, found, strict=True):
            own += more + [caveats.SOURCE_UNCHECKED] * _has_unknown_past(run)
    return tests


def _has_unknown_past(run: RunModel) -> bool:
    """Only a source that is a run can have been searched for the files."""
    return isinstance(run.recipe.start.origin, Transfer) and not parent_of(run.recipe)


class _ModelCall:
    """Loads one model and scores it."""

    def __init__(
        self, source: Pretrained, device: torch.device, options: EvalOptions, console: Console
    ) -> None:
        self._source = source
        self._device = device
        self._options = options
        self._console = console

    def score(self, tests: _Tests, jobs: list[JobTest]) -> ModelReport:
        source = self._source
        found = ModelReport(source.name, None, family_of(source.config).is_masked, 0)
        remedy = "Give --batch-size 1, a lower --seq-len, or --device cpu"
        with explain_full_device(source.name, self._device, remedy):
            found.tests = [self._scored_job(job, found) for job in jobs]
            if tests.texts or tests.pairs:
                model, step, _ = load_for_use(
                    source, self._device, self._console, precision=self._options.compute.precision
                )
                found.step, found.parameters = step, count_parameters(model)
                scorer = self._scorer(model, found.is_masked)
                found.texts = [self._scored_text(scorer, text, step) for text in tests.texts]
                found.pairs = [self._scored_pairs(scorer, pairs, step) for pairs in tests.pairs]
        return found

    def _scored_job(self, job: JobTest, found: ModelReport) -> Scorecard:
        card = job.score(self._device)
        found.step, found.parameters = job.step, job.parameters
        if job.is_limited:
            card.caveats.append(f"Only the file's first {card.amount} were scored.")
        kept = card.as_result(0, 0)
        self._keep(card.file, card.amount, job.step, kept.scores, kept.caveats, card.key)
        return card

    def _scored_text(self, scorer: Scorer, text: Text, step: int | None) -> ScoredText:
        score = self._score_text(scorer, text)
        found = [*text.caveats, *caveats.of_tokenizer(text.tokenizer, score.unknown_share, True)]
        key = digest([corpus.fingerprint for corpus in text.corpora], text.picked is None)
        amount, figures = format_size(score.text_bytes), report.text_figures(score)
        for_card = found + report.floor_caveats(score)
        # The fingerprints differ with the tokenizer, so they cannot match two models' results.
        self._keep(text.name, amount, step, figures, for_card, key, digest(text.key, amount))
        return ScoredText(text.name, text.key, score, found)

    def _scored_pairs(self, scorer: Scorer, listed: _Pairs, step: int | None) -> ScoredPairs:
        (name, pairs, known), tokenizer = listed, self._source.tokenizer
        with self._progress(name) as progress:
            scores = score_pairs(scorer, tokenizer, pairs, progress)
        found = [*known, *caveats.of_tokenizer(tokenizer, scores.unknown_share, False)]
        if scores.ties:
            found.append(caveats.ties(scores.ties))
        for_card = found + report.floor_caveats(scores)
        if limit := self._options.eval.limit:
            for_card.append(caveats.limited(limit))
        key, amount = digest([pair[:2] for pair in pairs]), plural(len(pairs), "minimal pair")
        self._keep(name, amount, step, [report.pairs_figure(scores)], for_card, key)
        return ScoredPairs(name, scores, found)

    def _scorer(self, model: Any, is_masked: bool) -> Scorer:
        known = min(self._source.seq_len or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
        kind = MaskedScorer if is_masked else CausalScorer
        seq_len = self._options.eval.seq_len or known
        return kind(
            model, self._source.tokenizer.info, seq_len, self._device, self._options.compute
        )

    def _score_text(self, scorer: Scorer, text: Text) -> text_scores.TextScore:
        settings, census = self._options.eval, text_scores.Census(text)
        with self._progress(text.name) as progress:
            if isinstance(scorer, CausalScorer):
                return text_scores.score_causal(scorer, text, census, progress)
            sample = text_scores.sample_of(census.tokens, settings.sample, settings.seed)
            context = settings.seq_len or _MASKED_CONTEXT
            return text_scores.score_masked(scorer, text, census, sample, context, progress)

    @contextmanager
    def _progress(self, file: str) -> Iterator[Progress]:
        detail = printable(f"{self._source.name} on {file}")
        with self._console.progress("Scoring", 1) as update:
            yield lambda share: update(share, detail)

    def _keep(
        self,
        file: str,
        amount: str,
        step: int | None,
        scores: list[Score],
        found: list[str],
        key: str,
        shared_key: str = "",
    ) -> None:
        """Keep a result in the run at once, so that a kill loses none that is finished."""
        source = self._source
        if not isinstance(source, RunModel) or not source.is_in_run or step is None:
            return
        name, path, steps = names_of([file])[0], storable(file), source.state.steps
        result = Result(name, amount, step, steps, scores, found, path, shared_key or key)
        try:
            keep_result(source.run, result, key)
            refresh_card(source.run, source.state, self._console)
        except OSError as error:
            self._console.warn(f"the result cannot be kept in {source.run} ({error.strerror}).")


def _check_details(options: EvalOptions) -> None:
    settings = options.eval
    if not settings.details:
        return
    if not settings.pairs:
        raise CorpusmillError("--details lists the scores of minimal pairs. Give --pairs too.")
    path = Path(settings.details).expanduser()
    if path.exists() and not (path.is_file() and _starts_as_details(path)):
        raise CorpusmillError(
            f"--details {path} exists, and holds something else. Name a new file."
        )


def _starts_as_details(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_DETAILS_START)) in (_DETAILS_START, b"")


def _write_details(path: Path, reports: list[ModelReport]) -> None:
    with atomic_write(path) as pending:
        for model in reports:
            for _, scores, _ in model.pairs:
                for pair, good, bad in zip(scores.pairs, scores.good, scores.bad, strict=True):
                    line = {"good_score": good, "bad_score": bad, "model": model.name}
                    pending.file.write(json.dumps(line | pair._asdict()).encode() + b"\n")
