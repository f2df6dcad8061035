"""Rows to a batch of tensors in which packed documents stay apart."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from corpusmill._base.errors import require


def same_piece(positions: Any) -> Any:
    piece = (positions == 0).cumsum(1)
    return piece[:, :, None] == piece[:, None, :]


def additive(allowed: Any) -> Any:
    """Eager attention would add a boolean mask's ones and zeros as they are."""
    import torch

    return (~allowed)[:, None] * torch.finfo(torch.bfloat16).min


def collate(rows: Sequence[Mapping[str, Any]], is_masked: bool) -> dict[str, Any]:
    torch = require("torch", "train", "Making batches")
    is_pair = "input_ids" not in rows[0]
    names = list(rows[0]) if is_pair else ["input_ids", "labels", "position_ids"]
    batch = {name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in names}
    if "image_paths" in rows[0]:
        batch["image_paths"] = [row["image_paths"] for row in rows]
    if is_masked:
        return batch | {"attention_mask": additive(same_piece(batch["position_ids"]))}
    # The model finds the pieces from the positions, but only with no mask and no cache.
    return batch if is_pair else batch | {"use_cache": False}
