"""Inputs that are not on this disk: fsspec URLs and Hugging Face data sets."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from corpusmill._base.errors import CorpusmillError, UnreachableError, first_line, require
from corpusmill._base.files import stamp_of
from corpusmill._base.hashing import digest
from corpusmill._base.urls import filesystem_of, retry_request
from corpusmill._read import formats
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Source

_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "LastModified", "mtime", "updated")
_ROWS = 64


def expand(url: str, settings: ReadSettings) -> tuple[list[Source], list[Source]]:
    """The sources that a URL names outright, and those that it only contains."""
    # hf://datasets/owner/name/file is fsspec's address of one file.
    is_data_set = url.startswith("hf://") and not url.startswith("hf://datasets/")
    with _asking(url):
        if is_data_set:
            return [_data_set(url, settings)], []
        return retry_request(url, partial(_files, url))


@contextmanager
def _asking(url: str) -> Iterator[None]:
    try:
        yield
    except CorpusmillError:
        raise
    except (FileNotFoundError, PermissionError, ValueError) as error:
        raise CorpusmillError(
            f"{url} cannot be read ({type(error).__name__}: {first_line(error)}). "
            "Check the name, the options and your credentials."
        ) from error
    except Exception as error:  # each client has its own family of errors
        raise UnreachableError(
            f"{url} could not be reached ({first_line(error)}). "
            "Check the connection and your credentials, then run the same command."
        ) from error


def _files(url: str) -> tuple[list[Source], list[Source]]:
    system, path = filesystem_of(url)
    system.invalidate_cache()  # a listing from an earlier call in this process may be stale

    def source(name: str, info: dict[str, Any]) -> Source:
        version = [str(info[key]) for key in _VERSION_FIELDS if info.get(key)]
        size, opener = info.get("size") or 0, partial(_open, url, name)
        return Source(system.unstrip_protocol(name), size, ":".join(version), opener)

    if glob.has_magic(path) and not url.startswith("http"):
        listing = system.glob(path, detail=True)
    elif (info := system.info(path))["type"] == "directory":
        listing = system.find(path, detail=True)
    else:
        return [source(path, info)], []
    root = re.split(r"/[^/]*[*?\[]", path)[0]
    return [], [
        source(name, info)
        for name, info in sorted(listing.items())
        if info["type"] == "file" and not formats.is_hidden(name.removeprefix(root))
    ]


def _open(url: str, name: str) -> Any:
    """On a Ray node, with that node's credentials."""
    return filesystem_of(url)[0].open(name, "rb", block_size=16 << 20)


def _data_set(url: str, settings: ReadSettings) -> Source:
    datasets = require("datasets", "hub", f"Reading {url}")
    name = os.path.expanduser(url.removeprefix("hf://"))
    builder = datasets.load_dataset_builder(name, settings.hf_config, revision=settings.hf_revision)
    splits = builder.config.data_files or {}
    if settings.hf_split not in splits:
        raise CorpusmillError(
            f"{url} has no split {settings.hf_split}. "
            f"Choose one of {', '.join(map(str, splits))} with --hf-split."
        )
    # On the Hub each file's address holds the commit.
    files = [str(file) for file in splits[settings.hf_split]]
    local = [os.stat(file) for file in files if os.path.isfile(file)]
    card = os.path.join(name, "README.md")
    stamps = [stamp_of(s) for s in local + ([os.stat(card)] if os.path.isfile(card) else [])]

    def tables() -> Iterator[Any]:
        with _asking(url):
            stream = builder.as_streaming_dataset(settings.hf_split)
            yield from stream.with_format("arrow").iter(batch_size=_ROWS)

    return Source(url, 0, digest(files, stamps), tables=tables)
