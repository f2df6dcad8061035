"""From a source to blocks of records: unpack it, tell its format, and hand it to its reader."""

import errno
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module

import numpy as np

from corpusmill._base.errors import CorpusmillError, explain_os_errors, first_line
from corpusmill._base.files import display_path, retry, stamp_of
from corpusmill._base.units import KB, MB
from corpusmill._read import formats
from corpusmill._read.blocks import (
    BAD,
    JSON,
    NUMBER,
    BlockBuilder,
    FileOmission,
    InputFile,
    RecordBlock,
    ResumePoint,
    WantedFields,
)
from corpusmill._read.encodings import as_utf8
from corpusmill._read.examples import FoundExamples
from corpusmill._read.formats import FORMATS, InputFormat
from corpusmill._read.raw.extraction import NoTextError
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Contents, PassedOver, Source
from corpusmill._read.streams import RetryingFile, Stream, decompressed
from corpusmill._read.text_field import find_text_field

_Reader = Callable[[Stream, InputFile], Iterator[RecordBlock]]

_MAX_ARCHIVE_DEPTH = 3
_SAMPLE_RECORDS = 100  # So many JSON records are looked at to find the text.

_ZIP_MAGIC = b"PK\x03\x04"
_EPUB_MAGIC = b"application/epub+zip"  # This is the zip's first file, which is not compressed.
_TAR_MAGICS = (b"ustar\x0000", b"ustar  \0")  # They lie at offset 257.
_OLD_OFFICE_MAGIC = b"\xd0\xcf\x11\xe0"
_SPREADSHEET_SUFFIX = re.compile(r"\.(xls[xmb]?|ods|numbers)$", re.IGNORECASE)
_WORD_SUFFIX = re.compile(r"\.(doc[xm]?|odt|pages)$", re.IGNORECASE)
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?[\s\[]*{\s*"')
# The errors of decompressors and Arrow are known by their modules, so that none need be imported.
_DAMAGE_MODULES = re.compile(r"(zlib(_ng)?|gzip|_?lzma|tarfile|zipfile|pyarrow|.*zstd)\b")

_DATASETS_MEMORY = 500 * MB  # This includes Arrow and the Hub's client.
_REMOTE_CLIENT_MEMORY = 120 * MB
_DECOMPRESSOR_MEMORY = 70 * MB


def reader_memory(sources: list[Source], settings: ReadSettings) -> int:
    """Return the most that reading takes: its libraries, the list of sources and a few records."""
    if any(source.tables for source in sources):
        libraries = _DATASETS_MEMORY
    else:
        libraries = formats.library_memory(source.path for source in sources)
        if any(not source.local_path for source in sources):
            libraries += _REMOTE_CLIENT_MEMORY
        if any(formats.is_compressed(source.path) for source in sources):
            libraries += _DECOMPRESSOR_MEMORY
    return libraries + 2 * KB * len(sources) + 4 * settings.record_limit


class SourceReader:
    """One pass over one source. Iterating it yields blocks, none of which is empty.

    It adds to `notes` what the user should know of how the source was read.
    """

    def __init__(
        self,
        source: Source,
        settings: ReadSettings,
        wanted: WantedFields,
        notes: list[str],
        start: ResumePoint | None = None,
    ) -> None:
        self._source, self._settings, self._wanted = source, settings, wanted
        self._notes, self._start = notes, start
        self.passed_over: PassedOver = []  # These are members of archives.
        self.omitted: dict[tuple[str, str], FileOmission] = {}
        self._stored: RetryingFile | None = None
        self._file = self._new_file("")  # This is the file or member that is being read.
        self._is_skimming = False

    @property
    def position(self) -> int:
        """About how many of the source's stored bytes are dealt with."""
        if self._source.contents:
            return self._source.size
        before = self._start.offset if self._start else 0
        return min(before + self._stored.bytes_read, self._source.size) if self._stored else 0

    def skim(self) -> None:
        """From the last block on, read only enough of each file to show which fields it has."""
        self._is_skimming = True

    def _has_shown_enough(self, block: RecordBlock) -> bool:
        return self._is_skimming and bool(block.kinds - {BAD})  # A bad record has no fields.

    @property
    def examples(self) -> FoundExamples | None:
        """What has ended `until_examples` early, if anything has."""
        return self._file.examples

    def __iter__(self) -> Iterator[RecordBlock]:
        yield from self.until_examples()
        if self.examples:  # They lie where the probe does not look, such as deep in an archive.
            raise CorpusmillError(
                f"{self._file.name}: the records are examples. To read the input as such:",
                add_flags=self.examples.flags,
            )

    def until_examples(self) -> Iterator[RecordBlock]:
        """Yield the blocks up to the first file that has examples in place of a text field."""
        with explain_os_errors(display_path(self._source.path)):
            try:
                for block in filter(len, self._read_source()):
                    if block.file.text_key is None and not self._wanted.whole:
                        _find_text_of_json(block)
                    if self.examples:
                        return
                    yield block
                    # A file may be an archive with more members, so `_read_file` ends it instead.
                    if not self._source.open and self._has_shown_enough(block):
                        break
            except Exception as error:
                if not _is_damage(error):
                    raise
                raise self._damage_error(error) from None
            self._check_unchanged()

    def _new_file(self, member: str) -> InputFile:
        file = InputFile(self._source.path, member, self._settings, self._wanted, self._notes)
        file.omitted = self.omitted
        if not member:
            file.start = self._start
        if self._wanted.keys and not self._wanted.whole:
            file.text_key = self._wanted.keys[0]
        elif file.start:
            file.text_key = file.start.text_key
        return file

    def _read_source(self) -> Iterator[RecordBlock]:
        source = self._source
        if source.contents:
            yield from self._replay(source.contents())
        elif source.records:
            yield from source.records.blocks(self._file)
        elif source.tables:
            from corpusmill._read.columnar import read_tables

            yield from read_tables(source.tables(), self._file)
        else:
            assert source.open
            url = None if source.local_path else source.path
            with RetryingFile(source.open, source.size, url) as self._stored:
                yield from self._read_file(Stream(self._stored), self._file, depth=0)

    def _replay(self, contents: Contents) -> Iterator[RecordBlock]:
        """Yield the blocks that the probe has read."""
        self._notes += contents.notes
        self.passed_over += contents.passed_over
        self.omitted.update(((x.member, x.reason), x) for x in contents.omitted)
        for kept in contents.files:
            file = self._file = self._new_file(kept.member)
            file.format = kept.format
            file.unit, file.text_key, file.text_field = kept.unit, kept.text_key, kept.text_field
            for data, table in kept.blocks:
                yield RecordBlock(file, data, np.frombuffer(table, np.int64).reshape(-1, 3))

    def _read_file(self, stream: Stream, file: InputFile, depth: int) -> Iterator[RecordBlock]:
        """Read a file that lies within `depth` archives."""
        self._file, last = file, 0
        try:
            for block in self._read_content(stream, file, depth):
                if block.file is file and len(block):
                    last = int(block.table[-1, NUMBER])
                yield block
        except (CorpusmillError, MemoryError):
            raise
        except Exception as error:
            # A folder of pages or documents is bound to have a broken one, which costs only itself.
            format = FORMATS.get(file.format) or formats.format_by_name(file.member or file.path)
            if not (format and format.is_raw) or _is_failure_of_machine(error):
                raise
            yield _rest_as_bad_record(file, last + 1, error)

    def _read_content(self, stream: Stream, file: InputFile, depth: int) -> Iterator[RecordBlock]:
        if not stream.peek(1) and formats.is_compressed(file.member or file.path):
            raise EOFError("it is empty")
        stream = decompressed(stream)
        try:
            format = _detect_format(stream, file)
        except _UnreadFormatError as error:
            if formats.is_raw(file.member or file.path):
                raise NoTextError("invalid-document", str(error)) from None
            raise file.error(f"{error}.") from None
        if isinstance(format, str):
            yield from self._read_archive(format, stream, file, depth)
            return
        if self._is_skimming and not format.has_user_fields:
            return
        file.format = format.name
        for block in _reader_of(format)(as_utf8(stream, file) if format.is_text else stream, file):
            yield block
            if self._has_shown_enough(block):
                return

    def _read_archive(
        self, kind: str, stream: Stream, archive: InputFile, depth: int
    ) -> Iterator[RecordBlock]:
        if depth == _MAX_ARCHIVE_DEPTH:
            raise archive.error(
                f"archives are read {depth} deep at most. Unpack the outer ones first."
            )
        from corpusmill._read.archives import tar_members, zip_members

        members = tar_members if kind == "tar" else zip_members
        for member in members(stream, archive):
            name = member.name.encode(errors="replace").decode()
            if archive.member:
                name = f"{archive.member}/{name}"
            if member.content is None:
                self.passed_over.append((name, member.reason))
            else:
                yield from self._read_file(member.content, self._new_file(name), depth + 1)
                if self.examples:
                    return
                self._file = archive

    def _damage_error(self, error: Exception) -> CorpusmillError:
        if "too much memory" in str(error):  # Zstandard's error has no code, only these words.
            return self._file.error(
                "it was compressed with a window above the limit of 128 MB. "
                "Unpack it first with `zstd -d --long=31`."
            )
        return self._file.error(
            f"the file is cut short or damaged ({first_line(error)}). "
            "Download or copy it again; finished work is kept."
        )

    def _check_unchanged(self) -> None:
        """Refuse a file whose size or bytes changed. One that was only touched loses its stamp."""
        if path := self._source.local_path:
            now = retry(lambda: os.stat(path))
            is_touched = stamp_of(now) != self._source.stamp
            if now.st_size != self._source.size or (
                is_touched and self._stored and not self._stored.is_as_it_was_read()
            ):
                raise self._new_file("").error(
                    "the file changed while it was being read. "
                    "Run the same command when it is complete; finished work is kept."
                )
            if is_touched:
                self._source.stamp = ""


class _UnreadFormatError(Exception):
    """A file is in a format that is known, and not read."""


def _rest_as_bad_record(file: InputFile, number: int, error: Exception) -> RecordBlock:
    if number == 1 and file.unit == "line":
        file.unit = "document"
    builder = BlockBuilder(file)
    if isinstance(error, NoTextError):
        builder.add_bad(number, error.reason, error.detail)
    else:
        detail = (
            f"the file is cut short or damaged ({first_line(error)}). Download or copy it again"
        )
        builder.add_bad(number, "damaged-file", detail)
    return builder.take()


def _is_failure_of_machine(error: Exception) -> bool:
    """A damaged zip's index can point before the file's start, which is an invalid argument."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


def _reader_of(format: InputFormat) -> _Reader:
    module, _, function = format.reader.rpartition(".")
    reader: _Reader = getattr(import_module(f"{__package__}.{module}"), function)
    return reader


def _detect_format(stream: Stream, file: InputFile) -> InputFormat | str:
    """Return a decompressed file's format, or "tar" or "zip" if it is an archive.

    An archive's first bytes count most, then --format, a format's first bytes, and the name.
    """
    head, name = stream.peek(512), file.member or file.path
    archive, named = formats.archive_by_name(name), formats.format_by_name(name)
    given = None if archive else FORMATS.get(file.settings.format)
    expected = given or named
    # This comes first so that a format may itself be a zip file, as Word's and Excel's are.
    is_office = expected and expected.is_raw and expected.is_compressed
    if expected and (is_office or head.startswith(expected.magic)):
        return expected
    is_container = head.startswith((_ZIP_MAGIC, _OLD_OFFICE_MAGIC))
    if not named and is_container and _WORD_SUFFIX.search(name):
        raise _UnreadFormatError(
            "this document's format is not read. Save it as .docx or as plain text"
        )
    if (not named and _SPREADSHEET_SUFFIX.search(name)) or head.startswith(_OLD_OFFICE_MAGIC):
        raise _UnreadFormatError(
            "this spreadsheet's format is not read. Save it as .xlsx or 'CSV UTF-8'"
        )
    if head.startswith(_ZIP_MAGIC):
        if archive != "zip" and _EPUB_MAGIC in head:
            return FORMATS["epub"]
        if archive != "zip" and b".xml" in stream.peek(4096):
            raise _UnreadFormatError(
                "this is an office document under another name. Name it .docx or .xlsx, or save it "
                "as plain text or 'CSV UTF-8'"
            )
        return "zip"
    if head[257:265] in _TAR_MAGICS:
        return "tar"
    by_magic = formats.format_by_magic(head)
    if by_magic and by_magic.is_raw and named and not named.is_raw:
        by_magic = None  # A text may well begin as a raw format does.
    if format := given or by_magic or named or archive:
        return format
    if _JSON_START.match(head):
        return FORMATS["json"]
    if b"<mediawiki" in head:
        return FORMATS["wikipedia"]
    raise file.error(f"the file's format is not known. {formats.known_formats_message()}")


def _find_text_of_json(block: RecordBlock) -> None:
    """Settle which field holds a file's text, if this is its first block with JSON records."""
    if JSON not in block.kinds:
        return
    first_records, _ = block.split(min(len(block), _SAMPLE_RECORDS))
    samples = []
    for record in first_records.records():
        with suppress(ValueError, RecursionError):  # A worker reports the broken record.
            samples.append(json.loads(record.decode(errors="replace"), strict=False))
    block.file.text_key = find_text_field(samples, block.file)


def _is_damage(error: Exception) -> bool:
    """Tell whether an error means that the bytes of a file are wrong."""
    if isinstance(error, OSError):
        return error.errno is None  # gzip, bz2 and Arrow report bad data so.
    if isinstance(error, EOFError | NotImplementedError):
        return True
    return bool(_DAMAGE_MODULES.match(type(error).__module__))
