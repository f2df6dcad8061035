"""A file of JSON lines that grows a line at a time, and that a kill may tear at any byte."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from corpusmill._base.files import read_bytes, retry, write_bytes

T = TypeVar("T")


def whole_lines(data: bytes, kind: type[T]) -> Iterator[T]:
    """Parse JSON lines, leaving out those that are torn or of another kind."""
    decoder = msgspec.json.Decoder(kind)
    for line in data.splitlines():
        with suppress(ValueError):
            yield decoder.decode(line)


class Journal(Generic[T]):
    """Each line is a struct or a dict. A torn line is lost, and no other. Threads may share it."""

    def __init__(self, path: Path, kind: type[T]) -> None:
        self.path, self._kind = path, kind
        self._lock = threading.Lock()
        self._may_be_torn = True

    def read(self) -> list[T]:
        """Return the whole lines. A file that is not there has none."""
        try:
            return list(whole_lines(read_bytes(self.path), self._kind))
        except FileNotFoundError:
            return []

    def append(self, line: T) -> None:
        data = msgspec.json.encode(line) + b"\n"
        with self._lock:
            if self._may_be_torn and self._is_torn():
                data = b"\n" + data
            self._may_be_torn = True  # A full disk can tear this line too.
            # The file is closed each time, because only then does a mounted drive upload it.
            with self.path.open("ab") as file:
                file.write(data)
            self._may_be_torn = False

    def rewrite(self, lines: Iterable[T]) -> None:
        """Replace all the lines at once."""
        with self._lock:
            write_bytes(self.path, msgspec.json.Encoder().encode_lines(lines))
            self._may_be_torn = False

    def _is_torn(self) -> bool:
        try:
            size = retry(self.path.stat).st_size
        except FileNotFoundError:
            return False
        return size > 0 and read_bytes(self.path, size - 1) != b"\n"
