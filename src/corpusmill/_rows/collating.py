"""Rows to a batch of tensors in which packed documents stay apart."""

from collections.abc import Mapping, Sequence
from operator import is_, itemgetter
from typing import Any

import numpy as np

from corpusmill._base.errors import require


class Together(list[dict[str, Any]]):
    """Rows that are slices of a batch's arrays, so that collating them need copy nothing."""

    def __init__(self, ids: Any, labels: Any, positions: Any, attention: Any) -> None:
        self._arrays = {"input_ids": ids, "labels": labels, "position_ids": positions}
        self._slices = {name: list(array) for name, array in self._arrays.items()}
        super().__init__(
            [
                {"input_ids": a, "labels": b, "position_ids": c, "attention_mask": d}
                for a, b, c, d in zip(*self._slices.values(), attention, strict=True)
            ]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # a copy's rows are no slices

    def whole(self, name: str) -> Any:
        """None if someone has meanwhile taken out or replaced a row."""
        slices = self._slices[name]
        is_intact = len(self) == len(slices) and all(map(is_, map(itemgetter(name), self), slices))
        return self._arrays[name] if is_intact else None


def _stacked(rows: Sequence[Mapping[str, Any]], name: str) -> Any:
    whole = rows.whole(name) if isinstance(rows, Together) else None
    return np.stack([row[name] for row in rows]) if whole is None else whole


def same_piece(positions: Any) -> Any:
    piece = (positions == 0).cumsum(1)
    return piece[:, :, None] == piece[:, None, :]


def additive_mask(allowed: Any) -> Any:
    """Eager attention would add a boolean mask's ones and zeros as they are."""
    import torch

    return (~allowed)[:, None] * torch.finfo(torch.bfloat16).min


def collate(rows: Sequence[Mapping[str, Any]], is_masked: bool) -> dict[str, Any]:
    torch = require("torch", "train", "Making batches")
    is_pair = "input_ids" not in rows[0]
    names = list(rows[0]) if is_pair else ["input_ids", "labels", "position_ids"]
    batch = {name: torch.from_numpy(_stacked(rows, name)) for name in names}
    if "image_paths" in rows[0]:
        batch["image_paths"] = [row["image_paths"] for row in rows]
    if is_masked:
        return batch | {"attention_mask": additive_mask(same_piece(batch["position_ids"]))}
    # The model finds the pieces from the positions, but only with no mask and no cache.
    return batch if is_pair else batch | {"use_cache": False}
