"""Vectors, losses, gradients and scores, beside sentence-transformers and the formulas."""

import json
import math
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from searching import embed, pairs, publish_embedder, write_pairs
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses, modules
from support import prose, refusal, sentences, write_jsonl
from training import FAMILIES

import corpusmill
from corpusmill._base.console import SilentConsole
from corpusmill._finetune.pair_loader import PairLoader
from corpusmill._model.text_vectors import groups_by_length
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.strategy import Strategy
from corpusmill._run.pretrained import open_pretrained
from corpusmill._run.recipe import Embedding
from corpusmill._search.bm25 import Bm25, terms_of
from corpusmill._tasks.embedder import Embedder, Splitter
from corpusmill._tasks.examples import Example
from corpusmill._tokenize.tokenizer import load_tokenizer
from corpusmill._train.autotune.workload import TrialBudget
from corpusmill._train.resolving import trainer_for
from corpusmill._train.settings import CallSettings

TEXTS = ["A class has a name.", "Işık <mask> </s> yok", "of", "the value of the list is a string"]
CPU = torch.device("cpu")


def load(name):
    return Embedder.load(open_pretrained(str(name)), CPU, SilentConsole())


def assert_same_vectors(name, peer, texts=TEXTS):
    ours, options = load(name), {"normalize_embeddings": True}
    np.testing.assert_allclose(ours.queries(texts), peer.encode_query(texts, **options), atol=1e-5)
    theirs = peer.encode_document(texts, **options)
    np.testing.assert_allclose(ours.passages(texts).vectors, theirs, atol=1e-5)


@pytest.mark.medium
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_loads_in_sentence_transformers_with_the_same_vectors(run_of, family):
    write_pairs("train.csv", pairs(24))
    result = embed(run_of(family), epochs=1, micro_batch_size=16)
    peer = SentenceTransformer(result["model"], device="cpu")
    assert_same_vectors("run", peer)
    assert np.linalg.norm(peer.encode(TEXTS), axis=1) == pytest.approx(1)


@pytest.mark.medium
@pytest.mark.parametrize(
    ("pooling", "include_prompt"),
    [("mean", False), ("cls", True), ("max", True), ("lasttoken", True)],
)
def test_a_published_embedder_keeps_its_pooling_and_prompts(run_of, pooling, include_prompt):
    prompts = {"query": "ask: ", "document": "it is: ", "other": "x"}
    peer = publish_embedder(run_of("bert"), "published", pooling, include_prompt, prompts=prompts)
    assert_same_vectors("published", peer, TEXTS[::2])
    write_pairs("train.csv", pairs(24))
    embed("published", epochs=1)
    corpusmill.export("run", "hf", "exported", quiet=True)
    for name, folder in (("run", "run/model"), ("exported", "exported")):
        tuned = SentenceTransformer(folder, device="cpu")
        assert (tuned.prompts, tuned.max_seq_length, len(tuned)) == (prompts, 24, 2)
        assert (tuned[1].pooling_mode, tuned[1].include_prompt) == (pooling, include_prompt)
        assert_same_vectors(name, tuned, TEXTS[::2])


@pytest.mark.medium
@pytest.mark.parametrize("start", ["init", "transfer"])
def test_pretraining_an_embedder_further_keeps_its_pooling_prompts_and_window(run_of, start):
    prompts = {"query": "ask: ", "document": "it is: "}
    publish_embedder(run_of("bert"), "published", "cls", prompts=prompts)
    text = write_jsonl("text.jsonl", prose()[:40])
    options = {"steps": 2, "batch_size": 2, "quiet": True}
    result = corpusmill.pretrain(text, out="first", **{start: "published"}, **options)
    assert json.loads(json.dumps(result)) == result
    shutil.rmtree("published")
    corpusmill.train("first/corpus", init="first", out="second", **options)
    for name in ("first", "second"):
        peer = SentenceTransformer(f"{name}/model", device="cpu")
        assert (peer.prompts, peer.max_seq_length, peer[1].pooling_mode) == (prompts, 24, "cls")
        assert_same_vectors(name, peer, TEXTS[::2])
    assert corpusmill.sample("second", "A class", quiet=True)["masks"]


