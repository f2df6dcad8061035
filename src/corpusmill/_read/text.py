"""Plain text, in which a record is a file, a run of lines, a paragraph, a line, or what a
separator ends.
"""

import re
from collections.abc import Iterator
from functools import partial

from corpusmill._base.units import MB
from corpusmill._read.blocks import LINE, TEXT, BlockBuilder, InputFile, RecordBlock
from corpusmill._read.joining import PARAGRAPH_BREAK, document_ranges
from corpusmill._read.splitting import (
    LINE_FEED,
    TakenRecords,
    leading_blank_lines,
    line_ends,
    read_lines,
    read_separated,
    split_stream,
)
from corpusmill._read.streams import Stream

_BLANK_LINES = re.compile(rb"(?:[ \t\r]*+\n)++")
_MIN_PARAGRAPH_BREAKS = 4  # A few stray blank lines do not make paragraphs of a file of lines.


def read_text(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    if file.text_key not in (None, "text"):
        file.note("plain text has no fields, so --text-key does not apply")
    if file.settings.separator:
        return read_separated(stream, file, _pattern_of(file.settings.separator), _add_text)
    unit: str = file.settings.document_per
    if unit == "auto":
        unit = _choose_unit(stream.peek(), file)
    if unit == "joined":
        return split_stream(stream, file, partial(_split_joined, file), LINE_FEED)
    if unit == "line":
        return read_lines(stream, file, LINE)
    if unit == "paragraph":
        return read_separated(stream, file, PARAGRAPH_BREAK, _add_text)
    return _read_whole(stream, file)


def _pattern_of(separator: str) -> re.Pattern[bytes]:
    """A line break in --separator, real or written as a backslash and n, matches CRLF too."""
    parts = re.split(r"\\n|\n", separator)
    return re.compile(rb"\r?\n".join(re.escape(part.encode()) for part in parts))


def _choose_unit(head: bytes, file: InputFile) -> str:
    if len(head) <= MB:  # A head is 1 MiB, so this one is the whole file.
        file.note("each file is a document (see --document-per and --separator)")
        return "file"
    unit = "paragraph" if len(PARAGRAPH_BREAK.findall(head)) >= _MIN_PARAGRAPH_BREAKS else "line"
    if file.wanted.whole:  # A template, a hook or a table of prompts takes them one by one.
        file.note(f"each {unit} is a record (see --document-per and --separator)")
        return unit
    if not file.settings.joins_long_text:
        file.note(f"each {unit} is a document (see --document-per and --separator)")
        return unit
    file.note(f"its {unit}s are joined into documents of about 12 kB (see --document-per)")
    return "joined"


def _split_joined(file: InputFile, buffer: bytes, first_line: int, is_last: bool) -> TakenRecords:
    text = buffer.replace(b"\r\n", b"\n") if b"\r" in buffer else buffer
    builder, line, used = BlockBuilder(file), first_line, 0
    for start, used in document_ranges(text, is_last):
        document = text[start:used]
        if is_last and used == len(text):
            document = document.rstrip(b"\x1a")  # DOS ends a file so.
        for part in _readable_parts(document, file.record_limit):
            if part and not part.isspace():
                _add_text(builder, part, line + leading_blank_lines(part))
            line += part.count(b"\n")
    lines_used = line - first_line
    if lines_used and len(text) != len(buffer):
        used = int(line_ends(buffer)[lines_used - 1])
    return TakenRecords(builder.take(), used, lines_used)


def _readable_parts(document: bytes, limit: int) -> list[bytes]:
    """Set a line apart if it will be a bad record, so that it takes no other line with it."""
    if len(document) <= limit and _is_utf8(document):
        return [document]
    parts = [b""]
    for line in re.findall(rb"[^\n]*+\n|[^\n]++", document):
        if not _is_utf8(line):
            parts += [line, b""]
        elif len(parts[-1]) + len(line) > limit:
            parts.append(line)
        else:
            parts[-1] += line
    return parts


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return False
    return True


def _read_whole(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    builder = BlockBuilder(file)
    data = stream.read(file.record_limit + 1)
    if len(data) > file.record_limit:
        detail = f"{file.too_large_message}, or use --document-per paragraph"
        builder.add_bad(1, "too-large", detail)
    else:
        _add_text(builder, b"" if data.isspace() else data, 1 + leading_blank_lines(data))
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
