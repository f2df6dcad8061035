"""A new optimizer, schedule, objective or evaluator needs only a class and a row in its table."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import pytest
import seams
import torch
from ranks import Job, configuration, exact, until
from support import prepare, refusal
from training import checkpoints, losses, metrics, weights

from corpusmill._run import schedules
from corpusmill._run.card import model_card
from corpusmill._run.folder import Run
from corpusmill._run.recipe import OPTIMIZER_TITLES, FillInTheMiddle
from corpusmill._train import evaluators, objectives
from corpusmill._train.step import Trainer
from corpusmill._view.run import RunView


@pytest.fixture
def run(corpus_path):
    return partial(exact, corpus_path, configuration("gpt2"), steps=6, checkpoint_every=2)


def card():
    return model_card("me/model", "model", Run("run").read_state(), 6, metrics(), [])


def test_two_optimizers_with_state_of_any_kind_resume_exactly(run):
    seams.with_optimizer(seams.TwoOptimizers, partial(run, "unbroken"))
    seams.with_optimizer(seams.TwoOptimizers, partial(until, 3, partial(run, "run")))
    assert "This run uses other, which this version" in refusal(run, "run")
    # The recipe decides from now on, and not what a new run would get.
    seams.with_optimizer(seams.TwoOptimizers, partial(run, "run"), for_new_runs=False)
    assert (weights(), losses()) == (weights("unbroken"), losses("unbroken"))
    run("adamw")
    assert weights() != weights("adamw")
    assert "| Optimizer | other, gradient norm" in card()
    with mock.patch.dict(OPTIMIZER_TITLES, other="two optimizers"):
        assert "two optimizers, gradient norm" in card()
    assert ("optimizer", "other") in RunView(Path("run"), ()).curves(None)["settings"]


@pytest.mark.ranks
def test_other_optimizer_state_is_sharded_or_else_refused(run):
    calls = []
    for name in ("fsdp", "tensor"):
        broken = partial(run, f"{name}-broken", parallel=name)
        calls += [partial(run, name, parallel=name), partial(until, 3, broken), broken]
    calls = [partial(seams.with_optimizer, seams.Momentum, call) for call in calls]
    uneven = partial(refusal, run, "uneven", parallel="tensor")
    *_, messages = Job(*calls, partial(seams.with_optimizer, seams.TwoOptimizers, uneven)).results()
    for name in ("fsdp", "tensor"):
        assert weights(f"{name}-broken") == weights(name)
    assert all("row_scale differs between the ranks" in message for message in messages)


def test_an_overflow_makes_every_optimizer_skip_the_step(run, monkeypatch):
    real, snapshots = Trainer.accumulate_gradients, []

    def overflowing(self, *args):
        snapshots.append([parameter.detach().clone() for parameter in self.parameters])
        means = real(self, *args)
        self.parameters[0].grad.fill_(torch.inf)
        return means

    monkeypatch.setattr(Trainer, "accumulate_gradients", overflowing)
    half = partial(run, "run", precision="fp16", steps=2, seq_len=8, validation_fraction=0)
    assert "in every step" in refusal(seams.with_optimizer, seams.TwoOptimizers, half)
    assert all(map(torch.equal, *snapshots))


def test_a_parameter_without_an_optimizer_and_state_that_cannot_be_saved_are_refused(run):
    class Forgetful(seams.Momentum):
        def build(self, parameters, strategy):
            return super().build(dict(list(parameters.items())[1:]), strategy)

    class Hoarding(seams.Momentum):
        def build(self, parameters, strategy):
            [optimizer] = super().build(parameters, strategy)
            optimizer.state[next(iter(parameters.values()))]["history"] = []
            return [optimizer]

    with pytest.raises(ValueError, match=r"puts transformer\.wte\.weight in 0 groups"):
        seams.with_optimizer(Forgetful, partial(run, "run"))
    with pytest.raises(TypeError, match="history is neither a tensor nor a number"):
        seams.with_optimizer(Hoarding, partial(run, "run"))


def test_the_estimates_follow_the_optimizer(run, monkeypatch):
    monkeypatch.setattr("corpusmill._train.estimate._TIMED_SECONDS", 1e-9)
    adamw = run("run", dry_run=True, recipe="classic")
    momentum = seams.with_optimizer(seams.Momentum, partial(run, "run", dry_run=True))
    assert adamw["memory"] - momentum["memory"] == 4 * adamw["parameters"]
    assert adamw["disk"] - momentum["disk"] == 5 * 4 * adamw["parameters"]
    assert momentum["memory"] < run("run", dry_run=True)["memory"] < adamw["memory"]


def test_a_schedule_gives_the_rates_and_the_checkpoint_to_extend_from(run, monkeypatch):
    class Halving(schedules.WarmupStableDecay):
        def lr(self, step, steps):
            return 0.002 if step <= self.decay_start(steps) else 0.001

        def decay_start(self, steps):
            return steps // 2

        def describe(self):
            return "halved half way"

    monkeypatch.setitem(schedules.SCHEDULES, "halving", Halving)
    with seams.new_runs_with(schedule="halving"):
        run("run", checkpoint_every=1)
        run("longer", steps=8)
    assert [line["lr"] for line in metrics()] == [0.002] * 3 + [0.001] * 3
    assert [int(folder.name[5:]) for folder in checkpoints()] == [3, 4, 5, 6]
    assert "| Learning rate | halved half way |" in card()
    run("run", steps=8)
    assert weights() == weights("longer")


def test_an_objective_gives_the_loss_and_more_metrics(run, monkeypatch):
    class Doubled(objectives.NextTokenLoss):
        def loss(self, model, batch):
            plain = super().loss(model, batch)["loss"]
            return {"loss": 2 * plain, "plain": plain}

    monkeypatch.setitem(objectives.CORPUS_LOSSES, "causal", Doubled)
    result = run("run")
    assert [line["loss"] for line in metrics()] == [2 * line["plain"] for line in metrics()]
    assert result["val_loss"] == 2 * result["val_plain"]


def test_an_objective_can_train_on_pairs(bpe, monkeypatch):
    """It takes the place of fim, and the rows are those of causal."""

    class ChosenOnly(objectives.NextTokenLoss):
        objective = FillInTheMiddle

        @classmethod
        def check_corpus(cls, documents):
            assert documents.holds["pairs"]

        def chosen(self, rows):
            return {k.removeprefix("chosen_"): v for k, v in rows.items() if "rejected" not in k}

        def count(self, rows):
            return super().count(self.chosen(rows))

        def make_inputs(self, rows):
            return super().make_inputs(self.chosen(rows))

    records = [{"prompt": f"is {n} a", "chosen": " class", "rejected": " name"} for n in range(20)]
    run = partial(exact, prepare(records, bpe), configuration("gpt2"), "run", packing="none")
    assert "holds preference pairs" in refusal(run)
    monkeypatch.setitem(objectives.CORPUS_LOSSES, "fim", ChosenOnly)
    monkeypatch.setattr(FillInTheMiddle, "rows_like", "causal")
    run(objective="fim", steps=6, warmup_steps=1)
    assert metrics()[-1]["loss"] < metrics()[0]["loss"]
    assert RunView(Path("run"), ()).about(None)["layout"]["objective"] == "causal"


def test_an_evaluators_numbers_are_shown_everywhere(run, monkeypatch, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setitem(evaluators.EVALUATORS, "accuracy", seams.Accuracy)
    result = run("run", eval_every=3, tensorboard=True, quiet=False)
    points = [(x["step"], x["val_accuracy"]) for x in metrics() if "val_accuracy" in x]
    assert [step for step, _ in points] == [3, 6]
    last = points[-1][1]
    assert 0 <= result["val_accuracy"] == last < 1
    bits = result["val_bits_per_byte"]
    assert f"{bits:.3f}, validation accuracy {last:.3f}." in capsys.readouterr().err
    events = EventAccumulator("run/tensorboard").Reload().Scalars("val_accuracy")
    assert [event.step for event in events] == [0, 3, 6]
    assert "validation accuracy" in ElementTree.parse("run/loss.svg").findall("{*}g")[-1].itertext()
    assert f"| Validation accuracy | {last:.4f} at step 6 |" in card()
    curves = RunView(Path("run"), ()).curves(None)["extra"]
    assert curves["Validation accuracy"] == [(0, result["initial_val_accuracy"]), *points]


@pytest.mark.medium
def test_the_viewer_and_the_command_line_import_no_torch():
    modules = "sys, corpusmill._view.run, corpusmill._cli.main"
    subprocess.run(
        [sys.executable, "-c", f"import {modules}; assert 'torch' not in sys.modules"], check=True
    )
