"""A job of several ranks ends, whatever happens to one of them, and the same command goes on."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import ranks
from ranks import LOOPBACK, Job, configuration, exact, free_port
from support import sentences, wait_for, write_jsonl
from training import checkpoints, steps_logged, weights

pytestmark = pytest.mark.ranks


@pytest.mark.kills
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "tensor"])
def test_a_killed_rank_ends_the_job_and_the_same_command_finishes_it(odd, strategy):
    run = partial(exact, odd, configuration("gpt2"), steps=10, dropout=0.1, checkpoint_every=2)
    run = partial(run, parallel=strategy)
    saving = "write_state_file" if strategy == "ddp" else "write_shard_file"
    # A rank dies in the first save of all, in the middle of a pass, and before a save counts.
    for victim, function, times in (
        (int(strategy != "ddp"), f"_run.checkpoints.{saving}", 1),
        (1, "_train.step.Trainer.forward", 12),
        (0, "_run.checkpoints.write_state_file", 2),
    ):
        fate = (f"corpusmill.{function}", times, victim, signal.SIGKILL)
        with Job(partial(ranks.signalled, partial(run, "run"), *fate)) as job:
            assert (job.status(victim), job.status(1 - victim)) == (-signal.SIGKILL, 1)
            assert "stops, because another rank has ended" in job.said(1 - victim)
    (job := Job(partial(run, "run", quiet=False), partial(run, "unbroken"))).results()
    assert "Going on from the checkpoint" in job.said(0)
    assert "Warning" not in job.said(0)
    assert weights() == weights("unbroken")
    assert not list(Path("run").rglob("*.tmp"))
    files = {len(list(folder.iterdir())) for folder in checkpoints()}
    assert files == {2 if strategy == "ddp" else 4}


def test_a_silent_rank_ends_the_job_but_a_busy_one_does_not(odd):
    run = partial(exact, odd, configuration("gpt2"), parallel="fsdp", rank_timeout="4s", steps=3)
    slow = partial(ranks.delayed, partial(run, "slow"), "corpusmill._train.loop.plot_metrics", 5)
    fate = ("corpusmill._train.step.Trainer.forward", 3, 1, signal.SIGSTOP)
    patient = partial(run, "first", rank_timeout="10m")  # The ranks' imports may take long.
    with Job(patient, slow, partial(ranks.signalled, partial(run, "run"), *fate)) as job:
        assert job.status(0) == 1
        assert "gave no answer within --rank-timeout (4 s)" in job.said(0)
    assert weights("slow") == weights("first")


def test_a_rank_that_runs_out_of_memory_inside_a_shared_pass_ends_the_job(odd):
    run = partial(exact, odd, configuration("gpt2"), "run", parallel="tensor")
    with Job(partial(ranks.short_of_memory, run)) as job:
        assert (job.status(0), job.status(1)) == (1, 1)
        assert "The same command with --micro-batch-size 1 goes on" in job.said(1)


def test_a_signal_to_one_rank_saves_and_ends_all(odd):
    # With nothing held out, every forward pass that is counted belongs to a step.
    options = {"steps": 8, "parallel": "fsdp", "validation_fraction": 0}
    run = partial(exact, odd, configuration("bert"), **options)
    fate = ("corpusmill._train.step.Trainer.forward", 7, 1, signal.SIGTERM)
    again = ("corpusmill._run.checkpoints.write_shard_file", 1, 1, signal.SIGTERM)
    twice = partial(ranks.signalled, partial(ranks.signalled, partial(run, "run"), *fate), *again)
    with Job(twice) as job:
        assert (job.status(0), job.status(1)) == (-signal.SIGTERM,) * 2
    assert [folder.name for folder in checkpoints()] == ["step-00000003"]
    Job(partial(run, "run"), partial(run, "unbroken")).results()
    assert weights() == weights("unbroken")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_no_thread_of_gloo_is_left_to_abort_a_finished_rank(odd):
    run = partial(exact, odd, configuration("gpt2"), "run", steps=1, parallel="ddp")
    [threads] = Job(partial(ranks.threads_at_exit, run)).results()
    assert not [name for names in threads for name in names if "gloo" in name]


def torchrun(*args):
    where = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", 2]
    where += ["--max-restarts", 1]
    command = [sys.executable, "-m", "torch.distributed.run", *where, "-m", "corpusmill", *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(map(str, command)), env=os.environ | LOOPBACK, **pipes)


def ended(process):
    try:
        return process.communicate(timeout=600)
    finally:
        if process.poll() is None:
            for member in (*psutil.Process(process.pid).children(), process):
                member.kill()


@pytest.mark.kills
def test_pretrain_under_torchrun_outlives_a_rank_saves_on_sigterm_and_speaks_once():
    text = write_jsonl("text.jsonl", sentences(300))
    command = ["pretrain", text, "--model", configuration("gpt2"), "--out", "run", "--json"]
    command += ["--parallel", "tensor", "--vocab-size", 300, "--batch-size", 2, "--workers", 1]
    process = torchrun(*command, "--steps", 10**6)

    def is_running():
        return process.poll() is None

    def trainer():
        with suppress(FileNotFoundError):
            return json.loads(Path("run/heartbeat.json").read_text())["pid"]

    try:
        assert wait_for(lambda: steps_logged() > 2, is_running)
        [first] = (p for p in psutil.Process(process.pid).children() if p.pid == trainer())
        first.kill()
        Path("run/metrics.jsonl").unlink()
        assert wait_for(lambda: trainer() not in (None, first.pid), is_running)
        assert wait_for(lambda: steps_logged() > 2, is_running)
    finally:
        process.terminate()
        _, said = ended(process)
    assert said.count(f"Stopped after step {steps_logged()} of") == 1, said
    assert [int(folder.name[5:]) for folder in checkpoints()] == [steps_logged()]

    steps = 2 * steps_logged()
    printed, said = ended(process := torchrun(*command, "--steps", steps))
    assert (process.returncode, printed.count("\n")) == (0, 1), said
    assert json.loads(printed)["step"] == steps
    assert said.count("tensor over 2 ranks") == said.count("Finished.") == 1


def test_a_mistake_is_told_once_and_ends_every_rank_with_status_2(odd):
    for mistake, told in (
        (["--model", "modernbert"], "Error: --parallel tensor can split"),
        (["--modle", "bert"], "No such option"),
    ):
        command = ["train", str(odd), "--out", "run", "--parallel", "tensor", *mistake]
        with Job(partial(ranks.command_line, command)) as job:
            assert (job.status(0), job.status(1)) == (2, 2)
            assert job.said(0).count(told) == 1
            assert "Traceback" not in job.said(0)
            assert not job.said(1)
