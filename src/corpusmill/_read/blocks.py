"""What readers give: records as bytes, about a megabyte at a time, to be parsed by the workers.

A block has no Python object for each record. It holds the records' bytes end to end, and a table
with a row for each. The file "ab\\n\\ncde\\n", read by lines, gives:

    data = b"ab\\ncde\\n"        table = [[3, 1, LINE],
                                         [4, 3, LINE]]
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.units import format_size
from corpusmill._read.examples import FoundExamples
from corpusmill._read.settings import ReadSettings

BLOCK_SIZE = 1 << 20
RECORD_OVERHEAD = 32  # Each record counts so many more bytes, lest a block of tiny ones be huge.
_MAX_NOTES = 20

# These are the kinds of record. Chunk keys hold their numbers.
TEXT = 0  # The bytes are the text.
LINE = 1  # The bytes are the text and a line feed.
JSON = 2  # The bytes are a JSON value.
BAD = 3  # The record could not be read, and the bytes are "reason<TAB>detail".
RAW = 4  # The text is still to be extracted from the bytes: see `raw.extraction`.

# These are the columns of a block's table. NUMBER is the record's line or row in its file.
LENGTH, NUMBER, KIND = range(3)


class ResumePoint(msgspec.Struct, frozen=True):
    """Where the reading of an uncompressed file can start again after a kill."""

    offset: int
    line: int
    records_done: int = 0  # So many records after the offset are stored already.
    text_key: str | None = None
    unsampled: int = 0  # So many of the file's records before this point belong to later slices.


@dataclass(frozen=True)
class WantedFields:
    """What a shape needs of each record.

    whole  keys
    False  ()         the text, from the field that plainly holds it
    False  ("a",)     the text, from this field
    True   ("a", "b") a record with at least these fields
    True   ()         a record with all its fields

    The fields in `kept` are wanted besides, where a file has them.
    """

    whole: bool = False
    keys: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    layouts: tuple[tuple[str, ...], ...] = ()  # An example has all the fields of one of these.
    # The records go into a `Table` and into no corpus, so no stored key depends on them.
    is_table: bool = False

    @property
    def is_text_alone(self) -> bool:
        return not self.whole and not self.kept

    @property
    def leaves_text_to_be_found(self) -> bool:
        return not self.whole and not self.keys


class TextField(NamedTuple):
    """The field in which a reader found the text of a file."""

    key: str
    among: tuple[str, ...]  # These are the dotted paths of all the fields in the first records.
    path: str
    member: str


class FileOmission(msgspec.Struct, array_like=True):
    """What a reader has left out of one file or member for one reason, and where it first did."""

    member: str
    unit: str
    number: int
    reason: str
    detail: str
    count: int


def display_name(path: str, member: str) -> str:
    return f"{display_path(path)}/{member}" if member else display_path(path)


def bad_record(reason: str, detail: str) -> bytes:
    """Return the bytes of a record of the kind BAD."""
    return f"{reason}\t{detail}".encode(errors="replace")


@dataclass(eq=False)
class InputFile:
    """One file that is being read: what its reader must know, and what the reader finds out."""

    path: str
    member: str  # This is the file's name inside an archive, or else empty.
    settings: ReadSettings
    wanted: WantedFields
    notes: list[str]  # The members of an archive share this list.
    start: ResumePoint | None = None
    unit: str = "line"  # The records' numbers count this.
    text_key: str | None = None  # The workers take the text of JSON records from this field.
    text_field: TextField | None = None  # This is set if the text had to be found.
    examples: FoundExamples | None = None  # If its records are these, its reader stops at once.
    sheet: str = ""  # This is its title, if the file is a sheet of a workbook.
    # By a row's number, a table's cells that a spreadsheet shows otherwise than their values.
    shown: dict[int, dict[str, str]] = field(default_factory=dict)
    errors: set[tuple[int, str]] = field(default_factory=set)  # These cells show one, as #N/A.
    features: bytes = b""  # `datasets` describes a table's columns in this JSON.
    format: str = ""  # This is its name in `formats.FORMATS`.
    # By member and reason. The members of an archive and the sheets of a workbook share this.
    omitted: dict[tuple[str, str], FileOmission] = field(default_factory=dict)
    record_limit: int = field(init=False)

    def __post_init__(self) -> None:
        self.record_limit = self.settings.record_limit

    @property
    def name(self) -> str:
        """The file as a message names it."""
        return display_name(self.path, self.member)

    def note(self, note: str) -> None:
        """Tell the user, in the summary, of something that the reader has decided."""
        if note not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(note)

    def omit(self, reason: str, number: int, detail: str, count: int = 1) -> None:
        """Count parts that the reader leaves out, at a line or row: see `raw.extraction`."""
        first = FileOmission(self.member, self.unit, number, reason, detail, 0)
        self.omitted.setdefault((self.member, reason), first).count += count

    def error(self, message: str, line: int | None = None) -> CorpusmillError:
        """Return an error that names this file, and the line or row if one is given."""
        place = f", {self.unit} {line}" if line else ""
        return CorpusmillError(f"{self.name}{place}: {message}")

    @property
    def too_large_message(self) -> str:
        return (
            f"the record is larger than the limit of {format_size(self.record_limit)}. "
            "Raise the limit with --max-record-size"
        )


@dataclass
class RecordBlock:
    """Consecutive records of one file."""

    file: InputFile
    data: bytes
    table: NDArray[np.int64]
    start: ResumePoint | None = None  # Reading from here gives this block's first record.

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def kinds(self) -> set[int]:
        """The kinds of record that occur in the block."""
        column = self.table[:, KIND]
        # Most small files are one record, on which NumPy would spend longer than reading did.
        if len(column) > 100:
            column = np.flatnonzero(np.bincount(column))
        return set(column.tolist())

    def split(self, count: int) -> tuple["RecordBlock", "RecordBlock"]:
        """Return the first `count` records and the rest."""
        size = int(self.table[:count, LENGTH].sum())
        start, rest_start = self.start, None
        if start:
            rest_start = ResumePoint(start.offset, start.line, start.records_done + count)
        return (
            RecordBlock(self.file, self.data[:size], self.table[:count], start),
            RecordBlock(self.file, self.data[size:], self.table[count:], rest_start),
        )

    def records(self) -> list[bytes]:
        ends = np.cumsum(self.table[:, LENGTH]).tolist()
        return [self.data[start:end] for start, end in zip([0, *ends], ends, strict=False)]


class BlockBuilder:
    """Builds blocks a record at a time. A record above the size limit becomes a bad one."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        self._records: list[bytes] = []
        self._table: list[int] = []
        self._size = 0

    @property
    def is_full(self) -> bool:
        return self._size >= BLOCK_SIZE

    def add(self, record: bytes, number: int, kind: int) -> None:
        if len(record) > self._file.record_limit and kind != BAD:
            self.add_too_large(number)
            return
        self._records.append(record)
        self._table += (len(record), number, kind)
        self._size += len(record) + RECORD_OVERHEAD

    def add_bad(self, number: int, reason: str, detail: str) -> None:
        """Add a record that cannot be read. `detail` says why and what to do, with no full stop."""
        self.add(bad_record(reason, detail), number, BAD)

    def add_too_large(self, number: int) -> None:
        self.add_bad(number, "too-large", self._file.too_large_message)

    def take(self) -> RecordBlock:
        """Return the records so far as a block, which may be empty, and begin a new one."""
        table = np.array(self._table, np.int64).reshape(-1, 3)
        block = RecordBlock(self._file, b"".join(self._records), table)
        self._records, self._table, self._size = [], [], 0
        return block
