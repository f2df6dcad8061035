"""Several runs side by side: their curves on common axes, their settings and their scores."""

import math
import shlex
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from corpusmill._base.errors import CorpusmillError
from corpusmill._run.folder import RunState
from corpusmill._run.metrics import Line, title_of
from corpusmill._run.migrations import tokens_unless_logged
from corpusmill._run.recipe import Recipe, Task
from corpusmill._run.results import results_up_to, told_apart
from corpusmill._view import run_tables
from corpusmill._view.curves import NO_CURVE, Curve
from corpusmill._view.run import RunView
from corpusmill._view.server import Query

MOST_RUNS = 8  # More colours could not be told apart.
_POINTS = 300
_PER_TOKEN = "nats per token"
# Only losses of one unit share a chart.
_UNITS = {
    "dpo": "nats per pair",
    "classify": "nats per text",
    "multilabel": "nats per set of labels",
    "tag": "nats per word",
    "regress": "squared standard deviations",
    "embed": "nats per query",
}


class _Entry(NamedTuple):
    """One run, as it stood when it was read for this request."""

    number: int
    view: RunView
    series: dict[str, Curve]
    last: Line | None
    state: RunState

    @property
    def recipe(self) -> Recipe:
        assert self.state.recipe
        return self.state.recipe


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
        entries = [
            _Entry(number, view, *view.metrics.read(), view.run.read_state_or_new())
            for number, view in enumerate(self._runs)
        ]
        by_unit: dict[str, list[_Entry]] = {}
        for entry in filter(lambda entry: entry.state.recipe and entry.last, entries):
            by_unit.setdefault(_UNITS.get(entry.recipe.objective.name, _PER_TOKEN), []).append(
                entry
            )
        groups = [_Group(members, unit) for unit, members in by_unit.items()]
        notes = [note for group in groups for note in group.notes]
        if len(groups) > 1:
            notes.insert(
                0, "These runs have losses of different kinds, so each has its own charts."
            )
        finals = {each.number: group.final(each) for group in groups for each in group.members}
        return {
            "runs": [
                {
                    "name": str(view.run),
                    "status": view.status(state, last),
                    "step": last["step"] if last else 0,
                    "steps": state.steps,
                    "final": finals.get(number, ""),
                }
                for number, view, _, last, state in entries
            ],
            "charts": [chart for group in groups for chart in group.charts()],
            "notes": notes,
            "settings": _differing([run_tables.origin(each.state) for each in entries])
            + _differing([run_tables.settings(each.state) for each in entries]),
            "scores": _scores(entries),
            "advice": _eval_command(groups[0].members) if groups else "corpusmill eval",
        }


class _Group:
    """Runs whose losses have one unit."""

    def __init__(self, members: list[_Entry], unit: str) -> None:
        self.members, self._unit = members, unit
        self.notes = list(_warnings_about(members))
        self._scales = {entry.number: 1.0 for entry in members}
        # Under another tokenizer, a loss per token measures something else.
        if unit == _PER_TOKEN and len({entry.recipe.data.tokenizer for entry in members}) > 1:
            self._unit = "bits per byte"
            for entry in members:
                self._scales[entry.number], note = _bits_per_byte_of_loss(entry)
                self.notes += [note] if note else []
        names = dict.fromkeys(name for entry in members for name in entry.series)
        # Bits per byte are the validation loss over again, and a slash marks a mixture's part.
        self._scores = [
            name
            for name in names
            if name.startswith("val_") and "/" not in name
            if name not in ("val_loss", "val_bits_per_byte")
        ]

    def _curve(self, entry: _Entry, name: str) -> Curve:
        steps, values = entry.series.get(name, NO_CURVE)
        scale = 1.0 if name in self._scores else self._scales[entry.number]
        return NO_CURVE if math.isnan(scale) else Curve(steps, values * scale)

    def charts(self) -> Iterator[dict[str, Any]]:
        """Each point of a line is a step, the tokens and the hours up to it, and the value."""
        for name in ("val_loss", "loss", *self._scores):
            lines = [(each.number, _points(self._curve(each, name), each)) for each in self.members]
            unit = "" if name in self._scores else self._unit
            yield {"title": title_of(name), "unit": unit, "lines": lines, "dots": name != "loss"}

    def final(self, entry: _Entry) -> str:
        """Give the last measurement of the run's model, which need not be that of its last step."""
        state = entry.state
        step = state.finished.step_of_weights if state.finished and state.has_ended else math.inf
        figures = []
        for name in ("val_loss" if "val_loss" in entry.series else "loss", *self._scores):
            steps, values = self._curve(entry, name)
            if count := int(np.searchsorted(steps, step, side="right")):
                unit = "" if name in self._scores else f" {self._unit}"
                figures.append(f"{title_of(name)} {values[count - 1]:.3f}{unit}")
                measured_at = steps[count - 1]
        return f"{', '.join(figures)}, at step {measured_at:,}" if figures else ""


