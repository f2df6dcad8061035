"""What `finetune` says before it trains, and its scores beside their floors when it has."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from corpusmill._base.console import Console, printable
from corpusmill._base.units import plural
from corpusmill._finetune.examples import Example, text_key
from corpusmill._finetune.predicting import has_entities, measure
from corpusmill._finetune.scores import Scores, floor_predictions, score
from corpusmill._finetune.spec import TaskSpec
from corpusmill._parallel.shards import count_parameters
from corpusmill._run.results import Score
from corpusmill._train.step import Trainer

_WEAKEST = 5
_NOTABLE_UNKNOWN = 0.01


def announce(spec: TaskSpec, trainer: Trainer, console: Console) -> None:
    recipe, task, data = spec.recipe, spec.task, spec.files.data
    noun = "sentence" if spec.is_tagging else "text"
    console.say(
        f"{data.name}: {plural(len(spec.train), noun)} to train on and {len(spec.validation):,} "
        f"held out. Column {' and '.join(task.text_keys)} is read, and column {task.label_key} "
        f"has the {len(task.labels):,} labels.\n"
        f"{recipe.model.name}: {count_parameters(trainer.model):,} parameters, "
        f"{trainer.micro_batcher.execution.describe()}.\n"
        f"{plural(task.epochs, 'epoch')} of {plural(spec.loader.steps_per_epoch, 'step')} of "
        f"{plural(recipe.data.batch_size, noun)}, at a rate of {recipe.schedule.lr:g}."
    )
    spec.cleaned.announce(console)
    if too_long := spec.encoder.too_long:
        what = f"{too_long:,} of the {noun}s have over {task.max_length:,} tokens"
        if spec.is_tagging:
            console.say(f"{what}, and are split.")
        else:
            console.warn(f"{what}, and lose their ends.")


class Report(NamedTuple):
    """The finished model's scores on the test file or, without one, on the held-out examples."""

    spec: TaskSpec
    examples: list[Example]
    scores: Scores
    floor: Scores
    truncated: int  # So many of the examples lost their ends.

    @classmethod
    def measure(cls, model: Any, spec: TaskSpec) -> "Report":
        test = spec.files.test
        examples = test.examples if test else spec.validation
        known = spec.files.data.examples if test else spec.train
        guesses = floor_predictions(known, examples, spec.is_tagging)
        floor = score(examples, guesses, has_entities(spec))
        before = spec.encoder.too_long
        scores = measure(model, spec, examples)[0]
        truncated = 0 if spec.is_tagging else spec.encoder.too_long - before
        return cls(spec, examples, scores, floor, truncated)

    @property
    def data(self) -> str:
        return self.spec.files.test.name if self.spec.files.test else "held-out examples"

    @property
    def amount(self) -> str:
        if self.spec.is_tagging:
            return plural(sum(len(example.labels) for example in self.examples), "word")
        return plural(len(self.examples), "text")

    def figures(self) -> list[Score]:
        scores, floor = self.scores, self.floor
        floor_name = "each word's commonest tag" if self.spec.is_tagging else "the commonest label"
        f1 = "F1 over entities" if has_entities(self.spec) else "F1, mean over labels"
        return [
            Score(
                "accuracy", scores.accuracy, scores.standard_error, floor.accuracy, floor_name, True
            ),
            Score(f1, scores.f1, None, floor.f1, floor_name, True),
        ]

    def as_json(self) -> dict[str, Any]:
        scores = self.scores
        return {
            "accuracy": scores.accuracy,
            "standard_error": scores.standard_error,
            "f1": scores.f1,
            "floor": self.floor.accuracy,
            "floor_f1": self.floor.f1,
            "scored_on": "test" if self.spec.files.test else "validation",
            "count": sum(len(example.labels) for example in self.examples),
            "labels": {label: found._asdict() for label, found in scores.labels.items()},
            "left_out": len(self.spec.cleaned.left_out),
            "caveats": list(self.caveats()),
        }

    def text(self) -> str:
        figures = self.figures()
        width = max(len(figure.metric) for figure in figures)
        lines = [f"{self.data}: {self.amount}"] + [
            f"  {figure.metric:{width}}   {figure.with_error():14}"
            f"floor {figure.format(figure.floor)} ({figure.floor_name})"
            for figure in figures
        ]
        return printable("\n".join(lines + self._notes()))

    def _notes(self) -> list[str]:
        notes = list(self.caveats())
        if not self._beats_floor():
            notes.append(
                "More examples, more --epochs or a model that was pretrained for longer may help."
            )
        if not self.spec.files.test:
            notes.append("--test FILE gives unbiased scores.")
        labels = self.scores.labels.items()
        present = [(found.f1, label) for label, found in labels if found.examples]
        weakest = [f"{label!r:.42} {f1:.0%}" for f1, label in sorted(present)[:_WEAKEST] if f1 < 1]
        if len(present) > 2 and weakest:
            notes.append(f"The lowest F1: {', '.join(weakest)}.")
        return notes

    def _beats_floor(self) -> bool:
        scores, floor = self.scores, self.floor
        if has_entities(self.spec):
            return scores.f1 > floor.f1
        noise = 2 * math.hypot(scores.standard_error, floor.standard_error)
        return scores.accuracy - floor.accuracy > noise

    def caveats(self) -> Iterator[str]:
        """Yield what a reader of the scores must know. The card has these sentences too."""
        spec, examples, test = self.spec, self.examples, self.spec.files.test
        of_all = f"of the {len(examples):,} examples"
        if not test:
            yield "These examples also chose the epoch, so the scores are a little high."
        used = [(spec.train, "were also trained on")]
        if test:
            used.append((spec.validation, "also chose the epoch"))
        for others, how in used:
            keys = set(map(text_key, others))
            if seen := sum(text_key(example) in keys for example in examples):
                yield f"{seen:,} {of_all} {how}, so the scores are too high."
        known = set(spec.task.labels)
        if unseen := sum(not known.issuperset(example.labels) for example in examples):
            yield f"{unseen:,} {of_all} have a label that the model was not taught."
        if test and test.incomplete:
            yield f"The scores leave out {plural(test.incomplete, 'row')} with no text or label."
        if self.truncated:
            yield f"{self.truncated:,} {of_all} were cut to {spec.task.max_length:,} tokens."
        if (share := spec.encoder.unknown_share(examples)) >= _NOTABLE_UNKNOWN:
            yield f"The tokenizer cannot write {100 * share:.0f} per cent of the words."
        if not self._beats_floor():
            yield "That is not clearly above the floor."
