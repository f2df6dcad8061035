"""The loop that every line-based reader shares: read on, split off whole records, keep the rest."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._read.blocks import BLOCK, BlockBuilder, InputFile, RecordBlock, ResumePoint
from corpusmill._read.streams import Stream

_LONG_LINE = 1000  # bytes


class Split(NamedTuple):
    block: RecordBlock
    used: int  # bytes of the buffer
    lines: int  # line ends among them


# From a buffer, its first line's number and whether the file ends with it.
Splitter = Callable[[bytes, int, bool], Split]


def split(
    stream: Stream,
    file: InputFile,
    splitter: Splitter,
    border: re.Pattern[bytes] | None,
    line: int = 1,
) -> Iterator[RecordBlock]:
    """`border` finds the end of a record that is too large; with none, such a record is fatal."""
    drop = 0
    if file.start and stream.file:
        stream.jump(file.start.offset)
        line, drop = file.start.line, file.start.drop
    buffer = b""
    while True:
        size = max(BLOCK, min(len(buffer), file.limit + BLOCK - len(buffer)))
        more = stream.read(size)
        buffer += more
        final = len(more) < size
        block, used, lines = splitter(buffer, line, final)
        if stream.file:
            block.start = ResumePoint(stream.offset - len(buffer), line)
        if drop:
            block, drop = block.cut(min(drop, len(block)))[1], max(0, drop - len(block))
        if len(block):
            yield block
        if final:
            return
        buffer, line = buffer[used:], line + lines
        if len(buffer) > file.limit + BLOCK // 2:
            if border is None:
                raise file.error(f"{file.too_large}, unless a quote is left open here.", line)
            gatherer = BlockBuilder(file)
            gatherer.too_large(line + leading_lines(buffer))
            yield gatherer.take()
            buffer, line = _pass_record(stream, buffer, line, border)


def _pass_record(
    stream: Stream, buffer: bytes, line: int, border: re.Pattern[bytes]
) -> tuple[bytes, int]:
    while not (found := border.search(buffer)):
        if not (more := stream.read()):
            return b"", line
        line += buffer.count(b"\n", 0, -4096)
        buffer = buffer[-4096:] + more
    return buffer[found.end() :], line + buffer.count(b"\n", 0, found.end())


def leading_lines(record: bytes) -> int:
    blank = re.match(rb"\s*", record)
    return blank[0].count(b"\n") if blank else 0


def _line_ends(data: bytes) -> NDArray[np.int64]:
    """Searching from one to the next is far quicker where they are few."""
    ends, at = [], 0
    while at := data.find(b"\n", at) + 1:
        ends.append(at)
        if len(ends) > 32 + at // _LONG_LINE:
            return np.flatnonzero(np.frombuffer(data, np.uint8) == 10) + 1
    return np.array(ends, np.int64)


def lines(stream: Stream, file: InputFile, kind: int) -> Iterator[RecordBlock]:
    """A record for each line that is not blank. Only a line feed ends one: U+2028 does not."""

    def splitter(buffer: bytes, line: int, final: bool) -> Split:
        used = len(buffer) if final else buffer.rfind(b"\n") + 1
        data = buffer[:used]
        if final and data and not data.endswith(b"\n"):
            data += b"\n"
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n")
        octets = np.frombuffer(data, np.uint8)
        ends = _line_ends(data)
        lengths = np.diff(ends, prepend=0)
        starts = ends - lengths
        keep = lengths > 1
        for i in np.flatnonzero(keep & (octets[starts] <= 32)).tolist():
            keep[i] = bool(data[starts[i] : ends[i]].strip(b" \t\r\n\x1a"))
        numbers = np.arange(line, line + len(ends))
        if len(data) > file.limit and lengths.max() > file.limit:
            gatherer = BlockBuilder(file)
            for i in np.flatnonzero(keep).tolist():
                gatherer.add(data[starts[i] : ends[i]], line + i, kind)
            return Split(gatherer.take(), used, len(ends))
        table = np.column_stack([lengths, numbers, np.full(len(ends), kind)])
        if not keep.all():
            data, table = octets[np.repeat(keep, lengths)].tobytes(), table[keep]
        return Split(RecordBlock(file, data, table), used, len(ends))

    return split(stream, file, splitter, re.compile(b"\n"))


def separated(
    stream: Stream,
    file: InputFile,
    border: re.Pattern[bytes],
    add: Callable[[BlockBuilder, bytes, int], None],
) -> Iterator[RecordBlock]:
    """A record for whatever lies between borders, unless it is blank."""

    def splitter(buffer: bytes, line: int, final: bool) -> Split:
        gatherer, used, number = BlockBuilder(file), 0, line
        spans = [found.span() for found in border.finditer(buffer)]
        for start, end in [*spans, (len(buffer), len(buffer))] if final else spans:
            if (record := buffer[used:start]) and not record.isspace():
                add(gatherer, record, number + (record[0] <= 32 and leading_lines(record)))
            number += buffer.count(b"\n", used, end)
            used = end
        return Split(gatherer.take(), used, number - line)

    return split(stream, file, splitter, border)
