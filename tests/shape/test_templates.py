"""Templates, prompts with completions and hooks: the ids of the whole text, and the right mask."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from marked import marked_text, oracle, row_texts, trained_in
from support import hub_tokenizer, prepare, prose, refusal, write_jsonl

import corpusmill

PUBLISHED = [
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "answerdotai/ModernBERT-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
]
BITS = [
    "the",
    " cla",
    "ss",
    "ing",
    " ",
    "  ",
    "\n",
    "ğü",
    "İ",
    "漢",
    "🙂",
    "e\u0301",
    "12",
    "'s",
    "\x04",
]
FIELDS = st.lists(st.sampled_from(BITS), max_size=5).map("".join)


def check(corpus, records, parts_of):
    expected = [oracle(corpus, parts_of(record)) for record in records]
    found = [(corpus[i].tolist(), trained_in(corpus, i)) for i in range(len(corpus))]
    assert found == [pair for pair in expected if pair[0]]


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
@given(records=st.lists(st.tuples(FIELDS, FIELDS, FIELDS).filter(any), min_size=1, max_size=8))
def test_a_token_is_trained_on_if_any_part_of_it_is(request, kind, records):
    write_jsonl("in.jsonl", map(list, records))
    options = {"template": "{0}{1}a{2}<|sep|>{0} {1}", "train_on": "1", "add_token": "<|sep|>"}
    corpus = prepare("in.jsonl", request.getfixturevalue(kind), **options)
    check(
        corpus, records, lambda r: [(r[0], 0), (r[1], 1), (f"a{r[2]}<|sep|>{r[0]} ", 0), (r[1], 1)]
    )


@pytest.mark.medium
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_shared_instructions_token_by_token(shared, name):
    records = list(
        map(json.loads, (shared / "samples/instructions.jsonl").read_text().splitlines())
    )
    records += [{"instruction": a + b, "input": b, "output": b + a} for a in BITS for b in BITS]
    write_jsonl("in.jsonl", records)
    template = "Görev: {instruction}\n{input}{output}. Bitti"
    # One record holds RoBERTa's <mask>, which the oracle would parse.
    options = {"template": template, "train_on": "output", "special_tokens": "parse"}
    corpus = prepare("in.jsonl", hub_tokenizer(name), **options)
    check(
        corpus,
        records,
        lambda r: [
            (f"Görev: {r['instruction']}\n{r['input']}", 0),
            (r["output"], 1),
            (". Bitti", 0),
        ],
    )


@pytest.mark.medium
def test_a_token_that_straddles_the_border():
    write_jsonl(
        "in.jsonl",
        [{"prompt": "Hel", "completion": "lo wor"}, {"prompt": "A ", "completion": "çay"}],
    )
    corpus = prepare("in.jsonl", hub_tokenizer("openai-community/gpt2"))
    assert [marked_text(corpus, i) for i in (0, 1)] == ["«Hello wor»", "A« çay»"]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_fields_longer_than_an_engine_is_given_at_once(request, kind):
    record = {"a": "ğ ".join(prose()[:300]), "b": "x", "c": " ".join(prose()[300:700])}
    assert len(record["a"]) > 70_000
    write_jsonl("in.jsonl", [record])
    corpus = prepare(
        "in.jsonl", request.getfixturevalue(kind), template="{a}{b}{c}", train_on=["a", "c"]
    )
    check(corpus, [record], lambda r: [(r["a"], 1), (r["b"], 0), (r["c"], 1)])


def test_a_tokenizer_that_puts_a_space_only_before_the_first_word(unigram):
    spec = (unigram / "tokenizer.json").read_text().replace('"always"', '"first"')
    Path("first.json").write_text(spec)
    records = [{"a": "the name", "b": "class"}, {"a": "", "b": " value"}]
    write_jsonl("in.jsonl", records)
    corpus = prepare("in.jsonl", "first.json", template="{a}</s>{b} is<s>{b}", train_on="b")
    check(
        corpus, records, lambda r: [(r["a"] + "</s>", 0), (r["b"], 1), (" is<s>", 0), (r["b"], 1)]
    )


def test_a_marker_that_swallows_spaces():
    records = [{"a": "one \n ", "b": " two"}]
    write_jsonl("in.jsonl", records)
    corpus = prepare(
        "in.jsonl", hub_tokenizer(PUBLISHED[1]), template="{a} <mask>{b}", train_on="b"
    )
    check(corpus, records, lambda r: [(r["a"] + " <mask>", 0), (r["b"], 1)])


def test_records_that_are_lists_as_the_values_of_one_object(bpe):
    Path("in.json").write_text(
        json.dumps({"US1": ["A", "b", "c"], "US2": ["D", "e", "f"]}, indent=1)
    )
    corpus = prepare(
        "in.json", bpe, template="{0}<|sep|>{{{1}}}<|sep|>{2}", train_on=2, add_token="<|sep|>"
    )
    assert [marked_text(corpus, i) for i in (0, 1)] == [
        "A<|sep|>{b}<|sep|>«c»",
        "D<|sep|>{e}<|sep|>«f»",
    ]


@pytest.mark.parametrize("template", ["{a}:{b}", "<s>{a}:{b}", "{a}:{b}</s>", "<s>{a}:{b}</s>"])
def test_bos_and_eos_come_once_and_eos_is_trained_on(bpe, template):
    corpus = prepare([{"a": "x", "b": "y"}], bpe, template=template, train_on="b")
    assert row_texts(corpus, corpus.rows(12)[0]) == ["<s>x:«y</s>»"]


def test_an_eos_that_also_pads_is_trained_on():
    corpus = prepare([{"prompt": "a", "completion": " b"}], hub_tokenizer("openai-community/gpt2"))
    row = corpus.rows(5)[0]
    assert row["input_ids"].tolist() == [64, 275, 50256, 50256, 50256]
    assert row["labels"].tolist() == [-100, 275, 50256, -100, -100]


@pytest.mark.medium
def test_marks_are_in_the_fingerprint_and_cuts_and_engines_are_not(bpe):
    write_jsonl("in.jsonl", [{"a": text, "b": text[::-1]} for text in prose()[:200]])
    options = {"template": "{a} {b}", "train_on": "b"}
    first = prepare("in.jsonl", bpe, **options).fingerprint
    other = prepare(
        "in.jsonl", bpe, "other", chunk_size="8kB", workers=2, engine="reference", **options
    )
    assert (other.fingerprint, other.report["chunks"] > 5) == (first, True)
    assert prepare("in.jsonl", bpe, **options).report["up_to_date"]
    again = prepare("in.jsonl", bpe, **options | {"train_on": "a"})
    assert again.fingerprint != first
    assert "--train-on differs" in again.report["reasons"][0]


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv", "in.parquet", "in.json"])
def test_prompts_and_completions_are_found_in_any_format(bpe, name):
    records = [{"Prompt": "What is it?\n", "completion": "A name."}] * 2
    write_jsonl("in.jsonl", records)
    Path("in.json").write_text(json.dumps(records, indent=2))
    Path("in.csv").write_text("Prompt,completion\n" + '"What is it?\n",A name.\n' * 2)
    pq.write_table(pa.Table.from_pylist(records), "in.parquet")
    assert marked_text(prepare(name, bpe), 1) == "What is it?\n«A name.»"
    assert corpusmill.explain(name, bpe, "corpus", quiet=True)["up_to_date"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"template": "{q}{a}", "train_on": "aa"}, "Did you mean a?"),
        ({"text_key": "q", "train_on": "q"}, "Use --template"),
        ({"template": "{q}", "chat": True}, "Give one"),
        ({"prompt_key": "q", "completion_key": "answer"}, "line 1: there is no field answer"),
        ({"examples": True}, "(with q, a) is no chat"),
        ({"hook_arg": "x=1"}, "beside a --hook"),
    ],
)
def test_mistakes(bpe, options, message):
    write_jsonl("in.jsonl", [{"q": "x", "a": "y"}])
    assert message in refusal(prepare, "in.jsonl", bpe, **options)


HOOK = """
def spans(record, label):
    if record["kind"] == "spans":
        yield label + ":", False
        yield {"marker": "<|sep|>", "train": False}
        yield {"text": record["text"], "name": "body"}
        yield "!"

