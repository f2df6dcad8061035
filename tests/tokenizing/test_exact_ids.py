"""Ids equal those of Hugging Face tokenizers, for published tokenizers and our own."""

import json
import random
from itertools import islice

import pytest
import tokenizers
from backports import zstd
from support import hub_tokenizer, prepare, sentences

import corpusmill

ENGINES = {
    "openai-community/gpt2": "gigatoken",
    "FacebookAI/roberta-base": "gigatoken",
    "answerdotai/ModernBERT-base": "gigatoken",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "gigatoken",
    "google-bert/bert-base-cased": "nanotoken",
    "google-bert/bert-base-uncased": "nanotoken",
    "FacebookAI/xlm-roberta-base": "wordcache",
    "google-t5/t5-small": "wordcache",
}
PARTS = [
    *(" ", "  ", "\t", "\n", "\r\n", "\xa0", "\u2028", "\x00", "\x04", "\x85", "\u200d", "\ufeff"),
    *(
        "'s",
        "'T",
        "word",
        "Işık",
        "İ",
        "123",
        "4",
        "...",
        "##",
        "▁",
        "漢字",
        "é",
        "e\u0301",
        "\u0323",
    ),
    *("<|endoftext|>", "[MASK]", "[SEP]", "</s>", "<mask>", "<|im_end|>", "[unused3]", "🙂"),
    # This letter, two marks and a digit are newer than the reference's Unicode tables.
    *("\u088f", "\u07fd", "\u1ac1", "\U00011de0"),
]


def hard_strings(count=1500):
    rng = random.Random(0)

    def part():
        code = rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x33000)])
        return chr(code) if rng.random() < 0.2 else rng.choice(PARTS)

    texts = ["".join(part() for _ in range(rng.randint(1, 12))) for _ in range(count)]
    return [*texts, " ".join(texts) * 4]  # The last is long enough to be split.


def write(texts):
    with open("in.jsonl", "w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)


def assert_ids(corpus, oracle, texts):
    expected = [e.ids for e in oracle.encode_batch_fast(texts, add_special_tokens=False)]
    assert [ids.tolist() for ids in corpus] == [ids for ids in expected if ids]


@pytest.mark.medium
@pytest.mark.parametrize("name", ENGINES)
def test_hard_strings_with_special_tokens_parsed(name):
    oracle = tokenizers.Tokenizer.from_file(str(hub_tokenizer(name)))
    write(texts := hard_strings())
    corpus = prepare("in.jsonl", name, special_tokens="parse")
    assert corpus.report["engine"] == ENGINES[name]
    assert_ids(corpus, oracle, texts)


@pytest.mark.medium
@pytest.mark.parametrize("name", ENGINES)
def test_hard_strings_stay_text(name):
    spec = json.loads(hub_tokenizer(name).read_bytes())
    special = {t["content"]: t["id"] for t in spec["added_tokens"] if t["special"]}
    if isinstance(vocab := spec["model"]["vocab"], list):  # `</s>` is also in the model.
        spec["model"]["vocab"] = [[f"never {p}" if p in special else p, s] for p, s in vocab]
        spec["added_tokens"] = []
    oracle = tokenizers.Tokenizer.from_str(json.dumps(spec))
    oracle.encode_special_tokens = True
    write(texts := hard_strings())
    corpus = prepare("in.jsonl", name)
    assert corpus.report["engine"] == ENGINES[name]
    assert_ids(corpus, oracle, texts)
    forbidden = {id for token, id in special.items() if "unk" not in token.lower()}
    assert not forbidden & {id for ids in corpus for id in ids.tolist()}
    typed = sum(any(token in text for token in special) for text in texts)
    assert corpus.report["noticed"] == {"special-token-text": typed}


@pytest.mark.medium
@pytest.mark.parametrize("name", ENGINES)
def test_the_start_of_each_shared_corpus(name, shared):
    """benchmarks/checks/exact.py compares them in full."""
    oracle = tokenizers.Tokenizer.from_file(str(hub_tokenizer(name)))
    texts = []
    for language in ("english", "turkish", "mixed"):
        with zstd.open(shared / f"{language}.jsonl.zst") as file:
            texts += [json.loads(line)["text"] for line in islice(file, 60)]
    write(texts)
    assert_ids(prepare("in.jsonl", name, special_tokens="parse"), oracle, texts)


@pytest.mark.parametrize("special_tokens", ["parse", "text"])
@pytest.mark.parametrize(
    ("kind", "engine"), [("bpe", "gigatoken"), ("wordpiece", "nanotoken"), ("unigram", "wordcache")]
)
def test_our_own_with_turkish_lower_casing(kind, engine, special_tokens):
    tricky = ["IŞIK İstanbul I\u0307", "ΟΔΟΣ ΣΑΣ.", "<S> <s> [mask] [MASK]", "\U00011935\U00011930"]
    write(texts := [*tricky, *sentences(100), *hard_strings(500)[:-1]])
    options = {"kind": kind, "vocab_size": 600, "lowercase": True, "language": "tr"}
    corpusmill.train_tokenizer("in.jsonl", "ours", quiet=True, **options)
    corpus = prepare("in.jsonl", "ours", special_tokens=special_tokens)
    assert corpus.report["engine"] == engine
    slow = prepare("in.jsonl", "ours", "slow", special_tokens=special_tokens, engine="reference")
    assert corpus.fingerprint == slow.fingerprint
    if special_tokens == "parse":
        assert_ids(corpus, tokenizers.Tokenizer.from_file("ours/tokenizer.json"), texts)
