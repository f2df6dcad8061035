import os
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from support import refusal, write_jsonl
from training import losses, metrics, train

from corpusmill._train import devices, setup
from corpusmill._train.run import Execution
from corpusmill._train.step import Trainer


def test_less_memory_means_smaller_micro_batches_then_recomputing_then_a_refusal(little):
    options = {"seq_len": 512, "dry_run": True, "size": "small", "batch_size": 4}
    options["recipe"] = "classic"  # AdamW alone keeps the 8 bytes a weight that are counted below.
    needs = []
    real = setup.estimate_memory
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(setup, "estimate_memory", lambda *a: needs.append(real(*a)) or needs[0])
        assert "Choose a smaller --size" in refusal(train, little, device_memory="100MB", **options)
    [found], cpu = needs, torch.device("cpu")
    assert found.fixed > 16 * 19_000_000
    assert found.per_recomputed_row < found.per_row / 2
    for free, choice in (
        (found.total(9, False), (4, False)),
        (found.total(3, False), (2, False)),
        (found.total(1, False), (1, False)),
        (found.total(1, True), (1, True)),
    ):
        assert setup.choose_micro_batch(found, free, 4, 512, cpu, True) == choice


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
    assert train(little, steps=8)["micro_batch_size"] == 1  # The choice was saved.


@pytest.mark.parametrize(
    ("capability", "saved", "chosen"),
    [
        ((7, 5), None, "fp16"),
        ((8, 0), None, "bf16"),
        ((8, 0), ("cuda", "fp16"), "fp16"),
        ((7, 5), ("cuda", "bf16"), "fp16"),
        ((7, 5), ("cpu", "fp32"), "fp16"),
    ],
)
def test_precision_suits_the_gpu(monkeypatch, capability, saved, chosen):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    saved = saved and Execution(*saved, 1, False)
    assert devices.choose_precision("auto", torch.device("cuda"), saved) == chosen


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
