"""Splitting a stream of text into records, with the line that each starts on.

Readers of lines, paragraphs, CSV and FASTA share one loop. It reads on, lets a splitter take the
whole records from its buffer, and keeps the rest for the next round. With reads of 7 bytes:

    buffer "ab\\ncd\\ne"     gives the lines ab and cd, and keeps "e"
    buffer "efg\\nh"        is the last, and gives efg and h
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._read.blocks import BLOCK_SIZE, BlockBuilder, InputFile, RecordBlock, ResumePoint
from corpusmill._read.streams import Stream

LINE_FEED = re.compile(b"\n")
_SPACE = ord(" ")  # No white space or control character has a higher code.
_LONG_LINE = 1000  # With lines of more bytes, `bytes.find` gets to their ends sooner than NumPy.
_OVERLAP = 4096  # A separator that lies across two reads is found if it is no longer than this.


class TakenRecords(NamedTuple):
    """The whole records at the start of a buffer."""

    block: RecordBlock
    bytes_used: int
    lines_used: int


# A splitter takes a buffer, the number of its first line, and whether the file ends with it.
Splitter = Callable[[bytes, int, bool], TakenRecords]


def split_stream(
    stream: Stream,
    file: InputFile,
    splitter: Splitter,
    separator: re.Pattern[bytes] | None,
    line: int = 1,
) -> Iterator[RecordBlock]:
    """Yield the records from the stream's position, which is on `line`, or from `file.start`.

    `separator` finds the end of a record that is too large. Without one, such a record is fatal.
    """
    records_done = 0
    if file.start and stream.file:
        stream.seek_file(file.start.offset)
        line, records_done = file.start.line, file.start.records_done
    buffer = b""
    while True:
        # Within a long record the buffer doubles, so that the record is scanned only a few times.
        room = file.record_limit + BLOCK_SIZE - len(buffer)
        read_size = max(BLOCK_SIZE, min(len(buffer), room))
        more = stream.read(read_size)
        buffer += more
        is_last = len(more) < read_size
        block, bytes_used, lines_used = splitter(buffer, line, is_last)
        if stream.file:
            block.start = ResumePoint(stream.offset - len(buffer), line)
        if records_done:
            dropped, block = block.split(min(records_done, len(block)))
            records_done -= len(dropped)
        if len(block):
            yield block
        if is_last:
            return
        buffer, line = buffer[bytes_used:], line + lines_used
        if len(buffer) > file.record_limit + BLOCK_SIZE // 2:
            if separator is None:
                message = f"{file.too_large_message}, unless a quote is left open here."
                raise file.error(message, line)
            builder = BlockBuilder(file)
            builder.add_too_large(line + leading_blank_lines(buffer))
            yield builder.take()
            buffer, line = _skip_record(stream, buffer, line, separator)


def _skip_record(
    stream: Stream, buffer: bytes, line: int, separator: re.Pattern[bytes]
) -> tuple[bytes, int]:
    """Read past the next separator in little memory. Return what follows it, and its line."""
    while not (found := separator.search(buffer)):
        more = stream.read()
        if not more:
            return b"", line
        line += buffer.count(b"\n", 0, -_OVERLAP)
        buffer = buffer[-_OVERLAP:] + more
    return buffer[found.end() :], line + buffer.count(b"\n", 0, found.end())


def leading_blank_lines(record: bytes) -> int:
    blank = re.match(rb"\s*", record)
    return blank[0].count(b"\n") if blank else 0


def read_lines(stream: Stream, file: InputFile, kind: int) -> Iterator[RecordBlock]:
    """Make a record of each line that is not blank. Only a line feed ends one: U+2028 does not."""
    return split_stream(stream, file, partial(_split_lines, file, kind), LINE_FEED)


def _split_lines(
    file: InputFile, kind: int, buffer: bytes, line: int, is_last: bool
) -> TakenRecords:
    """JSON Lines is read here, so no Python code runs for a line of the usual kind."""
    bytes_used = len(buffer) if is_last else buffer.rfind(b"\n") + 1
    data = buffer[:bytes_used]
    if is_last and data and not data.endswith(b"\n"):
        data += b"\n"
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    codes = np.frombuffer(data, np.uint8)
    ends = line_ends(data)
    lengths = np.diff(ends, prepend=0)
    starts = ends - lengths
    has_text = lengths > 1
    # Only a line that starts with white space can be blank. DOS ends a file with \x1a.
    for i in np.flatnonzero(has_text & (codes[starts] <= _SPACE)).tolist():
        has_text[i] = bool(data[starts[i] : ends[i]].strip(b" \t\r\n\x1a"))
    if len(data) > file.record_limit and lengths.max() > file.record_limit:
        builder = BlockBuilder(file)
        for i in np.flatnonzero(has_text).tolist():
            builder.add(data[starts[i] : ends[i]], line + i, kind)
        return TakenRecords(builder.take(), bytes_used, len(ends))
    numbers = np.arange(line, line + len(ends))
    table = np.column_stack([lengths, numbers, np.full(len(ends), kind)])
    if not has_text.all():
        data, table = codes[np.repeat(has_text, lengths)].tobytes(), table[has_text]
    return TakenRecords(RecordBlock(file, data, table), bytes_used, len(ends))


def line_ends(data: bytes) -> NDArray[np.int64]:
    """Return the offset after each line feed."""
    ends, end = [], 0
    while end := data.find(b"\n", end) + 1:
        ends.append(end)
        if len(ends) > 32 + end // _LONG_LINE:
            return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
    return np.array(ends, np.int64)


def read_separated(
    stream: Stream,
    file: InputFile,
    separator: re.Pattern[bytes],
    add_record: Callable[[BlockBuilder, bytes, int], None],
) -> Iterator[RecordBlock]:
    """Call `add_record` with what lies between separators and with its line, unless it is blank."""

    def splitter(buffer: bytes, first_line: int, is_last: bool) -> TakenRecords:
        builder, position, line = BlockBuilder(file), 0, first_line
        separators = [found.span() for found in separator.finditer(buffer)]
        if is_last:
            separators.append((len(buffer), len(buffer)))
        for start, end in separators:
            record = buffer[position:start]
            if record and not record.isspace():
                blank_lines = leading_blank_lines(record) if record[0] <= _SPACE else 0
                add_record(builder, record, line + blank_lines)
            line += buffer.count(b"\n", position, end)
            position = end
        return TakenRecords(builder.take(), position, line - first_line)

    return split_stream(stream, file, splitter, separator)
