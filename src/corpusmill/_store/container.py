"""The file format of chunks, plans and checkpoints: named arrays with a checksum for every page.

    arrays | a 64-bit sum per page | footer (JSON) | footer size | checksum | magic

Every read is checked, so a damaged file cannot reach a model, yet only the pages used are read.
"""

import struct
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.errors import DamagedError
from corpusmill._base.files import read_bytes, refuse_newer, retrying, shown

PAGE = 1 << 16
_MAGIC = b"cmill\r\n1"
_TAIL = struct.Struct("<Q16s8s")
_PAGES_A_READ = 64


class _Array(msgspec.Struct, array_like=True):
    dtype: str
    start: int
    count: int


class _Footer(msgspec.Struct):
    size: int
    arrays: dict[str, _Array]
    about: msgspec.Raw


class ContainerWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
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
            part, data = data[: PAGE - self._size % PAGE], data[PAGE - self._size % PAGE :]
            self._page.update(part)
            self._size += len(part)
            if self._size % PAGE == 0:
                self._sums.append(self._page.intdigest())
                self._page.reset()

    def finish(self, about: object) -> str:
        """Write the footer and return the checksum, which covers the whole file."""
        if self._size % PAGE:
            self._sums.append(self._page.intdigest())
        raw = msgspec.Raw(msgspec.json.encode(about, order="deterministic"))
        footer = msgspec.json.encode(_Footer(self._size, self._arrays, raw))
        covered = np.array(self._sums, "<u8").tobytes() + footer
        checksum = xxhash.xxh3_128_digest(covered)
        self._file.write(covered + _TAIL.pack(len(footer), checksum, _MAGIC))
        return checksum.hex()


class PageCache:
    """The pages read last, shared by the files of a corpus so that memory does not grow with it."""

    def __init__(self, size: int = 64 << 20) -> None:
        self._most = size // PAGE
        self._pages: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return PageCache, (self._most * PAGE,)  # a DataLoader worker starts with an empty one

    def get(self, key: tuple[str, int]) -> bytes | None:
        with self._lock:
            if key in self._pages:
                self._pages.move_to_end(key)
            return self._pages.get(key)

    def put(self, key: tuple[str, int], page: bytes) -> None:
        with self._lock:
            self._pages[key] = page
            if len(self._pages) > self._most:
                self._pages.popitem(last=False)


class Container:
    def __init__(self, path: Path, remedy: str = "", cache: PageCache | None = None) -> None:
        self.path = path
        self._remedy = remedy
        self._cache = cache or PageCache(0)
        try:
            self.size = retrying(path.stat).st_size
        except FileNotFoundError:
            raise self.damaged("is missing") from None
        self._read_footer()

    def damaged(self, how: str) -> DamagedError:
        return DamagedError(f"{shown(self.path)} {how}. {self._remedy}".strip())

    def _read_footer(self) -> None:
        end = self.size - _TAIL.size
        if end < 0:
            raise self.damaged("is cut short")
        footer_size, checksum, magic = _TAIL.unpack(read_bytes(self.path, end))
        pages = -(-(end - footer_size) // (PAGE + 8))
        if magic[:-1] == _MAGIC[:-1] and magic[-1:].isdigit():  # damage would be overwritten
            refuse_newer(int(magic[-1:]), int(_MAGIC[-1:]), shown(self.path))
        if magic != _MAGIC or footer_size > end:
            raise self.damaged("is cut short or altered")
        covered = read_bytes(self.path, max(0, end - footer_size - 8 * pages))[: -_TAIL.size]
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

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """A read-only slice of an array."""
        array = self._arrays[name]
        dtype = np.dtype(array.dtype)
        count = (array.count if stop is None else stop) - start
        if count <= 0:
            return np.empty(0, dtype)
        begin = array.start + start * dtype.itemsize
        first, last = begin // PAGE, (begin + count * dtype.itemsize - 1) // PAGE
        pages: list[bytes] = []
        while (number := first + len(pages)) <= last:
            page = self._cache.get((self.checksum, number))
            pages += [page] if page else self._load(number, last + 1)
        return np.frombuffer(b"".join(pages), dtype, count, begin - first * PAGE)

    def verify(self) -> None:
        for first in range(0, len(self._sums), _PAGES_A_READ):
            self._load(first, min(first + _PAGES_A_READ, len(self._sums)))

    def _load(self, first: int, stop: int) -> list[bytes]:
        try:
            size = min(stop * PAGE, self._data_size) - first * PAGE
            data = read_bytes(self.path, first * PAGE, size)
        except FileNotFoundError:
            raise self.damaged("is missing") from None
        pages = [data[i * PAGE : (i + 1) * PAGE] for i in range(stop - first)]
        for number, page in enumerate(pages, start=first):
            if xxhash.xxh3_64_intdigest(page) != int(self._sums[number]):
                raise self.damaged(f"is altered near byte {number * PAGE:,}")
            self._cache.put((self.checksum, number), page)
        return pages
