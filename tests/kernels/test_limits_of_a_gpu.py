"""What a run does about a GPU's kernels, its memory and fp16's range, on the stand-in."""

import gc
import math
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from kernel_models import LLAMA_LIKE, assert_equal, batch_for, distance, ours, small_model, stock
from ranks import configuration, until
from safetensors.torch import load_file, save_file
from support import prepare, prose, refusal, sentences, write_jsonl
from training import FAMILIES, checkpoints, losses, metrics, train, weights

import corpusmill
from corpusmill._device import devices
from corpusmill._model.kernels import attention
from corpusmill._model.kernels.attention import BLOCKWISE, EFFICIENT, FLASH
from corpusmill._model.kernels.switching import COMPILED, FUSED_LOSS
from corpusmill._run.checkpoint_files import CheckpointReader
from corpusmill._train import budget, doctor
from corpusmill._train.autotune import build
from corpusmill._train.autotune.trials import trial_rows
from corpusmill._train.step import Trainer

pytestmark = pytest.mark.stand_in_gpu


# Attention


@pytest.mark.parametrize("family", [*FAMILIES, "mistral"])
def test_what_the_cuda_kernels_are_asked_for_is_the_stock_attention(gpu, family):
    model = small_model(family, **LLAMA_LIKE if family == "mistral" else {})
    batch = batch_for(model, 4, 200)
    expected = {name: x.cuda() for name, x in stock(model, batch).items()}
    model.cuda()
    if gpu.is_sm80_or_later and family != "bigbird":
        assert distance(ours(model, batch, FLASH, precision="fp16"), expected) < 0.01
    else:
        kernel = BLOCKWISE if family in ("longformer", "bigbird") else EFFICIENT
        assert_equal(ours(model, batch, kernel), expected)


def attend_and_differentiate(kernel, positions, device):
    numbers, offsets = attention.find_pieces(positions, torch.ones_like(positions))
    pieces = attention.Pieces(numbers.to(device), offsets.to(device), offsets, positions.shape[1])
    drawn = torch.randn(4, positions.numel(), 1, 64, generator=torch.Generator().manual_seed(0))
    *inputs, grad = (x.to(device).requires_grad_() for x in drawn)
    attended = kernel(*inputs, pieces, attention.Pattern(True, None, None, 0))
    return [x.cpu() for x in torch.autograd.grad(attended, inputs, grad)]


def test_many_short_pieces_beside_a_long_one_need_no_large_workspace(t4):
    """Taken at once, these 129 pieces would need 43 copies of the queries."""
    positions = torch.stack([torch.arange(512) % 8, torch.arange(512), torch.arange(512) % 8])
    t4.reset_peak()
    found = attend_and_differentiate(attention.efficient, positions, "cuda")
    assert t4.peak() < 16 * found[0].nbytes
    assert_equal(found, attend_and_differentiate(attention.piecewise, positions, "cpu"))


@pytest.mark.parametrize("length", [128, 512, 1024])
def test_a_trial_has_enough_pieces_to_check_their_groups(length):
    rows = trial_rows(small_model("gpt2").config, 16, length, 1)
    offsets = attention.find_pieces(rows["position_ids"], rows["attention_mask"])[1]
    assert len(offsets) - 1 > 16 * attention._WORKSPACE_COPIES


# Memory

# With a width as large as the rows are long, a row's activations have the shapes of weights.
SQUARE = {"hidden_size": 64, "intermediate_size": 256, "n_inner": 256, "num_hidden_layers": 4}
NARROW = {"hidden_size": 16, "intermediate_size": 16, "n_inner": 16, "head_dim": 16}


def fill(corpus, family, shape, **options):
    model = configuration(family, num_attention_heads=1, max_position_embeddings=64, **shape)
    usual = {"size": None, "seq_len": 64, "batch_size": 128, "steps": 1, "validation_fraction": 0}
    return train(corpus, model, dropout=0, **usual | options)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_activations_with_a_weights_shape_are_counted(t4, short_corpus, family, monkeypatch):
    found, real = [], build.estimate_memory
    monkeypatch.setattr(build, "estimate_memory", lambda *a: found.append(real(*a)) or found[-1])
    for length in (64, 63):
        fill(short_corpus, family, SQUARE, out=str(length), seq_len=length, batch_size=1)
    assert found[0].per_row / found[1].per_row == pytest.approx(64 / 63, rel=0.03)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_batch_that_fills_the_memory_does_not_overrun_it(t4, bpe, family):
    """Its rows hold many short texts."""
    corpus = prepare(write_jsonl("short.jsonl", [text[:12] for text in sentences(2000)]), bpe)
    t4.limit_memory(60_000_000)
    result = fill(corpus, family, SQUARE, steps=2)
    assert (t4.steps, result["kernels"][0]) == (2, EFFICIENT)
    assert result["micro_batch_size"] < 128
    assert t4.peak() > 20_000_000  # The headroom takes a third, and an even split up to a half.


