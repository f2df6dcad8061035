"""A rank's rows of a step, cut into the passes that a device computes."""

import math
from collections.abc import Iterator

import torch
from torch.nn import functional

from corpusmill._rows.masking import IGNORED
from corpusmill._train.families import Batch, Family
from corpusmill._train.loss import targets_of
from corpusmill._train.recipe import Recipe


def rows_at(batch: Batch, rows: range, least: int = 1) -> Batch:
    """Those that exist. If they are fewer than `least`, rows without targets make up for it."""
    part = {name: tensor[rows.start : rows.stop] for name, tensor in batch.items()}
    if (lacking := least - len(part["labels"])) <= 0:
        return part
    filler = {name: tensor[:1].expand(lacking, -1) for name, tensor in batch.items()}
    filler["labels"] = torch.full_like(filler["labels"], IGNORED)
    return {name: torch.cat([part[name], filler[name]]) for name in part}


def of_one_shape(part: Batch, family: Family, recipe: Recipe) -> Iterator[Batch]:
    """With `places` and `targets` found here on the host, and always as many of them.

    Masking whole words can overshoot the room; the rows then pass again for the other targets.
    """
    targets = targets_of(part["labels"], family).flatten()
    room = len(targets)
    if family.objective == "mlm":
        a_row = math.ceil(recipe.mask_probability * recipe.seq_len) + 1
        room = min(room, len(part["labels"]) * a_row)
    for places in (targets != IGNORED).nonzero().squeeze(1).split(room):  # type: ignore[no-untyped-call]
        spare = (0, room - len(places))
        yield part | {
            "places": functional.pad(places, spare),
            "targets": functional.pad(targets[places], spare, value=IGNORED),
        }
