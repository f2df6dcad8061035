"""A run gets there, bit for bit, whatever happens on the way."""

import errno
import json
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from forks import in_a_process
from support import files_in, flip_a_byte, prepare, refusal, sentences, wait_for, write_jsonl
from training import checkpoints, losses, metrics, steps_logged, train, weights

import corpusmill
from corpusmill._base import heartbeat
from corpusmill._rows.dataset import ShuffledRows
from corpusmill._store.container import ContainerWriter
from corpusmill._store.prune import PruneSettings, prune
from corpusmill._train.step import Trainer


def stop_after(monkeypatch, step, *args, **options):
    """Train as if the machine went away just after this step."""
    real = Trainer.step

    def dying(self, batch, number, *rest):
        if number > step:
            raise SystemExit
        return real(self, batch, number, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", dying)
        with pytest.raises(SystemExit):
            train(*args, **options)


@pytest.mark.kills
@pytest.mark.parametrize("family", ["gpt2", "bert", "longformer", "bigbird"])
def test_killed_at_random_moments_it_ends_with_the_unbroken_weights(little, family, capsys):
    options = {"steps": 48, "dropout": 0.1, "checkpoint_every": 3, "micro_batch_size": 2}
    train(little, family, "unbroken", **options | {"checkpoint_every": "1h", "quiet": False})
    assert float(capsys.readouterr().err.split("tokens: ")[1].split()[0]) > 2  # This counts epochs.
    rng, run, kills, in_save = random.Random(family), os.path.abspath("run"), 0, 0

    def is_saving():
        return any(
            p.stat().st_size
            for p in Path(run).glob("checkpoints/*.tmp/state.bin")
            if p not in stale
        )

    for goal in sorted(rng.sample(range(1, 40), 6)):
        stale = set(Path(run).glob("checkpoints/*.tmp/state.bin"))
        process = in_a_process(train, little, family, run, **options)
        alive = process.is_alive
        wait_for(lambda goal=goal: steps_logged(run) >= goal, alive)
        if kills % 2 or not in_save:
            wait_for(lambda: not _vanishes(is_saving), alive)
        else:
            time.sleep(rng.uniform(0, 0.05))
        process.kill()
        process.join()
        kills += process.exitcode == -signal.SIGKILL
        in_save += is_saving()
    assert kills >= 4
    assert in_save
    assert len(checkpoints()) >= 3
    for folder in checkpoints()[-2:]:
        for file in folder.iterdir():
            file.write_bytes(b"")
    train(little, family, **options)
    assert capsys.readouterr().err.count("That checkpoint is damaged") == 2
    assert weights() == weights("unbroken")
    assert losses() == losses("unbroken")
    assert not list(Path("run").rglob("*.tmp"))


def _vanishes(look):
    try:
        return not look()
    except FileNotFoundError:
        return True


@pytest.mark.medium
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_before_it_ends_the_process(little, number):
    train(little, out="unbroken", steps=60)
    process = in_a_process(train, little, out=os.path.abspath("run"), steps=60)
    wait_for(lambda: steps_logged() > 5)
    os.kill(process.pid, number)
    process.join()
    assert process.exitcode != 0
    assert [int(folder.name[5:]) for folder in checkpoints()] == [steps_logged()]
    train(little, steps=60)
    assert weights() == weights("unbroken")


@pytest.mark.medium
def test_a_stop_is_measured_and_the_measurement_changes_nothing_later(corpus_path):
    options = {"steps": 40, "dropout": 0.1}
    train(corpus_path, out="unbroken", **options)
    process = in_a_process(train, corpus_path, out=os.path.abspath("run"), **options)
    wait_for(lambda: steps_logged() > 2)
    process.terminate()
    process.join()
    last = metrics()[-1]
    assert last["step"] < 40
    assert last["val_loss"] < metrics()[0]["initial_val_loss"]
    train(corpus_path, **options)
    assert metrics()[last["step"] - 1] == last
    assert weights() == weights("unbroken")


@pytest.mark.medium
def test_checkpoints_by_the_clock_and_a_time_limit(little):
    result = train(little, steps=10**6, checkpoint_every="0.2s", time_limit="6s")
    assert result["status"] == "stopped"
    assert len(checkpoints()) == 3
    assert int(checkpoints()[-1].name[5:]) == result["step"] == steps_logged()
    assert corpusmill.sample("run", "The", tokens=3, quiet=True)["step"] == result["step"]


@pytest.mark.parametrize("loss", ["altered", "deleted"])
def test_with_no_whole_checkpoint_it_stops_and_never_restarts(little, monkeypatch, loss):
    stop_after(monkeypatch, 5, little, steps=20, checkpoint_every=2)
    for folder in checkpoints():
        flip_a_byte(folder / "state.bin", 500_000) if loss == "altered" else shutil.rmtree(folder)
    before = files_in("run", but=["ending.json"])
    said = refusal(train, little, steps=20)
    assert "No checkpoint in run/checkpoints is whole" in said
    after = files_in("run")
    assert json.loads(after.pop("ending.json")) == {"state": "failed", "message": said}
    assert after == before


@pytest.mark.medium
def test_small_files_that_a_drive_lost_are_restored(little, monkeypatch):
    train(little, out="unbroken", steps=10)
    stop_after(monkeypatch, 5, little, steps=10, checkpoint_every=2)
    for name in ("corpusmill-run.json", "tokenizer/tokenizer.json"):
        Path("run", name).write_bytes(b"")
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 6, "lo')
    train(little, steps=10)
    assert losses() == losses("unbroken")
    Path("run/model/model.safetensors").write_bytes(b"")
    train(little, steps=10)
    assert weights() == weights("unbroken")


@pytest.mark.parametrize(("recipe", "peak", "decay"), [("classic", 3e-3, 4), ("tuned", 5.7e-3, 10)])
def test_a_finished_run_is_left_alone_and_can_be_extended(little, recipe, peak, decay):
    train(little, steps=20, checkpoint_every=1, warmup_steps=4, recipe=recipe)
    rates = [line["lr"] / peak for line in metrics()]
    falling = [left / (decay + 1) for left in range(decay, 0, -1)]
    assert rates == pytest.approx([0.25, 0.5, 0.75, *[1] * (17 - decay), *falling])
    assert [int(folder.name[5:]) for folder in checkpoints()] == [20 - decay, 18, 19, 20]
    before = files_in("run")
    assert corpusmill.train(little, out="run", quiet=True)["status"] == "finished"
    assert files_in("run") == before

    train(little, steps=30)
    train(little, out="longer", steps=30, warmup_steps=4, recipe=recipe)
    assert weights() == weights("longer")
    assert losses() == losses("longer")


@pytest.mark.medium
def test_resuming_reads_no_earlier_row_and_any_micro_batch_keeps_the_order(little, monkeypatch):
    options = {"steps": 12, "precision": "fp32"}
    train(little, out="unbroken", **options)
    stop_after(monkeypatch, 8, little, checkpoint_every=4, validation_fraction=0.01, **options)
    positions, real = [], ShuffledRows._rows_at

    def watched(rows, asked):
        if rows._rows.settings.split == "train":
            positions.extend(asked)
        return real(rows, asked)

    monkeypatch.setattr(ShuffledRows, "_rows_at", watched)
    train(little, micro_batch_size=1, **options)
    assert positions == list(range(8 * 4, 12 * 4))
    assert [x[1] for x in losses()] == pytest.approx([x[1] for x in losses("unbroken")], rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "llama"}, "began with --model gpt2, and this call has --model llama"),
        ({"size": "small"}, "--size 2x64"),
        ({"seq_len": 32}, "--seq-len 48"),
        ({"batch_size": 2}, "--batch-size 4"),
        ({"seed": 1}, "--seed 0"),
    ],
)
def test_another_recipe_is_refused_by_name(little, change, message):
    train(little, steps=1)
    assert message in refusal(train, little, steps=2, **change)


