"""From the user's arguments to an ordered list of sources: files, URLs and Hub data sets."""

import errno
import glob
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import has_reliable_stamp, retry, stamp_of
from corpusmill._base.ownership import CORPUS_MARKER, EXPORT_MARKER, RUN_MARKER, TOKENIZER_MARKER
from corpusmill._base.settings import suggestion
from corpusmill._base.units import KB, MB
from corpusmill._base.urls import is_url
from corpusmill._read import formats
from corpusmill._read.objects import Objects
from corpusmill._read.settings import ReadSettings

Inputs = Sequence[str] | Objects

_ARROW, _DATASETS, _REMOTE, _WINDOW = 130 * MB, 500 * MB, 120 * MB, 70 * MB
_MARKERS = {CORPUS_MARKER, RUN_MARKER, TOKENIZER_MARKER, EXPORT_MARKER}
_OURS = "made by corpusmill"


@dataclass
class Source:
    path: str  # absolute, or a URL
    size: int  # 0 where unknown
    stamp: str  # changes with the content; empty where it cannot be relied on
    open: Callable[[], BinaryIO] | None = None
    tables: Callable[[], Iterator[Any]] | None = None  # a data set gives Arrow tables instead
    local_path: str | None = None
    objects: Objects | None = None


@dataclass
class SourceList:
    sources: list[Source] = field(default_factory=list)
    passed_over: list[tuple[str, str]] = field(default_factory=list)  # (path, why)


def storable(path: str) -> str:
    """A file's name need not be UTF-8, but a manifest must be."""
    return path.encode(errors="backslashreplace").decode()


def absolute(argument: str) -> str:
    return argument if is_url(argument) else os.path.abspath(os.path.expanduser(argument))


def inputs_of(given: object) -> Inputs:
    if isinstance(items := Objects.among(given), Objects):
        return items
    paths = []
    for item in items:
        if not isinstance(item, str | os.PathLike) or not os.fspath(item):
            raise CorpusmillError(f"An input is a path, a pattern or a URL, not {item!r:.60}.")
        paths.append(os.fspath(item))
    if not paths:
        raise CorpusmillError("No input was given. Name a file, a folder, a pattern or a URL.")
    return paths


def paths_of(inputs: Inputs) -> list[str]:
    return [inputs.path] if isinstance(inputs, Objects) else list(inputs)


def names_of(inputs: Inputs) -> list[str]:
    """What stays of the inputs' paths when a drive is mounted elsewhere."""
    return [storable(os.path.basename(absolute(path).rstrip("/"))) for path in paths_of(inputs)]


def find_sources(arguments: Inputs, settings: ReadSettings) -> SourceList:
    """In the order of the arguments, then of relative paths."""
    if isinstance(arguments, Objects):
        return SourceList([Source(arguments.path, 0, "", objects=arguments)])
    found, seen = SourceList(), set()
    for argument in arguments:
        named, listed = _expand(argument, settings, found)
        why = formats.passed_over([source.path for source in listed], settings.format)
        found.passed_over += why.items()
        usable = named + [source for source in listed if source.path not in why]
        if not usable:
            raise CorpusmillError(f"{argument} holds no file that can be read. {formats.FORMATS}")
        for source in usable:
            if source.path in seen:
                found.passed_over.append((source.path, "named twice, read once"))
            else:
                seen.add(source.path)
                found.sources.append(source)
    return found


def reader_memory(sources: list[Source], settings: ReadSettings) -> int:
    """The most that reading takes: its libraries, a decompressor, the list and a few records."""
    present = {formats.format_of(source.path) for source in sources}
    libraries = (
        _ARROW * bool(present & {"parquet", "arrow", *formats.ARCHIVES, None})
        + _REMOTE * any(not source.local_path for source in sources)
        + _WINDOW * any(formats.is_compressed(source.path) for source in sources)
    )
    if any(source.tables for source in sources):
        libraries = _DATASETS
    return libraries + 2 * KB * len(sources) + 4 * settings.limit


def _expand(
    argument: str, settings: ReadSettings, found: SourceList
) -> tuple[list[Source], list[Source]]:
    """The sources that an argument names outright, and those that it only contains."""
    if is_url(argument):
        from corpusmill._read import remote

        return remote.expand(argument, settings)
    path = absolute(argument)
    if os.path.isdir(path):
        return [], list(_walk(path, found, set()))
    if os.path.isfile(path):
        return [_local(path)], []
    if os.path.exists(path):
        raise CorpusmillError(
            f"{argument} is a pipe or a device, which cannot be read again after a kill. "
            "Save it to a file first; it may be compressed."
        )
    pattern = os.path.expanduser(argument)
    if matches := sorted(map(os.path.abspath, glob.glob(pattern, recursive=True))):
        is_ours = cache(_is_within_ours)
        found.passed_over += [(m, _OURS) for m in matches if is_ours(os.path.dirname(m))]
        matches = [m for m in matches if not is_ours(os.path.dirname(m))]
        files = {s.path: s for m in matches for s in _entry(m, found, set())}
        return [], list(files.values())
    if glob.has_magic(argument) and "\n" not in argument:
        raise CorpusmillError(f"No file matches {argument}. Check the pattern and the folder.")
    if len(argument.split()) > 3 and not formats.format_of(argument):
        raise CorpusmillError(
            f"{argument[:60]!r} is not a path. Give texts as records: [{{'text': ...}}, ...]."
        )
    folder, name = os.path.split(path)
    hint = suggestion(name, os.listdir(folder)) if os.path.isdir(folder) else ""
    raise CorpusmillError(f"{argument} does not exist in {folder}.{hint or ' Check the path.'}")


def _is_within_ours(folder: str) -> bool:
    """As deep as our folders go."""
    above = [Path(folder), *Path(folder).parents][:4]
    return any((path / marker).exists() for path in above for marker in _MARKERS)


def _walk(folder: str, found: SourceList, above: set[str]) -> Iterator[Source]:
    entries = retry(partial(os.listdir, folder))
    if _MARKERS.intersection(entries):
        found.passed_over.append((folder, _OURS))
        return
    if (real := os.path.realpath(folder)) in above:
        found.passed_over.append((folder, "a link to a folder that contains it"))
        return
    sources: list[Source] = []
    for name in entries:
        if formats.is_hidden(name):
            found.passed_over.append((os.path.join(folder, name), formats.HIDDEN))
        else:
            sources += _entry(os.path.join(folder, name), found, above | {real})
    yield from sorted(sources, key=lambda source: source.path.replace(os.sep, "/"))


def _entry(path: str, found: SourceList, above: set[str]) -> Iterator[Source]:
    try:
        info = retry(partial(os.stat, path))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP):
            raise
        found.passed_over.append((path, "a broken link"))
        return
    if stat.S_ISDIR(info.st_mode):
        yield from _walk(path, found, above)
    elif stat.S_ISREG(info.st_mode):
        yield _local(path, info)
    else:
        found.passed_over.append((path, "not a plain file"))


def _local(path: str, info: os.stat_result | None = None) -> Source:
    info = info or retry(partial(os.stat, path))
    stamp = stamp_of(info) if has_reliable_stamp(info) else ""
    return Source(storable(path), info.st_size, stamp, partial(_open, path), local_path=path)


def _open(path: str) -> BinaryIO:
    return open(path, "rb", buffering=0)


def unreachable(path: str, size: int, stamp: str, error: CorpusmillError) -> Source:
    """A remote source as it was last seen. Reading it gives the error that listing it gave."""

    def fail() -> Iterator[Any]:
        raise error

    return Source(path, size, stamp, tables=fail)
