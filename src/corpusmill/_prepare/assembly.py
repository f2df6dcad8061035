"""Putting chunks into the manifest's order as they finish, and saving how far that has got."""

import time
from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path, write_json
from corpusmill._prepare.cache import ChunkCache
from corpusmill._prepare.chunking import ChunkInput
from corpusmill._prepare.request import Request
from corpusmill._read.blocks import ResumePoint
from corpusmill._read.records import SKIP_ADVICE
from corpusmill._store.chunk import Chunk
from corpusmill._store.manifest import ChunkEntry, FileGroup, Progress, Segment

_SAVE_COST = 50  # Saving progress takes at most 1/50 of the time.


@dataclass
class _Expected:
    """A slot in the corpus's list of chunks, whose chunk may still be under way."""

    group: int
    segments: list[Segment]
    key: str
    resume: ResumePoint | None


def first_bad_record(group: FileGroup, entry: ChunkEntry) -> str | None:
    if (skip := entry.chunk.info.first_bad) is None:
        return None
    _, (file, unit, number) = next(group.origins(entry.segments, [skip]))
    return f"{display_path(file)}, {unit} {number}: {skip.detail}"


class Assembly:
    def __init__(self, request: Request, cache: ChunkCache) -> None:
        self._request, self._cache = request, cache
        self.file_groups: list[FileGroup] = []
        self.chunks: dict[str, Chunk | None] = {}  # A key has None while its chunk is made.
        self._waiting: deque[_Expected] = deque()
        self._last: _Expected | None = None
        self._next_save = 0.0
        self._token_limit = request.spec.token_limit
        self._tokens = 0

    @property
    def has_enough(self) -> bool:
        return bool(self._token_limit and self._tokens >= self._token_limit)

    def trim(self) -> None:
        """End with the chunk that reaches the token limit, however many more were under way."""
        tokens = 0
        for number, group in enumerate(self.file_groups if self.has_enough else ()):
            for count, entry in enumerate(group.entries, start=1):
                if (tokens := tokens + entry.chunk.info.tokens) >= (self._token_limit or 0):
                    # With no stamp, no later call takes these files for finished.
                    inputs = [replace(input, stamp="") for input in group.inputs]
                    self.file_groups[number:] = [FileGroup(inputs, group.entries[:count], False)]
                    return

    def begin(self, group: FileGroup) -> None:
        self.file_groups.append(group)
        for entry in group.entries:
            self._check(group, entry)

    def expect(self, chunk_input: ChunkInput) -> None:
        self._waiting.append(
            _Expected(
                len(self.file_groups) - 1, chunk_input.segments, chunk_input.key, chunk_input.resume
            )
        )

    def place_finished(self) -> None:
        """Enter chunks in order, up to the first one that is not finished."""
        while self._waiting and (chunk := self.chunks.get(self._waiting[0].key)):
            self._last = expected = self._waiting.popleft()
            group = self.file_groups[expected.group]
            group.entries.append(ChunkEntry(expected.segments, chunk))
            self._check(group, group.entries[-1])

    def _check(self, group: FileGroup, entry: ChunkEntry) -> None:
        if self.has_enough:
            return
        self._tokens += entry.chunk.info.tokens
        if self._request.job.on_error == "stop" and (bad := first_bad_record(group, entry)):
            self._waiting.clear()
            raise CorpusmillError(f"{bad}, {SKIP_ADVICE}")

    def save_progress(self) -> None:
        """Write progress.json, with which a killed call need not read its files again."""
        if self._last is None or (began := time.monotonic()) < self._next_save:
            return
        last = self._last
        # The group of the last entry is whole once a later one has begun.
        is_whole = last.group < (
            self._waiting[0].group if self._waiting else len(self.file_groups) - 1
        )
        resume = None if is_whole else last.resume
        file_groups = self.file_groups[: last.group + 1 if is_whole or resume else last.group]
        self._cache.save()
        request = self._request
        progress = Progress(request.settings_key, file_groups, resume, request.is_unjoined)
        write_json(request.folder.progress, progress)
        self._next_save = began + _SAVE_COST * (time.monotonic() - began)
