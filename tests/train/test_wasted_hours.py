"""With no options, a run spends its hours on the right device, size and number of passes."""

import json
import math
import os
import random
import shutil
from collections import namedtuple
from functools import partial
from pathlib import Path

import pytest
import torch
from ranks import configuration, exact
from safetensors.torch import load_file
from support import prepare, prose, refusal, write_jsonl
from training import checkpoints, metrics, train, weights

import corpusmill
from corpusmill._base.console import SilentConsole
from corpusmill._base.settings import parse
from corpusmill._model.sizes import size_named
from corpusmill._parallel.ranks import Ranks
from corpusmill._run.corpora import Corpora
from corpusmill._train import budget
from corpusmill._train.settings import TrainOptions

PASSES = 20
STATE = Path("run/corpusmill-run.json")


def stop_after(step):
    return lambda line: line["step"] < step


@pytest.fixture
def size_on_a_t4(little, monkeypatch):
    """Plans four hours on a modelled T4, where a small model's step takes the host's time."""
    rng = random.Random(0)

    def plan(corpus_tokens, guess, noise):
        def measure(corpora, options, sizing, seconds, ranks):
            size = size_named(sizing.size)
            layer_weights = 12 * size.layers * size.width**2
            batch = 2 ** round(math.log2(1.45 * math.sqrt(20 * layer_weights)))
            step = max(0.004 + 0.003 * size.layers, 6 * layer_weights * batch / 2e13)
            speed = batch / step * rng.lognormvariate(0, noise)
            return budget.Candidate(size.name, layer_weights, speed, int(speed * seconds))

        monkeypatch.setattr(budget, "_measure", measure)
        monkeypatch.setattr(budget, "rough_size", lambda *_: size_named(guess))
        monkeypatch.setattr(Corpora, "tokens", corpus_tokens)
        options = parse(TrainOptions, {"model": "gpt2", "out": "run", "budget": "4h"})
        seconds, corpora = options.call.budget, Corpora.open(little)
        return budget.plan_size(corpora, options, seconds, Ranks(), SilentConsole()).chosen.size

    return plan


@pytest.mark.parametrize("guess", ["2x64", "small", "large"])
def test_noise_in_the_timings_moves_the_size_by_one_rung_at_most(size_on_a_t4, guess):
    assert size_on_a_t4(10**10, guess, noise=0) == "9x640"
    assert {size_on_a_t4(10**10, guess, noise=0.2) for _ in range(60)} <= {"small", "9x640", "base"}


@pytest.mark.parametrize(("tokens", "size"), [(200_000, "tiny"), (10_000_000, "small")])
def test_a_small_corpus_limits_the_size(size_on_a_t4, tokens, size):
    assert size_on_a_t4(tokens, "large", noise=0) == size


def test_a_budget_ends_after_the_passes_that_help_and_says_why(little, capsys):
    call = partial(train, little, size=None, budget="4h", batch_size=8, quiet=False)
    rows = len(corpusmill.open(little).rows(48, split="train"))
    result = call(callback=stop_after(200))
    assert (result["status"], result["size"]) == ("finished", "2x64")
    assert result["steps"] == pytest.approx(PASSES * rows / 8, abs=1)
    assert metrics()[-1]["lr"] < max(line["lr"] for line in metrics()) / 4
    said = capsys.readouterr().err
    assert f"ends after {PASSES} passes" in said
    assert "Warning" not in said

    assert call(budget="40h") == result
    assert "Raise --budget" not in capsys.readouterr().err
    assert call(budget=None, epochs=2 * PASSES)["steps"] > 1.9 * result["steps"]


def test_a_small_text_gets_a_small_vocabulary_under_a_long_budget():
    file = write_jsonl("text.jsonl", prose()[:60])
    corpusmill.pretrain(file, "gpt2", "run", budget="4000h", callback=stop_after(1), quiet=True)
    assert json.loads(STATE.read_text())["source_options"]["vocab_size"] == 8192


def test_a_mistake_before_the_first_step_costs_no_budget():
    file = write_jsonl("text.jsonl", prose()[:40])
    file.write_text(file.read_text() + "{not JSON\n")
    options = {"vocab_size": 300, "budget": "100s", "size": "tiny", "quiet": True, "workers": 1}
    call = partial(corpusmill.pretrain, file, "gpt2", "run", callback=stop_after(2), **options)
    for _ in range(2):
        assert "--on-error skip" in refusal(call)
        assert sum(json.loads(Path("run/time.json").read_text()).values()) == 0
    call(on_error="skip")
    spent = json.loads(Path("run/time.json").read_text())
    assert sum(seconds > 0 for seconds in spent.values()) == 1
    assert "--lr" in refusal(call, on_error="skip", lr=0.5)
    assert json.loads(Path("run/time.json").read_text()) == spent


@pytest.fixture
def overfit(bpe):
    few = prepare(write_jsonl("few.jsonl", [text[:120] for text in prose()[:30]]), bpe).path
    options = {"steps": 200, "batch_size": 8, "lr": 0.01, "precision": "fp32", "dropout": 0}
    model = configuration("gpt2", hidden_size=48)
    return partial(train, few, model, size=None, seq_len=32, warmup_steps=5, **options)


