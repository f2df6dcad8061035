"""The file that `sample --out` writes, and the hidden journal beside it.

Each line of the journal is a finished batch under a key of all that decided it, or the digest of a
file that was written. So a killed call goes on, and no file but our own unedited one is replaced.
"""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path, read_bytes, write_bytes
from corpusmill._base.journal import Journal
from corpusmill._base.ownership import refuse_file_of_run
from corpusmill._read import fields

# A spreadsheet would compute such a cell. A negative number is harmless.
_FORMULA = re.compile(r"(?![-+]\d+([.,]\d+)?\Z)([\t\r]|\s*[-+=@＝＋－＠])")
# Where the list separator is a semicolon or a tab, it also splits there and at line breaks, even
# inside quotes. A list's dash, or a number's sign, is harmless unless a function or link follows.
_FORMULA_WITHIN = re.compile(
    r'(?<=[;\t\r\n])(?=[ "]*(?:[=＝]|[-+@＋－＠]'
    r"(?:(?!\s|\Z|[\d.,]+(?:[\s;]|\Z))|[^;\n]*(?:\w\(|\|))))"
)


class Written(NamedTuple):
    """The model's text for one record."""

    text: str
    is_cut: bool = False
    is_unfinished: bool = False


class _Entry(msgspec.Struct):
    key: str
    batch: list[Written] | None = None  # Without one, the key is a file's digest.


class Output:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in (".csv", ".jsonl"):
            raise CorpusmillError(f"--out {display_path(path)} must end in .csv or .jsonl.")
        refuse_file_of_run(path)
        self._path = path
        self._journal = Journal(path.with_name(f".{path.name}.corpusmill"), _Entry)
        self._refuse_foreign()
        entries = self._journal.read()
        self.batches = {entry.key: entry.batch for entry in entries if entry.batch}
        self.has_replaced = False  # An earlier output with other content was there.
        self._journal.rewrite(entries)  # A folder that cannot be written shows before any work.

    def _refuse_foreign(self) -> None:
        """The journal is read anew, since another call may have written the file meanwhile."""
        if not self._path.exists():
            return
        key = xxhash.xxh3_128_hexdigest(read_bytes(self._path))
        if _Entry(key) not in self._journal.read():
            raise CorpusmillError(
                f"--out {display_path(self._path)} exists, and is not as `sample` wrote it. "
                "Name another file, or delete that one."
            )

    def add(self, key: str, batch: list[Written] | None) -> None:
        self._journal.append(_Entry(key, batch))
        if batch:
            self.batches[key] = batch

    def write(self, records: list[Any], field: str, results: list[Written]) -> str:
        """Write the records with the model's texts. Return the column that those went into."""
        rows = [dict(r) if isinstance(r, dict) else dict(fields.leaves(r)) for r in records]
        names = list(dict.fromkeys(name for row in rows for name in row))
        column = fields.match(names, field) or field
        while any(row.get(column) not in (None, "") for row in rows):
            column += "_generated"
        for row, result in zip(rows, results, strict=True):
            row[column] = result.text
        if self._path.suffix.lower() == ".csv":
            data = _as_csv(list(dict.fromkeys([*names, column])), rows)
        else:
            lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            data = "".join(lines).encode(errors="backslashreplace")
        self._refuse_foreign()
        self.add(xxhash.xxh3_128_hexdigest(data), None)
        self.has_replaced = self._path.exists() and read_bytes(self._path) != data
        write_bytes(self._path, data)
        return column


def _as_csv(names: list[str], rows: list[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    cells: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text).writerows(map(_cell, row) for row in cells)
    return text.getvalue().encode("utf-8-sig", "replace")  # Excel needs the mark to read UTF-8.


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    value = _FORMULA_WITHIN.sub("'", value)
    return f"'{value}" if _FORMULA.match(value) else value
