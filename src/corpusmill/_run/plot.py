"""Drawing a run's metrics as loss.svg."""

import math
from collections.abc import Iterable
from html import escape

import numpy as np

from corpusmill._run.metrics import Line, Series, collect_series, is_extra, title_of

_WIDTH, _HEIGHT = 720, 360  # This is the size of one panel of the plot.
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 696, 40, 312
_MAX_POINTS = 400
_TRAINING_COLOUR, _EVALUATION_COLOUR = "#2563eb", "#d9480f"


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
