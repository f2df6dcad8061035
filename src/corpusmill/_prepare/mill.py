"""One chunk's work: shape its records, encode them and write the file."""

from collections import Counter
from collections.abc import Callable

import msgspec
import numpy as np

from corpusmill._base.files import replacing
from corpusmill._base.units import format_size
from corpusmill._encode.encoder import Encoder, Part
from corpusmill._encode.pieces import NoBreakError, longest_unbroken
from corpusmill._encode.tokenizer import TokenizerInfo
from corpusmill._shape.records import BadRecordError, without_surrogates
from corpusmill._shape.settings import ShapeSettings
from corpusmill._shape.shaper import Shaper
from corpusmill._store.chunk import EMPTY, ChunkWriter, Skip, chunk_name
from corpusmill._store.folder import Folder

SURROGATES = "lone-surrogate"


class Setup(msgspec.Struct):
    folder: str
    tokenizer: TokenizerInfo
    tokenizer_json: bytes
    shape: ShapeSettings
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
        self._shaper = Shaper(setup.shape, setup.tokenizer, self.encoder.added_tokens)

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
            if self._has_refused:
                pending.path = folder.chunk(chunk_name(key, engine, self._setup.record_limit))
        return pending.path.name

    def _grind(self, batch: Batch, writer: ChunkWriter) -> None:
        parts: list[Part] = []
        firsts, places, skips, at = [], [], [], 0
        for length, line, kind in np.frombuffer(batch.table, np.int64).reshape(-1, 3).tolist():
            try:
                found = self._parts(batch.data[at : at + length], kind, batch.key)
            except BadRecordError as bad:
                skips.append(Skip(self._record, line, bad.reason, bad.detail))
            else:
                firsts.append(len(parts))
                places.append((self._record, line))
                parts += found
            self._record += 1
            at += length
        self._text_bytes += sum(len(part) for part in parts if isinstance(part, bytes))
        encoded = self.encoder.encode(parts)
        borders = np.concatenate([[0], np.cumsum(encoded.lengths)])
        lengths = np.diff(borders[[*firsts, len(parts)]])
        skips += [Skip(*places[i], EMPTY) for i in np.flatnonzero(lengths == 0)]
        for skip in sorted(skips, key=lambda skip: skip.record):
            writer.skip(skip)
        kept = lengths > 0
        writer.add(encoded.ids, lengths[kept], np.array(places, np.int64).reshape(-1, 2)[kept])

    def _parts(self, data: bytes, kind: int, key: str) -> list[Part]:
        document = self._shaper.shape(data, kind, key)
        try:
            try:
                parts = self.encoder.parts(document, self._longest)
            except UnicodeEncodeError:
                mended = [without_surrogates(s) if isinstance(s, str) else s for s in document]
                parts = self.encoder.parts(mended, self._longest)
                self._noticed[SURROGATES] += 1
        except NoBreakError:
            self._has_refused = True
            raise BadRecordError(
                "no-break",
                f"the text runs for over {self._longest:,} characters with no place to cut it. "
                f"That limit grows with --max-record-size, now "
                f"{format_size(self._setup.record_limit)}. Raise it",
            ) from None
        self.encoder.notice(document, self._noticed)
        return parts
