import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import refusal

TEXTS = ["First, a text.", 'Şu "iki" satır\nburada', "a\u2028b\u2029c\x85d"]
RECORDS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)

LAYOUTS = {
    "lines": LINES,
    "lines with no final newline": LINES.rstrip("\n"),
    "CRLF and blank lines": "\r\n" + LINES.replace("\n", "\r\n \r\n"),
    "joined files with marks": "".join(f"\ufeff{json.dumps(r)}\n" for r in RECORDS),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "array with a record a line": "[\n" + ",\n".join(map(json.dumps, RECORDS)) + "\n]",
    "array of strings": json.dumps(TEXTS, indent=1),
    "indented records in a row": "\n".join(json.dumps(r, indent=2) for r in RECORDS),
    "object of records": json.dumps({f"k{r['id']}": r for r in RECORDS}, indent=1),
    "wrapped array": json.dumps({"version": "1", "meta": {"n": 3}, "data": RECORDS}, indent=1),
    "columns": json.dumps({"id": [0, 1, 2], "text": TEXTS}, indent=1),
    "pandas columns": json.dumps({"id": {0: 0}, "text": dict(enumerate(TEXTS))}, indent=1),
}


@pytest.mark.parametrize("name", ["in.json", "in.jsonl"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_documents(read, layout, name):
    assert read(name, LAYOUTS[layout]) == TEXTS


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_read_may_end_anywhere(read, small_reads, layout):
    assert read("in.json", LAYOUTS[layout]) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_encodings_need_no_option(read, encoding):
    assert read("in.jsonl", LINES.encode(encoding)) == TEXTS


def test_a_single_record(read):
    assert read("in.json", json.dumps({"tags": ["a", "b"], "text": "one"}, indent=1)) == ["one"]


def test_side_fields_may_hold_anything(read):
    sides = ["1", '"x"', "null", "NaN", "[1, {}]", "1e999", "9" * 40, '"\\ud800"']
    content = "".join(f'{{"side": {side}, "text": "t"}}\n' for side in sides)
    assert read("in.jsonl", content) == ["t"] * len(sides)
    assert read.report["noticed"] == {}


@pytest.mark.parametrize(
    ("record", "key"),
    [
        ({"meta": {"body": "x"}}, "meta.body"),
        ({"meta.body": "x", "meta": {"body": "y"}}, "meta.body"),
        ({"turns": [{"say": "y"}, {"say": "x"}]}, "turns.1.say"),
        ({" Main Text": "x"}, "main_text"),
        ({'odd "name"': "x"}, 'odd "name"'),
    ],
)
def test_a_field_by_its_key(read, record, key):
    assert read("in.jsonl", json.dumps(record), text_key=key) == ["x"]


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"id": "a1", "content": "x y z", "n": 3}, "content"),
        ({"id": "a1", "label": "good", "yorum": "x y z"}, "yorum"),
        ({"meta": {"text": "x y z"}, "url": "https://example.org/"}, "meta.text"),
    ],
)
def test_an_obvious_field_is_found_and_named(read, record, field):
    assert read("in.jsonl", json.dumps(record)) == ["x y z"]
    assert read.report["notes"] == [f"in.jsonl: the text is taken from the field {field}"]


def test_a_doubtful_field_lists_the_choices(read):
    message = refusal(read, "in.jsonl", '{"question": "a b c", "answer": "d e f", "n": 1}')
    assert "question, answer, n" in message
    assert "--text-key" in message


def test_a_lone_surrogate_is_replaced_and_counted(read):
    assert read("in.jsonl", '{"text": "a\\ud83db"}\n{"text": "\\ud83d\\ude42"}') == [
        "a\ufffdb",
        "🙂",
    ]
    assert read.report["noticed"] == {"lone-surrogate": 1}


