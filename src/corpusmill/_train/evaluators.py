"""Evaluators: what is measured every --eval-every steps, and at the last step.

To add one, write a class here and enter it in `EVALUATORS`. Its numbers are printed, and
reach metrics.jsonl, TensorBoard, the plot, the card, the result and the viewer.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from corpusmill._model.families import Batch
from corpusmill._train import accelerators
from corpusmill._train.micro_batches import count_rows, take_rows
from corpusmill._train.objectives import Sums
from corpusmill._train.spec import RunSpec
from corpusmill._train.step import Trainer


class Evaluator(Protocol):
    """Measures a model in training."""

    def __init__(self, spec: RunSpec) -> None: ...

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        """Return numbers by name, or none if there is nothing to measure.

        All ranks call this together, with the model in `eval` mode and gradients turned off.
        """


class ValidationLoss(Evaluator):
    """Measures the objective on the validation rows: `val_loss`, and likewise its other metrics."""

    def __init__(self, spec: RunSpec) -> None:
        self._rows = spec.loader.validation_batch

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        if not self._rows:
            return {}
        return {f"val_{name}": mean for name, mean in mean_per_target(trainer, self._rows).items()}


EVALUATORS: dict[str, type[Evaluator]] = {"validation_loss": ValidationLoss}


def mean_per_target(
    trainer: Trainer, batch: Batch, measure: Callable[[Any, Batch], Sums] | None = None
) -> dict[str, float]:
    """Average the objective's sums, or those that `measure` returns, over a batch's targets.

    Every rank passes the same batch, which may have fewer rows than there are ranks.
    """
    local_rows = take_rows(batch, trainer.strategy.local_rows(count_rows(batch)))

    def local_totals() -> dict[str, float]:
        all_sums = []
        for rows in trainer.micro_batcher.split(local_rows):
            for micro_batch in trainer.objective.make_inputs(rows):
                all_sums.append(trainer.forward(micro_batch, measure))
                accelerators.run_pending(trainer.device)
        return {
            name: float(sum(torch.stack([sums[name] for sums in all_sums]).tolist()))
            for name in all_sums[0]
        }

    totals = trainer.micro_batcher.retry_if_out_of_memory(local_totals)
    targets = trainer.count_targets(local_rows)
    return {name: trainer.strategy.sum_on_host(total) / targets for name, total in totals.items()}
