"""The stand-in GPU catches what a real one would punish."""

import pytest
import stand_in_gpu
import torch
from training import train

from corpusmill._model.kernels import attention, switching
from corpusmill._train.autotune import memory
from corpusmill._train.objectives import TokenPrediction

pytestmark = pytest.mark.stand_in_gpu


def plant_in_the_loss(monkeypatch, change):
    real = TokenPrediction.loss
    monkeypatch.setattr(
        TokenPrediction, "loss", lambda *args: {"loss": change(real(*args)["loss"])}
    )


def test_a_planted_tensor_on_the_wrong_device_fails(t4, short_corpus, monkeypatch):
    plant_in_the_loss(monkeypatch, lambda loss: (loss * torch.ones(1)).sum())
    with pytest.raises(Exception, match="Expected all tensors to be on the same device"):
        train(short_corpus, steps=1)


def test_a_planted_wait_in_the_step_fails(t4, short_corpus, monkeypatch):
    plant_in_the_loss(monkeypatch, lambda loss: loss if loss > 0 else -loss)
    with pytest.raises(AssertionError, match=r"waited for the device 2 times.*test_stand_in_gpu"):
        train(short_corpus, steps=1)


def test_a_planted_underestimate_of_memory_fails(t4, short_corpus, monkeypatch):
    monkeypatch.setattr(memory, "_BACKWARD_HEADROOM", 0.25)
    with pytest.raises(AssertionError, match=r"A step took .* and the estimate is"):
        train(short_corpus, steps=1, batch_size=64, validation_fraction=0)


@pytest.mark.parametrize(
    "mixed",
    [
        lambda on, off: on @ off,
        lambda on, off: torch.cat([on, off]),
        lambda on, off: off.add_(on.sum()),
        lambda on, off: off[on.long()],
        lambda on, off: on.gather(0, off.long()),
        lambda on, off: on.index_select(0, off[0].long()),
        lambda on, off: torch.embedding(on, off.long()),
        lambda on, off: on.normal_(generator=torch.Generator()),
        lambda on, off: on.bfloat16() @ on.bfloat16(),
        lambda on, off: on.numpy(),
    ],
)
def test_what_a_t4_refuses(t4, mixed):
    with pytest.raises((RuntimeError, TypeError), match=r"device|bf16"):
        mixed(torch.ones(2, 2, device="cuda"), torch.ones(2, 2))


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: x.tolist(), 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[torch.tensor([0])], 1),
        (lambda x: torch.tensor([1], device="cuda"), 1),
        (lambda x: x[x.long()] * torch.tensor(2), 0),
        (lambda x: torch.ones(2).pin_memory().to("cuda", non_blocking=True), 0),
    ],
)
def test_what_waits(t4, work, waits):
    work(torch.ones(2, device="cuda"))
    assert len(t4.waits) == waits


def test_memory_is_counted_once_for_all_views_and_runs_out(t4):
    t4.limit_memory(10_000)
    t4.reset_peak()
    view = torch.zeros(1024, device="cuda").view(2, -1)[1]
    (view + 1).sum()
    assert (t4.allocated(), t4.peak()) == (4096, 4096 + 2048 + 512)
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(2048, device="cuda")


@pytest.mark.parametrize(
    ("kernel", "change", "complaint"),
    [
        (attention.flash, lambda x, pieces: (x, pieces), "needs sm80"),
        (attention.efficient, lambda x, pieces: (x.bfloat16(), pieces), "no bf16"),
        (attention.efficient, lambda x, pieces: (x[:, :, 2:6], pieces), "aligned"),
        (attention.efficient, lambda x, pieces: (x, pieces._replace(longest=4)), "longer than"),
        (attention.efficient, lambda x, p: (x, p._replace(offsets=p.offsets.long())), "int32"),
        (attention.efficient, lambda x, p: (x, p._replace(offsets=p.offsets.cpu())), "the device"),
    ],
)
def test_the_attention_operators_refuse_what_the_real_ones_do(t4, kernel, change, complaint):
    offsets = torch.tensor([0, 3, 8], dtype=torch.int32)
    sound = torch.ones(8, 2, 8).cuda().half(), attention.Pieces(None, offsets.cuda(), offsets, 8)
    tokens, pieces = change(*sound)
    with pytest.raises(AssertionError, match=complaint):
        kernel(tokens, tokens, tokens, pieces, attention.Pattern(True, None, None, 0))


def test_it_leaves_nothing_behind(short_corpus):
    real = switching.compile_function
    with stand_in_gpu.watched(stand_in_gpu.T4):
        assert train(short_corpus, steps=1)["device"] == "cuda"
    assert torch.accelerator.current_accelerator() is None
    assert switching.compile_function is real
    assert train(short_corpus, out="after", steps=1)["device"] == "cpu"
