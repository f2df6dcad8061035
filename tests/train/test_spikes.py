"""A run scores the rows of a step that spikes, and trains just as it would without that."""

import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from forks import in_a_process
from ranks import Job, configuration, exact, patched
from spiking import (
    batches_of,
    out_of_memory,
    recorded,
    spiking_at,
    spiking_on_rank,
    train_on_a_bad_text,
    with_a_bad_text,
)
from support import prepare, sentences, write_jsonl
from training import checkpoints, losses, train, weights
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from corpusmill._run import spikes as stored
from corpusmill._run.folder import Run
from corpusmill._run.spikes import Jump, Spike, SpikeFile, spike_of
from corpusmill._train import spikes

PLAIN = {"precision": "fp32", "validation_fraction": 0, "micro_batch_size": 3}


@pytest.fixture(scope="module")
def packed(tmp_path_factory, bpe):
    """Its documents are short, so a row has several."""
    folder = tmp_path_factory.mktemp("packed")
    texts = [text[:50] for text in sentences(200)]
    return prepare(write_jsonl(folder / "in.jsonl", texts), bpe, folder / "corpus").path


@pytest.mark.parametrize("name", stored.WATCHED)
@pytest.mark.parametrize("noise", [0, 0.02, 0.3])
def test_the_rule_passes_over_noise_and_a_fall_but_not_a_jump(name, noise):
    steps = np.arange(1000)
    values = 3 + 6 * np.exp(-steps / 40) + np.random.default_rng(0).normal(0, noise, len(steps))
    values[[300, 301, 700]] += 0.1 + 16 * noise
    assert [n for n in steps if spike_of(n, {name: values[: n + 1].tolist()})] == [300, 301, 700]


def test_a_full_file_keeps_the_newest_spike_and_the_highest(monkeypatch):
    monkeypatch.setattr(stored, "_MOST_BYTES", 2000)
    Path("run").mkdir()
    file = SpikeFile(Run("run"))
    for step in range(1, 200):
        jump = Jump(3.0, 90.0 if step == 7 else 9 - step / 100)
        file.add(Spike(step, {"loss": jump}, [[(1.5, 9)] * 9]))
        assert file.path.stat().st_size <= 2000
        assert {min(step, 7), step} <= {spike.step for spike in file.read()}


def summed_loss(model, ids, labels, is_masked=False):
    """Score one text alone, with nothing but `transformers`."""
    ids, labels = torch.from_numpy(ids), torch.from_numpy(labels)
    logits = model(input_ids=ids[None]).logits[0].detach()
    logits, labels = (logits, labels) if is_masked else (logits[:-1], labels[1:])
    total = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    return float(total), int((labels >= 0).sum())


@pytest.mark.medium
@pytest.mark.parametrize("family", ["llama", "bert", "longformer"])
def test_each_document_has_the_loss_that_the_stock_model_gives_it_after_the_step(packed, family):
    call = partial(train, packed, family, steps=3, dropout=0.3, lr=0.01, warmup_steps=1, **PLAIN)
    rows = batches_of(partial(spiking_at, [3], call))[3]
    is_masked = family != "llama"
    auto = AutoModelForMaskedLM if is_masked else AutoModelForCausalLM
    model, (spike,) = auto.from_pretrained("run/model"), recorded()
    assert max(map(len, spike["rows"])) > 1
    for row, found in zip(rows, spike["rows"], strict=True):
        is_text = row["attention_mask"] == 1
        starts = np.flatnonzero(row["position_ids"][is_text] == 0)[1:]
        pieces = (np.split(row[name][is_text], starts) for name in ("input_ids", "labels"))
        for ids, labels, (loss, targets) in zip(*pieces, found, strict=True):
            total, count = summed_loss(model, ids, labels, is_masked)
            assert (loss, targets) == (pytest.approx(total / max(1, count), abs=2e-3), count)


@pytest.mark.medium
def test_a_pair_has_its_dpo_loss(run_of, bpe):
    pairs = [
        {"prompt": f"{n}:", "chosen": "the " * (1 + n % 5), "rejected": "a"} for n in range(20)
    ]
    options = {"init": run_of("gpt2"), "steps": 3, "lr": 0.003, "size": None} | PLAIN
    call = partial(train, prepare(pairs, bpe), None, **options)
    rows = batches_of(partial(spiking_at, [3], call))[3]
    models = [
        AutoModelForCausalLM.from_pretrained(Path(r, "model")) for r in (run_of("gpt2"), "run")
    ]
    for row, [(loss, count)] in zip(rows, recorded()[0]["rows"], strict=True):
        (chosen_before, rejected_before), (chosen, rejected) = (
            [
                summed_loss(model, row[f"{side}_input_ids"], row[f"{side}_labels"])[0]
                for side in ("chosen", "rejected")
            ]
            for model in models
        )
        margin = 0.1 * (chosen_before - chosen - rejected_before + rejected)
        assert (loss, count) == (pytest.approx(np.logaddexp(0, -margin), abs=2e-4), 1)
        assert abs(margin) > 0.01


