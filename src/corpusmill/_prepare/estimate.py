"""Guessing how many tokens an input has, from the starts of some of its files."""

from bisect import bisect_right
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from corpusmill._base.units import KB, MB
from corpusmill._prepare.request import Request
from corpusmill._prepare.worker import RecordEncoder, RecordMessage, WorkerSetup
from corpusmill._read.blocks import LENGTH, RecordBlock
from corpusmill._read.reader import SourceReader
from corpusmill._read.sources import Source

_LEAST_FILES, _MOST_FILES = 8, 256
_HEAD = 32 * MB  # Beside so much, it matters little that readers read ahead.
_OF_EACH_BLOCK, _MOST_TOKENIZED = 2 * KB, 4 * MB


class _Head(NamedTuple):
    expansion: float  # The file has so many bytes of records for each byte that it takes.
    messages: list[RecordMessage]


def estimate_tokens(request: Request, sources: list[Source]) -> float:
    """Only the files' bytes and the tokenizer decide the answer. Every source must have a size."""
    by_size = sorted(sources, key=lambda source: source.size)
    ends = list(accumulate(source.size for source in by_size))
    count = min(max(_LEAST_FILES, _LEAST_FILES * _HEAD * len(ends) // ends[-1]), _MOST_FILES)
    # A file's chance grows with its size, so each pick stands for as many bytes.
    picks = Counter(bisect_right(ends, (2 * n + 1) * ends[-1] // (2 * count)) for n in range(count))
    encoder = RecordEncoder(WorkerSetup.of(request, is_fast=False))
    expansion = record_bytes = tokens = 0.0
    for index, times in picks.items():
        head = _head_of(by_size[index], request)
        expansion += head.expansion * times / count
        for message in head.messages:
            if record_bytes < _MOST_TOKENIZED:
                encoded = encoder.encode(0, message).encoded
                assert encoded
                record_bytes, tokens = record_bytes + len(message.data), tokens + len(encoded.ids)
    return ends[-1] * expansion * tokens / max(record_bytes, 1)


def _head_of(source: Source, request: Request) -> _Head:
    reader = SourceReader(source, request.read, request.wanted, notes=[])
    record_bytes = position = 0
    messages: list[RecordMessage] = []
    for block in reader:
        # A table is read a row group at a time, and only the next one shows that it is used up.
        if record_bytes >= _HEAD and 0 < position < reader.position:
            return _Head(record_bytes / position, messages)
        if record_bytes < _HEAD:
            messages.append(_first_records(block))
        record_bytes, position = record_bytes + len(block.data), reader.position
    return _Head(record_bytes / source.size, messages)


def _first_records(block: RecordBlock) -> RecordMessage:
    first, _ = block.split(
        1 + int(np.searchsorted(block.table[:, LENGTH].cumsum(), _OF_EACH_BLOCK))
    )
    return RecordMessage(first.data, first.table.tobytes(), block.file.text_key or "")
