"""One chunk's work: shape its records, encode them and write the file."""

from collections import Counter
from collections.abc import Callable
from itertools import compress
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from corpusmill._base.files import replacing
from corpusmill._base.units import format_size
from corpusmill._encode.canonical import Json
from corpusmill._encode.encoder import SPECIAL_TEXT, Cut, Encoder
from corpusmill._encode.pieces import NoBreakError, longest_unbroken
from corpusmill._encode.spans import Document, Marked, Marks
from corpusmill._encode.tokenizer import TokenizerInfo
from corpusmill._shape.cerebras.settings import CerebrasShape
from corpusmill._shape.context import Context
from corpusmill._shape.images import MissingImageError
from corpusmill._shape.markers import Markers
from corpusmill._shape.records import BadRecordError, without_surrogates
from corpusmill._shape.settings import ShapeSettings
from corpusmill._shape.shaper import Shaper
from corpusmill._store.chunk import EMPTY, ChunkWriter, Skip, chunk_name
from corpusmill._store.folder import Folder

if TYPE_CHECKING:
    from corpusmill._shape.cerebras.shaper import CerebrasShaper

SURROGATES = "lone-surrogate"


class Setup(msgspec.Struct):
    folder: str
    tokenizer: TokenizerInfo
    tokenizer_json: bytes
    tokenizer_config: Json
    shape: ShapeSettings
    cerebras: CerebrasShape | None  # in place of `shape`
    image_dir: str
    parse_special: bool
    fast: bool
    record_limit: int


class Batch(msgspec.Struct):
    """Records on their way to a worker. Line numbers count from their segment's first."""

    data: bytes
    table: bytes
    key: str


class Mill:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._longest = longest_unbroken(setup.record_limit)
        self.encoder = Encoder(
            setup.tokenizer, setup.tokenizer_json, setup.parse_special, setup.fast
        )
        markers = Markers(self.encoder.added_tokens)
        context = Context(
            setup.tokenizer, setup.tokenizer_config, markers, setup.parse_special, setup.image_dir
        )
        self._shaper: Shaper | CerebrasShaper
        if setup.cerebras:
            from corpusmill._shape.cerebras import shaper

            self._shaper = shaper.CerebrasShaper(setup.cerebras, context)
        else:
            self._shaper = Shaper(setup.shape, context)

    def make(self, key: str, batches: list[Batch], advance: Callable[[float], None]) -> str:
        """Return the chunk's name. `batches` is emptied as the work goes, to free its memory."""
        folder, engine = Folder(self._setup.folder), self.encoder.engine
        size = sum(len(batch.data) + len(batch.table) for batch in batches)
        if self.encoder.fast:
            self.encoder.fast.start_chunk(size)
        self._noticed: Counter[str] = Counter()
        self._record = self._text_bytes = 0
        self._has_refused = False
        with replacing(folder.chunk(chunk_name(key, engine))) as pending:
            writer = ChunkWriter(pending.file, self._setup.tokenizer.vocab_size)
            while batches:
                batch = batches.pop(0)
                self._grind(batch, writer)
                advance((len(batch.data) + len(batch.table)) / size)
            writer.finish(key, engine, self._text_bytes, self._noticed)
            limit, missing = self._setup.record_limit * self._has_refused, writer.marks.missing
            pending.path = folder.chunk(chunk_name(key, engine, limit, sorted(missing)))
        return pending.path.name

    def _grind(self, batch: Batch, writer: ChunkWriter) -> None:
        cuts, notes, places, skips, at = [], [], [], [], 0
        for length, line, kind in np.frombuffer(batch.table, np.int64).reshape(-1, 3).tolist():
            try:
                document = self._shaper.shape(batch.data[at : at + length], kind, batch.key)
                cuts.append(self._cut(document))
            except BadRecordError as bad:
                skips.append((Skip(self._record, line, bad.reason, bad.detail), bad.is_fault))
                if isinstance(bad, MissingImageError):
                    writer.marks.missing.add(bad.path)
            else:
                note = isinstance(document, Marked) and document.note
                notes.append(note.packed() if note else b"")
                places.append((self._record, line))
                if isinstance(document, Marked) and document.notices:
                    self._noticed.update(document.notices)
            self._record += 1
            at += length
        ids, lengths, marks, names, text_bytes, markers = self.encoder.encode(cuts)
        self._text_bytes += text_bytes
        skips += [(Skip(*places[i], EMPTY), False) for i in np.flatnonzero(lengths == 0)]
        for skip, is_fault in sorted(skips, key=lambda pair: pair[0].record):
            writer.skip(skip, is_fault)
        kept = lengths > 0
        if marks:
            marks = Marks(marks.counts[kept], marks.items)
            writer.marks.holds["markers"] += markers
            writer.marks.name(names)
        kept_places = np.array(places, np.int64).reshape(-1, 2)[kept]
        writer.add(ids, lengths[kept], kept_places, marks, list(compress(notes, kept)))

    def _cut(self, document: Document) -> Cut:
        try:
            try:
                cut = self.encoder.cut(document, self._longest)
            except UnicodeEncodeError:
                cut = self.encoder.cut(_mended(document), self._longest)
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
        return cut


def _mended(document: Document) -> Document:
    if isinstance(document, Marked):
        document.spans = [
            (without_surrogates(span) if isinstance(span, str) else span, style)
            for span, style in document.spans
        ]
    return without_surrogates(document) if isinstance(document, str) else document
