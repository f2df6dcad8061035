"""Rows: fixed-length training examples, computed on demand."""

import operator
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError, require
from corpusmill._rows.framing import Framing
from corpusmill._rows.masking import IGNORED, Masker
from corpusmill._rows.order import WINDOW, Order, block_rows
from corpusmill._rows.plan import Block, Plan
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
            self._masker = Masker(documents, settings)
        self._plan = Plan(documents, settings, framing)

    def __repr__(self) -> str:
        s = self._settings
        return f"<Rows: {len(self):,} of {s.seq_len} tokens, {s.objective}, {s.packing}, {s.split}>"

    def __len__(self) -> int:
        return len(self._plan)

    def __getitem__(self, index: int) -> Row:
        index = checked_index(index, len(self), "row")
        return self._row(index, Block(self._documents, self._plan, index, 1), "row", index)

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

    def _row(self, index: int, block: Block, *mask_key: object) -> Row:
        size, framing = self._settings.seq_len, self._framing
        ids = np.full(size, self._documents.tokenizer.pad, np.int64)
        positions, attention = np.zeros(size, np.int64), np.zeros(size, np.int64)
        is_text, at = np.zeros(size, bool), 0
        for tokens, head, tail in block.pieces_of(index):
            body = at + head[1] - head[0]
            end = body + len(tokens) + tail[1] - tail[0]
            ids[at:body] = framing.head[head[0] : head[1]]
            ids[body : body + len(tokens)] = tokens
            ids[body + len(tokens) : end] = framing.tail[tail[0] : tail[1]]
            is_text[body : body + len(tokens)] = True
            positions[at:end], attention[at:end] = np.arange(end - at), 1
            at = end + self._settings.gap
        if self._masker:
            labels = self._masker.mask(ids, is_text, "mask", self._settings.seed, *mask_key)
        else:
            labels = np.where(positions == 0, IGNORED, ids)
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
        settings = rows._settings
        self._order = Order(len(rows), block_rows(settings.seq_len), settings.seed)
        self._blocks: OrderedDict[int, Block] = OrderedDict()  # a window's, each read once

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        rows, size = self._rows, self._order.block
        position = self._start + checked_index(index, self._count, "row")
        row = self._order.row_at(position)
        first = row - row % size
        block = self._blocks.pop(first, None) or Block(rows._documents, rows._plan, first, size)
        self._blocks[first] = block
        if len(self._blocks) > WINDOW:
            self._blocks.popitem(last=False)
        return rows._row(row, block, "position", position)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(self._count))
