"""What a CPU can show of the path meant for CUDA. tests/gpu has the rest."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import pytest
import torch
from kernel_models import LLAMA_LIKE, assert_equal, batch_for, ours, small_model, stock
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training import FAMILIES

from corpusmill._base.console import SilentConsole
from corpusmill._model.families import family_of
from corpusmill._model.kernels import switching
from corpusmill._model.kernels.attention import BLOCKWISE, EFFICIENT, FLASH
from corpusmill._model.kernels.switching import COMPILED, FUSED_LOSS
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.shards import move_model
from corpusmill._parallel.strategy import Strategy
from corpusmill._run.folder import Execution
from corpusmill._train.autotune.trials import trial_rows
from corpusmill._train.defaults import usual_parts
from corpusmill._train.micro_batches import MicroBatcher
from corpusmill._train.objectives import loss_of
from corpusmill._train.optimizers import optimizer_of
from corpusmill._train.step import Trainer

LENGTH = 200  # No other size of the models comes near it.
ON_A_T4 = dict.fromkeys(FAMILIES, EFFICIENT) | dict.fromkeys(("longformer", "bigbird"), BLOCKWISE)
ON_SM80 = dict.fromkeys(FAMILIES, FLASH) | {"bigbird": BLOCKWISE}
PATHS = sorted({*ON_A_T4.items(), *ON_SM80.items()})


def tier_of(path):
    """Compiling takes seconds, so each family's other kernel waits for a release."""
    family, kernel = path
    on_a_t4 = family in ("llama", "roberta", "longformer", "bigbird")
    return "medium" if kernel == (ON_A_T4 if on_a_t4 else ON_SM80)[family] else "thorough"


class Watch(TorchDispatchMode):
    """Notes the operations that ask for a value, or that give a matrix of row by row."""

    def __init__(self, device):
        super().__init__()
        self.device, self.waits, self.squares = device, [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith(("_local_scalar", "nonzero")):
            self.waits += [func] * (args[0].device.type == self.device)
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and sum(n >= LENGTH for n in tensor.shape) > 1:
                self.squares.append((func, tensor.shape))
        return result


@pytest.fixture
def trainer_on(monkeypatch):
    adam = sys.modules[torch.optim.AdamW.__mro__[1].__module__]
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda *args: None)

    def build(device, family, kernels, precision="fp32", recompute=False, **changes):
        model, strategy = small_model(family, **changes), Strategy(Ranks())
        move_model(model, torch.device(device))
        switching.use_kernels(model, kernels)
        like = "bert" if family_of(model.config).is_masked else "gpt2"
        _, objective, data, optimizer = usual_parts(like, "tiny", LENGTH)
        execution = Execution(device, precision, 2, recompute, kernels=kernels)
        batcher = MicroBatcher(model, execution, 3, strategy, SilentConsole())
        return Trainer(model, loss_of(objective, data), optimizer_of(optimizer), strategy, batcher)

    return build


@pytest.mark.parametrize(("family", "kernel"), PATHS)
def test_a_step_asks_for_no_value_and_builds_no_square_matrix(trainer_on, family, kernel):
    """A tensor on `meta` has no values, so asking for one raises."""
    trainer = trainer_on("meta", family, (kernel, FUSED_LOSS))
    with Watch("meta") as watch:
        results = trainer.start_step(trial_rows(trainer.model.config, 3, LENGTH, 0.3), 1, 0.01)[1]
    assert results.is_meta
    assert not watch.squares


@pytest.mark.parametrize("family", ["bert", "bigbird"])
def test_the_plain_path_does_build_one(trainer_on, family):
    trainer = trainer_on("cpu", family, ())
    with Watch("cpu") as watch:
        trainer.step(trial_rows(trainer.model.config, 1, LENGTH, 0.3), 1, 0.01)
    assert watch.squares


def test_fp16s_update_asks_for_no_value_and_is_skipped_after_an_overflow(trainer_on):
    trainer = trainer_on("cpu", "bert", (), "fp16")
    trainer.scaler = torch.amp.GradScaler("cpu", 4.0)
    batch = trial_rows(trainer.model.config, 1, 16, 0.3)

    def state():
        kept = [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]
        return [tensor.clone() for tensor in tree_leaves([trainer.parameters, kept])]

    trainer.step(batch, 1, 0.01)
    before = state()
    for has_overflowed in (True, False):
        trainer.accumulate_gradients(batch, 2)
        trainer.parameters[0].grad[5, 0] = torch.inf if has_overflowed else 0
        with Watch("cpu") as watch:
            trainer.clip_gradients()
            trainer.update_weights(0.01)
        assert not watch.waits
        assert all(map(torch.equal, state(), before)) == has_overflowed


