"""JSON in any layout: a record on each line, an array of records, or an outer object.

An outer object can hold its records in four ways, and its first megabytes tell which:

    record    {"title": "A", "text": "..."}                     It is the only record.
    values    {"a": {"text": "..."}, "b": {"text": "..."}}      Each value is a record.
    wrapper   {"version": 1, "data": [{"text": "..."}, ...]}    Its arrays hold the records.
    column    {"id": [1, 2], "text": ["...", "..."]}            One member holds the texts.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal, NamedTuple

from corpusmill._base.errors import CorpusmillError
from corpusmill._read import fields
from corpusmill._read.blocks import BLOCK_SIZE, JSON, BlockBuilder, InputFile, RecordBlock
from corpusmill._read.examples import MESSAGES, is_a_chat
from corpusmill._read.json_cursor import JsonCursor
from corpusmill._read.questions import are_questions, find_questions_and_answers
from corpusmill._read.splitting import read_lines
from corpusmill._read.streams import Stream
from corpusmill._read.text_field import find_text_field

_LAYOUT_HEAD = 4 * BLOCK_SIZE  # So much of a file decides its layout.
_SAMPLE_ITEMS = 20  # So many items of each member are looked at.
_MANY_MEMBERS = 20  # An object with so many texts is a collection, not one record.
_CONTAINER_STARTS = ("[", "{")


def read_json_lines(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    return _read(stream, file, expects_lines=True)


def read_json(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    return _read(stream, file, expects_lines=False)


def _read(stream: Stream, file: InputFile, expects_lines: bool) -> Iterator[RecordBlock]:
    """The two suffixes are often mixed up, so a name decides only where the content does not."""
    head = stream.peek()
    if _is_json_lines(head, expects_lines) and not _is_joined_arrays(head, file):
        return read_lines(stream, file, JSON)
    return _read_values(stream, file)


def _is_json_lines(head: bytes, expects_lines: bool) -> bool:
    lines = [line[0].strip() for line in islice(re.finditer(rb"\S.*", head), 2)]
    if not lines:
        return True
    first = lines[0]
    if first in (b"[", b"{"):
        return False
    if len(lines) == 1:
        return expects_lines and not re.match(rb"\[\s*{", first)
    if _is_json(first):
        return True
    # The first line is either a broken record or the start of one large value.
    return not first.endswith((b",", b"[", b"{")) and (expects_lines or _is_json(lines[1]))


def _is_joined_arrays(head: bytes, file: InputFile) -> bool:
    """Tell whether each line is a whole file's array of records, as `cat *.json` gives.

    A line that is a list can also be one record: a chat, or what --text-key or a hook picks from.
    """
    keys = file.wanted.keys
    if not re.match(rb"\s*\[\s*{", head) or (file.wanted.whole and not keys):
        return False
    if any(key[:1].isdecimal() for key in keys):
        return False
    with suppress(ValueError, RecursionError):
        items = json.loads(head.lstrip().partition(b"\n")[0])
        return all(isinstance(x, dict) and not x.keys() & {"role", "from"} for x in items)
    return False


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line.decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return False
    return True


class _Layout(NamedTuple):
    """One of the four ways in the module's docstring."""

    kind: Literal["record", "values", "wrapper", "column"]
    column: str = ""


