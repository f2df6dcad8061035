import gzip
import json
from pathlib import Path

import pytest
from support import (
    cli,
    files_in,
    prepare,
    prose,
    reference,
    refusal,
    sentences,
    settle,
    write_jsonl,
)

import corpusmill
from corpusmill._vocabulary import command, sample
from corpusmill._vocabulary.sample import TextSample

KINDS = ["bpe", "wordpiece", "unigram"]
TURKISH = [f"IŞIK İstanbul'da ılık çağdaş Öğrenci {i} kez görüldü" for i in range(200)]


def train(texts, out="tok", **options):
    options = {"vocab_size": 400, "quiet": True} | options
    return corpusmill.train_tokenizer(write_jsonl("in.jsonl", texts), out, **options)


def round_trip(text):
    tokenizer = reference.__wrapped__("tok")
    return tokenizer.decode(tokenizer.encode(text).ids).strip()


@pytest.mark.medium
@pytest.mark.parametrize("kind", KINDS)
def test_auto_tokenizer_gives_the_corpus_ids(request, kind, prose_file):
    from transformers import AutoTokenizer

    folder = request.getfixturevalue(kind)
    auto, corpus = AutoTokenizer.from_pretrained(folder), prepare(prose_file, folder)
    assert len(auto) == corpus.vocab_size == 600
    assert auto(prose(), add_special_tokens=False)["input_ids"] == [d.tolist() for d in corpus]
    assert None not in (auto.pad_token_id, auto.mask_token_id, auto.sep_token_id)


@pytest.mark.parametrize("kind", KINDS)
def test_case_and_accents_are_kept(kind):
    train(TURKISH, kind=kind)
    assert round_trip("IŞIK ılık Öğrenci") == "IŞIK ılık Öğrenci"


@pytest.mark.parametrize("kind", KINDS)
def test_lower_casing_follows_turkish(kind):
    train(TURKISH, kind=kind, lowercase=True, language="tr_TR" if kind == "bpe" else "tr")
    assert round_trip("IŞIK İstanbul I\u0307stanbul") == "ışık istanbul istanbul"
    train(TURKISH, kind=kind, lowercase=True)
    assert round_trip("IŞIK") == "işik"


@pytest.mark.medium
@pytest.mark.parametrize("kind", KINDS)
def test_training_is_repeatable(request, kind, prose_file):
    cli("tokenizer", prose_file, "--kind", kind, "--vocab-size", 600, "--out", "again")
    first = request.getfixturevalue(kind) / "tokenizer.json"
    assert files_in("again")["tokenizer.json"] == first.read_bytes()


@pytest.mark.parametrize("kind", KINDS)
def test_extra_tokens_and_more_characters_than_the_vocabulary_holds(kind):
    texts = sentences(300) + [chr(0x4E00 + i) + " x" for i in range(1000)]
    report = train(texts, kind=kind, add_token=["<|sep|>"])
    assert report["vocab_size"] <= 400
    assert reference.__wrapped__("tok").encode("<|sep|>", add_special_tokens=False).ids == [5]


def test_bytes_per_token_are_measured_on_text_that_was_held_out():
    texts = sentences(2000)
    report = train(texts)
    size = sum(len(text.encode()) for text in texts)
    tokens = sum(len(e.ids) - 2 for e in reference.__wrapped__("tok").encode_batch(texts))
    assert report["held_out_bytes"] > 0
    assert report["held_out_bytes"] + report["sample_bytes"] == size
    assert report["bytes_per_token"] == pytest.approx(size / tokens, rel=0.05)


