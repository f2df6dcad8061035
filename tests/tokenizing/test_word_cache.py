"""The Unigram engine gives the reference's ids, and stays out where a token can span a space."""

import json
import re
from functools import cache

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import hub_tokenizer, prepare, refusal, sentences, write_jsonl

from corpusmill._tokenize.encoder import Encoder
from corpusmill._tokenize.tokenizer import tokenizer_from
from corpusmill._tokenize.unigram import WordCache

PARTS = [
    *(" ", " ", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\u3000", "\u200b", "\x01", "\ufeff", "▁"),
    *("the", "The", "a", "ab", "b", "ılık", "42", ".", "``", "漢字", "ｶﾞ", "ﬁ", "´", "🙂"),
    *("\u0301", "\u0323", "\u200d", "\u0600", "</s>", "<mask>", "<new>", "\ue000"),
    *("abababababababa", "\x00", "aaa"),
]
TEXTS = st.lists(
    st.lists(st.sampled_from(PARTS), max_size=12).map("".join), min_size=20, max_size=30
)
SPLIT = {"type": "WhitespaceSplit"}
LINES = {"type": "Split", "pattern": {"String": "\n"}, "behavior": "Isolated", "invert": False}
CHARSMAP = {"type": "Precompiled"}


def metaspace(scheme="always", split=True):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def replace(kind, pattern, content):
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def strip(left):
    return {"type": "Strip", "strip_left": left, "strip_right": True}


def token(content, special=False, **flags):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"content": content, "special": special} | plain | flags


def spec_of(normalizers=(), splitters=None, added=(), **model):
    """Make a tokenizer with a few tokens of equal scores, so that ties abound."""
    if CHARSMAP in normalizers:
        real = json.loads(hub_tokenizer("google-t5/t5-small").read_bytes())["normalizer"]
        normalizers = [real if step is CHARSMAP else step for step in normalizers]
    letters = [*"▁\nabehtTılk42.漢\u0301"]
    pieces = [
        "<unk>",
        "</s>",
        *letters,
        "▁a",
        "aa",
        "ab",
        "▁ab",
        "he",
        "▁t",
        "▁▁",
        "a▁b",
        "lık",
        "▁\n",
    ]
    if model.get("byte_fallback"):
        pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = [[piece, -0.1 * (3 + len(piece) + n % 2)] for n, piece in enumerate(pieces)]
    more = [token("<mask>", special=True, lstrip=True), token("<new>"), *added]
    return {
        "added_tokens": [{"id": 1} | token("</s>", special=True)]
        + [{"id": id} | each for id, each in enumerate(more, start=len(vocab))],
        "normalizer": {"type": "Sequence", "normalizers": list(normalizers)},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters or [metaspace()]},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": vocab} | model,
    }


SUPPORTED = {
    "ours": {"normalizers": [{"type": "NFC"}], "splitters": [metaspace(), LINES]},
    "t5": {"normalizers": [CHARSMAP], "splitters": [SPLIT, metaspace()]},
    "first": {"normalizers": [CHARSMAP], "splitters": [metaspace("first")]},
    "split, first": {"normalizers": [{"type": "NFKC"}], "splitters": [SPLIT, metaspace("first")]},
    "lines, normalized token": {
        "normalizers": [{"type": "Lowercase"}],
        "splitters": [metaspace(), LINES],
        "added": [token("the", normalized=True)],
    },
    "digits": {"splitters": [metaspace(), {"type": "Digits", "individual_digits": True}]},
    "never": {"splitters": [metaspace("never")], "byte_fallback": True},
    "albert": {
        "normalizers": [replace("String", "``", '"'), {"type": "NFKD"}, {"type": "Lowercase"}]
    },
    "flan": {"normalizers": [CHARSMAP, replace("Regex", " {2,}", " ")]},
    "stripped": {"normalizers": [CHARSMAP, strip(left=False), replace("Regex", " {2,}", "▁")]},
}
UNSUPPORTED = {
    "does not split": {"splitters": [metaspace(split=False)]},
    "does not split the text": {"splitters": [LINES]},
    "twice": {"splitters": [metaspace("never"), metaspace("first")]},
    "no unknown token": {"unk_id": None},
    "'a b' may reach": {"added": [token("a b")]},
    "'´' may reach": {"normalizers": [{"type": "NFKC"}], "added": [token("´", normalized=True)]},
    "Replace step": {"normalizers": [replace("String", "a b", "ab")]},
    "Replace step may": {"normalizers": [replace("Regex", "a.b", "ab")]},
    "Strip step": {"normalizers": [strip(left=True)]},
    "Prepend step": {"normalizers": [{"type": "Prepend", "prepend": "▁"}]},
}


