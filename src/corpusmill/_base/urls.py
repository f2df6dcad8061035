"""A file in an object store, with as much of `Path`'s interface as a corpus folder needs.

Every request is retried, and fails as an OSError whatever the client's own errors are.
"""

import errno
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeVar

import xxhash

from corpusmill._base.errors import CorpusmillError, first_line, require, retry_after
from corpusmill._base.redaction import query_of, redacted, redacted_url

T = TypeVar("T")

_URL = re.compile(r"[a-z][a-z0-9+]+://")
# With these parameters S3, CloudFront, Google Cloud and Azure sign a URL. They choose no file.
_SIGNATURE = re.compile(
    r"(x-(amz|goog)-[\w-]+|awsaccesskeyid|googleaccessid|key-pair-id|signature|expires|policy"
    r"|sig|s[eprstv]|s[ipr][prt]|sk(oid|tid|[estv]))=",
    re.IGNORECASE,
)
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "created")
# Requests are retried for so many seconds. A store that never answered is probably misspelt.
_PATIENCE, _FIRST_PATIENCE = 120.0, 5.0
_answered: set[str] = set()


def is_url(argument: str) -> bool:
    return bool(_URL.match(argument))


def query_key(url: str) -> str:
    """Hash the part of a query that may choose the file. Without such a part, the key is empty."""
    parameters = [part for part in query_of(url).split("&") if part and not _SIGNATURE.match(part)]
    return xxhash.xxh3_64_hexdigest(os.fsencode("&".join(parameters))) if parameters else ""


def quoted_error(error: BaseException, url: str) -> str:
    """Shorten a client's error about a URL, and take the secrets out of it."""
    return redacted(first_line(error).replace(url, redacted_url(url)))


def filesystem_of(url: str) -> tuple[Any, str]:
    """Return fsspec's file system, of which it keeps one a thread, and the path in it."""
    import fsspec

    name = redacted_url(url)
    if url.startswith(("s3://", "s3a://")):
        require("s3fs", "s3", name)
    elif url.startswith(("http://", "https://")):
        require("aiohttp", "http", name)
    try:
        system, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise CorpusmillError(f"{name} needs another package: {first_line(error)}.") from None
    except ValueError as error:
        cause = quoted_error(error, url)
        raise CorpusmillError(f"{name} cannot be used ({cause}). Check it.") from None
    return system, path


def retry_request(address: str, request: Callable[[], T]) -> T:
    """Repeat a request for as long as that may help, and then raise the client's own error."""
    store, began = "/".join(address.split("/")[:3]), time.monotonic()

    def is_transient(error: Exception) -> bool:
        patience = _PATIENCE if store in _answered else _FIRST_PATIENCE
        return not _permanent_errno(error) and time.monotonic() - began <= patience

    pauses = chain((0.1, 0.2, 0.4, 0.8, 1.6, 3.2), repeat(5))
    answer = retry_after(pauses, is_transient, request)
    _answered.add(store)
    return answer


def retry_file_request(address: str, request: Callable[[], T]) -> T:
    """Repeat a request in the same way, but fail with an OSError, as a file on a disk does."""
    try:
        return retry_request(address, request)
    except CorpusmillError:
        raise
    except Exception as error:
        number = _permanent_errno(error)
        cause = _cause(number, error) if number else first_line(error)
        raise OSError(number or errno.EHOSTUNREACH, redacted(cause), address) from None


class Stat(NamedTuple):
    st_size: int
    version: str  # It changes with the content.


def _stat(info: dict[str, Any]) -> Stat:
    return Stat(
        info.get("size") or 0, next((str(info[k]) for k in _VERSION_FIELDS if info.get(k)), "")
    )


@dataclass(frozen=True, order=True)
class Url:
    address: str
    listed: Stat | None = field(default=None, compare=False)  # It spares a request a file.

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

    def _request(self, request: Callable[[Any, str], T]) -> T:
        system, path = filesystem_of(self.address)
        return retry_file_request(self.address, lambda: request(system, path))

    def stat(self) -> Stat:
        def request(system: Any, path: str) -> Stat:
            system.invalidate_cache()
            return _stat(system.info(path))

        return self.listed or self._request(request)

    def exists(self) -> bool:
        try:
            self.stat()
        except FileNotFoundError:
            return False
        return True

    def children(self) -> list["Url"]:
        def request(system: Any, path: str) -> list[Any]:
            system.invalidate_cache()
            return [
                i for i in system.ls(path, detail=True) if i["name"].strip("/") != path.strip("/")
            ]

        try:
            infos = self._request(request)
        except FileNotFoundError:
            return []
        return [Url(f"{self}/{i['name'].rstrip('/').rpartition('/')[2]}", _stat(i)) for i in infos]

    def read(self, start: int = 0, size: int = -1) -> bytes:
        end = None if size < 0 else start + size

        def request(system: Any, path: str) -> bytes:
            try:
                return bytes(system.cat_file(path, start=start, end=end))
            except OSError as error:
                if _s3_code(error) == "InvalidRange":  # The read starts past the end.
                    return b""
                raise

        return self._request(request)

    def upload(self, source: str) -> None:
        """Upload a local file. An object store shows it whole or not at all."""
        self._request(lambda system, path: system.put_file(source, path))

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self._request(lambda system, path: system.rm_file(path))
        except FileNotFoundError:
            if not missing_ok:
                raise


def server_failure_behind(error: BaseException) -> BaseException | None:
    """fsspec reports every failed look-up over HTTP as a missing file, even a server's 503."""
    status = getattr(error.__cause__, "status", None)
    is_passing = isinstance(status, int) and (status >= 500 or status in (408, 429))
    return error.__cause__ if is_passing else None


def _permanent_errno(error: Exception) -> int | None:
    """Return the errno of an error that trying again will not mend. Clients share no classes."""
    if isinstance(error, FileNotFoundError):
        return None if server_failure_behind(error) else errno.ENOENT
    if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        return errno.EACCES
    if isinstance(error, NotImplementedError):
        return errno.EROFS
    # s3fs raises this when a file changes. Opening it again would join two versions.
    if type(error).__name__ == "FileExpired":
        return errno.ESTALE
    is_mistake = isinstance(error, ValueError | CorpusmillError)
    return errno.EINVAL if is_mistake or "ParamValidation" in type(error).__name__ else None


def _cause(number: int, error: Exception) -> str:
    if number == errno.ESTALE:
        return "It changed while it was read"
    message = first_line(error)
    return message if " " in message else os.strerror(number)  # Some clients give only the path.


def _s3_code(error: OSError) -> str:
    """s3fs raises an OSError from botocore's error, which has the server's response."""
    response = getattr(error.__cause__, "response", None)
    return response.get("Error", {}).get("Code", "") if isinstance(response, dict) else ""
