"""What a worker does: it shapes a chunk's records, tokenizes them and writes the chunk's file."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, compress
from typing import Any, NamedTuple

import msgspec
import numpy as np

from corpusmill._base.errors import explain_os_errors
from corpusmill._base.executor import Executor, LocalExecutor, OnProgress, report_progress
from corpusmill._base.files import atomic_write
from corpusmill._base.units import format_size
from corpusmill._prepare.chunking import ChunkInput
from corpusmill._prepare.request import Request
from corpusmill._read.blocks import BLOCK_SIZE, NUMBER, RAW
from corpusmill._read.records import (
    BadRecordError,
    GrownTooLargeError,
    extracted,
    kept_values,
    without_surrogates,
)
from corpusmill._shape.context import Markers, ShapeContext
from corpusmill._shape.images import MissingImageError
from corpusmill._shape.shaper import Shape, Shaper
from corpusmill._store.chunk import (
    EMPTY,
    ChunkWriter,
    OmittedPart,
    SkippedRecord,
    WrittenChunk,
    chunk_name,
)
from corpusmill._store.folder import CorpusFolder
from corpusmill._tokenize.checks import EngineMismatchError
from corpusmill._tokenize.encoder import SPECIAL_TEXT, EncodedDocuments, Encoder, SplitDocument
from corpusmill._tokenize.spans import Document, MarkedDocument, Marks
from corpusmill._tokenize.splitting import NoBreakError, max_section_length
from corpusmill._tokenize.tokenizer import Tokenizer

SURROGATES = "lone-surrogate"


class WorkerSetup(NamedTuple):
    """What a worker needs for all its chunks. It is pickled, and passes only through a pipe."""

    folder: str
    tokenizer: Tokenizer
    shape: Shape
    parse_special: bool
    fast: bool
    record_limit: int
    kept_fields: tuple[str, ...] = ()
    trains_spaced_eos: bool = True

    @classmethod
    def of(cls, request: Request, is_fast: bool) -> "WorkerSetup":
        return cls(
            folder=str(request.folder.path),
            tokenizer=request.tokenizer,
            shape=request.shape,
            parse_special=request.spec.parses_special_tokens,
            fast=is_fast,
            record_limit=request.read.record_limit,
            kept_fields=request.wanted.kept,
            trains_spaced_eos=request.shape_revision != 1,
        )


class RecordMessage(msgspec.Struct):
    """Records on their way to a worker. Line numbers count from their segment's first."""

    data: bytes
    table: bytes
    key: str  # It names the field that holds the text.

    @property
    def size(self) -> int:
        return len(self.data) + len(self.table)

    def rows(self) -> Any:
        """Return each record's length, line and kind."""
        return np.frombuffer(self.table, np.int64).reshape(-1, 3)


Numbered = tuple[int, RecordMessage]  # Its first record has this number in the chunk.


class ChunkTask(NamedTuple):
    """A chunk that is to be made."""

    key: str
    messages: list[RecordMessage]  # The worker empties this, to free each when it is done.
    file_bytes: int
    memory: int = 0

    @classmethod
    def of(cls, chunk_input: ChunkInput, memory: int = 0) -> "ChunkTask":
        """This takes the records out of the chunk input."""
        return cls(chunk_input.key, list(_messages_of(chunk_input)), chunk_input.file_bytes, memory)


