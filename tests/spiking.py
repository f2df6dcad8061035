"""Helpers for the tests of spikes. Other ranks must be able to import them."""

import json
import os
import random
import signal
from pathlib import Path
from unittest import mock

import torch
from ranks import rank
from training import train

from corpusmill._run.spikes import Jump, Spike
from corpusmill._train import spikes
from corpusmill._train.step import Trainer

BAD_LINE = 58


def with_a_bad_text(count=150):
    """Return texts that are learnt in a few steps, and noise on `BAD_LINE`."""
    rng = random.Random(0)
    texts = ["the name of the class is a value " * rng.randint(2, 4) for _ in range(count)]
    texts[BAD_LINE - 1] = "".join(rng.choices("QZXJKVW#@%&$", k=70))
    return [f"{text}{'.' * (n % 3)}" for n, text in enumerate(texts)]


def train_on_a_bad_text(corpus, out, killed_after=None):
    """It makes over two passes, so the bad text comes late in the run, whatever the order."""

    def kill(line):
        if line["step"] == killed_after:
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"steps": 70, "lr": 0.01, "warmup_steps": 3, "checkpoint_every": 8, "callback": kill}
    train(corpus, out=out, kernels="reference", precision="fp32", validation_fraction=0, **options)


def out_of_memory(*args):
    raise torch.OutOfMemoryError("out of memory")


def spiking_at(steps, call):
    """Make the call as if these steps were spikes, and no others."""

    def spike_of(step, recent):
        return Spike(step, {"loss": Jump(0, recent["loss"][-1])}) if step in steps else None

    with mock.patch.object(spikes, "spike_of", spike_of):
        return call()


def spiking_on_rank(number, steps, call):
    return spiking_at(steps if rank() == number else [], call)


def recorded(run="run"):
    path = Path(run, "spikes.jsonl")
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def batches_of(call):
    """Make the call, and return the rows that each step was really given."""
    batches, real = {}, Trainer.step

    def step(self, batch, number, *rest):
        size = len(next(iter(batch.values())))
        batches[number] = [
            {name: batch[name][row].numpy() for name in batch} for row in range(size)
        ]
        return real(self, batch, number, *rest)

    with mock.patch.object(Trainer, "step", step):
        call()
    return batches
