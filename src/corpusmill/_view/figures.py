"""The figures of the summary page."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_BINS = 20


def histogram(lengths: NDArray[Any], of: str, total: int) -> dict[str, Any]:
    """The last bin also takes the longest hundredth, which would flatten the rest."""
    width = max(1, -(-int(np.quantile(lengths, 0.99, method="higher")) // _BINS))
    counts = np.bincount(np.clip((lengths - 1) // width, 0, _BINS - 1), minlength=_BINS)
    return {
        "of": of,
        "sampled": len(lengths) if len(lengths) < total else None,
        "width": width,
        "counts": counts.tolist(),
        "mean": float(lengths.mean()),
        "deviation": float(lengths.std()),
        "median": float(np.median(lengths)),
        "longest": int(lengths.max()),
    }


def share(part: float, whole: float) -> str:
    return f"{part / max(whole, 1):.1%}"


def flattened(values: dict[str, Any], prefix: str = "") -> list[tuple[str, str]]:
    """Nested settings as rows of a table."""
    rows = []
    for name, value in values.items():
        if isinstance(value, dict) and value:
            rows += flattened(value, f"{prefix}{name}.")
        elif value not in (None, {}, []):
            rows.append((prefix + name, f"{value:,}" if type(value) is int else str(value)[:2000]))
    return rows
