"""What readers give: records as bytes, about a megabyte at a time, to be parsed by the workers."""

from dataclasses import dataclass, field
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.units import format_size
from corpusmill._read.settings import ReadSettings

BLOCK = 1 << 20

# Kinds of record: text as it is, text with a newline to drop, a JSON value, "reason<TAB>detail".
TEXT, LINE, JSON, BAD = range(4)
# Columns of a block's table.
LENGTH, NUMBER, KIND = range(3)


class ResumePoint(msgspec.Struct, frozen=True):
    """Where reading a plain file can start again."""

    offset: int
    line: int
    drop: int = 0  # records after the offset that are already stored
    key: str | None = None


@dataclass(frozen=True)
class WantedFields:
    """What the shape stage needs of a record: one text, or whole fields."""

    whole: bool = False
    keys: tuple[str, ...] = ()  # none: find the text, or with `whole` keep every field
    found: dict[frozenset[str], str] = field(default_factory=dict)  # the text among each set


@dataclass(eq=False)
class InputFile:
    """One file being read, on disk or inside an archive."""

    path: str
    member: str
    settings: ReadSettings
    wanted: WantedFields
    notes: list[str]
    start: ResumePoint | None = None
    unit: str = "line"
    key: str | None = None  # the field that holds the text of JSON records
    limit: int = field(init=False)

    def __post_init__(self) -> None:
        self.limit = self.settings.limit

    def note(self, note: str) -> None:
        if note not in self.notes and len(self.notes) < 20:
            self.notes.append(note)

    def error(self, message: str, line: int | None = None) -> CorpusmillError:
        name = display_path(self.path) + (f"/{self.member}" if self.member else "")
        return CorpusmillError(f"{name}{f', {self.unit} {line}' if line else ''}: {message}")

    @property
    def too_large(self) -> str:
        return (
            f"the record is larger than the limit of {format_size(self.limit)}. "
            "Raise the limit with --max-record-size"
        )


@dataclass
class RecordBlock:
    file: InputFile
    data: bytes
    table: NDArray[np.int64]  # a row for each record: length, line or row number, kind
    start: ResumePoint | None = None

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def kinds(self) -> set[int]:
        """Most small files are one record, on which NumPy would spend longer than reading did."""
        column = self.table[:, KIND]
        return set((np.flatnonzero(np.bincount(column)) if len(column) > 100 else column).tolist())

    def cut(self, count: int) -> tuple["RecordBlock", "RecordBlock"]:
        size = int(self.table[:count, LENGTH].sum())
        later = self.start and ResumePoint(
            self.start.offset, self.start.line, self.start.drop + count
        )
        return (
            RecordBlock(self.file, self.data[:size], self.table[:count], self.start),
            RecordBlock(self.file, self.data[size:], self.table[count:], later),
        )

    def records(self) -> list[bytes]:
        ends = np.cumsum(self.table[:, LENGTH]).tolist()
        return [self.data[start:end] for start, end in zip([0, *ends], ends, strict=False)]


class BlockBuilder:
    """Builds a block a record at a time."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._records: list[bytes] = []
        self._table: list[int] = []
        self.size = 0

    def add(self, record: bytes, number: int, kind: int) -> None:
        if len(record) > self._file.limit and kind != BAD:
            self.too_large(number)
            return
        self._records.append(record)
        self._table += (len(record), number, kind)
        self.size += len(record) + 32

    def bad(self, number: int, reason: str, detail: str) -> None:
        self.add(f"{reason}\t{detail}".encode(errors="replace"), number, BAD)

    def too_large(self, number: int) -> None:
        self.bad(number, "too-large", self._file.too_large)

    def take(self) -> RecordBlock:
        table = np.array(self._table, np.int64).reshape(-1, 3)
        block = RecordBlock(self._file, b"".join(self._records), table)
        self._records, self._table, self.size = [], [], 0
        return block
