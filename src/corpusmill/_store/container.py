"""The file format of chunks, plans and checkpoints: named arrays with a checksum for every page.

    arrays | a 64-bit sum per page | footer (JSON) | footer size | checksum | magic

Every read is checked, so a damaged file cannot reach a model, yet only the pages used are read.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO, TypeVar

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.errors import DamagedError
from corpusmill._base.files import Location, display_path, read_bytes, refuse_newer, retry
from corpusmill._store.page_cache import PageCache
from corpusmill._store.spool import Spool

T = TypeVar("T")

PAGE, SMALL_PAGE = 1 << 16, 1 << 14  # small ones for a file that is read in small pieces
_MAGIC = b"cmill\r\n"
_PAGES = {_MAGIC + b"1": PAGE, _MAGIC + b"s": SMALL_PAGE}
_USUAL_FOOTER = 2048
_TAIL = struct.Struct("<Q16s8s")
_PAGES_A_READ = 64
_LONG = 3 * PAGE


class _Array(msgspec.Struct, array_like=True):
    dtype: str
    start: int
    count: int


class _Footer(msgspec.Struct):
    size: int
    arrays: dict[str, _Array]
    about: msgspec.Raw


class ContainerWriter:
    def __init__(self, file: BinaryIO, page: int = PAGE) -> None:
        self._file, self._page_size = file, page
        self._size = 0
        self._arrays: dict[str, _Array] = {}
        self._page = xxhash.xxh3_64()
        self._sums: list[int] = []

    def append(self, name: str, values: NDArray[Any]) -> None:
        """Add to an array. Arrays are written one after the other, never in turns."""
        values = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).ravel()
        self._arrays.setdefault(name, _Array(values.dtype.str, self._size, 0)).count += len(values)
        data = values.view(np.uint8).data
        self._file.write(data)
        while data:
            room = self._page_size - self._size % self._page_size
            part, data = data[:room], data[room:]
            self._page.update(part)
            self._size += len(part)
            if len(part) == room:
                self._sums.append(self._page.intdigest())
                self._page.reset()

    def finish(self, about: object) -> str:
        """Write the footer and return the checksum, which covers the whole file."""
        if self._size % self._page_size:
            self._sums.append(self._page.intdigest())
        raw = msgspec.Raw(msgspec.json.encode(about, order="deterministic"))
        footer = msgspec.json.encode(_Footer(self._size, self._arrays, raw))
        covered = np.array(self._sums, "<u8").tobytes() + footer
        checksum = xxhash.xxh3_128_digest(covered)
        magic = next(magic for magic, page in _PAGES.items() if page == self._page_size)
        self._file.write(covered + _TAIL.pack(len(footer), checksum, magic))
        return checksum.hex()


class Container:
    def __init__(
        self,
        path: Location,
        remedy: str = "",
        cache: PageCache | None = None,
        size: int | None = None,
        spool: tuple[Spool, int] | None = None,
    ) -> None:
        """A known `size` saves a request. `spool` has the place there of the file's first byte."""
        self.path, self._remedy = path, remedy
        self._cache, self._spool = cache or PageCache(0), spool
        self.size = self._whether_there(lambda: size or retry(lambda: path.stat().st_size))
        self._read_footer()

    def damaged(self, how: str) -> DamagedError:
        return DamagedError(f"{display_path(self.path)} {how}. {self._remedy}".strip())

    def _whether_there(self, look: Callable[[], T]) -> T:
        try:
            return look()
        except FileNotFoundError:
            raise self.damaged("is missing") from None

    def _end(self, size: int) -> bytes:
        size = min(size, self.size)
        data = self._whether_there(lambda: read_bytes(self.path, self.size - size))
        if len(data) != size or size < _TAIL.size:
            raise self.damaged("is cut short" if len(data) <= size else "is altered at its end")
        return data

    def _read_footer(self) -> None:
        data = self._end(8 * (self.size // PAGE) + _USUAL_FOOTER)
        footer_size, checksum, magic = _TAIL.unpack(data[-_TAIL.size :])
        end = self.size - _TAIL.size
        if magic.startswith(_MAGIC) and magic[-1:].isdigit():  # damage would be overwritten
            refuse_newer(int(magic[-1:]), 1, display_path(self.path))
        if magic not in _PAGES or footer_size > end:
            raise self.damaged("is cut short or altered")
        self._page = _PAGES[magic]
        pages = -(-(end - footer_size) // (self._page + 8))
        needed = 8 * pages + footer_size + _TAIL.size
        covered = (data if needed <= len(data) else self._end(needed))[-needed : -_TAIL.size]
        if xxhash.xxh3_128_digest(covered) != checksum:
            raise self.damaged("is altered: its checksum is wrong")
        footer = msgspec.json.decode(covered[8 * pages :], type=_Footer)
        if footer.size + len(covered) != end:
            raise self.damaged("is altered: its size is wrong")
        self.checksum: str = checksum.hex()
        self.about = bytes(footer.about)
        self._sums = np.frombuffer(covered, "<u8", pages)
        self._data_size, self._arrays = footer.size, footer.arrays

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def count(self, name: str) -> int:
        return self._arrays[name].count

    def read(
        self, name: str, start: int = 0, stop: int | None = None, *, is_shared: bool = True
    ) -> NDArray[Any]:
        """A read-only slice of an array. A long one is cached only if others may want it too."""
        array = self._arrays[name]
        dtype = np.dtype(array.dtype)
        count = (array.count if stop is None else stop) - start
        if count <= 0:
            return np.empty(0, dtype)
        begin = array.start + start * dtype.itemsize
        end = begin + count * dtype.itemsize
        if end - begin > _LONG and not is_shared:
            data = self._load(begin // self._page, -(-end // self._page))
        else:
            data = b"".join(self._pages(begin, end))
        return np.frombuffer(data, dtype, count, begin % self._page)

    def fetch_after(self, name: str) -> None:
        """Bring all that follows an array into the cache, in one read."""
        array = self._arrays[name]
        self._pages(array.start + array.count * np.dtype(array.dtype).itemsize, self._data_size)

    def verify(self) -> None:
        for first in range(0, len(self._sums), _PAGES_A_READ):
            self._load(first, min(first + _PAGES_A_READ, len(self._sums)))

    def _pages(self, begin: int, end: int) -> list[bytes]:
        first, stop = begin // self._page, -(-end // self._page)
        pages = [self._cache.get((self.checksum, number)) or b"" for number in range(first, stop)]
        if missing := [at for at, page in enumerate(pages) if not page]:
            data = self._load(first + missing[0], first + missing[-1] + 1)
            for at, start in enumerate(range(0, len(data), self._page), missing[0]):
                pages[at] = data[start : start + self._page]
                self._cache.put((self.checksum, first + at), pages[at])
        return pages

    def _load(self, first: int, stop: int) -> bytes:
        begin = first * self._page
        size = min(stop * self._page, self._data_size) - begin
        if self._spool:
            spool, base = self._spool
            with suppress(DamagedError):
                return self._checked(spool.read(base + begin, size), first, stop)
        data = self._whether_there(lambda: read_bytes(self.path, begin, size))
        self._checked(data, first, stop)
        if self._spool:
            spool.write(base + begin, data)
        return data

    def _checked(self, data: bytes, first: int, stop: int) -> bytes:
        view = memoryview(data)
        for at, expected in enumerate(self._sums[first:stop].tolist()):
            if xxhash.xxh3_64_intdigest(view[at * self._page :][: self._page]) != expected:
                raise self.damaged(f"is altered near byte {(first + at) * self._page:,}")
        return data
