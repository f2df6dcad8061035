import os
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from support import refusal, write_jsonl
from training import losses, metrics, train

from corpusmill._device import devices
from corpusmill._train import micro_batches
from corpusmill._train.autotune import build, memory
from corpusmill._train.step import Trainer


def test_less_memory_means_smaller_micro_batches_then_recomputing_then_a_refusal(little):
    options = {"seq_len": 512, "dry_run": True, "size": "small", "batch_size": 4}
    options["recipe"] = "classic"  # AdamW alone keeps the 8 bytes a weight that are counted below.
    needs = []
    real = build.estimate_memory
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "estimate_memory", lambda *a: needs.append(real(*a)) or needs[0])
        assert "Choose a smaller --size" in refusal(train, little, device_memory="100MB", **options)
    [found], cpu = needs, torch.device("cpu")
    assert found.fixed > 16 * 19_000_000
    assert found.per_checkpointed_row < found.per_row / 2
    for free, choice in (
        (found.total(9, False), (4, False)),
        (found.total(3, False), (2, False)),
        (found.total(1, False), (1, False)),
        (found.total(1, True), (1, True)),
    ):
        assert memory.choose_micro_batch(found, free, 4, 512, cpu, True) == choice


@pytest.mark.medium
def test_running_out_of_memory_in_a_step_shrinks_it_and_loses_nothing(little, monkeypatch):
    train(little, out="roomy", steps=4, precision="fp32")
    real = Trainer.forward

    def tight(trainer, batch, *rest):
        if len(batch["labels"]) > 1 or not trainer.model.transformer.h[0].gradient_checkpointing:
            raise torch.OutOfMemoryError
        return real(trainer, batch, *rest)

    monkeypatch.setattr(Trainer, "forward", tight)
    result = train(little, steps=4, precision="fp32")
    assert (result["micro_batch_size"], result["recompute"]) == (1, True)
    assert [x[1] for x in losses()] == pytest.approx([x[1] for x in losses("roomy")], rel=1e-4)
    monkeypatch.setattr(Trainer, "forward", real)
    assert train(little, steps=8)["micro_batch_size"] == 4  # The shortage is not held against it.


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 9.01 GB)",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_a_passing_shortage_of_any_library_shrinks_the_micro_batch_for_a_while(
    little, monkeypatch, message
):
    sizes, real = [], Trainer.forward

    def short_once(trainer, batch, *rest):
        sizes.append(len(batch["labels"]))
        if len(sizes) == 2:
            raise RuntimeError(message)
        return real(trainer, batch, *rest)

    monkeypatch.setattr(Trainer, "forward", short_once)
    monkeypatch.setattr(micro_batches, "_STEPS_UNTIL_GROWING", 2)
    train(little, steps=4, validation_fraction=0)
    assert sizes == [4, 4, 2, 2, 2, 2, 4]


@pytest.mark.parametrize(("capability", "chosen"), [((7, 5), "fp16"), ((8, 0), "bf16")])
def test_precision_suits_the_gpu(monkeypatch, capability, chosen):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert devices.likely_precision(torch.device("cuda")) == chosen


def test_a_run_keeps_its_choices_on_its_machine_and_makes_new_ones_elsewhere(little, monkeypatch):
    def choices(**options):
        result = train(little, **options)
        return result["precision"], result["micro_batch_size"]

    assert choices(steps=1, precision="bf16", micro_batch_size=1) == ("bf16", 1)
    assert choices(steps=5) == ("bf16", 1)
    monkeypatch.setattr(devices, "name_of", lambda device: "another processor")
    assert choices(steps=10) == ("fp32", 4)


@pytest.mark.medium
def test_a_dry_run_measures_and_writes_nothing(little, capsys):
    result = train(little, steps=100, dry_run=True, quiet=False)
    said = capsys.readouterr().err
    assert not Path("run").exists()
    assert all(word in said for word in ("parameters", "Memory:", "Disk:", "Time:"))
    assert result["seconds"] > 0
    real = train(little, steps=5, checkpoint_every=1)
    assert real["parameters"] == result["parameters"]
    used = sum(path.stat().st_size for path in Path("run").rglob("*") if path.is_file())
    assert result["disk"] / 2 < used < result["disk"]


def test_the_plot_and_tensorboard_show_the_metrics(corpus_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(corpus_path, steps=6, eval_every=3, tensorboard=True)
    events = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([x["loss"] for x in metrics()])
    curves = ElementTree.parse("run/loss.svg").findall("{*}polyline")
    assert [len(curve.get("points").split()) for curve in curves] == [6, 3]


def test_training_needs_no_links_locks_or_memory_maps(little, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError("not supported")

    train(little, steps=2)
    for name in ("os.link", "os.symlink", "fcntl.flock", "mmap.mmap", "safetensors.safe_open"):
        monkeypatch.setattr(name, refuse)
    assert train(little, steps=4)["step"] == 4


def test_mistakes(little):
    write_jsonl("mine/notes.jsonl", ["a"])
    assert "holds other files" in refusal(train, little, out="mine")
    assert "--model is needed" in refusal(train, little, None)
    assert "--out is needed" in refusal(train, little, out=None)
    assert "Write it like" in refusal(train, little, checkpoint_every="often")
    assert "--device cannot be gpu" in refusal(train, little, device="gpu")
    assert "--device cuda:99 is not there" in refusal(train, little, device="cuda:99")
    assert "Did you mean seq_len?" in refusal(train, little, seqlen=3)
    assert os.listdir("mine") == ["notes.jsonl"]
