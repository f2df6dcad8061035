"""`finetune` for labels, tags and numbers: a new head on a trained model."""

from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from corpusmill._base.console import Console
from corpusmill._base.files import display_path
from corpusmill._base.units import plural
from corpusmill._finetune.job import TuningJob
from corpusmill._finetune.settings import FinetuneOptions
from corpusmill._finetune.spec import TaskSpec, resolve_spec
from corpusmill._model.families import Batch
from corpusmill._model.heads import last_layer
from corpusmill._parallel.shards import count_parameters
from corpusmill._run.pretrained import RunModel
from corpusmill._tasks.examples import LabelledFile
from corpusmill._tasks.judging import HELD_OUT, Judge
from corpusmill._tasks.predicting import Predictor
from corpusmill._tasks.scorecard import Scorecard
from corpusmill._train.call import Call
from corpusmill._train.evaluators import Evaluator, Validator
from corpusmill._train.objectives import TASK_LOSSES
from corpusmill._train.step import Trainer


class LabellingJob(TuningJob):
    def __init__(self, call: Call, model: str, file: str, options: FinetuneOptions) -> None:
        self._spec = spec = resolve_spec(model, file, call.run, call.state, options, call.console)
        steps, tokens = spec.loader.steps_per_epoch, sum(len(row.ids) for row in spec.loader.rows)
        super().__init__(call, spec.recipe, spec.tokenizer, spec.cleaned, spec.known, steps, tokens)

    def start(self, trainer: Trainer) -> None:
        super().start(trainer)
        biases, layer = self._spec.rules.first_biases(self._spec.train), last_layer(trainer.model)
        if biases is not None and layer.bias is not None:
            layer.bias.data.copy_(torch.from_numpy(biases))

    def announce(self, trainer: Trainer) -> None:
        _announce(self._spec, trainer, self.call.console)

    def batches(self, after: int, last: int) -> Generator[Batch, None, None]:
        return self._spec.loader.batches(after, last)

    def validator(self) -> Validator:
        return Validator(
            [_HeldOutScores(self._spec)], self.steps_per_epoch, self._spec.rules.best_by
        )

    def score(self, source: RunModel, device: torch.device) -> tuple[Scorecard, int]:
        spec, console = self._spec, self.call.console
        weights = source.load(console)
        weights.model.to(device)
        assert weights.step
        predictor = Predictor.of_loaded(source, weights, spec.task)
        test = spec.files.test or LabelledFile(HELD_OUT, spec.validation, spec.files.data.columns)
        card = Judge(console).scorecard(str(source.run), predictor, test, self.known, source)
        return card, weights.step

    def outcome(self, card: Scorecard, step: int) -> tuple[dict[str, Any], str]:
        epoch, where = step // self.steps_per_epoch, display_path(self.call.run.model)
        return {
            "best_epoch": epoch
        }, f"The model of epoch {epoch} of {self.task.epochs} is in {where}."


class _HeldOutScores(Evaluator):
    """Measures the held-out examples after each epoch."""

    def __init__(self, spec: TaskSpec) -> None:
        self._spec = spec
        self._loss = TASK_LOSSES[spec.task.name](spec.recipe.objective, spec.recipe.data)

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        spec, total, targets = self._spec, 0.0, 0
        if not spec.validation:
            return {}

        def add_loss(batch: Batch, logits: Tensor) -> None:
            nonlocal total, targets
            total += float(self._loss.of_logits(logits, batch["labels"]))
            targets += self._loss.count(batch)

        predictor = Predictor(trainer.model, spec.task, spec.tokenizer)
        found = spec.rules.score(spec.validation, predictor.predict(spec.validation, add_loss))
        scores = {f"val_{key}": estimate.value for key, estimate in found.estimates.items()}
        return {"val_loss": total / max(1, targets)} | scores


def _announce(spec: TaskSpec, trainer: Trainer, console: Console) -> None:
    recipe, task, data, rules = spec.recipe, spec.task, spec.files.data, spec.rules
    noun = rules.noun
    console.say(
        f"{data.name}: {plural(len(spec.train), noun)} to train on and {len(spec.validation):,} "
        f"held out. Column {' and '.join(task.text_keys)} is read, and column {task.label_key} "
        f"has {rules.describe_labels()}.\n"
        f"The first example, as it was read: {rules.show(data.examples[0])}\n"
        f"{recipe.model.name}: {count_parameters(trainer.model):,} parameters, "
        f"{trainer.micro_batcher.execution.describe()}.\n"
        f"{plural(task.epochs, 'epoch')} of {plural(spec.loader.steps_per_epoch, 'step')} of "
        f"{plural(recipe.data.batch_size, noun)}, at a learning rate of {recipe.schedule.lr:g}."
    )
    spec.cleaned.announce(console)
    if spec.too_long:
        what = f"{spec.too_long:,} of the {noun}s have over {task.max_length:,} tokens"
        if rules.takes_words:
            console.say(f"{what}, and are split.")
        else:
            console.warn(f"{what}, and lose their ends.")
