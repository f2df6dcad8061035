"""Pages of remote files, kept on this disk in a ring of fixed size.

A page's place follows from its place in its corpus, and a reader knows its checksum. So the ring
needs no index, no lock and no clean-up, and all processes of a machine share it: what another page
has overwritten, or a kill has torn, is fetched again.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from corpusmill._base.files import cache_folder
from corpusmill._base.units import parse_size

_SIZE = "CORPUSMILL_REMOTE_CACHE"
_USUAL, _LEFT_FREE = 10 * 10**9, 5 * 10**9
_PART = 1 << 24  # bytes in each of its files, at most


def spool_folder() -> Path:
    return cache_folder() / "remote"


class Spool:
    def __init__(self) -> None:
        chosen = os.environ.get(_SIZE)
        self._folder, self._size = spool_folder(), parse_size(chosen, _SIZE) if chosen else _USUAL
        self._left_free = 0 if chosen else _LEFT_FREE  # checkpoints need the disk more
        with suppress(OSError):
            for path in self._folder.glob("*.pages"):  # the size may have been lowered
                room = self._size - int(path.stem) * _PART if path.stem.isdigit() else _PART
                if path.stat().st_size > room:
                    path.unlink(missing_ok=True)

    def _parts(self, at: int, size: int) -> Iterator[tuple[Path, int, int]]:
        while size and self._size:
            number, offset = divmod(at % self._size, _PART)
            count = min(size, _PART - offset, self._size - at % self._size)
            yield self._folder / f"{number}.pages", offset, count
            at, size = at + count, size - count

    def read(self, at: int, size: int) -> bytes:
        """Whatever lies there."""
        found = []
        for path, offset, count in self._parts(at, size):
            data = b""
            with suppress(OSError), path.open("rb") as file:
                file.seek(offset)
                data = file.read(count)
            found.append(data.ljust(count, b"\0"))
        return b"".join(found)

    def write(self, at: int, data: bytes) -> None:
        with suppress(OSError):  # it only saves time
            self._folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free < self._left_free:
                return
            done = 0
            for path, offset, count in self._parts(at, len(data)):
                path.touch()
                with path.open("r+b") as file:
                    file.seek(offset)
                    done += file.write(data[done : done + count])
