"""Inputs behind a URL: the files that fsspec lists, and the Hub's data sets."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from corpusmill._base.errors import CorpusmillError, UnreachableError, require
from corpusmill._base.files import stamp_of
from corpusmill._base.hashing import digest
from corpusmill._base.redaction import redacted_url
from corpusmill._base.urls import filesystem_of, quoted_error, retry_request, server_failure_behind
from corpusmill._read import formats
from corpusmill._read.settings import ReadSettings

# Each store has its own name for what changes with a file's content.
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "LastModified", "mtime", "updated")
_HUB_BATCH_ROWS = 64


class RemoteFile(NamedTuple):
    address: str  # This is its URL without secrets.
    size: int
    stamp: str
    open: Callable[[], BinaryIO]


class HubDataSet(NamedTuple):
    stamp: str
    tables: Callable[[], Iterator[Any]]


def is_data_set(url: str) -> bool:
    """hf://owner/name is a data set, but hf://datasets/owner/name/file is fsspec's for a file."""
    return url.startswith("hf://") and not url.startswith("hf://datasets/")


class Listing(NamedTuple):
    files: list[RemoteFile]
    marked: list[str]  # The files in these folders are left out.


def list_files(url: str, markers: set[str]) -> RemoteFile | Listing:
    """Return the file that a URL names, or the files of its folder or pattern.

    A folder is marked if it holds a file that is named as one of `markers`.
    """
    with _explain_errors(url):
        return retry_request(url, partial(_list_files, url, markers))


def open_data_set(url: str, settings: ReadSettings) -> HubDataSet:
    with _explain_errors(url):
        return _open_data_set(url, settings)


@contextmanager
def _explain_errors(url: str) -> Iterator[None]:
    try:
        yield
    except CorpusmillError:
        raise
    except Exception as error:  # Each client has its own family of errors.
        cause, name = server_failure_behind(error), redacted_url(url)
        # The client's error quotes the whole URL, so no traceback may show it.
        if not cause and isinstance(error, FileNotFoundError | PermissionError | ValueError):
            raise CorpusmillError(
                f"{name} cannot be read ({type(error).__name__}: {quoted_error(error, url)}). "
                "Check the name, the options and your credentials."
            ) from None
        raise UnreachableError(
            f"{name} could not be reached ({quoted_error(cause or error, url)}). "
            "Check the connection and your credentials, then run the same command."
        ) from None


def _list_files(url: str, markers: set[str]) -> RemoteFile | Listing:
    filesystem, path = filesystem_of(url)
    filesystem.invalidate_cache()  # A listing from an earlier call in this process may be stale.

    def file_of(name: str, info: dict[str, Any]) -> RemoteFile:
        stamp = ":".join(str(info[key]) for key in _VERSION_FIELDS if info.get(key))
        opener, size = partial(_open, url, name), info.get("size") or 0
        address = redacted_url(filesystem.unstrip_protocol(name))
        return RemoteFile(address, size, stamp, opener)

    if glob.has_magic(path) and not url.startswith("http"):
        listing = filesystem.glob(path, detail=True)
        # A pattern need not match the markers, so the folders of its matches are looked into.
        top = len(re.split(r"/[^/]*[*?\[]", path)[0])
        folders = {x for name in listing for x in _folders_above(name) if len(x) >= top}
        seen = [name for folder in folders for name in filesystem.ls(folder, detail=False)]
    else:
        info = filesystem.info(path)
        if info["type"] != "directory":
            return file_of(path, info)
        seen = listing = filesystem.find(path, detail=True)
    marked = {posixpath.dirname(name) for name in seen if posixpath.basename(name) in markers}
    # A hidden folder that the user has spelt out, before any wildcard, does not hide its files.
    spelt_out = re.split(r"/[^/]*[*?\[]", path)[0]
    files = [
        file_of(name, info)
        for name, info in sorted(listing.items())
        if info["type"] == "file"
        and not formats.is_hidden(name.removeprefix(spelt_out))
        and marked.isdisjoint(_folders_above(name))
    ]
    outermost = (folder for folder in sorted(marked) if marked.isdisjoint(_folders_above(folder)))
    return Listing(files, [redacted_url(filesystem.unstrip_protocol(x)) for x in outermost])


def _folders_above(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def _open(url: str, name: str) -> Any:
    """The file system is looked up anew, so that a node of a cluster uses its own credentials."""
    return filesystem_of(url)[0].open(name, "rb", block_size=16 << 20)


def _open_data_set(url: str, settings: ReadSettings) -> HubDataSet:
    datasets = require("datasets", "hub", f"Reading {redacted_url(url)}")
    name = os.path.expanduser(url.removeprefix("hf://"))
    builder = datasets.load_dataset_builder(name, settings.hf_config, revision=settings.hf_revision)
    splits = builder.config.data_files or {}
    if settings.hf_split not in splits:
        raise CorpusmillError(
            f"{url} has no split {settings.hf_split}. "
            f"Choose one of {', '.join(map(str, splits))} with --hf-split."
        )
    # On the Hub each file's address holds the commit. A data set in a folder needs stamps too.
    files = [str(file) for file in splits[settings.hf_split]]
    card = os.path.join(name, "README.md")
    stamps = [stamp_of(os.stat(file)) for file in [*files, card] if os.path.isfile(file)]

    def tables() -> Iterator[Any]:
        with _explain_errors(url):
            stream = builder.as_streaming_dataset(settings.hf_split)
            yield from stream.with_format("arrow").iter(batch_size=_HUB_BATCH_ROWS)

    return HubDataSet(digest(files, stamps), tables)
