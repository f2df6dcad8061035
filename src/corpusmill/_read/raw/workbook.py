"""The rows of a workbook's sheets, read as a stream.

openpyxl's own stream keeps something of every row, does not tell which rows and columns are hidden,
and does not know the Strict format. So it is only asked what is a date, and which.
"""

import datetime
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.parsers import expat

from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils import column_index_from_string
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, from_ISO8601

from corpusmill._base.errors import first_line
from corpusmill._base.units import format_size
from corpusmill._read.blocks import InputFile
from corpusmill._read.raw.extraction import NoTextError
from corpusmill._read.raw.number_formats import ISO_DATE, as_shown
from corpusmill._read.raw.office_package import Package, is_on

_MOST_SHARED = 4  # All texts are in one table in memory, of up to so many times the record limit.
_COLUMNS = 16384
_ESCAPE = re.compile(r"_x(?![dD][89a-fA-F])([0-9a-fA-F]{4})_")
# A file names these formats only by number. Most look otherwise in each country.
_BUILT_IN = BUILTIN_FORMATS | dict.fromkeys([14, *range(27, 37), *range(50, 59)], ISO_DATE)
_BUILT_IN |= {22: f"{ISO_DATE} hh:mm", 32: "h:mm", 33: "h:mm:ss", 47: "mm:ss.0"}
_BUILT_IN |= {44: '"$"#,##0.00;"$"(#,##0.00);"$"-'}


class Sheet(NamedTuple):
    title: str
    part: str
    is_hidden: bool


class _Style(NamedTuple):
    number_format: str = "General"
    is_date: bool = False
    is_duration: bool = False


@dataclass(slots=True)
class SheetRow:
    number: int
    values: list[str] = field(default_factory=list)  # A number here has all its digits.
    formatted: dict[int, tuple[float | str, str]] = field(default_factory=dict)  # By the column.
    errors: set[int] = field(default_factory=set)  # These columns have an error, or no result.


class Workbook:
    def __init__(self, seekable: Any, file: InputFile) -> None:
        self._file = file
        self.package = package = Package(seekable, self._check_size)
        name = dict(package.relations("").values()).get("officeDocument", "xl/workbook.xml")
        book, relations = package.tree(name), package.relations(name)
        if book.tag != "workbook":
            raise EOFError("it holds no workbook")
        self.is_1904 = any(is_on(x.get("date1904")) for x in book.iter("workbookPr"))
        self.sheets = []
        for sheet in book.iter("sheet"):
            kind, part = relations.get(sheet.get("id", ""), ("", ""))
            if kind == "worksheet":
                is_hidden = sheet.get("state", "visible") != "visible"
                self.sheets.append(Sheet(sheet.get("name", ""), part, is_hidden))
        parts = dict(relations.values())
        self.styles = self._styles(parts.get("styles", "xl/styles.xml"))
        shared = parts.get("sharedStrings", "xl/sharedstrings.xml")
        self._check_size(package.size(shared), _MOST_SHARED)
        self.texts = _SharedTexts(package, file).of(shared)

    def _check_size(self, size: int, factor: int = 1) -> None:
        if size > (limit := factor * self._file.record_limit):
            raise NoTextError(
                "too-large",
                f"its {'texts' if factor > 1 else 'styles'} take over {format_size(limit)}. Save "
                "it as 'CSV UTF-8', which has no limit, or raise --max-record-size",
            )

    def _styles(self, part: str) -> dict[str, _Style]:
        """Return them by their numbers, as a cell spells those."""
        tree = self.package.tree(part)
        own = {x.get("numFmtId"): x.get("formatCode", "") for x in tree.findall("numFmts/numFmt")}
        codes = {str(number): code for number, code in _BUILT_IN.items()} | own
        known = {
            number: _Style(code, is_date_format(code), is_timedelta_format(code))
            for number, code in codes.items()
            if len(code) < 256
        }
        used = enumerate(tree.findall("cellXfs/xf"))
        return {str(index): known.get(x.get("numFmtId"), _Style()) for index, x in used}

    def rows(self, sheet: Sheet, file: InputFile) -> Iterator[SheetRow]:
        """Yield the rows that are not blank. `file` is told of what is hidden."""
        return _Rows(self, file).of(sheet.part)

    def shown(self, row: SheetRow, column: int) -> str:
        if column in row.formatted:
            return as_shown(*row.formatted[column], self.is_1904)
        return row.values[column] if column < len(row.values) else ""


