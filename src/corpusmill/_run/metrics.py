"""A run's metrics: metrics.jsonl, which has one line for each step, and loss.svg.

A line has the `STANDARD_NAMES`, and whatever the objective and the evaluators add. Those others
are called extra metrics here, and everything that shows a run shows them under `title_of`.

Steps count from 1, so the scores of step 0 stand in the first line, with `initial_` before their
names. A slash in a name sets off the corpus that it was measured on, as in `val_loss/books`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

import msgspec
import numpy as np

from corpusmill._base.files import read_bytes, whole_lines, write_bytes
from corpusmill._run.folder import Run
from corpusmill._run.recipe import Recipe
from corpusmill._train.dashboards import Dashboard

Line = dict[str, Any]
Series = list[tuple[int, float]]  # Each point is a step and a value.

_COUNTERS = ("step", "time")  # `time` is when the step ended, in seconds since 1970.
STANDARD_NAMES = (*_COUNTERS, "loss", "lr", "tokens", "tokens_per_second", "grad_norm", "val_loss")
INITIAL = "initial_"
_LONGEST_LINE = 1 << 20

_WIDTH, _HEIGHT = 720, 360  # This is the size of one panel of the plot.
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 696, 40, 312
_MAX_POINTS = 400
_TRAINING_COLOUR, _EVALUATION_COLOUR = "#2563eb", "#d9480f"


def parse_metrics(data: bytes) -> Iterator[Line]:
    """Yield the lines, leaving out one that a kill has torn."""
    return whole_lines(data, Line)


def read_metrics(run: Run) -> Iterator[Line]:
    return parse_metrics(read_bytes(run.metrics) if run.metrics.exists() else b"")


def lines_up_to(lines: Iterable[Line], step: int) -> list[Line]:
    """Return the lines that describe the model of this step. Step 0 is measured in the first."""
    if step:
        return [line for line in lines if line["step"] <= step]
    first = next(iter(lines), {})
    scores = {name: first[name] for name in first if name.startswith(INITIAL)}
    return [
        {"step": 0, "tokens": 0, "tokens_per_second": 0}
        | {n.removeprefix(INITIAL): x for n, x in scores.items()}
        | scores
    ]


def is_extra(name: str) -> bool:
    return name not in STANDARD_NAMES


def title_of(name: str) -> str:
    """Spell out a metric's name: `val_bits_per_byte` becomes "validation bits per byte"."""
    if name == "loss":
        return "training loss"
    name, _, corpus = name.partition("/")
    title = re.sub(r"\bval\b", "validation", name.replace("_", " "))
    return f"{title} on {corpus}" if corpus else title


def last_lines(lines: Iterable[Line]) -> dict[str, Line]:
    """Map each name to the last line that has it."""
    return {name: line for line in lines for name in line}


def tokens_trained(last: Line, recipe: Recipe) -> int:
    """Count the tokens up to a line. Older runs did not log them, so there padding counts too."""
    return int(last.get("tokens", last.get("step", 0) * recipe.batch_size * recipe.seq_len))


def count_skipped(lines: Iterable[Line]) -> int:
    """Count the steps that changed no weight, because their gradient overflowed in fp16."""
    return sum("grad_norm" not in line for line in lines)


def seconds_trained(lines: Iterable[Line], recipe: Recipe) -> float:
    """Add up the time of the steps themselves."""
    seconds, before = 0.0, 0
    for line in lines:
        tokens = tokens_trained(line, recipe)
        seconds += (tokens - before) / max(line["tokens_per_second"], 0.1)
        before = tokens
    return seconds


def collect_series(lines: Iterable[Line]) -> dict[str, Series]:
    """Return the points of the two losses and of the extra metrics, where they are finite."""
    series: dict[str, Series] = defaultdict(list)
    for line in lines:
        for name, value in line.items():
            if value is None:
                continue
            if name.startswith(INITIAL):
                series[name.removeprefix(INITIAL)].insert(0, (0, value))
            elif name in ("loss", "val_loss") or is_extra(name):
                series[name].append((line["step"], value))
    return dict(series)


