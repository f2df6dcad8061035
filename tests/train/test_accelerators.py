"""What can be shown of TPUs and Gaudi without their runtimes. tests/xla has the real XLA."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from ranks import configuration, exact
from support import refusal
from training import FAMILIES, metrics, train

from corpusmill._device import accelerators, devices
from corpusmill._parallel.ranks import Ranks
from corpusmill._train.step import Trainer


@pytest.mark.parametrize(
    ("device", "runtime"), [("xla", "torch_xla"), ("hpu", "habana_frameworks")]
)
def test_a_missing_runtime_is_named(little, monkeypatch, device, runtime):
    monkeypatch.setitem(sys.modules, runtime, None)
    assert f"--device {device} needs {runtime}, which does not" in refusal(
        train, little, device=device
    )


@pytest.mark.medium
@pytest.mark.parametrize("family", FAMILIES)
def test_passes_of_one_shape_give_the_usual_run(short_corpus, family, monkeypatch):
    """The CPU is made to pass for a device that compiles."""
    options = {"steps": 6, "whole_word_masking": True, "mask_probability": 0.03}
    options |= {"micro_batch_size": 1 if family == "bert" else 2, "packing": "best-fit"}
    exact(short_corpus, configuration(family), "usual", **options)
    shapes, spills, real = [], [], Trainer.forward

    def watched(trainer, batch, *rest):
        shapes.append({name: tensor.shape for name, tensor in batch.items()})
        spills.append((batch["labels"] >= 0).sum() > len(batch["target_indices"]))
        return real(trainer, batch, *rest)

    monkeypatch.setattr(Trainer, "forward", watched)
    monkeypatch.setattr(accelerators, "needs_static_shapes", lambda device: True)
    monkeypatch.setattr(accelerators, "free_memory", lambda device: 1 << 30)
    adam = sys.modules["torch.optim.adam"]
    monkeypatch.setattr(adam, "_get_capturable_supported_devices", lambda **_: ["cpu"])
    exact(short_corpus, configuration(family), "fixed", **options)
    assert any(spills) or family != "bert"
    assert all(shape == shapes[0] for shape in shapes)
    assert (shapes[0]["target_indices"].numel() < 8) == (family not in ("gpt2", "llama"))
    for usual, fixed in zip(metrics("usual"), metrics("fixed"), strict=True):
        for timed in ("tokens_per_second", "time"):
            del usual[timed], fixed[timed]
        assert fixed == pytest.approx(usual, abs=1e-4)


def test_xlas_shortage_of_memory_is_told_plainly(little, monkeypatch):
    short = RuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm.")
    monkeypatch.setattr(Trainer, "forward", mock.Mock(side_effect=short))
    assert "with a lower --micro-batch-size goes on" in refusal(train, little)


def test_the_calls_to_gaudis_runtime(monkeypatch):
    core, seed = SimpleNamespace(mark_step=mock.Mock()), mock.Mock()
    hpu = SimpleNamespace(is_available=lambda: False, mem_get_info=lambda: (1000, 4000))
    hpu.manual_seed_all = seed
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch.core", core)
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch.hpu", hpu)
    assert "finds no Gaudi" in refusal(devices.choose_device, "hpu", Ranks())
    hpu.is_available = lambda: True
    device = devices.choose_device("hpu", Ranks())
    assert device == torch.device("hpu")
    assert devices.likely_precision(device) == "bf16"
    assert devices.free_memory(device, None) == 900
    strategy = accelerators.CompilingDevice(Ranks(), device)
    strategy.run_pending()
    strategy.seed(2**64 - 1)
    core.mark_step.assert_called_once_with()
    seed.assert_called_once_with(2**32 - 1)
