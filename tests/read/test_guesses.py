"""A guess holds for the whole file, or the job asks."""

import json

import pytest
from support import refusal, sentences, write_jsonl

TEXTS = sentences(300)


def test_titles_are_not_taken_for_the_text_that_lies_below_them(read):
    data = [{"title": f"Town_{i}", "parts": [{"context": TEXTS[i] * 9}]} for i in range(3)]
    said = refusal(read, "in.json", json.dumps({"version": 2, "data": data}))
    assert "not obvious which field holds the text" in said


def test_the_summary_names_prose_that_is_left_out(read):
    write_jsonl("in.jsonl", [{"text": text, "comment": text * 2} for text in TEXTS[:9]])
    assert read("in.jsonl") == TEXTS[:9]
    assert "the text in comment is left out" in str(read.report["notes"])


def tsv(texts):
    return "id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts))


def test_a_late_row_can_show_that_a_tsv_has_no_quoting(read):
    texts = [*TEXTS, '"Stop" was all she said', '"Go on"']
    assert read("in.tsv", tsv(texts)) == texts


def test_a_tsv_that_has_been_unquoted_and_then_shows_no_quoting_asks(read):
    texts = ['"Go on"', *TEXTS, '"Stop" was all she said']
    said = refusal(read, "in.tsv", tsv(texts))
    assert said.startswith("in.tsv, line 303: ")
    assert "--quoting none" in said
    assert read("in.tsv", quoting="none") == texts


def test_a_header_that_comes_again_in_another_order(read):
    content = f"n,text\n1,{TEXTS[0]}\ntext,n\n{TEXTS[1]},2\n"
    assert refusal(read, "in.csv", content).startswith("in.csv, line 3: the header comes again")


@pytest.mark.parametrize(
    "content",
    ["red apple\ngreen pear\nblue plum\n", f"good\tfine day\npoor\t{TEXTS[0]}\nfair\t{TEXTS[1]}\n"],
)
def test_a_first_record_does_not_become_the_header(read, content):
    assert "--no-header" in refusal(read, "in.tsv", content)
    assert len(read("in.tsv", no_header=True)) == 3


def test_comments_above_the_header_of_one_column(read):
    content = "# Saved by the shop on a Monday\n# Rows: 9\ntext\n" + "\n".join(TEXTS[:9])
    assert read("in.csv", content) == TEXTS[:9]


def test_json_arrays_that_were_joined(read):
    arrays = (json.dumps([{"text": text} for text in TEXTS[i : i + 2]]) for i in (0, 2))
    assert read("in.json", "\n".join(arrays)) == TEXTS[:4]
