"""From the user's arguments to an ordered list of sources: files, URLs and Hub data sets.

A file that links reach by several names is read once, and corpora and runs inside a folder are not
read. A folder is refused if most of its documents are in formats that are not read, such as .doc.
"""

import errno
import glob
import os
import shlex
import stat
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path, has_reliable_stamp, retry, stamp_of
from corpusmill._base.ownership import (
    CORPUS_MARKER,
    EXPORT_MARKER,
    MODEL_MARKER,
    RUN_MARKER,
    SELECTION_MARKER,
    TOKENIZER_MARKER,
)
from corpusmill._base.redaction import redacted_url
from corpusmill._base.settings import suggestion
from corpusmill._base.units import first_few
from corpusmill._base.urls import (
    is_url,
    query_key,
)
from corpusmill._read import formats, remote
from corpusmill._read.blocks import FileOmission, TextField
from corpusmill._read.objects import PythonRecords, records_or_paths
from corpusmill._read.passed_over import ABOUT_A_DUMP, HIDDEN, NOT_IN_THE_RUN, reasons_to_pass_over
from corpusmill._read.settings import ReadSettings

Inputs = Sequence[str] | PythonRecords
PassedOver = list[tuple[str, str]]  # It has the path of each file that is not read, and the reason.

# A folder that holds one of these files is our own output, and never an input.
_MARKERS = {
    CORPUS_MARKER,
    SELECTION_MARKER,
    RUN_MARKER,
    TOKENIZER_MARKER,
    EXPORT_MARKER,
    MODEL_MARKER,
}
_OUR_OUTPUT = "made by corpusmill"
_OUTPUT_DEPTH = 4  # No file of ours lies more folders below its marker.


class FileContents(NamedTuple):
    """The records of a file or a member, and what its reader set in its `InputFile`."""

    member: str
    format: str
    unit: str
    text_key: str | None
    text_field: TextField | None
    blocks: list[tuple[bytes, bytes]]  # Each block is its data and its table.


class Contents(NamedTuple):
    """All that reading a source gave, in a form that can be written to a file."""

    files: list[FileContents]
    notes: list[str]
    passed_over: PassedOver
    omitted: tuple[FileOmission, ...] = ()


@dataclass
class Source:
    """A file, a data set or a program's records. It has one of `open`, `tables` and `records`."""

    path: str  # It is absolute, or a URL, and fit to be stored.
    size: int  # It is 0 if it is not known.
    stamp: str  # It changes with the content, and is empty where that cannot be relied on.
    open: Callable[[], BinaryIO] | None = None
    tables: Callable[[], Iterator[Any]] | None = None  # A data set gives Arrow tables.
    records: PythonRecords | None = None
    local_path: str | None = None  # A file on this machine is opened by this path.
    contents: Callable[[], Contents] | None = None  # The probe sets this if it has read them all.
    is_unreachable: bool = False
    query_key: str = ""  # It tells apart URLs that differ only in their query, which `path` lacks.


@dataclass
class SourceList:
    sources: list[Source] = field(default_factory=list)
    passed_over: PassedOver = field(default_factory=list)


def inputs_of(given: object) -> Inputs:
    """Check what a caller gave as `inputs`."""
    items = records_or_paths(given)
    if isinstance(items, PythonRecords):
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
    """Return the arguments as they may be shown. A URL has lost its secrets, so it may not open."""
    return [inputs.path] if isinstance(inputs, PythonRecords) else list(map(redacted_url, inputs))


def query_keys_of(inputs: Inputs) -> list[str]:
    """Return what tells URLs apart once they have lost their queries."""
    return [] if isinstance(inputs, PythonRecords) else list(filter(None, map(query_key, inputs)))


def names_of(inputs: Inputs) -> list[str]:
    """Return the last part of each path, which stays the same when a drive is mounted elsewhere."""
    return [storable(os.path.basename(absolute(path).rstrip("/"))) for path in paths_of(inputs)]


def storable(path: str) -> str:
    """Take the secrets out of a URL, and escape what is not UTF-8, as a file's name may be."""
    return redacted_url(path).encode(errors="backslashreplace").decode()


def absolute(argument: str) -> str:
    return argument if is_url(argument) else os.path.abspath(os.path.expanduser(argument))


