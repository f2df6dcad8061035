"""The files of one checkpoint: `state.bin`, and a shard for each rank if the model was split.

They are written and read a tensor at a time and never memory-mapped, so resuming takes no more
memory than starting and works on a mounted drive. A rank reads only what overlaps its own part.
"""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import torch
from torch import Tensor

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._store.container import Container, ContainerWriter
from corpusmill._train.shards import Cut, Shard

STATE = "state.bin"
_METRICS = ":metrics"
_SLICE = 1 << 22


class About(msgspec.Struct, omit_defaults=True):
    recipe: str  # its digest
    step: int
    steps: int  # the length of the schedule that it was trained under
    scaler: dict[str, Any]
    shards: dict[str, str] = {}  # the names of their files, with their checksums


def not_finite(what: str) -> str:
    return (
        f"{what} is not finite, so training stopped and the checkpoints were left as they were. "
        "Try --precision fp32, or a lower --lr in a new run."
    )


def _append(out: ContainerWriter, name: str, shard: Shard, step: int) -> None:
    if not (tensor := shard.held.cpu()).isfinite().all():
        raise CorpusmillError(not_finite(f"{name} after step {step}"))
    out.append(name, tensor.numpy())


def _finish(out: ContainerWriter, file: BinaryIO, about: object) -> str:
    checksum = out.finish(about)
    file.flush()
    os.fsync(file.fileno())  # older checkpoints are about to be deleted
    return checksum


def write_state(
    file: BinaryIO, shards: Iterable[tuple[str, Shard]], metrics: bytes, about: About
) -> None:
    out = ContainerWriter(file)
    for name, shard in shards:
        _append(out, name, shard, about.step)
    out.append(_METRICS, np.frombuffer(metrics, np.uint8))
    _finish(out, file, about)


def write_shard(path: Path, shards: Iterable[tuple[str, Shard]], step: int) -> str:
    """Returns the file's checksum."""
    with path.open("wb") as file:
        out, cuts = ContainerWriter(file), {}
        for name, shard in shards:
            _append(out, name, shard, step)
            cuts[name] = shard.cut
        return _finish(out, file, cuts)


class Stored:
    """A checkpoint that is being read."""

    def __init__(self, folder: Path) -> None:
        self._state = Container(folder / STATE)
        self.about = msgspec.json.decode(self._state.about, type=About)
        self._shards: list[tuple[Container, dict[str, Cut]]] = []
        for name, checksum in self.about.shards.items():
            if (file := Container(folder / name)).checksum != checksum:
                raise file.damaged("belongs to another save")
            self._shards.append((file, msgspec.json.decode(file.about, type=dict[str, Cut])))

    def __contains__(self, name: str) -> bool:
        return name in self._state or any(name in cuts for _, cuts in self._shards)

    def metrics(self) -> bytes:
        return self._state.read(_METRICS).tobytes()

    def read_into(self, name: str, shard: Shard) -> None:
        shape = shard.shape or (1,)
        sources = [(file, cuts[name]) for file, cuts in self._shards if name in cuts]
        if name in self._state and self._state.count(name) == math.prod(shape):
            sources = [(self._state, Cut.whole(shape))]
        if not sources or any(cut.shape != shape for _, cut in sources):
            raise CorpusmillError(
                f"{display_path(self._state.path)} does not fit the model at {name}. "
                "Use the version of transformers that the run began with."
            )
        held, wanted = shard.held, shard.cut or Cut.whole(shape)
        host = held if held.device.type == "cpu" else torch.empty(held.shape, dtype=held.dtype)
        for file, cut in sources:
            _read_overlap(file, name, cut, host.view(wanted.held_shape), wanted)
        if host is not held:
            held.copy_(host)


def _read_overlap(file: Container, name: str, saved: Cut, target: Tensor, wanted: Cut) -> None:
    width = math.prod(saved.held_shape[1:])
    for theirs, their_shift in saved.boxes():
        for mine, my_shift in wanted.boxes():
            rows, *others = (
                range(max(a.start, b.start), min(a.stop, b.stop))
                for a, b in zip(theirs, mine, strict=True)
            )
            if not all(others):
                continue
            for at in range(0, len(rows), most := max(1, _SLICE // width)):
                box = [rows[at : at + most], *others]
                some, *within = _slices(box, their_shift)
                values = torch.from_numpy(
                    file.read(name, some.start * width, some.stop * width).copy()
                )
                target[_slices(box, my_shift)] = values.view(-1, *saved.held_shape[1:])[:, *within]


def _slices(box: list[range], shift: list[int]) -> tuple[slice, ...]:
    return tuple(slice(r.start - by, r.stop - by) for r, by in zip(box, shift, strict=True))
