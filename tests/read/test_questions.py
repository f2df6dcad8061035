"""A guess of the text's field never leaves out text that the user may have meant."""

import csv
import io
import json
import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from office_files import workbook
from support import refusal, refused_command, sentences, write_jsonl

import corpusmill

ANSWERS = [" ".join([text] * 30) for text in sentences(30)]
QUESTIONS = [
    f"Say why {word} is so" for word in map("".join, zip("abcdef" * 5, "ghijk" * 6, strict=True))
]


def table(suffix, names, *columns):
    rows = list(zip(*columns, strict=True))
    records = [dict(zip(names, row, strict=True)) for row in rows]
    if suffix == "xlsx":
        return workbook(Sheet=[names, *rows])
    if suffix == "json":
        return json.dumps(records)
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), data := io.BytesIO())
        return data.getvalue()
    csv.writer(text := io.StringIO()).writerows([names, *rows])
    return text.getvalue()


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "json", "parquet"])
@pytest.mark.parametrize(
    "names",
    [
        ("Question", "Answer"),
        ("SORU", "YANIT"),
        ("Müşteri Sorusu", "Temsilcinin Cevabı"),
        ("questionText", "answer_body"),
        ("Q", "A"),
        ("input", "output"),
        ("question", "text"),
    ],
    ids="-".join,
)
def test_short_questions_are_not_dropped_from_long_answers(read, suffix, names):
    said = refusal(read, f"in.{suffix}", table(suffix, names, QUESTIONS, ANSWERS))
    flags = shlex.join(["--prompt-key", names[0], "--completion-key", names[1]])
    assert said.endswith(f"Add: {flags} --chat-template plain")


def test_the_whole_command_that_is_given_trains_on_both(read, bpe):
    names = ("question_id", "Soru", "Cevap", "answer_date")
    content = table("csv", names, range(30), QUESTIONS, ANSWERS, ["1 May 2026"] * 30)
    refusal(read, "in.csv", content)
    said = refused_command("prepare", "in.csv", "--tokenizer", bpe)
    assert said.splitlines()[-1].strip() == (
        f"corpusmill prepare in.csv --tokenizer {bpe} "
        "--prompt-key Soru --completion-key Cevap --chat-template plain"
    )
    first, *_ = read("in.csv", prompt_key="Soru", completion_key="Cevap", chat_template="plain")
    assert QUESTIONS[0] in first
    assert ANSWERS[0] in first
    assert "--prompt-key Soru" in refusal(corpusmill.train_tokenizer, "in.csv", "tokenizer")


@pytest.mark.parametrize(
    ("names", "first", "second"),
    [
        (("Hasta", "Doktor"), ["Neden?"] * 30, ANSWERS),
        (("Hasta", "Doktor"), QUESTIONS, ANSWERS),
        (("question", "answer"), QUESTIONS, ["Paris"] * 30),
        (("text", "reply"), QUESTIONS, QUESTIONS[::-1]),
        (("text", "body"), QUESTIONS, ANSWERS),
        (("text", "content"), [""] * 30, ANSWERS),
    ],
    ids=["marks", "no names", "short answers", "reply", "short text", "empty text"],
)
@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_other_tables_with_two_texts_are_refused_too(read, suffix, names, first, second):
    said = refusal(read, f"in.{suffix}", table(suffix, names, first, second))
    assert "not obvious which field holds the text" in said
    assert read(f"in.{suffix}", text_key=names[1]) == second


@pytest.mark.parametrize(
    "names", [("title", "story"), ("Başlık", "Haber"), ("prompt", "text"), ("author", "content")]
)
def test_what_only_describes_a_text_is_no_reason_to_ask(read, names):
    assert read("in.csv", table("csv", names, QUESTIONS, ANSWERS)) == ANSWERS


@pytest.mark.parametrize(
    "content",
    [
        {f"{question}?": answer for question, answer in zip(QUESTIONS, ANSWERS, strict=True)},
        {"soru": QUESTIONS, "metin": ANSWERS},
    ],
    ids=["names", "columns"],
)
def test_json_that_has_its_questions_apart_from_its_answers(read, content):
    assert "questions apart from their answers" in refusal(read, "in.json", json.dumps(content))


def test_titles_of_several_words_are_not_taken_for_the_text_below_them(read):
    data = [{"title": "A Short History", "paragraphs": [{"context": text}]} for text in ANSWERS]
    assert "not obvious" in refusal(read, "in.json", json.dumps({"data": data}))


def test_no_flags_are_given_where_the_answer_is_in_doubt(read):
    content = table("csv", ("question", "good", "bad"), QUESTIONS, ANSWERS, ANSWERS[::-1])
    assert "--prompt-key" not in refusal(read, "in.csv", content)


def test_a_sheet_of_questions_is_not_passed_over_for_one_of_notes(read):
    sheets = {
        "Notes": [["text"], ["These are the notes."]],
        "FAQ": [["question", "answer"], *zip(QUESTIONS, QUESTIONS[::-1], strict=True)],
    }
    assert refusal(read, "in.xlsx", workbook(**sheets)).startswith("in.xlsx/FAQ: ")


@pytest.mark.parametrize(
    "example",
    [
        {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]},
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
    ],
    ids=["chat", "pair"],
)
@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_examples_that_also_have_a_text_are_refused_until_one_is_chosen(read, example, name):
    records = [example | {"text": "All of it."}]
    write_jsonl("in.jsonl", records)
    pq.write_table(pa.Table.from_pylist(records), "in.parquet")
    said = refusal(read, name)
    assert "--text-key text" in said
    assert said.endswith("Add: --examples")
    assert read(name, text_key="text") == ["All of it."]
    assert "All of it." not in read(name, examples=True, chat_template="plain")[0]


@pytest.mark.parametrize(
    ("first", "others"),
    [
        ("eggs,buy today", ["milk,{}", "oranges,{}", "tea,{}"]),
        ("Eggs,buy today", ["Orange juice,{}", "Tea,{}"]),
        ("buy today", ["{}", "{}"]),
        ("ham,Ok", ["spam,{}", "ham,{}"]),
        ("1,Thanks", ["2,{}", "3,{}"]),
    ],
)
def test_a_short_first_record_does_not_become_the_header(read, first, others):
    rows = [row.format(text) for row, text in zip(others, sentences(3), strict=False)]
    assert refusal(read, "in.csv", "\n".join([first, *rows])).endswith("Add: --no-header")
    assert len(read("in.csv", no_header=True)) == 1 + len(rows)


@pytest.mark.parametrize(
    "header", ["Ürün,Müşteri Görüşü", "store,customer feedback", "kelime,anlam"]
)
def test_a_header_of_plain_names_needs_no_option(read, header):
    rows = [f"{word},{text}" for word, text in zip(["milk", "tea"], sentences(2), strict=True)]
    assert read("in.csv", "\n".join([header, *rows])) == sentences(2)
