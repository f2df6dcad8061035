"""A workbook gives what a person reads in it."""

import datetime
import io
import re
import tracemalloc
from decimal import Decimal
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from office_files import edited, workbook
from support import refusal

import corpusmill
from corpusmill._base.console import Console
from corpusmill._read.raw.number_formats import as_shown
from corpusmill._read.settings import ReadSettings
from corpusmill._read.tables import read_table
from corpusmill._tasks.examples import Columns
from corpusmill._tasks.tables import read_examples

ACCOUNTING = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'


def formatted(rows, hidden_rows=(), hidden_columns="", **formats):
    """A workbook of one sheet. `formats` are by the columns' letters."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for letter, number_format in formats.items():
        for cell in book.active[letter]:
            cell.number_format = number_format
    for number in hidden_rows:
        book.active.row_dimensions[number].hidden = True
    for letter in hidden_columns:
        book.active.column_dimensions[letter].hidden = True
    book.save(data := io.BytesIO())
    return data.getvalue()


def test_each_sheet_is_a_table_with_its_rows_numbers(read, capsys):
    sheets = {"May": [["n", "text"], [1, "One."], [], [2, "Two."]], "Sums": [["a", "b"], [1, 2]]}
    assert read("a.xlsx", workbook(**sheets), template="{n} {text}") == ["1 One.", "2 Two."]
    assert "the sheet Sums is not read" in str(read.report["notes"])
    corpusmill.show("corpus", seq_len=64, packing="none", rows=2)
    assert re.search(r"a\.xlsx.*May.*, row 4", "".join(capsys.readouterr()))


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (4006381333931, "General", "4006381333931"),
        (0.07, "0.00%", "7.00%"),
        (0.256, "0%", "26%"),
        (3, "0%", "300%"),
        (12345, r"000\-0000", "001-2345"),
        (123456, "00000", "123456"),
        (5, "0.00", "5.00"),
        (2.675, "0.00", "2.68"),
        (-0.001, "0.00", "0.00"),
        (1234.5, "#,##0", "1,235"),
        (-1234.5, ACCOUNTING, "$(1,234.50)"),
        (0, ACCOUNTING, "$-"),
        ("n/a", ACCOUNTING, "n/a"),
        (9.5, r"#,##0.00\ [$₺-41F]", "9.50 ₺"),
        (2_500_000, '0.0,,"M"', "2.5M"),
        (99999, "0.00E+00", "1.00E+05"),
        (0.00123, "##0.0E+0", "1.2E-3"),
        (1.5, "# ?/?", "1 1/2"),
        (5551234, "[<=9999999]###-####;(###) ###-####", "555-1234"),
        (2125551234, "[<=9999999]###-####;(###) ###-####", "(212) 555-1234"),
        (" a ", "@", " a "),
        ("7", '"No. "@', "No. 7"),
        (7, ";;;", ""),
        (45443.75, "dddd, d mmm yy h:mm AM/PM", "Friday, 31 May 24 6:00 PM"),
        (45443, "[$-41F]dd.mm.yyyy", "31.05.2024"),
        (45443, "[$-41F]d mmmm yyyy", "2024-05-31"),
        (1.5, "[h]:mm:ss", "36:00:00"),
        (-1, "d/m/yy", "-1"),
    ],
)
def test_values_as_shown(value, number_format, shown):
    assert as_shown(value, number_format) == shown


@given(st.integers(-(10**14), 10**14), st.integers(0, 6))
def test_a_format_with_room_for_all_digits_shows_the_number(digits, decimals):
    number = Decimal(digits).scaleb(-decimals)
    pattern = ("#,##0." + "0" * decimals).rstrip(".")
    assert as_shown(float(number), pattern) == f"{number:,.{decimals}f}"


def test_cells_are_read_as_shown_however_they_are_asked_for(read):
    rows = [
        ["text", "rate", "zip", "day"],
        ["Rents rose.", 0.0375, 1067, datetime.date(2024, 5, 3)],
    ]
    content = formatted(rows, B="0.0%", C="00000", D="d/m/yyyy")
    template = "{text} {rate} {zip} {day}"
    assert read("a.xlsx", content, template=template) == ["Rents rose. 3.8% 01067 3/5/2024"]
    assert read("a.xlsx", text_key="zip") == read("a.xlsx", text_key="zip", keep_field=["zip"])
    assert read("a.xlsx", text_key="zip") == ["01067"]
    assert read("a.xlsx", prompt_key="text", completion_key="rate")[0].endswith("3.8%")


def test_a_model_of_numbers_gets_all_digits_and_the_text_as_shown():
    rows = [["text", "score"], [1067, 0.03751], ["#REF!", 0.5], ["Flat.", 0]]
    Path("a.xlsx").write_bytes(formatted(rows, A="00000", B="0%;-0%;;@"))
    found = read_examples("a.xlsx", Columns(["text"], "score"), ReadSettings(), Console(), True)
    pairs = [(example.texts, example.labels) for example in found.examples]
    assert pairs == [(("01067",), ("0.03751",)), (("Flat.",), ("0",))]
    assert [number for _, number in found.incomplete] == [3]


@pytest.mark.parametrize("options", [{}, {"template": "{text} {n}"}])
def test_a_row_whose_text_is_an_error_is_counted(read, options):
    rows = [["text", "n", "other"], ["#N/A", 1], ["Fine.", 2, "#DIV/0!"], ["=A3", 3]]
    assert [text[:5] for text in read("a.xlsx", formatted(rows), **options)] == ["Fine."]
    assert read.report["skipped"] == {"cell-error": 2}
    assert "text has #N/A" in Path("corpus/skipped.jsonl").read_text()


def test_what_is_hidden_is_left_out_and_counted(read, capsys):
    rows = [["draft", "text", "pin"], ["x", "One.", 1], ["y", "Secret.", 2], ["z", "Two.", 3]]
    content = formatted(rows, hidden_rows=[3, 9], hidden_columns="AF", C="0;;;")
    book = openpyxl.load_workbook(io.BytesIO(content))
    book.active["C4"].number_format = ";;;"
    book.active["C1"].number_format = "General"
    book.create_sheet("Old").sheet_state = "hidden"
    book.save("a.xlsx")
    assert read("a.xlsx", template="{text}{pin}") == ["One.1", "Two."]
    kinds = ("cell", "column", "row", "sheet")
    assert read.report["omitted"] == {f"hidden-{kind}": 1 for kind in kinds}
    assert "Hidden columns are not read" in refusal(read, "a.xlsx", text_key="draft")
    table = read_table("a.xlsx", ReadSettings(), Console())
    assert (table.names, [x.number for x in table.records]) == (["text", "pin"], [2, 4])
    assert "in Sheet, hidden rows are not read (1, from row 3 on)" in capsys.readouterr().err


def test_nothing_is_said_of_the_fields_of_a_sheet_that_is_not_read(read):
    notes = [["These were exported on a Monday, by hand."], ["Ask the office if one is missing."]]
    assert read("a.xlsx", workbook(Notes=notes, Data=[["text"], ["One."]])) == ["One."]
    assert read.report["notes"] == [
        "a.xlsx: the sheet Notes is not read, as it lacks the text's column"
    ]


def test_the_strict_format_readings_and_escapes(read):
    def edit(xml):
        xml = xml.replace("schemas.openxmlformats.org/spreadsheetml/2006", "purl.oclc.org/ooxml/x")
        xml = xml.replace("schemas.openxmlformats.org/officeDocument/2006", "purl.oclc.org/ooxml/y")
        xml = xml.replace("<is>", "<v>1.0</v><is>")
        return xml.replace("<t>a</t>", "<t>海_x000D_\n_x005F_x0041_</t><rPh><t>うみ</t></rPh>")

    assert read("a.xlsx", edited(workbook(S=[["text"], ["a"]]), edit)) == ["海\n_x0041_"]


def test_empty_formatted_rows_take_no_memory():
    def peak(count):
        rows = "".join(f'<row r="{x + 9}" ht="9"><c s="0"/></row>' for x in range(count))
        content = workbook(S=[["text"], ["One."]])
        Path("a.xlsx").write_bytes(
            edited(content, lambda x: x.replace("</sheetData>", f"{rows}</sheetData>"))
        )
        tracemalloc.start()
        assert len(read_table("a.xlsx", ReadSettings(), Console()).records) == 1
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(3000) + 500_000 > peak(20_000)


def test_a_password_and_the_limits_are_named(read):
    assert "password" in refusal(read, "a.xlsx", b"\xd0\xcf\x11\xe0" + bytes(99))
    content = workbook(S=[["text"], ["x"]])
    for length in (120_000, 500_000):
        long = edited(content, lambda x, n=length: x.replace("<t>x</t>", f"<t>{'x ' * n}</t>"))
        assert "--max-record-size" in refusal(read, "a.xlsx", long, max_record_size="100kB")
