"""Plain text, in which a record is a file, a paragraph, a line, or what a separator ends."""

import re
from collections.abc import Iterator

from corpusmill._base.units import MB
from corpusmill._read.blocks import LINE, TEXT, BlockBuilder, InputFile, RecordBlock
from corpusmill._read.splitting import read_lines, read_separated
from corpusmill._read.streams import Stream

_PARAGRAPH_BREAK = re.compile(rb"\n(?:[ \t\r]*+\n)++")
_BLANK_LINES = re.compile(rb"(?:[ \t\r]*+\n)++")
_MIN_PARAGRAPH_BREAKS = 4  # A few stray blank lines do not make paragraphs of a file of lines.


def read_text(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    if file.text_key not in (None, "text"):
        file.note("plain text has no fields, so --text-key does not apply")
    if file.settings.separator:
        return read_separated(stream, file, _pattern_of(file.settings.separator), _add_text)
    unit: str = file.settings.document_per
    if unit == "auto":
        unit = _likely_unit(stream.peek())
        file.note(f"each {unit} is a document (see --document-per and --separator)")
    if unit == "line":
        return read_lines(stream, file, LINE)
    if unit == "paragraph":
        return read_separated(stream, file, _PARAGRAPH_BREAK, _add_text)
    return _read_whole(stream, file)


def _pattern_of(separator: str) -> re.Pattern[bytes]:
    """A line break in --separator, real or written as a backslash and n, matches CRLF too."""
    parts = re.split(r"\\n|\n", separator)
    return re.compile(rb"\r?\n".join(re.escape(part.encode()) for part in parts))


def _likely_unit(head: bytes) -> str:
    if len(head) <= MB:  # A head is 1 MiB, so this one is the whole file.
        return "file"
    return "paragraph" if len(_PARAGRAPH_BREAK.findall(head)) >= _MIN_PARAGRAPH_BREAKS else "line"


def _read_whole(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    builder = BlockBuilder(file)
    data = stream.read(file.record_limit + 1)
    if len(data) > file.record_limit:
        detail = f"{file.too_large_message}, or use --document-per paragraph"
        builder.add_bad(1, "too-large", detail)
    else:
        _add_text(builder, b"" if data.isspace() else data, 1)
    yield builder.take()


def _add_text(builder: BlockBuilder, text: bytes, line: int) -> None:
    """Add a text without the blank lines around it. The spaces within its lines are kept."""
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n")
    if blank := _BLANK_LINES.match(text):
        text = text[blank.end() :]
    last_line_end = text.find(b"\n", len(text.rstrip()))
    if last_line_end >= 0:
        text = text[:last_line_end]
    builder.add(text.rstrip(b"\r"), line, TEXT)
