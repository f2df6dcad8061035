"""--device xla, on XLA's CPU back end. run.sh makes the environment that these need."""

import importlib
import os
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from ranks import configuration, exact, until
from support import cli, refusal
from training import FAMILIES, metrics, weights

from corpusmill._train.step import Trainer

pytestmark = pytest.mark.medium

os.environ |= {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
counters = importlib.import_module("torch_xla.debug.metrics")
importlib.import_module("torch_xla").device()  # It must come before any run on the CPU.


def losses(run, name="loss"):
    return [line[name] for line in metrics(run) if name in line]


@pytest.fixture
def watched(monkeypatch):
    """Record how often XLA had compiled, and been waited for, when each step began."""
    seen, real = {}, Trainer.step

    def count(name):
        return (counters.metric_data(name) or [0])[0]

    def step(self, batch, number, *rest):
        seen[number] = count("CompileTime"), count("TransferFromDeviceTime")
        return real(self, batch, number, *rest)

    counters.clear_all()
    monkeypatch.setattr(Trainer, "step", step)
    return seen


@pytest.mark.parametrize("family", FAMILIES)
def test_it_compiles_only_at_first_and_gives_the_cpus_losses(corpus_path, family, watched):
    config = configuration(family, tie_word_embeddings=True)
    # The last pass of a step and of validation lack a row, and the rows' targets vary.
    options = {"steps": 14, "eval_every": 3, "checkpoint_every": 3, "warmup_steps": 6}
    run = partial(exact, corpus_path, config, packing="best-fit", batch_size=3, **options)
    run("cpu")
    assert run("xla", device="xla")["device"] == "xla"
    assert 0 < watched[4][0] == watched[14][0]
    if family != "longformer":  # In each pass, that one asks whether any token is global.
        assert watched[6][1] - watched[4][1] == 2
        assert not [name for name in counters.counter_names() if name.startswith("aten::")]
    for name in ("loss", "val_loss", "grad_norm"):
        assert losses("xla", name) == pytest.approx(losses("cpu", name), abs=1e-4)
    auto = transformers.AutoModelForCausalLM
    auto = auto if family in ("gpt2", "llama") else transformers.AutoModelForMaskedLM
    ours, expected = (auto.from_pretrained(f"{out}/model") for out in ("xla", "cpu"))
    assert ours.get_output_embeddings().weight is ours.get_input_embeddings().weight
    torch.testing.assert_close(ours.state_dict(), expected.state_dict(), rtol=0, atol=2e-4)


def test_whole_words_beyond_the_heads_room_take_a_pass_of_the_same_shape(corpus_path, watched):
    config = configuration("bert")
    options = {"whole_word_masking": True, "micro_batch_size": 1, "batch_size": 3}
    run = partial(
        exact, corpus_path, config, validation_fraction=0, mask_probability=0.03, **options
    )
    run("cpu")
    with mock.patch.object(
        Trainer, "forward", autospec=True, side_effect=Trainer.forward
    ) as passes:
        run("xla", device="xla")
    assert passes.call_count > 20 * 3
    assert watched[3][0] == watched[20][0]
    assert losses("xla") == pytest.approx(losses("cpu"), abs=1e-4)


def test_a_run_resumes_exactly_and_moves_to_the_cpu_and_back(corpus_path):
    config = configuration("gpt2")
    run = partial(exact, corpus_path, config, steps=9, checkpoint_every=3, validation_fraction=0)
    noisy = partial(run, device="xla", dropout=0.1)
    noisy("unbroken")
    until(4, partial(noisy, "run"))
    noisy("run")
    assert weights() == weights("unbroken")

    run("cpu")
    until(3, partial(run, "moved", device="xla"))
    assert "Add --device xla" in refusal(run, "moved")
    until(6, partial(run, "moved", device="cpu"))
    run("moved", device="xla")
    assert losses("moved") == pytest.approx(losses("cpu"), abs=1e-4)
    assert losses("run") != pytest.approx(losses("cpu"), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_bf16_recomputing_and_init(corpus_path, family, watched, capsys):
    exact(corpus_path, configuration(family), "first", steps=10)
    run = partial(exact, corpus_path, None, init="first", steps=6, validation_fraction=0)
    run("cpu")
    assert run("xla", device="xla", precision="bf16", device_memory=1)["recompute"]
    assert "XLA runs on the CPU here" in capsys.readouterr().err
    assert watched[3][0] == watched[6][0]
    assert losses("xla") == pytest.approx(losses("cpu"), abs=0.02)
    assert losses("xla", "grad_norm") == pytest.approx(losses("cpu", "grad_norm"), rel=0.05)
    assert "Use bf16" in refusal(run, "half", device="xla", precision="fp16")


def test_without_a_tpu_xla_is_refused_unless_the_cpu_is_asked_for(corpus_path):
    variables = {name: value for name, value in os.environ.items() if name != "PJRT_DEVICE"}
    arguments = ("train", corpus_path, "--model", "gpt2", "--out", "run", "--device", "xla")
    assert "finds no TPU" in cli(*arguments, status=2, env=variables, fresh=True).stderr
