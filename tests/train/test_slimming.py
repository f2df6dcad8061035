"""`cache list` and `cache prune` on runs, and what a run without checkpoints can still do."""

import json
import os
import shlex
import shutil
import sys
import urllib.request
from pathlib import Path

import pytest
from support import files_in, flip_a_byte, refusal, refused_command, sentences, write_jsonl
from training import checkpoints, options_for, train, weights

import corpusmill
from corpusmill._base.console import Console
from corpusmill._cli.main import app
from corpusmill._run import slimming
from corpusmill._run.folder import Run
from corpusmill._train.step import Trainer

FIRST = "run/checkpoints/step-00000002"


def command(*words):
    app.main(list(map(str, words)), "corpusmill", standalone_mode=False)


@pytest.fixture
def cache(capsys):
    def run(*words):
        capsys.readouterr()
        command("cache", *words, "--json")
        printed = capsys.readouterr()
        return json.loads(printed.out) | {"said": printed.err}

    return run


@pytest.fixture
def run(little):
    train(little, steps=4, checkpoint_every=2)


@pytest.fixture
def pretrain():
    write_jsonl("in.jsonl", [{"a": text, "b": text} for text in sentences(60)])
    options = options_for("gpt2", vocab_size=300, text_key="b", workers=1)
    return lambda **more: corpusmill.pretrain("in.jsonl", "gpt2", "run", **options | more)


def size(folder):
    return sum(map(len, files_in(folder).values()))


def test_list_shows_runs_with_their_sizes(pretrain, cache, capsys):
    pretrain(steps=2)
    train("run/corpus", out="stopped", steps=9, callback=lambda line: False)
    stopped, finished = cache("list")["runs"]
    assert (stopped["state"], stopped["step"], stopped["steps"]) == ("stopped", 1, 9)
    assert (finished["state"], finished["size"]) == ("finished", size("run"))
    for part in ("model", "checkpoints", "corpus"):
        assert finished["sizes"][part] == size(f"run/{part}") > 0
    command("cache", "list")
    printed = capsys.readouterr().out
    assert "  command    corpusmill pretrain in.jsonl" in printed
    assert printed.count("corpusmill cache prune") == 1
    shutil.rmtree("stopped")
    assert len(cache("list")["runs"]) == 1


def test_only_a_named_run_is_slimmed_and_only_of_its_own_checkpoints(run, cache):
    Path(FIRST, "mine.bin").write_text("mine")
    os.link(f"{FIRST}/state.bin", "linked.bin")
    before = files_in("run")
    assert "Finished runs keep" in cache("prune", "--older-than", "0s", "--max-size", 0)["said"]
    planned = cache("prune", "run", "--dry-run")
    assert "Would lose: the weights of step 2. run/model has those of step 4." in planned["said"]
    assert files_in("run") == before

    done = cache("prune", "run")
    assert done["freed"] == planned["freed"] == sum(map(len, before.values())) - size("run")
    assert "Lost: training run for longer" in done["said"]
    left = {n: data for n, data in before.items() if "checkpoints" not in n or "mine" in n}
    assert files_in("run") == left
    assert Path("linked.bin").read_bytes() == before["checkpoints/step-00000002/state.bin"]
    assert cache("prune", "run")["freed"] == 0


def test_checkpoints_stay_while_they_are_the_runs_future_or_its_only_weights(run, little, cache):
    def why():
        before = files_in("run/checkpoints")
        [kept] = cache("prune", "run")["kept"]
        assert files_in("run/checkpoints") == before
        return kept["why"]

    with Run("run").heartbeat(Console()):
        assert why() == "the run is in use"
        assert cache("list")["runs"][0]["state"] == "training"
    flip_a_byte("run/model/model.safetensors", -1)
    assert "the only copy of its weights" in why()
    train(little, steps=20, callback=lambda line: False)
    assert "not finished" in why()
    assert "is a checkpoint" in refused_command("cache", "prune", checkpoints()[0])
    assert "is for corpora" in refused_command("cache", "prune", "run", "--older-than", "1d")


