"""How long a run is: --tokens, --epochs, --finish and --budget."""

import json
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest
from forks import in_a_process
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import Job, configuration, exact, until
from support import prose, refusal, wait_for, write_jsonl
from training import checkpoints, losses, metrics, train, weights

import corpusmill
from corpusmill._run.folder import Run
from corpusmill._run.recipe import ScheduleSpec
from corpusmill._run.schedules import LongDecay, Scheduler
from corpusmill._train import budget
from corpusmill._train.step import Trainer


@pytest.fixture
def run(corpus_path):
    light = {"steps": None, "warmup_steps": 2, "batch_size": 1, "eval_every": 50}
    return partial(exact, corpus_path, configuration("gpt2"), **light)


def rates(run="run"):
    return [line["lr"] for line in metrics(run)]


def assert_decays_smoothly(found):
    after_peak = found[found.index(max(found)) :]
    falls = [before - after for before, after in pairwise(after_peak)]
    assert min(falls) >= 0
    assert max(falls) < 0.35 * max(found)
    assert found[-1] < 0.3 * max(found)


def test_tokens_count_no_padding_and_can_be_raised(little):
    run = partial(train, little, configuration("gpt2"), size=None, packing="none", seq_len=96)
    rows = corpusmill.open(little).rows(96, packing="none", split="train")
    one_pass = sum(int(row["attention_mask"].sum()) for row in rows)
    assert one_pass < 0.95 * 96 * len(rows)
    result = run(tokens=one_pass - 1, batch_size=1)
    assert (result["steps"], result["tokens"]) == (len(rows), one_pass)
    assert run(tokens=f"{(one_pass - 1) / 1000}k", batch_size=1) == result
    assert run(tokens=2 * one_pass - 1, batch_size=1)["tokens"] == 2 * one_pass


def test_epochs_are_passes_over_the_training_rows(little):
    rows = len(corpusmill.open(little).rows(48, split="train"))
    assert train(little, epochs=2.5, batch_size=1)["steps"] == -(-5 * rows // 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 5, "budget": "1h"}, "--steps and --budget each say how long"),
        ({"tokens": "1M", "epochs": 2}, "--tokens and --epochs each say how long"),
        ({"tokens": "lots"}, "like 500k, 20M or 2B"),
        ({"tokens": 0}, "--tokens cannot be 0"),
        ({"finish": True}, "has saved nothing"),
    ],
)
def test_a_length_that_cannot_be_is_refused(little, options, message):
    assert message in refusal(train, little, **options)
    assert not Path("run").exists()


@pytest.mark.parametrize("recipe", ["tuned", "classic"])
def test_finish_decays_at_once_survives_a_kill_and_can_be_undone(run, recipe):
    run = partial(run, steps=64, checkpoint_every=2, recipe=recipe)
    for out in ("run", "broken"):
        until(30, partial(run, out))
    result = run("run", finish=True)
    assert (result["status"], result["step"]) == ("finished", 36)
    assert rates()[29:] == pytest.approx([max(rates()) * left / 7 for left in range(7, 0, -1)])

    until(33, partial(run, "broken", finish=True))
    assert run("broken", finish=True)["step"] == 36
    assert weights("broken") == weights()
    assert run("broken", steps=None)["step"] == 36

    run("run")
    run("unbroken")
    assert weights() == weights("unbroken")


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(8, 60), st.lists(st.tuples(st.integers(1, 20), st.integers(1, 80)), max_size=5))
def test_however_the_end_moves_the_rate_never_rises_after_its_warm_up(steps, moves):
    spec = ScheduleSpec(name="long-decay", lr=1.0, warmup_steps=1)
    scheduler, taken = Scheduler(LongDecay(spec), steps), []
    for more, left in moves:
        for _ in range(min(more, scheduler.steps - len(taken) - 1)):
            taken.append(scheduler.lr(len(taken) + 1))
        scheduler = scheduler.moved(len(taken), len(taken) + left)
        if taken:
            assert scheduler.lr(len(taken)) == pytest.approx(taken[-1])
    taken += [scheduler.lr(step) for step in range(len(taken) + 1, scheduler.steps + 1)]
    assert all(before + 1e-12 >= after > 0 for before, after in pairwise(taken))
    assert taken[-1] <= 0.5


