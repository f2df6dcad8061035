"""Running a fine-tuned model on examples, to measure it."""

from collections.abc import Sequence
from typing import Any

import torch

from corpusmill._finetune.examples import Example
from corpusmill._finetune.spec import TaskSpec
from corpusmill._model.heads import label_logits
from corpusmill._train.evaluators import Evaluator
from corpusmill._train.objectives import TASK_LOSSES
from corpusmill._train.step import Trainer

_TOKENS_AT_ONCE = 2048


@torch.no_grad()
def measure(model: Any, spec: TaskSpec, examples: Sequence[Example]) -> tuple[Any, float]:
    """Return the task's scores and the mean loss. They are computed in fp32, as a pipeline does.

    A word that has no token counts as wrong.
    """
    loss = TASK_LOSSES[spec.task.name](spec.recipe.objective, spec.recipe.data)
    rows = sorted(spec.encoder.encode(examples), key=lambda row: -len(row.ids))
    predicted = [[""] * len(example.labels) for example in examples]
    total, targets, start = 0.0, 0, 0
    while start < len(rows):
        part = rows[start : start + max(1, _TOKENS_AT_ONCE // len(rows[start].ids))]
        start += len(part)
        batch = {name: x.to(model.device) for name, x in spec.loader.collate(part).items()}
        logits = label_logits(model, batch)
        total += float(loss.of_logits(logits, batch["labels"]))
        targets += loss.count(batch)
        for row, own in zip(part, logits.cpu(), strict=True):
            for place, label in spec.rules.predict(row, own).items():
                predicted[row.example][place] = label
    return spec.rules.score(examples, predicted), total / max(1, targets)


class HeldOutScores(Evaluator):
    """Measures the held-out examples after each epoch."""

    def __init__(self, spec: TaskSpec) -> None:
        self._spec = spec

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        if not self._spec.validation:
            return {}
        scores, loss = measure(trainer.model, self._spec, self._spec.validation)
        return {"val_loss": loss} | self._spec.rules.metrics(scores)
