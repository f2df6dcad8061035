"""What the page shows of a run: its state, curves, samples and scores, and the rows that it had."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill._base.errors import CorpusmillError
from corpusmill._run.folder import Run, RunState
from corpusmill._run.ledger import seconds_of_calls
from corpusmill._run.metrics import Line, is_extra, title_of
from corpusmill._run.samples import samples_of
from corpusmill._run.status import status_of
from corpusmill._view import run_tables
from corpusmill._view.corpus import LAYOUT_SETTINGS
from corpusmill._view.curves import NO_CURVE, Metrics
from corpusmill._view.run_corpora import find_corpora, has_rows
from corpusmill._view.run_rows import RunRows
from corpusmill._view.server import Query
from corpusmill._view.spikes import spikes_in

_MAX_SAMPLES = 40


def stamp_of_run(path: Path, moved: tuple[str, ...]) -> object:
    """Cover what decides the batches. All that changes with the steps is read at each request."""
    run = Run(path)
    state = run.read_state_or_new()
    folders = find_corpora(run, state, moved) if has_rows(state) else []
    return [state.key, list(map(str, folders))]


class RunView:
    """Answers the page's requests about a run. A method that takes a `Query` is a route."""

    def __init__(self, path: Path, moved: tuple[str, ...]) -> None:
        self.run = Run(path)
        self.metrics = Metrics(self.run)
        state = self.run.read_state_or_new()
        self.recipe = state.recipe
        self._rows = RunRows(self.run, state, moved) if has_rows(state) else None

    @property
    def rows(self) -> RunRows:
        if not self._rows:
            why = "was made by `finetune`" if self.recipe else "has not begun to train"
            raise CorpusmillError(f"The run {self.run} {why}, so it has no rows to show.")
        return self._rows

    def about(self, query: Query) -> dict[str, Any]:
        about: dict[str, Any] = {
            "kind": "run",
            "name": str(self.run),
            "layout": None,
            "files": None,
        }
        if not (self._rows and self.recipe):
            return about | {"pages": ["run"]}
        layout = {name: self.recipe.options()[name] for name in LAYOUT_SETTINGS}
        layout["objective"] = self.recipe.objective.rows_like
        files = self._rows.names if len(self._rows.names) > 1 else None
        pages = ["run", "rows", "summary", "search"]
        return about | {"layout": layout, "files": files, "pages": pages}

    def curves(self, query: Query) -> dict[str, Any]:
        (series, last), state = self.metrics.read(), self.run.read_state_or_new()
        scores, caveats = run_tables.scores(self.run, state)
        curves = {
            "status": self.status(state, last),
            "steps": state.steps,
            "last": last,
            "loss": series.get("loss", NO_CURVE).extremes(),
            "spikes": spikes_in(series),
            "speed": series.get("tokens_per_second", NO_CURVE).extremes(),
            "validation": series.get("val_loss", NO_CURVE).extremes(),
            "lr": series.get("lr", NO_CURVE).extremes(),
            "grad_norm": series.get("grad_norm", NO_CURVE).extremes(),
            "origin": run_tables.origin(state) + run_tables.commands(state),
            "settings": run_tables.settings(state),
            "scores": scores,
            "caveats": caveats,
        }
        titles = {name: title_of(name) for name in series if is_extra(name)}
        extra = {t[0].upper() + t[1:]: series[name].extremes() for name, t in titles.items()}
        return curves | {"extra": extra} if extra else curves

    def samples(self, query: Query) -> dict[str, Any]:
        """Those of a long run are thinned, least at its start, where a model changes most."""
        lines = samples_of(self.run).read()
        if len(lines) > _MAX_SAMPLES:
            picked = np.unique(np.rint(np.linspace(0, 1, _MAX_SAMPLES) ** 2 * (len(lines) - 1)))
            lines = [lines[int(number)] for number in picked]
        return {"steps": lines}

    def mixture(self, query: Query) -> dict[str, Any]:
        return {"table": self.rows.mixture(self._steps_done())}

    def batch(self, query: Query) -> dict[str, Any]:
        return self.rows.batch(query, self._steps(), self.metrics)

    def row(self, query: Query) -> dict[str, Any]:
        """Show a row of a step's batch, or without a step, a row of one of the corpora."""
        if "step" in query:
            found = self.rows.row_of_batch(query, self._steps(), self.metrics)
        else:
            found = self.rows.row_of_corpus(query, self._steps())
        return found | {"steps_done": self._steps_done()}

    def warnings(self, query: Query) -> list[str]:
        return self.rows.chosen(query).warnings(query)

    def summary(self, query: Query) -> dict[str, Any]:
        return self.rows.chosen(query).summary(query)

    def search(self, query: Query) -> dict[str, Any]:
        return self.rows.search(query, self._steps()) | {"steps_done": self._steps_done()}

    def _steps(self) -> int:
        return self.run.read_state().steps

    def _steps_done(self) -> int:
        return int((self.metrics.read()[1] or {}).get("step", 0))

    def status(self, state: RunState, last: Line | None) -> dict[str, Any]:
        # A line may lack its time.
        stepped_at = (last.get("time") or self.run.metrics.stat().st_mtime) if last else None
        budget = state.budget and {
            "seconds": state.budget.seconds,
            "spent": sum(seconds_of_calls(self.run, state.budget).values()),
        }
        return status_of(self.run)._asdict() | {
            "stepped_at": stepped_at,
            # The browser's clock may be another machine's.
            "seconds_ago": stepped_at and max(0, round(time.time() - stepped_at)),
            "budget": budget,
        }
