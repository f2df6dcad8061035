"""Records that a Python program hands over: an iterable, a `datasets.Dataset` or a data frame."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import digest
from corpusmill._base.units import first_few
from corpusmill._read.blocks import (
    BAD,
    BLOCK_SIZE,
    JSON,
    RECORD_OVERHEAD,
    BlockBuilder,
    InputFile,
    RecordBlock,
    bad_record,
)

_DATASET_BATCH_ROWS = 256
_HEAD_SIZE = 2 * BLOCK_SIZE  # So much of an iterable is kept, which is more than the probe reads.


class PythonRecords:
    """Records in memory. Each call reads them all, as only their content tells of a change.

    The probe reads the first records before the job does. They are kept, and a later pass gets them
    again and then goes on with the same iterator. So even a generator loses none.
    """

    def __init__(self, records: Iterable[Any], first: Any) -> None:
        self._records = records
        self._iterator: Iterator[Any] | None = None  # It is None once it has gone past the head.
        self._head: list[tuple[bytes, int]] = []
        self._has_begun = False
        self.path = f"records://{digest(str(_to_json(first)))[:12]}"

    def blocks(self, file: InputFile) -> Iterator[RecordBlock]:
        data: Any = self._records
        if _is_instance(data, "datasets", "Dataset") and data.format["type"] != "custom":
            from corpusmill._read.columnar import read_tables

            # Arrow spares making a Python object of every field.
            yield from read_tables(data.with_format("arrow").iter(_DATASET_BATCH_ROWS), file)
            return
        file.unit = "record"
        builder = BlockBuilder(file)
        for number, (record, kind) in enumerate(self._encoded_records(file), start=1):
            builder.add(record, number, kind)
            if builder.is_full:
                yield builder.take()
        yield builder.take()

    def _encoded_records(self, file: InputFile) -> Iterator[tuple[bytes, int]]:
        """Yield each record's bytes and kind, from the first one on."""
        iterator = self._iterator or self._start_iterating()
        yield from self._head
        # Bad records do not count, because the probe reads on until it has seen a good one.
        size = sum(len(record) + RECORD_OVERHEAD for record, kind in self._head if kind != BAD)
        for value in iterator:
            record, kind = _encode(value, file)
            if size < _HEAD_SIZE:
                self._head.append((record, kind))
                size += 0 if kind == BAD else len(record) + RECORD_OVERHEAD
            elif self._iterator:
                self._iterator, self._head = None, []
            yield record, kind

    def _start_iterating(self) -> Iterator[Any]:
        if self._has_begun and isinstance(self._records, Iterator):
            raise CorpusmillError(
                "The records come from an iterator, which can be read only once, and this job "
                "must read them again. Give a list or a data set, or call again with a new one."
            )
        self._has_begun = True
        self._iterator = chain(self._records)  # Unlike a user's iterator, this is never false.
        return self._iterator


def records_or_paths(inputs: Any) -> PythonRecords | list[Any]:
    """Tell records from paths by the first item. The caller checks that a list holds only paths."""
    if isinstance(inputs, PythonRecords):
        return inputs
    if isinstance(inputs, str | bytes | os.PathLike) or not isinstance(inputs, Iterable):
        return [inputs]
    if isinstance(inputs, Mapping):
        keys = first_few(list(map(str, inputs)))
        raise CorpusmillError(
            f"The input is a {type(inputs).__name__} with {keys}. "
            'Give one of its splits, such as data["train"], or a list of records.'
        )
    if _is_instance(inputs, "pandas", "DataFrame"):
        inputs = inputs.to_dict("records")  # type: ignore[attr-defined]
    items = iter(inputs)
    first = list(islice(items, 1))
    if not first or isinstance(first[0], str | os.PathLike):
        return [*first, *items]
    is_iterator = items is inputs
    return PythonRecords(chain(first, items) if is_iterator else inputs, first[0])


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Check a value's class without importing the module. If nobody has, it cannot be that."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def _encode(value: Any, file: InputFile) -> tuple[bytes, int]:
    """Return a record's bytes and kind."""
    encoded = _to_json(value)
    if isinstance(encoded, str):
        return bad_record("invalid-record", f"{encoded}. Keep to what JSON can hold"), BAD
    if len(encoded) > file.record_limit:
        return bad_record("too-large", file.too_large_message), BAD
    return encoded, JSON


def _to_json(record: Any) -> bytes | str:
    """Return the record as JSON, or else a string that says why it cannot be."""
    try:
        try:
            return msgspec.json.encode(record, enc_hook=_to_builtin)
        except UnicodeEncodeError:  # Only the slower encoder can write a lone surrogate.
            import json

            return json.dumps(record, default=_to_builtin).encode()
    except (TypeError, ValueError, RecursionError) as error:
        return str(error)


def _to_builtin(value: Any) -> Any:
    """Convert the arrays, dates, mappings, paths and images that records often hold."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(getattr(value, "filename", None), str):  # It is an image, opened from a file.
        return value.filename
    raise TypeError(f"it holds a {type(value).__name__}")
