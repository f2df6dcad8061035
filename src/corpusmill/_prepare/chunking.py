"""Splitting records into chunks. A record's own content decides whether a chunk ends with it.

This is content-defined chunking, as backup tools do it. Say that chunks hold at least 3 records,
and that c, e, f and j hash to "may end here":

    a b c | d e f | g h i j | k        e comes too early in its chunk to end it
    a b c | X d e | f g h i j | k      X is inserted: two chunks change, and the others are reused

With chunks of a fixed size, every one after X would be tokenized again.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from corpusmill._base.hashing import digest
from corpusmill._read.blocks import (
    BAD,
    JSON,
    KIND,
    LENGTH,
    NUMBER,
    RAW,
    RecordBlock,
    ResumePoint,
    TextField,
    WantedFields,
)
from corpusmill._read.formats import FORMATS, revisions_for
from corpusmill._read.reader import SourceReader
from corpusmill._read.records import SKIP_ADVICE
from corpusmill._read.settings import ReadSettings
from corpusmill._read.slices import Slice, SlicedBlock
from corpusmill._read.sources import Source
from corpusmill._store.manifest import REVISION, FileGroup, InputStamp, Segment

MAX_SIZE_FACTOR = 3  # A chunk holds at most this many times its minimum size.
_RECORD_COST = 64  # These bytes are added for each record, so that tiny ones cannot swell a chunk.


@dataclass
class ChunkInput:
    """The records of one chunk, before they are tokenized."""

    segments: list[Segment] = field(default_factory=list)
    blocks: list[list[RecordBlock]] = field(default_factory=list)  # Each segment has a list.
    text_fields: list[TextField] = field(default_factory=list)  # Its files' readers found these.
    formats: list[str] = field(default_factory=list)  # Each segment has one.
    size: int = 0
    key: str = ""
    file_bytes: int = 0  # The records took this much of the input files, which measures progress.
    resume: ResumePoint | None = None  # The next chunk's records start here.
    last_of: str = ""  # If a file group ends with this chunk, this is the path of its last file.


def segment_digest(blocks: list[RecordBlock], records: int) -> str:
    """Hash a segment's first records, whatever their blocks and wherever the segment starts."""
    data, table = xxhash.xxh3_128(), xxhash.xxh3_128()
    origin = np.zeros(3, np.int64)
    origin[NUMBER] = blocks[0].table[0, NUMBER]
    for block in blocks:
        block = block if len(block) <= records else block.split(records)[0]
        data.update(block.data)
        table.update((block.table - origin).astype("<i8").tobytes())
        records -= len(block)
    has_fields = any(block.kinds & {JSON, RAW} for block in blocks)
    text_key = blocks[0].file.text_key if has_fields else None
    whole = digest(text_key, data.hexdigest(), table.hexdigest())
    format = FORMATS.get(blocks[0].file.format)
    return digest(whole, format.revision) if format and format.revision else whole


def chunk_key(pipeline_key: str, segments: list[Segment]) -> str:
    return digest(pipeline_key, [segment.digest for segment in segments])


class _Accumulator:
    """Collects records until their chunk ends."""

    def __init__(self, min_size: int, pipeline_key: str) -> None:
        self._min_size, self._pipeline_key = min_size, pipeline_key
        self._current = ChunkInput()
        self.is_boundary_due = False  # A boundary waits for the end of a small file.

    def __bool__(self) -> bool:
        return bool(self._current.segments)

    def add(self, block: RecordBlock, input: int, may_split_file: bool) -> RecordBlock | None:
        """Take a block's records. If the chunk ends among them, return those left over."""
        count = self._find_boundary(block, may_split_file)
        taken, rest = (block, None) if count is None else block.split(count)
        current, file = self._current, block.file
        if not current.blocks or current.blocks[-1][0].file is not file:
            first_line = int(block.table[0, NUMBER])
            current.segments.append(Segment(input, file.member, file.unit, first_line, 0, ""))
            current.blocks.append([])
            current.formats.append(file.format)
        if file.text_field and file.text_field not in current.text_fields[-1:]:
            current.text_fields.append(file.text_field)
        current.blocks[-1].append(taken)
        current.segments[-1].records += len(taken)
        current.size += len(taken.data) + _RECORD_COST * len(taken)
        return rest

    def _find_boundary(self, block: RecordBlock, may_split_file: bool) -> int | None:
        """Return how many of the block's records end the chunk, if it ends in this block."""
        if self._current.size + len(block.data) + _RECORD_COST * len(block) < self._min_size:
            return None
        size, start = self._current.size, 0
        # A record's chance grows with its size, so that chunks average 1.5 times the minimum.
        per_byte = 2**65 // self._min_size
        for count, length in enumerate(block.table[:, LENGTH].tolist(), start=1):
            cost = length + _RECORD_COST
            size += cost
            if size >= self._min_size and not self.is_boundary_due:
                record = block.data[start : start + length]
                self.is_boundary_due = xxhash.xxh3_64_intdigest(record) < cost * per_byte
            is_full = size >= MAX_SIZE_FACTOR * self._min_size
            if is_full or (self.is_boundary_due and may_split_file):
                return count
            start += length
        return None

    def take(self) -> ChunkInput:
        whole, self._current, self.is_boundary_due = self._current, ChunkInput(), False
        for segment, blocks in zip(whole.segments, whole.blocks, strict=True):
            segment.digest = segment_digest(blocks, segment.records)
        whole.key = chunk_key(self._pipeline_key, whole.segments)
        return whole


