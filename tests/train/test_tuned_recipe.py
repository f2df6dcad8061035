"""The tuned recipe: its initial weights, Muon, its rules, and the classic recipe beside it."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import configuration
from support import refusal
from torch.nn import functional
from training import FAMILIES, metrics, train

import corpusmill
from corpusmill._model import configs
from corpusmill._model.building import fresh_model
from corpusmill._model.families import family_of
from corpusmill._model.initial_weights import set_initial_weights, set_token_vectors
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.shards import edit_in_full
from corpusmill._parallel.strategy import Strategy
from corpusmill._run.corpora import Corpora
from corpusmill._run.data import BatchLoader
from corpusmill._run.folder import Run
from corpusmill._train.optimizers import Muon, orthogonalize


def recipe_of(run="run"):
    return Run(run).read_state().recipe


def started(model, size, length, **changes):
    config = configs.choose_config(model, size, None, configs.load_config).config
    config.update({"vocab_size": 300, "pad_token_id": 1, **changes})
    config.max_position_embeddings = family_of(config).positions_needed(config, length)
    built = fresh_model(config, 0)
    set_initial_weights(built, 0, torch.arange(300), edit_in_full)
    return built.eval()


@pytest.mark.parametrize(("size", "length"), [("tiny", 128), ("3x384", 512)])
@pytest.mark.parametrize("model", ["gpt2", "llama", "bert", "roberta", "modernbert"])
def test_four_heads_of_every_layer_start_on_a_neighbour(model, size, length):
    built = started(model, size, length)
    built.set_attn_implementation("eager")
    ids = torch.randint(2, 300, (1, length), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        layers = built(ids, output_attentions=True).attentions
    offsets = (-1, 1, -2, 2) if family_of(built.config).is_masked else (-1, -1, -2, -3)
    assert len(layers) == built.config.num_hidden_layers
    for [heads] in layers:
        for head, offset in zip(heads, offsets, strict=False):
            assert head.diagonal(offset).mean() > 0.4
        assert all(head.diagonal(-1).mean() < 0.1 for head in heads[4:])


def test_a_repeated_position_table_has_no_seam():
    table = started("bert", "tiny", 100).bert.embeddings.position_embeddings.weight
    neighbours = (table * table.roll(1, dims=0)).sum(1)
    assert neighbours.min() > 0
    torch.testing.assert_close(neighbours, neighbours[5].expand(100), rtol=1e-3, atol=0)


@pytest.mark.parametrize("model", ["bert", "roberta", "modernbert", "longformer", "bigbird"])
def test_a_masked_model_starts_at_the_tokens_frequencies(model):
    bias = started(model, "tiny", 512).get_output_embeddings().bias
    counts = torch.arange(300) + 0.5
    torch.testing.assert_close(bias.exp(), counts / counts.sum())


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(8, 40), st.integers(3, 4), st.booleans(), st.floats(-8, 4))
@pytest.mark.parametrize(("iterations", "least", "most"), [(5, 0.65, 1.25), (3, 0.63, 1.37)])
def test_orthogonalizing_keeps_the_singular_vectors_and_levels_their_values(
    iterations, least, most, short, ratio, is_tall, magnitude
):
    generator = torch.Generator().manual_seed(short)
    matrices = torch.randn(2, short, ratio * short, generator=generator) * 10**magnitude
    matrices = matrices.mT if is_tall else matrices
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    levelled = left.mT @ orthogonalize(matrices, iterations=iterations) @ right.mT
    values = levelled.diagonal(dim1=1, dim2=2)
    assert values.min() > least
    assert values.max() < most
    torch.testing.assert_close(levelled, values.diag_embed(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_three_iterations_level_a_steep_spectrum_and_leave_nothing_as_it_is(dtype):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(64, 256), full_matrices=False)
    steep = (left / torch.arange(1, 65)) @ right
    stack = torch.stack([steep, left[:, :1] @ right[:1], torch.zeros_like(steep)])
    values = torch.linalg.svdvals(orthogonalize(stack, dtype, 3))
    assert values[0].min() > 0.55
    assert values.max() < 1.5
    assert not values[2].any()


def test_tokens_with_the_same_neighbours_start_with_like_vectors():
    """The text goes round four classes of ten tokens each, and never has the ids from 40."""
    generator = torch.Generator().manual_seed(0)
    text = torch.arange(20_000) % 4 * 10 + torch.randint(10, (20_000,), generator=generator)
    model = started("bert", "tiny", 128)
    before = model.get_input_embeddings().weight.detach().clone()
    set_token_vectors(model, text, 0, edit_in_full)
    table = model.get_input_embeddings().weight.detach()
    cosines = functional.cosine_similarity(table[:40, None], table[:40], dim=2)
    is_same_class = torch.arange(40)[:, None] // 10 == torch.arange(40) // 10
    assert cosines[is_same_class].min() > 0.5
    assert cosines[~is_same_class].max() < 0.1
    torch.testing.assert_close(*(functional.normalize(x[40:]) for x in (table, before)))


@pytest.mark.parametrize("text", [[5], [5] * 100, list(range(200)), list(range(20)) * 2])
def test_a_text_that_tells_little_gives_finite_and_distinct_vectors(text):
    model = started("gpt2", "tiny", 128)
    set_token_vectors(model, torch.tensor(text), 0, edit_in_full)
    table = model.get_input_embeddings().weight
    assert table.isfinite().all()
    assert len(table.unique(dim=0)) == len(table)


def test_the_vectors_come_from_the_training_rows_with_nothing_masked(short_corpus):
    train(short_corpus, "bert", steps=1, validation_fraction=0.3)
    corpus = corpusmill.open(short_corpus)
    loader = BatchLoader(recipe_of(), Corpora.open(corpus).members, range(1))
    found = Counter(loader.first_text(10**9).tolist())
    held_out = corpus.rows(48, "causal", split="validation", validation_fraction=0.3)
    left_out = Counter(id for row in held_out for id in row["input_ids"].tolist())
    whole = Counter(id for document in corpus for id in document.tolist())
    words = whole.keys()
    assert sum(left_out[id] for id in words) > 1000
    assert {id: found[id] for id in words} == {id: whole[id] - left_out[id] for id in words}


def test_many_passes_bring_dropout_and_weight_decay_unless_those_are_given(short_corpus):
    def chosen(model, **options):
        shutil.rmtree("run", ignore_errors=True)
        train(short_corpus, model, time_limit="0s", **options)
        recipe = recipe_of()
        names = ("resid_pdrop", "attn_pdrop")
        if model == "bert":
            names = ("hidden_dropout_prob", "attention_probs_dropout_prob")
        dropouts = [recipe.model.config[name] for name in names]
        return *dropouts, recipe.optimizer.weight_decay, recipe.data.useful_passes

    assert chosen("gpt2", epochs=2) == chosen("gpt2", steps=10**5) == (0, 0, 0.1, 4)
    assert chosen("gpt2", epochs=20, recipe="classic") == (0, 0, 0.1, 4)
    assert chosen("bert", epochs=13) == (0, 0, 0.1, 26)
    some, many = chosen("gpt2", epochs=6), chosen("gpt2", epochs=20)
    assert 0 < some[0] < many[0] <= 0.1
    assert 0.1 < some[2] < many[2]
    assert (some[1], some[3], many[1], many[3]) == (0, 12, 0, 20)
    assert chosen("bert", epochs=130)[:2] == many[:2]
    assert chosen("gpt2", epochs=20, dropout=0, weight_decay=0.01)[:3] == (0, 0, 0.01)


def test_muon_agrees_with_torchs_own_on_the_parts_of_a_fused_matrix():
    torch.manual_seed(0)
    fused = torch.nn.Parameter(torch.randn(32, 96))
    parts = [torch.nn.Parameter(part.clone()) for part in fused.detach().chunk(3, dim=1)]
    before = fused.detach().clone()
    ours = Muon([{"params": [fused], "fused": 3}], 0.01, 0.1, Strategy(Ranks()))
    theirs = torch.optim.Muon(parts, 0.01, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        fused.grad = torch.randn(32, 96) * torch.tensor([1.0, 10.0, 100.0]).repeat_interleave(32)
        for part, gradient in zip(parts, fused.grad.chunk(3, dim=1), strict=True):
            part.grad = gradient.clone()
        ours.step()
        theirs.step()
    # torch's own computes in bf16.
    assert (fused - torch.cat(parts, dim=1)).norm() < 0.05 * (fused - before).norm()


@pytest.mark.learning
@pytest.mark.parametrize("model", FAMILIES)
def test_it_learns_more_than_the_classic_recipe_and_gives_a_stock_model(corpus_path, model):
    options = {"size": "tiny", "steps": 60, "validation_fraction": 0.1}
    tuned = train(corpus_path, model, "tuned", **options)
    classic = train(corpus_path, model, recipe="classic", **options)
    assert tuned["val_loss"] < classic["val_loss"] - 0.05
    assert Path("tuned/model/config.json").read_text() == Path("run/model/config.json").read_text()
    auto = transformers.AutoModelForMaskedLM
    if model in ("gpt2", "llama"):
        auto = transformers.AutoModelForCausalLM
    _, loading = auto.from_pretrained("tuned/model", output_loading_info=True)
    assert not any(loading.values())


def test_the_validation_loss_is_the_same_measure_under_both_recipes(corpus_path):
    """A classic run measures the weights of the tuned one before its first step."""
    usual = {"batch_size": None, "validation_fraction": 0.3, "precision": "fp32"}
    train(corpus_path, "bert", tokens="3k", **usual)
    train(corpus_path, None, "classic", init="run", recipe="classic", steps=1, **usual)
    tuned, classic = recipe_of(), recipe_of("classic")
    assert (tuned.objective.mask_probability, classic.objective.mask_probability) == (0.3, 0.15)
    assert tuned.data.batch_size != classic.data.batch_size
    assert metrics("classic")[0]["initial_val_loss"] == pytest.approx(metrics()[-1]["val_loss"])


def test_flags_that_are_given_hold(corpus_path):
    flags = {"lr": 1e-3, "warmup_steps": 2, "batch_size": 3, "weight_decay": 0.0}
    train(corpus_path, "bert", steps=4, mask_probability=0.2, **flags)
    recipe = recipe_of()
    assert {name: recipe.options()[name] for name in flags} == flags
    assert recipe.objective.mask_probability == recipe.objective.validation_probability == 0.2
    assert max(line["lr"] for line in metrics()) == 1e-3
    assert "began with --recipe tuned" in refusal(
        corpusmill.train, corpus_path, out="run", recipe="classic"
    )


def test_the_rules_follow_from_the_shape_and_the_tokens(corpus_path):
    def chosen(model, **options):
        shutil.rmtree("run", ignore_errors=True)
        corpusmill.train(corpus_path, model, "run", time_limit="1s", quiet=True, **options)
        recipe = recipe_of()
        return (
            recipe.schedule.lr,
            recipe.data.batch_size * recipe.data.seq_len,
            recipe.schedule.warmup_steps,
        )

    assert chosen("gpt2", size="tiny", tokens="2M") == (4e-3, 2048, 20)
    assert recipe_of().optimizer.iterations == 3
    assert chosen("gpt2", size="tiny", tokens="32M") == (4e-3, 8192, 20)
    assert recipe_of().optimizer.iterations == 5
    by_size = chosen("gpt2", size="4x256", tokens="32M")
    assert by_size == (2.4e-3, 8192, 40)
    path = configuration("gpt2", hidden_size=256, num_hidden_layers=4, num_attention_heads=4)
    assert chosen(path, tokens="32M", seq_len=256) == by_size


def test_another_architecture_gets_muon_and_keeps_its_own_initial_weights(corpus_path):
    path = configuration("gpt_neox", num_attention_heads=3)
    for recipe in ("tuned", "classic"):
        train(corpus_path, path, recipe, size=None, seq_len=32, steps=2, recipe=recipe)
    tuned, classic = metrics("tuned"), metrics("classic")
    assert tuned[0]["loss"] == classic[0]["loss"]
    assert [recipe_of(name).optimizer.name for name in ("tuned", "classic")] == ["muon", "adamw"]


@pytest.mark.parametrize("size", ["4x100", "0x64", "huge", "999x64", "4x"])
def test_a_size_that_cannot_be_is_refused(corpus_path, size):
    assert "layers and width as in 4x256" in refusal(train, corpus_path, size=size)
