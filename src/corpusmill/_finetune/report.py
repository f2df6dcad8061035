"""What `finetune` says before it trains, and its scores beside their floors when it has."""

import math
from typing import Any, NamedTuple

from corpusmill._base.console import Console, printable
from corpusmill._base.units import plural
from corpusmill._finetune.examples import Example
from corpusmill._finetune.predicting import has_entities, measure
from corpusmill._finetune.scores import Scores, floor_predictions, score
from corpusmill._finetune.spec import TaskSpec
from corpusmill._parallel.shards import count_parameters
from corpusmill._train.results import Score
from corpusmill._train.step import Trainer

_WEAKEST = 5


def announce(spec: TaskSpec, trainer: Trainer, console: Console) -> None:
    recipe, task, data = spec.recipe, spec.task, spec.files.data
    noun = "sentence" if spec.is_tagging else "text"
    console.say(
        f"{data.name}: {plural(len(spec.train), noun)} to train on and {len(spec.validation):,} "
        f"held out. Column {' and '.join(task.text_keys)} is read, and column {task.label_key} "
        f"has the {len(task.labels):,} labels.\n"
        f"{recipe.model}: {count_parameters(trainer.model):,} parameters, "
        f"{trainer.micro_batcher.execution.describe()}.\n"
        f"{plural(task.epochs, 'epoch')} of {plural(spec.loader.steps_per_epoch, 'step')} of "
        f"{plural(recipe.batch_size, noun)}, at a rate of {recipe.lr:g}."
    )
    if too_long := spec.encoder.too_long:
        what = "are split" if spec.is_tagging else "lose their ends"
        console.warn(
            f"{too_long:,} of the {noun}s have over {task.max_length:,} tokens, and {what}."
        )


class Report(NamedTuple):
    """The finished model's scores on the test file or, without one, on the held-out examples."""

    spec: TaskSpec
    examples: list[Example]
    scores: Scores
    floor: Scores

    @classmethod
    def measure(cls, model: Any, spec: TaskSpec) -> "Report":
        test = spec.files.test
        examples = test.examples if test else spec.validation
        known = spec.files.data.examples if test else spec.train
        guesses = floor_predictions(known, examples, spec.is_tagging)
        floor = score(examples, guesses, has_entities(spec))
        return cls(spec, examples, measure(model, spec, examples)[0], floor)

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
        scores, floor, notes = self.scores, self.floor, []
        if has_entities(self.spec):
            is_better = scores.f1 > floor.f1
        else:
            noise = 2 * math.hypot(scores.standard_error, floor.standard_error)
            is_better = scores.accuracy - floor.accuracy > noise
        if not is_better:
            notes.append(
                "That is not clearly above the floor. More examples, more --epochs or a model "
                "that was pretrained for longer may help."
            )
        present = [(found.f1, label) for label, found in scores.labels.items() if found.examples]
        weakest = [f"{label!r:.42} {f1:.0%}" for f1, label in sorted(present)[:_WEAKEST] if f1 < 1]
        if len(present) > 2 and weakest:
            notes.append(f"The lowest F1: {', '.join(weakest)}.")
        if not self.spec.files.test:
            notes.append(
                "These examples also chose the epoch, so the scores are a little high. "
                "--test FILE gives unbiased ones."
            )
        else:
            trained_on = {example.texts for example in self.spec.train}
            if seen := sum(example.texts in trained_on for example in self.examples):
                notes.append(
                    f"{seen:,} of the {len(self.examples):,} examples were also trained on."
                )
        return notes
