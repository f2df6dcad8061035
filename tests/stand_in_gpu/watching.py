"""Running corpusmill on the stand-in, with each training step held to its waits and its memory."""

import gc
import math
import weakref
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
import transformers
from kernel_choices import winning

from corpusmill._device import devices
from corpusmill._model.kernels import fused_loss, switching
from corpusmill._model.kernels.attention import ATTENTIONS
from corpusmill._train import fit
from corpusmill._train.autotune import autotuner, trials
from corpusmill._train.step import Trainer
from stand_in_gpu.cuda import plugged_in


@contextmanager
def watched(card):
    """Even a short run makes every trial, and the expected kernels win. Nothing is compiled."""
    with (
        plugged_in(card) as gpu,
        mock.patch.object(devices, "_GPU_MATRICES", (256, 256)),
        mock.patch.multiple(
            autotuner, _GPU_TOKENS=256, _PASSES_FOR_LARGE_GAIN=0, _SECONDS_FOR_COMPILING=0
        ),
        mock.patch.object(trials, "_race", winning),
        mock.patch.object(switching, "compile_function", _as_if_compiled),
        mock.patch.object(fit, "trainer_for", _with_checked_steps(gpu, fit.trainer_for)),
    ):
        yield gpu


def _as_if_compiled(function):
    """The loss's softmax would become one kernel, which takes memory only for its results."""
    if function is not fused_loss._softmax_gradient_in_fp32:
        return function
    device = torch.ops.stand_in_gpu
    return lambda *inputs: tuple(map(device.on_device, function(*map(device.on_host, inputs))))


def _with_checked_steps(gpu, trainer_for):
    def build(*args):
        gc.collect()
        others = gpu.allocated()
        built = trainer_for(*args)
        trainer, estimate = built.trainer, built.memory

        def checked_step(trainer, *args):
            waits_before = len(gpu.waits)
            gpu.reset_peak()
            result = Trainer.step(trainer, *args)
            if math.isfinite(result.grad_norm):  # After an overflow it also reads the loss scale.
                _check_waits(gpu.waits[waits_before:], trainer)
            peak = gpu.peak() - others
            assert peak <= estimate, (
                f"A step took {peak:,} bytes, and the estimate is {estimate:,}."
            )
            gpu.steps += 1
            return result

        if trainer.device.type == "cuda":
            trainer.step = partial(checked_step, weakref.proxy(trainer))
        return built

    return build


def _check_waits(waits, trainer):
    """A step waits once, for its results. The stock attention also looks at its mask."""
    if hasattr(trainer.model.config, "num_local_experts"):
        return  # Without a native kernel, torch's grouped product reads each expert's tokens.
    if not ATTENTIONS.keys() & trainer.micro_batcher.execution.kernels:
        waits = [wait for wait in waits if not wait.file.startswith(transformers.__path__[0])]
    assert len(waits) == 1, f"A step waited for the device {len(waits)} times: {waits}"
