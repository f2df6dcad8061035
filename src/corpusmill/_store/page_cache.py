"""Two caches for the pages of containers: one in memory, and one on disk for remote files."""

import os
import shutil
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from corpusmill._base.files import cache_folder
from corpusmill._base.units import parse_size

PageKey = tuple[str, int]  # It is the file's checksum and the page's number.

_SIZE_VARIABLE = "CORPUSMILL_REMOTE_CACHE"
_DEFAULT_SIZE = 10 * 10**9
_MIN_FREE_BYTES = 5 * 10**9  # Checkpoints need the disk more than this cache does.
_FILE_BYTES = 1 << 24


class PageCache:
    """The pages that were read last. A corpus's files share one, so memory does not grow with it.

    Threads use it without a lock, because a DataLoader's fork could inherit a lock that is held.
    Hence any key may vanish between two statements.
    """

    def __init__(self, pages: int = 1024) -> None:
        self._capacity = pages
        self._pages: OrderedDict[PageKey, bytes] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        """Give each worker of a DataLoader an empty cache."""
        return PageCache, (self._capacity,)

    def get(self, key: PageKey) -> bytes | None:
        try:
            self._pages.move_to_end(key)
            return self._pages[key]
        except KeyError:
            return None

    def put(self, key: PageKey, page: bytes) -> None:
        self._pages[key] = page
        if len(self._pages) > self._capacity:
            with suppress(KeyError):
                self._pages.popitem(last=False)


def disk_cache_folder() -> Path:
    return cache_folder() / "remote"


class DiskCache:
    """Pages of remote files, kept on this machine's disk in a ring of fixed size.

    A page's offset in the ring follows from its place in its corpus, and a reader knows the page's
    checksum. So the ring needs no index, no lock and no clean-up, and all processes of a machine
    share it. A page that another has overwritten, or that a kill has torn, is fetched again.

    The ring is stored as numbered files of up to 16 MiB.
    """

    def __init__(self) -> None:
        self._folder = disk_cache_folder()
        if chosen_size := os.environ.get(_SIZE_VARIABLE):
            self._size = parse_size(chosen_size, _SIZE_VARIABLE)
            self._min_free_bytes = 0
        else:
            self._size = _DEFAULT_SIZE
            self._min_free_bytes = _MIN_FREE_BYTES
        self._delete_excess()

    def _delete_excess(self) -> None:
        """Delete the files that reach beyond the ring's end, in case its size has been lowered."""
        with suppress(OSError):
            for path in self._folder.glob("*.pages"):
                room = _FILE_BYTES
                if path.stem.isdigit():
                    room = self._size - int(path.stem) * _FILE_BYTES
                if path.stat().st_size > room:
                    path.unlink(missing_ok=True)

    def read(self, offset: int, size: int) -> bytes:
        """Return whatever lies there, with zeros where nothing does. The caller must check it."""
        parts = []
        for path, file_offset, count in self._locate(offset, size):
            data = b""
            with suppress(OSError), path.open("rb") as file:
                file.seek(file_offset)
                data = file.read(count)
            parts.append(data.ljust(count, b"\0"))
        return b"".join(parts)

    def write(self, offset: int, data: bytes) -> None:
        """Store the data if that is possible. The cache only saves time, so this never fails."""
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free < self._min_free_bytes:
                return
            written = 0
            for path, file_offset, count in self._locate(offset, len(data)):
                path.touch()
                with path.open("r+b") as file:
                    file.seek(file_offset)
                    written += file.write(data[written : written + count])

    def _locate(self, offset: int, size: int) -> Iterator[tuple[Path, int, int]]:
        """Yield each file that a range of the ring lies in, with the offset and the bytes there."""
        while size and self._size:
            offset %= self._size
            number, file_offset = divmod(offset, _FILE_BYTES)
            count = min(size, _FILE_BYTES - file_offset, self._size - offset)
            yield self._folder / f"{number}.pages", file_offset, count
            offset += count
            size -= count


class DiskSlot(NamedTuple):
    """Where in a disk cache a remote file's first byte belongs."""

    cache: DiskCache
    offset: int
