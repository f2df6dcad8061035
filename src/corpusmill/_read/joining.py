"""Dividing a long text into documents of about 12 kB, each a run of whole lines.

A line's own content decides whether a document ends near it, as a record's does for a chunk. So an
edit changes only the documents around it, and the reads that brought the text have no say.

    |--- at least 4 kB ---|--- up to a line whose hash is low ---|--- on to a blank line ---|

Corpora hold the result, so the sizes and the hash are frozen.
"""

import re
from collections.abc import Iterator

import xxhash

PARAGRAPH_BREAK = re.compile(rb"\n(?:[ \t\r]*+\n)++")

_LEAST = 4_000
_MEAN_WAIT = 8_000  # From there on, a line with a low hash comes after so many bytes on average.
_LONGEST_WAIT = 32_000  # Lines that repeat may never have one.
_REACH = 16_000  # If no paragraph ends within so many bytes, the document ends with that line.
_HUGE = 64_000  # A line that would make a document longer than this begins the next.
_CHANCE_PER_BYTE = 2**64 // _MEAN_WAIT
# Nothing further from a document's start than this has a say in where it ends.
_LOOKAHEAD = _HUGE + _REACH


def document_ranges(text: bytes, is_last: bool) -> Iterator[tuple[int, int]]:
    """Yield where each document starts and stops, as far as no later text could change that."""
    start = 0
    while start < len(text) and (is_last or len(text) - start > _LOOKAHEAD):
        stop = _end_of_document(text, start)
        if stop == len(text) and not is_last:  # A huge line may go on.
            return
        yield start, stop
        start = stop


def _end_of_document(text: bytes, start: int) -> int:
    line_start = max(start, text.rfind(b"\n", start, start + _LEAST) + 1)
    while True:
        end = text.find(b"\n", line_start) + 1 or len(text)
        if end - start > _HUGE:
            return line_start if line_start > start else end
        line = text[line_start:end]
        is_low = xxhash.xxh3_64_intdigest(line) < len(line) * _CHANCE_PER_BYTE
        if is_low or end - start >= _LONGEST_WAIT or end == len(text):
            if blank := PARAGRAPH_BREAK.search(text, end - 1, end + _REACH):
                return blank.end()
            return end if end + _REACH < len(text) else len(text)
        line_start = end