@pytest.mark.parametrize(
    ("family", "kernels"),
    [("gpt2", "auto"), ("gpt2", "reference"), ("gemma2", "auto"), ("bloom", "auto")],
)
def test_the_estimate_holds_where_the_logits_take_most_memory(gpu, short_corpus, family, kernels):
    fill(short_corpus, family, NARROW | {"num_key_value_heads": 1}, kernels=kernels, batch_size=80)
    assert gpu.steps == 1


def test_lora_gets_kernels_for_a_model_that_fits_only_in_half_precision(
    t4, short_corpus, bpe, monkeypatch
):
    monkeypatch.setattr("corpusmill._model.forward._GPU_SLICE", 64)
    shape = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 12}
    small_model("llama", vocab_size=600, initializer_range=0.02, **shape).save_pretrained("base")
    shutil.copytree(bpe, "base", dirs_exist_ok=True)
    t4.limit_memory(Path("base/model.safetensors").stat().st_size * 2)
    options = {"seq_len": 16, "batch_size": 2, "steps": 6, "validation_fraction": 0, "quiet": True}
    result = corpusmill.train(short_corpus, out="run", init="base", lora=2, **options)
    assert (result["precision"], result["kernels"]) == ("fp16", [EFFICIENT, FUSED_LOSS, COMPILED])


