"""A run's spikes as the page shows them: on the curve, and with the losses of their rows."""

from statistics import median
from typing import Any

import numpy as np

from corpusmill._run.folder import Run
from corpusmill._run.recipe import Objective
from corpusmill._run.spikes import WATCHED, WINDOW, RowLosses, Spike, SpikeFile, mean_loss, spike_of
from corpusmill._view.curves import NO_CURVE, Curve, Metrics

_TITLES = {"loss": "the loss", "grad_norm": "the gradient's norm"}
_NOT_RECORDED = (
    "the run has no record of them. It drops its lowest spikes when spikes.jsonl is full, and an "
    "older corpusmill recorded none"
)


def spikes_in(series: dict[str, Curve]) -> dict[str, list[tuple[int, float]]]:
    """Return, for each curve that can spike, those of its drawn points at which it does."""
    found = {}
    for name in WATCHED:
        curve = series.get(name, NO_CURVE)
        points = curve.extremes()
        steps = np.array([step for step, _ in points], curve.steps.dtype)
        indices = zip(points, np.searchsorted(curve.steps, steps).tolist(), strict=True)
        found[name] = [x for x, at in indices if spike_of(x[0], {name: _up_to(curve, at)})]
    return found


def spike_at(run: Run, metrics: Metrics, step: int) -> Spike | None:
    """Return a step's spike, if it is one, with what the run has recorded of it."""
    series, recent = metrics.read()[0], {}
    for name in WATCHED:
        curve = series.get(name, NO_CURVE)
        for index in np.flatnonzero(curve.steps == step).tolist():
            recent[name] = _up_to(curve, index)
    spike = spike_of(step, recent)
    if not spike:
        return None
    spike.why_no_rows = _NOT_RECORDED
    # A record with other values is of a step that has since been taken again.
    return next((x for x in SpikeFile(run).of_step(step) if x.jumps == spike.jumps), spike)


def _up_to(curve: Curve, index: int) -> list[float]:
    values: list[float] = curve.values[max(0, index - WINDOW) : index + 1].tolist()
    return values


def loss_of(losses: RowLosses) -> float | None:
    """Return the mean, or None if nothing here is trained on."""
    return mean_loss(losses) if any(targets for _, targets in losses) else None


def blame(spike: Spike | None, row: int, pieces: int) -> tuple[list[float | None], list[int]]:
    """Return the loss of each of a row's pieces, and their order by what they add to the spike.

    A few tokens at a row's end often have a high loss, and yet add little.
    """
    if not spike or not spike.rows or len(spike.rows[row]) != pieces:
        return [None] * pieces, list(range(pieces))
    usual = median(map(mean_loss, spike.rows))
    added = [(loss - usual) * targets for loss, targets in spike.rows[row]]
    order = sorted(range(pieces), key=lambda number: -added[number])
    return [loss_of([piece]) for piece in spike.rows[row]], order


def describe(spike: Spike, objective: Objective) -> dict[str, Any]:
    """Say what the rows' numbers are, or why there are none."""
    jumps = (
        f"{_TITLES[n]} from about {x.level:.2f} to {x.value:.2f}" for n, x in spike.jumps.items()
    )
    headline = f"A spike: {', and '.join(jumps)}."
    if not spike.rows:
        return {"headline": headline, "note": f"Its rows have no losses, as {spike.why_no_rows}."}
    what = "a pair's loss" if objective.name == "dpo" else "the mean loss of the tokens trained on"
    mean = mean_loss([piece for row in spike.rows for piece in row])
    note = (
        f"Worst row first. Each number is {what}, measured again without dropout just after this "
        f"step had changed the weights. So measured, the batch has {mean:.3f}."
    )
    if objective.sampled_logits:
        note += " The step's own loss is an estimate, from a sample of the vocabulary."
    return {"headline": headline, "note": note}
