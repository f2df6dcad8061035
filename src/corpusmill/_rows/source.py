"""Reading rows: the plan's pieces are filled with stored tokens, which gives packed rows.

`RowSource.pack` reads one row and no more. For many rows, `RowReader` reads a row block at a time,
so that the reads are long.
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
from corpusmill._rows.planning import FLAG_BITS, IS_FIM, JOINED
from corpusmill._store.documents import Documents
from corpusmill._store.table import DocumentTable
from corpusmill._tokenize.spans import IMAGE

BlockT = TypeVar("BlockT")


class Placement(NamedTuple):
    """Where a piece or an image lies in its row."""

    document: int
    start: int
    stop: int
    path: str = ""  # Only an image has one.


@dataclass
class PackedRow:
    """A row before it has labels, from which each trainer's format can be made.

    Each array has an entry for each position of the row.
    """

    ids: Ints
    weights: Ints  # This is the weight of the loss on the token itself, not on the next one.
    places: Ints  # This is the token's place in the stream. It is negative if the row added it.
    pieces: list[Placement]
    table: DocumentTable | None  # If the corpus has marks, this covers the row's documents.
    images: list[Placement]

    @property
    def size(self) -> int:
        """The row's length without the padding at its end."""
        return self.pieces[-1].stop

    @cached_property
    def mark_indices(self) -> Ints:
        """For each stored token, the index of its mark in `table.marks`."""
        assert self.table is not None
        return np.searchsorted(self.table.mark_ends, self.places, "right")

    def mark_column(self, column: str, otherwise: Any = 0) -> NDArray[Any]:
        """Return a column of each stored token's mark, and `otherwise` at the other positions."""
        assert self.table is not None
        return np.where(self.places >= 0, self.table.marks[column][self.mark_indices], otherwise)


class RowSource:
    """The packed rows of a corpus under one layout, by their numbers in the plan."""

    def __init__(self, documents: Documents, layout: Layout, pad: int | None = None) -> None:
        self.documents = documents
        self.layout = layout
        self.pad = documents.tokenizer.pad if pad is None else pad
        self.plan = RowPlan(documents, layout)
        self.block = block_rows(layout.seq_len)  # A row block has this many rows.

    def __len__(self) -> int:
        return len(self.plan)

    def pack(self, row: int, *key: object) -> PackedRow:
        """Read one row. `key` decides what fill-in-the-middle draws at random."""
        return RowBlock(self, row, count=1).pack(row, *key)