def test_the_sample_comes_from_all_over_and_follows_the_seed():
    def drawn(seed, texts):
        sample = TextSample(100_000, seed)
        for text in texts:
            sample.add(text)
        return [int(text.split()[0]) for text in sample.take()]

    texts = sentences(10000)
    numbers = drawn(0, texts)
    assert all(60 < sum(n // 2500 == part for n in numbers) < 130 for part in range(4))
    assert numbers == drawn(0, texts[::-1])
    assert len(set(numbers) & set(drawn(1, texts))) < 40


def test_a_second_call_trains_nothing_until_something_changes():
    write_jsonl("in.jsonl", sentences(100))
    settle()
    options = {"vocab_size": 300, "quiet": True}
    assert not corpusmill.train_tokenizer("in.jsonl", "tok", **options)["up_to_date"]
    assert corpusmill.train_tokenizer("in.jsonl", "tok", **options)["up_to_date"]
    assert not train(sentences(101), **options)["up_to_date"]


def test_mistakes(tmp_path):
    assert "Give at least 261" in refusal(train, ["a"], vocab_size=100)
    assert "holds no text" in refusal(train, ["", " "])
    assert "Give at least" in refusal(train, ["a"], memory="50MB")
    assert "line 2: there is no field" in refusal(train, ["a", {"other": "b"}])
    assert train(["a", {"other": "b"}], on_error="skip")["skipped"] == {"missing-field": 1}
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "tokenizer.json").write_text(json.dumps({}))
    assert "holds other files" in refusal(train, ["a"], out="mine")


def test_it_says_what_it_did_not_learn_from(capsys, monkeypatch):
    write_jsonl("all/a.jsonl", prose())
    Path("all/b.unknown").write_text("What is this?")
    costs = command._WORD_COST
    monkeypatch.setitem(costs, "bpe", costs["bpe"] * 10**4)
    corpusmill.train_tokenizer("all", "tok", vocab_size=300)
    said = capsys.readouterr().err
    assert "Passed over all/b.unknown" in said
    assert "To fit --memory, it learnt from" in said


def test_a_huge_input_is_sampled_evenly_whatever_the_threads(monkeypatch):
    monkeypatch.setattr(sample, "_HUGE_INPUT", 100_000)
    monkeypatch.setattr(sample, "_LEAST_LOOKED_AT", 0)
    for number, word in enumerate(["zebra", "quokka", "jaguar"]):
        texts = [*sentences(2000, number), *(f"{word} {text}" for text in sentences(500))]
        write_jsonl(f"text/{number}.jsonl", texts)
    seen, add = [], TextSample.add
    monkeypatch.setattr(TextSample, "add", lambda self, text: seen.append(text) or add(self, text))
    results = []
    for cores in (1, 3):
        seen.clear()
        monkeypatch.setattr(command.machine, "cores", lambda cores=cores: cores)
        options = {"vocab_size": 400, "sample_size": "40kB", "quiet": True}
        result = corpusmill.train_tokenizer("text", f"tok{cores}", **options)
        assert 1000 < len(seen) < 2000
        results.append((result | {"tokenizer": ""}, files_in(f"tok{cores}")["tokenizer.json"]))
    assert results[0] == results[1]
    assert {"zebra", "quokka", "jaguar"} <= reference("tok3").get_vocab().keys()
    lines = (line for path in Path("text").iterdir() for line in path.read_text().splitlines())
    size = sum(len(json.loads(line)["text"].encode()) for line in lines)
    assert result["text_bytes"] == pytest.approx(size, rel=0.1)


@pytest.mark.parametrize("stop_at", [3, 12, 20, "training"])
def test_a_stopped_tokenizer_goes_on_from_its_saved_sample(monkeypatch, stop_at):
    monkeypatch.setattr(sample, "_WORTH_SAVING" if stop_at == "training" else "_SAVE_EVERY", 0)
    monkeypatch.setattr("corpusmill._read.splitting.BLOCK_SIZE", 20_000)
    packed = write_jsonl("text/a.jsonl", [*sentences(1500, 1), {"text": []}])
    Path("text/b.jsonl.gz").write_bytes(gzip.compress(packed.read_bytes()))
    write_jsonl("text/a.jsonl", sentences(1500, 2))
    write_jsonl("text/c.jsonl", sentences(1500, 3))
    settle()
    options = {"vocab_size": 400, "sample_size": "60kB", "on_error": "skip", "quiet": True}
    unbroken = corpusmill.train_tokenizer("text", "unbroken", **options)
    blocks, add = [], sample.Sampler._add

    def stop(*_):
        raise KeyboardInterrupt

    def count(self, block):
        if len(blocks) == limit:
            stop()
        blocks.append(len(block))
        add(self, block)

    monkeypatch.setattr(sample.Sampler, "_add", count)
    limit = stop_at
    with monkeypatch.context() as patch:
        patch.setattr(command, "_make", stop)
        with pytest.raises(KeyboardInterrupt):
            corpusmill.train_tokenizer("text", "tok", **options)
    limit = None
    resumed = corpusmill.train_tokenizer("text", "tok", **options)
    assert sum(blocks) == 4501  # No record was looked at twice.
    assert resumed | {"tokenizer": ""} == unbroken | {"tokenizer": ""}
    assert files_in("tok") == files_in("unbroken")
