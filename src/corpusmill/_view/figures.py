"""The histogram, the percentages and the tables of the summary page."""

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


def percentage(part: float, whole: float) -> str:
    return f"{part / max(whole, 1):.1%}"


def settings_table(values: dict[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    """Return nested settings as the rows of a table, with dotted names and without empty ones."""
    rows = []
    for name, value in values.items():
        if isinstance(value, dict) and value:
            rows += settings_table(value, f"{prefix}{name}.")
        elif value not in (None, {}, []):
            rows.append((prefix + name, f"{value:,}" if type(value) is int else str(value)[:2000]))
    return rows
