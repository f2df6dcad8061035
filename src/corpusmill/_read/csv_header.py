"""Which delimiter a CSV file has, and which of its rows is the header."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from corpusmill._base.errors import CorpusmillError
from corpusmill._read import fields
from corpusmill._read.blocks import InputFile
from corpusmill._read.csv_dialect import Dialect, Row, best_quoting

_TITLE_ROWS = 30
_EXCEL_HINT = re.compile(rb'"?sep=(.)"?[,;]*\r?\n', re.IGNORECASE)
_NUMBER_OR_DATE = re.compile(r"[-+]?\d[\d.,:/ T-]*")


class CsvLayout(NamedTuple):
    dialect: Dialect
    header: Row
    rows: list[Row]  # a sample of those below it

    def column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows if index < len(row.cells)]

    def lacks_header(self, text: int) -> bool:
        """Whether the first row, with the text in this column, looks like the records below it."""
        name = self.header.cells[text].strip()
        others = ((i, cell) for i, cell in enumerate(self.header.cells) if i != text and cell)
        is_like_data = any(not _is_name(cell) or cell in self.column(i) for i, cell in others)
        return not (_is_name(name) or name.isdecimal() or not name) or (
            " " in name and is_like_data
        )


def sniff(head: bytes, file: InputFile, usual: bytes) -> CsvLayout | None:
    """None if there is no row at all. `head` ends with a line."""
    delimiters = [*dict.fromkeys([usual, b",", b";", b"\t", b"|"]), b""]
    start = 0
    if hint := _EXCEL_HINT.match(head):
        delimiters, start = [hint[1]], hint.end()
    if given := file.settings.delimiter:
        delimiters = [b"\t" if given in ("\\t", "tab") else given.encode()]
        if len(delimiters[0]) != 1 or given in '"\n':
            raise CorpusmillError(f"--delimiter cannot be {given!r}. Give one ASCII character.")
    scored = []
    for delimiter in delimiters:
        if delimiter in head or len(delimiters) == 1:
            dialect, rows, wrong = best_quoting(delimiter, head, start)
            if rows:
                layout = _with_header(dialect, rows, file)
                scored.append((_score(layout, wrong, file), layout))
    return max(scored, key=lambda pair: pair[0])[1] if scored else None


def _commonest(numbers: Iterable[int]) -> int:
    counts = Counter(numbers)
    return max(counts, key=lambda n: (counts[n], n))


def _is_name(cell: str) -> bool:
    cell = cell.strip()
    is_short = len(cell) <= 60 and len(cell.split()) <= 4
    return (
        is_short
        and not cell.endswith(("!", "…"))
        and not _NUMBER_OR_DATE.fullmatch(cell)
        and not (cell.endswith(".") and " " in cell)
    )


def _expected(row: Row, file: InputFile) -> int | None:
    """The column that has the name that was given, or a usual one."""
    keys = {fields.loose(key) for key in file.wanted.keys or fields.USUAL}
    return next((i for i, cell in enumerate(row.cells) if fields.loose(cell) in keys), None)


def _with_header(dialect: Dialect, rows: list[Row], file: InputFile) -> CsvLayout:
    if file.settings.no_header:
        names = [str(i) for i in range(_commonest(len(row.cells) for row in rows))]
        return CsvLayout(dialect, Row(names, rows[0].start, rows[0].start), rows)
    # A title fills few cells. A header may leave its index unnamed, and one more in a wide table.
    width = _commonest(row.width for row in rows)
    wide = [
        i
        for i, row in enumerate(rows[:_TITLE_ROWS])
        if len(row.cells) >= width
        and 1 + sum(bool(cell.strip()) for cell in row.cells[1:]) >= min(width, max(2, width - 1))
    ] or [0]
    first = CsvLayout(dialect, rows[wide[0]], rows[wide[0] + 1 :])
    if _expected(first.header, file) is not None:
        return first
    # A title can be as wide as the table. Then the header is a row of names above prose.
    for count, at in enumerate(wide[1:6], start=1):
        later, column = CsvLayout(dialect, rows[at], rows[at + 1 :]), _expected(rows[at], file)
        if column is not None and all(map(_is_name, later.header.cells)):
            between = [cell for i in wide[1:count] for cell in rows[i].cells[column : column + 1]]
            if fields.is_prose(later.column(column)) and not fields.is_prose(between):
                return later
        if count == 1 and _is_second_header(later):
            return later
    return first


def _is_second_header(layout: CsvLayout) -> bool:
    """As below a row that names groups of columns: single words, above numbers and above prose."""
    cells, columns = layout.header.cells, list(map(layout.column, range(len(layout.header.cells))))
    if len(layout.rows) < 2 or not all(cell.isidentifier() for cell in cells):
        return False
    has_numbers = any(all(map(_NUMBER_OR_DATE.fullmatch, column)) for column in columns)
    return has_numbers and any(map(fields.is_prose, columns))


def _score(layout: CsvLayout, wrong: int, file: InputFile) -> tuple[int, float]:
    """How much the header looks like one, then how well the rows below fit it."""
    header, is_named = layout.header, _expected(layout.header, file) is not None
    if len(header.cells) == 1 or (header.width == 1 and not is_named):
        return is_named, 0.3 if layout.dialect.delimiter else 0.6  # any true table fits better
    fitting = sum(
        len(r.cells) >= header.width and r.width <= len(header.cells) for r in layout.rows
    )
    fit = (fitting + 1) / (len(layout.rows) + wrong + 1)
    is_plain = fit > 0.9 and all(_is_name(cell) and cell[:1] != " " for cell in header.cells)
    return 3 if is_named and not file.settings.no_header else 2 * is_plain, fit
