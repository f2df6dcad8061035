"""Checkpoints: a folder each, with weights and optimizer state in one checksummed file.

They are written and read a tensor at a time and never memory-mapped, so resuming takes no more
memory than starting and works on a mounted drive.
"""

import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.files import shown, temporary_name
from corpusmill._store.container import Container, ContainerWriter
from corpusmill._train.recipe import DECAY, decay_start
from corpusmill._train.run import Record, Run

KEPT = 3  # a drive that uploads late may lose the newest two
_STATE = "state.bin"
_METRICS = ":metrics"
_NAME = re.compile(r"step-(\d{8,})")
_SLICE = 1 << 22


class About(msgspec.Struct):
    recipe: str  # its digest
    step: int
    steps: int  # the length of the schedule that it was trained under
    scaler: dict[str, Any]


class Stored:
    """A checkpoint that is being read."""

    def __init__(self, folder: Path) -> None:
        self._file = Container(folder / _STATE)
        self.about = msgspec.json.decode(self._file.about, type=About)

    def __contains__(self, name: str) -> bool:
        return name in self._file

    def metrics(self) -> bytes:
        return self._file.read(_METRICS).tobytes()

    def read_into(self, name: str, tensor: Tensor) -> None:
        if name not in self or self._file.count(name) != tensor.numel():
            raise CorpusmillError(
                f"{shown(self._file.path)} does not fit the model at {name}. "
                "Use the version of transformers that the run began with."
            )
        flat = tensor.detach().view(-1)
        for at in range(0, len(flat), _SLICE):
            values = self._file.read(name, at, min(at + _SLICE, len(flat)))
            flat[at : at + _SLICE] = torch.from_numpy(values.copy())


class Checkpoints:
    def __init__(self, run: Run, record: Record, console: Console) -> None:
        self._run, self._record, self._console = run, record, console
        self._recipe = record.recipe.key if record.recipe else ""
        self._useless: set[int] = set()
        self.metrics = b""  # up to the step that was restored

    def _folder(self, step: int) -> Path:
        return self._run.checkpoints / f"step-{step:08d}"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (_NAME.fullmatch(path.name) for path in self._run.checkpoints.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def restore(self, load: Callable[[Stored], None], steps: int) -> int:
        """Load the newest checkpoint that is whole and on the way to `steps`. Return its step."""
        whole = 0
        for step in self.steps():
            try:
                stored = Stored(self._folder(step))
                about = stored.about
                if (about.recipe, about.step) != (self._recipe, step):
                    raise DamagedError(f"{shown(self._folder(step))} belongs to another run.")
                if about.steps == steps or step <= decay_start(min(about.steps, steps)):
                    load(stored)
                    self.metrics = stored.metrics()
                    return step
                if steps < about.steps:  # going back would throw work away
                    least = min(about.steps, math.ceil(step / (1 - DECAY)))
                    raise CorpusmillError(
                        f"The run {self._run} is at step {step:,}, past where --steps {steps} "
                        f"would start its decay. Give at least {least}, or name another --out."
                    )
                whole = step
            except DamagedError as error:
                self._console.warn(f"{error} That checkpoint is damaged; trying an older one.")
            self._useless.add(step)
        if self._useless or self._record.has_saved:
            lacking, other_way = "", "To start over, name another --out."
            if whole:
                lacking = " from before the decay"
                other_way = f"Or finish it as planned, and start a new run with --init {self._run}."
            raise CorpusmillError(
                f"No checkpoint{lacking} in {shown(self._run.checkpoints)} is whole, so the run "
                f"cannot go on. If a drive is still uploading, wait and try again. {other_way}"
            )
        return 0

    def save(
        self,
        step: int,
        tensors: Iterator[tuple[str, Tensor]],
        scaler: dict[str, Any],
        metrics: bytes,
    ) -> None:
        folder = self._folder(step)
        temporary = temporary_name(folder)
        temporary.mkdir(parents=True)
        try:
            with (temporary / _STATE).open("wb") as file:
                out = ContainerWriter(file)
                for name, tensor in tensors:
                    if not tensor.isfinite().all():
                        raise CorpusmillError(not_finite(f"{name} after step {step}"))
                    out.append(name, tensor.detach().cpu().numpy())
                out.append(_METRICS, np.frombuffer(metrics, np.uint8))
                out.finish(About(self._recipe, step, self._record.steps, scaler))
                file.flush()
                os.fsync(file.fileno())  # older checkpoints are about to be deleted
            self._record.has_saved = True
            self._run.save(self._record, temporary)
            shutil.rmtree(folder, ignore_errors=True)
            temporary.rename(folder)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        self._run.save(self._record)
        self._useless.discard(step)
        self._tidy()

    def _tidy(self) -> None:
        """The one from before the decay stays, so that a finished run can be extended."""
        useful = [step for step in self.steps() if step not in self._useless]
        kept = {*useful[:KEPT], decay_start(self._record.steps)} - self._useless
        for step in set(self.steps()) - kept:
            doomed = temporary_name(self._folder(step))
            self._folder(step).rename(doomed)  # half deleted, it would look like damage
            shutil.rmtree(doomed, ignore_errors=True)


def not_finite(what: str) -> str:
    return (
        f"{what} is not finite, so training stopped and the checkpoints were left as they were. "
        "Try --precision fp32, or a lower --lr in a new run."
    )
