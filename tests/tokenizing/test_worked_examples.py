"""The worked examples in the docstrings of `_tokenize` are true."""

import json

import numpy as np
import pytest
from support import hub_tokenizer

from corpusmill._shape.context import Markers, ShapeContext
from corpusmill._shape.template import Template
from corpusmill._tokenize.borders import ByteLengths, Parts, tokens_per_span
from corpusmill._tokenize.encoder import Encoder
from corpusmill._tokenize.spans import name_hash
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._tokenize.tokenizer import load_tokenizer, tokenizer_from
from corpusmill._tokenize.viterbi import PreTokenizer, Trie, Viterbi, code_points


@pytest.fixture(scope="module")
def gpt2():
    return load_tokenizer(str(hub_tokenizer("openai-community/gpt2")))


@pytest.fixture
def encoder(gpt2):
    return Encoder(gpt2.info, gpt2.json, parse_special=False, fast=True)


def spy_on_reference(encoder, monkeypatch):
    """Return a list that collects every text that the reference encodes from now on."""
    seen, encode = [], encoder.reference.encode
    monkeypatch.setattr(
        encoder.reference, "encode", lambda texts: seen.extend(texts) or encode(texts)
    )
    return seen


@pytest.mark.medium
def test_a_template_from_spans_to_marks(gpt2, encoder):
    context = ShapeContext(gpt2.info, gpt2.config, Markers(encoder.added_tokens))
    template = Template("Q: {q} A: {a}<|endoftext|>", ("a",), context)
    document = template.render({"q": "why", "a": "because"}, str)
    encoded = encoder.encode([encoder.split(document, 100)])
    assert encoded.ids.tolist() == [48, 25, 1521, 317, 25, 780, 50256]
    assert encoded.marks.items[["length", "name", "weight"]].tolist() == [
        (2, 0, 0),
        (1, name_hash("q"), 0),
        (2, 0, 0),
        (1, name_hash("a"), 1),
        (1, 0, 1),
    ]


@pytest.mark.medium
def test_tokens_on_a_border(gpt2, encoder):
    spans = [b"Q: ", b"why", b" A: ", b"because"]
    parts = Parts(spans, np.ones(4, bool), np.array([3, 3, 4, 7]), np.array([0]))
    encoded = encoder.reference.encode(parts.contents)
    byte_lengths = ByteLengths(json.loads(gpt2.json), gpt2.info.vocab_size)
    assert byte_lengths.by_id[encoded.ids].cumsum().tolist() == [1, 2, 6, 8, 9, 17]
    firsts, stops = parts.token_ranges(encoded, byte_lengths, {}, encoder.reference)
    assert (firsts.tolist(), stops.tolist()) == ([0, 2, 3, 5], [3, 3, 6, 6])
    assert tokens_per_span(firsts, stops, np.array([0, 1, 0, 3])).tolist() == [2, 1, 2, 1]


@pytest.mark.medium
def test_where_a_long_text_may_be_split(gpt2, encoder):
    def tokens(*texts):
        ids = encoder.reference.encode([text.encode() for text in texts]).ids
        return TokenTexts(gpt2).texts(ids.tolist())

    assert tokens("the cat sat") == tokens("the cat", " sat") == ["the", " cat", " sat"]
    assert tokens("the c", "at sat") == ["the", " c", "at", " sat"]
    assert tokens("🙂") == ["🙂", ""]
    sections = encoder.split("the cat sat " * 10_000, 1 << 16).spans
    assert [len(section) for section in sections] == [32_771, 32_768, 54_461]


@pytest.mark.medium
def test_a_thousandth_of_the_text_is_checked(encoder, monkeypatch):
    seen = spy_on_reference(encoder, monkeypatch)
    encoder.fast.encode([b"%06d" % n * 500 for n in range(1000)])
    assert len(seen) == 1


@pytest.mark.medium
def test_a_common_alphabet_is_probed_once(encoder):
    encoder.fast.encode([("ş" * 6000).encode()])
    assert encoder.fast._min_first_byte == 0xC6


def test_the_trie():
    matches = Trie(["a", "ab", "b"]).matches(code_points("abb"), np.array([False, False, True]))
    found = [(starts.tolist(), ids.tolist()) for starts, ids in matches]
    assert found[:2] == [([0, 1, 2], [0, 2, 2]), ([0], [1])]


def test_the_viterbi_search():
    vocab = [("<unk>", 0), ("▁", -2), ("▁a", -4), ("a", -3), ("ab", -2.5), ("b", -3)]
    viterbi = Viterbi({"vocab": vocab, "unk_id": 0}, PreTokenizer("▁", False, False), str)
    encoded, needs_reference = viterbi.encode([b" ab"])
    assert [vocab[id][0] for id in encoded.ids] == ["▁", "ab"]
    assert not needs_reference.any()


def test_each_word_is_encoded_once(monkeypatch):
    vocab = [["<unk>", 0.0], ["▁a", -1.0], ["▁cat", -2.0], ["▁sat", -3.0]]
    spec = {
        "added_tokens": [],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "model": {"type": "Unigram", "unk_id": 0, "vocab": vocab},
    }
    tokenizer = tokenizer_from("test", spec, {})
    encoder = Encoder(tokenizer.info, tokenizer.json, parse_special=False, fast=True)
    engine, seen = encoder.fast._engine, spy_on_reference(encoder, monkeypatch)
    engine.reset()
    assert engine.encode([b"a cat", b"a cat sat"]).ids.tolist() == [1, 2, 1, 2, 3]
    assert engine._word_numbers == {b"\xffa": 0, b" cat": 1, b" sat": 2}
    assert set(seen) - {b"x"} == {b"a"}
