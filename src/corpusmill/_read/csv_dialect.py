"""How a CSV file's rows and cells are written.

Rows are matched by regular expressions. The csv module is several times slower on long cells and
Arrow's reader gives no line numbers; neither can go on after a broken quote.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

_SAMPLE_ROWS = 200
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

    def reach(self, head: bytes, at: int) -> int:
        """Where the first row that is quoted wrongly begins."""
        while found := self.any_row.match(head, at):
            at = found.end()
        return at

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


def best_quoting(delimiter: bytes, head: bytes, start: int) -> tuple[Dialect, list[Row], int]:
    """The dialect, with its sample."""
    dialect = Dialect(delimiter, "doubled")
    rows, wrong = dialect.sample(head, start)
    if b'\\"' in head:  # as Spark and MySQL write
        other = Dialect(delimiter, "backslash")
        sample = other.sample(head, start)
        if not sample[1] and (wrong or other.reach(head, start) > dialect.reach(head, start)):
            return other, *sample
    if wrong and delimiter == b"\t":
        other = Dialect(delimiter, "none")
        return other, *other.sample(head, start)
    return dialect, rows, wrong
