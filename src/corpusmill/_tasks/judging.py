"""Scoring a fine-tuned model on labelled examples, beside what simple methods get on them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.errors import CorpusmillError, require
from corpusmill._base.files import display_path, read_optional_json, write_bytes
from corpusmill._base.hashing import digest, seed_of
from corpusmill._base.settings import as_words
from corpusmill._base.units import plural
from corpusmill._base.urls import is_url
from corpusmill._run.changes import free_folder
from corpusmill._run.folder import Run
from corpusmill._run.pretrained import RunModel, open_pretrained
from corpusmill._run.recipe import Regress, Task, public_name
from corpusmill._run.splits import lineage
from corpusmill._tasks.embedder import Embedder
from corpusmill._tasks.examples import Example, LabelledFile, text_key
from corpusmill._tasks.predicting import Predictor
from corpusmill._tasks.rules import TaskRules
from corpusmill._tasks.scorecard import Entry, Scorecard, try_command
from corpusmill._tasks.similarity import by_cosine

HELD_OUT = "held-out examples"
_PUBLISHED = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_NOTABLE_UNKNOWN = 0.01
_FOLDS = 5
_TUNING = ("epochs", "lr", "batch_size", "dropout", "seq_len")
_FITTING_TOKEN = 3  # A tokenizer that knows a language has at least so many characters in a token.


def require_baselines() -> None:
    require("sklearn", "train", "Scoring beside a baseline")


class Known(msgspec.Struct):
    """The examples that a model has met. A run keeps them, for its baseline to learn."""

    train: list[Example]
    validation: list[Example]
    is_held_out: bool  # The validation examples are from the same file as the others.

    def save(self, run: Run) -> None:
        write_bytes(run.path / "examples.json", msgspec.json.encode(self))

    @classmethod
    def of(cls, run: Run) -> "Known | None":
        return read_optional_json(run.path / "examples.json", cls)


class Judge:
    """Makes scorecards. Models that have met the same examples share their baseline."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._others: dict[str, tuple[Entry, Entry]] = {}

    def scorecard(
        self,
        name: str,
        predictor: Predictor,
        test: LabelledFile,
        known: Known | None,
        run: RunModel | None,
    ) -> Scorecard:
        rules, examples, encoder = predictor.rules, test.examples, predictor.encoder
        predicted = []
        with self._console.progress("Scoring", len(examples)) as update:
            for logits in predictor.logits(examples):
                predicted.append(rules.decide(logits))
                if len(predicted) % 256 == 0:
                    update(len(predicted), f"{len(predicted):,} examples")
        found = rules.score(examples, predicted)
        caveats = list(_caveats(rules, test, known, run))
        if (cut := encoder.too_long) and not rules.takes_words:
            length = rules.task.max_length
            caveats.append(f"{cut:,} {_of_all(examples)} were cut to {length:,} tokens.")
        if (share := encoder.unknown_share(examples)) >= _NOTABLE_UNKNOWN:
            caveats.append(f"The tokenizer cannot write {100 * share:.0f} per cent of the words.")
        key = digest(examples, rules.metrics)
        baseline, floor = self._others_on(rules, test, known, key)
        count = sum(len(x.labels) for x in examples) if rules.takes_words else len(examples)
        labels = {label: own._asdict() for label, own in found.labels.items()}
        card = Scorecard(
            file=test.name,
            key=key,
            count=count,
            amount=plural(count, rules.task.unit),
            metrics=rules.metrics,
            deciding=rules.deciding,
            model=Entry(name, found.estimates),
            alternatives=[baseline] if baseline.name != floor.name else [],
            floor=floor,
            caveats=caveats,
            notes=list(rules.notes(found)),
            details={"labels": labels} if labels else {},
        )
        if run:
            card.advice = _advice(run, known)
        if run and known and (start := _start_as_it_was(run, predictor, known, examples)):
            card.add_start(start)
            if card.baseline is start:
                card.advice = (
                    "That needs no training: it is the cosine of the two texts' vectors, as "
                    f"sentence-transformers gives it. {card.advice}"
                )
        return card

    def _others_on(
        self, rules: TaskRules, test: LabelledFile, known: Known | None, key: str
    ) -> tuple[Entry, Entry]:
        examples, taught = test.examples, None
        if known:
            has_both = known.is_held_out and test.name != HELD_OUT
            taught = known.train + known.validation if has_both else known.train

        def floor(known: Sequence[Example], some: Sequence[Example]) -> tuple[str, list[Any]]:
            return rules.floor_name, rules.floor(known, some)

        def entry(method: _Method) -> Entry:
            if taught:
                name, guesses = method(taught, examples)
            elif len(set(map(text_key, examples))) < _FOLDS:  # There is too little to learn from.
                name, guesses = floor(examples, examples)
            else:
                name, guesses = _by_folds(method, examples)
            return Entry(name, rules.score(examples, guesses).estimates)

        key = digest(key, taught)
        if key not in self._others:
            self._others[key] = entry(rules.baseline), entry(floor)
        return self._others[key]


