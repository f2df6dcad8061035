"""Rows: fixed-length training examples, computed on demand."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError, require
from corpusmill._rows.framing import Framing
from corpusmill._rows.masking import IGNORED, Masker
from corpusmill._rows.order import row_at
from corpusmill._rows.plan import Plan
from corpusmill._rows.settings import RowSettings
from corpusmill._store.documents import Documents

Row = dict[str, NDArray[np.int64]]


def checked_index(index: int, length: int, what: str) -> int:
    index = operator.index(index)
    if not -length <= index < length:
        raise IndexError(f"There is no {what} {index}: there are {length:,}.")
    return index % length


class Rows:
    """A corpus as a map-style data set, in corpus order. Made by `Corpus.rows`.

    A row holds `input_ids`, `labels` (not shifted; -100 where there is no loss), `position_ids`
    (restarting with each piece of a document) and `attention_mask` (0 on padding).
    """

    def __init__(self, documents: Documents, settings: RowSettings) -> None:
        self._documents, self._settings = documents, settings
        self._framing = framing = Framing.of(documents.tokenizer, settings.objective)
        if settings.seq_len <= framing.overhead:
            raise CorpusmillError(
                f"A row of {settings.seq_len} tokens has no room for text beside the tokenizer's "
                f"{framing.overhead} special tokens. Raise seq_len."
            )
        self._masker = None
        if settings.objective == "mlm":
            self._masker = Masker(documents.tokenizer, settings.mask_probability)
        self._plan = Plan(documents, settings, framing)

    def __repr__(self) -> str:
        s = self._settings
        return f"<Rows: {len(self):,} of {s.seq_len} tokens, {s.objective}, {s.packing}, {s.split}>"

    def __len__(self) -> int:
        return len(self._plan)

    def __getitem__(self, index: int) -> Row:
        index = checked_index(index, len(self), "row")
        return self._row(index, "row", index)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def shuffled(self, count: int | None = None, *, start: int = 0) -> "ShuffledRows":
        """The training order from position `start`: `count` rows, by default one epoch's.

        Every epoch has its own order and masks, so `start` is all that resuming needs.
        """
        count = len(self) if count is None else count
        if min(count, start) < 0 or (count and not len(self)):
            raise CorpusmillError(f"{self!r} has no {count} rows to give from position {start}.")
        return ShuffledRows(self, start, count)

    def _at(self, position: int) -> Row:
        return self._row(row_at(position, len(self), self._settings.seed), "position", position)

    def _row(self, index: int, *mask_key: object) -> Row:
        size, framing = self._settings.seq_len, self._framing
        ids = np.full(size, self._documents.tokenizer.pad, np.int64)
        positions, is_text, at = np.zeros(size, np.int64), np.zeros(size, bool), 0
        pieces = self._plan.pieces(index)
        columns = (pieces[name].tolist() for name in ("start", "length", "head", "tail"))
        for start, length, head, tail in zip(*columns, strict=True):
            body = at + head[1] - head[0]
            end = body + length + tail[1] - tail[0]
            ids[at:body] = framing.head[head[0] : head[1]]
            ids[body : body + length] = self._documents.ids(start, length)
            ids[body + length : end] = framing.tail[tail[0] : tail[1]]
            is_text[body : body + length] = True
            positions[at:end] = np.arange(end - at)
            at = end
        if self._masker:
            labels = self._masker.mask(ids, is_text, "mask", self._settings.seed, *mask_key)
        else:
            labels = np.where(positions == 0, IGNORED, ids)
        attention = (np.arange(size) < at).astype(np.int64)
        return {
            "input_ids": ids,
            "labels": labels,
            "position_ids": positions,
            "attention_mask": attention,
        }

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """A batch of tensors in which packed documents do not attend to one another.

        It suits `transformers` models built like GPT-2 and Llama (causal) or BERT (masked).
        """
        torch = require("torch", "train", "Making batches")
        batch: dict[str, Any] = {
            name: torch.from_numpy(np.stack([row[name] for row in rows]))
            for name in ("input_ids", "labels", "position_ids")
        }
        if self._settings.objective == "causal":
            # The model finds the pieces from the positions, but only with no mask and no cache.
            return batch | {"use_cache": False}
        piece = (batch["position_ids"] == 0).cumsum(1)
        apart = piece[:, None, :, None] != piece[:, None, None, :]
        # Additive, since eager attention would add a boolean mask's ones and zeros as they are.
        return batch | {"attention_mask": apart * torch.finfo(torch.bfloat16).min}


class ShuffledRows:
    """Consecutive positions of the training order, as a map-style data set."""

    def __init__(self, rows: Rows, start: int, count: int) -> None:
        self._rows, self._start, self._count = rows, start, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        return self._rows._at(self._start + checked_index(index, self._count, "row"))

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(self._count))
