"""A wrong engine is caught, whenever it goes wrong, and the corpus is right all the same."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from support import prepare, reference, refusal, sentences, texts_of, write_jsonl

from corpusmill._tokenize import checks, engines


def sabotage(monkeypatch, is_victim):
    honest = engines.Gigatoken.encode

    def encode(self, texts):
        arrays = honest(self, texts).split()
        pairs = zip(texts, arrays, strict=True)
        return engines.Encoded.from_arrays(
            [ids[::-1] + 1 if is_victim(t) else ids for t, ids in pairs]
        )

    monkeypatch.setattr(engines.Gigatoken, "encode", encode)


def test_an_engine_that_fails_a_hard_string_is_never_used(bpe, monkeypatch, capsys):
    sabotage(monkeypatch, lambda text: b"\n\n'll" in text)
    texts = [*sentences(20), "we\n\n'll see"]
    corpus = prepare(write_jsonl("in.jsonl", texts), bpe, quiet=False)
    assert corpus.report["engine"] == "reference"
    assert texts_of(corpus) == texts
    assert "gigatoken is not used" in capsys.readouterr().err


def test_an_engine_that_goes_wrong_later_has_all_its_chunks_redone(bpe, monkeypatch, capsys):
    # A few early texts are wrong too, and slip through the sampling.
    early = [text + " zebra" * (i % 150 == 70) for i, text in enumerate(sentences(600))]
    texts = early + [f"{text} zebra" for text in sentences(300, seed=1)]
    sabotage(monkeypatch, lambda text: b"zebra" in text)
    first = prepare(write_jsonl("a.jsonl", early), bpe, chunk_size="10kB")
    assert texts_of(first) != early

    corpus = prepare(["a.jsonl", write_jsonl("b.jsonl", texts[600:])], bpe, chunk_size="10kB")
    assert texts_of(corpus) == texts
    assert corpus.report["engine"] == "reference"
    assert "gigatoken gave wrong ids" in capsys.readouterr().err


def test_a_caught_engine_stays_out_on_another_machine(bpe, monkeypatch, tmp_path):
    sabotage(monkeypatch, lambda text: b"zebra" in text)
    prepare(write_jsonl("a.jsonl", ["a zebra"]), bpe)
    monkeypatch.setenv("CORPUSMILL_CACHE", str(tmp_path / "new-cache"))
    assert prepare(write_jsonl("a.jsonl", ["a horse"]), bpe).report["engine"] == "reference"


@pytest.mark.parametrize("character", ["\x07", "ж", "ꙮ", "🦓"])
def test_only_texts_with_a_character_that_it_gets_wrong_go_to_the_reference(
    bpe, monkeypatch, character
):
    sabotage(monkeypatch, lambda text: character.encode() in text)
    texts = [*sentences(50), f"one {character} here", "ığü " * 9000, *sentences(50, 1), character]
    corpus = prepare(write_jsonl("in.jsonl", texts), bpe, chunk_size="2kB")
    assert corpus.report["engine"] == "gigatoken"
    assert texts_of(corpus) == texts


@pytest.mark.parametrize("trigger", [b"'ll", b"zebra"])
def test_an_engine_that_panics_is_replaced(bpe, monkeypatch, trigger):
    def panic(text):
        if trigger in text:
            raise type("PanicException", (BaseException,), {})("index out of bounds")

    sabotage(monkeypatch, panic)
    assert texts_of(prepare(write_jsonl("in.jsonl", ["a zebra"]), bpe)) == ["a zebra"]


def test_the_verdict_is_remembered(bpe, monkeypatch):
    prepare(write_jsonl("a.jsonl", sentences(5)), bpe)
    monkeypatch.setattr(checks, "hard_strings", lambda _: pytest.fail("examined again"))
    assert prepare(write_jsonl("a.jsonl", sentences(6)), bpe).report["engine"] == "gigatoken"


def test_resetting_the_engine_changes_nothing(bpe, monkeypatch):
    monkeypatch.setattr(checks, "MAX_CACHE_BYTES", -(1 << 40))
    texts = sentences(300)
    assert texts_of(prepare(write_jsonl("in.jsonl", texts), bpe, chunk_size="10kB")) == texts


def test_it_runs_where_the_engine_is_not_installed(bpe, monkeypatch):
    monkeypatch.setattr(engines.Gigatoken, "library", "no_wheel_here")
    assert prepare(write_jsonl("in.jsonl", ["a text"]), bpe).report["engine"] == "reference"


@pytest.mark.parametrize(
    ("kind", "engine"), [("bpe", "gigatoken"), ("wordpiece", "nanotoken"), ("unigram", "wordcache")]
)
def test_the_fingerprint_does_not_depend_on_the_engine(request, prose_file, kind, engine):
    tokenizer = request.getfixturevalue(kind)
    fast, slow = prepare(prose_file, tokenizer), prepare(prose_file, tokenizer, engine="reference")
    assert (fast.report["engine"], slow.report["engine"]) == (engine, "reference")
    assert fast.fingerprint == slow.fingerprint


def test_truncation_padding_and_dropout_in_the_file_are_off(bpe):
    shutil.copytree(bpe, "odd")
    odd = reference.__wrapped__("odd")
    odd.enable_truncation(4)
    odd.enable_padding(length=500)
    odd.model.dropout = 0.5
    odd.save("odd/tokenizer.json")
    write_jsonl("in.jsonl", sentences(30))
    found = prepare("in.jsonl", "odd", "a", engine="reference")
    assert found.fingerprint == prepare("in.jsonl", bpe, "b").fingerprint


@pytest.mark.parametrize(
    ("kind", "glue"),
    [
        ("bpe", " "),
        ("bpe", "。"),
        ("bpe", ".\n\n"),
        ("wordpiece", " "),
        ("wordpiece", "。"),
        ("unigram", " "),
    ],
)
def test_a_long_document_has_the_ids_of_encoding_it_whole(request, kind, glue):
    tokenizer = request.getfixturevalue(kind)
    text = " ".join(sentences(2000)).replace(" ", glue)
    corpus = prepare(write_jsonl("in.jsonl", [text]), tokenizer, max_record_size="1MB")
    assert corpus[0].tolist() == reference(tokenizer).encode(text, add_special_tokens=False).ids


def test_a_long_document_under_a_tokenizer_like_llama_2():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = tokenizers.normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split("▁", "merged_with_next")
    tokenizer.train_from_iterator(
        sentences(200), tokenizers.trainers.BpeTrainer(show_progress=False)
    )
    tokenizer.pre_tokenizer = None
    tokenizer.save("llama.json")
    text = " ".join(sentences(2000))
    corpus = prepare(write_jsonl("in.jsonl", [text]), "llama.json", max_record_size="1MB")
    assert corpus[0].tolist() == tokenizer.encode(text).ids


def test_ids_beyond_sixteen_bits_are_kept(bpe):
    spec = json.loads((bpe / "tokenizer.json").read_text())
    vocab = spec["model"]["vocab"]
    vocab |= {f"filler{i}": i for i in range(len(vocab), 70000)}
    vocab["Q"], vocab["filler69999"] = 69999, vocab["Q"]
    with open("wide.json", "w") as file:
        json.dump(spec, file)
    write_jsonl("in.jsonl", ["Q"])
    assert prepare("in.jsonl", "wide.json")[0].tolist() == [69999]
    assert prepare("in.jsonl", bpe)[0].dtype == np.uint16


def test_a_tokenizer_that_is_not_one_is_named(bpe, tmp_path):
    write_jsonl("in.jsonl", ["a"])
    (tmp_path / "bad.json").write_text('{"model": 3')
    (tmp_path / "folder").mkdir()
    assert "bad.json is not a whole Hugging Face tokenizer" in refusal(
        prepare, "in.jsonl", "bad.json"
    )
    assert "folder has no tokenizer.json" in refusal(prepare, "in.jsonl", "folder")
    assert "a/b/c does not exist" in refusal(prepare, "in.jsonl", "a/b/c")
