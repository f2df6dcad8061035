"""A corpus under one layout: its laid rows by number, read a block at a time."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.ahead import Ahead
from corpusmill._rows.block import Block, Laid
from corpusmill._rows.layout import Layout
from corpusmill._rows.order import block_rows
from corpusmill._rows.plan import Plan
from corpusmill._store.documents import Documents

B = TypeVar("B")


class Sheet:
    def __init__(self, documents: Documents, layout: Layout, pad: int | None = None) -> None:
        self.documents, self.layout = documents, layout
        self.pad = documents.tokenizer.pad if pad is None else pad
        self.plan = Plan(documents, layout)
        self.block = block_rows(layout.seq_len)

    def __len__(self) -> int:
        return len(self.plan)

    def fetch(self, first: int, count: int) -> Block:
        return Block(self.documents, self.layout, self.plan, first, count)

    def lay(self, row: int, *key: object) -> Laid:
        """One row, with no more read than it needs."""
        return self.fetch(row, 1).lay(row, self.pad, *key)


class Blocks(Generic[B]):
    """For many rows. It keeps the blocks that it read last."""

    def __init__(self, sheet: Sheet, most: int, fetch: Callable[[int], B]) -> None:
        self._sheet, self._most = sheet, most
        self._blocks: OrderedDict[int, B] = OrderedDict()
        self._ahead = Ahead(fetch, most)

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


class Reader(Blocks[Block]):
    def __init__(self, sheet: Sheet, blocks: int) -> None:
        super().__init__(sheet, blocks, partial(sheet.fetch, count=sheet.block))

    def lay(self, row: int, *key: object) -> Laid:
        return self.block_of(row).lay(row, self._sheet.pad, *key)
