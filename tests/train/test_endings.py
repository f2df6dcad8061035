"""A run's folder is there from the command's first moment, and records why the run has ended."""

import os
import signal
from pathlib import Path
from unittest import mock

import pytest
from endings import paused, train_after_a_slow_start, train_until
from support import files_in, refusal, sentences, write_jsonl
from training import train

import corpusmill
from corpusmill import _api
from corpusmill._model.families import FAMILIES
from corpusmill._run.folder import Run
from corpusmill._run.inventory import list_runs
from corpusmill._run.status import Ending, status_of
from corpusmill._train.settings import FAMILY_NAMES
from corpusmill._train.step import Trainer

CALLS = {
    "train": lambda out: corpusmill.train("missing", "gpt2", out),
    "pretrain": lambda out: corpusmill.pretrain("missing", "gpt2", out),
    "finetune": lambda out: corpusmill.finetune("./missing", "missing.csv", out=out),
}


def status():
    return status_of(Run("run"))


@pytest.mark.parametrize("command", CALLS)
def test_the_folder_is_there_before_torch_and_a_refusal_takes_it_away(command, monkeypatch):
    seen = []
    monkeypatch.setattr(
        _api, "check_training", lambda *given: seen.append(status_of(Run("gpt2/new/run")).state)
    )
    Path("gpt2").mkdir()
    assert "missing" in refusal(CALLS[command], "gpt2/new/run")
    assert seen == ["starting"]
    assert os.listdir("gpt2") == []


@pytest.mark.parametrize(("model", "is_made"), [("gpt2", True), ("distilgpt2", False)])
def test_the_new_folder_hides_no_model_of_the_hub(model, is_made, monkeypatch):
    def look(*given):
        raise corpusmill.CorpusmillError(str(Path(model).exists()))

    monkeypatch.setattr(_api, "check_training", look)
    assert refusal(corpusmill.train, "corpus", model, f"{model}/run") == str(is_made)
    assert set(FAMILY_NAMES) == set(FAMILIES)


@pytest.mark.parametrize(
    "call",
    [
        lambda out: corpusmill.train("typo", "gpt2", out),
        lambda out: corpusmill.train({"typo": 2}, "gpt2", out),
        lambda out: corpusmill.pretrain([Path("typo")], "gpt2", out),
    ],
)
def test_the_new_folder_is_not_taken_for_a_missing_input(call):
    assert refusal(call, "typo/run") == refusal(call, "run")


def test_no_secret_of_a_callback_or_of_a_long_error_is_stored(little):
    def report(line):
        raise OSError("Max retries exceeded with url: /bot1:secret/sendMessage")

    assert "Max retries" in refusal(train, little, steps=2, callback=report)
    assert status()[:2] == ("failed", "Its callback raised OSError.")
    long = ValueError(f"{'x' * 270} https://me:{'secret' * 9}@example.org")
    assert "secret" not in Ending.of_error(long).message


def test_a_folder_with_other_files_is_never_written_in(monkeypatch):
    write_jsonl("mine/notes.jsonl", ["mine"])
    seen = []
    monkeypatch.setattr(_api, "check_training", lambda *given: seen.extend(os.listdir("mine")))
    assert "holds other files" in refusal(CALLS["train"], "mine")
    assert seen == ["notes.jsonl"]


@pytest.mark.medium
def test_a_kill_at_the_start_blocks_no_command(little):
    for command in (
        lambda: corpusmill.export(little, "hdf5", "run", seq_len=16, workers=1, quiet=True),
        lambda: train(little, steps=1),
    ):
        with paused(train_after_a_slow_start, little):
            assert status().state == "starting"
        assert status()[::2] == ("killed", "It has no checkpoint.")
        command()
        corpusmill.view("run", port=0, no_browser=True, quiet=True).close()
        Path("run").rename(f"done-{len(os.listdir())}")


@pytest.mark.medium
def test_each_ending_takes_the_place_of_the_one_before(little, capsys):
    def assert_as_the_terminal_says(state, why, step):
        found = status()
        assert (found.state, found.checkpoint) == (state, f"Its last checkpoint is of step {step}.")
        assert why in found.message
        assert found.message in capsys.readouterr().err
        assert list_runs()[0]["message"] == f"{found.message} {found.checkpoint}"

    options = {"steps": 9, "quiet": False}
    train(little, callback=lambda line: line["step"] < 2, **options)
    assert_as_the_terminal_says("stopped", "after step 2 of 9, as its callback asked", 2)

    before = files_in("run")
    assert "--lr" in refusal(train, little, lr=0.5, **options)
    assert files_in("run") == before

    train(little, time_limit="1s", **options)
    assert_as_the_terminal_says("time-limit", "at its --time-limit", 2)

    with pytest.raises(KeyboardInterrupt):
        train(little, callback=lambda line: signal.raise_signal(signal.SIGINT), **options)
    assert_as_the_terminal_says("stopped", "after step 3 of 9, by Ctrl-C", 3)

    with paused(train_until, 4, little, steps=9) as process:
        assert status().state == "training"
        process.terminate()
        Path("go").touch()
        process.join()
    assert status()[:1] == ("stopped",)
    assert "after step 4 of 9, by SIGTERM" in status().message

    with paused(train_until, 5, little, steps=9):
        pass
    assert status()[::2] == ("killed", "Its last checkpoint is of step 4.")

    def fail(*given):
        raise ValueError("https://example.org/a?key=secret is \udcff")

    with mock.patch.object(Trainer, "step", fail), pytest.raises(ValueError, match="secret"):
        train(little, **options)
    assert status()[:2] == ("failed", r"ValueError: https://example.org/a is \udcff.")
    assert status().checkpoint in capsys.readouterr().err

    train(little, **options)
    assert status().state == "finished"
    assert not {"ending.json", "heartbeat.json", Run("run").starting.name} & set(os.listdir("run"))


def test_finetune_records_its_ending(run_of):
    rows = [{"text": text, "label": len(text) % 2} for text in sentences(40)]
    given = run_of("bert"), write_jsonl("in.jsonl", rows), "classify", "run"
    corpusmill.finetune(*given, quiet=True, epochs=1, time_limit="1s")
    assert status()[::2] == ("time-limit", "It has no checkpoint.")
