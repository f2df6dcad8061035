"""The files of one checkpoint: `state.bin`, and a shard file for each rank if the model is sharded.

They are written and read a tensor at a time and never memory-mapped, so resuming takes no more
memory than starting, and works on a mounted drive. A rank reads only what overlaps its own shard.
"""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import msgspec
import numpy as np
import psutil
import torch
from torch import Tensor

from corpusmill._base import machine
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.files import display_path
from corpusmill._base.ownership import CHECKPOINT_MARKER
from corpusmill._model.lora import has_adapters
from corpusmill._parallel.shards import Shard, ShardSpec, named_shards, shard_of
from corpusmill._run import migrations
from corpusmill._store.container import Container, ContainerWriter

STATE_FILE = CHECKPOINT_MARKER
_METRICS = ":metrics"
_READ_NUMEL = 1 << 22  # One read fetches about this many numbers.

Number = bool | int | float | None


class TensorLayout(msgspec.Struct, frozen=True, array_like=True):
    """What it takes to allocate a tensor of optimizer state before reading it."""

    dtype: str
    shape: tuple[int, ...] | None  # None means that it is shaped and sharded like its parameter.


class Header(msgspec.Struct, omit_defaults=True):
    """The JSON part of `state.bin`."""

    run_key: str = msgspec.field(name="recipe")
    step: int
    steps: int  # It was trained under a schedule of this length.
    scaler: dict[str, Any]
    shards: dict[str, str] = {}  # It maps the name of each shard file to its checksum.
    optimizer_tensors: dict[str, TensorLayout] = {}  # `training_state` explains these two.
    optimizer_numbers: dict[str, Number] = {}
    decay_start: int | None = None  # It is set if the run's end had been moved: see `Scheduler`.


class TrainingState(NamedTuple):
    """All that one rank gives to a checkpoint. The header takes what is not a tensor."""

    tensors: dict[str, Shard]
    scaler: dict[str, Any]
    optimizer_tensors: dict[str, TensorLayout]
    optimizer_numbers: dict[str, Number]

    def has_room_for_copy(self) -> bool:
        needed = 2 * sum(shard.local.nbytes for shard in self.tensors.values())
        unused = machine.memory() - machine.resident()
        return needed < min(psutil.virtual_memory().available, unused)


def not_finite_error(what: str) -> CorpusmillError:
    return CorpusmillError(
        f"{what} is not finite, so training stopped and the checkpoints were left as they were. "
        "Try --precision fp32, or a lower --lr in a new run."
    )


def write_state_file(
    file: BinaryIO, tensors: Mapping[str, Shard], metrics: bytes, header: Header
) -> None:
    """Write the tensors that are not sharded, the lines of metrics.jsonl and the header."""
    writer = ContainerWriter(file)
    _append_tensors(writer, tensors, header.step)
    writer.append(_METRICS, np.frombuffer(metrics, np.uint8))
    writer.finish(header)
    _sync(file)


def write_shard_file(path: Path, tensors: Mapping[str, Shard], step: int) -> str:
    """Write one rank's shards with their specs, and return the file's checksum."""
    with path.open("wb") as file:
        writer = ContainerWriter(file)
        _append_tensors(writer, tensors, step)
        checksum = writer.finish({name: shard.spec for name, shard in tensors.items()})
        _sync(file)
    return checksum


def _append_tensors(writer: ContainerWriter, tensors: Mapping[str, Shard], step: int) -> None:
    for name, shard in tensors.items():
        tensor = shard.local.cpu()
        if not tensor.isfinite().all():
            raise not_finite_error(f"{name} after step {step}")
        if tensor.dtype == torch.bfloat16:  # NumPy lacks this type, and fp32 holds it exactly.
            tensor = tensor.float()
        writer.append(name, tensor.numpy())


def _sync(file: BinaryIO) -> None:
    """Make sure that a file is on the disk, since older checkpoints are about to be deleted."""
    file.flush()
    os.fsync(file.fileno())


