"""The stored tokens of consecutive rows, fetched together, and a row laid out from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._encode.spans import IMAGE
from corpusmill._rows.layout import Layout
from corpusmill._rows.plan import Plan
from corpusmill._rows.planning import FLAG_BITS, IS_FIM, JOINED, PIECE
from corpusmill._store.documents import Documents
from corpusmill._store.table import Table


class Placed(NamedTuple):
    """A piece or an image, and where it lies in its row."""

    document: int
    start: int
    stop: int
    path: str = ""


@dataclass
class Laid:
    """A row before any convention of labels."""

    ids: Ints
    weights: Ints  # of the loss on each token itself
    places: Ints  # of each token in the corpus's stream; negative for one that the row adds
    pieces: list[Placed]
    table: Table | None  # of its documents, where the corpus has marks
    images: list[Placed]

    @property
    def size(self) -> int:
        return self.pieces[-1].stop

    @cached_property
    def _marks(self) -> Ints:
        assert self.table is not None
        return np.searchsorted(self.table.mark_ends, self.places, "right")

    def marked(self, column: str, otherwise: Any = 0) -> NDArray[Any]:
        """A column of each stored token's mark."""
        assert self.table is not None
        return np.where(self.places >= 0, self.table.marks[column][self._marks], otherwise)


class Block:
    def __init__(
        self, documents: Documents, layout: Layout, plan: Plan, first: int, count: int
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

    def lay(self, row: int, pad: int, *key: object) -> Laid:
        """`key` decides what is drawn at random."""
        layout, size = self._layout, self._layout.seq_len
        ids, places = np.full(size, pad, np.int64), np.full(size, -1, np.int64)
        weights = np.zeros(size, np.int64)
        placed: list[Placed] = []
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
            placed.append(Placed(source >> FLAG_BITS, begins, at))
        laid = Laid(ids, weights, places, placed, self._table, [])
        if self._has_weights:
            laid.weights = laid.marked("weight", weights)
        if self._table is not None and self._documents.holds["images"]:
            laid.images = list(self._images(laid, self._table))
        return laid

    def _images(self, laid: Laid, table: Table) -> Iterator[Placed]:
        places = np.flatnonzero(laid.marked("flags") & IMAGE)
        marks = laid._marks[places]
        for at in np.flatnonzero(np.diff(marks, prepend=-1)):
            start, mark = int(places[at]), marks[at]
            index = np.searchsorted(table.first_marks, mark, "right") - 1
            earlier = np.count_nonzero(
                table.marks["flags"][table.first_marks[index] : mark] & IMAGE
            )
            document, stop = int(table.numbers[index]), start + int(table.marks["length"][mark])
            yield Placed(document, start, stop, self._documents.note(document).images[earlier])
