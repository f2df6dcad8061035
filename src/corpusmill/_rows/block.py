"""The stored tokens of consecutive rows, fetched together, and a row laid out from them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._encode.spans import IMAGE, MARK
from corpusmill._rows.layout import Layout
from corpusmill._rows.plan import Plan
from corpusmill._rows.planning import FLAG_BITS, IS_FIM, JOINED
from corpusmill._store.documents import Documents

Ints = NDArray[np.int64]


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
    marks: NDArray[np.void] | None  # each token's
    images: list[Placed]

    @property
    def size(self) -> int:
        return self.pieces[-1].stop


class Block:
    def __init__(
        self, documents: Documents, layout: Layout, plan: Plan, first: int, count: int
    ) -> None:
        self._documents, self._layout, self._first = documents, layout, first
        self._pieces, self._borders = plan.pieces(first, min(first + count, len(plan)))
        lengths = self._pieces["length"]
        self._tokens = np.concatenate(documents.gather(self._pieces["start"], lengths))
        self._starts = np.cumsum(lengths) - lengths
        self._table = None
        if documents.holds["marked"]:
            self._table = documents.table_around(self._pieces["source"] >> FLAG_BITS)

    def lay(self, row: int, pad: int, *key: object) -> Laid:
        """`key` decides what is drawn at random."""
        layout, size = self._layout, self._layout.seq_len
        ids, places = np.full(size, pad, np.int64), np.full(size, -1, np.int64)
        weights = np.zeros(size, np.int64)
        which = slice(*self._borders[row - self._first : row - self._first + 2])
        columns = (self._pieces[name][which].tolist() for name in self._pieces.dtype.names or ())
        placed: list[Placed] = []
        at = 0
        for first, start, source, length, head, tail in zip(
            self._starts[which].tolist(), *columns, strict=True
        ):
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
        laid = Laid(ids, weights, places, placed, None, [])
        self._mark(laid)
        return laid

    def _mark(self, laid: Laid) -> None:
        if (table := self._table) is None:
            return
        stored = np.flatnonzero(laid.places >= 0)
        numbers = np.searchsorted(table.mark_ends, laid.places[stored], "right")
        laid.marks = np.zeros(len(laid.ids), MARK)
        laid.marks[stored] = marks = table.marks[numbers]
        laid.weights[stored] = marks["weight"]
        if not self._documents.holds["images"]:
            return
        is_image = marks["flags"] & IMAGE > 0
        found, firsts = np.unique(numbers[is_image], return_index=True)
        for start, number in sorted(
            zip(stored[is_image][firsts].tolist(), found.tolist(), strict=True)
        ):
            index = int(np.searchsorted(table.first_marks, number, "right")) - 1
            earlier = table.marks["flags"][table.first_marks[index] : number] & IMAGE
            document = int(table.numbers[index])
            path = self._documents.note(document).images[np.count_nonzero(earlier)]
            laid.images.append(
                Placed(document, start, start + int(table.marks["length"][number]), path)
            )
