"""A table of what is known about documents without reading their ids."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._tokenize.spans import CONTENT, MARK, Marks

Bools = NDArray[np.bool_]


@dataclass(frozen=True)
class DocumentTable:
    """Some of a corpus's documents, in corpus order, with an entry for each in every column.

    The exception is `marks`, which has all their marks end to end. Either the corpus has no marks
    at all, or every document here has at least one.
    """

    numbers: Ints  # These are the documents' indices in the corpus.
    starts: Ints  # These are places in the token stream, which is all the corpus's ids end to end.
    lengths: Ints
    digests: NDArray[np.uint64]  # Each is a hash of a document's ids, marks and note.
    first_ids: NDArray[Any]
    last_ids: NDArray[Any]
    mark_counts: Ints
    marks: NDArray[np.void]

    def __len__(self) -> int:
        return len(self.numbers)

    def columns(self) -> dict[str, NDArray[Any]]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def pick(self, is_picked: Bools) -> "DocumentTable":
        """Return the table of those documents for which `is_picked` is true."""
        if is_picked.all():
            return self
        columns = self.columns()
        marks = columns.pop("marks")[np.repeat(is_picked, self.mark_counts)]
        picked = {name: column[is_picked] for name, column in columns.items()}
        return DocumentTable(**picked, marks=marks)

    @classmethod
    def joined(cls, tables: list["DocumentTable"]) -> "DocumentTable":
        if len(tables) == 1:
            return tables[0]
        columns = zip(*(table.columns().values() for table in tables), strict=True)
        return cls(*map(np.concatenate, columns))

    @cached_property
    def first_marks(self) -> Ints:
        """For each document, the index of its first mark in `marks`."""
        return np.cumsum(self.mark_counts) - self.mark_counts

    @cached_property
    def mark_ends(self) -> Ints:
        """For each mark, the place in the token stream at which it ends."""
        # The table may lack documents, so each mark is shifted by the tokens missing before it.
        missing_before = self.starts - (np.cumsum(self.lengths) - self.lengths)
        ends = np.cumsum(self.marks["length"], dtype=np.int64)
        return np.asarray(ends + np.repeat(missing_before, self.mark_counts))

    def marks_of(self, index: int) -> NDArray[np.void]:
        """Return the marks of the table's document at `index`. A plain document gets one too."""
        if not len(self.marks):
            return _plain_marks(self.lengths[index : index + 1])
        first = self.first_marks[index]
        return self.marks[first : first + self.mark_counts[index]]

    def any_mark(self, values: NDArray[Any]) -> Bools:
        """Given a value for each mark, tell which documents have one that is not zero."""
        if not len(self.marks):
            return np.zeros(len(self), bool)
        return np.asarray(np.logical_or.reduceat(values != 0, self.first_marks))

    def prompt_lengths(self) -> Ints:
        """Count the tokens before each document's first target."""
        if not len(self.marks):
            return np.zeros(len(self), np.int64)
        starts = self.mark_ends - self.marks["length"]
        target_starts = np.where(self.marks["weight"] != 0, starts, np.iinfo(np.int64).max)
        first_targets = np.minimum.reduceat(target_starts, self.first_marks)
        return np.asarray(np.minimum(first_targets - self.starts, self.lengths))

    def count_targets(self, starts: Ints, stops: Ints) -> Ints:
        """Count the tokens that are trained on in ranges of the stream, each within a document."""
        if not len(self.marks):
            return stops - starts
        is_trained = self.marks["weight"] != 0
        targets_to_mark_end = np.cumsum(self.marks["length"] * is_trained, dtype=np.int64)

        def targets_before(places: Ints) -> Ints:
            mark = np.searchsorted(self.mark_ends, places, "left")
            rest_of_mark = self.mark_ends[mark] - places
            return np.asarray(targets_to_mark_end[mark] - rest_of_mark * is_trained[mark])

        return targets_before(stops) - targets_before(starts)


def with_plain_marks(marks: Marks, lengths: Ints) -> Marks:
    """Give a mark to each document that has none, as a table of a marked corpus needs."""
    is_plain = marks.counts == 0
    if not is_plain.any():
        return marks
    indices = np.cumsum(marks.counts)[is_plain]
    items = np.insert(marks.items, indices, _plain_marks(lengths[is_plain]))
    return Marks(marks.counts + is_plain, items)


def _plain_marks(lengths: Ints) -> NDArray[np.void]:
    """Make the mark that each plain document implies: it is all content, and all trained on."""
    marks = np.zeros(len(lengths), MARK)
    marks["length"] = lengths
    marks["weight"] = 1
    marks["flags"] = CONTENT
    return marks