def test_a_checkpoint_stays_until_a_branch_has_saved(run, little, cache, monkeypatch):
    options = {"out": "far/branch", "branch": "run@2", "steps": 2, "quiet": True}
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda *args: sys.exit())
        with pytest.raises(SystemExit):
            corpusmill.train(little, **options)
    assert "far/branch needs it" in cache("prune", "run")["kept"][0]["why"]
    corpusmill.train(little, **options)
    assert weights("far/branch") == weights()
    cache("prune", "run")
    assert not checkpoints()


def test_a_checkpoint_stays_for_adapters_and_a_classifier_is_not_misled(
    run, little, cache, monkeypatch
):
    Path("a.csv").write_text("text,label\n" + "".join(f"a {i},{'xy'[i % 2]}\n" for i in range(20)))
    corpusmill.finetune("run", "a.csv", out="classifier", epochs=1, quiet=True)
    options = {"out": "lora", "init": FIRST, "lora": 2, "batch_size": 2, "quiet": True}
    corpusmill.train(little, steps=2, **options)
    monkeypatch.setenv("CORPUSMILL_CACHE", os.path.abspath("another machine"))
    cache("prune", "run")
    assert checkpoints() == [Path(FIRST)]
    assert corpusmill.train(little, steps=4, **options)["status"] == "finished"
    again = corpusmill.finetune("run", "a.csv", out="classifier", quiet=True)
    assert again["status"] == "finished"


@pytest.mark.parametrize("length", [{"steps": 2}, {"budget": "1h", "size": "1x64"}])
def test_a_slim_run_is_finished_and_gives_the_command_to_go_on(pretrain, cache, capsys, length):
    steps = pretrain(**length)["steps"]
    cache("prune", "run")
    assert pretrain(**length, quiet=False)["status"] == "finished"
    said = capsys.readouterr().err
    assert f"run is finished at step {steps}." in said
    assert "Raise" not in said
    before = files_in("run", but=["time.json"])
    said = refusal(corpusmill.pretrain, "in.jsonl", out="run", steps=steps + 3)
    assert files_in("run", but=["time.json"]) == before
    assert refusal(corpusmill.pretrain, "run/corpus", out="run", steps=steps + 3) == said
    command(*shlex.split(said.splitlines()[-1])[1:])
    state = Run("run-2").read_state()
    assert (state.has_ended, state.steps) == (True, 3)
    assert state.recipe.start.init == os.path.abspath("run")
    assert "--init run" in refusal(corpusmill.train, "run/corpus", out="b", branch="run")


@pytest.mark.medium
def test_a_slim_run_is_sampled_scored_exported_and_viewed(pretrain, cache):
    def uses(out):
        corpusmill.export("run", "hf", out, quiet=True)
        corpusmill.export("run", "gguf", f"{out}.gguf", quiet=True)
        with corpusmill.view("run", no_browser=True, port=0, quiet=True) as viewer:
            address = f"http://127.0.0.1:{viewer.port}/api/"
            routes = [
                urllib.request.urlopen(address + name).status
                for name in ("about", "curves", "samples")
            ]
        return (
            corpusmill.sample("run", "The", tokens=3, quiet=True),
            corpusmill.eval("run", quiet=True),
            Path(out, "model.safetensors").read_bytes(),
            routes,
        )

    pretrain(steps=2)
    before = uses("before")
    cache("prune", "run")
    assert not Path("run/checkpoints").exists()
    assert uses("after") == before


def test_a_damaged_model_without_checkpoints_is_not_called_finished(run, little, cache):
    cache("prune", "run")
    Path("run/model/model.safetensors").write_bytes(b"")
    assert "run/model is damaged" in refusal(train, little, steps=4)


def test_the_end_of_a_run_tells_of_large_checkpoints(little, monkeypatch, capsys):
    train(little, out="small", steps=1, quiet=False)
    assert "cache prune" not in capsys.readouterr().err
    monkeypatch.setattr(slimming, "_WORTH_TELLING", 1000)
    train(little, steps=1, quiet=False)
    assert "free that with: corpusmill cache prune run\n" in capsys.readouterr().err
