"""What is known of documents without reading their ids."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._tokenize.spans import CONTENT, MARK, Marks


@dataclass(frozen=True)
class DocumentTable:
    """Documents in corpus order. In a corpus with marks every one has at least one."""

    numbers: Ints
    starts: Ints  # in the stream of all the corpus's tokens
    lengths: Ints
    digests: NDArray[np.uint64]
    first_ids: NDArray[Any]
    last_ids: NDArray[Any]
    mark_counts: Ints
    marks: NDArray[np.void]

    def __len__(self) -> int:
        return len(self.numbers)

    def columns(self) -> list[NDArray[Any]]:
        return [getattr(self, field.name) for field in fields(self)]

    def pick(self, which: NDArray[np.bool_]) -> "DocumentTable":
        if which.all():
            return self
        *columns, marks = self.columns()
        return DocumentTable(
            *(c[which] for c in columns), marks[np.repeat(which, self.mark_counts)]
        )  # type: ignore[call-arg]

    @classmethod
    def joined(cls, tables: list["DocumentTable"]) -> "DocumentTable":
        if len(tables) == 1:
            return tables[0]
        return cls(*map(np.concatenate, zip(*(t.columns() for t in tables), strict=True)))

    @cached_property
    def first_marks(self) -> Ints:
        return np.cumsum(self.mark_counts) - self.mark_counts

    def marks_of(self, index: int) -> NDArray[np.void]:
        if not len(self.marks):
            return whole_marks(self.lengths[index : index + 1])
        return self.marks[self.first_marks[index] :][: self.mark_counts[index]]

    @cached_property
    def mark_ends(self) -> Ints:
        """In the stream."""
        before = np.cumsum(self.lengths) - self.lengths
        ends = np.cumsum(self.marks["length"], dtype=np.int64)
        return np.asarray(ends + np.repeat(self.starts - before, self.mark_counts))

    def have(self, which: NDArray[Any]) -> NDArray[np.bool_]:
        """The documents with any of these marks."""
        if not len(self.marks):
            return np.zeros(len(self), bool)
        return np.asarray(np.logical_or.reduceat(which != 0, self.first_marks))

    def targets(self, starts: Ints, stops: Ints) -> Ints:
        """How many tokens are trained on in stretches of the stream, each within a document."""
        if not len(self.marks):
            return stops - starts
        is_trained, ends = self.marks["weight"] != 0, self.mark_ends
        sums = np.cumsum(self.marks["length"] * is_trained, dtype=np.int64)

        def before(places: Ints) -> Ints:
            mark = np.searchsorted(ends, places, "left")
            return np.asarray(sums[mark] - (ends[mark] - places) * is_trained[mark])

        return before(stops) - before(starts)


def whole_marks(lengths: Ints) -> NDArray[np.void]:
    """What plain documents stand for: text that is all trained on."""
    marks = np.zeros(len(lengths), MARK)
    marks["length"], marks["weight"], marks["flags"] = lengths, 1, CONTENT
    return marks


def filled(marks: Marks, lengths: Ints) -> Marks:
    if (is_plain := marks.counts == 0).any():
        places = np.cumsum(marks.counts)[is_plain]
        items = np.insert(marks.items, places, whole_marks(lengths[is_plain]))
        return Marks(marks.counts + is_plain, items)
    return marks