class MetricsWriter:
    """Appends to metrics.jsonl. Checkpoints hold the lines too, so a failed write stops nothing."""

    def __init__(self, run: Run, earlier: bytes, dashboards: Sequence[Dashboard] = ()) -> None:
        """`earlier` holds the lines up to the restored step. They replace what the file has."""
        self._run = run
        self.data = bytearray(earlier)
        self._is_file_behind = False
        self._keep_scores_of_stop()
        self._rewrite()
        self._dashboards = dashboards

    def add(self, line: Line) -> None:
        text = msgspec.json.encode(line) + b"\n"
        self.data += text
        try:
            if self._is_file_behind:
                self._rewrite()
            else:
                self._append(text)
        except OSError:
            self._is_file_behind = True
        self._add_to_dashboards(line, line["step"])

    def amend(self, scores: Line) -> None:
        """Add scores to the last line."""
        line = self._last_line()
        self._replace_last_line(line | scores)
        self._is_file_behind = True
        self._add_to_dashboards(scores, line["step"])

    def _last_line(self) -> Line:
        return msgspec.json.decode(self.data[self._start_of_last_line() :], type=Line)

    def _replace_last_line(self, line: Line) -> None:
        self.data[self._start_of_last_line() :] = msgspec.json.encode(line) + b"\n"

    def _start_of_last_line(self) -> int:
        return self.data.rfind(b"\n", 0, -1) + 1

    def _keep_scores_of_stop(self) -> None:
        """A stopping run saves first and measures then, so only the file has those scores."""
        if not self.data or not self._run.metrics.exists():
            return
        saved = self._last_line()
        in_file = read_bytes(self._run.metrics, self._start_of_last_line(), _LONGEST_LINE)
        line = next(parse_metrics(in_file), {})
        if saved.items() < line.items():
            self._replace_last_line(line)

    def _add_to_dashboards(self, scores: Line, step: int) -> None:
        for dashboard in self._dashboards:
            initial = {
                n.removeprefix(INITIAL): x for n, x in scores.items() if n.startswith(INITIAL)
            }
            if initial:
                dashboard.add(initial, 0)
            others = {
                n: x for n, x in scores.items() if n not in _COUNTERS and not n.startswith(INITIAL)
            }
            dashboard.add(others, step)

    def close(self) -> None:
        for dashboard in self._dashboards:
            dashboard.close()
        if self._is_file_behind:
            self._rewrite()

    def _append(self, text: bytes) -> None:
        # The file is closed each time, because only then does a mounted drive upload it.
        with self._run.metrics.open("ab") as file:
            file.write(text)

    def _rewrite(self) -> None:
        write_bytes(self._run.metrics, bytes(self.data))
        self._is_file_behind = False


def plot_metrics(lines: Iterable[Line]) -> bytes:
    """Draw loss.svg: a panel for the losses, and one below it for each extra metric.

    A metric shares its panel with its `val_` counterpart. A few lines and their axes are not worth
    a plotting library and its import time.
    """
    panels: dict[str, dict[str, Series]] = {"loss": {}}
    for name, points in collect_series(lines).items():
        panels.setdefault(name.removeprefix("val_"), {})[name] = points
    losses, *extras = panels.values()
    body = _panel(losses)
    for number, series in enumerate(extras, start=1):
        body += f'<g transform="translate(0 {number * _HEIGHT})">{_panel(series)}</g>'
    height = len(panels) * _HEIGHT
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'font-family="sans-serif" font-size="13" fill="#374151">{body}</svg>\n'
    ).encode()


def _panel(series: dict[str, Series]) -> str:
    curves = {
        name: [part.mean(0) for part in np.array_split(points, min(len(points), _MAX_POINTS))]
        for name, points in series.items()
    }
    all_points = np.array([point for curve in curves.values() for point in curve] or [(0, 0)])
    step_ticks = _ticks(0, all_points[:, 0].max() - 0.5, 1)
    value_ticks = _ticks(all_points[:, 1].min(), all_points[:, 1].max(), 0.01)

    def x(step: float) -> str:
        return f"{np.interp(step, (step_ticks[0], step_ticks[-1]), (_LEFT, _RIGHT)):.1f}"

    def y(value: float) -> str:
        return f"{np.interp(value, (value_ticks[0], value_ticks[-1]), (_BOTTOM, _TOP)):.1f}"

    svg = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for tick in value_ticks:
        svg.append(f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#e5e7eb"/>')
        svg.append(f'<text x="{_LEFT - 8}" y="{y(tick)}" dy="4" text-anchor="end">{tick:g}</text>')
    for tick in step_ticks:
        svg.append(
            f'<text x="{x(tick)}" y="{_BOTTOM + 18}" text-anchor="middle">{tick:,.0f}</text>'
        )
    svg.append(f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 10}">step</text>')

    legend_x = _LEFT
    for name, curve in curves.items():
        first_step = series[name][0][0]
        is_evaluation = name.startswith("val_") or (is_extra(name) and first_step != 1)
        colour = _EVALUATION_COLOUR if is_evaluation else _TRAINING_COLOUR
        path = " ".join(f"{x(step)},{y(value)}" for step, value in curve)
        svg.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        if is_evaluation:
            svg += [f'<circle cx="{x(s)}" cy="{y(v)}" r="3" fill="{colour}"/>' for s, v in curve]
        title = title_of(name)
        svg.append(f'<text x="{legend_x}" y="24" fill="{colour}">{escape(title)}</text>')
        legend_x += max(120, 8 * len(title))
    return "".join(svg)


def _ticks(low: float, high: float, min_spacing: float) -> list[float]:
    """Return about five round numbers that enclose a range: 3.2 to 7.9 gives 3, 4, ... 8."""
    rough = max((high - low) / 5, min_spacing)
    power = 10 ** math.floor(math.log10(rough))
    spacing = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [n * spacing for n in range(math.floor(low / spacing), math.floor(high / spacing) + 2)]