class Device:
    """Stands in for the clock, so that a step takes `seconds` and all else next to nothing."""

    def __init__(self, monkeypatch, seconds):
        self.now, self.seconds = time.monotonic(), seconds
        real = Trainer.step

        def step(trainer, *args):
            self.now += self.seconds
            return real(trainer, *args)

        monkeypatch.setattr(Trainer, "step", step)
        monkeypatch.setattr(time, "monotonic", self.read)

    def read(self):
        self.now += 1e-4
        return self.now


@pytest.mark.parametrize(("stop", "later_seconds"), [(20, 5), (20, 30), (70, 3), (70, 30)])
def test_a_budget_is_kept_across_a_stop_and_a_change_of_device(
    run, monkeypatch, stop, later_seconds
):
    device = Device(monkeypatch, 10)
    began = device.now
    until(stop, partial(run, "run", budget="1000s"))
    device.now += 5000  # The time between two calls does not count.
    device.seconds = later_seconds
    assert run("run", eval_every=2)["status"] == "finished"
    assert 930 < device.now - began - 5000 < 1010
    assert_decays_smoothly(rates())
    assert [line["step"] for line in metrics()] == list(range(1, len(metrics()) + 1))


def test_more_time_extends_a_finished_run_and_steps_end_its_budget(run, monkeypatch):
    device = Device(monkeypatch, 10)
    first = run("run", budget="400s")
    assert run("run", budget="400s") == run("run", budget="420s") == first
    began, before = device.now, losses()
    assert run("run", budget="1200s")["steps"] > 2 * first["steps"]
    assert 740 < device.now - began < 840
    assert losses()[:10] == before[:10]
    assert_decays_smoothly(rates())
    assert run("run", steps=150)["step"] == 150
    assert Run("run").read_state().budget is None


@pytest.mark.learning
def test_more_time_buys_a_larger_model_and_a_dry_run_shows_its_neighbours(
    little, monkeypatch, capsys
):
    def seconds(trainer, batch, at_least):
        return batch["input_ids"].numel() * sum(p.numel() for p in trainer.parameters) / 1e10

    monkeypatch.setattr(budget, "time_a_step", seconds)
    # The text passes for an endless one, so that only the time decides.
    monkeypatch.setattr("corpusmill._run.corpora.Corpora.tokens", 10**12)
    monkeypatch.setattr("corpusmill._run.data.RunData.useful_steps", None)
    monkeypatch.setattr("corpusmill._train.estimate._TIMED_SECONDS", 1e-9)
    plan = partial(train, little, size=None, dry_run=True, quiet=False)
    for time_, sizes in (("6m", "2x96 tiny 3x160"), ("2h", "3x160 4x192 4x256")):
        result = plan(budget=time_)
        assert [each["size"] for each in result["sizes"]] == sizes.split()
        assert [each["chosen"] for each in result["sizes"]] == [False, True, False]
        assert result["size"] == sizes.split()[1]
        assert result["steps"] * 4 * 48 == pytest.approx(result["sizes"][1]["tokens"], rel=0.02)
        said = capsys.readouterr().err
        assert all(size in said for size in sizes.split())
        assert "is small for this run" in said
    assert plan(budget="2h", size="tiny")["size"] == "tiny"
    assert not Path("run").exists()


def test_pretrain_counts_its_preparing_and_refuses_a_budget_that_is_gone():
    file = write_jsonl("text.jsonl", prose()[:20])
    call = partial(corpusmill.pretrain, file, "gpt2", "run", vocab_size=300, quiet=True)
    assert "was spent before the first step" in refusal(call, budget="0.01s")
    assert Path("run/corpus").is_dir()


@pytest.mark.kills
def test_the_time_of_a_killed_call_counts(corpus_path):
    call = partial(exact, corpus_path, configuration("gpt2"), "run", steps=None, budget="20s")
    process = in_a_process(call)

    def seconds():
        path = Path("run/time.json")
        return json.loads(path.read_text()) if path.exists() else {}

    wait_for(lambda: checkpoints() and sum(seconds().values()) > 5, process.is_alive)
    process.kill()
    process.join()
    killed = seconds()
    assert call()["status"] == "finished"
    assert killed.items() < seconds().items()
    assert Run("run").read_state().budget.spent > sum(killed.values())
    assert_decays_smoothly(rates())


@pytest.mark.ranks
def test_ranks_agree_on_a_plan_and_on_its_end(corpus_path):
    call = partial(train, corpus_path, size=None, budget="12s")
    for first, second in Job(
        *(partial(call, out=s, parallel=s) for s in ("ddp", "fsdp"))
    ).results():
        assert first == second
        assert first["status"] == "finished"