@pytest.mark.medium
def test_a_run_stays_on_its_corpus(bpe, wordpiece, capsys):
    first = prepare(write_jsonl("in.jsonl", sentences(40)), bpe)
    train("corpus", steps=5)
    train("corpus", out="unbroken", steps=10)
    assert "has another tokenizer" in refusal(train, prepare("in.jsonl", wordpiece, "b"), steps=10)
    write_jsonl("in.jsonl", sentences(50))
    assert "has other text" in refusal(train, prepare("in.jsonl", bpe, "c"), steps=10)

    assert prepare("in.jsonl", bpe).fingerprint != first.fingerprint
    prune("corpus", PruneSettings())
    shutil.move("corpus", "moved")
    train("moved", steps=10, quiet=False)
    assert "moved has a newer version" in capsys.readouterr().err
    assert weights() == weights("unbroken")


def test_a_loss_that_is_not_finite_overwrites_nothing(little, monkeypatch):
    stop_after(monkeypatch, 4, little, steps=10, checkpoint_every=2)
    before, real = files_in("run/checkpoints"), Trainer.forward
    monkeypatch.setattr(Trainer, "forward", lambda *args: {"loss": real(*args)["loss"] * torch.nan})
    assert "The loss of step 5 is not finite" in refusal(
        train, little, steps=10, checkpoint_every=1
    )
    assert files_in("run/checkpoints") == before


