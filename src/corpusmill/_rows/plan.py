"""A row plan: every row's pieces, worked out once from the documents' lengths and kept on disk."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import DamagedError, plain_os_errors
from corpusmill._base.files import cache_folder, replacing
from corpusmill._base.hashing import digest
from corpusmill._rows.framing import Framing
from corpusmill._rows.packing import PACKERS
from corpusmill._rows.settings import RowSettings
from corpusmill._store.container import Container, ContainerWriter
from corpusmill._store.documents import Documents, Table

GROUP = 4096  # documents packed together
_PLAN_FORMAT = 1
_REMEDY = "Delete that file: it is planned again when needed."
# A piece: stored tokens, and the parts of the frame's head and tail that go around them.
_PIECE = np.dtype([("start", "<i8"), ("length", "<i4"), ("head", "u1", 2), ("tail", "u1", 2)])
_WORDS = _PIECE.itemsize // 8


class Plan:
    def __init__(self, documents: Documents, settings: RowSettings, framing: Framing) -> None:
        held_out = 0 if settings.split == "all" else settings.validation_fraction
        layout = (settings.seq_len, settings.packing, settings.gap, settings.split, held_out)
        key = digest(_PLAN_FORMAT, layout, framing)
        name = f"plans/{documents.fingerprint}-{key}.plan"
        # The cache takes the plans of a corpus that cannot be written to.
        places = [documents.folder.path / name, cache_folder() / name]
        with plain_os_errors(documents.folder):
            for path in places:
                with suppress(DamagedError, OSError):
                    self._file = Container(path, _REMEDY, documents.cache)
                    return
            try:
                _write(path := places[0], documents, settings, framing)
            except OSError:
                _write(path := places[1], documents, settings, framing)
            self._file = Container(path, _REMEDY, documents.cache)

    def __len__(self) -> int:
        return self._file.count("rows") - 1

    def pieces(self, first: int, stop: int) -> tuple[NDArray[Any], list[int]]:
        """The pieces of consecutive rows, and where each row's begin and end among them."""
        with plain_os_errors(self._file.path):
            borders = self._file.read("rows", first, stop + 1)
            words = self._file.read("pieces", int(borders[0]) * _WORDS, int(borders[-1]) * _WORDS)
        return words.view(_PIECE), (borders - borders[0]).tolist()


class Block:
    """The stored tokens of consecutive rows, fetched together."""

    def __init__(self, documents: Documents, plan: Plan, first: int, count: int) -> None:
        self._first = first
        self._pieces, self._borders = plan.pieces(first, min(first + count, len(plan)))
        lengths = self._pieces["length"]
        self._tokens = np.concatenate(documents.gather(self._pieces["start"], lengths))
        self._starts = np.cumsum(lengths) - lengths

    def pieces_of(self, row: int) -> Iterator[tuple[NDArray[Any], list[int], list[int]]]:
        """Each piece's tokens, and the bounds of its head and tail within the frame's."""
        which = slice(*self._borders[row - self._first : row - self._first + 2])
        columns = (self._pieces[name][which].tolist() for name in ("length", "head", "tail"))
        for start, length, head, tail in zip(self._starts[which].tolist(), *columns, strict=True):
            yield self._tokens[start : start + length], head, tail


def _in_split(table: Table, settings: RowSettings) -> Table:
    """By content, so a document keeps its side as the corpus grows, and copies share a side."""
    if settings.split == "all":
        return table
    is_held_out = table.digests < np.uint64(int(settings.validation_fraction * 2**64))
    chosen = is_held_out == (settings.split == "validation")
    return table.pick(chosen)


def _groups(documents: Documents, settings: RowSettings) -> Iterator[Table]:
    held: Table | None = None
    for table in documents.tables(GROUP):
        table = _in_split(table, settings)
        held = Table(*map(np.concatenate, zip(held, table, strict=True))) if held else table
        if len(held.starts) >= GROUP:
            yield held.pick(slice(GROUP))
            held = held.pick(slice(GROUP, None))
    if held:
        yield held


def _write(path: Path, documents: Documents, settings: RowSettings, framing: Framing) -> None:
    # Every piece is charged a gap, and the row is given one for its last.
    gap = settings.gap
    packer = PACKERS[settings.packing](settings.seq_len + gap, framing.overhead + gap)
    head, tail = len(framing.head), len(framing.tail)
    count, last_row = 0, -1
    with replacing(path) as pending, tempfile.TemporaryFile() as row_starts:
        out = ContainerWriter(pending.file)
        for table in _groups(documents, settings):
            starts, bodies = framing.bodies(table)
            packed = packer.pack(bodies if framing.each_piece else head + bodies + tail)
            pieces = np.zeros(len(packed.rows), _PIECE)
            span = np.column_stack([packed.offsets, packed.offsets + packed.lengths])
            if framing.each_piece:
                pieces["head"], pieces["tail"] = (0, head), (0, tail)
            else:
                body = bodies[packed.documents, None]
                pieces["head"] = span.clip(0, head)
                pieces["tail"] = (span - head - body).clip(0, tail)
                span = (span - head).clip(0, body)
            pieces["start"] = starts[packed.documents] + span[:, 0]
            pieces["length"] = span[:, 1] - span[:, 0]
            out.append("pieces", pieces.view("<i8"))
            firsts = count + np.flatnonzero(np.diff(packed.rows, prepend=last_row))
            row_starts.write(firsts.astype("<i8").tobytes())
            count += len(pieces)
            last_row = int(packed.rows.max(initial=last_row))
        row_starts.seek(0)
        while data := row_starts.read(1 << 20):
            out.append("rows", np.frombuffer(data, "<i8"))
        out.append("rows", np.array([count], np.int64))
        out.finish({})