def _messages_of(chunk_input: ChunkInput) -> Iterator[RecordMessage]:
    """Pack the blocks for a worker, joining small ones. They are taken out to free memory."""
    data: list[bytes] = []
    tables: list[bytes] = []
    size, key = 0, ""
    for segment, blocks in zip(chunk_input.segments, chunk_input.blocks, strict=True):
        while blocks:
            block = blocks.pop(0)
            if data and (size >= BLOCK_SIZE // 2 or (block.file.text_key or "") != key):
                yield RecordMessage(b"".join(data), b"".join(tables), key)
                data, tables, size = [], [], 0
            table = np.array(block.table, np.int64)
            table[:, NUMBER] -= segment.first_line
            data.append(block.data)
            tables.append(table.tobytes())
            size, key = size + len(block.data) + table.nbytes, block.file.text_key or ""
    yield RecordMessage(b"".join(data), b"".join(tables), key)


class MadeChunk(NamedTuple):
    key: str
    written: WrittenChunk
    note: str  # It is for the user, such as why the fast engine was not used.


class WrongEngine(NamedTuple):
    """The finding that a fast engine gives wrong ids."""

    engine: str
    problem: str


@dataclass
class EncodedRecords:
    """What one message adds to its chunk."""

    size: int
    encoded: EncodedDocuments | None = None
    places: list[tuple[int, int]] = field(default_factory=list)  # Each is a record and a line.
    notes: list[bytes] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    skips: list[tuple[SkippedRecord, bool]] = field(default_factory=list)  # True marks a fault.
    omitted: list[OmittedPart] = field(default_factory=list)
    missing_images: set[str] = field(default_factory=set)
    noticed: Counter[str] = field(default_factory=Counter)
    has_refused: bool = False  # A higher --max-record-size would have let a record in.

    def write(self, writer: ChunkWriter) -> int:
        """Return the bytes of text."""
        assert self.encoded
        ids, lengths, marks, names, text_bytes, markers = self.encoded
        empty = [
            (SkippedRecord(*self.places[i], EMPTY), False) for i in np.flatnonzero(lengths == 0)
        ]
        for skip, is_fault in sorted(self.skips + empty, key=lambda pair: pair[0].record):
            writer.skip(skip, is_fault)
        writer.omitted += self.omitted
        writer.marks.missing.update(self.missing_images)
        kept = lengths > 0
        if marks:
            marks = Marks(marks.counts[kept], marks.items)
            writer.marks.holds["markers"] += markers
            writer.marks.add_names(names)
        places = np.array(self.places, np.int64).reshape(-1, 2)[kept]
        writer.add(ids, lengths[kept], places, marks, list(compress(self.notes, kept)))
        writer.add_fields(compress(self.values, kept))
        return text_bytes


class RecordEncoder:
    """Turns messages into ids. It loads the tokenizer and the hook in the process that uses it."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._longest = max_section_length(setup.record_limit)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordEncoder, (self._setup,)

    @cached_property
    def encoder(self) -> Encoder:
        setup = self._setup
        return Encoder(setup.tokenizer.info, setup.tokenizer.json, setup.parse_special, setup.fast)

    @cached_property
    def _shaper(self) -> Shaper:
        setup = self._setup
        context = ShapeContext(
            setup.tokenizer.info,
            setup.tokenizer.config,
            Markers(self.encoder.added_tokens),
            setup.parse_special,
            setup.shape.image_dir or "",
            setup.record_limit,
            setup.trains_spaced_eos,
        )
        return setup.shape.shaper(context)

    def warm_up(self) -> None:
        _ = self._shaper

    def __call__(self, numbered: Numbered) -> EncodedRecords | EngineMismatchError:
        try:
            return self.encode(*numbered)
        except EngineMismatchError as error:  # It may have to travel to the chunk's process.
            return error

    def encode(self, first: int, message: RecordMessage) -> EncodedRecords:
        """Make each record a document, or skip it with a reason."""
        result, documents, at = EncodedRecords(message.size), [], 0
        for number, (length, line, kind) in enumerate(message.rows().tolist(), start=first):
            record, at = message.data[at : at + length], at + length
            try:
                document = self._shaper.shape(record, kind, message.key)
                documents.append(self._split(document, result))
                if self._setup.kept_fields:
                    result.values.append(kept_values(record, kind, self._setup.kept_fields))
            except BadRecordError as bad:
                skip = SkippedRecord(number, line, bad.reason, bad.detail)
                result.skips.append((skip, bad.is_fault))
                result.has_refused |= isinstance(bad, GrownTooLargeError)
                if isinstance(bad, MissingImageError):
                    result.missing_images.add(bad.path)
            else:
                note = isinstance(document, MarkedDocument) and document.note
                result.notes.append(note.to_bytes() if note else b"")
                result.places.append((number, line))
                for omission in extracted(record).omissions if kind == RAW else ():
                    result.omitted.append(OmittedPart(number, line, *omission))
                if isinstance(document, MarkedDocument) and document.notices:
                    result.noticed.update(document.notices)
        result.encoded = self.encoder.encode(documents)
        return result

    def _split(self, document: Document, result: EncodedRecords) -> SplitDocument:
        """Split a long text where no id changes, so that no engine holds much of it at once."""
        try:
            try:
                split = self.encoder.split(document, self._longest)
            except UnicodeEncodeError:
                split = self.encoder.split(_without_surrogates(document), self._longest)
                result.noticed[SURROGATES] += 1
        except NoBreakError:
            result.has_refused = True
            raise BadRecordError(
                "no-break",
                f"the text runs for over {self._longest:,} characters with no place to cut it. "
                f"That limit grows with --max-record-size, now "
                f"{format_size(self._setup.record_limit)}. Raise it",
            ) from None
        if self.encoder.holds_special_text(document):
            result.noticed[SPECIAL_TEXT] += 1
        return split


def _without_surrogates(document: Document) -> Document:
    if isinstance(document, MarkedDocument):
        document.spans = [
            (without_surrogates(span) if isinstance(span, str) else span, style)
            for span, style in document.spans
        ]
    return without_surrogates(document) if isinstance(document, str) else document


class ChunkBuilder:
    """The function that an executor runs on each `ChunkTask`."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._records = RecordEncoder(setup)

    def warm_up(self) -> None:
        self._records.warm_up()

    def __call__(self, task: ChunkTask) -> MadeChunk | WrongEngine:
        return self.make(task, report_progress, LocalExecutor(), 1)

    def make(
        self, task: ChunkTask, progress: OnProgress, executor: Executor, processes: int
    ) -> MadeChunk | WrongEngine:
        """Make a chunk in this process. With more `processes`, the others encode some messages."""
        size = sum(message.size for message in task.messages)
        firsts = accumulate((len(message.rows()) for message in task.messages), initial=0)
        numbered = list(zip(firsts, task.messages, strict=False))
        with (
            explain_os_errors(self._setup.folder),
            executor.map(self._records, numbered, processes) as results,
        ):
            numbered.clear()
            task.messages.clear()
            self.warm_up()
            try:
                return self._write(task, size, results, progress)
            except EngineMismatchError as error:
                return WrongEngine(self._records.encoder.engine, str(error))

    def _write(
        self,
        task: ChunkTask,
        size: int,
        results: Iterator[EncodedRecords | EngineMismatchError],
        progress: OnProgress,
    ) -> MadeChunk:
        setup, encoder = self._setup, self._records.encoder
        folder, key, engine = CorpusFolder(setup.folder), task.key, encoder.engine
        if encoder.fast:
            encoder.fast.start_chunk(size)
        noticed: Counter[str] = Counter()
        text_bytes, has_refused = 0, False
        with atomic_write(folder.chunk(chunk_name(key, engine))) as pending:
            writer = ChunkWriter(pending.file, setup.tokenizer.info.vocab_size, setup.kept_fields)
            for records in results:
                if isinstance(records, EngineMismatchError):
                    raise records
                text_bytes += records.write(writer)
                noticed.update(records.noticed)
                has_refused |= records.has_refused
                progress(records.size / size * task.file_bytes)
            writer.finish(key, engine, text_bytes, noticed)
            # The file name also records the engine, the record limit and any missing images.
            limit = setup.record_limit if has_refused else 0
            missing = sorted(writer.marks.missing)
            pending.path = folder.chunk(chunk_name(key, engine, limit, missing))
        return MadeChunk(key, WrittenChunk.at(pending.path), encoder.warning)
