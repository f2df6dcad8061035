"""`eval --test`: each model on its own job, with the file read as its training data was."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from msgspec.structs import replace

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import digest
from corpusmill._base.redaction import redacted_url
from corpusmill._base.units import excerpt, first_few, plural
from corpusmill._evaluate.job_test import JobTest
from corpusmill._evaluate.settings import EvalOptions
from corpusmill._evaluate.vector_tests import vector_test
from corpusmill._generate import scoring
from corpusmill._generate.cases import cases_of, has_truth_for, no_truth_error, usual_shape
from corpusmill._generate.loaded import LoadedModel
from corpusmill._generate.scoring import Scored, Written
from corpusmill._generate.settings import RecordSettings, WritingSettings
from corpusmill._model.families import family_of
from corpusmill._parallel.shards import count_parameters
from corpusmill._read.tables import SAMPLE_RECORDS, read_table
from corpusmill._run.pretrained import Pretrained, open_to_train, run_behind
from corpusmill._run.reading import Reading, reading_for
from corpusmill._run.recipe import Task, public_name
from corpusmill._run.serving import load_for_use
from corpusmill._search.scoring import SearchJudge
from corpusmill._tasks.embedder import was_made_to_embed
from corpusmill._tasks.examples import Columns, LabelledFile, count_labels
from corpusmill._tasks.files import TaskFiles, respelt
from corpusmill._tasks.judging import Judge, Known, require_baselines
from corpusmill._tasks.predicting import Predictor, label_names, task_of
from corpusmill._tasks.rules import TASKS
from corpusmill._tasks.scorecard import Entry, Scorecard


def job_tests(
    models: Sequence[Pretrained], options: EvalOptions, console: Console
) -> list[list[JobTest]]:
    if options.eval.test:
        require_baselines()
    judge, starts, search_judge = Judge(console), dict[str, Entry](), SearchJudge(console)
    embedders = [model for model in models if options.eval.test and was_made_to_embed(model)]

    def test_of(model: Pretrained, file: str) -> JobTest:
        if task := task_of(model):
            return _LabelTest(model, task, file, judge, options, console)
        if model in embedders or family_of(model.config).is_masked:
            return vector_test(model, embedders, file, search_judge, options, console)
        return _WritingTest(model, models, file, starts, options, console)

    return [[test_of(model, file) for file in options.eval.test] for model in models]


class _LabelTest(JobTest):
    def __init__(
        self,
        source: Pretrained,
        task: Task,
        file: str,
        judge: Judge,
        options: EvalOptions,
        console: Console,
    ) -> None:
        self._source, self._judge, self._console = source, judge, console
        self._rules, self._options = TASKS[task.name](task), options
        self._caveats: list[str] = []
        text_key, label_key = options.shape.text_key, options.eval.label_key
        given = Columns([text_key] if text_key else (), label_key or "")
        trained = Columns(given.text_keys or task.text_keys, given.label_key or task.label_key)
        if not self._rules.takes_words:
            test = self._read(file, given._replace(usual=trained))
        else:
            try:
                test = self._read(file, trained)
            except CorpusmillError:  # Its columns have numbers, which another layout may not share.
                test = self._read(file, given)
        self._test = test._replace(examples=test.examples[: options.eval.limit])
        self.is_limited = len(self._test.examples) < len(test.examples)
        self._task = replace(task, text_keys=list(test.columns.text_keys))
        console.say(
            f"{test.name} for {source.name}: column {' and '.join(test.columns.text_keys)} is "
            f"read, and column {test.columns.label_key} is the truth. The first example: "
            f"{self._rules.show(test.examples[0])}"
        )

    def _read(self, file: str, columns: Columns) -> LabelledFile:
        rules, source, console = self._rules, self._source, self._console
        shown = label_names(open_to_train(source.name).config)
        test = rules.read(file, columns, self._options.read, console)
        test = rules.parse(test, {*rules.labels, *shown})
        texts = len(rules.task.text_keys)
        if texts and texts != len(test.columns.text_keys):
            raise CorpusmillError(
                f"{source.described} reads {' and '.join(rules.task.text_keys)}, and {test.name} "
                f"has {' and '.join(test.columns.text_keys)}. Give its columns the model's names."
            )
        spellings = rules.spellings(TaskFiles(test, [], test), rules.labels)
        found = count_labels(test.examples)
        if rules.has_classes and not any(spellings.get(x, x) in rules.labels for x in found):
            # The labels may have been renamed in the model's folder. Data sets number theirs.
            spellings = dict(zip(shown, rules.labels, strict=True))
            if not run_behind(source) and all(map(str.isdecimal, found)):
                spellings = self._by_id(test.name, list(found))
        else:
            pairs = zip(shown, rules.labels, strict=True)
            spellings |= {new: old for new, old in pairs if new not in rules.labels}
        test = test._replace(examples=respelt(test.examples, spellings))
        rules.check(test, rules.labels, source.name, console)
        return test

    def _by_id(self, file: str, numbers: list[str]) -> dict[str, str]:
        names = {str(id): label for id, label in enumerate(self._rules.labels)}
        mapping = first_few([f"{id} is {label!r:.42}" for id, label in names.items()], 10)
        if others := [number for number in numbers if number not in names]:
            raise CorpusmillError(
                f"{file} has the label {others[0]:.20}, and for {self._source.name} {mapping}. "
                "Write the labels' names in the file."
            )
        self._caveats = [f"The file's labels were taken for the model's ids: {mapping}."]
        return names

    def score(self, device: torch.device) -> Scorecard:
        source, run = self._source, run_behind(self._source)
        precision = self._options.compute.precision
        weights = load_for_use(source, device, self._console, self._task.head, precision)
        self.step, self.parameters = weights.step, count_parameters(weights.model)
        predictor = Predictor.of_loaded(source, weights, self._task)
        known = Known.of(run.run) if run else None
        card = self._judge.scorecard(source.name, predictor, self._test, known, run)
        card.caveats[:0] = self._caveats
        return card


class _WritingTest(JobTest):
    def __init__(
        self,
        source: Pretrained,
        models: Sequence[Pretrained],
        file: str,
        starts: dict[str, Entry],
        options: EvalOptions,
        console: Console,
    ) -> None:
        """A model that has no way of its own to read the file takes that of another."""
        self._source, self._name, self._starts = source, redacted_url(file), starts
        self._options, self._console = options, console
        given = Reading(options.shape, options.read)
        fitting = (reading_for(model, file, given) for model in (source, *models))
        reading = next((x for x in fitting if x and has_truth_for(x.shape)), given)
        table = read_table(file, reading.read, console, SAMPLE_RECORDS)
        shape = reading.shape if has_truth_for(reading.shape) else usual_shape(table)
        if shape is None:
            raise no_truth_error(table)
        self._reading = reading._replace(shape=shape)
        rows = zip(scoring.places_of(table.records), cases_of(table, shape), strict=True)
        whole = [(place, case) for place, case in rows if case.has_truth]
        if not whole:
            raise table.file.error(
                "no record has both a prompt and the text to write. Fill them in, or name them "
                "with --prompt-key and --completion-key."
            )
        self._rows, self._incomplete = whole[: options.eval.limit], len(table.records) - len(whole)
        self.is_limited = len(self._rows) < len(whole)
        first = whole[0][1]
        console.say(
            f"{self._name} for {source.name} is read with {self._reading.as_flags()}. The first "
            f"record: {excerpt(first.asked)} has the answer {excerpt(first.truth)}"
        )

    def score(self, device: torch.device) -> Scorecard:
        others, notes, run = [], [], run_behind(self._source)
        model = self._load(self._source.name, device)
        rows = [Scored(*row, x) for row, x in zip(self._rows, self._write(model), strict=True)]
        self.step, self.parameters = model.weights.step, count_parameters(model.weights.model)
        del model
        if run and run.recipe.start.init and (start := run.recipe.start.source):
            with suppress(CorpusmillError):  # It may be gone, and is not needed.
                others.append(self._score_start(start, device))
            if not others:
                notes.append("The model that it began as no longer loads, and is not scored.")
        card = scoring.scorecard(self._source, self._name, self._reading, rows, others)
        card.notes[:0] = notes
        if self._incomplete:
            count = plural(self._incomplete, "record")
            card.caveats.append(f"The scores leave out {count} with no prompt or no truth.")
        return card

    def _score_start(self, name: str, device: torch.device) -> Entry:
        cases = [case for _, case in self._rows]
        key = digest(name, cases)
        if key not in self._starts:
            texts = [written.text for written in self._write(self._load(name, device))]
            title = f"{public_name(name)}, before this training"
            self._starts[key] = scoring.entry_of(title, texts, cases)
        return self._starts[key]

    def _load(self, name: str, device: torch.device) -> LoadedModel:
        settings = WritingSettings(temperature=0, device=str(device))
        return LoadedModel(name, settings, self._console, self._options.compute.precision)

    def _write(self, model: LoadedModel) -> list[Written]:
        cases, results = [case for _, case in self._rows], list[Written]()
        size = self._options.compute.batch_size or RecordSettings().batch_size
        with torch.no_grad(), self._console.progress("Writing", len(cases)) as update:
            for start in range(0, len(cases), size):
                results += model.write(cases[start : start + size], model.prompt_of)
                update(len(results), f"{len(results):,} of {plural(len(cases), 'record')}")
        return results
