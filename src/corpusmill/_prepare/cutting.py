"""Where chunks end. A record's own content decides, so an edit moves only the cuts beside it."""

from dataclasses import dataclass, field

import numpy as np
import xxhash

from corpusmill._base.hashing import digest
from corpusmill._read.blocks import JSON, LENGTH, NUMBER, Block, Place
from corpusmill._store.manifest import Segment

LARGEST = 3  # times the least size
_RECORD_COST = 64  # bytes: it bounds a chunk's tables where records are tiny


@dataclass
class Draft:
    """A chunk's input, cut but not yet tokenized."""

    segments: list[Segment] = field(default_factory=list)
    blocks: list[list[Block]] = field(default_factory=list)  # of each segment
    size: int = 0
    key: str = ""
    weight: int = 0  # stored bytes, for progress
    resume: Place | None = None  # where the next chunk's input starts
    ends: str = ""  # the source that it is the last of, if its stretch ends with it


def digest_of(blocks: list[Block], records: int) -> str:
    """Of a segment's first records, whatever blocks they came in."""
    data, table = xxhash.xxh3_128(), xxhash.xxh3_128()
    origin = np.zeros(3, np.int64)
    origin[NUMBER] = blocks[0].table[0, NUMBER]
    for block in blocks:
        block = block if len(block) <= records else block.cut(records)[0]
        data.update(block.data)
        table.update((block.table - origin).astype("<i8").tobytes())
        records -= len(block)
    has_fields = any(JSON in block.kinds for block in blocks)
    return digest(blocks[0].file.key if has_fields else None, data.hexdigest(), table.hexdigest())


class Cutter:
    def __init__(self, least: int, recipe: str) -> None:
        self._least, self._recipe = least, recipe
        self._draft = Draft()
        self.is_due = False  # a cut was put off until the end of a small file

    def __bool__(self) -> bool:
        return bool(self._draft.segments)

    def add(self, block: Block, input: int, within_file: bool) -> Block | None:
        """Take a block's records. If the chunk ends among them, return those left over."""
        count = self._end(block, within_file)
        taken, rest = (block, None) if count is None else block.cut(count)
        draft, file = self._draft, block.file
        if not draft.blocks or draft.blocks[-1][0].file is not file:
            first_line = int(block.table[0, NUMBER])
            draft.segments.append(Segment(input, file.member, file.unit, first_line, 0, ""))
            draft.blocks.append([])
        draft.blocks[-1].append(taken)
        draft.segments[-1].records += len(taken)
        draft.size += len(taken.data) + _RECORD_COST * len(taken)
        return rest

    def _end(self, block: Block, within_file: bool) -> int | None:
        if self._draft.size + len(block.data) + _RECORD_COST * len(block) < self._least:
            return None
        size, start = self._draft.size, 0
        # A record's chance grows with its size, so that chunks average 1.5 times the least.
        per_byte = 2**65 // self._least
        for count, length in enumerate(block.table[:, LENGTH].tolist(), start=1):
            cost = length + _RECORD_COST
            size += cost
            if size >= self._least and not self.is_due:
                record = block.data[start : start + length]
                self.is_due = xxhash.xxh3_64_intdigest(record) < cost * per_byte
            if (self.is_due and within_file) or size >= LARGEST * self._least:
                return count
            start += length
        return None

    def take(self) -> Draft:
        draft, self._draft, self.is_due = self._draft, Draft(), False
        for segment, blocks in zip(draft.segments, draft.blocks, strict=True):
            segment.digest = digest_of(blocks, segment.records)
        draft.key = digest(self._recipe, [segment.digest for segment in draft.segments])
        return draft
