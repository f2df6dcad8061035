"""Evaluators: what is measured at step 0, every --eval-every steps, and wherever a run stops.

To add one, write a class here and enter it in `EVALUATORS`. Its numbers are printed, and
reach metrics.jsonl, TensorBoard, the plot, the card, the result and the viewer.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from corpusmill._model.families import Batch
from corpusmill._rows.masking import IGNORED
from corpusmill._run.data import RunData
from corpusmill._run.metrics import Line
from corpusmill._store.token_statistics import TokenSizes
from corpusmill._train.micro_batches import count_rows, take_rows
from corpusmill._train.objectives import TokenPrediction, loss_of
from corpusmill._train.step import Sums, Trainer


class Evaluator(Protocol):
    """Measures a model in training."""

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        """Return numbers by name, or none if there is nothing to measure.

        All ranks call this together, with the model in `eval` mode and gradients turned off.
        """


class ValidationLoss(Evaluator):
    """Measures the objective on the validation rows: `val_loss`, and likewise its other metrics.

    `val_bits_per_byte` is the same loss, spread over the bytes that the targets stand for.
    """

    def __init__(self, data: RunData) -> None:
        self._rows = rows = data.loader.validation_batch
        self._bytes_per_target = 0.0
        objective = loss_of(data.recipe.objective, data.recipe.data)
        if rows and "labels" in rows and isinstance(objective, TokenPrediction):
            targets = objective.targets(rows["labels"]).numpy()
            sizes = TokenSizes(data.tokenizer, data.corpora.members).of(targets[targets != IGNORED])
            self._bytes_per_target = float(sizes.sum()) / max(1, len(sizes))

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        if not self._rows:
            return {}
        scores = {
            f"val_{name}": mean for name, mean in mean_per_target(trainer, self._rows).items()
        }
        if self._bytes_per_target:
            scores["val_bits_per_byte"] = scores["val_loss"] / math.log(2) / self._bytes_per_target
        return scores


class LossByCorpus(Evaluator):
    """Measures each corpus of a mixture on rows of its own, however small its weight is."""

    def __init__(self, data: RunData) -> None:
        batches = data.loader.validation_batches_by_corpus()
        self._batches = dict(zip(data.corpora.short_names(), batches, strict=False))

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        return {
            f"val_loss/{name}": mean_per_target(trainer, rows)["loss"]
            for name, rows in self._batches.items()
            if rows
        }


EVALUATORS: dict[str, Callable[[RunData], Evaluator]] = {
    "validation_loss": ValidationLoss,
    "loss_by_corpus": LossByCorpus,
}


@dataclass
class Validator:
    """Knows when to measure, and remembers the regular measurements and the best among them."""

    evaluators: Sequence[Evaluator]
    every: int
    best_by: str | None = None  # The checkpoint with the best value of this metric is kept.
    lower_is_better: bool = False
    best_from: int = 1  # Earlier steps do not compete.
    measurements: list[Line] = field(default_factory=list)
    _bests: list[tuple[float, int]] = field(default_factory=list)  # Each was the best at its step.

    def is_due(self, step: int, steps: int) -> bool:
        return step % self.every == 0 or step == steps

    def note(self, line: Line) -> None:
        """A measurement at a stop is not noted, or the result would depend on the stops."""
        self.measurements.append(line)
        score = line.get(self.best_by or "")
        if score is not None and line["step"] >= self.best_from:
            score *= -1 if self.lower_is_better else 1
            if score >= (self._bests[-1][0] if self._bests else -math.inf):
                self._bests.append((score, line["step"]))

    def best_step(self, up_to: float = math.inf) -> int:
        """Return the step with the best measurement, the later of equals, or 0 without any."""
        return next((step for _, step in reversed(self._bests) if step <= up_to), 0)


def mean_per_target(
    trainer: Trainer, batch: Batch, measure: Callable[[Any, Batch], Sums] | None = None
) -> dict[str, float]:
    """Average the objective's sums, or those that `measure` returns, over a batch's targets.

    Every rank passes the same batch, which may have fewer rows than there are ranks.
    """
    totals = totals_of(trainer, batch, measure)
    targets = trainer.count_targets(_local_rows(trainer, batch))
    return {name: total / targets for name, total in totals.items()}


def _local_rows(trainer: Trainer, batch: Batch) -> Batch:
    return take_rows(batch, trainer.strategy.local_rows(count_rows(batch)))


def totals_of(
    trainer: Trainer, batch: Batch, measure: Callable[[Any, Batch], Sums] | None
) -> dict[str, float]:
    """Add up those sums over all ranks."""
    local_rows = _local_rows(trainer, batch)

    def local_totals() -> dict[str, float]:
        all_sums = []
        for rows, _ in trainer.micro_batcher.split(local_rows):
            for micro_batch in trainer.objective.make_inputs(rows):
                all_sums.append(trainer.forward(micro_batch, measure))
                trainer.strategy.run_pending()
        return {
            name: float(sum(torch.stack([sums[name] for sums in all_sums]).tolist()))
            for name in all_sums[0]
        }

    totals = trainer.micro_batcher.retry_if_out_of_memory(local_totals)
    return {name: trainer.strategy.sum_on_host(total) for name, total in totals.items()}