def _differing(tables: list[run_tables.Table]) -> list[list[str]]:
    columns = list(map(dict, tables))
    names = dict.fromkeys(name for column in columns for name in column)
    rows = ([name, *(column.get(name, "–") for column in columns)] for name in names)
    return [row for row in rows if len(set(row[1:])) > 1]


def _scores(entries: list[_Entry]) -> list[list[Any]]:
    """Give a row to each measure on the same data. A cell has a score and its baseline."""
    rows: dict[tuple[str, str], list[Any]] = {}
    for number, view, _, _, state in entries:
        results = results_up_to(view.run, state.steps)
        names = told_apart(list(map(run_tables.name_of, results)))
        for name, result in zip(names, results, strict=True):
            for score in result.scores:
                title = f"{run_tables.name_of(result)}: {score.metric}"
                row = rows.setdefault((result.key or name, score.metric), [title])
                row += [None] * (1 + len(entries) - len(row))
                detail = f"at step {run_tables.step_of(result, state)}; baseline {score.baseline()}"
                row[1 + number] = (score.with_error(), detail)
    titles = told_apart([row[0] for row in rows.values()])
    return [[title, *row[1:]] for title, row in zip(titles, rows.values(), strict=True)]


def _eval_command(members: list[_Entry]) -> str:
    option = "--test" if isinstance(members[0].recipe.objective, Task) else "--text"
    # A run that has never saved has no model to score.
    names = [str(entry.view.run) for entry in members if entry.state.has_saved] or ["RUN"]
    return shlex.join(["corpusmill", "eval", *names, option, "FILE"])


def _warnings_about(members: list[_Entry]) -> Iterator[str]:
    recipes = [entry.recipe for entry in members]
    if len({"causal" if r.objective.name == "fim" else r.objective.name for r in recipes}) > 1:
        yield "These runs have different objectives, so their losses do not compare."
    elif len({r.options().get("mask_probability") for r in recipes}) > 1:
        yield "These runs mask different shares of their text, which shifts their training loss."
    if len(set(map(_held_out_by, recipes))) > 1:
        yield (
            "These runs differ in their data, tokenizers or splits, so each is validated on other "
            f"text. `{_eval_command(members)}` scores them on the same."
        )


def _held_out_by(recipe: Recipe) -> tuple[Any, ...]:
    """Return what decides the data of validation. A task's seed picks its examples."""
    fraction = recipe.validation.fraction
    seed = recipe.seed if fraction and isinstance(recipe.objective, Task) else None
    return *(entry.fingerprint for entry in recipe.data.corpora), fraction, seed


def _bits_per_byte_of_loss(entry: _Entry) -> tuple[float, str]:
    """Return what a loss of 1 is in bits per byte, and a note if that is not simply measured."""
    view, series = entry.view, entry.series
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


def _points(curve: Curve, entry: _Entry) -> list[list[float]]:
    if not len(curve.steps):
        return []
    (steps, speeds), data = entry.series["tokens_per_second"], entry.recipe.data
    tokens = tokens_unless_logged(steps.astype(float), data.batch_size, data.seq_len)
    if logged := entry.series.get("tokens"):
        tokens = np.where(steps < logged.steps[0], tokens, np.interp(steps, *logged))
    hours = np.cumsum(np.diff(tokens, prepend=0) / np.maximum(speeds, 0.1)) / 3600
    at, values = curve.means(_POINTS)
    axes = (np.interp(at, steps, column, left=0) for column in (tokens, hours))
    points: list[list[float]] = np.column_stack([at, *axes, values]).tolist()
    return points