def find_sources(inputs: Inputs, settings: ReadSettings) -> SourceList:
    """List the sources in the order of the arguments, and within each by their paths."""
    if isinstance(inputs, PythonRecords):
        return SourceList([Source(inputs.path, 0, "", records=inputs)])
    found, seen, real_folder = SourceList(), set(), cache(os.path.realpath)
    namesakes: Counter[str] = Counter()
    for argument in inputs:
        if is_url(argument):
            listing = _list_remote(argument, settings, found.passed_over)
        else:
            listing = _list_local(argument, found.passed_over)
        if isinstance(listing, Source):  # A file that is named outright is read whatever its name.
            usable = [listing]
        else:
            paths = [source.path for source in listing]
            reasons = reasons_to_pass_over(paths, settings)
            if len(reasons) == len(paths):  # Documents that are all there is were always read.
                reasons = {path: why for path, why in reasons.items() if why != NOT_IN_THE_RUN}
            found.passed_over += reasons.items()
            usable = [source for source in listing if source.path not in reasons]
            if usable and settings.refuses_doubt:
                _refuse_mostly_unread(argument, usable, list(reasons))
        if not usable:
            raise CorpusmillError(
                f"{redacted_url(argument)} holds no file that can be read. "
                f"{formats.known_formats_message()}"
            )
        for source in usable:
            name = source.path + source.query_key
            if source.local_path:  # A link is another name for its file.
                folder, last = os.path.split(source.local_path)
                name = os.path.join(real_folder(folder), last)
                name = os.path.realpath(name) if os.path.islink(name) else name
            if name in seen:
                found.passed_over.append((source.path, "named twice, read once"))
            else:
                seen.add(name)
                if source.query_key:
                    namesakes[source.path] += 1
                    source.path += _fragment(source.path, argument, namesakes[source.path])
                found.sources.append(source)
    if settings.passes_over_indices:
        _pass_over_indices(found)
    return found


def _refuse_mostly_unread(argument: str, usable: list[Source], unread: list[str]) -> None:
    """A README among documents that cannot be read is not what the user meant to train on."""
    documents = [os.path.basename(path) for path in unread if formats.is_unread_document(path)]
    if len(documents) > len(usable):
        example = shlex.quote(display_path(usable[0].path))
        raise CorpusmillError(
            f"Most of {redacted_url(argument)} is in formats that are not read "
            f"({first_few(documents)}). Save those as .docx, .xlsx or plain text. To go on without "
            f"them, name the other files, such as {example}, or give a pattern for those."
        )


def _pass_over_indices(found: SourceList) -> None:
    """A shell's pattern names a dump's index outright, so it is left out even then."""
    paths = [source.path for source in found.sources]
    if indices := dict.fromkeys(formats.about_dumps(paths), ABOUT_A_DUMP):
        found.sources = [source for source in found.sources if source.path not in indices]
        found.passed_over += indices.items()
    if not found.sources:
        raise CorpusmillError(
            f"{display_path(paths[0])} only describes a Wikipedia dump. Give the dump itself, "
            "whose name ends in .xml.bz2. To read this file as text, add --format txt."
        )


def _fragment(path: str, url: str, number: int) -> str:
    """Keep of a query what is no secret: which of several files it chose, and that file's suffix.

    So `get?file=a.csv` is known as `get#1.csv`, and `get?file=b.csv` after it as `get#2.csv`.
    """
    suffix = formats.known_suffix(path)
    if number == 1 and (suffix or not formats.known_suffix(url)):
        return ""
    return f"#{number}{suffix or formats.known_suffix(url)}"


def _list_local(argument: str, passed_over: PassedOver) -> Source | list[Source]:
    """Return the file that an argument names, or the files of its folder or pattern."""
    path = absolute(argument)
    if os.path.isdir(path):
        return _list_folder(path, passed_over, set())
    if os.path.isfile(path):
        return _local_file(path, retry(partial(os.stat, path)))
    if os.path.exists(path):
        raise CorpusmillError(
            f"{argument} is a pipe or a device, which cannot be read again after a kill. "
            "Save it to a file first; it may be compressed."
        )
    if matches := _expand(os.path.expanduser(argument)):
        return _list_matches(sorted(map(os.path.abspath, matches)), passed_over)
    if glob.has_magic(argument) and "\n" not in argument:
        raise CorpusmillError(f"No file matches {argument}. Check the pattern and the folder.")
    if len(argument.split()) > 3 and not formats.has_known_suffix(argument):
        raise CorpusmillError(
            f"{argument[:60]!r} is not a path. Give texts as records: [{{'text': ...}}, ...]."
        )
    folder, name = os.path.split(path)
    hint = suggestion(name, os.listdir(folder)) if os.path.isdir(folder) else ""
    raise CorpusmillError(f"{argument} does not exist in {folder}.{hint or ' Check the path.'}")


