"""A source to blocks of records: unwrap it, tell its format, and hand it to its reader."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from corpusmill._base.errors import CorpusmillError, explain_os_errors, first_line
from corpusmill._base.files import display_path, retry, stamp_of
from corpusmill._read import fields, formats
from corpusmill._read.blocks import JSON, InputFile, RecordBlock, ResumePoint, WantedFields
from corpusmill._read.csv_files import read_csv
from corpusmill._read.encodings import as_utf8
from corpusmill._read.json_files import read_json
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Source
from corpusmill._read.streams import SteadyFile, Stream, decompressed
from corpusmill._read.text import read_fasta, read_text

_DEEPEST_ARCHIVE = 3
_SAMPLE_RECORDS = 100
_SPREADSHEET = re.compile(r"\.(xls[xmb]?|ods|numbers)$", re.IGNORECASE)
# What decompressors and Arrow raise, by module, so that none need be imported to name its errors.
_DAMAGE = re.compile(r"(zlib(_ng)?|gzip|_?lzma|tarfile|zipfile|pyarrow|.*zstd)\b")


class SourceReader:
    """One pass over one source."""

    def __init__(
        self,
        source: Source,
        settings: ReadSettings,
        wanted: WantedFields,
        notes: list[str],
        start: ResumePoint | None = None,
    ) -> None:
        self.source, self._settings, self._wanted, self._start = source, settings, wanted, start
        self._notes = notes
        self.passed_over: list[tuple[str, str]] = []
        self._raw: SteadyFile | None = None
        self._file = self._new_file("")

    @property
    def consumed(self) -> int:
        """Stored bytes read so far."""
        before = self._start.offset if self._start else 0
        return min(before + self._raw.consumed, self.source.size) if self._raw else 0

    def _new_file(self, member: str) -> InputFile:
        file = InputFile(self.source.path, member, self._settings, self._wanted, self._notes)
        file.start = None if member else self._start
        if not self._wanted.whole:
            file.key = next(iter(self._wanted.keys), file.start.key if file.start else None)
        return file

    def __iter__(self) -> Iterator[RecordBlock]:
        with explain_os_errors(display_path(self.source.path)):
            try:
                for block in filter(len, self._blocks()):
                    if block.file.key is None and not self._wanted.whole:
                        _find_key(block)
                    yield block
            except Exception as error:
                if not _is_damage(error):
                    raise
                raise self._damaged(error) from None
            self._check_unchanged()

    def _damaged(self, error: Exception) -> CorpusmillError:
        if "too much memory" in str(error):
            return self._file.error(
                "it was compressed with a window above the limit of 128 MB. "
                "Unpack it first with `zstd -d --long=31`."
            )
        return self._file.error(
            f"the file is cut short or damaged ({first_line(error)}). "
            "Download or copy it again; finished work is kept."
        )

    def _check_unchanged(self) -> None:
        if path := self.source.local_path:
            now = retry(lambda: os.stat(path))
            if now.st_size != self.source.size:
                raise self._new_file("").error(
                    "the file changed while it was being read. "
                    "Run the same command when it is complete; finished work is kept."
                )
            if stamp_of(now) != self.source.stamp:
                self.source.stamp = ""

    def _blocks(self) -> Iterator[RecordBlock]:
        if self.source.objects:
            yield from self.source.objects.blocks(self._file)
            return
        if self.source.tables:
            from corpusmill._read.columnar import read_tables

            yield from read_tables(self.source.tables(), self._file)
            return
        assert self.source.open
        url = None if self.source.local_path else self.source.path
        with SteadyFile(self.source.open, self.source.size, url) as self._raw:
            yield from self._unwrap(Stream(self._raw), self._file, 0)

    def _unwrap(self, stream: Stream, file: InputFile, depth: int) -> Iterator[RecordBlock]:
        self._file = file
        name = file.member or file.path
        if not stream.peek(1) and formats.is_compressed(name):
            raise EOFError("it is empty")
        stream = decompressed(stream)
        format = self._format(stream, file)
        if format not in formats.ARCHIVES:
            yield from _records(stream, file, format)
            return
        if depth == _DEEPEST_ARCHIVE:
            raise file.error(
                f"archives are read {depth} deep at most. Unpack the outer ones first."
            )
        from corpusmill._read.archives import tar_members, zip_members

        def inside(member: str) -> str:
            member = member.encode(errors="replace").decode()
            return f"{file.member}/{member}" if file.member else member

        def pass_over(member: str, why: str) -> None:
            self.passed_over.append((inside(member), why))

        members = tar_members if format == "tar" else zip_members
        for member, content in members(stream, self._settings.format, pass_over):
            yield from self._unwrap(content, self._new_file(inside(member)), depth + 1)
            self._file = file

    def _format(self, stream: Stream, file: InputFile) -> str:
        head, name = stream.peek(512), file.member or file.path
        if _SPREADSHEET.search(name) or head.startswith(b"\xd0\xcf\x11\xe0"):
            raise file.error("this is a spreadsheet. Save it as 'CSV UTF-8' and give that file.")
        by_name = formats.format_of(name)
        if head.startswith(b"PK\x03\x04") and by_name != "zip" and b".xml" in stream.peek(4096):
            raise file.error("this is an office document. Save it as 'CSV UTF-8' or plain text.")
        if head.startswith(b"PK\x03\x04") or head[257:265] in (b"ustar\x0000", b"ustar  \0"):
            return "zip" if head.startswith(b"PK\x03\x04") else "tar"
        if by_name not in formats.ARCHIVES and self._settings.format != "auto":
            return self._settings.format
        if head.startswith((b"PAR1\x15", b"ARROW1\0")):
            return "parquet" if head.startswith(b"PAR1") else "arrow"
        if by_name or re.match(rb'(\xef\xbb\xbf)?[\s\[]*{\s*"', head):
            return by_name or "json"
        raise file.error(f"the file's format is not known. {formats.FORMATS}")


def _records(stream: Stream, file: InputFile, format: str) -> Iterator[RecordBlock]:
    if format in ("parquet", "arrow"):
        from corpusmill._read.columnar import read_arrow, read_parquet

        return (read_parquet if format == "parquet" else read_arrow)(stream, file)
    stream = as_utf8(stream, file)
    if format in ("json", "jsonl"):
        return read_json(stream, file, named_lines=format == "jsonl")
    if format in ("csv", "tsv"):
        return read_csv(stream, file, b"," if format == "csv" else b"\t")
    return (read_fasta if format == "fasta" else read_text)(stream, file)


def _find_key(block: RecordBlock) -> None:
    """Settle the file's text field from its first records."""
    if JSON in block.kinds:
        samples = []
        for record in block.cut(min(len(block), _SAMPLE_RECORDS))[0].records():
            with suppress(ValueError, RecursionError):
                samples.append(json.loads(record.decode(errors="replace"), strict=False))
        block.file.key = fields.find_text(samples, block.file)


def _is_damage(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno is None  # as gzip, bz2 and Arrow report bad data
    is_unsupported = isinstance(error, EOFError | NotImplementedError)
    return is_unsupported or bool(_DAMAGE.match(type(error).__module__))