class CheckpointReader:
    """Reads a checkpoint's tensors by name, however they were sharded and are to be sharded."""

    def __init__(self, folder: Path) -> None:
        self._state_file = Container(folder / STATE_FILE)
        header = msgspec.json.decode(self._state_file.about)
        self._shard_files: list[tuple[Container, dict[str, ShardSpec]]] = []
        for name, checksum in header.get("shards", {}).items():
            file = Container(folder / name)
            if file.checksum != checksum:
                raise file.damaged("belongs to another save")
            specs = msgspec.json.decode(file.about, type=dict[str, ShardSpec])
            self._shard_files.append((file, specs))
        arrays = [*self._state_file, *(name for _, specs in self._shard_files for name in specs)]
        self.header = msgspec.convert(migrations.upgraded_header(header, arrays), Header)

    def require_of_run(self, key: str) -> Self:
        if self.header.run_key != key:
            raise DamagedError(
                f"{display_path(self._state_file.path.parent)} belongs to another run."
            )
        return self

    def read_metrics(self) -> bytes:
        return self._state_file.read(_METRICS).tobytes()

    def read_into(self, name: str, shard: Shard) -> None:
        shape = shard.full_shape or (1,)
        if name in self._state_file and self._state_file.count(name) == math.prod(shape):
            sources = [(self._state_file, ShardSpec.full(shape))]
        else:
            sources = [(file, specs[name]) for file, specs in self._shard_files if name in specs]
        if not sources or any(saved.shape != shape for _, saved in sources):
            raise self.mismatch_error(name)
        local, wanted = shard.local, shard.spec or ShardSpec.full(shape)
        on_cpu = (
            local if local.device.type == "cpu" else torch.empty(local.shape, dtype=local.dtype)
        )
        for file, saved in sources:
            _read_overlap(file, name, saved, on_cpu.view(wanted.local_shape), wanted)
        if on_cpu is not local:
            local.copy_(on_cpu)

    def mismatch_error(self, name: str) -> CorpusmillError:
        return CorpusmillError(
            f"{display_path(self._state_file.path)} does not fit the model at {name}. "
            "Use the version of transformers that the run began with."
        )


def _read_overlap(
    file: Container, name: str, saved: ShardSpec, target: Tensor, wanted: ShardSpec
) -> None:
    """Copy the part that a saved shard and the wanted one have in common.

    Say that two ranks saved a matrix of 6 rows, and three resume. The middle one wants rows 2 and
    3. Row 2 is row 2 of the first file and becomes its row 0, and row 3 is row 0 of the second file
    and becomes its row 1. A file is read by whole rows, from which the columns are then picked.
    """
    row_shape = saved.local_shape[1:]
    row_numel = math.prod(row_shape)
    for saved_box, saved_offsets in saved.boxes():
        for wanted_box, wanted_offsets in wanted.boxes():
            rows, *columns = (
                range(max(a.start, b.start), min(a.stop, b.stop))
                for a, b in zip(saved_box, wanted_box, strict=True)
            )
            if not all(columns):
                continue
            rows_per_read = max(1, _READ_NUMEL // row_numel)
            for start in range(0, len(rows), rows_per_read):
                box = [rows[start : start + rows_per_read], *columns]
                file_rows, *file_columns = _local_slices(box, saved_offsets)
                array = file.read(name, file_rows.start * row_numel, file_rows.stop * row_numel)
                values = torch.from_numpy(array.copy()).view(-1, *row_shape)
                target[_local_slices(box, wanted_offsets)] = values[:, *file_columns]


def _local_slices(box: list[range], offsets: list[int]) -> tuple[slice, ...]:
    pairs = zip(box, offsets, strict=True)
    return tuple(slice(indices.start - offset, indices.stop - offset) for indices, offset in pairs)


def stored_shards(model: Any) -> Iterator[tuple[str, Shard]]:
    """Yield the weights that a checkpoint holds, which under --lora are only those that change."""
    if not has_adapters(model):
        return named_shards(model)
    return ((name, shard_of(p)) for name, p in model.named_parameters() if p.requires_grad)


def restore_weights(model: Any, reader: CheckpointReader) -> None:
    for name, shard in stored_shards(model):
        reader.read_into(name, shard)