@pytest.mark.medium
def test_a_full_disk_during_a_save_keeps_the_older_checkpoints(little, monkeypatch):
    stop_after(monkeypatch, 4, little, steps=10, checkpoint_every=2)
    before = files_in("run/checkpoints")

    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(ContainerWriter, "finish", full)
    assert "No space left" in refusal(train, little, steps=10)
    assert files_in("run/checkpoints") == before


@pytest.mark.medium
def test_fp16_resumes_with_its_loss_scale(little, monkeypatch):
    options = {"steps": 4, "precision": "fp16", "batch_size": 1, "seq_len": 8}
    train(little, out="unbroken", **options)
    stop_after(monkeypatch, 2, little, checkpoint_every=2, **options)
    assert train(little, **options | {"precision": None})["precision"] == "fp16"
    assert weights() == weights("unbroken")


@pytest.mark.medium
def test_a_second_process_on_this_machine_is_refused(little):
    process = in_a_process(train, little, out=os.path.abspath("run"), steps=10**6)
    try:
        wait_for(steps_logged)
        assert f"in use by process {process.pid}" in refusal(train, little, steps=10**6)
    finally:
        process.kill()
        process.join()


def beat_from_elsewhere(age=0):
    beat = {"host": "other-machine", "pid": 1, "token": "theirs", "time": time.time() - age}
    Path("run/beat").write_text(json.dumps(beat))
    os.replace("run/beat", "run/heartbeat.json")


@pytest.mark.medium
def test_another_machine_is_noticed_only_while_it_lives(little, monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.5)
    train(little, steps=1)
    beat_from_elsewhere()
    died = threading.Event()

    def keep_beating():
        while not died.wait(0.05):
            beat_from_elsewhere()

    (thread := threading.Thread(target=keep_beating)).start()
    try:
        assert "in use by process 1 on other-machine" in refusal(train, little, steps=2)
    finally:
        died.set()
        thread.join()
    assert train(little, steps=2)["status"] == "finished"


def test_a_call_that_was_taken_over_stops_without_saving(little, monkeypatch):
    real = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: beat_from_elsewhere() or real(*args))
    assert "has taken over the run" in refusal(train, little, steps=5, checkpoint_every=1)
    assert not checkpoints()
    assert Path("run/heartbeat.json").exists()


@pytest.mark.medium
def test_lowering_steps_never_throws_work_away(little, monkeypatch):
    stop_after(monkeypatch, 31, little, steps=1000, checkpoint_every=10)
    assert "is at step 30" in (message := refusal(train, little, steps=13))
    assert "Give at least 38" in message
    assert train(little, steps=38)["status"] == "finished"
    rates = [lr for _, _, lr in losses()]
    assert rates[29:] == pytest.approx([rates[29] * left / 9 for left in range(9, 0, -1)])
    assert rates[29] == max(rates)


