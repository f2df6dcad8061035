"""A run uses a kernel only if it is right and quicker, and then keeps to it."""

import json
import os
import shutil
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
from kernel_choices import (
    gathering_in_half,
    overlapping,
    raising,
    trying,
    winning,
    with_kernels,
    wrong_on_rank_1,
)
from kernel_models import LLAMA_LIKE
from ranks import Job, configuration, exact, until
from training import losses, metrics, weights

from corpusmill._cli.main import app
from corpusmill._model.kernels import attention, fused_loss, switching
from corpusmill._model.kernels.attention import BLOCKWISE, PIECEWISE
from corpusmill._model.kernels.switching import COMPILED, FUSED_LOSS
from corpusmill._train import doctor
from corpusmill._train.autotune import autotuner, trials


@pytest.fixture
def run(short_corpus):
    model = configuration("longformer", max_position_embeddings=100)
    return partial(exact, short_corpus, model, seq_len=64, steps=6, checkpoint_every=2, quiet=False)


def leaking(query, key, value, pieces, pattern):
    numbers = torch.ones_like(pieces.numbers)
    return attention.blockwise(query, key, value, pieces._replace(numbers=numbers), pattern)


def reaching_too_far(query, key, value, pieces, pattern):
    return attention.blockwise(query, key, value, pieces, pattern._replace(reach=pattern.reach + 1))


def with_a_wrong_gradient(query, key, value, pieces, pattern):
    return attention.blockwise(query, 0.5 * (key + key.detach()), value, pieces, pattern)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kernel", [leaking, reaching_too_far, with_a_wrong_gradient, raising])
def test_a_faulty_kernel_is_caught_and_the_run_is_the_references(
    run, monkeypatch, capsys, kernel, precision
):
    run = partial(run, precision=precision, steps=2)
    run("reference", kernels="reference")
    monkeypatch.setitem(attention.ATTENTIONS, BLOCKWISE, kernel)
    assert with_kernels([BLOCKWISE], partial(run, "run"))["kernels"] == []
    how = "failed on this machine (no kernel image" if kernel is raising else "is wrong on this"
    assert f"Warning: {BLOCKWISE} {how}" in capsys.readouterr().err
    assert (losses(), weights()) == (losses("reference"), weights("reference"))


def test_a_wrong_loss_is_dropped_and_the_right_attention_kept(run, monkeypatch):
    real = fused_loss.softmax_gradient
    monkeypatch.setattr(fused_loss, "softmax_gradient", lambda x, ids: real(x, ids.roll(1)))
    assert with_kernels([BLOCKWISE, FUSED_LOSS], partial(run, "run"))["kernels"] == [BLOCKWISE]


def test_the_race_is_won_by_the_best_time_and_a_surprise_needs_a_lead(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def race(old, new, is_expected):
        timers = [
            trials._Timer(lambda times=times: now.append(now.pop() + next(times)))
            for times in (iter(old * 8), iter(new * 8))
        ]
        return trials._race("kernel", 0, *timers, is_expected).outcome

    assert race([10], [30, 30, 30, 9], True) == "quicker"
    assert race([10], [11], True) == "no quicker"
    assert race([10], [9.8], False) == "no quicker"
    assert race([30, 30, 30, 8], [9], False) == "no quicker"
    assert race([10], [9], False) == "quicker"


def test_a_slower_kernel_and_a_slower_precision_are_not_used(run, monkeypatch, capsys):
    def race(name, error, *_):
        return trials.Verdict(
            name, "quicker" if name == "bf16" else "no quicker", "", error, 0.5, 1
        )

    monkeypatch.setattr(trials, "_race", race)
    monkeypatch.setattr("corpusmill._device.devices.half_precision", lambda device: "bf16")
    with trying(BLOCKWISE):
        result = run("run", precision="auto")
    assert (result["precision"], result["kernels"]) == ("bf16", [])
    assert f"no quicker here: {BLOCKWISE} (0.50 times)" in capsys.readouterr().err


def test_verdicts_are_remembered_by_machine_and_a_resumed_run_needs_none(run):
    kernels, run = [BLOCKWISE, FUSED_LOSS], partial(run, dropout=0.1)
    assert with_kernels(kernels, partial(run, "unbroken"))["kernels"] == kernels
    with mock.patch.object(trials.Benchmark, "take_pass", side_effect=KeyboardInterrupt):
        with_kernels(kernels, partial(until, 3, partial(run, "run")))
        with mock.patch.object(torch, "__version__", "9.9"), pytest.raises(KeyboardInterrupt):
            with_kernels(kernels, partial(run, "other"))
        shutil.rmtree(Path(os.environ["CORPUSMILL_CACHE"], "verdicts"))
        assert run("run")["kernels"] == kernels
    assert (losses(), weights()) == (losses("unbroken"), weights("unbroken"))
    assert run("run", steps=8, kernels="reference")["kernels"] == []
    assert "corpusmill" not in Path("unbroken/model/config.json").read_text()


@pytest.mark.medium
def test_only_a_run_that_repays_the_trials_makes_them(corpus_path, monkeypatch):
    monkeypatch.setattr(trials, "_race", winning)
    monkeypatch.setattr(autotuner, "_LEAST_STEP_OPERATIONS", 0)
    model = configuration("bigbird", max_position_embeddings=4096)
    run = partial(exact, corpus_path, model, batch_size=1, validation_fraction=0)
    assert run("run", steps=5)["kernels"] == []
    assert run("run", steps=30)["kernels"] == [BLOCKWISE]
    assert run("long", steps=1, seq_len=4096)["kernels"] == [BLOCKWISE]


def test_a_machine_without_a_compiler_trains_and_so_does_one_that_has_lost_it(
    run, monkeypatch, capsys
):
    def no_compiler(graph, inputs):
        raise OSError("Failed to find C compiler")

    monkeypatch.setattr(autotuner, "_SECONDS_FOR_COMPILING", 0)
    kernels = [BLOCKWISE, COMPILED]
    with mock.patch.object(switching, "compile_function", lambda function: function):
        with_kernels(kernels, partial(until, 3, partial(run, "begun")))
    assert (
        json.loads(Path("begun/corpusmill-run.json").read_text())["choices"]["kernels"] == kernels
    )
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=no_compiler))
    for name in ("begun", "new"):
        assert with_kernels(kernels, partial(run, name))["kernels"] == [BLOCKWISE]
        assert "compiled failed on this machine" in capsys.readouterr().err


