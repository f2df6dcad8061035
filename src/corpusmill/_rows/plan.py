"""The plan on disk: each row's pieces, worked out once for a corpus and a layout.

It is a container with two arrays. "pieces" has all the pieces in the order of their rows. "rows"
has the index of each row's first piece, and then the number of pieces. The footer has the account.
A plan is a cache: one that is missing, damaged or under another key is simply made again.
"""

import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from itertools import zip_longest
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._base.errors import DamagedError, explain_os_errors
from corpusmill._base.files import Location, atomic_write, cache_folder, temporary_name, write_bytes
from corpusmill._base.hashing import digest
from corpusmill._base.urls import Url
from corpusmill._rows.account import Account
from corpusmill._rows.layout import Layout
from corpusmill._rows.planning import FLAG_BITS, GROUP, PIECE, plan_rows
from corpusmill._store.container import SMALL_PAGE, Container, ContainerWriter
from corpusmill._store.documents import Documents
from corpusmill._store.page_cache import DiskSlot, PageCache

_PLAN_FORMAT = 3  # Raise this when the same layout would give another plan.
_REMEDY = "Delete that file: it is planned again when needed."
_WORDS_PER_PIECE = PIECE.itemsize // 8  # A container holds plain numbers, here of 64 bits.


class RowPlan:
    """Opens the stored plan of a layout, and makes it first if it is missing or damaged."""

    def __init__(self, documents: Documents, layout: Layout) -> None:
        self.key = key_of((_PLAN_FORMAT, layout))
        self._documents, self._layout = documents, layout
        with explain_os_errors(documents.folder):
            self._file = _open_or_write(documents, layout, self.key)
        self.account = msgspec.json.decode(self._file.about, type=Account)

    def __len__(self) -> int:
        return self.account.rows

    def pieces(self, first: int, stop: int) -> tuple[NDArray[Any], list[int]]:
        """Return the pieces of the rows from `first` up to `stop`, and the rows' borders.

        Row `first + i` has `pieces[borders[i] : borders[i + 1]]`.
        """
        try:
            return self._read_pieces(first, stop)
        except DamagedError:  # A page is checked only when it is read.
            with explain_os_errors(self._documents.folder):
                self._file = _open_or_write(self._documents, self._layout, self.key, is_whole=True)
            return self._read_pieces(first, stop)

    def _read_pieces(self, first: int, stop: int) -> tuple[NDArray[Any], list[int]]:
        with explain_os_errors(self._file.path):
            borders = self._file.read("rows", first, stop + 1)
            words = self._file.read(
                "pieces", int(borders[0]) * _WORDS_PER_PIECE, int(borders[-1]) * _WORDS_PER_PIECE
            )
        return words.view(PIECE), (borders - borders[0]).tolist()

    def rows_of(self, document: int, places: Ints) -> Ints:
        """Find the row that holds each of a document's tokens, or -1, given their sorted places.

        Rows are in the order of their groups, but in any order within a group. So bisection lands
        in the document's group or beside it, and the search goes on from there in both directions,
        each time until it has passed two groups' worth of documents.
        """
        found = np.full(len(places), -1)
        middle = bisect_left(range(len(self)), document, key=self._first_document)
        seen_documents: list[set[int]] = [set(), set()]
        directions = self._ranges_from(middle, True), self._ranges_from(middle, False)
        for both in zip_longest(*directions):
            for rows, seen in zip(both, seen_documents, strict=True):
                if rows is None or len(seen) > 2 * GROUP:
                    continue
                pieces, borders = self.pieces(rows.start, rows.stop)
                lows = np.searchsorted(places, pieces["start"])
                highs = np.searchsorted(places, pieces["start"] + pieces["length"])
                for piece in np.flatnonzero(lows < highs).tolist():
                    found[lows[piece] : highs[piece]] = rows[bisect_right(borders, piece) - 1]
                seen.update(np.unique(pieces["source"] >> FLAG_BITS).tolist())
            if found.min() >= 0 or min(map(len, seen_documents)) > 2 * GROUP:
                break
        return found

    def _first_document(self, row: int) -> int:
        pieces, _ = self.pieces(row, row + 1)
        return int(pieces["source"][0]) >> FLAG_BITS

    def _ranges_from(self, row: int, is_forward: bool) -> Iterator[range]:
        """Yield ever longer ranges of rows, from `row` to the plan's end or back to its start."""
        size = 16
        while row != (len(self) if is_forward else 0):
            next_row = min(row + size, len(self)) if is_forward else max(row - size, 0)
            yield range(min(row, next_row), max(row, next_row))
            row = next_row
            size = min(2 * size, GROUP)


def _open_or_write(
    documents: Documents, layout: Layout, key: str, is_whole: bool = False
) -> Container:
    """Keep the plan in the corpus, or in the cache if the corpus cannot be written to.

    With `is_whole`, a stored plan is used only once all of it has been checked.
    """
    name = f"plans/{documents.fingerprint}-{key}.plan"
    in_corpus, in_cache = documents.folder.path / name, cache_folder() / name
    # A remote plan's pages are cached after the chunks', at an offset that its key decides, so
    # that several plans seldom overwrite one another.
    slot = documents.disk_slot(documents.stored_bytes + int(key, 16) % documents.stored_bytes)

    for path, disk_slot in ((in_corpus, slot), (in_cache, None)):
        with suppress(DamagedError, OSError):
            if is_whole:
                Container(path).verify()
            return _open(path, disk_slot)
    with suppress(OSError):
        if isinstance(in_corpus, Url):  # A bucket would refuse the upload only after the planning.
            probe = temporary_name(in_corpus)
            write_bytes(probe, b"")
            probe.unlink()
        _write(in_corpus, documents, layout)
        return _open(in_corpus, slot)
    _write(in_cache, documents, layout)
    return _open(in_cache)


def _open(path: Location, slot: DiskSlot | None = None) -> Container:
    return Container(path, _REMEDY, PageCache(), disk_slot=slot)


def _write(path: Location, documents: Documents, layout: Layout) -> None:
    account, piece_count = Account(), 0
    # A container takes one array after the other, so the rows' starts wait in a temporary file.
    with atomic_write(path) as pending, tempfile.TemporaryFile() as row_starts:
        out = ContainerWriter(pending.file, SMALL_PAGE)
        for rows in plan_rows(documents, layout, account):
            out.append("pieces", np.ascontiguousarray(rows.pieces).view("<i8"))
            row_starts.write((piece_count + rows.row_starts).astype("<i8").tobytes())
            piece_count += len(rows.pieces)
        row_starts.seek(0)
        while data := row_starts.read(1 << 20):
            out.append("rows", np.frombuffer(data, "<i8"))
        out.append("rows", np.array([piece_count], np.int64))
        out.finish(account)


def key_of(value: object) -> str:
    """Hash a dataclass by its class's name and its compared fields, and so all that it holds."""
    return digest(_as_json(value))


def _as_json(value: object) -> object:
    if isinstance(value, type):
        return value.__name__
    if is_dataclass(value):
        compared = (field.name for field in fields(value) if field.compare)
        return [type(value).__name__, {name: _as_json(getattr(value, name)) for name in compared}]
    return list(map(_as_json, value)) if isinstance(value, list | tuple) else value