def _read_values(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    layout = _find_layout(stream.peek(_LAYOUT_HEAD), file)
    if file.examples:
        return
    cursor, builder = JsonCursor(stream, file), BlockBuilder(file)
    for _ in _stop_at_records(cursor, layout, file):
        cursor.peek()  # This moves on to the record's first line.
        line = cursor.line
        builder.add(cursor.value().written, line, JSON)
        if builder.is_full:
            yield builder.take()
    yield builder.take()


def _stop_at_records(cursor: JsonCursor, layout: _Layout, file: InputFile) -> Iterator[object]:
    """Yield whenever the cursor is before a record, which the caller must then read."""
    while opening := cursor.peek():
        if opening == "[" or (opening == "{" and layout.kind == "values"):
            yield from cursor.items()
        elif opening == "{" and layout.kind != "record":
            for name in cursor.items():
                yield from _stop_in_member(cursor, name, layout, file)
        else:
            yield None
        cursor.skip(",")


def _stop_in_member(
    cursor: JsonCursor, name: str, layout: _Layout, file: InputFile
) -> Iterator[object]:
    """Stop at each item of an outer object's member if they are records, or else pass it over."""
    is_array = cursor.peek() == "["
    holds_records = layout.kind == "column" and name == layout.column
    for index, _ in enumerate(_items_or_self(cursor)):
        if index == 0 and layout.kind == "wrapper":
            holds_records = is_array and cursor.peek() in _CONTAINER_STARTS
        if holds_records:
            yield None
        else:
            cursor.value()
    if not holds_records:
        file.note(f"the entry {name[:60]} is not read")


def _items_or_self(cursor: JsonCursor) -> Iterator[str]:
    """Stop at each item of the next value or, if it is no array or object, once at itself."""
    return cursor.items() if cursor.peek() in _CONTAINER_STARTS else iter([""])


@dataclass
class _Member:
    """A sample of one member of the outer object."""

    opening: str  # This is the first character of its value.
    keys: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)  # These are its first items, or it alone.

    @property
    def is_array(self) -> bool:
        return self.opening == "["

    @property
    def is_object(self) -> bool:
        return self.opening == "{"

    @property
    def is_scalar(self) -> bool:
        return self.opening not in _CONTAINER_STARTS

    @property
    def holds_records(self) -> bool:
        return self.is_array and any(isinstance(value, dict | list) for value in self.values)

    @property
    def holds_texts(self) -> bool:
        return not self.is_scalar and all(isinstance(value, str | None) for value in self.values)

    @property
    def is_pandas_column(self) -> bool:
        """pandas writes a column as an object whose names are the rows' numbers."""
        return self.is_object and bool(self.keys) and all(map(str.isdecimal, self.keys))


def _sample_members(head: bytes, file: InputFile) -> dict[str, _Member]:
    """Sample the outer object's members. There are none unless the file is one object."""
    cursor = JsonCursor(io.BytesIO(head), file)
    members: dict[str, _Member] = {}
    with suppress(CorpusmillError):  # The head may end anywhere.
        if cursor.peek() != "{":
            return {}
        for name in cursor.items():
            member = members[name] = _Member(cursor.peek())
            for key in _items_or_self(cursor):
                if len(member.values) == _SAMPLE_ITEMS:
                    cursor.value()
                    continue
                member.keys.append(key)
                # An empty value of the same type stands for one within which the head ends.
                member.values.append({"{": {}, "[": [], '"': ""}.get(cursor.peek()))
                member.values[-1] = cursor.value().parsed
        if cursor.peek():
            return {}
    return members


def _find_layout(head: bytes, file: InputFile) -> _Layout:
    members = _sample_members(head, file)
    holds_chat = any(name in MESSAGES and is_a_chat(m.values) for name, m in members.items())
    # --text-key content, for one, asks for each message as a record.
    if not members or (holds_chat and not file.wanted.keys):
        return _Layout("record")
    layout = (
        _pandas_layout(members, file)
        or _layout_by_names(members, file.wanted.keys)
        or _layout_by_content(members, file)
    )
    if file.wanted.leaves_text_to_be_found and file.settings.refuses_doubt and not file.examples:
        _refuse_answers_alone(layout, members, file)
    return layout


def _refuse_answers_alone(layout: _Layout, members: dict[str, _Member], file: InputFile) -> None:
    """The names of an object, and the lists beside the text's, are in no record."""
    columns = {name: m.values for name, m in members.items() if m.is_array and m.holds_texts}
    if (layout.kind in ("values", "record") and are_questions(members)) or (
        layout.kind in ("values", "column") and find_questions_and_answers(columns)
    ):
        raise file.error(
            "it holds questions apart from their answers. Save it as a list of objects, each with "
            'a "question" and an "answer".'
        )