@pytest.mark.medium
@pytest.mark.parametrize("recipe", ["tuned", "classic"])
def test_a_run_that_overfits_delivers_its_best_model(overfit, recipe):
    run = partial(overfit, recipe=recipe, validation_fraction=0.2)
    result = run("run")
    measured = [(line["val_loss"], line["step"]) for line in metrics() if "val_loss" in line]
    assert (result["val_loss"], result["best_step"]) == min(measured)
    assert measured[-1][0] > result["val_loss"] + 0.3
    corpusmill.export(f"run/checkpoints/step-{result['best_step']:08d}", "hf", "best", quiet=True)
    kept, best = (load_file(f"{folder}/model.safetensors") for folder in ("run/model", "best"))
    torch.testing.assert_close(kept, best, rtol=0, atol=0)

    for stop in (result["best_step"] - 3, result["best_step"] + 50):
        run("broken", callback=stop_after(stop))
    run("broken")
    assert weights("broken") == weights()


def test_a_small_corpus_holds_out_a_document_to_be_measured_by(overfit):
    assert not len(corpusmill.open("corpus").rows(32, split="validation"))
    assert overfit("run", steps=2)["val_loss"] is not None


def test_a_single_pass_saves_no_checkpoint_for_its_measurements(corpus_path):
    result = exact(corpus_path, configuration("gpt2"), "run", eval_every=2)
    assert "best_step" not in result
    assert [path.name[-2:] for path in checkpoints()] == ["10", "20"]


def test_a_finished_run_without_checkpoints_says_how_to_train_on(little):
    train(little, steps=2)
    assert "belongs to the run" in refusal(train, little, out="run/model/more", steps=2)
    shutil.rmtree("run/checkpoints")
    assert train(little, steps=2)["status"] == "finished"
    assert "with --init run and another --out" in refusal(train, little, steps=4)


def has_been_on(device):
    state = json.loads(STATE.read_text())
    state["choices"]["device"] = device
    STATE.write_text(json.dumps(state))


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", os.getcwd())


@pytest.mark.parametrize(("device", "remedy"), [("cuda", "a GPU"), ("xla", "Add --device xla")])
def test_a_run_from_an_accelerator_refuses_a_cpu_unless_told(little, no_gpu, device, remedy):
    call = partial(train, little, budget="1h")
    call(callback=stop_after(2))
    has_been_on(device)
    before = STATE.read_text(), Path("run/time.json").read_text(), metrics()
    said = refusal(call)
    assert remedy in said
    assert "add --device cpu" in said
    assert (STATE.read_text(), Path("run/time.json").read_text(), metrics()) == before
    assert call(device="cpu", finish=True)["status"] == "finished"
    has_been_on(device)
    assert call(budget=None)["status"] == "finished"  # There is nothing left to compute.


def test_a_run_that_lost_its_gpu_before_any_checkpoint_refuses_a_cpu_too(little, no_gpu):
    with pytest.raises(ZeroDivisionError):
        train(little, budget="1h", callback=lambda line: 1 / 0)
    has_been_on("cuda")
    assert "has been on cuda" in refusal(train, little, budget="1h")


def test_a_gpu_or_tpu_that_torch_cannot_use_stops_every_command(little, no_gpu, monkeypatch):
    train(little, "bert", "encoder", steps=1)
    with monkeypatch.context() as patch:
        patch.setenv("TPU_ACCELERATOR_TYPE", "v5e-1")
        assert "Give --device xla" in refusal(train, little, steps=1)

    Path("nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 470.82'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setattr(torch.version, "cuda", None)
    texts = write_jsonl("a.jsonl", [{"text": t, "label": len(t) % 2} for t in prose()[:20]])
    for call in (
        partial(train, little, steps=1),
        partial(corpusmill.pretrain, texts, "gpt2", "run", steps=1, size="tiny"),
        partial(corpusmill.finetune, "encoder", texts, task="classify", out="run", epochs=1),
    ):
        said = refusal(call)
        assert all(part in said for part in ("Tesla T4", "without CUDA", "add --device cpu"))
        assert not Path("run").exists()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "driver for CUDA 13.0, and this one is 470.82" in refusal(train, little, steps=1)
    assert train(little, steps=1, device="cpu")["status"] == "finished"


def test_a_small_disk_keeps_fewer_checkpoints_and_one_without_room_is_refused(little, monkeypatch):
    run = partial(exact, little, configuration("gpt2"), checkpoint_every=2)
    run("roomy")
    each = (checkpoints("roomy")[0] / "state.bin").stat().st_size

    def disk_of(count):
        usage = namedtuple("usage", "total used free")(10**9, 0, int(count * each))
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)

    disk_of(1.5)
    assert "Two checkpoints and the model need" in refusal(run, "run")
    disk_of(3.6)
    counts = []
    run("run", callback=lambda line: counts.append(len(checkpoints())))
    assert max(counts) == 2
    assert weights() == weights("roomy")