def test_a_run_goes_on_when_another_program_takes_memory(t4, short_corpus):
    def take_memory(line):
        if line["step"] == 2:
            t4.limit_memory(t4.peak() * 2 // 3)

    options = {"steps": 4, "batch_size": 16, "validation_fraction": 0}
    train(short_corpus, out="roomy", **options)
    assert train(short_corpus, callback=take_memory, **options)["micro_batch_size"] < 16
    assert [x[1] for x in losses()] == pytest.approx([x[1] for x in losses("roomy")], rel=1e-3)


def test_a_size_that_does_not_fit_leaves_the_memory_to_the_next(t4, short_corpus, monkeypatch):
    held, real = [], budget._measure

    def measure(*args):
        gc.collect()
        held.append(t4.allocated())
        return real(*args)

    monkeypatch.setattr(budget, "_measure", measure)
    monkeypatch.setattr(budget, "rough_size", lambda *args: budget.LADDER[1])
    monkeypatch.setattr(budget, "LADDER", budget.LADDER[:3])
    t4.limit_memory(14_000_000)
    train(short_corpus, size=None, budget="1m", dry_run=True, kernels="reference")
    assert len(held) > 1
    assert not any(held)


# Overflows


@pytest.fixture
def overflowing(monkeypatch):
    """The forward passes of the steps that are put into this set overflow, if they are in fp16."""
    steps, real = set(), Trainer.accumulate_gradients

    def accumulate(trainer, batch, step, *rest):
        factor = 1e30 if step in steps and trainer.precision == "fp16" else 1
        layer = trainer.model.transformer.h[0].mlp.c_fc
        with layer.register_forward_hook(lambda module, inputs, output: output * factor):
            return real(trainer, batch, step, *rest)

    monkeypatch.setattr(Trainer, "accumulate_gradients", accumulate)
    return steps


def test_a_forward_pass_that_overflows_is_a_skipped_step(t4, short_corpus, overflowing):
    overflowing |= {3, 5}
    run = partial(train, short_corpus, steps=6, checkpoint_every=2)
    result = run(out="unbroken")
    assert (result["precision"], result["skipped_steps"]) == ("fp16", 2)
    until(2, run)
    run()
    assert (losses(), weights()) == (losses("unbroken"), weights("unbroken"))
    assert losses()[2][1] == losses()[1][1]
    # Halved each time, the scale would in the end be too small to learn with.
    assert CheckpointReader(checkpoints()[-1]).header.scaler["scale"] == 2**16
    assert all(x.isfinite().all() for x in load_file("run/model/model.safetensors").values())


def test_a_run_that_keeps_overflowing_goes_on_in_fp32(t4, short_corpus, overflowing, capsys):
    overflowing |= set(range(4, 99))
    run = partial(train, short_corpus, steps=14, batch_size=1, checkpoint_every=10, quiet=False)
    assert "10 steps in a row, up to step 13" in refusal(run, out="told", precision="fp16")
    result = run()
    assert "so the run goes on in fp32" in capsys.readouterr().err
    assert (result["precision"], result["skipped_steps"]) == ("fp32", 7)
    assert [line["step"] for line in metrics()] == list(range(1, 15))
    assert run(steps=16)["precision"] == "fp32"


@pytest.mark.parametrize("start", ["init", "lora", "dpo", "finetune"])
def test_weights_that_do_not_suit_fp16_are_trained_in_fp32(t4, short_corpus, bpe, start):
    base = train(short_corpus, out="base", steps=1, device="cpu")["model"]
    tensors = load_file(file := Path(base, "model.safetensors"))
    tensors["transformer.h.0.mlp.c_fc.bias"][0] = 1e5  # The most that fp16 holds is 65,504.
    save_file(tensors, file, {"format": "pt"})
    options = {"out": "run", "batch_size": 4, "quiet": True}
    if start == "finetune":
        rows = [{"text": text, "label": "ab"[n % 2]} for n, text in enumerate(sentences(16))]
        corpusmill.finetune(base, write_jsonl("a.jsonl", rows), "classify", epochs=1, **options)
    else:
        pairs = [{"prompt": text[:40], "chosen": " a", "rejected": " b"} for text in sentences(16)]
        corpus = prepare(pairs, bpe) if start == "dpo" else short_corpus
        lora = 2 if start == "lora" else None
        result = corpusmill.train(corpus, init=base, lora=lora, steps=2, **options)
        assert result["precision"] == "fp32"
    assert all(math.isfinite(line["loss"] + line["grad_norm"]) for line in metrics())


def test_an_overflow_on_the_validation_rows_does_not_end_the_run(t4, short_corpus, monkeypatch):
    real = Trainer.forward

    def forward(trainer, *args):
        factor = 1 if trainer.model.training else math.nan
        return {name: factor * value for name, value in real(trainer, *args).items()}

    monkeypatch.setattr(Trainer, "forward", forward)
    run = partial(train, short_corpus, steps=4, eval_every=2, checkpoint_every=2, quiet=False)
    until(2, run)
    assert run()["model"]


# The process


def test_a_kernel_that_spoils_the_gpu_is_named_and_left_out_for_every_size(t4, monkeypatch):
    def spoil(*args):
        monkeypatch.setattr(devices, "wait", spoil)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    wait = devices.wait
    monkeypatch.setitem(attention.ATTENTIONS, EFFICIENT, spoil)
    options = {"budget": "1m", "vocab_size": 300, "seq_len": 48, "batch_size": 4, "workers": 1}
    options |= {"callback": lambda line: False, "quiet": True}
    text = write_jsonl("in.jsonl", prose()[:40])
    pretrain = partial(corpusmill.pretrain, text, "gpt2", "run", **options)
    assert f"The trial of {EFFICIENT} has left cuda:0 unusable" in refusal(pretrain)
    monkeypatch.setattr(devices, "wait", wait)  # A new process has a sound GPU.
    assert pretrain()["kernels"] == [FUSED_LOSS, COMPILED]
    assert train("run/corpus", "llama", "other", steps=1)["kernels"] == [FUSED_LOSS, COMPILED]


def test_the_callers_generators_are_left_as_they_were(t4, short_corpus, monkeypatch):
    monkeypatch.setattr(doctor, "_TIMED_SECONDS", 0.001)
    model = configuration("llama", vocab_size=50, hidden_size=16, num_attention_heads=1)
    draws = []
    for call in (
        lambda: None,
        partial(train, short_corpus, steps=1, dropout=0.1),
        partial(train, short_corpus, out="on-cpu", steps=1, device="cpu"),
        partial(corpusmill.export, "run/checkpoints/step-00000001", "hf", "early", quiet=True),
        partial(corpusmill.doctor, model=model, seq_len=32, quiet=True),
    ):
        torch.manual_seed(1)
        call()
        draws.append((torch.rand(1, device="cuda").item(), torch.rand(1).item()))
    assert len(set(draws)) == 1
