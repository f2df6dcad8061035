"""Turning rows into a batch of tensors in which packed documents do not attend to one another."""

from collections.abc import Mapping, Sequence
from operator import is_, itemgetter
from typing import Any

import numpy as np

from corpusmill._base.errors import require


class StackedRows(list[dict[str, Any]]):
    """A list of rows that are views into a batch's arrays, so that collating copies nothing."""

    def __init__(self, ids: Any, labels: Any, positions: Any, attention: Any) -> None:
        self._arrays = {"input_ids": ids, "labels": labels, "position_ids": positions}
        self._views = {name: list(array) for name, array in self._arrays.items()}
        super().__init__(
            [
                {"input_ids": a, "labels": b, "position_ids": c, "attention_mask": d}
                for a, b, c, d in zip(*self._views.values(), attention, strict=True)
            ]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as a plain list, since the copied rows are no longer views."""
        return list, (list(self),)

    def stacked(self, name: str) -> Any:
        """Return the batch's array, or None if a caller has since removed or replaced a view."""
        views = self._views.get(name, ())
        current = map(itemgetter(name), self)
        is_intact = len(self) == len(views) and all(map(is_, current, views))
        return self._arrays[name] if is_intact else None


def collate(rows: Sequence[Mapping[str, Any]], is_masked: bool) -> dict[str, Any]:
    """Make the keyword arguments of a `transformers` model, which is masked or else causal."""
    is_pair = "input_ids" not in rows[0]
    batch = _tensors(rows, list(rows[0]) if is_pair else ["input_ids", "labels", "position_ids"])
    if is_masked:
        batch["attention_mask"] = additive_mask(same_piece(batch["position_ids"]))
    elif not is_pair:
        # A causal model finds the pieces from the positions, but only with no mask and no cache.
        batch["use_cache"] = False
    return batch


def stack_all(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Stack the rows as they are, with their masks of padding."""
    return _tensors(rows, ["input_ids", "labels", "position_ids", "attention_mask"])


def _tensors(rows: Sequence[Mapping[str, Any]], names: list[str]) -> dict[str, Any]:
    torch = require("torch", "train", "Making batches")
    batch = {name: torch.from_numpy(_stack(rows, name)) for name in names}
    if "image_paths" in rows[0]:
        batch["image_paths"] = [row["image_paths"] for row in rows]
    return batch


def _stack(rows: Sequence[Mapping[str, Any]], name: str) -> Any:
    array = rows.stacked(name) if isinstance(rows, StackedRows) else None
    return np.stack([row[name] for row in rows]) if array is None else array


def same_piece(positions: Any) -> Any:
    """Return booleans of the shape (row, query, key) that tell if two tokens share a piece."""
    piece = (positions == 0).cumsum(1)
    return piece[:, :, None] == piece[:, None, :]


def additive_mask(allowed: Any, dtype: Any = None) -> Any:
    """Turn booleans from `same_piece` into a mask that is added to the scores of every head.

    Eager attention would add a boolean mask's ones and zeros as they are, and so hide nothing.
    """
    import torch

    # An fp32 mask may be cast to bf16, and must stay finite there.
    lowest = torch.finfo(torch.float16 if dtype == torch.float16 else torch.bfloat16).min
    return (~allowed)[:, None].to(dtype or torch.float32) * lowest
