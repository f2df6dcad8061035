"""A run's spikes as the page shows them: on the curve, and with the losses of their rows."""

from typing import Any

import numpy as np

from corpusmill._run.folder import Run
from corpusmill._run.spikes import WINDOW, RowLosses, Spike, SpikeFile, mean_loss, spike_of
from corpusmill._view.curves import NO_CURVE, Curve, Metrics

_NOT_RECORDED = (
    "the run has no record of them. It drops its lowest spikes when spikes.jsonl is full, and an "
    "older corpusmill recorded none"
)


def spikes_in(losses: Curve) -> list[tuple[int, float]]:
    """Return those of the drawn points that are spikes."""
    points = losses.extremes()
    steps = np.array([step for step, _ in points], losses.steps.dtype)
    indices = np.searchsorted(losses.steps, steps).tolist()
    return [point for point, index in zip(points, indices, strict=True) if _spike(losses, index)]


def spike_at(run: Run, metrics: Metrics, step: int) -> Spike | None:
    """Return a step's spike, if it is one, with what the run has recorded of it."""
    losses = metrics.read()[0].get("loss", NO_CURVE)
    spike = next((_spike(losses, int(i)) for i in np.flatnonzero(losses.steps == step)), None)
    if not spike:
        return None
    spike.why_no_rows = _NOT_RECORDED
    # A record with another loss is of a step that has since been taken again.
    return next((x for x in SpikeFile(run).read() if (x.step, x.loss) == (step, spike.loss)), spike)


def _spike(losses: Curve, index: int) -> Spike | None:
    *earlier, loss = losses.values[max(0, index - WINDOW) : index + 1].tolist()
    return spike_of(int(losses.steps[index]), loss, earlier)


def loss_of(losses: RowLosses) -> float | None:
    """Return the mean, or None if nothing here is trained on."""
    return mean_loss(losses) if any(targets for _, targets in losses) else None


def blame(spike: Spike | None, row: int, pieces: int) -> tuple[list[float | None], list[int]]:
    """Return the loss of each of a row's pieces, and their order by what they add to the spike.

    A few tokens at a row's end often have a high loss, and yet add little.
    """
    if not spike or not spike.rows or len(spike.rows[row]) != pieces:
        return [None] * pieces, list(range(pieces))
    added = [(loss - spike.level) * targets for loss, targets in spike.rows[row]]
    order = sorted(range(pieces), key=lambda number: -added[number])
    return [loss_of([piece]) for piece in spike.rows[row]], order


def describe(spike: Spike, is_pairs: bool) -> dict[str, Any]:
    """Say what the rows' numbers are, or why there are none."""
    headline = f"A spike: the loss was about {spike.level:.3f} before."
    if not spike.rows:
        return {"headline": headline, "note": f"Its rows have no losses, as {spike.why_no_rows}."}
    what = "the loss of a pair" if is_pairs else "the mean loss of the tokens that are trained on"
    mean = mean_loss([piece for row in spike.rows for piece in row])
    note = (
        f"Worst row first. Each number is {what}, measured again without dropout just after this "
        f"step had changed the weights. So measured, the whole batch has {mean:.3f}."
    )
    return {"headline": headline, "note": note}
