"""How a CSV file is written: its delimiter, its quoting and which row is the header.

Rows are matched by regular expressions. The csv module is several times slower on long cells and
Arrow's reader gives no line numbers; neither can go on after a broken quote.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from corpusmill._base.errors import CorpusmillError
from corpusmill._read import fields
from corpusmill._read.blocks import File

_SAMPLE_ROWS = 200
_TITLE_ROWS = 30
_EXCEL_HINT = re.compile(rb'"?sep=(.)"?[,;]*\r?\n', re.IGNORECASE)
_QUOTED = {
    "doubled": rb'"[^"]*+(?:""[^"]*+)*+',
    "backslash": rb'"[^"\\]*+(?:(?:\\[\s\S]|"")[^"\\]*+)*+',
}


class Row(NamedTuple):
    cells: list[str]
    start: int
    end: int

    @property
    def width(self) -> int:
        """Without the empty cells that spreadsheets add at the end."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell.strip()), default=0)


@dataclass(frozen=True)
class Dialect:
    delimiter: bytes  # none: one column
    quoting: Literal["doubled", "backslash", "none"]

    @cached_property
    def between(self) -> bytes:
        return re.escape(self.delimiter) or b"(?!)"

    @cached_property
    def cell(self) -> bytes:
        plain = rb"[^%s\n]*+" % re.escape(self.delimiter)
        if self.quoting == "none":
            return plain
        quoted = rb' *+%s" *+\r?+' % _QUOTED[self.quoting]
        # Where quotes are rare, a cell that only begins with one is taken as it stands.
        guard = b"" if self.delimiter in (b"\t", b"") else rb'(?! *")'
        return rb"(?>%s(?=%s|\n)|%s%s)" % (quoted, self.between, guard, plain)

    @cached_property
    def any_row(self) -> re.Pattern[bytes]:
        return re.compile(rb"%s(?:%s%s)*+\n" % (self.cell, self.between, self.cell))

    @cached_property
    def open_row(self) -> re.Pattern[bytes]:
        """A row whose last quote is still open where the buffer ends."""
        opened = _QUOTED.get(self.quoting, b"(?!)")
        return re.compile(
            rb"(?:(?! *%s\Z)%s%s)*+ *+%s\Z" % (opened, self.cell, self.between, opened)
        )

    @cached_property
    def _closed(self) -> re.Pattern[bytes]:
        return re.compile(rb' *+%s" *+\r?' % _QUOTED.get(self.quoting, b"(?!)"))

    def text(self, cell: bytes) -> bytes:
        """A cell's content."""
        is_quoted = self.quoting != "none" and cell.lstrip(b" ").startswith(b'"')
        if not is_quoted or (self.delimiter in (b"\t", b"") and not self._closed.fullmatch(cell)):
            return cell.removesuffix(b"\r")
        cell = cell[cell.index(b'"') + 1 : cell.rindex(b'"')]
        if self.quoting == "backslash":
            cell = re.sub(rb'\\(["\\])|"(")', rb"\1\2", cell)
        elif b'"' in cell:
            cell = cell.replace(b'""', b'"')
        return cell.replace(b"\r\n", b"\n") if b"\r" in cell else cell

    def sample(self, head: bytes, at: int) -> tuple[list[Row], int]:
        """The first rows that are not blank, and how many lines among them are quoted wrongly."""
        cells = re.compile(rb"(%s)(?:%s|\n)" % (self.cell, self.between))
        rows: list[Row] = []
        wrong = 0
        while at < len(head) and len(rows) + wrong < _SAMPLE_ROWS:
            if found := self.any_row.match(head, at):
                raw = cells.findall(found[0])
                wrong += self.quoting != "none" and any(
                    cell.startswith(b'"') and not self._closed.fullmatch(cell) for cell in raw
                )
                row = Row([self.text(c).decode(errors="replace") for c in raw], at, found.end())
                rows += [row] if row.width else []
                at = found.end()
            elif self.open_row.match(head, at):
                break
            else:
                wrong, at = wrong + 1, head.index(b"\n", at) + 1
        return rows, wrong


class Layout(NamedTuple):
    dialect: Dialect
    header: Row
    rows: list[Row]  # a sample of those below it


def sniff(head: bytes, file: File, usual: bytes) -> Layout | None:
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
            dialect, rows, wrong = _best_quoting(delimiter, head, start)
            if rows:
                scored.append(_with_header(dialect, rows, wrong, file))
    return max(scored, key=lambda pair: pair[0])[1] if scored else None


def _best_quoting(delimiter: bytes, head: bytes, start: int) -> tuple[Dialect, list[Row], int]:
    dialect = Dialect(delimiter, "doubled")
    rows, wrong = dialect.sample(head, start)
    if wrong and b'\\"' in head:  # as Spark and MySQL write
        other = Dialect(delimiter, "backslash")
        if not (sample := other.sample(head, start))[1]:
            return other, *sample
    if wrong and delimiter == b"\t":
        other = Dialect(delimiter, "none")
        return other, *other.sample(head, start)
    return dialect, rows, wrong


def _with_header(
    dialect: Dialect, rows: list[Row], wrong: int, file: File
) -> tuple[tuple[bool, float], Layout]:
    """Pick the header, and score how well the rows below it fit."""
    counts = Counter(len(row.cells) for row in rows)
    columns = max(counts, key=lambda n: (counts[n], n))
    at, is_named = -1, False
    if file.settings.no_header:
        header = Row([str(i) for i in range(columns)], rows[0].start, rows[0].start)
    else:
        at, is_named = _header_index(rows, file)
        header = rows[at]
    below = rows[at + 1 :]
    fitting = sum(len(r.cells) >= header.width and r.width <= len(header.cells) for r in below)
    fit = (fitting + 1) / (len(below) + wrong + 1)
    if len(header.cells) == 1 or (header.width == 1 and not is_named):
        fit = 0.3 if dialect.delimiter else 0.6  # what any true table beats
    return (is_named, fit), Layout(dialect, header, below)


def _header_index(rows: list[Row], file: File) -> tuple[int, bool]:
    """Rows above the header are a title. Also says whether it has a column that was expected."""
    keys = {fields.loose(key) for key in file.wanted.keys or fields.USUAL}
    for i, row in enumerate(rows[:_TITLE_ROWS]):
        if keys & set(map(fields.loose, row.cells)):
            # A cell of data can say "text" too, but not under narrower rows or after a gap.
            stands_out = all(above.width < row.width for above in rows[:i])
            is_first_below_gap = i > 0 and rows[i - 1].end < row.start
            if stands_out or is_first_below_gap or file.wanted.keys or row.width == 1:
                return i, True
    widths = Counter(row.width for row in rows)
    usual = max(widths, key=lambda n: (widths[n], n))
    return next((i for i, r in enumerate(rows[:_TITLE_ROWS]) if r.width >= usual), 0), False
