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
from corpusmill._read.blocks import BLOCK, JSON, BlockBuilder, InputFile, RecordBlock

_ROWS = 256
_REPLAYED = 2 * BLOCK  # of an iterator: more than is read to tell what its records are


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(getattr(value, "filename", None), str):  # an image that was opened from a file
        return value.filename
    raise TypeError(f"it holds a {type(value).__name__}")


def _encoded(record: Any) -> bytes | TypeError:
    try:
        try:
            return msgspec.json.encode(record, enc_hook=_plain)
        except UnicodeEncodeError:
            import json

            return json.dumps(record, default=_plain).encode()
    except (TypeError, ValueError, RecursionError) as error:
        return TypeError(str(error))


def _is_instance(value: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


class Objects:
    """Read in full on every call, since only their content tells whether they have changed."""

    def __init__(self, records: Iterable[Any], first: Any) -> None:
        self._records = records
        self._head: list[bytes | TypeError] | None = []
        self.path = f"records://{digest(str(_encoded(first)))[:12]}"

    @classmethod
    def among(cls, inputs: Any) -> "Objects | list[Any]":
        """Records as such, and anything else as a list of what should be paths."""
        if isinstance(inputs, cls):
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
        return cls(chain(first, items) if items is inputs else inputs, first[0])

    def tables(self) -> Iterator[Any] | None:
        """Arrow spares making an object of every field."""
        data: Any = self._records
        if _is_instance(data, "datasets", "Dataset") and data.format["type"] != "custom":
            return chain(data.with_format("arrow").iter(_ROWS))
        return None

    def _lines(self) -> Iterator[bytes | TypeError]:
        if not isinstance(self._records, Iterator):
            yield from map(_encoded, self._records)
            return
        if self._head is None:
            raise CorpusmillError(
                "The records come from an iterator, which can be read only once, and this job "
                "must read them again. Give a list or a data set, or call again with a new one."
            )
        yield from self._head
        size = sum(32 + len(line) for line in self._head if isinstance(line, bytes))
        for line in map(_encoded, self._records):
            if self._head is not None and size < _REPLAYED:
                self._head.append(line)
                size += 32 + (len(line) if isinstance(line, bytes) else 0)
            else:
                self._head = None
            yield line

    def blocks(self, file: InputFile) -> Iterator[RecordBlock]:
        if (tables := self.tables()) is not None:
            from corpusmill._read.columnar import read_tables

            yield from read_tables(tables, file)
            return
        file.unit, gatherer = "record", BlockBuilder(file)
        for number, line in enumerate(self._lines(), start=1):
            if isinstance(line, bytes):
                gatherer.add(line, number, JSON)
            else:
                gatherer.bad(number, "invalid-record", f"{line}. Keep to what JSON can hold")
            if gatherer.size >= BLOCK:
                yield gatherer.take()
        yield gatherer.take()
