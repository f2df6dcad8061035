"""JSON in any layout: a record a line, one array, an object of records, or a wrapped array."""

import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from corpusmill._base.errors import CorpusmillError
from corpusmill._read import fields, splitting
from corpusmill._read.blocks import BLOCK, JSON, Block, File, Gatherer
from corpusmill._read.json_cursor import Cursor
from corpusmill._read.streams import Stream

_LOOK_AHEAD = 4 * BLOCK
_MANY_MEMBERS = 20  # an object of so many strings is a collection, not one record


def read_json(stream: Stream, file: File, named_lines: bool) -> Iterator[Block]:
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


def _read_document(stream: Stream, file: File) -> Iterator[Block]:
    holds_records = _layout(stream.peek(_LOOK_AHEAD), file)
    cursor, gatherer = Cursor(stream, file), Gatherer(file)

    def starts() -> Iterator[object]:
        """Stop at the start of each record."""
        while first := cursor.peek():
            if first == "[" or (first == "{" and holds_records is True):
                yield from cursor.items()
            elif first == "{" and callable(holds_records):
                for name in cursor.items():
                    if holds_records(name, cursor.peek()):
                        yield from cursor.items()
                    else:
                        file.note(f"the entry {name[:60]} holds no records and is not read")
                        cursor.value()
            else:
                yield None
            cursor.take(",")

    for _ in starts():
        cursor.peek()
        line = cursor.line
        gatherer.add(cursor.value()[1], line, JSON)
        if gatherer.size >= BLOCK:
            yield gatherer.take()
    if gatherer.size:
        yield gatherer.take()


def _layout(head: bytes, file: File) -> bool | Callable[[str, str], bool]:
    """For an outer object: False if it is a record, True if its values are, else a test of
    which of its members, by name and opening character, are collections of records."""
    members, is_followed = _members(head, file)
    if is_followed or not members:
        return False
    for key in file.wanted.keys or fields.USUAL:
        if (column := fields.match(list(members), key)) is not None:
            is_column = members[column] in ('["', '{"', "[[", "[{")
            if is_column and len(file.wanted.keys) < 2:
                return lambda name, _: name == column
            return False
        if fields.match(list(members), key.partition(".")[0]) is not None:
            return False
    arrays = [shape for shape in members.values() if shape[0] == "["]
    if "[{" in arrays or "[[" in arrays or (len(arrays) == 1 and arrays[0] in ('["', "[]")):
        return lambda _, opening: opening == "["
    return len(members) >= _MANY_MEMBERS or all(shape[0] in "[{" for shape in members.values())


def _members(head: bytes, file: File) -> tuple[dict[str, str], bool]:
    """How the outer object's values begin, as far as the head shows, and if another follows it."""
    cursor, members = Cursor(io.BytesIO(head), file), {}
    with suppress(CorpusmillError):
        if cursor.peek() == "{":
            for name in cursor.items():
                members[name] = opening = cursor.peek() or "?"
                if opening not in "[{":
                    cursor.value()
                    continue
                members[name] += "]"
                for number, _ in enumerate(cursor.items()):
                    if not number:
                        members[name] = opening + cursor.peek()
                    cursor.value()
            return members, bool(cursor.peek())
    return members, False
