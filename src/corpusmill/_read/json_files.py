"""JSON in any layout: a record a line, one array, an object of records, or a wrapped array."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from corpusmill._read import splitting
from corpusmill._read.blocks import BLOCK, JSON, BlockBuilder, InputFile, RecordBlock
from corpusmill._read.json_cursor import Cursor
from corpusmill._read.json_layout import JsonLayout, layout_of
from corpusmill._read.streams import Stream

_LOOK_AHEAD = 4 * BLOCK


def read_json(stream: Stream, file: InputFile, named_lines: bool) -> Iterator[RecordBlock]:
    if _is_lines(stream.peek(), named_lines):
        return splitting.lines(stream, file, JSON)
    return _read_document(stream, file)


def _is_lines(head: bytes, named_lines: bool) -> bool:
    rows = [row[0].strip() for row in islice(re.finditer(rb"\S.*", head), 2)]
    if not rows or rows[0] in (b"[", b"{"):
        return not rows
    if len(rows) == 1:
        return named_lines and not re.match(rb"\[\s*{", rows[0])
    if _parses(rows[0]):
        return True
    # A broken first line, as against the start of one large value.
    return not rows[0].endswith((b",", b"[", b"{")) and (named_lines or _parses(rows[1]))


def _parses(row: bytes) -> bool:
    try:
        json.loads(row.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _read_document(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    layout = layout_of(stream.peek(_LOOK_AHEAD), file)
    cursor, gatherer = Cursor(stream, file), BlockBuilder(file)
    for _ in _record_starts(cursor, layout, file):
        cursor.peek()
        line = cursor.line
        gatherer.add(cursor.value()[1], line, JSON)
        if gatherer.size >= BLOCK:
            yield gatherer.take()
    if gatherer.size:
        yield gatherer.take()


def _record_starts(cursor: Cursor, layout: JsonLayout, file: InputFile) -> Iterator[object]:
    """Stop at each record, for the caller to read it."""
    while first := cursor.peek():
        if first == "[" or (first == "{" and layout.kind == "values"):
            yield from cursor.items()
        elif first == "{" and layout.kind != "record":
            for name in cursor.items():
                yield from _member_starts(cursor, name, layout, file)
        else:
            yield None
        cursor.take(",")


def _member_starts(
    cursor: Cursor, name: str, layout: JsonLayout, file: InputFile
) -> Iterator[object]:
    opening, is_read = cursor.peek(), layout.kind == "column" and name == layout.column
    for number, _ in enumerate(cursor.items() if opening in ("[", "{") else [""]):
        if not number and layout.kind == "wrapper":
            is_read = opening == "[" and cursor.peek() in ("[", "{")
        if is_read:
            yield None
        else:
            cursor.value()
    if not is_read:
        file.note(f"the entry {name[:60]} is not read")
