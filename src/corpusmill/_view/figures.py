"""The histograms, the percentages and the tables that several pages have."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BINS = 20


def histogram(lengths: NDArray[Any], unit: str, total: int) -> dict[str, Any]:
    """Count the lengths of some of `total` documents or rows, as `unit` says, in even bins.

    The last bin also takes the longest hundredth, since bins up to the maximum would be too wide.
    """
    width = max(1, -(-int(np.quantile(lengths, 0.99, method="higher")) // _BINS))
    counts = np.bincount(np.clip((lengths - 1) // width, 0, _BINS - 1), minlength=_BINS)
    return {
        "of": unit,
        "sampled": len(lengths) if len(lengths) < total else None,
        "width": width,
        "counts": counts.tolist(),
        "mean": float(lengths.mean()),
        "deviation": float(lengths.std()),
        "median": float(np.median(lengths)),
        "longest": int(lengths.max()),
    }


def round_edges(values: NDArray[Any], marks: list[float], is_geometric: bool) -> list[float]:
    """Return the edges of 20 to 50 bins at round numbers, for nearly all values and the marks."""
    low, high = np.quantile(values, [0.001, 0.995]).tolist() if len(values) else (0, 1)
    low, high = min(low, 0), max([high, *(1.2 * mark for mark in marks)]) or 1
    if is_geometric:
        steps = [step * 10**power for power in range(1, 9) for step in (1, 1.5, 2, 3, 5, 7)]
        return [0, 2, 3, 5, 7, *map(int, steps[: np.searchsorted(steps, high) + 1])]
    power = 10 ** math.floor(math.log10((high - low) / 50))
    width = next(power * factor for factor in (1, 2, 5, 10) if 50 * power * factor >= high - low)
    numbers = range(math.floor(low / width), math.floor(high / width) + 2)
    return [float(f"{number * width:.6g}") for number in numbers]


def percentage(part: float, whole: float) -> str:
    return f"{part / max(whole, 1):.1%}"


def settings_table(values: dict[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    """Return nested settings as the rows of a table, with dotted names and without empty ones."""
    rows = []
    for name, value in values.items():
        if isinstance(value, dict) and value:
            rows += settings_table(value, f"{prefix}{name}.")
        elif value not in (None, {}, []):
            text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
            rows.append((prefix + name, f"{value:,}" if type(value) is int else text[:2000]))
    return rows