@pytest.mark.medium
def test_an_old_layout_that_lowercases_and_names_its_prompt_passage(run_of):
    publish_embedder(run_of("bert"), "published")
    Path("published/sentence_bert_config.json").write_text(
        '{"max_seq_length": 20, "do_lower_case": true}'
    )
    prompts = {"prompts": {"passage": "It: "}}
    Path("published/config_sentence_transformers.json").write_text(json.dumps(prompts))
    theirs = SentenceTransformer("published").encode(
        ["A CLASS"], prompt_name="passage", normalize_embeddings=True
    )
    np.testing.assert_allclose(load("published").passages(["A CLASS"]).vectors, theirs, atol=1e-5)
    write_pairs("train.csv", pairs(24))
    embed("published", epochs=1)
    assert_same_vectors("run", SentenceTransformer("run/model"), ["A CLASS"])


def test_an_embedder_with_a_further_layer_is_refused_and_not_misread(run_of):
    publish_embedder(run_of("bert"), "dense", more=[modules.Dense(128, 8)])
    assert "Pooling, Dense" in refusal(load, "dense")
    publish_embedder(run_of("bert"), "both", ("mean", "max"))
    assert "pooling mean and max" in refusal(load, "both")


@pytest.fixture(scope="module")
def embedder(run_of, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    write_pairs(folder / "train.csv", [(*x, "no") for x in pairs(48)], ("query", "pos", "neg"))
    embed(run_of("bert"), folder / "train.csv", folder / "run", epochs=1, dropout=0.2)
    return folder / "run"


def gradient_of(run, examples, micro_batch_size, has_dropout=False):
    source = open_pretrained(str(run))
    call = CallSettings(out="unused", precision="fp32", micro_batch_size=micro_batch_size)
    trainer = trainer_for(
        source.recipe, Strategy(Ranks()), call, TrialBudget(steps=1), SilentConsole()
    ).trainer
    trainer.model.load_state_dict(source.load(SilentConsole()).model.state_dict())
    if not has_dropout:
        trainer.model.eval().train = lambda: None
    batch = PairLoader(examples, load(run).splitter, len(examples), 0).batch_of(
        range(len(examples))
    )
    loss = trainer.accumulate_gradients(batch, 1)["loss"]
    return float(loss), gradients(trainer.model), trainer, batch


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def triples(count):
    texts = list(
        dict.fromkeys(text[: 10 + 3 * (n % 9)].strip() for n, text in enumerate(sentences(99)))
    )
    return [texts[start : start + 3] for start in range(0, 3 * count, 3)]


@pytest.mark.parametrize("columns", [2, 3])
@pytest.mark.parametrize("micro_batch_size", [1, 5, 99])
def test_the_loss_and_gradient_are_sentence_transformers(embedder, columns, micro_batch_size):
    rows = [row[:columns] for row in triples(8)]
    peer = SentenceTransformer(str(embedder / "model"), device="cpu").eval()
    features = [peer.preprocess(list(column)) for column in zip(*rows, strict=True)]
    expected = losses.MultipleNegativesRankingLoss(peer)(features, None)
    expected.backward()
    examples = [Example((query,), tuple(rest)) for query, *rest in rows]
    loss, found, *_ = gradient_of(embedder, examples, micro_batch_size)
    assert loss == pytest.approx(float(expected.detach()), rel=1e-5)
    assert max(float(x.norm()) for x in found.values()) > 0.01
    torch.testing.assert_close(found, gradients(peer[0].auto_model), atol=1e-5, rtol=1e-3)


def test_with_dropout_the_gradient_is_still_the_slope_of_the_loss(embedder):
    """It would not be if the second pass drew other dropout than the first."""
    examples = [Example((query,), tuple(rest)) for query, *rest in triples(8)]
    loss, gradient, trainer, batch = gradient_of(embedder, examples, 5, has_dropout=True)
    assert loss != pytest.approx(gradient_of(embedder, examples, 5)[0])
    norm, step = torch.nn.utils.get_total_norm(list(gradient.values())), 1e-3

    def loss_after(move):
        for name, parameter in trainer.model.named_parameters():
            parameter.data += move * gradient.get(name, 0) / norm
        return float(trainer.accumulate_gradients(batch, 1)["loss"])

    slope = (loss_after(step) - loss_after(-2 * step)) / (2 * step)
    assert slope == pytest.approx(float(norm), rel=0.01)


def test_copies_in_a_batch_are_no_negatives(embedder):
    (a, x, y), (b, c, z) = triples(2)
    rows = [(a, x), (b, x.upper() + " "), (a, y), (c, z), (z, y)]
    loss = gradient_of(embedder, [Example((query,), (own,)) for query, own in rows], 99)[0]
    peer = SentenceTransformer(str(embedder / "model"), device="cpu")
    x = rows[1][1]  # The last spelling stands for both.

    def one(query, *candidates):
        scores = 20 * peer.similarity(peer.encode([query]), peer.encode(list(candidates)))[0]
        return float(-scores.log_softmax(0)[0])

    expected = [one(a, x, z), one(b, x, y, z), one(a, y, z), one(c, z, x, y), one(z, y, x)]
    assert loss == pytest.approx(np.mean(expected), rel=1e-4)


def test_mrr_and_recall_are_sentence_transformers(embedder):
    rows = triples(20)
    write_pairs("test.csv", [row[:2] for row in rows] + [("", row[2]) for row in rows])
    found = corpusmill.eval(embedder, test="test.csv", quiet=True)["models"][0]["test"][0]
    judge = evaluation.InformationRetrievalEvaluator(
        {query: query for query, *_ in rows},
        {text: text for row in rows for text in row[1:]},
        {query: {own} for query, own, _ in rows},
        mrr_at_k=[40],
    )
    expected = judge(SentenceTransformer(str(embedder / "model"), device="cpu"))
    assert (found["count"], found["passages"]) == (20, 40)
    assert found["mrr"] == pytest.approx(expected["cosine_mrr@40"])
    assert found["recall_at_1"] == pytest.approx(expected["cosine_recall@1"])
    assert found["recall_at_10"] == pytest.approx(expected["cosine_recall@10"])


def test_bm25_is_lucenes_formula():
    passages, query = ["a b b", "b c", "d", ""], "b c c e"
    mean = 6 / 4

    def term(word, words):
        having = sum(word in passage.split() for passage in passages)
        count, rarity = words.count(word), math.log(1 + (4 - having + 0.5) / (having + 0.5))
        return rarity * count / (count + 1.2 * (0.25 + 0.75 * len(words) / mean))

    expected = [sum(term(word, passage.split()) for word in query.split()) for passage in passages]
    assert Bm25.of([query], passages, None).scores(slice(1))[0].tolist() == pytest.approx(expected)


def test_bm25_finds_the_words_of_any_script():
    assert terms_of("IŞIK İzmir'de, ışık") == ["işik", "izmir", "de", "işik"]
    assert terms_of("kitaplarımız", 5) == ["kitap"]
    assert terms_of("हिन्दी भाषा") == ["हिन्दी", "भाषा"]
    assert terms_of("東京都のAI") == ["東京", "京都", "都の", "ai"]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(data=st.data(), length=st.integers(8, 40), prompt=st.sampled_from(["", "it: "]))
def test_the_windows_cover_every_token_and_character(bpe, wordpiece, data, length, prompt):
    tokenizer = load_tokenizer(str(data.draw(st.sampled_from([bpe, wordpiece]))))
    parts = st.one_of(st.text(max_size=30), st.sampled_from(prose()[:20]).map(lambda x: x[:200]))
    text = " ".join(data.draw(st.lists(parts, max_size=5)))
    embedding = Embedding(prompts={"document": prompt})
    (whole,) = Splitter(tokenizer, embedding, 10**6).passages([text])[0]
    windows = Splitter(tokenizer, embedding, length).passages([text])[0]
    assert all(len(window.ids) <= length for window in windows)
    assert {int(id) for window in windows for id in window.ids} == set(whole.ids.tolist())
    assert sum(len(window.ids) for window in windows) >= len(whole.ids)
    covered = {index for window in windows for index in range(window.start, window.stop)}
    assert covered == set(range(len(text)))


def test_a_book_is_split_in_parts_and_still_covered(bpe):
    text = " ".join(prose())[:250_000]
    windows = Splitter(load_tokenizer(str(bpe)), Embedding(), 200).passages(["a", text])[1]
    assert (windows[0].start, windows[-1].stop) == (0, len(text))
    assert all(later.start <= earlier.stop for earlier, later in pairwise(windows))


@settings(derandomize=True)
@given(st.lists(st.integers(1, 2000), min_size=1, max_size=200))
def test_the_groups_have_each_row_once(lengths):
    lengths.sort(reverse=True)
    groups = [lengths[group] for group in groups_by_length(lengths, CPU)]
    assert [length for group in groups for length in group] == lengths
    assert all(len(group) == 1 or 0 < len(group) * group[0] <= 1024 for group in groups)
