"""Turning rows into the keyword arguments of one particular model, for `rows.collate`."""

from typing import Any

import torch

from corpusmill._base.errors import CorpusmillError
from corpusmill._model.families import Batch, family_of


def inputs_for(model: Any, rows: Batch, is_masked: bool) -> dict[str, Any]:
    """Take a model or its configuration. Refuse rows whose documents it would not keep apart."""
    config = getattr(model, "config", model)
    if not hasattr(config, "model_type"):
        raise CorpusmillError(
            f"`model` is a transformers model or its configuration, not {model!r:.60}."
        )
    family, name = family_of(config), config.model_type
    if family.is_masked != is_masked:
        raise CorpusmillError(
            f'A {name} needs rows with objective="{family.default_objective}". Make those.'
        )
    is_text = rows["attention_mask"].bool()
    is_later_start = (is_text & (rows["position_ids"] == 0))[:, 1:]
    if is_later_start.any() and not family.keeps_documents_apart:
        raise CorpusmillError(
            f'A {name} cannot keep packed documents apart. Make rows with packing="none".'
        )
    if gap := family.gap(config):
        texts_before = is_text.cumsum(1)[:, :-1]
        up_to_gap = torch.nn.functional.pad(texts_before, (gap, 0))[:, :-gap]
        if (is_later_start & (texts_before > up_to_gap)).any():
            raise CorpusmillError(
                f"This {name} needs padding between packed documents. Make rows with gap={gap}."
            )
    dtype = getattr(model, "dtype", None) or torch.float32
    return family.inputs(rows, config, dtype) | {"labels": rows["labels"]}
