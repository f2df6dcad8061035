"""What a format is asked for, and the files that it answers with.

An output describes a file without writing it. Its bytes follow from the corpus and the settings
alone, so it can be written by any process, in any order, or again after a kill.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from corpusmill._base.settings import changed
from corpusmill._rows.layout import usual_objective
from corpusmill._rows.plan import RowPlan
from corpusmill._rows.settings import DocumentSettings, ObjectiveName, RowSettings
from corpusmill._rows.source import RowSource
from corpusmill._store.documents import Documents

Counts = Counter[str]


class WholeFile(NamedTuple):
    """A file that is written again from its start after a kill.

    `write(path)` may return counters, which are added up for the summary files in its folder.
    """

    name: str
    write: Callable[[Path], Counts | None]


class GrowingFile(NamedTuple):
    """A file that is too long to start again, and resumes at its last complete block.

    `blocks(n)` yields its bytes from the nth block on.
    """

    name: str
    blocks: Callable[[int], Iterator[bytes]]


class SummaryFile(NamedTuple):
    """A small file that is written last, so that its presence shows the export to be complete.

    `content` is given the summed counters of the other files in its folder.
    """

    name: str
    content: Callable[[Counts], bytes]


Output = WholeFile | GrowingFile | SummaryFile


@dataclass(frozen=True)
class SplitRequest:
    """One split of a corpus, and how it is to be exported."""

    documents: Documents
    rows: RowSettings
    per_document: DocumentSettings
    shuffle: bool
    shard_tokens: int
    folder: str  # It is empty or ends in "/". Some formats put the split in the file name instead.

    def rows_with_defaults(self, objective: ObjectiveName | None = None) -> RowSettings:
        """Fill in the packing and the objective where the user gave none."""
        # Examples are not packed by default, since not every trainer keeps them apart.
        packing = "none" if self.documents.holds["examples"] else "concat"
        return changed(
            self.rows,
            packing=self.rows.packing or packing,
            objective=self.rows.objective or objective or usual_objective(self.documents),
        )


class SplitOutputs(NamedTuple):
    """The files of one split, their plan, and the tokens that they add to the vocabulary."""

    outputs: list[Output]
    plan: RowPlan
    added_tokens: tuple[str, ...] = ()

    @classmethod
    def of_rows(cls, outputs: list[Output], source: RowSource) -> "SplitOutputs":
        fim = source.layout.fim
        return cls(outputs, source.plan, fim.added if fim else ())


def even_shards(count: int, max_size: int) -> list[range]:
    """Divide `count` items among as few files as will hold them.

    The sizes are even, so that the last file is not too small for a batch: 10 items with at most
    4 in a file give 3, 3 and 4.
    """
    files = -(-count // max(max_size, 1))
    bounds = (count * number // max(files, 1) for number in range(files + 1))
    return [range(start, stop) for start, stop in pairwise(bounds)]


def slices(items: range, size: int) -> Iterator[range]:
    """Yield consecutive ranges of `size` items. The last may be shorter."""
    size = max(size, 1)
    return (items[start : start + size] for start in range(0, len(items), size))
