"""The sampled softmax: its candidates, its gradient, and the runs that have it."""

from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_models import assert_equal, batch_for, distance, small_model, stock
from ranks import until
from torch.nn import functional
from training import FAMILIES, losses, metrics, train, weights

from corpusmill._model import forward
from corpusmill._model.families import family_of
from corpusmill._model.forward import autocast
from corpusmill._model.sampled_loss import SCORED_IDS, Candidates, sampled_cross_entropy_sum
from corpusmill._run.folder import Run

NO_TARGETS = torch.zeros(0, dtype=torch.long)


def drawn(candidates, seed):
    candidates.draw(seed)
    return candidates.inputs(NO_TARGETS)[SCORED_IDS][1:]


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def sampled(model, batch, candidates, precision="fp32"):
    with autocast(model.device, precision):
        loss = sampled_cross_entropy_sum(model, batch | candidates.inputs(batch["targets"]))
    loss = loss / len(batch["targets"])
    return gradients(model, loss) | {"loss": loss.detach()}


@given(st.lists(st.integers(0, 10**6), min_size=3, max_size=60), st.data())
def test_no_token_is_drawn_twice_and_the_certain_ones_always_are(counts, data):
    columns = data.draw(st.integers(2, len(counts)))
    candidates = Candidates(torch.tensor(counts), columns)
    assert candidates.chances.sum().item() == pytest.approx(columns - 1)
    assert candidates.chances.min() > 0
    ids = drawn(candidates, data.draw(st.integers(0, 2**32))).tolist()
    assert len(set(ids)) == len(ids) == columns - 1
    assert set((candidates.chances == 1).nonzero()[:, 0].tolist()) <= set(ids)


def test_each_token_is_drawn_as_often_as_its_chance_says():
    candidates = Candidates(10_000 // torch.arange(1, 41) ** 2, 9)
    found = torch.cat([drawn(candidates, seed) for seed in range(4000)]).bincount() / 4000
    torch.testing.assert_close(found.double(), candidates.chances, atol=0.025, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_every_token_as_a_candidate_it_is_the_stock_loss(family, monkeypatch):
    monkeypatch.setattr(forward, "_CPU_SLICE", 20)
    model = small_model(family)
    batch, candidates = batch_for(model, 2, 150), Candidates(torch.arange(97), 98)
    expected = stock(model, batch)
    assert_equal(sampled(model, batch, candidates), expected)
    for precision in ("bf16", "fp16"):
        assert distance(sampled(model, batch, candidates, precision), expected) < 0.05


def test_the_gradient_is_that_of_corrected_logits_and_the_value_estimates_the_whole_loss():
    model = small_model("bert")
    batch, candidates = batch_for(model, 3, 100), Candidates(torch.arange(97) * 3, 40)
    targets, ids = batch["targets"], drawn(candidates, 5)
    logits = model(**family_of(model.config).inputs(batch, model.config)).logits
    logits = logits.flatten(0, 1)[batch["target_indices"]]
    is_scored = functional.one_hot(targets, 97).bool() | torch.isin(torch.arange(97), ids)
    corrected = (logits - candidates.chances.log().float()).masked_fill(~is_scored, -torch.inf)
    expected = gradients(model, functional.cross_entropy(corrected, targets))
    found = sampled(model, batch, candidates)
    del found["loss"]
    assert_equal(found, expected)

    values = []
    for seed in range(20):
        candidates.draw(seed)
        values.append(sampled(model, batch, candidates)["loss"].item())
    assert sum(values) / 20 == pytest.approx(functional.cross_entropy(logits, targets).item(), 0.01)


@pytest.mark.medium
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_sampled_run_resumes_exactly_and_ignores_its_micro_batches(wide_corpus, family):
    run = partial(train, wide_corpus, family, steps=5, checkpoint_every=1, precision="fp32")
    run("unbroken")
    until(2, partial(run, "run"))
    run("run")
    assert Run("run").read_state().recipe.objective.sampled_logits in (1024, 2048)
    assert (losses(), weights()) == (losses("unbroken"), weights("unbroken"))
    run("split", micro_batch_size=1)
    for name in ("loss", "grad_norm"):
        found, expected = ([line[name] for line in metrics(out)] for out in ("split", "run"))
        assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.medium
def test_validation_and_trained_starts_take_the_whole_softmax(wide_corpus):
    usual = {"validation_fraction": 0.1, "precision": "fp32"}
    train(wide_corpus, steps=3, **usual)
    train(wide_corpus, None, "next", init=Path("run"), size=None, steps=1, **usual)
    assert Run("next").read_state().recipe.objective.sampled_logits is None
    assert metrics("next")[0]["initial_val_loss"] == pytest.approx(metrics()[-1]["val_loss"])
