"""A file in an object store, with as much of `Path`'s interface as a corpus folder needs.

Every request is retried, and fails as an OSError whatever the client's own errors are.
"""

import errno
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from corpusmill._base.errors import CorpusmillError, first_line, require

T = TypeVar("T")

_URL = re.compile(r"[a-z][a-z0-9+]+://")
_VERSIONS = ("ETag", "etag", "generation", "mtime", "created")
# Seconds of retries. A store that never answered is more likely misspelt than down.
_PATIENCE, _FIRST_PATIENCE = 120.0, 5.0
_answered: set[str] = set()


def is_url(argument: str) -> bool:
    return bool(_URL.match(argument))


def filesystem_of(url: str) -> tuple[Any, str]:
    """fsspec's file system and the path in it. fsspec keeps one for each process and thread."""
    import fsspec

    if url.startswith(("s3://", "s3a://")):
        require("s3fs", "s3", url)
    try:
        system, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise CorpusmillError(f"{url} needs another package: {first_line(error)}.") from None
    except ValueError as error:
        raise CorpusmillError(f"{url} cannot be used ({first_line(error)}). Check it.") from None
    return system, path


def retry_request(address: str, request: Callable[[], T]) -> T:
    """Repeats a request while that may help, and then raises the client's own error."""
    store, began, pause = "/".join(address.split("/")[:3]), time.monotonic(), 0.05
    while True:
        try:
            answer = request()
        except Exception as error:  # each client has its own family of errors
            patience = _PATIENCE if store in _answered else _FIRST_PATIENCE
            if _lasting(error) or time.monotonic() - began > patience:
                raise
            time.sleep(pause := min(2 * pause, 5))
        else:
            _answered.add(store)
            return answer


def retry_file_request(address: str, request: Callable[[], T]) -> T:
    """The same, failing as a file on a disk does."""
    try:
        return retry_request(address, request)
    except CorpusmillError:
        raise
    except Exception as error:
        number = _lasting(error)
        cause = _cause(number, error) if number else first_line(error)
        raise OSError(number or errno.EHOSTUNREACH, cause, address) from error


class Stat(NamedTuple):
    st_size: int
    version: str  # changes with the content


def _stat(info: dict[str, Any]) -> Stat:
    return Stat(info.get("size") or 0, next((str(info[k]) for k in _VERSIONS if info.get(k)), ""))


@dataclass(frozen=True, order=True)
class Url:
    address: str
    listed: Stat | None = field(default=None, compare=False)  # spares a request for each file

    def __str__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.address}/{name}")

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        return Url(self.address.rpartition("/")[0])

    def _ask(self, request: Callable[[Any, str], T]) -> T:
        system, path = filesystem_of(self.address)
        return retry_file_request(self.address, lambda: request(system, path))

    def stat(self) -> Stat:
        def ask(system: Any, path: str) -> Stat:
            system.invalidate_cache()
            return _stat(system.info(path))

        return self.listed or self._ask(ask)

    def exists(self) -> bool:
        try:
            self.stat()
        except FileNotFoundError:
            return False
        return True

    def children(self) -> list["Url"]:
        def ask(system: Any, path: str) -> list[Any]:
            system.invalidate_cache()
            return [
                i for i in system.ls(path, detail=True) if i["name"].strip("/") != path.strip("/")
            ]

        try:
            infos = self._ask(ask)
        except FileNotFoundError:
            return []
        return [Url(f"{self}/{i['name'].rstrip('/').rpartition('/')[2]}", _stat(i)) for i in infos]

    def read(self, start: int = 0, size: int = -1) -> bytes:
        end = None if size < 0 else start + size

        def ask(system: Any, path: str) -> bytes:
            try:
                return bytes(system.cat_file(path, start=start, end=end))
            except OSError as error:
                if "InvalidRange" in str(error.__cause__):  # S3's answer to a read past the end
                    return b""
                raise

        return self._ask(ask)

    def upload(self, source: str) -> None:
        """An object store shows the file whole or not at all."""
        self._ask(lambda system, path: system.put_file(source, path))

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self._ask(lambda system, path: system.rm_file(path))
        except FileNotFoundError:
            if not missing_ok:
                raise


def _lasting(error: Exception) -> int | None:
    """The number of an error that trying again will not mend."""
    if isinstance(error, FileNotFoundError):
        return errno.ENOENT
    if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        return errno.EACCES
    if isinstance(error, NotImplementedError):
        return errno.EROFS
    if type(error).__name__ == "FileExpired":  # s3fs's; opening it again would join two versions
        return errno.ESTALE
    is_mistake = isinstance(error, ValueError | CorpusmillError)
    return errno.EINVAL if is_mistake or "ParamValidation" in type(error).__name__ else None


def _cause(number: int, error: Exception) -> str:
    if number == errno.ESTALE:
        return "It changed while it was read"
    said = first_line(error)
    return said if " " in said else os.strerror(number)  # some clients give only the path
