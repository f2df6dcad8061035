"""Word and PDF. A file is one record, whose text `word` or `pdf` extracts."""

from collections.abc import Iterator

from corpusmill._base.units import format_size
from corpusmill._read.blocks import InputFile, RecordBlock
from corpusmill._read.raw import extraction
from corpusmill._read.raw.extraction import NoTextError, RawHeader
from corpusmill._read.streams import Stream


def read_word(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    return _read_whole(stream, file, "word.word_text")


def read_pdf(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    extraction.library("pypdfium2", "PDF files")
    return _read_whole(stream, file, "pdf.pdf_text")


def _read_whole(stream: Stream, file: InputFile, extractor: str) -> Iterator[RecordBlock]:
    builder = extraction.begin(file, "document")
    header = RawHeader(extractor, options={"limit": file.record_limit})
    extraction.add(builder, 1, header, stream.read(file.record_limit + 1))
    yield builder.take()


def too_large(limit: int) -> NoTextError:
    detail = f"it unpacks to more than the limit of {format_size(limit)} allows"
    return NoTextError("too-large", f"{detail}. Raise the limit with --max-record-size")