BAD = {
    "invalid-json": b'{"text": "cut',
    "missing-field": b'{"txt": "a"}',
    "not-text": b'{"text": ["a"]}',
    "invalid-encoding": b'{"text": "\xfd"}',
    "too-deep": b'{"text": "a", "x": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    "too-large": b'{"text": "' + b"a " * 1_500_000 + b'"}',
}


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_record_stops_the_job_or_is_counted_and_listed(read, reason):
    content = b'{"text": "a"}\n\n' + BAD[reason] + b'\n{"text": null}\n{"text": "b"}\n'
    message = refusal(read, "in.jsonl", content, max_record_size="1MB")
    assert message.startswith("in.jsonl, line 3: ")
    assert "--on-error skip" in message

    assert read("in.jsonl", on_error="skip", max_record_size="1MB") == ["a", "b"]
    assert read.report["skipped"] == {reason: 1, "empty": 1}
    listed = map(json.loads, Path("corpus/skipped.jsonl").read_text().splitlines())
    assert [(Path(s["file"]).name, s["line"], s["reason"]) for s in listed] == [
        ("in.jsonl", 3, reason),
        ("in.jsonl", 4, "empty"),
    ]
    # The stored chunk must not make the record pass.
    assert "line 3" in refusal(read, "in.jsonl", max_record_size="1MB")


def test_five_hundred_levels_are_read(read):
    record = '{"text": "a", "x": ' + "[" * 499 + "]" * 499 + "}"
    assert read("in.jsonl", record) == read("in.json", f"[{record}]") == ["a"]


def test_a_broken_first_line_is_only_a_bad_record(read):
    assert read("in.json", '{"text": "a\n{"text": "b"}\n', on_error="skip") == ["b"]


def test_a_record_in_an_array_has_its_line(read):
    content = json.dumps([{"text": "a"}, {"txt": "b"}], indent=1)
    assert "in.json, line 5: there is no field text" in refusal(read, "in.json", content)


@pytest.mark.parametrize("cut", [1, 3, 20])
def test_a_truncated_array_is_never_a_short_success(read, cut):
    content = json.dumps(RECORDS, indent=1)[:-cut]
    assert "cut short" in refusal(read, "in.json", content, on_error="skip")


@pytest.mark.medium
@given(st.lists(st.text(min_size=1), min_size=1, max_size=5), st.booleans())
def test_any_text_comes_through(read, texts, escaped):
    assert read("in.json", json.dumps([{"text": t} for t in texts], ensure_ascii=escaped)) == texts


@pytest.mark.parametrize(
    ("outer", "texts"),
    [
        ({"id": 1, "story": "a b c", "tags": ["news", "sport"]}, ["a b c"]),
        ({"story": "a b c", "tags": []}, ["a b c"]),
        ({"story": "a b c", "comments": [{"author": "bob"}]}, ["a b c"]),
        ({"story": "a b c"} | {f"field{i}": "x" for i in range(25)}, ["a b c"]),
        ({f"id{i}": "a b c" for i in range(25)}, ["a b c"] * 25),
        ({"labels": ["pos", "neg"], "data": [{"text": "a"}, {"text": "b"}]}, ["a", "b"]),
        ({"content": "Reviews of 2020", "data": [{"text": "a"}]}, ["a"]),
        ({"one": {"text": "a"}, "content": {"text": "b"}}, ["a", "b"]),
        ({"id": {"0": 1, "1": 2}, "review": {"0": None, "1": "a b c"}}, ["a b c"]),
        ({"columns": ["id", "review"], "index": [0], "data": [[1, "a b c"]]}, ["a b c"]),
    ],
    ids=range(10),
)
def test_what_an_outer_object_is(read, outer, texts):
    assert read("in.json", json.dumps(outer, indent=1)) == texts


def test_files_with_the_same_fields_agree_on_the_text(read):
    Path("a.jsonl").write_text('{"title": "A fine long title", "story": ""}')
    Path("b.jsonl").write_text('{"title": "B", "story": "Once upon a time"}')
    assert "not obvious" in refusal(read, "*.jsonl")
