"""The file format of chunks, plans and checkpoints: named arrays with a checksum for every page.

Every read is checked, so a damaged file cannot reach a model, yet only the pages that are used are
read. A file with the arrays ids = [7, 8, 9] (uint16) and offsets = [0, 3] (int64) looks like this:

    byte   size
    0      6      the ids
    6      16     the offsets
    22     8      a 64-bit checksum for each page of the arrays; here there is one page
    30     73     the footer: {"size":22,"arrays":{"ids":["<u2",0,3],"offsets":["<i8",6,2]},
                  "about":{}}, in which an array has its type, its first byte and its length
    103    8      the footer's size
    111    16     the file's checksum, which covers the pages' checksums and the footer
    127    8      the magic bytes, of which the last tells the format and the size of a page

The footer comes last, so that a writer can stream arrays whose lengths it does not know yet. Its
"about" holds whatever else the writer wants to keep, as JSON.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.errors import DamagedError
from corpusmill._base.files import Location, display_path, read_bytes, refuse_newer, retry
from corpusmill._store.page_cache import DiskSlot, PageCache

PAGE = 1 << 16
SMALL_PAGE = 1 << 14  # This suits a file that is read a little at a time.

_MAGIC_PREFIX = b"cmill\r\n"
_PAGE_BY_MAGIC = {_MAGIC_PREFIX + b"1": PAGE, _MAGIC_PREFIX + b"s": SMALL_PAGE}
_MAGIC_BY_PAGE = {page: magic for magic, page in _PAGE_BY_MAGIC.items()}
_TRAILER = struct.Struct("<Q16s8s")  # It has the footer's size, the checksum and the magic bytes.
_PAGE_SUM_BYTES = 8
_USUAL_FOOTER_BYTES = 2048
_PAGES_VERIFIED_AT_ONCE = 64
_LONG_READ_BYTES = 3 * PAGE


class _Array(msgspec.Struct, array_like=True):
    dtype: str
    start: int
    count: int


class _Footer(msgspec.Struct):
    size: int  # The arrays take this many bytes together.
    arrays: dict[str, _Array]
    about: msgspec.Raw


class ContainerWriter:
    """Streams arrays to an open file, and keeps only the pages' checksums in memory."""

    def __init__(self, file: BinaryIO, page: int = PAGE) -> None:
        self._file = file
        self._page_size = page
        self._size = 0
        self._arrays: dict[str, _Array] = {}
        self._page_hash = xxhash.xxh3_64()
        self._page_sums: list[int] = []

    def append(self, name: str, values: NDArray[Any]) -> None:
        """Add to an array. Arrays must be written one after the other, never in turns."""
        values = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).ravel()
        array = self._arrays.setdefault(name, _Array(values.dtype.str, self._size, 0))
        array.count += len(values)
        data = values.view(np.uint8).data
        self._file.write(data)
        while data:
            room = self._page_size - self._size % self._page_size
            part, data = data[:room], data[room:]
            self._page_hash.update(part)
            self._size += len(part)
            if len(part) == room:
                self._page_sums.append(self._page_hash.intdigest())
                self._page_hash.reset()

    def finish(self, about: object) -> str:
        """Write the footer and return the checksum, which covers the whole file."""
        if self._size % self._page_size:
            self._page_sums.append(self._page_hash.intdigest())
        about_json = msgspec.Raw(msgspec.json.encode(about, order="deterministic"))
        footer = msgspec.json.encode(_Footer(self._size, self._arrays, about_json))
        sums_and_footer = np.array(self._page_sums, "<u8").tobytes() + footer
        checksum = xxhash.xxh3_128_digest(sums_and_footer)
        trailer = _TRAILER.pack(len(footer), checksum, _MAGIC_BY_PAGE[self._page_size])
        self._file.write(sums_and_footer + trailer)
        return checksum.hex()


