"""Several runs side by side: their curves on common axes, their settings and their scores."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from corpusmill._base.errors import CorpusmillError
from corpusmill._run.migrations import tokens_unless_logged
from corpusmill._run.recipe import Recipe, Task
from corpusmill._view.curves import NO_CURVE, Curve
from corpusmill._view.run import RunView, status_of
from corpusmill._view.server import Query

MOST_RUNS = 8  # More colours could not be told apart.
_POINTS = 300


class ComparisonView:
    """A request with `run` in its query is about that run alone."""

    def __init__(self, runs: list[Any]) -> None:
        self._runs: list[RunView] = runs

    def __getattr__(self, route: str) -> Callable[[Query], Any]:
        method = getattr(RunView, route)
        return lambda query: method(self._runs[query.number("run", len(self._runs))], query)

    def about(self, query: Query) -> dict[str, Any]:
        about = self._runs[query.number("run", len(self._runs))].about(query)
        names = [str(view.run) for view in self._runs]
        return about | {"runs": names, "pages": ["compare", *about["pages"]]}

    def compare(self, query: Query) -> dict[str, Any]:
        """Each point of a curve is a step, the tokens and the hours up to it, and the loss."""
        recipes = [view.recipe for view in self._runs if view.recipe]
        has_tasks = any(isinstance(recipe.objective, Task) for recipe in recipes)
        # A loss is per token, so under another tokenizer it measures something else.
        is_in_bits = len({r.data.tokenizer for r in recipes}) > 1 and not has_tasks
        runs, settings, scores, notes = [], [], [], list(_warnings_about(recipes))
        for view in self._runs:
            (series, last), state = view.metrics.read(), view.run.read_state()
            scale = 1.0
            if is_in_bits and last:
                scale, note = _bits_per_byte_of_loss(view, series)
                notes += [note] if note else []
            curves = {
                name: _points(series.get(metric, NO_CURVE), series, view.recipe, scale)
                for name, metric in (("loss", "loss"), ("validation", "val_loss"))
            }
            progress = {"step": last["step"] if last else 0, "steps": state.steps}
            status = status_of(view.run, state, last)
            runs.append({"name": str(view.run), "status": status} | progress | curves)
            settings.append(dict(view.settings(state)))
            scores.append({title: value for title, value, _ in view.scores(state)})
        return {
            "runs": runs,
            "unit": "bits per byte" if is_in_bits else "nats per token",
            "notes": notes,
            "settings": [row for row in _side_by_side(settings) if len(set(row[1:])) > 1],
            "scores": _side_by_side(scores),
        }


def _side_by_side(tables: list[dict[str, str]]) -> list[list[str]]:
    names = dict.fromkeys(name for table in tables for name in table)
    return [[name, *(table.get(name, "–") for table in tables)] for name in names]


def _warnings_about(recipes: list[Recipe]) -> Iterator[str]:
    if len({"causal" if r.objective.name == "fim" else r.objective.name for r in recipes}) > 1:
        yield "These runs have different objectives, so their losses do not compare."
    elif len({r.options().get("mask_probability") for r in recipes}) > 1:
        yield "These runs mask different shares of their text, which shifts their training loss."
    if len({tuple(entry.fingerprint for entry in r.data.corpora) for r in recipes}) > 1:
        yield (
            "These runs have different corpora or tokenizers, so each is validated on other text. "
            "`corpusmill eval` scores them on the same."
        )


def _bits_per_byte_of_loss(view: RunView, series: dict[str, Curve]) -> tuple[float, str]:
    """Return what a loss of 1 is in bits per byte, and a note if that is not simply measured."""
    bits, loss = (series.get(name, NO_CURVE).values for name in ("val_bits_per_byte", "val_loss"))
    if len(bits) and loss[-1] > 0:
        return float(bits[-1] / loss[-1]), ""
    try:
        corpora = view.rows.corpora
    except CorpusmillError as error:
        return math.nan, f"{view.run} is not drawn, since its bytes per token are unknown. {error}"
    tokens_per_byte = sum(c.tokens for c in corpora) / max(1, sum(c.text_bytes for c in corpora))
    note = f"{view.run} logged no bits per byte, so they are estimated from its whole corpus."
    return tokens_per_byte / math.log(2), note


def _points(
    curve: Curve, series: dict[str, Curve], recipe: Recipe | None, scale: float
) -> list[list[float]]:
    if not len(curve.steps) or not recipe or math.isnan(scale):
        return []
    steps, speeds = series["tokens_per_second"]
    tokens = tokens_unless_logged(steps.astype(float), recipe.data.batch_size, recipe.data.seq_len)
    if logged := series.get("tokens"):
        tokens = np.where(steps < logged.steps[0], tokens, np.interp(steps, *logged))
    hours = np.cumsum(np.diff(tokens, prepend=0) / np.maximum(speeds, 0.1)) / 3600
    at, values = curve.means(_POINTS)
    axes = (np.interp(at, steps, column, left=0) for column in (tokens, hours))
    points: list[list[float]] = np.column_stack([at, *axes, values * scale]).tolist()
    return points
