"""Rows with labels, as data sets: in corpus order (`RowDataset`) and in training order."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from corpusmill._base.errors import CorpusmillError
from corpusmill._rows.account import TOO_LONG
from corpusmill._rows.collating import collate
from corpusmill._rows.layout import layout_of, with_usual_choices
from corpusmill._rows.masking import IGNORED, Masker
from corpusmill._rows.order import WINDOW, Order
from corpusmill._rows.plain import PlainReader
from corpusmill._rows.settings import DocumentSettings, RowSettings
from corpusmill._rows.source import PackedRow, RowReader, RowSource
from corpusmill._store.documents import Documents

Row = dict[str, Any]
SIDES = ("chosen", "rejected")  # A preference pair has its two sequences in this order.

_MAX_LOOKAHEAD_BLOCKS = 8  # The lookahead grows to as many positions as these blocks have rows.
_MAX_STRIDE = 1024  # Other ranks or workers may take this many positions between two of ours.


def checked_index(index: int, length: int, what: str) -> int:
    """Check an index as a list would, and count a negative one from the end."""
    index = operator.index(index)
    if not -length <= index < length:
        raise IndexError(f"There is no {what} {index}: there are {length:,}.")
    return index % length


class RowDataset:
    """A corpus's rows with Hugging Face's labels. Users see it through `corpusmill.Rows`.

    A row is made in two steps: it is packed, and then labelled. The steps are public because `show`
    and the viewer also need the packed row, which knows where each token came from.

    Both steps take a key, which decides with the seed all that is random: the masks, and the split
    points of fill-in-the-middle. The key is ("row", index) in corpus order, where a row never
    changes, and ("position", position) in the training order, where it differs in every epoch:

        rows[7]              ==  rows.label(rows.pack(7), "row", 7)
        rows.shuffled()[7]   ==  rows.label(rows.pack_at(7), "position", 7)
    """

    def __init__(
        self,
        documents: Documents,
        settings: RowSettings,
        per_document: DocumentSettings,
        needs_target: bool = False,
        careful_cuts: bool = True,
    ) -> None:
        """With `needs_target`, rows with nothing to train on are left out even in plain text.

        `careful_cuts` is as in a run's recipe.
        """
        self.documents = documents
        self.settings = with_usual_choices(documents, settings)
        layout = layout_of(documents, self.settings, per_document, needs_target, careful_cuts)
        self.masker = Masker(documents, self.settings) if self.settings.objective == "mlm" else None
        self.source = RowSource(documents, layout)
        # A row has this many sequences, each of which is a packed row of `source`. So row i of
        # preference pairs is made of the packed rows 2i (chosen) and 2i + 1 (rejected).
        self.sequences = 2 if documents.holds["pairs"] else 1
        # `PlainReader` can make such rows faster.
        self.is_plain = not (self.masker or layout.fim or documents.holds["marked"])
        self.added_tokens = layout.fim.added if layout.fim else ()
        self.vocab_size: int = documents.tokenizer.vocab_size + len(self.added_tokens)
        self._refuse_if_all_left_out()

    def _refuse_if_all_left_out(self) -> None:
        account = self.source.plan.account
        if account.rows or not account.documents or self.settings.split == "validation":
            return
        counts = ", ".join(f"{n.items:,} {reason}" for reason, n in account.left_out.items())
        raise CorpusmillError(
            f"No row of {self.documents.folder} has a target; left out: {counts}. {self._advice()}"
        )

    def _advice(self) -> str:
        left_out = self.source.plan.account.left_out
        if left_out.keys() & TOO_LONG:
            return "Raise --seq-len, or choose what to cut with --too-long and --cut-field."
        for rule in self.source.layout.subset.filters:
            if rule.reason.name in left_out and rule.reason.advice:
                return rule.reason.advice
        names = sorted(self.documents.names.values())
        return f"Prepare it with --train-on one of its fields or roles: {', '.join(names[:20])}."

    def __repr__(self) -> str:
        s = self.settings
        return f"<Rows: {len(self):,} of {s.seq_len} tokens, {s.objective}, {s.packing}, {s.split}>"

    def __len__(self) -> int:
        return len(self.source) // self.sequences

    def __getitem__(self, index: int) -> Row:
        return self._row(self.source.pack, checked_index(index, len(self), "row"))

    def __iter__(self) -> Iterator[Row]:
        return map(self.sequential_getter(), range(len(self)))

    def sequential_getter(self) -> Callable[[int], Row]:
        """Return a function like `__getitem__` that is faster when rows are taken in order."""
        return partial(self._row, RowReader(self.source, blocks=2).pack)

    def _row(self, pack: Callable[..., PackedRow], index: int) -> Row:
        return self.label(self.pack_with(pack, index, "row", index), "row", index)

    @property
    def account(self) -> dict[str, Any]:
        """Where the documents' tokens went. docs/recipes.md explains each count."""
        account = self.source.plan.account
        counts: dict[str, Any] = msgspec.to_builtins(account)
        padding = account.rows * self.settings.seq_len - account.filled
        return counts | {"rows": len(self), "padding": padding}

    @property
    def order(self) -> Order:
        """The training order of these rows."""
        return Order(len(self), max(1, self.source.block // self.sequences), self.settings.seed)

    def shuffled(self, count: int | None = None, *, start: int = 0) -> "ShuffledRows":
        """Return `count` rows of the training order from position `start`, by default one epoch."""
        count = len(self) if count is None else count
        if min(count, start) < 0 or (count and not len(self)):
            raise CorpusmillError(f"{self!r} has no {count} rows to give from position {start}.")
        return ShuffledRows(self, start, count)

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Make a batch of tensors in which packed documents do not attend to one another."""
        return collate(rows, is_masked=self.masker is not None)

    def pack(self, index: int) -> list[PackedRow]:
        """Return the sequences of a row in corpus order, packed with the key ("row", index)."""
        return self.pack_with(self.source.pack, index, "row", index)

    def pack_at(self, position: int) -> list[PackedRow]:
        """Return the sequences at a position of the training order, with that position's key."""
        return self.pack_with(self.source.pack, self.order.row_at(position), "position", position)

    def pack_with(
        self, pack: Callable[..., PackedRow], index: int, *key: object
    ) -> list[PackedRow]:
        """Return a row's sequences under any key.

        `pack` is `RowSource.pack`, or the `pack` of a `RowReader` if many rows are wanted.
        """
        first = index * self.sequences
        return [pack(first + side, self.settings.seed, *key) for side in range(self.sequences)]

    def label(self, sequences: list[PackedRow], *key: object) -> Row:
        """Turn packed sequences into the arrays that a model takes, and leave them unchanged.

        One sequence gives `input_ids` and so on. The two of a pair give `chosen_input_ids`,
        `rejected_input_ids` and so on. `key` decides the masks, and matters only under mlm.
        """
        if len(sequences) == 1:
            return self._label_sequence(sequences[0], key)
        return {
            f"{side}_{name}": array
            for side, packed in zip(SIDES, sequences, strict=True)
            for name, array in self._label_sequence(packed, key).items()
        }

    def _label_sequence(self, packed: PackedRow, key: tuple[object, ...]) -> Row:
        ids = packed.ids.copy()
        positions = np.zeros(len(ids), np.int64)
        attention = np.zeros(len(ids), np.int64)
        for _, start, stop, _ in packed.pieces:
            positions[start:stop] = np.arange(stop - start)
            attention[start:stop] = 1
        if self.masker:
            is_text = (packed.places >= 0) & (packed.weights != 0)
            labels = self.masker.mask(ids, is_text, "mask", self.settings.seed, *key)
        else:
            # A piece's first token would be predicted from the end of another document.
            labels = np.where((positions == 0) | (packed.weights == 0), IGNORED, ids)
        row: Row = {
            "input_ids": ids,
            "labels": labels,
            "position_ids": positions,
            "attention_mask": attention,
        }
        if self.documents.holds["images"]:
            row["image_paths"] = [image.path for image in packed.images]
        return row


class ShuffledRows:
    """Consecutive positions of the training order, as a map-style data set.

    Any position can be asked for. The longer they come in order, the further ahead their row blocks
    are read, so that training never waits for a slow drive and a single look reads little.
    """

    def __init__(self, rows: RowDataset, start: int, count: int) -> None:
        self._rows = rows
        self._start = start
        self._count = count
        self._order = rows.order
        blocks = WINDOW * rows.sequences  # With room for a whole window, each block is read once.
        reader = PlainReader if rows.is_plain else RowReader
        self._reader = reader(rows.source, blocks)
        # The row numbers at these positions have been looked up already.
        self._known_positions = range(0)
        self._known_rows: list[int] = []
        self._lookahead = 0  # It counts positions.
        self._announced_until = 0  # The reader has been told to expect the positions before this.

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        return self._read([self._start + checked_index(index, self._count, "row")])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        """Return a whole batch at once. A `DataLoader` prefers this to `__getitem__`."""
        if len(indices) and not 0 <= min(indices) <= max(indices) < self._count:
            indices = [checked_index(index, self._count, "row") for index in indices]
        return self._read([self._start + index for index in map(operator.index, indices)])

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(self._count))

    def _read(self, positions: list[int]) -> list[Row]:
        numbers = self._rows_at(positions)
        if isinstance(self._reader, PlainReader):
            return self._reader.rows(numbers) if positions else []
        rows = []
        for number, position in zip(numbers, positions, strict=True):
            sequences = self._rows.pack_with(self._reader.pack, number, "position", position)
            rows.append(self._rows.label(sequences, "position", position))
        return rows

    def _rows_at(self, positions: list[int]) -> Iterator[int]:
        for position in positions:
            if position not in self._known_positions:
                self._move_to(position)
            yield self._known_rows[position - self._known_positions.start]

    def _move_to(self, position: int) -> None:
        """Look up the rows for the next half lookahead, and announce those of two lookaheads."""
        max_lookahead = _MAX_LOOKAHEAD_BLOCKS * self._order.block
        skipped = position - self._known_positions.stop
        if self._known_positions and 0 <= skipped < max(max_lookahead, _MAX_STRIDE):
            self._lookahead = min(8 * self._lookahead, max_lookahead)
            self._announced_until = max(self._announced_until, position)
        else:  # The caller has jumped, and may want only this row.
            self._lookahead = 1
            self._announced_until = position + 1

        self._known_rows = self._order.rows_from(position)[: (self._lookahead + 1) // 2].tolist()
        self._known_positions = range(position, position + len(self._known_rows))

        stop = min(position + 2 * self._lookahead - 1, self._start + self._count)
        while self._announced_until < stop:
            coming = self._order.rows_from(self._announced_until)[: stop - self._announced_until]
            self._reader.expect(coming * self._rows.sequences)
            self._announced_until += len(coming)
