"""A manifest: one version of a corpus, as its chunks in order and the files that they came from."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

import msgspec

from corpusmill._base.errors import DamagedError
from corpusmill._base.files import Location, display_path, read_versioned
from corpusmill._base.hashing import digest
from corpusmill._store.chunk import Chunk, SkippedRecord, chain_of
from corpusmill._tokenize.tokenizer import TokenizerInfo

FORMAT = 1


class InputStamp(msgspec.Struct, omit_defaults=True):
    """A file as it was when read. An empty stamp means that only its content can vouch for it."""

    path: str
    size: int
    stamp: str
    notes: list[str] = []
    passed_over: list[tuple[str, str]] = []


class Segment(msgspec.Struct, array_like=True):
    """Consecutive records of one file within a chunk."""

    input: int  # an index into the group's inputs
    member: str  # the name inside an archive
    unit: str  # what `first_line` counts: "line" or "row"
    first_line: int
    records: int
    digest: str


class ChunkEntry(msgspec.Struct):
    segments: list[Segment]
    chunk: Chunk


class FileGroup(msgspec.Struct):
    """Whole files and the chunks that hold exactly them: what can be reused without reading."""

    inputs: list[InputStamp]
    entries: list[ChunkEntry]
    closed: bool  # ended by its content, so that files after it cannot change it

    def places(
        self, segments: list[Segment], skips: Iterable[SkippedRecord]
    ) -> Iterator[tuple[SkippedRecord, tuple[str, str, int]]]:
        """Each skipped record with its file, unit and number."""
        ends = list(accumulate(segment.records for segment in segments))
        for skip in skips:
            segment = segments[bisect_right(ends, skip.record)]
            yield skip, (self.file_of(segment), segment.unit, segment.first_line + skip.line)

    def file_of(self, segment: Segment) -> str:
        path = self.inputs[segment.input].path
        return f"{path}/{segment.member}" if segment.member else path


class Manifest(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    fingerprint: str
    tokenizer: TokenizerInfo
    arguments: list[str]
    reading: dict[str, Any]
    shaping: dict[str, Any]
    file_groups: list[FileGroup] = msgspec.field(name="stretches")
    image_dir: str | None = None  # where the paths of its images start

    def chunks(self) -> Iterator[Chunk]:
        return (entry.chunk for group in self.file_groups for entry in group.entries)

    @property
    def documents(self) -> int:
        return sum(chunk.info.documents for chunk in self.chunks())

    @property
    def tokens(self) -> int:
        return sum(chunk.info.tokens for chunk in self.chunks())

    def counted(self, what: str) -> dict[str, int]:
        """The chunks' `skipped`, `noticed` or `holds` counts, summed."""
        total: Counter[str] = Counter()
        for chunk in self.chunks():
            total.update(getattr(chunk.info, what))
        return dict(sorted(total.items()))


def fingerprint_of(tokenizer: TokenizerInfo, file_groups: list[FileGroup]) -> str:
    infos = (entry.chunk.info for group in file_groups for entry in group.entries)
    return digest(tokenizer.identity, chain_of(infos))


def read_manifest(path: Location) -> Manifest:
    try:
        manifest = read_versioned(path, Manifest, FORMAT, display_path(path))
        if fingerprint_of(manifest.tokenizer, manifest.file_groups) != manifest.fingerprint:
            raise ValueError("its chunks do not give its fingerprint")
    except ValueError as error:
        raise DamagedError(
            f"{display_path(path)} is damaged ({error}). Run the same `corpusmill prepare` again: "
            "it rebuilds the manifest from the chunks."
        ) from None
    return manifest
