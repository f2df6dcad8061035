"""The stored tokens of consecutive rows, fetched together, and a row laid out from them.

A corpus under one layout: its laid rows by number, read a block at a time.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._base.prefetch import Prefetcher
from corpusmill._rows.layout import Layout
from corpusmill._rows.order import block_rows
from corpusmill._rows.plan import RowPlan
from corpusmill._rows.planning import FLAG_BITS, IS_FIM, JOINED, PIECE
from corpusmill._store.documents import Documents
from corpusmill._store.table import DocumentTable
from corpusmill._tokenize.spans import IMAGE


class Placement(NamedTuple):
    """A piece or an image, and where it lies in its row."""

    document: int
    start: int
    stop: int
    path: str = ""


@dataclass
class PackedRow:
    """A row before any convention of labels."""

    ids: Ints
    weights: Ints  # of the loss on each token itself
    places: Ints  # of each token in the corpus's stream; negative for one that the row adds
    pieces: list[Placement]
    table: DocumentTable | None  # of its documents, where the corpus has marks
    images: list[Placement]

    @property
    def size(self) -> int:
        return self.pieces[-1].stop

    @cached_property
    def mark_indices(self) -> Ints:
        assert self.table is not None
        return np.searchsorted(self.table.mark_ends, self.places, "right")

    def marked(self, column: str, otherwise: Any = 0) -> NDArray[Any]:
        """A column of each stored token's mark."""
        assert self.table is not None
        return np.where(self.places >= 0, self.table.marks[column][self.mark_indices], otherwise)


class RowBlock:
    def __init__(
        self, documents: Documents, layout: Layout, plan: RowPlan, first: int, count: int
    ) -> None:
        self._documents, self._layout, self._first = documents, layout, first
        pieces, self._borders = plan.pieces(first, min(first + count, len(plan)))
        lengths = pieces["length"]
        self._tokens = np.concatenate(documents.gather(pieces["start"], lengths))
        columns = (pieces[name] for name in PIECE.names or ())
        self._numbers = np.column_stack([np.cumsum(lengths) - lengths, *columns])
        self._table, self._has_weights = None, False
        if documents.holds["marked"]:
            self._table = documents.table_around(pieces["source"] >> FLAG_BITS)
            self._has_weights = bool((self._table.marks["weight"] != 1).any())

    def _pieces(self, row: int) -> list[list[int]]:
        """Each one's place among the tokens, and its fields in the plan."""
        at = row - self._first
        return self._numbers[self._borders[at] : self._borders[at + 1]].tolist()  # type: ignore[no-any-return]

    def pack(self, row: int, pad: int, *key: object) -> PackedRow:
        """`key` decides what is drawn at random."""
        layout, size = self._layout, self._layout.seq_len
        ids, places = np.full(size, pad, np.int64), np.full(size, -1, np.int64)
        weights = np.zeros(size, np.int64)
        placed: list[Placement] = []
        at = 0
        for first, start, source, length, *frame in self._pieces(row):
            head, tail = frame[:2], frame[2:]
            begins = at = at + layout.gap * bool(placed and not source & JOINED)
            if head[1]:
                ids[at : at + head[1] - head[0]] = layout.framing.head[head[0] : head[1]]
                at += head[1] - head[0]
            tokens, stream = self._tokens[first : first + length], np.arange(start, start + length)
            if source & IS_FIM and layout.fim:
                stream = layout.fim.rearrange(stream, *key, len(placed))
                markers = layout.fim.markers[::-1]
                tokens = np.concatenate([tokens, markers])[
                    np.where(stream < 0, stream, stream - start)
                ]
            body, at = at, at + len(tokens)
            ids[body:at], places[body:at] = tokens, stream
            if tail[1]:
                ids[at : at + tail[1] - tail[0]] = layout.framing.tail[tail[0] : tail[1]]
                at += tail[1] - tail[0]
            weights[body:at] = 1
            begins = placed.pop().start if source & JOINED else begins
            placed.append(Placement(source >> FLAG_BITS, begins, at))
        laid = PackedRow(ids, weights, places, placed, self._table, [])
        if self._has_weights:
            laid.weights = laid.marked("weight", weights)
        if self._table is not None and self._documents.holds["images"]:
            laid.images = list(self._images(laid, self._table))
        return laid

    def _images(self, laid: PackedRow, table: DocumentTable) -> Iterator[Placement]:
        places = np.flatnonzero(laid.marked("flags") & IMAGE)
        marks = laid.mark_indices[places]
        for at in np.flatnonzero(np.diff(marks, prepend=-1)):
            start, mark = int(places[at]), marks[at]
            index = np.searchsorted(table.first_marks, mark, "right") - 1
            earlier = np.count_nonzero(
                table.marks["flags"][table.first_marks[index] : mark] & IMAGE
            )
            document, stop = int(table.numbers[index]), start + int(table.marks["length"][mark])
            yield Placement(document, start, stop, self._documents.note(document).images[earlier])


B = TypeVar("B")


class RowSource:
    def __init__(self, documents: Documents, layout: Layout, pad: int | None = None) -> None:
        self.documents, self.layout = documents, layout
        self.pad = documents.tokenizer.pad if pad is None else pad
        self.plan = RowPlan(documents, layout)
        self.block = block_rows(layout.seq_len)

    def __len__(self) -> int:
        return len(self.plan)

    def fetch(self, first: int, count: int) -> RowBlock:
        return RowBlock(self.documents, self.layout, self.plan, first, count)

    def pack(self, row: int, *key: object) -> PackedRow:
        """One row, with no more read than it needs."""
        return self.fetch(row, 1).pack(row, self.pad, *key)


class BlockCache(Generic[B]):
    """For many rows. It keeps the blocks that it read last."""

    def __init__(self, sheet: RowSource, most: int, fetch: Callable[[int], B]) -> None:
        self._sheet, self._most = sheet, most
        self._blocks: OrderedDict[int, B] = OrderedDict()
        self._ahead = Prefetcher(fetch, most)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._sheet, self._most)  # a DataLoader worker starts with an empty one

    def expect(self, rows: NDArray[np.int64]) -> None:
        firsts = dict.fromkeys((rows - rows % self._sheet.block).tolist())
        self._ahead.expect(first for first in firsts if first not in self._blocks)

    def block_of(self, row: int) -> B:
        first = row - row % self._sheet.block
        if (block := self._blocks.get(first)) is not None:
            self._blocks.move_to_end(first)
            return block
        if len(self._blocks) >= self._most:
            self._blocks.popitem(last=False)
        block = self._blocks[first] = self._ahead.take(first)
        return block


class RowReader(BlockCache[RowBlock]):
    def __init__(self, sheet: RowSource, blocks: int) -> None:
        super().__init__(sheet, blocks, partial(sheet.fetch, count=sheet.block))

    def pack(self, row: int, *key: object) -> PackedRow:
        return self.block_of(row).pack(row, self._sheet.pad, *key)
