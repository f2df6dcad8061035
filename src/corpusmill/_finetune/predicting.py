"""Running a classifier or tagger on examples, to measure it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from corpusmill._finetune.examples import Example
from corpusmill._finetune.scores import Scores, are_entity_tags, score
from corpusmill._finetune.spec import TaskSpec
from corpusmill._model.heads import label_logits
from corpusmill._rows.masking import IGNORED
from corpusmill._train.evaluators import Evaluator
from corpusmill._train.step import Trainer

_TOKENS_AT_ONCE = 2048


def has_entities(spec: TaskSpec) -> bool:
    return spec.is_tagging and are_entity_tags(spec.task.labels)


@torch.no_grad()
def measure(model: Any, spec: TaskSpec, examples: Sequence[Example]) -> tuple[Scores, float]:
    """Return the scores and the mean loss. They are computed in fp32, as a pipeline computes.

    A word's tag is that of its first token. A word that has no token counts as wrong.
    """
    rows = sorted(spec.encoder.encode(examples), key=lambda row: -len(row.ids))
    predicted = [[""] * len(example.labels) for example in examples]
    loss, targets, start = 0.0, 0, 0
    while start < len(rows):
        part = rows[start : start + max(1, _TOKENS_AT_ONCE // len(rows[start].ids))]
        start += len(part)
        batch = {
            name: tensor.to(model.device) for name, tensor in spec.loader.collate(part).items()
        }
        logits, labels = label_logits(model, batch), batch["labels"].flatten()
        loss += float(functional.cross_entropy(logits.flatten(0, -2), labels, reduction="sum"))
        targets += int((labels != IGNORED).sum())
        for row, best in zip(part, logits.argmax(-1).tolist(), strict=True):
            by_word = {w: best[at] for w, at in row.words.items()} if spec.is_tagging else {0: best}
            for word, label in by_word.items():
                predicted[row.example][word] = spec.task.labels[label]
    return score(examples, predicted, has_entities(spec)), loss / max(1, targets)


class HeldOutScores(Evaluator):
    """Measures the held-out examples after each epoch."""

    def __init__(self, spec: TaskSpec) -> None:
        self._spec = spec
        # Most words are in no entity, so accuracy says little about a tagger of entities.
        self.best_by = "val_f1" if has_entities(spec) else "val_accuracy"

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        if not self._spec.validation:
            return {}
        scores, loss = measure(trainer.model, self._spec, self._spec.validation)
        return {"val_loss": loss, "val_accuracy": scores.accuracy, "val_f1": scores.f1}
