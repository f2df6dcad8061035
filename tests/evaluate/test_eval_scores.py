"""`eval`'s figures, against the plainest way to compute them with `transformers`."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import prose, reference, write_jsonl
from training import FAMILIES

import corpusmill
from corpusmill._base.estimates import Estimate
from corpusmill._evaluate.prefix_trees import prefix_trees
from corpusmill._evaluate.text_scores import sample_of, unigram_nats
from corpusmill._model import inference

PAIRS = [
    ("The object is returned.", "The object are returned."),
    ("The objects are returned.", "The objects is returned."),
    ("Türkçe güzeldir.", "Türkçe güzeldirler."),
    ("A", "A class"),
]


def stock(folder, is_masked):
    auto = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def log_probabilities(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)


def log_likelihood(model, tokenizer, text, context=48):
    """Follow lm_eval: windows that do not overlap, but for the last, which is filled up."""
    first = tokenizer.eos_token_id if tokenizer.bos_token is None else tokenizer.bos_token_id
    ids = [first, *tokenizer.encode(text, add_special_tokens=False)]
    total = 0.0
    for at in range(1, len(ids)):
        stop = min(-(-at // context) * context + 1, len(ids))
        start = max(0, stop - 1 - context)
        total += log_probabilities(model, ids[start:at])[-1, ids[at]].item()
    return total


def pseudo_log_likelihood(model, tokenizer, text):
    encoding, total = tokenizer(text), 0.0
    ids, words = encoding.input_ids, encoding.word_ids()
    for at, word in enumerate(words):
        if word is not None:
            hidden = [i >= at and other == word for i, other in enumerate(words)]
            masked = np.where(hidden, tokenizer.mask_token_id, ids).tolist()
            total += log_probabilities(model, masked)[at, ids[at]].item()
    return total


def evaluate(model, **options):
    return corpusmill.eval(model, quiet=True, **options)["models"][0]


def sentence_scores(model, **options):
    write_jsonl("pairs.jsonl", [{"good": good, "bad": bad} for good, bad in PAIRS])
    found = evaluate(model, pairs="pairs.jsonl", details="details.jsonl", **options)
    lines = map(json.loads, Path("details.jsonl").read_text().splitlines())
    return np.array([(line["good_score"], line["bad_score"]) for line in lines]), found["pairs"][0]


@pytest.mark.parametrize("family", FAMILIES)
def test_sentence_scores_equal_the_stock_models_at_any_batch_size(run_of, family, monkeypatch):
    folder, is_masked = run_of(family) / "model", family not in ("gpt2", "llama")
    model, tokenizer = stock(folder, is_masked)
    score = pseudo_log_likelihood if is_masked else log_likelihood
    expected = np.array([[score(model, tokenizer, text) for text in pair] for pair in PAIRS])
    for batch_size, is_amd in ((None, True), (None, False), (1, True), (3, False)):
        monkeypatch.setattr(inference, "has_amd_processor", lambda is_amd=is_amd: is_amd)
        scores, found = sentence_scores(folder, batch_size=batch_size)
        np.testing.assert_allclose(scores, expected, atol=2e-4, rtol=0)
        assert found["accuracy"] == np.mean(expected[:, 0] > expected[:, 1])


@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "cohere"])
def test_other_families_get_their_own_logits_and_those_like_llama_in_slices(
    run_of, kind, monkeypatch
):
    """After the last matrix, Gemma caps its logits and Cohere scales them."""
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 600}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    cap = {"final_logit_softcapping": 0.1} if kind == "gemma2" else {}
    config = transformers.AutoConfig.for_model(kind, **shape, **heads, **cap)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("other")
    transformers.AutoTokenizer.from_pretrained(run_of("gpt2") / "model").save_pretrained("other")
    model, tokenizer = stock("other", False)
    expected = [[log_likelihood(model, tokenizer, text) for text in pair] for pair in PAIRS]
    monkeypatch.setattr("corpusmill._model.forward._CPU_SLICE", 5)
    rows = []

    def count_rows(module, inputs, output):
        if getattr(module, "out_features", None) == 600:
            rows.append(output.numel() // 600)

    with torch.nn.modules.module.register_module_forward_hook(count_rows):
        scores = sentence_scores("other")[0]
    np.testing.assert_allclose(scores, expected, atol=2e-4, rtol=0)
    assert (max(rows) == 5) == (kind != "cohere")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_bits_per_byte_cover_documents_that_are_longer_than_the_context(run_of, family):
    folder, texts = run_of(family) / "model", [prose()[3][:330], "Çok kısa.", prose()[4][:90]]
    model, tokenizer = stock(folder, False)
    tokens = [len(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
    assert tokens[0] > 2 * 48
    nats = -sum(log_likelihood(model, tokenizer, text) for text in texts)
    size = len("".join(texts).encode())
    for batch_size in (None, 1):
        file = write_jsonl("text.jsonl", texts)
        [found] = evaluate(folder, text=[file], seq_len=48, batch_size=batch_size)["text"]
        assert (found["documents"], found["tokens"], found["bytes"]) == (3, sum(tokens), size)
        assert found["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, abs=1e-5)
        assert found["perplexity"] == pytest.approx(math.exp(nats / sum(tokens)), rel=1e-4)
        assert not found["pseudo"]


def test_a_masked_model_scores_all_of_a_short_text_and_a_seeded_sample_of_a_long_one(run_of):
    folder, texts = run_of("bert") / "model", [good for good, _ in PAIRS]
    model, tokenizer = stock(folder, True)
    nats = -sum(pseudo_log_likelihood(model, tokenizer, text) for text in texts)
    [found] = evaluate(folder, text=write_jsonl("short.jsonl", texts))["text"]
    assert found["pseudo"]
    assert found["sampled_tokens"] == found["tokens"]
    size = len("".join(texts).encode())
    assert found["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, abs=1e-5)

    write_jsonl("long.jsonl", prose()[:20])
    first, again, other = (
        evaluate(folder, text="long.jsonl", sample=64, seed=seed)["text"][0] for seed in (0, 0, 1)
    )
    assert first == again
    assert first["sampled_tokens"] == 64
    gap = abs(first["bits_per_byte"] - other["bits_per_byte"])
    assert 0 < gap < 4 * first["standard_error"]


def test_a_prompt_is_read_but_not_scored(run_of, bpe):
    folder = run_of("gpt2") / "model"
    model, tokenizer = stock(folder, False)
    prompt, completion = "What is returned?", " A list"
    write_jsonl("qa.jsonl", [{"q": prompt, "a": completion}])
    [found] = evaluate(folder, text="qa.jsonl", template="{q}{a}", train_on="a")["text"]
    whole, before = (log_likelihood(model, tokenizer, t) for t in (prompt + completion, prompt))
    assert found["tokens"] == len(reference(bpe).encode(completion, add_special_tokens=False))
    assert found["bits_per_byte"] == pytest.approx((before - whole) / math.log(2) / 7, abs=1e-4)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=7), min_size=1, max_size=12),
    st.integers(0, 20),
)
def test_in_a_prefix_tree_a_token_sees_just_its_own_past(sequences, max_nodes):
    placed = []
    for tree in prefix_trees(sequences, max_nodes, 5):
        assert len(tree.paths) == 1 or (len(tree.ids) <= max_nodes and len(tree.paths) <= 5)
        mask = tree.may_attend(len(tree.ids) + 2)
        for index, path in tree.paths.items():
            placed.append(index)
            assert len(path) == len(sequences[index]) - 1
            for at, node in enumerate(path):
                assert tree.positions[node] == at
                seen = [tree.ids[other] for other in np.flatnonzero(mask[node])]
                assert seen == sequences[index][: at + 1]
    assert sorted(placed) == list(range(len(sequences)))


@given(st.integers(1, 10**9), st.integers(1, 50), st.integers(0, 9))
def test_a_sample_has_distinct_tokens_in_order(tokens, size, seed):
    sample = sample_of(tokens, size, seed).tolist()
    assert sample == sorted(set(sample))
    assert len(sample) == min(tokens, size)
    assert 0 <= sample[0] <= sample[-1] < tokens


def test_the_unigram_floor_is_near_the_entropy_and_gains_nothing_from_a_short_text():
    shares = np.array([0.5, 0.25, 0.125, 0.125])
    assert unigram_nats((shares * 8000).astype(int)) @ shares == pytest.approx(1.213, abs=0.001)
    once_each = np.array([1] * 5 + [0] * 995)
    assert unigram_nats(once_each)[0] >= math.log(1000)


def test_standard_errors_match_the_spread_over_many_samples():
    rng = np.random.default_rng(0)
    ratios, gaps = [], []
    for _ in range(500):
        sizes = rng.uniform(50, 150, 32)
        costs = sizes * rng.normal(2, 0.5, 32)
        ratios.append(Estimate.ratio(costs, sizes))
        gaps.append(ratios[-1].minus(Estimate.ratio(costs * rng.normal(1, 0.01, 32), sizes)))
    for estimates in (ratios, gaps):
        spread = np.std([estimate.value for estimate in estimates])
        assert np.mean([e.standard_error for e in estimates]) == pytest.approx(spread, rel=0.1)
