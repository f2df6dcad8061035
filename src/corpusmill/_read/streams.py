"""Byte streams: reads that are retried, a look ahead for sniffing, and decompression."""

import errno
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, Protocol

import xxhash

from corpusmill._base.errors import explain_os_errors
from corpusmill._base.files import retry
from corpusmill._base.urls import retry_file_request
from corpusmill._read.blocks import BLOCK_SIZE

_MIN_FILE_READ = 1 << 14  # A small file is sniffed and read with a single request.
_COMPRESSED_READ = 1 << 18


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class _ByteRange:
    """Consecutive bytes that were read from a file, known by their hash."""

    def __init__(self, start: int) -> None:
        self.start = self.stop = start
        self.hash = xxhash.xxh3_64()

    def add(self, data: bytes) -> None:
        self.hash.update(data)
        self.stop += len(data)


class RetryingFile(io.RawIOBase):
    """A local or remote file. When a read fails, it is opened again at the same position."""

    def __init__(self, opener: Callable[[], BinaryIO], size: int, url: str | None) -> None:
        self._opener, self._size = opener, size
        self._retry = partial(retry_file_request, url) if url else retry
        self._file: BinaryIO | None = None
        self._is_remote = url is not None
        self._position = 0
        self._ranges: list[_ByteRange] = []
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._retry(lambda: self._read_once(size))
        if not self._is_remote:
            if not self._ranges or self._ranges[-1].stop != self._position:
                self._ranges.append(_ByteRange(self._position))
            self._ranges[-1].add(data)
        self._position += len(data)
        self.bytes_read += len(data)
        return data

    def is_as_it_was_read(self) -> bool:
        """Read a local file's bytes again, and tell whether they are still the same."""
        with RetryingFile(self._opener, self._size, None) as file:
            for part in self._ranges:
                again = _ByteRange(file.seek(part.start))
                while data := file.read(min(BLOCK_SIZE, part.stop - again.stop)):
                    again.add(data)
                if again.hash.digest() != part.hash.digest():
                    return False
        return True

    def _read_once(self, size: int) -> bytes:
        try:
            self._file = self._file or self._opener()
            if self._file.tell() != self._position:
                self._file.seek(self._position)
            data = self._file.read(size)
            if self._is_remote and size and not data and self._position < self._size:
                raise OSError(errno.EIO, f"It ends at byte {self._position:,} of {self._size:,}")
            return data
        except Exception:
            self._close_file()
            raise

    def _close_file(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._file = None

    def close(self) -> None:
        self._close_file()
        super().close()


class Stream:
    """Bytes in order, with a look ahead of any size.

    `io.BufferedReader.peek` will not do, as it returns only what its buffer happens to hold.
    """

    def __init__(self, inner: Readable) -> None:
        self._inner = inner
        self._buffer = b""
        self._has_ended = False
        self.offset = 0
        # This is set only if the bytes are the file's own, so that reading can start anywhere.
        self.file = inner if isinstance(inner, RetryingFile) else None

    def peek(self, size: int = BLOCK_SIZE) -> bytes:
        """Return what `read` would, without moving on."""
        held = len(self._buffer)
        if held >= size or self._has_ended:
            return self._buffer[:size]
        parts = [self._buffer] if held else []
        while held < size:
            part = self._inner.read(max(size - held, _MIN_FILE_READ if self.file else 0))
            if not part:
                self._has_ended = True
                break
            parts.append(part)
            held += len(part)
        self._buffer = b"".join(parts)
        return self._buffer[:size]

    def read(self, size: int = BLOCK_SIZE) -> bytes:
        """Return `size` bytes, or fewer at the end."""
        data = self.peek(size)
        self._buffer = self._buffer[len(data) :]
        self.offset += len(data)
        return data

    def readinto(self, buffer: memoryview) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek_file(self, offset: int) -> None:
        """Go on from an offset of the file. Only a stream that has a `file` can."""
        assert self.file
        self.offset = self.file.seek(offset)
        self._buffer, self._has_ended = b"", False


class _MultiStreamDecompressor:
    """Reads bz2, xz or zstd streams that lie end to end, as parallel compressors write them.

    `bz2.open` and `lzma.open` can take a damaged later stream for trailing rubbish and end without
    a word, and they do not go on after padding. On two small streams they differed from this class
    in 97 of 100 files with a flipped bit in the second, and in all 100 with padding between them.
    `ZstdFile` reads 8 kB at a time, which is slower, and keeps other threads waiting.
    """

    def __init__(self, stream: Stream, new_decompressor: Callable[[], Any]) -> None:
        self._stream, self._new_decompressor = stream, new_decompressor
        self._decompressor = new_decompressor()

    def read(self, size: int) -> bytes:
        while True:
            compressed = b""
            if self._decompressor.eof:
                compressed = self._start_of_next_stream()
                if not compressed:
                    return b""
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input:
                compressed = self._stream.read(_COMPRESSED_READ)
                if not compressed:
                    raise EOFError("it ends before its end marker")
            if data := self._decompressor.decompress(compressed, size):
                return bytes(data)

    def _start_of_next_stream(self) -> bytes:
        """Skip the zeros that may pad a stream. The result is empty at the end of the file."""
        start: bytes = self._decompressor.unused_data.lstrip(b"\0")
        while not start and (more := self._stream.read(_COMPRESSED_READ)):
            start = more.lstrip(b"\0")
        return start


def decompressed(stream: Stream) -> Stream:
    """Undo any compression. A stream that is cut short raises an error when it is read.

    The first bytes decide, since downloads are often named wrongly.
    """
    magic = stream.peek(10)
    file_like: Any = stream
    if magic.startswith(b"\x1f\x8b"):
        from zlib_ng import gzip_ng

        return Stream(gzip_ng.GzipNGFile(fileobj=file_like, mode="rb"))  # type: ignore[no-untyped-call]
    if magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        # The zstandard package is not used, as its reader ends a truncated file without a word.
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        return Stream(_MultiStreamDecompressor(stream, zstd.ZstdDecompressor))
    if magic.startswith(b"BZh") and magic[4:] in (b"1AY&SY", b"\x17rE8P\x90"):
        import bz2

        return Stream(_MultiStreamDecompressor(stream, bz2.BZ2Decompressor))
    if magic.startswith(b"\xfd7zXZ\x00"):
        import lzma

        return Stream(_MultiStreamDecompressor(stream, lzma.LZMADecompressor))
    return stream


@contextmanager
def random_access(stream: Stream) -> Iterator[Any]:
    """Yield a file that can seek, for formats with an index at the end.

    A stream that is decompressed, or comes from an archive, is first copied to a temporary file.
    """
    if stream.file:
        stream.file.seek(0)
        yield stream.file
        return
    import tempfile

    with tempfile.TemporaryFile() as copy:
        while data := stream.read():
            with explain_os_errors(f"The temporary folder {tempfile.gettempdir()}"):
                copy.write(data)
        copy.seek(0)
        yield copy
