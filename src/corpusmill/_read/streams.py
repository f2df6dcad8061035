"""Byte streams: reads that are retried, a look ahead for sniffing, and decompression."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, Protocol

from corpusmill._base.files import retry
from corpusmill._base.urls import retry_file_request
from corpusmill._read.blocks import BLOCK

_LEAST_READ = 1 << 14  # so that sniffing a small file takes one read


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class SteadyFile(io.RawIOBase):
    """A file that is opened again where it was when a read fails."""

    def __init__(self, opener: Callable[[], BinaryIO], size: int, url: str | None) -> None:
        self._opener, self._size = opener, size
        self._insist = partial(retry_file_request, url) if url else retry
        self._file: BinaryIO | None = None
        self._at = 0
        self.consumed = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._insist(lambda: self._read(size))
        self._at += len(data)
        self.consumed += len(data)
        return data

    def _read(self, size: int) -> bytes:
        try:
            self._file = self._file or self._opener()
            if self._file.tell() != self._at:
                self._file.seek(self._at)
            return self._file.read(size)
        except Exception:
            self._drop()
            raise

    def _drop(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._file = None

    def close(self) -> None:
        self._drop()
        super().close()


class Stream:
    def __init__(self, inner: Readable) -> None:
        self._inner = inner
        self._ahead = b""
        self._ended = False
        self.offset = 0
        # Only where these are the file's own bytes can reading start in the middle.
        self.file = inner if isinstance(inner, SteadyFile) else None

    def peek(self, size: int = BLOCK) -> bytes:
        parts, held = [self._ahead], len(self._ahead)
        if held >= size or self._ended:
            return self._ahead[:size]
        while held < size and not self._ended:
            parts.append(self._inner.read(max(size - held, _LEAST_READ if self.file else 0)))
            held += len(parts[-1])
            self._ended = not parts[-1]
        self._ahead = b"".join(part for part in parts if part)
        return self._ahead[:size]

    def read(self, size: int = BLOCK) -> bytes:
        """Fewer than `size` bytes only at the end."""
        data = self.peek(size)
        self._ahead = self._ahead[len(data) :]
        self.offset += len(data)
        return data

    def readinto(self, buffer: memoryview) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def jump(self, offset: int) -> None:
        assert self.file
        self.offset = self.file.seek(offset)
        self._ahead, self._ended = b"", False


class _Joined:
    """bz2 or xz streams end to end. The standard readers stop silently at a damaged later one."""

    def __init__(self, stream: Stream, new: Callable[[], Any]) -> None:
        self._stream, self._new, self._current = stream, new, new()

    def read(self, size: int) -> bytes:
        while True:
            packed = b""
            if self._current.eof:
                packed = self._current.unused_data
                while not (packed := packed.lstrip(b"\0")):  # padding
                    if not (packed := self._stream.read(1 << 16)):
                        return b""
                self._current = self._new()
            elif self._current.needs_input and not (packed := self._stream.read(1 << 16)):
                raise EOFError("it ends before its end marker")
            if data := self._current.decompress(packed, size):
                return bytes(data)


def decompressed(stream: Stream) -> Stream:
    """Goes by the first bytes, since downloads are often named wrongly. A cut stream raises."""
    magic = stream.peek(10)
    source: Any = stream
    if magic.startswith(b"\x1f\x8b"):
        from zlib_ng import gzip_ng

        return Stream(gzip_ng.GzipNGFile(fileobj=source, mode="rb"))  # type: ignore[no-untyped-call]
    if magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        # The zstandard package's reader ends a truncated file without a word.
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        return Stream(zstd.ZstdFile(source))
    if magic.startswith(b"BZh") and magic[4:] in (b"1AY&SY", b"\x17rE8P\x90"):
        import bz2

        return Stream(_Joined(stream, bz2.BZ2Decompressor))
    if magic.startswith(b"\xfd7zXZ\x00"):
        import lzma

        return Stream(_Joined(stream, lzma.LZMADecompressor))
    return stream


@contextmanager
def random_access(stream: Stream) -> Iterator[Any]:
    """For formats with an index at the end. Anything but a plain file is copied to disk first."""
    if stream.file:
        stream.file.seek(0)
        yield stream.file
        return
    import tempfile

    with tempfile.TemporaryFile() as copy:
        while data := stream.read():
            copy.write(data)
        copy.seek(0)
        yield copy