def encoder_for(spec, parse_special):
    tokenizer = tokenizer_from("test", spec, {})
    return Encoder(tokenizer.info, tokenizer.json, parse_special, fast=True)


@cache
def encoder_of(name, parse_special):
    return encoder_for(spec_of(**SUPPORTED[name]), parse_special)


def assert_as_reference(encoder, texts):
    assert (encoder.engine, encoder.warning) == ("wordcache", "")
    texts = [text.encode() for text in texts]
    right = [ids.tolist() for ids in encoder.reference.encode(texts).split()]
    for _ in ("new words", "known words"):
        assert [ids.tolist() for ids in encoder.fast.encode(texts).split()] == right


@pytest.mark.medium
@pytest.mark.parametrize("parse_special", [False, True])
@pytest.mark.parametrize("name", SUPPORTED)
@settings(max_examples=15)
@given(texts=TEXTS)
def test_any_text_has_the_ids_of_the_reference(name, parse_special, texts):
    assert_as_reference(encoder_of(name, parse_special), texts)


@pytest.mark.parametrize("why", UNSUPPORTED)
def test_it_is_refused_where_words_are_not_independent(why):
    encoder = encoder_for(spec_of(**UNSUPPORTED[why]), parse_special=False)
    assert encoder.engine == "reference"
    assert why in encoder.warning


def test_a_token_that_spans_a_space_is_kept_by_the_reference(capsys):
    oracle = tokenizers.Tokenizer.from_str(json.dumps(spec_of(splitters=[metaspace(split=False)])))
    oracle.save("spans.json")
    corpus = prepare(write_jsonl("in.jsonl", ["ba b"]), "spans.json", quiet=False)
    assert oracle.token_to_id("a▁b") in corpus[0]
    assert corpus.report["engine"] == "reference"
    assert "wordcache is not used" in capsys.readouterr().err


def test_the_cache_is_bounded_and_emptying_it_changes_nothing(unigram, monkeypatch):
    monkeypatch.setattr("corpusmill._tokenize.unigram._MAX_CACHE_BYTES", 15_000)
    monkeypatch.setattr("corpusmill._tokenize.unigram._TEXT_BATCH_BYTES", 1000)
    sizes, encode = [], WordCache._encode_words
    monkeypatch.setattr(
        WordCache,
        "_encode_words",
        lambda self, words: sizes.append(len(self._word_numbers)) or encode(self, words),
    )
    write_jsonl("in.jsonl", sentences(2000))
    fast, slow = prepare("in.jsonl", unigram), prepare("in.jsonl", unigram, "b", engine="reference")
    assert (fast.report["engine"], fast.fingerprint) == ("wordcache", slow.fingerprint)
    assert max(sizes) < 300


@pytest.mark.parametrize("name", ["ours", "t5", "flan"])
def test_the_reference_sees_only_first_words_and_ties(name, monkeypatch):
    encoder, asked = encoder_for(spec_of(**SUPPORTED[name]), parse_special=False), []
    encode = encoder.reference.encode
    monkeypatch.setattr(
        encoder.reference, "encode", lambda texts: asked.extend(texts) or encode(texts)
    )
    encoder.fast._encode_unchecked(
        ["begin the ılık\n漢字 baaab the baaab".encode(), b"begin again"]
    )
    assert sorted(set(asked) - {b"x"}) == [b"begin", b"x baaab"]


@pytest.mark.parametrize(
    "texts",
    [
        [""],
        ["a", "", "b"],
        ["\u200d\u0301 ", "a\xa0\u0301 b"],  # A blank character absorbs its mark.
        ["\x01\nb", "a <new>\nb"],  # The newline ends up starting a text.
        [f"a {'ab' * 2000} b"],
        [" ".join("ab" * 7 + end for end in ("", "\x00", "a", "b", "aa", "ab"))],
    ],
)
@pytest.mark.parametrize("name", SUPPORTED)
def test_awkward_texts(name, texts):
    assert_as_reference(encoder_of(name, False), texts)


def test_without_room_for_the_cache_the_reference_does_the_work(unigram):
    write_jsonl("in.jsonl", sentences(5))
    least = int(re.search(r"least (\d+)MB", refusal(prepare, "in.jsonl", unigram, memory="1MB"))[1])
    assert prepare("in.jsonl", unigram, memory=f"{least}MB").report["engine"] == "reference"
    write_jsonl("in.jsonl", sentences(6))
    assert prepare("in.jsonl", unigram, memory=f"{least + 100}MB").report["engine"] == "wordcache"
