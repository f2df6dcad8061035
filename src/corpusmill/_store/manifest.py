"""A manifest: one version of a corpus, as its chunks in order and the files that they came from."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import msgspec

from corpusmill._base.hashing import digest
from corpusmill._base.units import plural
from corpusmill._read.blocks import FileOmission, ResumePoint
from corpusmill._read.formats import revisions_for
from corpusmill._read.slices import Slice
from corpusmill._store.chunk import Chunk, SkippedRecord, chain_of
from corpusmill._tokenize.tokenizer import TokenizerInfo

FORMAT = 1
# This rises when a correction gives some files other records, or some records other documents.
# `migrations` says what each revision changed.
REVISION = 2

_Skip = TypeVar("_Skip", bound=SkippedRecord)


class Origin(NamedTuple):
    """Where a record came from, as in "data.jsonl, line 7"."""

    file: str
    unit: str  # It is "line" or "row".
    number: int


class InputStamp(msgspec.Struct, omit_defaults=True):
    """A file as it was when it was read."""

    path: str
    size: int
    stamp: str  # If this is empty, only the file's content can show that it is unchanged.
    notes: list[str] = []  # The reader told the user these things about the file.
    passed_over: list[tuple[str, str]] = []  # These members of an archive were not read, and why.
    revision: int = 0  # Its records are those that this `REVISION` reads.
    query_key: str = ""  # This is a hash of a URL's query, which may hold a secret.
    readers: int = 0  # This is the sum of the revisions of the formats that it may hold.
    omitted: list[FileOmission] = []
    unsampled: int = 0  # So many of its records belong to later slices.


class Segment(msgspec.Struct, array_like=True):
    """Consecutive records of one file within a chunk."""

    input: int  # This is an index into the file group's `inputs`.
    member: str  # This is the file's name inside an archive, and empty for any other file.
    unit: str  # It says what `first_line` counts: "line" or "row".
    first_line: int
    records: int
    digest: str


class ChunkEntry(msgspec.Struct):
    """A chunk, and the parts of files that its records came from."""

    segments: list[Segment]
    chunk: Chunk


class FileGroup(msgspec.Struct):
    """Whole files and the chunks that hold exactly them. It can be reused without being read."""

    inputs: list[InputStamp]
    entries: list[ChunkEntry]
    closed: bool  # Its own content ended the group, so the files after it cannot change it.

    def origins(
        self, segments: list[Segment], skips: Iterable[_Skip]
    ) -> Iterator[tuple[_Skip, Origin]]:
        """Yield each of a chunk's skipped records with its origin, given the chunk's segments."""
        ends = list(accumulate(segment.records for segment in segments))
        for skip in skips:
            segment = segments[bisect_right(ends, skip.record)]
            yield skip, Origin(self.file_of(segment), segment.unit, segment.first_line + skip.line)

    def file_of(self, segment: Segment) -> str:
        path = self.inputs[segment.input].path
        return f"{path}/{segment.member}" if segment.member else path


class Manifest(msgspec.Struct, kw_only=True):
    """One version of a corpus, and how it was made."""

    format: int = FORMAT
    fingerprint: str
    tokenizer: TokenizerInfo
    arguments: list[str]  # These are the inputs that `prepare` was given.
    reading: dict[str, Any]  # These two hold the settings that decided the documents.
    shaping: dict[str, Any]
    file_groups: list[FileGroup] = msgspec.field(name="stretches")  # Its name in format 1.
    image_dir: str | None = None  # The paths of the corpus's images are relative to this folder.
    made_by: int = 0  # This is the `REVISION` of the code that wrote the manifest.
    shape_revision: int = 0  # For examples and hooks, the documents are those of this `REVISION`.
    is_unjoined: bool = False  # Each paragraph or line of a long text is a document, and stays so.
    readers: dict[str, int] = {}  # These are the revisions of the formats that its files may hold.
    # A sample has a list of file groups for each slice, and each list covers all the files.
    slices: list[Slice] = []
    slice_starts: list[int] = []  # Each slice begins with this file group.

    @property
    def share(self) -> float:
        """The corpus has this share of its input's records, but for chance."""
        return self.slices[-1].high - self.slices[0].low if self.slices else 1.0

    @property
    def unsampled(self) -> int:
        """So many of the input's records lie beyond the last slice."""
        return sum(stamp.unsampled for stamp in self.stamps())

    @property
    def last_groups(self) -> list[FileGroup]:
        """The file groups of the last pass over the input, which list each file once."""
        return self.file_groups[max(self.slice_starts, default=0) :]

    def of_slices(self, first: int, stop: int) -> "Manifest":
        """Return the version that has only the slices from `first` up to `stop`."""
        borders = [*self.slice_starts, len(self.file_groups)]
        groups = self.file_groups[borders[first] : borders[stop]]
        return msgspec.structs.replace(
            self,
            fingerprint=fingerprint_of(self.tokenizer, groups),
            file_groups=groups,
            slices=self.slices[first:stop],
            slice_starts=[start - borders[first] for start in borders[first:stop]],
        )

    def last_slice(self) -> "Manifest":
        return self.of_slices(len(self.slices) - 1, len(self.slices))

    def chunks(self) -> Iterator[Chunk]:
        return (entry.chunk for group in self.file_groups for entry in group.entries)

    def stamps(self) -> Iterator[InputStamp]:
        return (stamp for group in self.last_groups for stamp in group.inputs)

    def revised_formats(self) -> list[str]:
        """Return the formats that its files may hold, and that give other text today."""
        today = readers_of(self.stamps(), self.reading.get("format", ""))
        return [name for name in today if today[name] != self.readers.get(name)]

    @property
    def documents(self) -> int:
        return sum(chunk.info.documents for chunk in self.chunks())

    @property
    def tokens(self) -> int:
        return sum(chunk.info.tokens for chunk in self.chunks())

    @property
    def text_bytes(self) -> int:
        return sum(chunk.info.text_bytes for chunk in self.chunks())

    def counted(self, what: str) -> dict[str, int]:
        """Add up the chunks' "skipped", "omitted", "noticed", "holds" or "fields" counts."""
        total: Counter[str] = Counter()
        for chunk in self.chunks():
            total.update(getattr(chunk.info, what))
        return dict(sorted(total.items()))


class Progress(msgspec.Struct):
    """What an unfinished call got done. It only saves reading, as chunks are found by content."""

    settings: str  # This is a digest of all that decides the chunks, apart from the files.
    file_groups: list[FileGroup]
    resume: ResumePoint | None = None  # If this is set, the last group is done only up to here.
    is_unjoined: bool = False


def describe_sample(share: float, unsampled: int) -> str:
    return f"an even {100 * share:.3g}% of the input, without {plural(unsampled, 'record')} more"


def readers_of(stamps: Iterable[InputStamp], named: str) -> dict[str, int]:
    """Return today's revisions of the formats that these files may hold."""
    return next(filter(None, (revisions_for(stamp.path, named) for stamp in stamps)), {})


def content_key(tokenizer: TokenizerInfo, chunk: Chunk) -> str:
    """Hash a chunk's documents, whatever file or engine they came from."""
    return digest(tokenizer.digest, chunk.info.documents, chunk.info.chain)


def fingerprint_of(tokenizer: TokenizerInfo, file_groups: list[FileGroup]) -> str:
    """Hash the tokenizer and the documents in order. Paths and chunk borders do not count."""
    infos = (entry.chunk.info for group in file_groups for entry in group.entries)
    return digest(tokenizer.identity, chain_of(infos))
