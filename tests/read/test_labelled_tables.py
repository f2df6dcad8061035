"""Tables that are held in memory: their sheets, headers and cells, and files of minimal pairs."""

import json
from pathlib import Path

import openpyxl
import pytest
from office_files import workbook
from support import prepare, refusal, texts_of

from corpusmill._base.console import Console
from corpusmill._curate.samples import read_texts
from corpusmill._evaluate.pairs import read_pairs
from corpusmill._read import tables
from corpusmill._read.settings import ReadSettings

REVIEWS = [["review", "stars"], ["It was very good.", "5"], ["It was far too slow.", "1"]]
NOTES = {
    "a line": [["Exported from the shop"], ["Exported on 1 May"]],
    "many lines": [[f"This is what we did on day {day}."] for day in range(9)],
    "a legend": [["stars", "meaning"], [5, "The buyer would come again."]],
}
PAIRS = [("The dogs bark at night.", "The dogs barks at night."), ("We go home.", "We goes home.")]


def read(name, content=None):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tables.read_table(name, ReadSettings(), Console())


def as_csv(*rows):
    return "".join(",".join(row) + "\n" for row in rows)


def pairs_in(name):
    return [pair[:2] for pair in read_pairs(name, ReadSettings(), None, Console())]


@pytest.mark.parametrize("notes", NOTES)
@pytest.mark.parametrize("order", [1, -1])
def test_a_sheet_of_notes_is_left_out_and_named(notes, order, capsys):
    sheets = [("May", REVIEWS), ("June", REVIEWS[:2]), ("Notes", NOTES[notes])]
    table = read("a.xlsx", workbook(**dict(sheets[::order])))
    assert sorted(record.text("stars") for record in table.records) == ["1", "5", "5"]
    assert "the sheet Notes" in capsys.readouterr().err


def test_a_long_sheet_under_another_header_is_not_taken_for_notes():
    sheets = {"May": REVIEWS + REVIEWS[1:] * 40, "June": [["yorum", "puan"], *REVIEWS[1:] * 30]}
    assert "a.xlsx/June: its 60 rows" in refusal(read, "a.xlsx", workbook(**sheets))


@pytest.mark.parametrize(
    ("header", "keys"),
    [(["Q", "A"], {"prompt_key": "Q", "completion_key": "A"}), (["Prompt", "Completion"], {})],
)
def test_prepare_reads_questions_beside_a_sheet_of_notes(bpe, header, keys):
    sheets = {"Notes": NOTES["a line"], "FAQ": [header, ["Is it far?", " It is near."]]}
    Path("a.xlsx").write_bytes(workbook(**sheets))
    corpus = prepare("a.xlsx", bpe, **keys)
    assert texts_of(corpus) == ["Is it far? It is near."]
    assert "the sheet Notes is not read" in str(corpus.report["notes"])


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_two_columns_under_one_header_are_both_kept(name, capsys):
    rows = [["note", "prompt", "note", "note_2"], ["a", "Go on.", "b", "c"]]
    table = read(name, as_csv(*rows) if name == "a.csv" else workbook(S=rows))
    assert table.records[0].values == {
        "note": "a",
        "prompt": "Go on.",
        "note_3": "b",
        "note_2": "c",
    }
    assert "the later is read as note_3" in capsys.readouterr().err


def test_a_cell_keeps_its_value_and_can_be_written_as_it_was_shown():
    book = openpyxl.Workbook()
    book.active.append(["zip", "share", "label", "text"])
    book.active.append([6100, 0.25, "#N/A", "Go on."])
    book.active["A2"].number_format, book.active["B2"].number_format = "00000", "0%"
    assert book.active["C2"].data_type == "e"
    book.save("a.xlsx")
    (record,) = read("a.xlsx").records
    assert list(record.values.values()) == ["6100", "0.25", "#N/A", "Go on."]
    assert list(record.as_shown.values()) == ["06100", "25%", "#N/A", "Go on."]


def test_a_plain_file_over_the_limit_is_refused_unread():
    with open("a.csv", "wb") as file:  # Reading these zeros would give another error.
        file.truncate(tables.MAX_TABLE_SIZE + 1)
    assert "holds over 200 MB" in refusal(read, "a.csv")


def test_one_column_of_sentences_keeps_its_commas():
    sentences = ["Once upon a time, there was a king", "In the morning, we left the town"]
    Path("a.csv").write_text("\n".join(["prompt", *sentences]))
    assert [text.text for text in read_texts("a.csv", ReadSettings(), Console())] == sentences


@pytest.mark.parametrize(
    ("header", "order"),
    [
        (("bad_example", "good_example"), -1),
        (("Ungrammatical sentence", "Original"), -1),
        (("not correct", "correct sentence"), -1),
        (("Sentence 1", "Sentence 2"), 1),
        (("a", "b"), 1),
    ],
)
def test_the_columns_of_pairs_go_by_their_names(header, order, capsys):
    Path("a.csv").write_text(as_csv(header, *(pair[::order] for pair in PAIRS)))
    assert pairs_in("a.csv") == PAIRS
    assert f"read as {PAIRS[0][0]!r} (good) and {PAIRS[0][1]!r} (bad)" in capsys.readouterr().err


@pytest.mark.parametrize("first", [("Dogs bark", "Dogs barks"), ("他吃饭。", "他饭吃。"), PAIRS[0]])
@pytest.mark.parametrize("name", ["a.csv", "c.csv"])
def test_each_file_of_pairs_has_a_header_or_not(first, name):
    Path("all").mkdir()
    Path("all/b.csv").write_text(as_csv(("good", "bad"), *PAIRS))
    Path("all", name).write_text(as_csv(first, *PAIRS), encoding="utf-8")
    assert sorted(pairs_in("all")) == sorted([first, *PAIRS, *PAIRS])


def test_sheets_of_pairs_may_differ_in_their_headers():
    sheets = {"A": [("good", "bad"), *PAIRS], "B": [("correct", "wrong"), *PAIRS], "C": PAIRS}
    Path("a.xlsx").write_bytes(workbook(Notes=NOTES["many lines"], **sheets))
    assert pairs_in("a.xlsx") == PAIRS * 3


def test_what_is_no_pair_is_refused():
    records = [{"bad": "We goes.", "phenomenon": "x"}, {"good": "We go.", "bad": "We goes."}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert "a.jsonl, line 1: a pair needs two sentences" in refusal(pairs_in, "a.jsonl")
    Path("a.csv").write_text(as_csv(("sentence", "correct"), ("We go.", "1"), ("We goes.", "0")))
    assert "two columns of sentences" in refusal(pairs_in, "a.csv")
