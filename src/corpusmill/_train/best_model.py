"""Which model a run delivers: the last, an earlier one that is better, or the one it began with."""

import math
from collections.abc import Iterable

from corpusmill._base.files import display_path
from corpusmill._rows.mixture import RowMixture
from corpusmill._run.folder import Run
from corpusmill._run.metrics import INITIAL, Line
from corpusmill._run.recipe import Recipe, public_name

_LEAST_STEPS_BETWEEN_MEASUREMENTS = 20


def _losses(lines: Iterable[Line]) -> dict[int, float]:
    """Map each step that was measured to its validation loss."""
    losses = {}
    for line in lines:
        for step, name in ((0, f"{INITIAL}val_loss"), (line["step"], "val_loss")):
            if line.get(name) is not None:
                losses[step] = line[name]
    return losses


def _starts_from_init(recipe: Recipe) -> bool:
    return bool(recipe.init and not recipe.branch)


def first_candidate(recipe: Recipe, rows: RowMixture) -> int:
    """Return the first step whose model may be the one delivered. Each such model costs a save.

    Fresh weights cannot overfit before some text comes round again, as a large corpus never does.
    """
    if recipe.init:
        return 1
    return min(
        math.ceil((len(part) - start) / rate / recipe.batch_size)
        for part, rate, start in zip(rows.parts, rows.rates, rows.starts, strict=True)
    )


def steps_between_measurements(recipe: Recipe, rows: RowMixture, usual: int) -> int:
    """A small corpus is measured more often, or its best model would go by unseen."""
    if recipe.tuning and recipe.tuning.eval_every:
        return min(usual, recipe.tuning.eval_every)
    if recipe.best_margin is None:
        return usual
    return min(usual, max(_LEAST_STEPS_BETWEEN_MEASUREMENTS, len(rows) // recipe.batch_size))


def step_to_deliver(recipe: Recipe, lines: Iterable[Line], best_step: int) -> int | None:
    """Return the step whose model is delivered, or None for the last. 0 stands for --init.

    `best_step` has the lowest validation loss among the candidates, and is 0 without any.
    """
    if not best_step or recipe.best_margin is None:
        return best_step or None
    losses = _losses(lines)
    if _starts_from_init(recipe):
        return 0 if losses.get(0, math.inf) < losses[best_step] else best_step
    # The last model has had the whole decay, so one that is only just better has been lucky.
    has_overfitted = losses[max(losses)] > (1 + recipe.best_margin) * losses[best_step]
    return best_step if has_overfitted else None


def failure_to_improve(run: Run, recipe: Recipe, lines: Iterable[Line]) -> str:
    """Say that a run has delivered the model that it began with, and what to try."""
    assert recipe.init
    losses = _losses(lines)
    first = losses.pop(0)
    return (
        f"training made {public_name(recipe.init)} worse: its validation loss of {first:.3f} "
        f"became {min(losses.values()):.3f} at best. So {display_path(run.model)} has the weights "
        f"that the run began with. Try --lr {recipe.lr / 5:.2g} with another --out, or more text. "
        f"The trained weights are in {display_path(run.checkpoint(max(losses)))}."
    )