def _expand(pattern: str) -> set[str]:
    """Do as `glob` does, whose ** would follow a loop of links until the system gives up."""
    parts = pattern.replace(os.sep, "/").split("/")
    if "**" not in parts:
        return set(glob.glob(pattern))
    at = parts.index("**")
    tops = glob.glob("/".join(parts[:at]) + "/") if at else ["."]
    rest = "/".join(parts[at + 1 :]) or "*"
    folders = (folder for top in tops for folder in _folders_within(top, set()))
    return {path for folder in folders for path in _expand(os.path.join(glob.escape(folder), rest))}


def _folders_within(folder: str, ancestors: set[str]) -> Iterator[str]:
    real_path = os.path.realpath(folder)
    if real_path not in ancestors:
        yield folder
        for inner in glob.glob(os.path.join(glob.escape(folder), "*", "")):
            yield from _folders_within(inner, ancestors | {real_path})


def _list_matches(paths: list[str], passed_over: PassedOver) -> list[Source]:
    is_output = cache(_is_within_our_output)
    passed_over += [(path, _OUR_OUTPUT) for path in paths if is_output(os.path.dirname(path))]
    # A pattern with ** matches a folder and also the files in it, which must come only once.
    sources = {
        source.path: source
        for path in paths
        if not is_output(os.path.dirname(path))
        for source in _list_entry(path, passed_over, set())
    }
    return list(sources.values())


def _is_within_our_output(folder: str) -> bool:
    folders = [Path(folder), *Path(folder).parents][:_OUTPUT_DEPTH]
    return any((path / marker).exists() for path in folders for marker in _MARKERS)


def _list_folder(folder: str, passed_over: PassedOver, ancestors: set[str]) -> list[Source]:
    """`ancestors` has the real paths of the folders above, by which a loop of links is noticed."""
    names = retry(partial(os.listdir, folder))
    if _MARKERS.intersection(names):
        passed_over.append((folder, _OUR_OUTPUT))
        return []
    real_path = os.path.realpath(folder)
    if real_path in ancestors:
        passed_over.append((folder, "a link to a folder that contains it"))
        return []
    sources: list[Source] = []
    ancestors = ancestors | {real_path}
    for name in names:
        path = os.path.join(folder, name)
        if formats.is_hidden(name):
            passed_over.append((path, HIDDEN))
        else:
            sources += _list_entry(path, passed_over, ancestors)
    return sorted(sources, key=lambda source: source.path.replace(os.sep, "/"))


def _list_entry(path: str, passed_over: PassedOver, ancestors: set[str]) -> list[Source]:
    try:
        info = retry(partial(os.stat, path))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP):
            raise
        passed_over.append((path, "a broken link"))
        return []
    if stat.S_ISDIR(info.st_mode):
        return _list_folder(path, passed_over, ancestors)
    if stat.S_ISREG(info.st_mode):
        return [_local_file(path, info)]
    passed_over.append((path, "not a plain file"))
    return []


def _local_file(path: str, info: os.stat_result) -> Source:
    stamp = stamp_of(info) if has_reliable_stamp(info) else ""
    return Source(storable(path), info.st_size, stamp, partial(_open_local, path), local_path=path)


def _open_local(path: str) -> BinaryIO:
    return open(path, "rb", buffering=0)


def _list_remote(
    url: str, settings: ReadSettings, passed_over: PassedOver
) -> Source | list[Source]:
    """Return the file or data set that a URL names, or the files of its folder or pattern."""
    if remote.is_data_set(url):
        data_set = remote.open_data_set(url, settings)
        return Source(redacted_url(url), 0, data_set.stamp, tables=data_set.tables)

    def source_of(file: remote.RemoteFile) -> Source:
        return Source(file.address, file.size, file.stamp, file.open, query_key=query_key(url))

    found = remote.list_files(url, _MARKERS)
    if isinstance(found, remote.RemoteFile):
        return source_of(found)
    passed_over += [(folder, _OUR_OUTPUT) for folder in found.marked]
    return list(map(source_of, found.files))


def unreachable_source(
    path: str, size: int, stamp: str, query_key: str, error: CorpusmillError
) -> Source:
    """Return a remote source as it was last seen. Reading it raises what listing it did."""

    def fail() -> Iterator[Any]:
        raise error

    return Source(path, size, stamp, tables=fail, is_unreachable=True, query_key=query_key)