class Chunker(NamedTuple):
    """Reads files into chunk inputs. It can be pickled, so another machine may do the reading."""

    settings: ReadSettings
    wanted: WantedFields
    pipeline_key: str
    chunk_size: int
    stops_at_bad_record: bool
    slice: Slice | None = None  # Without one, every record is taken.

    def read(
        self, sources: list[Source], group: FileGroup, start: ResumePoint | None, is_large: bool
    ) -> Iterator[ChunkInput]:
        """Read sources, adding each to the group, until a chunk ends together with a file.

        A large file comes alone and may be split anywhere. Small files share chunks.
        """
        accumulator = _Accumulator(self.chunk_size, self.pipeline_key)
        position = last_boundary = start.offset if start else 0  # They count the files' bytes.
        earlier_files = 0

        def take() -> ChunkInput:
            nonlocal last_boundary
            whole = accumulator.take()
            whole.file_bytes, last_boundary = position - last_boundary, position
            return whole

        for index, source in enumerate(sources):
            if not start:
                stamp = InputStamp(source.path, source.size, source.stamp, revision=REVISION)
                stamp.query_key = source.query_key
                stamp.readers = sum(revisions_for(source.path, self.settings.format).values())
                group.inputs.append(stamp)
            stamp = group.inputs[-1]
            stamp.unsampled = start.unsampled if start else 0
            reader = SourceReader(source, self.settings, self.wanted, stamp.notes, start)
            for block in reader:
                if self.stops_at_bad_record:
                    _stop_at_bad_record(block)
                position = earlier_files + reader.position
                sliced = self.slice.of(block) if self.slice else None
                rest: RecordBlock | None = sliced.block if sliced else block
                while rest and (rest := accumulator.add(rest, index, is_large)) is not None:
                    whole = take()
                    if is_large and not block.file.member:
                        whole.resume = _resume_point(block, sliced, len(rest), stamp.unsampled)
                    yield whole
                stamp.unsampled += int(sliced.is_later.sum()) if sliced else 0
            position = earlier_files = earlier_files + source.size
            stamp.passed_over = reader.passed_over
            stamp.omitted = list(reader.omitted.values())
            if not source.stamp:  # The file was touched while it was read.
                stamp.stamp = ""
            if accumulator.is_boundary_due:
                group.closed = True
                break
        if accumulator:
            whole = take()
            whole.last_of = source.path
            yield whole


def _resume_point(
    block: RecordBlock, sliced: SlicedBlock | None, left: int, unsampled: int
) -> ResumePoint | None:
    """Tell where to read on, if a chunk ends with `left` of the block's wanted records to come."""
    if not block.start:
        return None
    done = int(sliced.indices[-1 - left]) + 1 if sliced else len(block) - left
    return msgspec.structs.replace(
        block.start,
        records_done=block.start.records_done + done,
        text_key=block.file.text_key,
        unsampled=unsampled + (int(sliced.is_later[:done].sum()) if sliced else 0),
    )


def _stop_at_bad_record(block: RecordBlock) -> None:
    """Stop without waiting for a worker, since the rest of the record may unpack to gigabytes."""
    if BAD in block.kinds:
        at = int(np.argmax(block.table[:, KIND] == BAD))
        detail = block.records()[at].decode().partition("\t")[2]
        raise block.file.error(f"{detail}, {SKIP_ADVICE}", int(block.table[at, NUMBER]))
