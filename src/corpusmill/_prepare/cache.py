"""The chunks that exist already, in this corpus or another, and whether they can be trusted."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path

from corpusmill._base.errors import DamagedError
from corpusmill._base.files import Location, atomic_write, retry, stamp_of, write_json
from corpusmill._base.urls import Stat
from corpusmill._prepare.chunking import chunk_key
from corpusmill._prepare.request import Request
from corpusmill._shape import images
from corpusmill._shape.hook import HOOK_FAILED
from corpusmill._store import inventory
from corpusmill._store.chunk import (
    Chunk,
    WrittenChunk,
    describe_chunk,
    engine_and_limit,
    read_missing,
    read_notes,
)
from corpusmill._store.container import Container
from corpusmill._store.folder import CorpusFolder
from corpusmill._tokenize.engines import REFERENCE


def _by_key(names: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        found[name.partition(".")[0]].append(name)
    return found


class ChunkCache:
    def __init__(self, request: Request, may_write: bool) -> None:
        self._request, self._folder, self._may_write = request, request.folder, may_write
        self._ledger = self._folder.read_ledger()
        self._listed = self._folder.chunks()
        self._own = _by_key(self._listed)
        self.had_chunks = bool(self._own)
        self.damaged: set[str] = set()
        self.refused_engines: set[str] = set()
        self.changed_image = ""  # This image came or went after a chunk was made.
        self.borrowed: dict[str, str] = {}  # It maps a chunk's name to the corpus that had it.

    @property
    def allows_fast(self) -> bool:
        caught = self._ledger.distrusts(self._request.tokenizer.info)
        return self._request.spec.engine == "auto" and not caught

    def distrust(self, engine: str) -> None:
        self._ledger.distrusted.append((self._request.tokenizer.info.digest, engine))
        self.save()

    def save(self) -> None:
        write_json(self._folder.ledger, self._ledger)

    def _suits(self, name: str) -> bool:
        """Check the engine and the record limit, which are in a chunk's name but not its key."""
        engine, limit = engine_and_limit(name)
        if engine != REFERENCE and not self.allows_fast:
            self.refused_engines.add(engine)
            return False
        return limit in ("", str(self._request.read.record_limit))

    def _deserves_another_try(self, chunk: Chunk) -> bool:
        """Tell whether a hook failed in it. The cause may lie outside the hook, and be gone."""
        return HOOK_FAILED in chunk.info.skipped and self._request.job.on_error == "stop"

    def holds(self, chunk: Chunk) -> bool:
        """Tell whether a chunk that a manifest lists is still here and whole."""
        if not self._suits(chunk.name) or self._deserves_another_try(chunk):
            return False
        with suppress(FileNotFoundError):
            stat = self._stat(chunk.name)
            if stat.st_size == chunk.size and self._is_verified(chunk.name, stat):
                return self._has_same_images(self._folder, chunk)
        return self._examine(chunk.name) == chunk and self._has_same_images(self._folder, chunk)

    def _has_same_images(self, folder: CorpusFolder, chunk: Chunk) -> bool:
        """Tell whether the same images exist as when it was made, which its key does not cover."""
        if (root := self._request.shape.image_dir) is None:
            return True
        container = Container(folder.chunk(chunk.name))
        notes = read_notes(container, 0, chunk.info.documents)
        gone = (p for note in notes for p in note.images if not images.exists(root, p))
        come = (path for path in read_missing(container) if images.exists(root, path))
        other = next(chain(gone, come), "")
        self.changed_image = self.changed_image or other
        return not other

    def _stat(self, name: str) -> os.stat_result | Stat:
        path = self._listed.get(name) or self._folder.chunk(name)
        return retry(lambda: path.stat())

    def _is_verified(self, name: str, stat: os.stat_result | Stat) -> bool:
        """Tell whether the chunk is unchanged since its checksums were last found right."""
        stamp = self._ledger.verified.get(name)
        return stamp == stamp_of(stat) or (stamp is not None and self._request.job.trust_sizes)

    def _examine(self, name: str) -> Chunk | None:
        path = self._listed.get(name) or self._folder.chunk(name)
        try:
            stat = self._stat(name)
            is_verified = self._is_verified(name, stat)
            chunk = describe_chunk(path, verify=not is_verified)
        except (DamagedError, FileNotFoundError):
            self.damaged.add(name)
            return None
        if not is_verified:
            self._ledger.verified[name] = stamp_of(stat)
        return chunk

    def find(self, key: str) -> Chunk | None:
        """Find a whole chunk with this key, here or else in a corpus that this machine knows."""
        if (chunk := self._earlier.get(key)) and self.holds(chunk):
            return chunk
        for name in self._own.get(key, ()):
            if (
                self._suits(name)
                and (chunk := self._examine(name))
                and not self._deserves_another_try(chunk)
                and self._has_same_images(self._folder, chunk)
            ):
                return chunk
        for other, names in self._others:
            for name in filter(self._suits, names.get(key, ())):
                if chunk := self._borrow(other, name):
                    self.borrowed[name] = str(other)
                    return chunk
        return None

    @cached_property
    def _earlier(self) -> dict[str, Chunk]:
        """The last version's chunks by today's keys, whatever keys they were made under."""
        request, earlier = self._request, self._request.earlier
        groups = earlier.file_groups if earlier and request.is_as_earlier() else ()
        entries = (entry for group in groups for entry in group.entries)
        return {chunk_key(request.pipeline_key, entry.segments): entry.chunk for entry in entries}

    @cached_property
    def _others(self) -> list[tuple[CorpusFolder, dict[str, list[str]]]]:
        others = []
        for other in inventory.known():
            is_suspect = other.read_ledger().distrusts(self._request.tokenizer.info)
            if other.path != self._folder.path and not is_suspect:
                with suppress(OSError):
                    others.append((other, _by_key(other.chunks())))
        return others

    def _borrow(self, other: CorpusFolder, name: str) -> Chunk | None:
        try:
            chunk = describe_chunk(other.chunk(name), verify=True)
        except (DamagedError, OSError):
            return None
        if HOOK_FAILED in chunk.info.skipped or not self._has_same_images(other, chunk):
            return None
        if not self._may_write:
            return chunk
        self._ledger.verified.pop(name, None)
        self._listed.pop(name, None)
        with suppress(FileNotFoundError):  # It may have been pruned meanwhile.
            _link_or_copy(other.chunk(name), self._folder.chunk(name))
        return self._examine(name)

    def add(self, written: WrittenChunk) -> Chunk:
        """Take in a chunk that a worker has just written."""
        name = written.chunk.name
        self._ledger.verified[name] = written.stamp
        self._listed.pop(name, None)
        self._own[name.partition(".")[0]].append(name)
        return written.chunk


def _link_or_copy(source: Location, target: Location) -> None:
    assert isinstance(source, Path)  # The inventory knows no remote corpus.

    def copy() -> None:
        with source.open("rb") as original, atomic_write(target) as pending:
            shutil.copyfileobj(original, pending.file, 1 << 20)

    if isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            return os.link(source, target)
    retry(copy)
