"""CSV and TSV. Every cell is a string: `null`, `NA` and `007` stay as they are."""

import re
from collections.abc import Iterator

import msgspec

from corpusmill._base.units import plural
from corpusmill._read import fields, splitting
from corpusmill._read.blocks import BLOCK, JSON, TEXT, BlockBuilder, InputFile, RecordBlock
from corpusmill._read.csv_header import CsvLayout, sniff
from corpusmill._read.encodings import NAME_THE_ENCODING
from corpusmill._read.streams import Stream


def read_csv(stream: Stream, file: InputFile, usual_delimiter: bytes) -> Iterator[RecordBlock]:
    head = stream.peek()
    head = head[: head.rfind(b"\n") + 1] if len(head) == BLOCK else head + b"\n"
    if (layout := sniff(head, file, usual_delimiter)) is None:
        if stream.peek().strip(b",;\t\r\n "):
            raise file.error("no header row was found. Check the quotes in the first line.", 1)
        return iter(())
    if title := head[: layout.header.start].strip():
        file.note(f"{plural(len(title.splitlines()), 'line')} above the header not read")
    table = _Table(layout, file, head[layout.header.start : layout.header.end])
    line = stream.read(layout.header.end).count(b"\n") + 1
    return splitting.split(stream, file, table.split, None, line)


def _columns(layout: CsvLayout, file: InputFile) -> dict[str, int]:
    """The columns to read, by name."""
    names = [cell.strip() or str(i) for i, cell in enumerate(layout.header.cells)]
    keys = file.wanted.keys
    if not keys and not file.wanted.whole:
        samples = [dict(zip(names, row.cells, strict=False)) for row in layout.rows]
        keys = (fields.find_text(samples, file, names),)
        if layout.lacks_header(names.index(keys[0])):
            raise file.error(
                f"the first row looks like text, not like a header ({keys[0][:60]!r}). "
                "If it is a record, add --no-header; if it is the header, name it with --text-key."
            )
    columns = {}
    for key in keys or names:
        name = fields.match(names, key)
        if name is None and not (key.isdecimal() and int(key) < len(names)):
            raise file.error(f"{fields.missing_field_message(key, names)}.")
        if keys and names.count(name or "") > 1:
            raise file.error(f"two columns are called {name}. Name one by its number, from 0.")
        columns[key] = int(key) if name is None else names.index(name)
    if file.wanted.whole and (mask := fields.match(names, fields.MASK)):
        columns[fields.MASK] = names.index(mask)
    return dict(sorted(columns.items(), key=lambda item: item[1]))


class _Table:
    def __init__(self, layout: CsvLayout, file: InputFile, header: bytes) -> None:
        self._dialect = dialect = layout.dialect
        self._file = file
        self._header = header.rstrip(b"\r\n")
        self._columns = _columns(layout, file)
        # Text that spills into columns with no name and little else is a row with too many cells.
        named = max(layout.header.width, *(i + 1 for i in self._columns.values()))
        is_used = sum(row.width > named for row in layout.rows) * 2 > len(layout.rows)
        self._width = len(layout.header.cells) if is_used else named
        # After `id, text` the space belongs to the delimiter.
        later = [cell[:1] for row in layout.rows for cell in row.cells[1:]]
        spaced = all(cell[:1] == " " for cell in layout.header.cells[1:])
        spaced = spaced and later.count(" ") * 2 > len(later)
        between = dialect.between + (b" *+" if spaced else b"")
        # The last column is captured too, to notice short rows.
        captured = sorted({*self._columns.values(), layout.header.width - 1})
        self._groups = [captured.index(i) + 1 for i in self._columns.values()]
        self._last = captured.index(layout.header.width - 1) + 1
        cells = [
            b"(%s)" % dialect.cell if i in captured else dialect.cell for i in range(self._width)
        ]
        rest = b"".join(rb"(?:%s%s)?+" % (between, cell) for cell in cells[1:])
        self._row = re.compile(rb"%s%s(?:%s *+)*+\r?\n" % (cells[0], rest, dialect.between))
        self._blank = re.compile(rb'(?:(?:[ \t\r\x1a]|%s|"")*+\n)++' % dialect.between)
        self._is_lenient = dialect.delimiter in (b"\t", b"")
        self._has_noted_short_row = False

    def split(self, buffer: bytes, line: int, final: bool) -> splitting.Split:
        if final and not buffer.endswith(b"\n"):
            buffer += b"\n"
        stop, at, number = buffer.rfind(b"\n") + 1, 0, line
        gatherer = BlockBuilder(self._file)
        while at < stop:
            if blank := self._blank.match(buffer, at, stop):
                end = blank.end()
            elif self._is_lenient and not final and self._is_open(buffer, at, stop):
                break
            elif row := self._row.match(buffer, at, stop):
                if self._is_lenient and self._swallows_rows(row[0]):
                    row = self._row.match(buffer, at, buffer.index(b"\n", at) + 1) or row
                end = row.end()
                if not self._is_header(buffer, at, end):
                    self._add(gatherer, row, number)
            elif wide := self._dialect.any_row.match(buffer, at, stop):
                end = wide.end()
                detail = f"the row has more cells than the header's {self._width}"
                gatherer.bad(number, "invalid-csv", f"{detail}. Put quotes around its text")
            elif not final and self._is_open(buffer, at, stop):
                break
            else:
                end = buffer.index(b"\n", at) + 1
                detail = "a quote is not closed, or a quote inside a cell is not doubled"
                gatherer.bad(number, "invalid-csv", f"{detail}. Mend the row")
            number += buffer.count(b"\n", at, end)
            at = end
        return splitting.Split(gatherer.take(), at, number - line)

    def _is_open(self, buffer: bytes, at: int, stop: int) -> bool:
        return bool(self._dialect.open_row.match(buffer, at, stop))

    def _swallows_rows(self, row: bytes) -> bool:
        """In a TSV, a text may begin with a quote and a later one end with one."""
        if self._width == 1 or row.find(b"\n", 0, -1) < 0:
            return False
        return all(line.count(b"\t") == self._width - 1 for line in row[:-1].split(b"\n"))

    def _is_header(self, buffer: bytes, at: int, end: int) -> bool:
        """Files joined end to end repeat it. With one column it could as well be a text."""
        if self._width == 1 or end - at > len(self._header) + 5:
            return False
        return buffer[at:end].rstrip(b"\r\n").removeprefix(b"\xef\xbb\xbf") == self._header

    def _add(self, gatherer: BlockBuilder, row: re.Match[bytes], line: int) -> None:
        if row.start(self._last) < 0:
            wanted = self._file.wanted
            if row.start(self._groups[-1]) < 0 and (wanted.keys or not wanted.whole):
                detail = f"the row ends before the column {list(self._columns)[-1]}. Mend the row"
                gatherer.bad(line, "missing-field", detail)
                return
            if not self._has_noted_short_row:
                self._has_noted_short_row = True
                self._file.note(f"some rows have fewer cells than the header, as on line {line}")
        text = self._dialect.text
        if not self._file.wanted.whole:
            gatherer.add(text(row[self._groups[0]]), line, TEXT)
            return
        try:
            cells = [text(row[group] or b"").decode() for group in self._groups]
        except UnicodeDecodeError:
            gatherer.bad(line, "invalid-encoding", f"the row is not UTF-8. {NAME_THE_ENCODING}")
        else:
            record = dict(zip(self._columns, cells, strict=True))
            gatherer.add(msgspec.json.encode(record), line, JSON)
