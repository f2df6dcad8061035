"""What only a GPU can show. `make gpu` runs this, and with DEVICE=cpu tries the tests."""

import signal
from functools import partial

import pytest
import torch
import transformers
from kernel_models import LLAMA_LIKE, batch_for, distance, ours, small_model, stock
from real_gpu import DEVICE, IS_CPU, MARKS
from support import start, wait_for
from training import FAMILIES, checkpoints, metrics, steps_logged, train

from corpusmill._model.kernels.attention import BLOCKWISE, EFFICIENT, FLASH, PIECEWISE
from corpusmill._model.kernels.switching import COMPILED, FUSED_LOSS
from corpusmill._train.autotune import autotuner, trials
from corpusmill._train.step import Trainer

pytestmark = MARKS


def attention_for(family, precision):
    if family == "bigbird" or (family == "longformer" and (IS_CPU or precision == "fp16")):
        return BLOCKWISE
    return PIECEWISE if IS_CPU else FLASH if precision == "bf16" else EFFICIENT


@pytest.mark.parametrize("family", [*FAMILIES, "mistral"])
def test_the_kernels_give_the_stock_gradient(family, precision):
    model = small_model(family, **LLAMA_LIKE if family == "mistral" else {}).to(DEVICE)
    for length in (192, 301):  # At the first, cuDNN gives NaN gradients under a mask.
        batch = batch_for(model, 4, length)
        expected = stock(model, batch)
        for kernels in ((), (attention_for(family, precision), FUSED_LOSS)):
            assert distance(ours(model, batch, *kernels, precision=precision), expected) < 0.05


@pytest.fixture
def every_kernel(monkeypatch):
    """Have a short run try what a long one would, and use all that is right."""
    real = autotuner.Autotuner._why_not

    def why_not(self, name, precision):
        on_a_cpu = {FUSED_LOSS: "", COMPILED: "", PIECEWISE: "it does not compile"}
        return on_a_cpu[name] if IS_CPU and name in on_a_cpu else real(self, name, precision)

    def race(name, error, old, new, is_expected):
        return trials.Verdict(name, "quicker" if is_expected else "no quicker", "", error, 1, 1)

    monkeypatch.setattr(autotuner.Autotuner, "_why_not", why_not)
    monkeypatch.setattr(autotuner.Autotuner, "has_trials", lambda self: True)
    monkeypatch.setattr(autotuner, "_SECONDS_FOR_COMPILING", 0)
    monkeypatch.setattr(trials, "_race", race)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_compiled_run_is_the_reference_run_and_never_waits(
    corpus_path, family, precision, every_kernel, monkeypatch, capsys
):
    steps = 4 if IS_CPU else 50
    run = partial(train, corpus_path, family, steps=steps, device=DEVICE, batch_size=3, lr=1e-3)
    run = partial(run, size="tiny")
    run("reference", precision="fp32", kernels="reference")
    real = Trainer.start_step

    def without_waiting_or_compiling(self, batch, step, *rest):
        if step <= 2:  # The optimizers' state and the loss scale come into being.
            return real(self, batch, step, *rest)
        with torch.compiler.set_stance("fail_on_recompile"):
            if IS_CPU:
                return real(self, batch, step, *rest)
            torch.cuda.set_sync_debug_mode("error")
            try:
                return real(self, batch, step, *rest)
            finally:
                torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "start_step", without_waiting_or_compiling)
    result = run("run", precision=precision, micro_batch_size=2)
    assert "on this machine" not in capsys.readouterr().err
    assert {FUSED_LOSS, COMPILED} <= set(result["kernels"])
    assert IS_CPU or attention_for(family, precision) in result["kernels"]
    found, expected = ([line["loss"] for line in metrics(name)] for name in ("run", "reference"))
    assert found == pytest.approx(expected, abs=0.1)
    assert result["skipped_steps"] < 4
    assert transformers.AutoModel.from_pretrained("run/model").dtype == torch.float32


def test_survival_of_a_kill(corpus_path):
    options = {"steps": 300, "checkpoint_every": 20, "device": DEVICE, "dropout": 0.1}
    options |= {"size": "tiny"}
    unbroken = train(corpus_path, out="unbroken", **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--model=gpt2", "--seq-len=48", "--batch-size=4", "--out=run"]
    process = start("train", corpus_path, *flags)
    wait_for(lambda: steps_logged() > 50, lambda: process.poll() is None)
    process.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    assert checkpoints()
    resumed = train(corpus_path, **options)
    assert [line["step"] for line in metrics()] == list(range(1, 301))
    assert resumed["kernels"] == unbroken["kernels"]
    assert resumed["val_loss"] == pytest.approx(unbroken["val_loss"], abs=0.05)


def test_survival_of_running_out_of_memory(corpus_path, monkeypatch, capsys):
    """From the third step on, the process may hold only a part of what it has needed."""
    real_step, real_forward, steps = Trainer.step, Trainer.forward, []

    def step(self, batch, number, *rest):
        steps.append(number)
        if number == 2 and not IS_CPU:
            torch.cuda.reset_peak_memory_stats()
        if number == 3 and not IS_CPU:
            total = torch.cuda.get_device_properties().total_memory
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(
                0.7 * torch.cuda.max_memory_allocated() / total
            )
        return real_step(self, batch, number, *rest)

    def forward(self, batch, *rest):
        if IS_CPU and len(steps) >= 3 and len(batch["labels"]) > 2:  # A CPU never says so itself.
            raise torch.OutOfMemoryError
        return real_forward(self, batch, *rest)

    options = {"size": "tiny", "batch_size": 4} if IS_CPU else {"size": "small", "batch_size": 64}
    run = partial(train, corpus_path, steps=6, seq_len=512, device=DEVICE, quiet=False, **options)
    roomy = run(out="roomy")
    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(Trainer, "forward", forward)
    try:
        tight = run(out="tight")
    finally:
        if not IS_CPU:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory; going on" in capsys.readouterr().err
    assert tight["micro_batch_size"] < roomy["micro_batch_size"]
    assert tight["loss"] == pytest.approx(roomy["loss"], abs=0.05)
