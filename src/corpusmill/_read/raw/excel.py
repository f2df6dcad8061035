"""Excel workbooks. Each sheet is a table, whose header and text are found as a CSV's are."""

import dataclasses
from collections.abc import Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import plural
from corpusmill._read import fields
from corpusmill._read.blocks import JSON, TEXT, BlockBuilder, InputFile, RecordBlock
from corpusmill._read.csv_files import wanted_columns
from corpusmill._read.csv_layout import SAMPLE_ROWS, CsvLayout, CsvRow, Dialect, find_header
from corpusmill._read.headers import MOST_ROWS_OF_NOTES
from corpusmill._read.raw import extraction
from corpusmill._read.raw.extraction import NoTextError, RawHeader
from corpusmill._read.streams import Stream, random_access
from corpusmill._read.text_field import UnclearTextError

if TYPE_CHECKING:
    from corpusmill._read.raw.workbook import Sheet, SheetRow, Workbook

_ENCRYPTED_MAGIC = b"\xd0\xcf\x11\xe0"  # The format of Excel 97 begins so too.


def read_excel(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    """Sheets without the wanted columns, such as a summary, are left out if another has them."""
    extraction.library("openpyxl", "Excel files")
    from corpusmill._read.raw.workbook import Workbook

    if stream.peek(4).startswith(_ENCRYPTED_MAGIC):
        detail = "it has a password or an old format. Save it as .xlsx, with no password"
        raise NoTextError("password", detail)
    first_error, has_records = None, False
    with random_access(stream) as seekable:
        book = Workbook(seekable, file)
        notes = _sheets_without_examples(book, file)
        for sheet in book.sheets:
            member = f"{file.member}/{sheet.title}" if file.member else sheet.title
            table = dataclasses.replace(
                file, member=member, unit="row", sheet=sheet.title, shown={}, errors=set()
            )
            if sheet.is_hidden:
                table.omit("hidden-sheet", 1, "hidden sheets are not read")
                continue
            if sheet.title in notes:
                file.note(f"the sheet {sheet.title} is not read, as it lacks the examples' columns")
                continue
            rows, noted = book.rows(sheet, table), len(file.notes)
            sample = list(islice(rows, SAMPLE_ROWS))
            try:
                columns, sample = _below_header(sample, table)
            except CorpusmillError as error:
                if isinstance(error, UnclearTextError) and file.settings.refuses_doubt:
                    raise
                first_error = first_error or _with_hidden_columns(error, table)
                del file.notes[noted:]  # They would tell how a sheet is read that is not.
                file.note(f"the sheet {sheet.title} is not read, as it lacks the text's column")
                continue
            if table.examples:
                file.examples = table.examples
                return
            for block in filter(len, _blocks(book, chain(sample, rows), columns, table)):
                has_records = True
                yield block
    if first_error and not has_records:
        raise first_error


def _with_hidden_columns(error: CorpusmillError, table: InputFile) -> CorpusmillError:
    if (table.member, "hidden-column") not in table.omitted or error.add_flags:
        return error
    return CorpusmillError(f"{error} Hidden columns are not read: unhide one that you need.")


def _sheets_without_examples(book: "Workbook", file: InputFile) -> list[str]:
    """Return the titles of short sheets that lack the columns of examples, if another has them."""
    if not file.wanted.layouts:
        return []
    titles, has_examples = [], False
    for sheet in book.sheets:
        if not sheet.is_hidden and (layout := _layout_of(_first_rows(book, sheet, file), file)):
            names = dict.fromkeys(wanted_columns(layout, file), "")
            found = [
                [fields.lookup(names, key) is not fields.MISSING for key in keys]
                for keys in file.wanted.layouts
            ]
            has_examples |= any(map(all, found))
            # One with some of the columns is a sheet of examples with a slip in its header.
            if not any(map(any, found)) and len(layout.rows) <= MOST_ROWS_OF_NOTES:
                titles.append(sheet.title)
    return titles if has_examples else []


def _first_rows(book: "Workbook", sheet: "Sheet", file: InputFile) -> list["SheetRow"]:
    """What is hidden among them is not counted yet."""
    return list(islice(book.rows(sheet, dataclasses.replace(file, omitted={})), SAMPLE_ROWS))


def _layout_of(sample: list["SheetRow"], file: InputFile) -> CsvLayout | None:
    """A row's `start` is its number."""
    rows = [CsvRow(row.values, row.number, row.number) for row in sample]
    if not (width := max((row.width for row in rows), default=0)):
        return None
    rows = [row._replace(cells=(row.cells + [""] * width)[:width]) for row in rows if row.width]
    return find_header(Dialect(b",", "none"), rows, file)


def _below_header(
    sample: list["SheetRow"], file: InputFile
) -> tuple[dict[str, int], list["SheetRow"]]:
    """Return the wanted columns, and the rows of the sample that are records."""
    if not (layout := _layout_of(sample, file)):
        return {}, []
    if above := sum(row.number < layout.header.start for row in sample):
        file.note(f"{plural(above, 'row')} above the header not read")
    return wanted_columns(layout, file), sample[above + (not file.settings.no_header) :]


def _blocks(
    book: "Workbook", rows: Iterator["SheetRow"], columns: dict[str, int], file: InputFile
) -> Iterator[RecordBlock]:
    builder, wanted = BlockBuilder(file), file.wanted
    # A field of --keep-field is compared as a number, and so keeps its value.
    texts = {
        name: index
        for name, index in columns.items()
        if name not in wanted.kept or name in wanted.keys or name == file.text_key
    }
    texts = texts if file.settings.reads_cells_as_shown else {}
    needed = _needed(texts, file)
    for row in rows:
        cells = {name: "".join(row.values[index : index + 1]) for name, index in columns.items()}
        if sum(map(len, cells.values())) > file.record_limit:
            builder.add_too_large(row.number)
        elif not wanted.is_table and (error := _error_in(row, needed)):
            header = RawHeader("", {"title": error}, left_out="cell-error")
            extraction.add(builder, row.number, header)
        else:
            for name, index in texts.items() if row.formatted or row.errors else ():
                _show(cells, name, book.shown(row, index), index in row.errors, row.number, file)
            if wanted.is_text_alone:
                builder.add("".join(cells.values()).encode(), row.number, TEXT)
            else:
                builder.add(msgspec.json.encode(cells), row.number, JSON)
        if builder.is_full:
            yield builder.take()
    yield builder.take()


def _needed(columns: dict[str, int], file: InputFile) -> dict[str, int]:
    """Return the columns without which a row gives no document."""
    if file.wanted.keys or not file.wanted.whole:
        return columns
    keys = {fields.normalize(key) for layout in file.wanted.layouts for key in layout}
    return {name: index for name, index in columns.items() if fields.normalize(name) in keys}


def _error_in(row: "SheetRow", columns: dict[str, int]) -> str:
    for name, index in columns.items() if row.errors else ():
        if index in row.errors:
            return f"{name} has {row.values[index] or 'a formula whose result was not saved'}"
    return ""


def _show(
    cells: dict[str, str], name: str, shown: str, is_error: bool, number: int, file: InputFile
) -> None:
    """A table's record keeps its values, since a model of numbers is to learn all their digits."""
    if not shown and cells[name].strip():
        file.omit("hidden-cell", number, "cells whose format shows nothing are not read")
    if is_error and file.wanted.is_table:
        file.errors.add((number, name))
    elif is_error:
        file.omit("cell-error", number, "a cell with an error such as #N/A is read as empty")
        cells[name] = ""
    elif shown != cells[name] and file.wanted.is_table:
        file.shown.setdefault(number, {})[name] = shown
    else:
        cells[name] = shown