@pytest.mark.ranks
def test_several_ranks_with_kernels_give_the_run_of_one_without(corpus_path):
    kernels = [PIECEWISE, FUSED_LOSS]
    run = partial(
        exact, corpus_path, configuration("qwen3", num_hidden_layers=4, **LLAMA_LIKE), steps=4
    )
    gpt2 = partial(exact, corpus_path, configuration("gpt2"), steps=4)
    ddp = partial(run, parallel="ddp")
    calls = {
        "fsdp": partial(with_kernels, kernels, partial(run, "fsdp", parallel="fsdp")),
        "tensor": partial(with_kernels, kernels[:1], partial(gpt2, "tensor", parallel="tensor")),
        "overlapped": partial(overlapping, partial(ddp, "overlapped")),
        "short": partial(
            overlapping, partial(ranks.short_of_memory, partial(ddp, "short", micro_batch_size=3))
        ),
        "half": partial(gathering_in_half, partial(run, "half", parallel="fsdp", precision="bf16")),
        "uneven": partial(wrong_on_rank_1, partial(with_kernels, kernels, partial(ddp, "uneven"))),
    }
    with Job(*calls.values()) as job:
        run("alone"), gpt2("gpt2")
        results = dict(zip(calls, job.results(), strict=True))
    for name, used in {"fsdp": kernels, "tensor": kernels[:1], "uneven": kernels[1:]}.items():
        assert [result["kernels"] for result in results[name]] == [used, used]
    assert results["short"][0]["micro_batch_size"] == 1
    for name in calls:
        for figure in ("loss", "grad_norm"):
            found, expected = (
                [line[figure] for line in metrics(each)]
                for each in (name, "gpt2" if name == "tensor" else "alone")
            )
            assert found == pytest.approx(expected, rel=0.02 if name == "half" else 1e-4), name


@pytest.mark.medium
def test_doctor_reports_each_check_and_the_speed(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_TIMED_SECONDS", 0.01)
    monkeypatch.setattr("corpusmill._device.devices.matrix_rate", lambda *args, **kwargs: 1e12)
    monkeypatch.setitem(attention.ATTENTIONS, BLOCKWISE, leaking)
    arguments = "doctor --model longformer --size tiny --precision fp32 --json"
    app.main(arguments.split(), standalone_mode=False)
    out, text = capsys.readouterr()
    result = json.loads(out)
    outcomes = {check["name"]: check["outcome"] for check in result["checks"]}
    assert (outcomes[BLOCKWISE], outcomes["flash-attention"]) == ("wrong", "not tried")
    # A token takes 6 operations for each weight of the layers, 30% of the output matrix, and more.
    least = 6 * (2 * 12 * 128**2 + 0.3 * 8192 * 128)
    assert 1 < result["share_of_matrix_rate"] * 1e12 / result["tokens_per_second"] / least < 1.1
    assert all(part in text for part in ("torch 2.", f"{BLOCKWISE}  wrong: the", "tokens/s"))
    assert os.getcwd() not in text
    assert not os.listdir()
