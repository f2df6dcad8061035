"""A little text under --init, and the warnings about a run that wastes its time."""

from functools import partial
from pathlib import Path

import pytest
import torch
from ranks import Job, configuration, exact, until
from safetensors.torch import load_file
from support import flip_a_byte, prepare, prose, write_jsonl
from training import metrics, train, weights

import corpusmill
from corpusmill._run.folder import Run
from corpusmill._train import diagnosis


@pytest.fixture
def stories(bpe):
    return prepare(write_jsonl("stories.jsonl", [text[1:301] for text in prose()[:40]]), bpe).path


@pytest.fixture
def overfit(run_of, bpe):
    few = prepare(write_jsonl("few.jsonl", [text[:150] for text in prose()[:20]]), bpe).path
    init = run_of("gpt2", size="tiny")
    options = {"init": init, "seq_len": 48, "batch_size": 8, "epochs": 14, "lr": 5e-3}
    return partial(corpusmill.train, few, eval_every=4, validation_fraction=0.3, **options)


def test_the_defaults_are_sized_to_the_data(run_of, stories, capsys):
    result = corpusmill.train(stories, out="run", init=run_of("gpt2"), seq_len=48)
    said, recipe = capsys.readouterr().err, Run("run").read_state().recipe
    rows = len(corpusmill.open(stories).rows(48, split="train", validation_fraction=0.1))
    assert result["steps"] == -(-3 * rows // recipe.data.batch_size)
    assert recipe.data.batch_size == 16
    assert recipe.schedule.warmup_steps <= result["steps"] / 5
    assert sum("val_loss" in line for line in metrics()) >= 10
    assert "Warning" not in said


@pytest.mark.medium
def test_the_best_model_is_kept_also_across_a_kill(overfit, capsys):
    result = overfit(out="run")
    said = capsys.readouterr().err
    best = min((line["val_loss"], line["step"]) for line in metrics() if "val_loss" in line)
    assert (result["val_loss"], result["best_step"]) == best
    assert best[0] < metrics()[-1]["val_loss"] - 0.2
    assert said.count("the validation loss has risen") == 1
    assert "makes 14 passes" in said

    corpusmill.export(Run("run").checkpoint(best[1]), format="hf", out="best", quiet=True)
    kept = load_file("run/model/model.safetensors")
    torch.testing.assert_close(kept, load_file("best/model.safetensors"), rtol=0, atol=0)
    until(result["steps"] - 5, partial(overfit, out="broken", checkpoint_every=7))
    overfit(out="broken")
    assert weights("broken") == weights()


@pytest.mark.ranks
def test_machines_with_a_folder_each_keep_the_best_model(overfit):
    run = partial(overfit, precision="fp32", dropout=0)
    strategies = ("ddp", "fsdp", "tensor")
    calls = (partial(run, out=name, parallel=name) for name in strategies)
    with Job(*calls, machines=["a", "b"]) as job:
        alone = run(out="run")
        results = job.results()
    assert alone["best_step"] < alone["steps"]

    def stored(run):
        """The keys' biases change no output, and AdamW moves them by rounding errors alone."""
        tensors = load_file(f"{run}/model/model.safetensors")
        for name, tensor in tensors.items():
            if name.endswith("c_attn.bias"):
                tensor.view(3, -1)[1] = 0
        return tensors

    for name, (result, _) in zip(strategies, results, strict=True):
        assert result["best_step"] == alone["best_step"]
        torch.testing.assert_close(stored(f"a/{name}"), stored("run"), rtol=0, atol=1e-3)


@pytest.mark.medium
def test_if_the_best_checkpoint_is_damaged_the_last_model_is_kept(overfit, capsys):
    result = overfit(out="run")
    flip_a_byte(Run("run").checkpoint(result["best_step"]) / "state.bin", at=5000)
    Path("run/model/config.json").unlink()
    assert overfit(out="run")["best_step"] == result["steps"]
    assert "so the last is kept instead" in capsys.readouterr().err


@pytest.mark.learning
@pytest.mark.parametrize(("recipe", "is_stuck"), [("classic", True), ("tuned", False)])
def test_a_masked_model_that_ignores_word_order_is_told(
    corpus_path, monkeypatch, capsys, recipe, is_stuck
):
    monkeypatch.setattr(diagnosis, "_PLATEAU_STEPS", 130)
    options = {"batch_size": 16, "eval_every": 50, "validation_fraction": 0.1, "quiet": False}
    train(corpus_path, "bert", size="tiny", steps=200, recipe=recipe, **options)
    assert capsys.readouterr().err.count("makes no use of word order") == is_stuck


def test_the_check_for_a_plateau_changes_no_weight(corpus_path, monkeypatch):
    run = partial(exact, corpus_path, configuration("bert"), dropout=0.1, warmup_steps=2)
    run("unchecked")
    monkeypatch.setattr(diagnosis, "_PLATEAU_STEPS", 1)
    run("run")
    assert weights() == weights("unchecked")
