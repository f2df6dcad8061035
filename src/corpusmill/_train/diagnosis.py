"""Warnings about a run that wastes its time: too many passes, overfitting, the masked plateau."""

import torch

from corpusmill._base.console import Console
from corpusmill._model.families import Batch
from corpusmill._run.data import RunData
from corpusmill._run.metrics import Line
from corpusmill._run.recipe import Transfer
from corpusmill._train.callbacks import Callback
from corpusmill._train.evaluators import Validator, mean_per_target
from corpusmill._train.passes import useful_passes
from corpusmill._train.step import Trainer

_RISE = 0.02  # A validation loss has risen once it is twice running this share above its lowest.
_PLATEAU_STEPS = 300  # So long after its warm-up, a masked model should use the order of words.
_LEAST_USE_OF_ORDER = 0.05  # Its loss should then be so many nats higher on shuffled text.


def warn_of_many_passes(data: RunData, steps: int, console: Console) -> None:
    recipe, mixture = data.recipe, data.loader.rows
    if recipe.learns_answers:
        return
    useful = recipe.data.useful_passes or useful_passes(recipe.objective.rows_like)
    for rows, rate in zip(mixture.parts, mixture.rates, strict=True):
        passes = steps * recipe.data.batch_size * float(rate) / len(rows)
        if round(passes) > useful:
            remedy = "lower its weight" if data.corpora.members[1:] else f"give --epochs {useful}"
            console.warn(
                f"{rows.documents.folder} is small for this run, which makes {passes:,.0f} passes "
                f"over it. Beyond about {useful}, a model mostly learns its text by heart. "
                f"Add text, or {remedy}."
            )


class Diagnosis(Callback):
    """Looks at each regular measurement, and gives each warning once."""

    def __init__(
        self, data: RunData, trainer: Trainer, validator: Validator, console: Console
    ) -> None:
        self._data, self._trainer, self._validator = data, trainer, validator
        self._console = console
        self._has_risen = False
        # Layers that are kept from changing below a new head are slow by design.
        origin = data.recipe.start.origin
        is_held_back = isinstance(origin, Transfer) and bool(origin.layers) and not origin.has_head
        self._may_be_on_plateau = data.recipe.objective.rows_like == "mlm" and not is_held_back

    def after_step(self, line: Line) -> None:
        if line.get("val_loss") is not None:
            lines = self._validator.measurements
            self._check_rise([line for line in lines if line.get("val_loss") is not None])
            self._check_plateau(line)

    def _check_rise(self, lines: list[Line]) -> None:
        best = min(lines, key=lambda line: line["val_loss"])
        recent = min(line["val_loss"] for line in lines[-2:])
        if self._has_risen or recent <= (1 + _RISE) * best["val_loss"]:
            return
        self._has_risen = True
        remedy = "Stop it and add --finish, or start again with more text or fewer passes."
        if self._validator.best_by:
            remedy = "The best model is kept, so the run can be stopped and ended with --finish."
        self._console.warn(
            f"the validation loss has risen from {best['val_loss']:.3f} at step {best['step']:,} "
            f"to {lines[-1]['val_loss']:.3f}. The model is learning its text by heart, or, if the "
            f"training loss rises too, --lr is too high. {remedy}"
        )

    def _check_plateau(self, line: Line) -> None:
        recipe, rows = self._data.recipe, self._data.loader.validation_batch
        steps = recipe.schedule.earlier_steps + line["step"]
        if (
            not self._may_be_on_plateau
            or not rows
            or steps < recipe.schedule.warmup_steps + _PLATEAU_STEPS
        ):
            return
        self._may_be_on_plateau = False
        self._trainer.model.eval()
        with torch.no_grad():
            shuffled = mean_per_target(self._trainer, _shuffle_within_pieces(rows))["loss"]
        if shuffled - line["val_loss"] < _LEAST_USE_OF_ORDER:
            remedy = "A new run without --recipe classic starts beyond this plateau."
            if recipe.name == "tuned":
                remedy = "If the loss does not fall soon, start again with a lower --lr."
            self._console.warn(
                f"after {steps:,} steps the model makes no use of word order: its loss is "
                f"{line['val_loss']:.2f}, and {shuffled:.2f} on the same text shuffled. A masked "
                f"model can stay so for a long time. {remedy}"
            )


def _shuffle_within_pieces(rows: Batch) -> Batch:
    """Shuffle the tokens with their labels. Padding and the two ends of each piece stay."""
    is_first = (rows["position_ids"] == 0) | (rows["attention_mask"] == 0)
    stays = is_first | is_first.roll(-1, dims=1)
    stretches = (stays | stays.roll(1, dims=1)).cumsum(dim=1)
    draws = torch.rand(stretches.shape, generator=torch.Generator().manual_seed(0))
    order = (stretches.double() + draws).argsort(dim=1)
    return rows | {name: rows[name].gather(1, order) for name in ("input_ids", "labels")}
