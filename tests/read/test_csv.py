import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import refusal

TEXTS = [
    "Plain words here",
    'She said "evet", then; left',
    "iki\n\nsatır: ığüşİ",
    "null",
    "NA",
    "007",
]


def table(header=("id", "text", "label"), texts=TEXTS, **dialect):
    out = io.StringIO()
    rows = [header, *([i, text, "x"] for i, text in enumerate(texts))]
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return out.getvalue()


SAVED = {
    "clean": table(),
    "byte-order mark": table().encode("utf-8-sig"),
    "Excel's Unicode text": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": table().encode("utf-16-le"),
    "CRLF, in cells too": table().replace("\n", "\r\n"),
    "CR": table().replace("\n", "\r"),
    "semicolons": table(delimiter=";"),
    "pipes": table(delimiter="|"),
    "Excel's hint": "sep=;\r\n" + table(delimiter=";"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "backslashes": table(doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL),
    "title": "Reviews, 2026\n\n" + table(),
    "padded title": "Reviews,,\nExported,today,\n,,\n" + table(),
    "title over unusual names": "Yorumlar\n" + table(("no", "yorum", "puan")),
    "header case and spaces": table((" ID", " Text ", "Label")),
    "unnamed index": table(("", "text", "label")),
    "blank rows": "\n" + table().replace("x\n", "x\n\n,,\n") + "\n\n",
    "no final newline": table().rstrip("\n"),
    "trailing delimiters": table().replace("x\n", "x,,\n"),
    "header repeated": table(texts=TEXTS[:2]) + table(texts=TEXTS[2:]),
    "spaces after delimiters": table(delimiter="|").replace("|", ", "),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_saved_gives_the_clean_result(read, form):
    assert read("in.csv", SAVED[form]) == TEXTS


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_a_read_may_end_anywhere(read, small_reads, delimiter):
    assert read("in.csv", table(delimiter=delimiter, lineterminator="\r\n")) == TEXTS


def test_one_column_needs_no_quotes(read):
    assert read("in.csv", 'text\na, b\nc, d\n"e, ""f"""\n"g" h\n') == [
        "a, b",
        "c, d",
        'e, "f"',
        '"g" h',
    ]


def test_a_tsv_may_have_no_quoting_at_all(read):
    texts = ['"Yes," he said', 'a 5" disk', '"open', 'shut"']
    assert read("in.tsv", "text\tn\n" + "".join(f"{text}\t1\n" for text in texts)) == texts


def test_a_huge_cell(read):
    text = "a long, long line\n" * 150_000
    assert read("in.csv", table(texts=["a", text, "b"]), engine="auto") == ["a", text, "b"]


def test_a_legacy_encoding_is_refused_until_named(read):
    texts = [f"ığüşöç İĞÜŞÖÇ {i}" for i in range(5)]
    content = table(texts=texts).encode("cp1254")
    for mode in ("stop", "skip"):
        assert "--encoding" in refusal(read, "in.csv", content, on_error=mode)
    assert read("in.csv", encoding="windows-1254") == texts
    assert "There is no encoding turkish" in refusal(read, "in.csv", encoding="turkish")


def test_a_named_encoding_leaves_unicode_files_alone(read):
    assert read("in.csv", table(), encoding="windows-1254") == TEXTS


def test_a_missing_header_is_noticed(read):
    content = "1,This is the first of the texts.\n2,And this is the second one.\n"
    assert "--no-header" in refusal(read, "in.csv", content)
    assert read("in.csv", no_header=True)[0] == "This is the first of the texts."


def test_a_cell_that_says_text_is_no_header(read):
    content = "id,type,story\n1,text,once upon a time\n2,text,there was a file\n"
    assert read("in.csv", content) == ["once upon a time", "there was a file"]


def test_a_wrong_column_lists_the_right_ones(read):
    message = refusal(read, "in.csv", table(), text_key="txt")
    assert "The fields are id, text, label. Did you mean text?" in message


@pytest.mark.parametrize("row", ["9,a, b,x\n", '9,"a "b" c",x\n', "9\n", '9,"open,x\n'])
def test_a_bad_row_has_its_line_and_takes_no_other_with_it(read, row):
    content = table() + row + "10,last,x\n"
    assert refusal(read, "in.csv", content).startswith("in.csv, line 10: ")
    assert read("in.csv", on_error="skip") == [*TEXTS, "last"]
    assert sum(read.report["skipped"].values()) == 1


def test_a_short_row_that_has_its_text_is_read_and_noted(read):
    assert read("in.csv", table() + "9,short\n") == [*TEXTS, "short"]
    assert "fewer cells than the header, as on line 10" in read.report["notes"][0]


def test_a_spreadsheet_says_how_to_save_it(read):
    assert "CSV UTF-8" in refusal(read, "in.ods", b"PK\x03\x04")


CELL = st.text(st.sampled_from("ab \"',;\t\n\\ğ\u2028\x85"), min_size=1)


@given(st.lists(CELL, min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_is_read_back(read, texts, delimiter):
    assert read("in.csv", table(texts=texts, delimiter=delimiter)) == texts


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("word\napple\ncontent\ncherry", ["apple", "content", "cherry"]),
        ("review,kind\n\na b c,news\n\nd e f,article\n\ng h i,news", ["a b c", "d e f", "g h i"]),
        ("Key,Content of it\nno,yorum\n1,a b c\n2,d e f", ["a b c", "d e f"]),
        ("id,review,\n1,a b c,x\n2,d e f,x", ["a b c", "d e f"]),
        ("Report of 2020,Author Bob\nid,text\n1,a b c", ["a b c"]),
        ("Content\nid,review\n1,a b c", ["a b c"]),
        ("Text,,\nid,text,label\n1,a b c,x", ["a b c"]),
        (
            'id\ttext\n1\t"Hi, he said\n2\tsecond\n3\tit is 15"\n',
            ['"Hi, he said', "second", 'it is 15"'],
        ),
        ('id,text\r1,"a b\nc d"\r2,e f g\r', ["a b\nc d", "e f g"]),
        ("id,text\n" + "1,a\n" * 300 + '2,"say \\"b\\" now"\n', ["a"] * 300 + ['say "b" now']),
    ],
    ids=range(10),
)
def test_tables_that_invite_a_misreading(read, content, texts):
    assert read("in.csv", content) == texts


def test_doubtful_tables_are_refused(read):
    labels = "id,type,message\n1,image,a b c\n2,text,d e f\n"
    assert "there is no field text" in refusal(read, "in.csv", labels, text_key="text")
    spilt = "label,text,,\nham,hello there,,\nham,and again,,\nspam,Win now, call us, today\n"
    assert "line 4: the row has more cells" in refusal(read, "in.csv", spilt)
    assert "--no-header" in refusal(read, "in.csv", "1,great film loved it\n0,bad film hated it\n")


def test_utf8_wins_over_a_named_encoding_also_late_in_a_file(read):
    content = table(texts=["plain words " * 100_000, "çağdaş"])
    for encoding in ("utf-8", "cp1254"):
        assert (
            read("in.csv", content.encode(encoding), encoding="cp1254", engine="auto")[1]
            == "çağdaş"
        )