class Container:
    """Reads a container. Whatever is wrong with the file raises `DamagedError`.

    `remedy` is the sentence that ends such an error. Giving `size` saves asking a remote store for
    it. With a `disk_slot`, the pages that are fetched are kept on this machine's disk too.
    """

    def __init__(
        self,
        path: Location,
        remedy: str = "",
        cache: PageCache | None = None,
        size: int | None = None,
        disk_slot: DiskSlot | None = None,
    ) -> None:
        self.path = path
        self._remedy = remedy
        self._cache = cache or PageCache(0)
        self._disk_slot = disk_slot
        try:
            self.size = size or retry(lambda: path.stat().st_size)
            self._read_footer()
        except FileNotFoundError:
            raise self.damaged("is missing") from None

    def damaged(self, how: str) -> DamagedError:
        return DamagedError(f"{display_path(self.path)} {how}. {self._remedy}".strip())

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def count(self, name: str) -> int:
        """Return an array's length."""
        return self._arrays[name].count

    def read(
        self, name: str, start: int = 0, stop: int | None = None, *, cache_long: bool = True
    ) -> NDArray[Any]:
        """Return a read-only slice of an array.

        Turn `cache_long` off if a long slice is unlikely to be wanted again, so that it does not
        push other pages out of the cache.
        """
        array = self._arrays[name]
        dtype = np.dtype(array.dtype)
        count = (array.count if stop is None else stop) - start
        if count <= 0:
            return np.empty(0, dtype)
        begin = array.start + start * dtype.itemsize
        end = begin + count * dtype.itemsize
        if end - begin > _LONG_READ_BYTES and not cache_long:
            data = self._load(*self._pages_covering(begin, end))
        else:
            data = b"".join(self._cached_pages(*self._pages_covering(begin, end)))
        return np.frombuffer(data, dtype, count, begin % self._page_size)

    def fetch_after(self, name: str) -> None:
        """Bring all the arrays that follow this one into the cache, in one read."""
        array = self._arrays[name]
        end = array.start + array.count * np.dtype(array.dtype).itemsize
        self._cached_pages(*self._pages_covering(end, self._data_size))

    def verify(self) -> None:
        """Read and check every page."""
        page_count = len(self._page_sums)
        for first in range(0, page_count, _PAGES_VERIFIED_AT_ONCE):
            self._load(first, min(first + _PAGES_VERIFIED_AT_ONCE, page_count))

    def _read_footer(self) -> None:
        # This guess usually gets all that follows the arrays, which saves a second request.
        data = self._read_end(_PAGE_SUM_BYTES * (self.size // PAGE) + _USUAL_FOOTER_BYTES)
        footer_size, checksum, magic = _TRAILER.unpack(data[-_TRAILER.size :])
        trailer_start = self.size - _TRAILER.size
        if magic.startswith(_MAGIC_PREFIX) and magic[-1:].isdigit():
            # A newer format must not pass for damage, because a damaged file is overwritten.
            refuse_newer(int(magic[-1:]), 1, display_path(self.path))
        if magic not in _PAGE_BY_MAGIC or footer_size > trailer_start:
            raise self.damaged("is cut short or altered")
        self._page_size = _PAGE_BY_MAGIC[magic]

        # Before the footer there are only pages, each with its checksum. The last may be short.
        page_count = -(-(trailer_start - footer_size) // (self._page_size + _PAGE_SUM_BYTES))
        sums_size = _PAGE_SUM_BYTES * page_count
        needed = sums_size + footer_size + _TRAILER.size
        if needed > len(data):
            data = self._read_end(needed)
        sums_and_footer = data[-needed : -_TRAILER.size]
        if xxhash.xxh3_128_digest(sums_and_footer) != checksum:
            raise self.damaged("is altered: its checksum is wrong")
        footer = msgspec.json.decode(sums_and_footer[sums_size:], type=_Footer)
        if footer.size + len(sums_and_footer) != trailer_start:
            raise self.damaged("is altered: its size is wrong")

        self.checksum: str = checksum.hex()
        self.about = bytes(footer.about)
        self._page_sums = np.frombuffer(sums_and_footer, "<u8", page_count)
        self._data_size = footer.size
        self._arrays = footer.arrays

    def _read_end(self, size: int) -> bytes:
        """Read the file's last `size` bytes, and check that it ends where it should."""
        size = min(size, self.size)
        data = read_bytes(self.path, self.size - size)
        if len(data) > size:
            raise self.damaged("is altered at its end")
        if len(data) < size or size < _TRAILER.size:
            raise self.damaged("is cut short")
        return data

    def _pages_covering(self, begin: int, end: int) -> tuple[int, int]:
        """Turn a range of bytes into the range of pages that holds it."""
        return begin // self._page_size, -(-end // self._page_size)

    def _cached_pages(self, first: int, stop: int) -> list[bytes]:
        """Return a range of pages. One read gets all those that the cache lacks."""
        pages = [self._cache.get((self.checksum, number)) or b"" for number in range(first, stop)]
        missing = [index for index, page in enumerate(pages) if not page]
        if missing:
            data = self._load(first + missing[0], first + missing[-1] + 1)
            for index, offset in enumerate(range(0, len(data), self._page_size), missing[0]):
                pages[index] = data[offset : offset + self._page_size]
                self._cache.put((self.checksum, first + index), pages[index])
        return pages

    def _load(self, first: int, stop: int) -> bytes:
        """Read and check a range of pages, from the disk cache if it has them intact."""
        begin = first * self._page_size
        size = min(stop * self._page_size, self._data_size) - begin
        slot = self._disk_slot
        if slot:
            data = slot.cache.read(slot.offset + begin, size)
            with suppress(DamagedError):
                self._check(data, first, stop)
                return data
        try:
            data = read_bytes(self.path, begin, size)
        except FileNotFoundError:
            raise self.damaged("is missing") from None
        self._check(data, first, stop)
        if slot:
            slot.cache.write(slot.offset + begin, data)
        return data

    def _check(self, data: bytes, first: int, stop: int) -> None:
        view, size = memoryview(data), self._page_size
        for index, expected in enumerate(self._page_sums[first:stop].tolist()):
            if xxhash.xxh3_64_intdigest(view[index * size : (index + 1) * size]) != expected:
                raise self.damaged(f"is altered near byte {(first + index) * size:,}")
