"""Rows: fixed-length training examples, computed on demand."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from corpusmill._base.errors import CorpusmillError
from corpusmill._rows.collating import collate
from corpusmill._rows.layout import layout_of, with_usual_choices
from corpusmill._rows.masking import IGNORED, Masker
from corpusmill._rows.order import WINDOW, Order
from corpusmill._rows.plain import PlainReader
from corpusmill._rows.settings import ExampleSettings, RowSettings
from corpusmill._rows.source import PackedRow, RowReader, RowSource
from corpusmill._store.documents import Documents

Row = dict[str, Any]
SIDES = ("chosen", "rejected")
_AHEAD = 8  # blocks' worth of positions
_STRIDE = 1024  # positions that other ranks or workers may take in between


def checked_index(index: int, length: int, what: str) -> int:
    index = operator.index(index)
    if not -length <= index < length:
        raise IndexError(f"There is no {what} {index}: there are {length:,}.")
    return index % length


class RowDataset:
    """A corpus's rows with Hugging Face's labels. Users see it through `corpusmill.Rows`."""

    def __init__(
        self,
        documents: Documents,
        settings: RowSettings,
        examples: ExampleSettings,
        needs_target: bool = False,
    ) -> None:
        self.settings = settings = with_usual_choices(documents, settings)
        layout = layout_of(documents, settings, examples, needs_target)
        self.masker = Masker(documents, settings) if settings.objective == "mlm" else None
        self.documents, self.source = documents, RowSource(documents, layout)
        self.sequences = 2 if documents.holds["pairs"] else 1
        self.is_plain = not (self.masker or layout.fim or documents.holds["marked"])
        self.added_tokens = layout.fim.added if layout.fim else ()
        self.vocab_size: int = documents.tokenizer.vocab_size + len(self.added_tokens)
        account = self.source.plan.account
        if not account.rows and account.documents and settings.split != "validation":
            why = ", ".join(f"{n.items:,} {reason}" for reason, n in account.left_out.items())
            raise CorpusmillError(
                f"No row of {documents.folder} has a target; left out: {why}. "
                f"{_next_step(account.left_out, sorted(documents.names.values()))}"
            )

    def __repr__(self) -> str:
        s = self.settings
        return f"<Rows: {len(self):,} of {s.seq_len} tokens, {s.objective}, {s.packing}, {s.split}>"

    def __len__(self) -> int:
        return len(self.source) // self.sequences

    def __getitem__(self, index: int) -> Row:
        return self._numbered(self.source.pack, checked_index(index, len(self), "row"))

    def __iter__(self) -> Iterator[Row]:
        return map(self.sequential_getter(), range(len(self)))

    def sequential_getter(self) -> Callable[[int], Row]:
        """`__getitem__` for many rows in order."""
        return partial(self._numbered, RowReader(self.source, 2).pack)

    def _numbered(self, lay: Callable[..., PackedRow], index: int) -> Row:
        return self.label(self.pack_with(lay, index, "row", index), "row", index)

    @property
    def account(self) -> dict[str, Any]:
        """Where the documents' tokens went. docs/rows.md explains each count."""
        account = self.source.plan.account
        padding = account.rows * self.settings.seq_len - account.filled
        return msgspec.to_builtins(account) | {"rows": len(self), "padding": padding}  # type: ignore[no-any-return]

    def shuffled(self, count: int | None = None, *, start: int = 0) -> "ShuffledRows":
        """The training order from position `start`: `count` rows, by default one epoch's.

        Every epoch has its own order and masks, so `start` is all that resuming needs.
        """
        count = len(self) if count is None else count
        if min(count, start) < 0 or (count and not len(self)):
            raise CorpusmillError(f"{self!r} has no {count} rows to give from position {start}.")
        return ShuffledRows(self, start, count)

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """A batch of tensors in which packed documents do not attend to one another.

        It suits `transformers` models built like GPT-2 and Llama (causal) or BERT (masked).
        """
        return collate(rows, self.masker is not None)

    def pack(self, index: int) -> list[PackedRow]:
        """Return a row's sequences before labelling. Its key for `label` is ("row", index)."""
        return self.pack_with(self.source.pack, index, "row", index)

    def pack_at(self, position: int) -> list[PackedRow]:
        """Do the same for a position of the training order, whose key is ("position", position)."""
        return self.pack_with(self.source.pack, self.order.row_at(position), "position", position)

    def pack_with(
        self, pack: Callable[..., PackedRow], index: int, *key: object
    ) -> list[PackedRow]:
        first, seed = index * self.sequences, self.settings.seed
        return [pack(first + side, seed, *key) for side in range(self.sequences)]

    @property
    def order(self) -> Order:
        return Order(len(self), max(1, self.source.block // self.sequences), self.settings.seed)

    def label(self, sequences: list[PackedRow], *key: object) -> Row:
        if len(sequences) > 1:
            sides = zip(SIDES, sequences, strict=True)
            return {f"{s}_{k}": v for s, laid in sides for k, v in self.label([laid]).items()}
        laid = sequences[0]
        ids, positions = laid.ids.copy(), np.zeros(len(laid.ids), np.int64)
        attention = positions.copy()
        for _, start, stop, _ in laid.pieces:
            positions[start:stop], attention[start:stop] = np.arange(stop - start), 1
        if self.masker:
            is_text = (laid.places >= 0) & (laid.weights != 0)
            labels = self.masker.mask(ids, is_text, "mask", self.settings.seed, *key)
        else:
            labels = np.where((positions == 0) | (laid.weights == 0), IGNORED, ids)
        row: Row = {
            "input_ids": ids,
            "labels": labels,
            "position_ids": positions,
            "attention_mask": attention,
        }
        if self.documents.holds["images"]:
            row["image_paths"] = [image.path for image in laid.images]
        return row


def _next_step(left_out: Mapping[str, object], names: list[str]) -> str:
    if "too-long" in left_out:
        return "Raise --seq-len, or choose what to cut with --too-long and --cut-field."
    if "too-short" in left_out:
        return "Lower --min-tokens."
    return f"Prepare it with --train-on one of its fields or roles: {', '.join(names[:20])}."


class ShuffledRows:
    """Consecutive positions of the training order, as a map-style data set."""

    def __init__(self, rows: RowDataset, start: int, count: int) -> None:
        self._rows, self._start, self._count = rows, start, count
        self._order = rows.order
        held = WINDOW * rows.sequences  # a window's blocks, so that each is read once
        self._reader = (
            PlainReader(rows.source, held) if rows.is_plain else RowReader(rows.source, held)
        )
        self._near = range(0)  # positions
        self._near_rows: list[int] = []
        self._streak = self._expected = 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        return self._all_at([self._start + checked_index(index, self._count, "row")])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        """A `DataLoader` asks for a batch at once."""
        if len(indices) and not 0 <= min(indices) <= max(indices) < self._count:
            indices = [checked_index(index, self._count, "row") for index in indices]
        return self._all_at([self._start + index for index in map(operator.index, indices)])

    def _all_at(self, positions: list[int]) -> list[Row]:
        rows, reader, numbers = self._rows, self._reader, self._rows_at(positions)
        if isinstance(reader, PlainReader):
            return reader.rows(numbers) if positions else []
        keys = (("position", position) for position in positions)
        return [
            rows.label(rows.pack_with(reader.pack, row, *key), *key)
            for row, key in zip(numbers, keys, strict=True)
        ]

    def _rows_at(self, positions: list[int]) -> Iterator[int]:
        for position in positions:
            if position not in self._near:
                self._come_to(position)
            yield self._near_rows[position - self._near.start]

    def _come_to(self, position: int) -> None:
        """The longer the positions have come in order, the further ahead their blocks are read."""
        furthest = _AHEAD * self._order.block
        is_next = self._near and 0 <= position - self._near.stop < max(furthest, _STRIDE)
        self._streak = min(8 * self._streak, furthest) if is_next else 1
        self._near_rows = self._order.rows_from(position)[: -(-self._streak // 2)].tolist()
        self._near = range(position, position + len(self._near_rows))
        at = max(self._expected, position) if is_next else position + 1
        while at < (stop := min(position + 2 * self._streak - 1, self._start + self._count)):
            coming = self._order.rows_from(at)[: stop - at]
            self._reader.expect(coming * self._rows.sequences)
            at += len(coming)
        self._expected = at

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(self._count))