def any_kind(record):
    return record["result"]
"""


def test_a_hook_that_gives_spans(bpe):
    Path("shape.py").write_text(HOOK)
    records = [{"kind": "spans", "text": "a <|sep|>"}, {"kind": "other"}]
    options = {"hook": "shape.py:spans", "add_token": "<|sep|>"}
    corpus = prepare(records, bpe, hook_arg="label=Q", **options)
    assert marked_text(corpus, 0) == "Q:<|sep|>«a <|sep|>!»"
    assert (corpus[0].tolist().count(600), corpus.report["skipped"]) == (1, {"empty": 1})
    assert marked_text(prepare(records, bpe, hook_arg="label=R", **options), 0).startswith("R:")


def test_a_hook_may_mix_texts_spans_and_chats(bpe):
    Path("shape.py").write_text(HOOK)
    chat = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    records = [{"result": result} for result in ("plain", [["x", False], "=y"], chat, "end")]
    corpus = prepare(records, bpe, hook="shape.py:any_kind", chat_template="plain")
    assert row_texts(corpus, corpus.rows(200)[0]) == [
        "<s>«plain</s>»",
        "<s>x«=y</s>»",
        "<s>### User:\na\n\n### Assistant:\n«b</s>»",
        "<s>«end</s>»",
    ]


@pytest.mark.parametrize(
    ("result", "message"),
    [(3, "gave int"), ([{"txt": "a"}], "unknown field txt"), ([{"marker": "<x>"}], "--add-token")],
)
def test_a_hook_that_gives_something_else(bpe, result, message):
    Path("shape.py").write_text(HOOK)
    assert message in refusal(prepare, [{"result": result}], bpe, hook="shape.py:any_kind")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [("</s>\n", "«y</s>»\n"), ("<|end|>", "«y<|end|></s>»"), (".<|end|>", "«y».<|end|>«</s>»")],
)
def test_the_marker_that_ends_an_answer_is_trained_on(bpe, ending, expected):
    corpus = prepare(
        [{"a": "x", "b": "y"}], bpe, template="{a}:{b}" + ending, train_on="b", add_token="<|end|>"
    )
    assert row_texts(corpus, corpus.rows(12)[0]) == ["<s>x:" + expected]


def test_a_hook_that_exits_is_a_failure(bpe):
    Path("shape.py").write_text("import sys\ndef leave(record):\n    sys.exit(0)")
    assert "the hook raised SystemExit" in refusal(prepare, [{"a": 1}], bpe, hook="shape.py:leave")