@pytest.mark.medium
def test_scoring_changes_no_weight_even_if_it_fails(wide_corpus):
    """This run has dropout and a sampled softmax, which both draw at random."""
    call = partial(train, wide_corpus, steps=4, dropout=0.2, **PLAIN)
    failing = partial(patched, target="corpusmill._train.spikes.target_losses", value=out_of_memory)
    failing(partial(spiking_at, [], partial(call, out="never")))
    spiking_at(range(5), partial(call, out="always"))
    failing(partial(spiking_at, range(5), partial(call, out="failing")))
    assert weights("never") == weights("always") == weights("failing")
    assert not Path("never/spikes.jsonl").exists()
    assert [len(spike["rows"]) for spike in recorded("always")] == [4] * 4
    assert recorded("failing")[3]["why_no_rows"] == "scoring them failed (out of memory)"


@pytest.mark.medium
def test_spikes_get_only_their_share_of_the_time(packed, monkeypatch):
    monkeypatch.setattr(spikes, "_FREE_SECONDS", 0)
    monkeypatch.setattr(spikes, "_TIME_SHARE", 1e-9)
    spiking_at([1, 2], partial(train, packed, steps=2, **PLAIN))
    first, second = recorded()
    assert len(first["rows"]) == 4
    assert "rows" not in second
    assert "had used up" in second["why_no_rows"]


@pytest.mark.medium
def test_a_killed_run_and_one_that_goes_back_record_what_an_unbroken_one_does(bpe):
    prepare(write_jsonl("in.jsonl", with_a_bad_text()), bpe)
    train_on_a_bad_text("corpus", "whole")
    step = recorded("whole")[0]["step"]
    process = in_a_process(train_on_a_bad_text, "corpus", "run", step)
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert recorded() == recorded("whole")[:1]
    with open("run/spikes.jsonl", "a") as file:
        file.write('{"step":')
    shutil.rmtree(checkpoints()[-1])
    train_on_a_bad_text("corpus", "run")
    assert (recorded(), losses(), weights()) == (
        recorded("whole"),
        losses("whole"),
        weights("whole"),
    )


@pytest.mark.ranks
def test_several_ranks_record_what_one_does(packed):
    def call(parallel, out):
        options = {"steps": 2, "parallel": parallel, "kernels": "reference"}
        return partial(
            spiking_at, [2], partial(exact, packed, configuration("gpt2"), out, **options)
        )

    call(None, "one")()
    # A failure on one rank must not leave the other waiting.
    target = "corpusmill._train.spikes.target_losses"
    failing = partial(patched, call("ddp", "failing"), target, out_of_memory, on=1)
    # Unlike devices round the norm differently, so a spike may show on only some of them.
    unlike = partial(exact, packed, configuration("gpt2"), "unlike", steps=2, parallel="ddp")
    unlike = partial(spiking_on_rank, 0, [1], unlike)
    Job(*(call(name, name) for name in ("ddp", "fsdp", "tensor")), failing, unlike).results()
    assert [len(spike["rows"]) for spike in recorded("unlike")] == [5]
    expected = recorded("one")[0]["rows"]
    for name in ("ddp", "fsdp"):
        for found, row in zip(recorded(name)[0]["rows"], expected, strict=True):
            assert np.array(found) == pytest.approx(np.array(row), abs=1e-3)
    wholes = [[(stored.mean_loss(row), sum(count for _, count in row))] for row in expected]
    assert np.array(recorded("tensor")[0]["rows"]) == pytest.approx(np.array(wholes), abs=1e-3)
    assert "out of memory" in recorded("failing")[0]["why_no_rows"]
    assert weights("failing") == weights("ddp")


@pytest.mark.ranks
def test_a_rank_that_leaves_a_shared_pass_says_why_instead_of_waiting(packed):
    options = {"steps": 2, "parallel": "fsdp", "kernels": "reference", "rank_timeout": "30s"}
    call = partial(spiking_at, [1], partial(exact, packed, configuration("gpt2"), "run", **options))
    target = "corpusmill._train.spikes.target_losses"
    with Job(partial(patched, call, target, out_of_memory, on=1)) as job:
        assert job.status(0) == job.status(1) == 1
        assert "--micro-batch-size 1 goes on" in job.said(1)


@pytest.mark.stand_in_gpu
def test_on_a_gpu_only_a_spike_adds_a_wait(packed, t4):
    waits = []
    call = partial(train, packed, steps=6, callback=lambda line: waits.append(len(t4.waits)))
    spiking_at([4], call)
    assert len(recorded()[0]["rows"]) == 4
    _, third, fourth, fifth, _ = np.diff(waits)
    assert third == fifth == 1 < fourth