@pytest.mark.compiling
@pytest.mark.parametrize(
    ("family", "kernel"),
    [pytest.param(*path, marks=getattr(pytest.mark, tier_of(path))) for path in PATHS],
)
def test_it_compiles_whole_and_not_again(trainer_on, monkeypatch, family, kernel):
    """Each step has other numbers of pieces and targets, and its last micro-batch is short."""
    counter = CompileCounterWithBackend("aot_eager")
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=counter, **options))
    # This gives the loss a compiled function of its own, as in a new process.
    monkeypatch.setattr(
        switching, "compile_function", lambda f, real=switching.compile_function: real(f)
    )
    torch.compiler.reset()
    recompute = family == "llama"
    trainer = trainer_on("meta", family, (kernel, FUSED_LOSS, COMPILED), recompute=recompute)
    rows, compiled = trial_rows(trainer.model.config, 60, LENGTH, 0.3), []
    for step in range(1, 51):
        batch = {name: tensor[step : step + 3] for name, tensor in rows.items()}
        trainer.accumulate_gradients(batch, step)
        compiled.append(counter.frame_count)
    # There is a graph for the loss and one for all layers, but ModernBERT has two kinds of those.
    assert set(compiled) == {3 if family == "modernbert" else 2}


def _by_the_book(query, key, value, offsets, is_causal, scale, left=None, right=None):
    """Attend to one sequence after another, as FlashAttention's documentation describes."""
    assert offsets.dtype == torch.int32
    attended = []
    for start, stop in pairwise(offsets.tolist()):
        allowed = torch.ones(stop - start, stop - start, dtype=torch.bool)
        allowed = allowed.tril(0 if is_causal else LENGTH if right is None else right)
        allowed = allowed.triu(-LENGTH if left is None else -left)
        inputs = (x[start:stop].transpose(0, 1) for x in (query, key, value))
        attended.append(functional.scaled_dot_product_attention(*inputs, allowed, scale=scale))
    return torch.cat(attended, 1).transpose(0, 1)


@pytest.mark.parametrize(("family", "kernel"), [*PATHS, ("mistral", FLASH), ("mistral", EFFICIENT)])
def test_what_the_cuda_kernels_are_asked_for_is_the_stock_attention(monkeypatch, family, kernel):
    def flash(q, k, v, offsets, *_, is_causal, scale, window_size_left, window_size_right, **rest):
        return [
            _by_the_book(q, k, v, offsets, is_causal, scale, window_size_left, window_size_right)
        ]

    def efficient(*args, **kwargs):
        q, k, v, offsets, is_causal, scale = arguments("forward", args, kwargs)
        return _by_the_book(q[0], k[0], v[0], offsets, is_causal, scale)[None], torch.zeros(())

    def efficient_backward(*args, **kwargs):
        *inputs, offsets, is_causal, scale = arguments("backward", args, kwargs)
        attend = partial(_by_the_book, offsets=offsets, is_causal=is_causal, scale=scale)
        # An operator runs below autograd, which another thread does not.
        with ThreadPoolExecutor(1) as thread:
            inputs = tuple(x[0].detach() for x in inputs)
            grads = thread.submit(torch.autograd.functional.vjp, attend, inputs, args[0][0])
        return *(grad[None] for grad in grads.result()[1]), None

    def arguments(direction, args, kwargs):
        """Name them as torch's own signature does."""
        given = dict(zip(signatures[direction], args, strict=False)) | kwargs
        assert given.keys() <= set(signatures[direction])
        assert given["max_seqlen_q"] == given["max_seqlen_k"] >= given["cu_seqlens_k"].diff().max()
        tensors = (given[name] for name in ("query", "key", "value", "cu_seqlens_q"))
        return *tensors, given["custom_mask_type"] == 1, given["scale"]

    signatures = {
        way: [
            a.name
            for a in getattr(
                torch.ops.aten, f"_efficient_attention_{way}"
            ).default._schema.arguments
        ]
        for way in ("forward", "backward")
    }
    monkeypatch.setattr(torch.ops.aten, "_efficient_attention_backward", efficient_backward)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash)
    monkeypatch.setattr(torch.ops.aten, "_efficient_attention_forward", efficient)
    model = small_model(family, **LLAMA_LIKE if family == "mistral" else {})
    batch = batch_for(model, 2, LENGTH)
    assert_equal(ours(model, batch, kernel), stock(model, batch))