class _Parser:
    """Gathers the text of elements, and calls `start` and `end` with their bare names."""

    def __init__(self, package: Package, file: InputFile) -> None:
        self._package, self._file = package, file
        self._parts: list[str] = []
        self._text_name = "t"  # Elements of this name hold the text.
        self._is_text = self._is_reading = False
        self._unfinished = 0  # So many bytes have come since a row or a shared text ended.
        self._is_done = False

    def _parse(self, part: str) -> Iterator[None]:
        """Yield after each piece of the part."""
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._characters
        parser.EntityDeclHandler = _refuse_entities
        try:
            for piece in self._package.pieces(part):
                if not self._is_done:  # The rest is only unpacked, for its checksum.
                    self._unfinished += len(piece)
                    parser.Parse(piece)
                if self._unfinished > 2 * self._file.record_limit + len(piece):
                    raise NoTextError("too-large", self._file.too_large_message)
                yield
            if not self._is_done:
                parser.Parse(b"", True)
        except (expat.ExpatError, ValueError, LookupError) as error:
            raise EOFError(f"{part}: {first_line(error)}") from None
        yield

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        name = name.rpartition(":")[2]
        if name == self._text_name:
            self._is_text = not self._is_reading
        elif name == "rPh":  # This is the reading of a Japanese word.
            self._is_reading = True
        else:
            self.start(name, attributes)

    def _end(self, name: str) -> None:
        name = name.rpartition(":")[2]
        self._is_text = False
        if name == "rPh":
            self._is_reading = False
        else:
            self.end(name)

    def _characters(self, text: str) -> None:
        if self._is_text:
            self._parts.append(text)

    def _take_text(self) -> str:
        text, self._parts = "".join(self._parts), []
        if "_x" in text:  # A character that XML cannot hold is escaped so.
            text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)).strip("\r"), text)
        return text.replace("\r\n", "\n")

    def start(self, name: str, attributes: dict[str, str]) -> None:
        pass

    def end(self, name: str) -> None:
        pass


def _refuse_entities(*declaration: object) -> None:
    raise ValueError("it declares entities")


class _SharedTexts(_Parser):
    def of(self, part: str) -> list[str]:
        self._texts: list[str] = []
        for _ in self._parse(part) if self._package.size(part) else ():
            pass
        return self._texts

    def end(self, name: str) -> None:
        if name == "si":
            self._texts.append(self._take_text())
            self._unfinished = 0


class _Rows(_Parser):
    def __init__(self, book: Workbook, file: InputFile) -> None:
        super().__init__(book.package, file)
        self._book, self._hides = book, file.settings.reads_cells_as_shown
        self._ready: list[SheetRow] = []
        self._row, self._is_row_hidden = SheetRow(0), False
        self._cell: dict[str, str] = {}
        self._column, self._has_formula = 0, False
        self._is_hidden = bytearray(_COLUMNS + 1)  # Columns count from 1.
        self._counted: set[int] = set()  # These hidden columns have been found to hold something.

    def of(self, part: str) -> Iterator[SheetRow]:
        for _ in self._parse(part):
            yield from self._ready
            self._ready.clear()

    def start(self, name: str, attributes: dict[str, str]) -> None:
        if name == "c":
            self._cell, self._has_formula = attributes, False
            self._text_name = "t" if attributes.get("t") == "inlineStr" else "v"
            letters = attributes.get("r", "").rstrip("0123456789")
            self._column = column_index_from_string(letters) if letters else self._column + 1
        elif name == "row":
            self._row = SheetRow(int(attributes.get("r", self._row.number + 1)))
            self._column, self._is_row_hidden = 0, self._hides and _is_hidden(attributes, "ht")
            if not 0 < self._row.number < 1 << 31:
                raise ValueError("a row has no valid number")
        elif name == "f":
            self._has_formula = True
        elif name == "col" and self._hides and _is_hidden(attributes, "width"):
            columns = range(_COLUMNS + 1)[int(attributes["min"]) : int(attributes["max"]) + 1]
            self._is_hidden[columns.start : columns.stop] = b"\1" * len(columns)

    def end(self, name: str) -> None:
        if name == "c" and (self._parts or self._has_formula):
            self._end_cell(self._take_text())
        elif name == "row":
            self._unfinished = 0
            if not any(map(str.strip, self._row.values)) and not self._row.errors:
                return
            if self._is_row_hidden:
                self._file.omit("hidden-row", self._row.number, "hidden rows are not read")
            else:
                self._ready.append(self._row)
        elif name == "sheetData":
            self._is_done = True

    def _end_cell(self, text: str) -> None:
        row, kind = self._row, self._cell.get("t", "n")
        if self._is_hidden[self._column]:
            if self._column not in self._counted:
                self._counted.add(self._column)
                self._file.omit("hidden-column", row.number, "hidden columns are not read")
            return
        index = self._column - 1 - self._is_hidden.count(1, 1, self._column)
        style = self._book.styles.get(self._cell.get("s", "0"), _Style())
        if kind == "e" or (kind == "n" and not text and self._has_formula):
            row.errors.add(index)
        elif kind == "n" and text.strip():
            number = float(text) if re.search("[.eEnN]", text) else int(text)
            text = self._number_text(number, style)
            if math.isfinite(float(str(number))):
                row.formatted[index] = number, style.number_format
        elif kind == "b":
            text = "FALSE" if text.strip() in ("0", "false") else "TRUE"
        elif kind == "d" and text:
            text = _time_text(from_ISO8601(text))
        else:
            text = self._book.texts[int(text)] if kind == "s" and text else text
            if "@" in style.number_format or ";" in style.number_format:
                row.formatted[index] = text, style.number_format
        row.values += [""] * (index + 1 - len(row.values))
        row.values[index] = text

    def _number_text(self, number: float, style: _Style) -> str:
        if style.is_date:
            epoch = MAC_EPOCH if self._book.is_1904 else WINDOWS_EPOCH
            with suppress(OverflowError, ValueError):
                return _time_text(from_excel(number, epoch, style.is_duration))
        return str(number)


def _is_hidden(attributes: dict[str, str], extent: str) -> bool:
    return is_on(attributes.get("hidden")) or attributes.get(extent) in ("0", "0.0")


def _time_text(value: object) -> str:
    is_date = isinstance(value, datetime.datetime)
    return str(value).removesuffix(" 00:00:00") if is_date else str(value)
