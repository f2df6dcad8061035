"""loss.svg. Two lines and their axes are not worth a plotting library and its import time."""

import math
from collections.abc import Iterable

import numpy as np

from corpusmill._train.metrics import Line

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 360, 56, 696, 40, 312
_MOST_POINTS = 400
_COLOURS = {"loss": "#2563eb", "val_loss": "#d9480f"}
_TITLES = {"loss": "training loss", "val_loss": "validation loss"}


def _ticks(low: float, high: float, least_step: float) -> list[float]:
    rough = max((high - low) / 5, least_step)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(m * unit for m in (1, 2, 5, 10) if m * unit >= rough)
    return [i * step for i in range(math.floor(low / step), math.floor(high / step) + 2)]


def loss_plot(lines: Iterable[Line]) -> bytes:
    series: dict[str, list[tuple[float, float]]] = {name: [] for name in _COLOURS}
    for line in lines:
        for name, points in series.items():
            if line.get(name) is not None:
                points.append((line["step"], line[name]))
    smooth = {
        name: [part.mean(0) for part in np.array_split(points, min(len(points), _MOST_POINTS))]
        for name, points in series.items()
        if points
    }
    everything = np.array([point for points in smooth.values() for point in points] or [(0, 0)])
    steps = _ticks(0, everything[:, 0].max() - 0.5, 1)
    losses = _ticks(everything[:, 1].min(), everything[:, 1].max(), 0.01)

    def x(step: float) -> str:
        return f"{np.interp(step, (steps[0], steps[-1]), (_LEFT, _RIGHT)):.1f}"

    def y(loss: float) -> str:
        return f"{np.interp(loss, (losses[0], losses[-1]), (_BOTTOM, _TOP)):.1f}"

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>']
    for loss in losses:
        parts.append(f'<path d="M{_LEFT} {y(loss)}H{_RIGHT}" stroke="#e5e7eb"/>')
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y(loss)}" dy="4" text-anchor="end">{loss:g}</text>'
        )
    for step in steps:
        parts.append(
            f'<text x="{x(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step:,.0f}</text>'
        )
    parts.append(f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 10}">step</text>')
    for i, (name, curve) in enumerate(smooth.items()):
        path, colour = " ".join(f"{x(s)},{y(loss)}" for s, loss in curve), _COLOURS[name]
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        )
        if name == "val_loss":
            parts += [f'<circle cx="{x(s)}" cy="{y(v)}" r="3" fill="{colour}"/>' for s, v in curve]
        parts.append(f'<text x="{_LEFT + 120 * i}" y="24" fill="{colour}">{_TITLES[name]}</text>')
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'font-family="sans-serif" font-size="13" fill="#374151">{"".join(parts)}</svg>\n'
    ).encode()
