"""The text of HDF5 rows as the search reads it: with masks undone, and without padding or frames.

A packed text runs on in the next row, so the rows' tokens are put end to end.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import offsets
from corpusmill._store.table import Bools
from corpusmill._view.hdf5_rows import Array, RowDecoder
from corpusmill._view.search import Stretch


class RowTexts(NamedTuple):
    """Some rows, each with all its sequences side by side."""

    ids: Array
    is_text: Bools
    side_starts: list[int]  # Each sequence starts in this column.
    last_labels: Array  # A causal row's last label is among no inputs, or -1 stands here.

    def place(self, row: int, token: int, size: int) -> dict[str, int]:
        """Tell where some of a row's tokens of text are drawn."""
        columns = np.flatnonzero(self.is_text[row])
        first, last = columns[np.minimum([token, token + size - 1], len(columns) - 1)].tolist()
        side = sum(start <= first for start in self.side_starts) - 1
        start = self.side_starts[side]
        return {"side": side, "token": first - start, "until": last - start}


def read_rows(file: Any, rows: slice, decoder: RowDecoder) -> RowTexts:
    data = file["data"][rows]
    sides, last_labels = [data[:, 0]], np.full(len(data), -1)
    is_text = np.ones(data[:, 0].shape, bool)
    if "labels" in file and data.shape[1] in (2, 4):
        labels = np.array([decoder.masked_labels(x, data.shape[-1]) for x in file["labels"][rows]])
        sides = [np.where(labels >= 0, labels, data[:, 0])]
        assert decoder.texts
        frames = decoder.texts.special - {decoder.texts.info.roles.get("unk")}
        is_text = (data[:, 1] != 0) & ~np.isin(sides[0], list(frames))
    elif data.shape[1] == 6:
        sides.append(data[:, 3])
    elif "context_data" in file:
        sides += list(file["context_data"][rows][:, 0].swapaxes(0, 1))
    elif decoder.is_causal(data.shape[1]):
        last_labels = np.where(data[:, 2, -1] == decoder.pad_id, -1, data[:, 2, -1])
    ids = np.concatenate(sides, axis=1)
    if len(sides) > 1:
        is_text = np.ones(ids.shape, bool)
    side_starts = [0, *accumulate(side.shape[1] for side in sides[:-1])]
    return RowTexts(ids, is_text, side_starts, last_labels)


def joined(rows: RowTexts, following: RowTexts | None) -> Stretch:
    """The items are `rows`, and a match may run on into those that follow."""
    parts = [rows, following] if following else [rows]
    first_ids = np.concatenate([part.ids[:, 0] for part in parts])
    next_ids = np.split(np.append(first_ids[1:], -1), [len(rows.ids)])
    streams: list[NDArray[Any]] = []
    sizes = []
    for part, next_id in zip(parts, next_ids, strict=False):
        # Some writers start the next row with the last label, and others after it.
        has_own_label = (part.last_labels >= 0) & (part.last_labels != next_id)
        is_text = np.column_stack([part.is_text, has_own_label])
        streams.append(np.column_stack([part.ids, part.last_labels])[is_text])
        sizes.append(is_text.sum(axis=1))
    return Stretch(np.concatenate(streams), offsets(sizes[0]), runs_on=True)
