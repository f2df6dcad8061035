"""Dividing the sources into file groups, and finding those that need not be read again."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

from corpusmill._prepare.cache import ChunkCache
from corpusmill._prepare.request import Request
from corpusmill._read import formats
from corpusmill._read.blocks import ResumePoint
from corpusmill._read.sources import Source
from corpusmill._store.manifest import REVISION, FileGroup, InputStamp


class GroupStart(NamedTuple):
    """The next file group: empty, taken over whole from an earlier call, or taken over in part."""

    group: FileGroup
    resume: ResumePoint | None
    sources: list[Source]  # The group's files are the first of these. It is empty if none is left.
    is_large: bool

    @property
    def reused_bytes(self) -> int:
        return self.resume.offset if self.resume else sum(file.size for file in self.group.inputs)


# It has the groups of the last manifest and of a killed call, by their first file's path.
_EarlierGroups = dict[str, list[tuple[FileGroup, ResumePoint | None]]]


def _earlier_groups(request: Request) -> _EarlierGroups:
    """Collect the groups that earlier calls made with the same settings."""
    groups: _EarlierGroups = {}
    if request.earlier and request.is_as_earlier():
        for group in request.earlier.last_groups:
            groups.setdefault(group.inputs[0].path, []).append((group, None))
    progress = request.progress
    if progress and progress.settings == request.settings_key:
        for group in progress.file_groups:
            resume = progress.resume if group is progress.file_groups[-1] else None
            groups.setdefault(group.inputs[0].path, []).append((group, resume))
    return groups


def _is_unchanged(request: Request, then: InputStamp, now: Source) -> bool:
    if (then.path, then.query_key, then.size) != (now.path, now.query_key, now.size):
        return False
    readers = sum(formats.revisions_for(now.path, request.read.format).values())
    if not now.is_unreachable and (then.revision, then.readers) != (REVISION, readers):
        return False
    trusted = request.job.trust_sizes and bool(now.open)
    return trusted or (bool(now.stamp) and then.stamp == now.stamp)


def unseen_sources(request: Request, sources: list[Source]) -> list[Source]:
    """Return the sources that no earlier call with these settings has read as they are now."""
    by_path = {source.path: source for source in sources}
    seen = {
        then.path
        for groups in _earlier_groups(request).values()
        for group, _ in groups
        for then in group.inputs
        if then.path in by_path and _is_unchanged(request, then, by_path[then.path])
    }
    return [source for source in sources if source.path not in seen]


class Scan:
    def __init__(self, request: Request, sources: list[Source], cache: ChunkCache) -> None:
        self._request, self._sources, self._cache = request, sources, cache
        self._earlier = _earlier_groups(request)

    def _is_large(self, source: Source) -> bool:
        size = formats.text_size(source.path, source.size)
        return size >= self._request.chunk_size or not (source.local_path or source.size)

    def unread_large_files(self) -> list[Source]:
        """Each of these has chunks of its own, so any machine that sees it can read it."""
        large = (source for source in self._sources if source.open and self._is_large(source))
        return [source for source in large if not self._take_over([source], 0)[0].inputs]

    def groups(self) -> Iterator[GroupStart]:
        """Yield the groups in order. The caller reads files into each before taking the next."""
        # A large file has chunks of its own, and neighbouring small ones share theirs.
        for is_large, neighbours in groupby(self._sources, self._is_large):
            for sources in [[source] for source in neighbours] if is_large else [list(neighbours)]:
                at = 0
                while at < len(sources):
                    group, resume = self._take_over(sources, at)
                    unread = sources[at:] if resume or not group.inputs else []
                    yield GroupStart(group, resume, unread, is_large)
                    at += len(group.inputs)

    def _take_over(self, sources: list[Source], at: int) -> tuple[FileGroup, ResumePoint | None]:
        """Find an earlier group that starts here and still holds, or make an empty one."""
        is_unchanged = partial(_is_unchanged, self._request)
        for group, resume in self._earlier.get(sources[at].path, ()):
            end = at + len(group.inputs)
            if (
                (end == len(sources) or (end < len(sources) and group.closed))
                and all(map(is_unchanged, group.inputs, sources[at:end]))
                # Every chunk is looked at, so that all that are lost are counted.
                and False not in [self._cache.holds(entry.chunk) for entry in group.entries]
            ):
                return group, resume
        return FileGroup([], [], closed=False), None
