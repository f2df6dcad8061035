"""From a record to its text: cleaning, templates, hooks, and ids made elsewhere."""

import importlib
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import prepare, reference, refusal, sentences, write_jsonl

from corpusmill._shape.cleaning import detokenize_wikitext, fix_text


@pytest.mark.parametrize(
    ("options", "text", "cleaned"),
    [
        ({}, "e\u0301 ﬁ Ã¼", "e\u0301 ﬁ Ã¼"),
        ({"normalize": "NFC"}, "e\u0301 ﬁ", "é ﬁ"),
        ({"normalize": "NFKC"}, "e\u0301 ﬁ", "é fi"),
        ({"ftfy": True}, "TÃ¼rkÃ§e &amp; more", "Türkçe & more"),
        (
            {"wikitext_detokenize": True},
            '= = A = = \n It \'s 1 @,@ 000 @.@ 5 ( well @-@ known ) , " so " .',
            '== A ==\nIt\'s 1,000.5 (well-known), "so".',
        ),
    ],
)
def test_cleaning(read, options, text, cleaned):
    assert read(write_jsonl("in.jsonl", [text]), **options) == [cleaned]


FTFY_CASES = [*"a <\n\n\r‘’“”–—…é\x85\x1bﬁ\u0301Ã¼", "&amp;", "â€™", "√©", "\u2028"]


@pytest.mark.medium
@settings(max_examples=1500)
@given(
    st.lists(st.sampled_from(FTFY_CASES), max_size=14).map("".join) | st.text(),
    st.sampled_from(["NFC", "NFKC", "NFD"]),
)
def test_skipping_ftfy_changes_nothing(text, form):
    import ftfy

    assert fix_text(text, form) == ftfy.fix_text(text, normalization=form)


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_a_template_has_the_ids_of_its_whole_text(request, kind):
    folder = request.getfixturevalue(kind)
    write_jsonl("in.jsonl", [{"a": "the cla", "b": {"c": "ss name"}, "n": 7}])
    corpus = prepare("in.jsonl", folder, template="{a}{b.c} <|sep|>{{{n}}}", add_token="<|sep|>")
    oracle = reference(corpus.tokenizer_path)
    assert oracle.token_to_id("<|sep|>") == 600
    assert (
        corpus[0].tolist()
        == oracle.encode("the class name <|sep|>{7}", add_special_tokens=False).ids
    )


def test_a_marker_in_a_field_stays_text(bpe):
    write_jsonl("in.jsonl", [{"a": "x</s>y"}])
    ids = prepare("in.jsonl", bpe, template="{a}</s>")[0].tolist()
    assert ids.index(2) == len(ids) - 1


def test_a_template_over_columns(read):
    assert read("in.csv", "Title;n;Body\nT;1;B\n", template="{body}\\n{title}") == ["B\nT"]
    assert "stray {" in refusal(read, "in.csv", template="{title")
    assert "Give one" in refusal(read, "in.csv", template="{title}", text_key="body")


@pytest.mark.parametrize("hook", ["shout.py:text", "shout:text"])
def test_a_hook(read, hook):
    Path("shout.py").write_text(
        "def text(r):\n    return r['a'].upper() if r['a'] != 'no' else None"
    )
    write_jsonl("in.jsonl", [{"a": "yes"}, {"a": "no"}, {"b": "other"}])
    assert "line 3: the hook raised KeyError" in refusal(read, "in.jsonl", hook=hook)
    assert read("in.jsonl", hook=hook, on_error="skip") == ["YES"]
    assert read.report["skipped"] == {"left-out-by-hook": 1, "hook-failed": 1}


@pytest.mark.medium
def test_a_hook_may_print_in_a_worker(read):
    Path("noisy.py").write_text("def text(r):\n    print('hello')\n    return r['text']")
    texts = sentences(200)
    options = {"hook": "noisy.py:text", "workers": 2, "chunk_size": "4kB"}
    assert read(write_jsonl("in.jsonl", texts), **options) == texts


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet", "in.csv"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_ids_made_elsewhere_give_the_corpus_of_their_text(bpe, name, side):
    texts, tokenizer = sentences(20), reference.__wrapped__(bpe)
    tokenizer.enable_padding(direction=side, pad_id=1)
    rows = [
        {"ids": e.ids, "attention_mask": e.attention_mask} for e in tokenizer.encode_batch(texts)
    ]
    write_jsonl("in.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), "in.parquet")
    Path("in.csv").write_text("ids,n\n" + "".join(f'"{json.dumps(r["ids"])}",1\n' for r in rows))
    from_text = prepare(write_jsonl("text.jsonl", texts), bpe, "other")
    assert prepare(name, bpe, ids_key="ids").fingerprint == from_text.fingerprint


@pytest.mark.parametrize("ids", [[7, 600], [-100], [1.5], "words", [[7]], [True], [10**30]])
def test_ids_are_checked(bpe, ids):
    write_jsonl("in.jsonl", [{"ids": [7]}, {"ids": ids}])
    assert refusal(prepare, "in.jsonl", bpe, ids_key="ids").startswith("in.jsonl, line 2: ")


def test_a_hook_that_failed_for_an_outside_cause_is_tried_again(read):
    Path("hooks").mkdir()
    Path("hooks/main.py").write_text(
        "def text(r):\n    import beside_it\n    return beside_it.TEXT"
    )
    write_jsonl("in.jsonl", ["a"])
    assert "ModuleNotFoundError" in refusal(read, "in.jsonl", hook="hooks/main.py:text")
    Path("hooks/beside_it.py").write_text("TEXT = 'b'")
    importlib.invalidate_caches()
    assert read("in.jsonl", hook="hooks/main.py:text") == ["b"]


def test_the_mask_decides_what_is_padding(bpe):
    Path("in.csv").write_text('ids,attention_mask\n"[5,6,7,9,9]","[1,1,1,0,0]"\n')
    assert prepare("in.csv", bpe, ids_key="ids")[0].tolist() == [5, 6, 7]


def test_detokenizing_takes_long_runs_of_spaces():
    """Patterns that backtrack would need days for this."""
    text = 'a "' + " " * 2_000_000 + "b"
    assert detokenize_wikitext(text) == text
