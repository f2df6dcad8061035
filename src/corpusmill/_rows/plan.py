"""A row plan on disk: worked out once for a corpus and a layout."""

import tempfile
from bisect import bisect_left, bisect_right
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import DamagedError, explain_os_errors
from corpusmill._base.files import Location, atomic_write, cache_folder, temporary_name, write_bytes
from corpusmill._base.urls import Url
from corpusmill._rows.account import Account
from corpusmill._rows.keys import plan_key
from corpusmill._rows.layout import Layout
from corpusmill._rows.planning import FLAG_BITS, GROUP, PIECE, plan_rows
from corpusmill._store.container import SMALL_PAGE, Container, ContainerWriter
from corpusmill._store.documents import Documents
from corpusmill._store.page_cache import PageCache

_REMEDY = "Delete that file: it is planned again when needed."
_WORDS = PIECE.itemsize // 8


class RowPlan:
    def __init__(self, documents: Documents, layout: Layout) -> None:
        self.key = plan_key(layout)
        with explain_os_errors(documents.folder):
            self._file = self._open(documents, layout)
        self.account = msgspec.json.decode(self._file.about, type=Account)

    def _open(self, documents: Documents, layout: Layout) -> Container:
        name = f"plans/{documents.fingerprint}-{self.key}.plan"
        own, cached = documents.folder.path / name, cache_folder() / name

        def opened(path: Location) -> Container:
            size = documents.stored_bytes  # after the chunks, and clear of other plans if it can
            spool = documents.spooled(size + int(self.key, 16) % size) if path is own else None
            return Container(path, _REMEDY, PageCache(), spool=spool)

        for path in (own, cached):
            with suppress(DamagedError, OSError):
                return opened(path)
        with suppress(OSError):
            if isinstance(own, Url):  # tried first, so that a refusal wastes no planning
                write_bytes(probe := temporary_name(own), b"")
                probe.unlink()
            _write(own, documents, layout)
            return opened(own)
        _write(cached, documents, layout)  # for a corpus that cannot be written to
        return opened(cached)

    def __len__(self) -> int:
        return self.account.rows

    def pieces(self, first: int, stop: int) -> tuple[NDArray[Any], list[int]]:
        """The pieces of consecutive rows, and where each row's begin and end among them."""
        with explain_os_errors(self._file.path):
            borders = self._file.read("rows", first, stop + 1)
            words = self._file.read("pieces", int(borders[0]) * _WORDS, int(borders[-1]) * _WORDS)
        return words.view(PIECE), (borders - borders[0]).tolist()

    def row_of(self, document: int, place: int) -> int | None:
        """The row that holds a token of the stream, if any does."""

        def first_document(row: int) -> int:
            return int(self.pieces(row, row + 1)[0]["source"][0]) >> FLAG_BITS

        # Rows are in the order of their groups, so this lands in the document's or beside it.
        middle = bisect_left(range(len(self)), document, key=first_document)
        for step in (1, -1):
            at, size = middle, 16
            seen: set[int] = set()
            while len(seen) <= 2 * GROUP and (at < len(self) if step > 0 else at > 0):
                first, stop = sorted((at, at := min(max(at + step * size, 0), len(self))))
                pieces, borders = self.pieces(first, stop)
                offsets = place - pieces["start"]
                for piece in np.flatnonzero((offsets >= 0) & (offsets < pieces["length"])):
                    return first + bisect_right(borders, piece) - 1
                seen.update(np.unique(pieces["source"] >> FLAG_BITS).tolist())
                size = min(2 * size, GROUP)
        return None


def _write(path: Location, documents: Documents, layout: Layout) -> None:
    account, count = Account(), 0
    with atomic_write(path) as pending, tempfile.TemporaryFile() as row_starts:
        out = ContainerWriter(pending.file, SMALL_PAGE)
        for pieces, firsts in plan_rows(documents, layout, account):
            out.append("pieces", np.ascontiguousarray(pieces).view("<i8"))
            row_starts.write((count + firsts).astype("<i8").tobytes())
            count += len(pieces)
        row_starts.seek(0)
        while data := row_starts.read(1 << 20):
            out.append("rows", np.frombuffer(data, "<i8"))
        out.append("rows", np.array([count], np.int64))
        out.finish(account)
