"""A worker: it shapes a chunk's records, tokenizes them and writes the chunk's file."""

import pickle
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from typing import IO, NamedTuple

import msgspec
import numpy as np

from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import atomic_write
from corpusmill._base.units import format_size
from corpusmill._base.workers import collect_rarely, receive, send
from corpusmill._shape.context import Markers, ShapeContext
from corpusmill._shape.images import MissingImageError
from corpusmill._shape.records import (
    BadRecordError,
    GrownTooLargeError,
    kept_values,
    without_surrogates,
)
from corpusmill._shape.shaper import Shape
from corpusmill._store.chunk import EMPTY, ChunkWriter, SkippedRecord, WrittenChunk, chunk_name
from corpusmill._store.folder import CorpusFolder
from corpusmill._tokenize.checks import EngineMismatchError
from corpusmill._tokenize.encoder import SPECIAL_TEXT, Encoder, SplitDocument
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


class RecordMessage(msgspec.Struct):
    """Records on their way to a worker. Line numbers count from their segment's first."""

    data: bytes
    table: bytes
    key: str  # It names the field that holds the text.


class ChunkBuilder:
    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._longest = max_section_length(setup.record_limit)
        tokenizer, shape = setup.tokenizer, setup.shape
        self.encoder = Encoder(tokenizer.info, tokenizer.json, setup.parse_special, setup.fast)
        markers = Markers(self.encoder.added_tokens)
        self._shaper = shape.shaper(
            ShapeContext(
                tokenizer.info,
                tokenizer.config,
                markers,
                setup.parse_special,
                shape.image_dir or "",
                setup.record_limit,
            )
        )

    def make(
        self, key: str, messages: list[RecordMessage], advance: Callable[[float], None]
    ) -> str:
        """Return the chunk's name. `messages` is emptied as the work goes, to free its memory."""
        folder, engine = CorpusFolder(self._setup.folder), self.encoder.engine
        size = sum(len(message.data) + len(message.table) for message in messages)
        if self.encoder.fast:
            self.encoder.fast.start_chunk(size)
        self._noticed: Counter[str] = Counter()
        self._record = self._text_bytes = 0
        self._has_refused = False
        with atomic_write(folder.chunk(chunk_name(key, engine))) as pending:
            vocab_size = self._setup.tokenizer.info.vocab_size
            writer = ChunkWriter(pending.file, vocab_size, self._setup.kept_fields)
            while messages:
                message = messages.pop(0)
                self._add(message, writer)
                advance((len(message.data) + len(message.table)) / size)
            writer.finish(key, engine, self._text_bytes, self._noticed)
            # The file name also records the engine, the record limit and any missing images.
            limit = self._setup.record_limit if self._has_refused else 0
            missing = writer.marks.missing
            pending.path = folder.chunk(chunk_name(key, engine, limit, sorted(missing)))
        return pending.path.name

    def _add(self, message: RecordMessage, writer: ChunkWriter) -> None:
        """Make each record a document, or skip it with a reason."""
        documents, notes, places, skips, at = [], [], [], [], 0
        kept_fields, values = self._setup.kept_fields, []
        for length, line, kind in np.frombuffer(message.table, np.int64).reshape(-1, 3).tolist():
            try:
                record = message.data[at : at + length]
                document = self._shaper.shape(record, kind, message.key)
                documents.append(self._split(document))
                if kept_fields:
                    values.append(kept_values(record, kind, kept_fields))
            except BadRecordError as bad:
                skips.append(
                    (SkippedRecord(self._record, line, bad.reason, bad.detail), bad.is_fault)
                )
                self._has_refused |= isinstance(bad, GrownTooLargeError)
                if isinstance(bad, MissingImageError):
                    writer.marks.missing.add(bad.path)
            else:
                note = isinstance(document, MarkedDocument) and document.note
                notes.append(note.to_bytes() if note else b"")
                places.append((self._record, line))
                if isinstance(document, MarkedDocument) and document.notices:
                    self._noticed.update(document.notices)
            self._record += 1
            at += length
        ids, lengths, marks, names, text_bytes, markers = self.encoder.encode(documents)
        self._text_bytes += text_bytes
        skips += [(SkippedRecord(*places[i], EMPTY), False) for i in np.flatnonzero(lengths == 0)]
        for skip, is_fault in sorted(skips, key=lambda pair: pair[0].record):
            writer.skip(skip, is_fault)
        kept = lengths > 0
        if marks:
            marks = Marks(marks.counts[kept], marks.items)
            writer.marks.holds["markers"] += markers
            writer.marks.add_names(names)
        kept_places = np.array(places, np.int64).reshape(-1, 2)[kept]
        writer.add(ids, lengths[kept], kept_places, marks, list(compress(notes, kept)))
        writer.add_fields(compress(values, kept))

    def _split(self, document: Document) -> SplitDocument:
        """Split a long text where no id changes, so that no engine holds much of it at once."""
        try:
            try:
                split = self.encoder.split(document, self._longest)
            except UnicodeEncodeError:
                split = self.encoder.split(_without_surrogates(document), self._longest)
                self._noticed[SURROGATES] += 1
        except NoBreakError:
            self._has_refused = True
            raise BadRecordError(
                "no-break",
                f"the text runs for over {self._longest:,} characters with no place to cut it. "
                f"That limit grows with --max-record-size, now "
                f"{format_size(self._setup.record_limit)}. Raise it",
            ) from None
        if self.encoder.holds_special_text(document):
            self._noticed[SPECIAL_TEXT] += 1
        return split


def _without_surrogates(document: Document) -> Document:
    if isinstance(document, MarkedDocument):
        document.spans = [
            (without_surrogates(span) if isinstance(span, str) else span, style)
            for span, style in document.spans
        ]
    return without_surrogates(document) if isinstance(document, str) else document


class Task(msgspec.Struct):
    """Announces a chunk, and says how many messages of records follow."""

    key: str
    messages: int


class Progressed(msgspec.Struct, tag=True):
    share: float


class Finished(msgspec.Struct, tag=True):
    written: WrittenChunk
    note: str  # It is for the user, such as why the fast engine was not used.


class Failed(msgspec.Struct, tag=True):
    message: str
    wrong_engine: str = ""


Reply = Progressed | Finished | Failed


class Worker:
    """Makes chunks, in a process of its own or in the caller's, and turns errors into replies."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._builder: ChunkBuilder | None = None

    def warm_up(self) -> None:
        with suppress(CorpusmillError, OSError):  # The first chunk meets it again, and reports it.
            self._builder = ChunkBuilder(self._setup)

    def run(
        self, key: str, messages: list[RecordMessage], advance: Callable[[float], None]
    ) -> Finished | Failed:
        try:
            with explain_os_errors(self._setup.folder):
                self._builder = self._builder or ChunkBuilder(self._setup)
                path = CorpusFolder(self._setup.folder).chunk(
                    self._builder.make(key, messages, advance)
                )
                return Finished(WrittenChunk.at(path), self._builder.encoder.warning)
        except EngineMismatchError as error:
            assert self._builder
            return Failed(str(error), self._builder.encoder.engine)
        except CorpusmillError as error:
            return Failed(str(error))


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    worker = Worker(pickle.loads(receive(requests, bytes)))
    worker.warm_up()
    collect_rarely()
    while True:
        task = receive(requests, Task)
        messages = [receive(requests, RecordMessage) for _ in range(task.messages)]
        send(replies, worker.run(task.key, messages, lambda s: send(replies, Progressed(s))))
