"""What a JSON file's outer object is: one record, a collection of them, a wrapper or columns."""

import io
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from corpusmill._base.errors import CorpusmillError
from corpusmill._read import fields
from corpusmill._read.blocks import InputFile
from corpusmill._read.json_cursor import Cursor

_SAMPLE = 20  # items of each member
_MANY = 20  # an object of so many texts is a collection, not one record


class JsonLayout(NamedTuple):
    # record: the object itself. values: each of its values. wrapper: the items of its arrays of
    # records. column: the items of one member.
    kind: Literal["record", "values", "wrapper", "column"]
    column: str = ""


@dataclass
class _Member:
    opening: str
    keys: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)  # its first items, or itself if it has none

    @property
    def is_container(self) -> bool:
        return self.opening in ("[", "{")

    @property
    def holds_records(self) -> bool:
        return self.opening == "[" and any(isinstance(v, dict | list) for v in self.values)

    @property
    def holds_texts(self) -> bool:
        return self.is_container and all(v is None or isinstance(v, str) for v in self.values)

    @property
    def is_numbered(self) -> bool:
        """As pandas writes a column."""
        return self.opening == "{" and len(self.keys) > 0 and all(map(str.isdecimal, self.keys))


def _has_prose(records: list[Any]) -> bool:
    found = [pair for record in records for pair in fields.leaves(record)]
    texts = [(fields.loose(name), value) for name, value in found if isinstance(value, str)]
    return any(name in fields.USUAL or fields.is_prose([value]) for name, value in texts)


def layout_of(head: bytes, file: InputFile) -> JsonLayout:
    members, is_followed = _members(head, file)
    if is_followed or not members:
        return JsonLayout("record")
    keys, names = file.wanted.keys, list(members)
    own = {name: m.values[0] for name, m in members.items() if not m.is_container and m.values}
    lists = [name for name, member in members.items() if member.holds_records]
    has_inner_prose = any(_has_prose(members[name].values) for name in lists)
    if all(member.is_numbered for member in members.values()):
        return _pandas_column(members, file)
    if "columns" in members and lists == ["data"] and members["columns"].holds_texts:
        _name_pandas_position(members["columns"].values, members["data"].values, file)
        return JsonLayout("wrapper")
    for key in keys or fields.USUAL:
        name = fields.match(names, key)
        if name is None:
            if keys and fields.match(names, key.partition(".")[0]) is not None:
                return JsonLayout("record")
        elif members[name].opening == "[" and (members[name].holds_texts or name in lists):
            return JsonLayout("column", name) if len(keys) < 2 else JsonLayout("record")
        elif members[name].opening != "{" and (keys or key == "text" or not has_inner_prose):
            return JsonLayout("record")
    if lists:
        return JsonLayout("record" if _has_prose([own]) and not has_inner_prose else "wrapper")
    arrays = [name for name, member in members.items() if member.opening == "["]
    if len(arrays) == 1 and members[arrays[0]].holds_texts and not _has_prose([own]):
        return JsonLayout("column", arrays[0])
    texts = [value for value in own.values() if isinstance(value, str)]
    is_many = len(members) >= _MANY and (len(own) * 2 < len(members) or fields.is_prose(texts))
    if own and is_many:
        file.note("each value of the object is a record")
    return JsonLayout("values" if is_many or not own else "record")


def _pandas_column(members: dict[str, _Member], file: InputFile) -> JsonLayout:
    if file.wanted.whole and len(file.wanted.keys) != 1:
        raise file.error("it is stored by columns. Save it with to_json(orient='records').")
    columns = (member.values for member in members.values())
    samples = [dict(zip(members, row, strict=True)) for row in zip(*columns, strict=False)]
    key = file.wanted.keys[0] if file.wanted.keys else fields.find_text(samples, file)
    if (name := fields.match(list(members), key)) is None:
        raise file.error(f"{fields.missing_field_message(key, members)}.")
    return JsonLayout("column", name)


def _name_pandas_position(names: list[str], rows: list[Any], file: InputFile) -> None:
    """Under orient="split" a record is a list, and the names stand apart."""
    if not file.wanted.whole:
        key = file.key or fields.find_text([dict(zip(names, r, strict=False)) for r in rows], file)
        name = fields.match(names, key)
        file.key = key if name is None else str(names.index(name))


def _members(head: bytes, file: InputFile) -> tuple[dict[str, _Member], bool]:
    """The outer object's members as far as the head shows, and whether another value follows it."""
    cursor, members = Cursor(io.BytesIO(head), file), {}
    with suppress(CorpusmillError):
        if cursor.peek() == "{":
            for name in cursor.items():
                members[name] = member = _Member(cursor.peek())
                for key in cursor.items() if member.is_container else [""]:
                    if len(member.values) < _SAMPLE:
                        member.keys.append(key)
                        # Until it is parsed: the head may end inside it.
                        member.values.append({"{": {}, "[": [], '"': ""}.get(cursor.peek()))
                        member.values[-1] = cursor.value()[0]
                    else:
                        cursor.value()
            return members, bool(cursor.peek())
    return members, False