@pytest.mark.medium
def test_an_extension_that_is_given_up_leaves_the_finished_run(little):
    train(little, steps=20)
    before = losses(), weights()
    assert train(little, steps=40, time_limit="0s")["status"] == "stopped"
    train(little, steps=20)
    assert (losses(), weights()) == before


@pytest.mark.medium
def test_a_run_is_known_by_its_checkpoints_if_its_record_and_metrics_are_gone(little):
    train(little, steps=5)
    os.remove("run/corpusmill-run.json")
    os.remove("run/metrics.jsonl")
    train(little, steps=10)
    assert [line["step"] for line in metrics()] == list(range(1, 11))


def test_an_old_beat_that_a_drive_shows_late_is_no_rival(little, monkeypatch):
    real = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *args: beat_from_elsewhere(3600) or real(*args))
    assert train(little, steps=3, checkpoint_every=1)["status"] == "finished"


def test_fields_added_to_the_recipe_leave_earlier_checkpoints_valid(little):
    """The key is stored, so it stays when a field that the state lacks gets its default."""
    train(little, steps=4, callback=lambda line: line["step"] < 2)
    path = Path("run/corpusmill-run.json")
    state = json.loads(path.read_text())
    assert state["recipe"]["data"].pop("useful_passes")
    path.write_text(json.dumps(state))
    before = metrics()
    assert train(little, steps=4)["status"] == "finished"
    assert metrics()[:2] == before


@pytest.fixture
def slow_saves(monkeypatch):
    monkeypatch.setattr("corpusmill._train.loop._SLOW_SAVE_SECONDS", 0)


def test_a_slow_save_goes_on_in_the_background_with_the_weights_of_its_step(
    little, monkeypatch, slow_saves
):
    options = {"steps": 12, "checkpoint_every": 3, "recipe": "classic"}
    train(little, out="unbroken", **options | {"checkpoint_every": "1h"})
    real = ContainerWriter.append

    def late(*args):
        if threading.current_thread() is not threading.main_thread():
            wait_for(lambda: steps_logged() == 8)
            late.has_waited = True
        return real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(ContainerWriter, "append", late)
        stop_after(monkeypatch, 8, little, **options)
    assert late.has_waited
    assert [folder.name for folder in checkpoints()] == ["step-00000003", "step-00000006"]
    train(little, **options)
    assert (weights(), losses()) == (weights("unbroken"), losses("unbroken"))


def test_a_full_disk_in_the_background_ends_the_run(little, monkeypatch, slow_saves):
    real = ContainerWriter.finish

    def full(*args):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*args)

    monkeypatch.setattr(ContainerWriter, "finish", full)
    assert "No space left" in refusal(train, little, steps=20, checkpoint_every=3)
    assert [folder.name for folder in checkpoints()] == ["step-00000003"]
    assert not list(Path("run").rglob("*.tmp"))


def test_skipped_steps_are_counted_and_a_run_without_progress_stops(little, monkeypatch, capsys):
    real, bad_steps = Trainer.accumulate_gradients, {2, 5}

    def overflowing(self, batch, step, *rest):
        means = real(self, batch, step, *rest)
        self.parameters[0].grad[0, 0] = torch.inf if step in bad_steps else 0
        return means

    monkeypatch.setattr(Trainer, "accumulate_gradients", overflowing)
    options = {"precision": "fp16", "seq_len": 8, "batch_size": 1, "quiet": False}
    options |= {"checkpoint_every": 3, "validation_fraction": 0, "size": "1x32"}
    stop_after(monkeypatch, 4, little, steps=6, **options)
    skipped = train(little, steps=6, **options)["skipped_steps"]
    assert skipped == sum("grad_norm" not in line for line in metrics()) >= 2
    said = capsys.readouterr().err
    assert "overflowed fp16, so it was skipped" in said
    assert f"{skipped} of 6 steps skipped" in said

    bad_steps = range(100)
    assert "at step 21, however small" in refusal(train, little, out="stuck", steps=99, **options)
    assert not Path("stuck/model").exists()
    bad_steps = ()
    assert train(little, out="stuck", steps=25 * 4, **options | {"precision": "fp32"})["model"]
