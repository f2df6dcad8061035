"""Turning records into documents' ids, a message at a time, in one process or in several."""

from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, compress
from threading import Thread
from typing import Any, NamedTuple

import msgspec
import numpy as np

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import format_size
from corpusmill._base.workers import SharedWork
from corpusmill._read.records import (
    BadRecordError,
    GrownTooLargeError,
    kept_values,
    without_surrogates,
)
from corpusmill._shape.context import Markers, ShapeContext
from corpusmill._shape.images import MissingImageError
from corpusmill._shape.shaper import Shape
from corpusmill._store.chunk import EMPTY, ChunkWriter, SkippedRecord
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


@dataclass
class EncodedRecords:
    """What one message adds to its chunk."""

    size: int
    encoded: EncodedDocuments | None = None
    places: list[tuple[int, int]] = field(default_factory=list)  # Each is a record and a line.
    notes: list[bytes] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    skips: list[tuple[SkippedRecord, bool]] = field(default_factory=list)  # True marks a fault.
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
                setup.trains_spaced_eos,
            )
        )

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


class _Remote:
    """Runs in a helper's process. None only has it load the tokenizer."""

    def __init__(self, setup: WorkerSetup) -> None:
        self._setup = setup
        self._encoder: RecordEncoder | None = None

    def __call__(self, work: Numbered | None) -> EncodedRecords | EngineMismatchError | None:
        self._encoder = self._encoder or RecordEncoder(self._setup)
        try:
            return self._encoder.encode(*work) if work else None
        except EngineMismatchError as error:
            return error


class ChunkWork:
    """One chunk's messages. Helper processes may take some, so that a small input uses all cores.

    A helper takes a message only once it is ready, so the caller never waits for one to start.
    """

    def __init__(self, setup: WorkerSetup, messages: list[RecordMessage], helpers: int) -> None:
        """`messages` is emptied, and each is freed when it is done."""
        firsts = accumulate((len(message.rows()) for message in messages), initial=0)
        self.size = sum(message.size for message in messages)
        self._results: deque[Future[Any]] = deque(Future() for _ in messages)
        self._waiting = deque(zip(zip(firsts, messages, strict=False), self._results, strict=True))
        messages.clear()
        self._shared = SharedWork(_Remote(setup), helpers, runs_here=False)
        for _ in range(helpers):
            Thread(target=self._help, daemon=True).start()

    def _take(self) -> tuple[Numbered, Future[Any]] | None:
        try:
            return self._waiting.popleft()
        except IndexError:
            return None

    def _help(self) -> None:
        # A helper that is stopped or fails before it has taken a message is not missed.
        with suppress(CorpusmillError, ValueError):
            self._shared(None)
            while taken := self._take():
                work, result = taken
                try:
                    result.set_result(self._shared(work))
                except Exception as error:
                    result.set_result(error)
                    return

    def results(self, own: RecordEncoder) -> Iterator[EncodedRecords]:
        """Yield them in order, working on whatever no helper has taken."""
        while self._results:
            following = self._results.popleft()
            while not following.done() and (taken := self._take()):
                work, result = taken
                result.set_result(own.encode(*work))
            if isinstance(found := following.result(), Exception):
                raise found
            yield found

    def close(self) -> None:
        self._waiting.clear()
        self._shared.close()