_Method = Callable[[Sequence[Example], Sequence[Example]], tuple[str, list[Any]]]


def _by_folds(method: _Method, examples: list[Example]) -> tuple[str, list[Any]]:
    """Without a training file, predict each part of the test file from the other parts.

    The texts are dealt out label by label, so that the file's order leaves no part without one.
    """
    labels = {text_key(example): example.labels for example in examples}
    dealt = sorted(labels, key=lambda text: (labels[text], seed_of("fold", text)))
    fold_of = {text: number % _FOLDS for number, text in enumerate(dealt)}
    folds = [fold_of[text_key(example)] for example in examples]
    guesses: dict[int, Any] = {}
    for fold in range(_FOLDS):
        inside = [index for index, own in enumerate(folds) if own == fold]
        outside = [example for example, own in zip(examples, folds, strict=True) if own != fold]
        name, found = method(outside, [examples[index] for index in inside])
        guesses |= zip(inside, found, strict=True)
    return f"{name} from this file", [guesses[index] for index in range(len(examples))]


def _of_all(examples: Sequence[Example]) -> str:
    return f"of the {len(examples):,} examples"


def _caveats(
    rules: TaskRules, test: LabelledFile, known: Known | None, run: RunModel | None
) -> Iterator[str]:
    examples, used = test.examples, []
    if not known:
        yield (
            "What the model was trained on is not known, so it may have seen these examples. The "
            "baseline has learnt each fifth of this file from the rest."
        )
    elif test.name == HELD_OUT:
        yield "These examples also chose the epoch, so the scores are a little high."
        used = [(known.train, "were also trained on")]
    else:
        used = [(known.train, "were also trained on"), (known.validation, "also chose the epoch")]
    for earlier in lineage(run)[1:] if run else ():
        if theirs := Known.of(earlier.run):
            used.append((theirs.train, "were trained on by a run that this one began from"))
    for others, how in used:
        keys = set(map(text_key, others))
        if seen := sum(text_key(example) in keys for example in examples):
            yield f"{seen:,} {_of_all(examples)} {how}, so the scores are too high."
    if unseen := rules.count_untaught(examples):
        yield f"{unseen:,} {_of_all(examples)} have a label that the model was not taught."
    if test.incomplete:
        yield f"The scores leave out {plural(len(test.incomplete), 'row')} with no text or label."


def _start_as_it_was(
    run: RunModel, predictor: Predictor, known: Known, examples: list[Example]
) -> Entry | None:
    """Without a head, the model that a run began as can do one job: say how alike two texts are."""
    task, name, device = predictor.rules.task, run.recipe.start.init, predictor.model.device
    if not name or not isinstance(task, Regress) or len(task.text_keys) != 2:
        return None
    with suppress(CorpusmillError):  # It may be gone, and is not needed.
        embedder = Embedder.load(open_pretrained(name), device, SilentConsole())
        guesses = by_cosine(embedder, known.train, examples)
        title = f"{public_name(name)}, before this training"
        return Entry(title, predictor.rules.score(examples, guesses).estimates)
    return None


def _advice(run: RunModel, known: Known | None) -> str:
    """Give the command that is likeliest to beat the baseline, where this run has not."""
    task, start = run.recipe.objective, run.recipe.start.init
    assert isinstance(task, Task)
    assert start
    characters = sum(len(" ".join(x.texts)) for x in known.train) if known else 0
    knows_language = not known or characters >= _FITTING_TOKEN * run.corpus.tokens
    commands = run.state.commands
    options = {"task": task.name, "text_key": task.text_keys, "label_key": task.label_key}
    if commands:  # They say how the files are read, and which are held out.
        options = {name: x for name, x in commands.options.items() if name not in _TUNING and x}
        for name in options.keys() & {"test", "validation"}:
            if not is_url(path := str(options[name])):
                options[name] = display_path(os.path.join(commands.folder, path))
    if start == _PUBLISHED or (knows_language and not os.path.isabs(start)):
        lead, model = "Add examples, or train for longer:", start
        options["epochs"] = str(3 * task.epochs)
    else:
        lead, model = "A published model that knows many languages often does better:", _PUBLISHED
    file, out = display_path(run.corpus.path), free_folder(run.run.path)
    return try_command(lead, "finetune", model, file, *as_words(options), "--out", out)
