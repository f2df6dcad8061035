"""The shapes, the compiled graphs and the update of a step that is meant for CUDA."""

import sys

import pytest
import torch
from kernel_models import small_model
from torch._dynamo.testing import CompileCounterWithBackend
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
    """Notes the operations that give a matrix of row by row."""

    def __init__(self):
        super().__init__()
        self.squares = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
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
def test_a_step_builds_no_square_matrix(trainer_on, family, kernel):
    trainer = trainer_on("meta", family, (kernel, FUSED_LOSS))
    with Watch() as watch:
        trainer.start_step(trial_rows(trainer.model.config, 3, LENGTH, 0.3), 1, 0.01)
    assert not watch.squares


@pytest.mark.parametrize("family", ["bert", "bigbird"])
def test_the_plain_path_does_build_one(trainer_on, family):
    trainer = trainer_on("cpu", family, ())
    with Watch() as watch:
        trainer.step(trial_rows(trainer.model.config, 1, LENGTH, 0.3), 1, 0.01)
    assert watch.squares


def test_fp16s_update_is_skipped_after_an_overflow(trainer_on):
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
        trainer.clip_gradients()
        trainer.update_weights(0.01)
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