class RowBlock:
    """The pieces and the stored tokens of consecutive rows, which are read together."""

    def __init__(self, source: RowSource, first: int, count: int) -> None:
        self._source = source
        self._first = first
        documents = source.documents
        pieces, self._borders = source.plan.pieces(first, min(first + count, len(source)))
        lengths = pieces["length"]
        self._tokens = np.concatenate(documents.gather(pieces["start"], lengths))
        # A plain matrix turns into Python's integers faster than a structured array does.
        token_offsets = np.cumsum(lengths) - lengths
        columns = [pieces[name] for name in ("start", "source", "length", "head", "tail")]
        self._pieces = np.column_stack([token_offsets, *columns])
        self._table = None
        self._has_weights = False
        if documents.holds["marked"]:
            self._table = documents.table_around(pieces["source"] >> FLAG_BITS)
            self._has_weights = bool((self._table.marks["weight"] != 1).any())

    def pack(self, row: int, *key: object) -> PackedRow:
        """Build one of the block's rows. `key` decides what fill-in-the-middle draws at random."""
        packed = self._place_tokens(row - self._first, key)
        if self._has_weights:
            packed.weights = packed.mark_column("weight", otherwise=packed.weights)
        if self._table is not None and self._source.documents.holds["images"]:
            packed.images = list(self._find_images(packed, self._table))
        return packed

    def _place_tokens(self, index: int, key: tuple[object, ...]) -> PackedRow:
        """Copy a row's pieces and frames into place. All but the heads get the weight 1."""
        layout = self._source.layout
        ids = np.full(layout.seq_len, self._source.pad, np.int64)
        places = np.full(layout.seq_len, -1, np.int64)
        weights = np.zeros(layout.seq_len, np.int64)
        placements: list[Placement] = []
        at = 0
        entries = self._pieces[self._borders[index] : self._borders[index + 1]].tolist()
        for offset, start, source, length, head_start, head_stop, tail_start, tail_stop in entries:
            if placements and not source & JOINED:
                at += layout.gap
            piece_start = at
            if head_stop:
                head = layout.framing.head[head_start:head_stop]
                ids[at : at + len(head)] = head
                at += len(head)

            tokens = self._tokens[offset : offset + length]
            token_places = np.arange(start, start + length)
            if source & IS_FIM and layout.fim:
                piece_key = (*key, len(placements))
                tokens, token_places = layout.fim.rearrange(tokens, token_places, *piece_key)
            body_start = at
            at += len(tokens)
            ids[body_start:at] = tokens
            places[body_start:at] = token_places

            if tail_stop:
                tail = layout.framing.tail[tail_start:tail_stop]
                ids[at : at + len(tail)] = tail
                at += len(tail)
            weights[body_start:at] = 1
            if source & JOINED:
                piece_start = placements.pop().start
            placements.append(Placement(source >> FLAG_BITS, piece_start, at))
        return PackedRow(ids, weights, places, placements, self._table, images=[])

    def _find_images(self, packed: PackedRow, table: DocumentTable) -> Iterator[Placement]:
        positions = np.flatnonzero(packed.mark_column("flags") & IMAGE)
        marks = packed.mark_indices[positions]
        starts_image = np.diff(marks, prepend=-1) != 0
        for start, mark in zip(positions[starts_image].tolist(), marks[starts_image], strict=True):
            index = np.searchsorted(table.first_marks, mark, "right") - 1
            document = int(table.numbers[index])
            # The document's note lists its images' paths in order.
            earlier_flags = table.marks["flags"][table.first_marks[index] : mark]
            paths = self._source.documents.note(document).images
            path = paths[np.count_nonzero(earlier_flags & IMAGE)]
            yield Placement(document, start, start + int(table.marks["length"][mark]), path)


class BlockCache(Generic[BlockT]):
    """Keeps the row blocks that were used last, and reads ahead those that are expected.

    `read_block` takes the number of a block's first row. A subclass provides it, so that its own
    constructor takes only `source` and `capacity`.
    """

    def __init__(
        self, source: RowSource, capacity: int, read_block: Callable[[int], BlockT]
    ) -> None:
        self._source = source
        self._capacity = capacity
        self._blocks: OrderedDict[int, BlockT] = OrderedDict()
        self._prefetcher = Prefetcher(read_block, capacity)

    def __reduce__(self) -> tuple[object, ...]:
        """Give each worker of a DataLoader an empty cache."""
        return type(self), (self._source, self._capacity)

    def expect(self, rows: Ints) -> None:
        """Announce that these rows will be wanted soon, in this order."""
        firsts = dict.fromkeys((rows - rows % self._source.block).tolist())
        self._prefetcher.expect(first for first in firsts if first not in self._blocks)

    def block_of(self, row: int) -> BlockT:
        first = row - row % self._source.block
        block = self._blocks.get(first)
        if block is not None:
            self._blocks.move_to_end(first)
            return block
        if len(self._blocks) >= self._capacity:
            self._blocks.popitem(last=False)
        block = self._blocks[first] = self._prefetcher.take(first)
        return block


class RowReader(BlockCache[RowBlock]):
    """Gives the same rows as `RowSource.pack`, from a cache of up to `blocks` row blocks."""

    def __init__(self, source: RowSource, blocks: int) -> None:
        super().__init__(source, blocks, partial(RowBlock, source, count=source.block))

    def pack(self, row: int, *key: object) -> PackedRow:
        return self.block_of(row).pack(row, *key)