def _pandas_layout(members: dict[str, _Member], file: InputFile) -> _Layout | None:
    """Recognise what `DataFrame.to_json` writes by default, and with `orient="split"`."""
    if all(member.is_pandas_column for member in members.values()):
        return _Layout("column", _pandas_text_column(members, file))
    with_records = [name for name, member in members.items() if member.holds_records]
    if with_records != ["data"] or "columns" not in members or not members["columns"].holds_texts:
        return None
    if not file.wanted.whole:
        # Each record is a list, so the workers must know the text's column by its index.
        names, rows = members["columns"].values, members["data"].values
        key = file.text_key or find_text_field(
            [dict(zip(names, row, strict=False)) for row in rows], file
        )
        name = None if key is None else fields.match(names, key)
        file.text_key = key if name is None else str(names.index(name))
    return _Layout("wrapper")


def _pandas_text_column(members: dict[str, _Member], file: InputFile) -> str:
    if file.wanted.kept or (file.wanted.whole and len(file.wanted.keys) != 1):
        raise file.error("it is stored by columns. Save it with to_json(orient='records').")
    rows = zip(*(member.values for member in members.values()), strict=False)
    samples = [dict(zip(members, row, strict=True)) for row in rows]
    key = file.wanted.keys[0] if file.wanted.keys else find_text_field(samples, file)
    if key is None:
        return ""
    name = fields.match(list(members), key)
    if name is None:
        raise file.error(f"{fields.missing_field_message(key, members)}.")
    return name


def _layout_by_names(members: dict[str, _Member], given_keys: tuple[str, ...]) -> _Layout | None:
    """Go by a member with a name that the user gave or, if there is none, a usual name."""
    names = list(members)
    for key in given_keys or fields.USUAL_TEXT_NAMES:
        name = fields.match(names, key)
        if name is None:
            if given_keys and fields.match(names, key.partition(".")[0]) is not None:
                return _Layout("record")  # The key is a dotted path into this object.
            continue
        member = members[name]
        if member.is_array and (member.holds_texts or member.holds_records):
            return _Layout("column", name) if len(given_keys) < 2 else _Layout("record")
        # A wrapper may describe itself in a member such as `content`.
        is_text = bool(given_keys) or key == "text" or not _has_prose_in_arrays(members)
        if is_text and not member.is_object:
            return _Layout("record")
    return None


def _layout_by_content(members: dict[str, _Member], file: InputFile) -> _Layout:
    """Go by where the prose is: in the object's own scalars, or further down."""
    scalars = {name: m.values[0] for name, m in members.items() if m.is_scalar and m.values}
    if any(member.holds_records for member in members.values()):
        is_record = _has_prose([scalars]) and not _has_prose_in_arrays(members)
        return _Layout("record" if is_record else "wrapper")
    arrays = [name for name, member in members.items() if member.is_array]
    if len(arrays) == 1 and members[arrays[0]].holds_texts and not _has_prose([scalars]):
        return _Layout("column", arrays[0])
    if not scalars:
        return _Layout("values")
    texts = [value for value in scalars.values() if isinstance(value, str)]
    is_mostly_containers = len(scalars) * 2 < len(members)
    if len(members) >= _MANY_MEMBERS and (is_mostly_containers or fields.is_prose(texts)):
        file.note("each value of the object is a record")
        return _Layout("values")
    return _Layout("record")


def _has_prose_in_arrays(members: dict[str, _Member]) -> bool:
    return any(_has_prose(member.values) for member in members.values() if member.holds_records)


def _has_prose(records: list[Any]) -> bool:
    """Tell whether any string in the records is prose, or has a usual name for a text."""
    return any(
        fields.normalize(name) in fields.USUAL_TEXT_NAMES or fields.is_prose([value])
        for record in records
        for name, value in fields.leaves(record)
        if isinstance(value, str)
    )
