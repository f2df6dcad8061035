"""The probe: a look at the start of each file, before the job, to learn if records are examples.

That must be known first, because it decides the shape, and the shape is in every chunk's key. The
records are read as examples if those of any file are, so the probe ends at the first such file.

It reads one block of a large file. It reads a small file to its end and keeps the records for the
job, so that a folder of many small files is read only once. Plain text cannot hold examples, and is
left out by its name. An option that says what the records are, such as --text-key, spares the probe
altogether.

Two kinds of input would take a large part of the job's time to probe in full: a large archive,
which would be unpacked twice, and many large remote files. Of those the probe sees only the first
file. In the rare input that has plain text there and examples further on, the job meets them, and
stops with the advice to add --examples.
"""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import IO, NamedTuple

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import MB
from corpusmill._read import formats
from corpusmill._read.blocks import BAD, BLOCK_SIZE, RecordBlock, WantedFields
from corpusmill._read.examples import FoundExamples
from corpusmill._read.reader import SourceReader
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Contents, FileContents, Source

_SMALL_FILE = BLOCK_SIZE  # Its first block is all of it.
_MAX_SPOOL = 512 * MB  # Small files beyond this much are read again by the job.
_LARGE_ARCHIVE = 16 * MB


def probe(
    sources: Iterable[Source],
    settings: ReadSettings,
    stops_at_bad_record: bool,
    keep_below: int = _SMALL_FILE,
) -> FoundExamples | None:
    """Return what was found if the records are examples, and None if they are plain text.

    For plain text, this sets the `contents` of small sources with less text than `keep_below`.
    """
    spool, kept, has_seen_large_remote = _Spool(), [], False
    for index, source in enumerate(sources):
        # The first source is probed whatever its name, as a single download is often named wrongly.
        if index > 0 and not _may_have_user_fields(source, settings):
            continue
        is_small = 0 < formats.text_size(source.path, source.size) < min(keep_below, _SMALL_FILE)
        if source.open and not source.local_path and source.size >= _SMALL_FILE:
            if has_seen_large_remote:
                continue
            has_seen_large_remote = True
        try:
            start = _read_start(source, settings, stops_at_bad_record, is_small and spool.has_room)
        except CorpusmillError:
            if not source.local_path:
                raise  # A second try could be slow, or find other records.
            break  # The job meets the same error, once it has done and kept the work before it.
        if start.examples:
            return start.examples
        if start.stops_the_job:
            break
        if start.contents and (load := spool.add(start.contents)):
            kept.append((source, load))
    # Only now is it certain that the records are plain text, so the job can use what was read.
    for source, load in kept:
        source.contents = load
    return None


def _may_have_user_fields(source: Source, settings: ReadSettings) -> bool:
    if not source.open or formats.archive_by_name(source.path):
        return True
    format = formats.expected_format(source.path, settings.format)
    return format is None or format.has_user_fields


class _Start(NamedTuple):
    """What the start of a source has shown."""

    contents: Contents | None = None  # These are all its records, if they are few.
    examples: FoundExamples | None = None
    stops_the_job: bool = False


def _read_start(
    source: Source, settings: ReadSettings, stops_at_bad_record: bool, may_keep: bool
) -> _Start:
    """Have the readers find the text of each file in a source."""
    notes: list[str] = []
    reader = SourceReader(source, settings, WantedFields(), notes)
    blocks, size = [], 0
    for block in reader.until_examples():
        if stops_at_bad_record and BAD in block.kinds:
            return _Start(stops_the_job=True)  # The rest of the record may unpack to gigabytes.
        if block.file.member and source.size >= _LARGE_ARCHIVE and block.kinds - {BAD}:
            return _Start()
        size += len(block.data) + block.table.nbytes
        may_keep = may_keep and size <= 4 * _SMALL_FILE  # A small file can unpack to any size.
        if may_keep:
            blocks.append(block)
        else:
            reader.skim()
    if reader.examples:
        return _Start(examples=reader.examples)
    contents = Contents(_by_file(blocks), notes, reader.passed_over, (*reader.omitted.values(),))
    return _Start(contents if may_keep else None)


def _by_file(blocks: list[RecordBlock]) -> list[FileContents]:
    return [
        FileContents(
            file.member,
            file.format,
            file.unit,
            file.text_key,
            file.text_field,
            [(block.data, block.table.tobytes()) for block in file_blocks],
        )
        for file, file_blocks in groupby(blocks, lambda block: block.file)
    ]


class _Spool:
    """Holds the contents of small sources in a nameless temporary file, which no kill leaves."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._position_lock = threading.Lock()  # Threads that load share the position in the file.
        self._size = 0
        self.has_room = True

    def add(self, contents: Contents) -> Callable[[], Contents] | None:
        """Return a function that gives the contents back, or None if they cannot be stored."""
        try:
            data = msgspec.msgpack.encode(contents)
        except UnicodeEncodeError:  # A field's name holds a lone surrogate.
            return None
        try:
            is_written = self._open().write(data) == len(data)
        except OSError:
            is_written = False
        offset, self._size = self._size, self._size + len(data)
        self.has_room = is_written and self._size < _MAX_SPOOL
        return partial(self._load, offset, len(data)) if is_written else None

    def _open(self) -> IO[bytes]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)  # It lives as long as the sources do.
        return self._file

    def _load(self, offset: int, size: int) -> Contents:
        with self._position_lock:
            file = self._open()
            file.seek(offset)
            data = file.read(size)
        return msgspec.msgpack.decode(data, type=Contents)
