"""Slices of an input: the records whose hashes lie in a range.

A record's draw is a seeded hash of its bytes, read as a number from 0 to 1. So the slice from 0 to
0.2 is an even fifth of every file, and of every part of one, whatever their names and their order.
The slice from 0.2 to 0.3 has a tenth more, and none of the same records. No record is parsed.

Whole blocks could be skipped unread, but they would make the sample uneven, and a compressed file
must be unpacked whole anyway.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.arrays import offsets
from corpusmill._read.blocks import BAD, KIND, LENGTH, RecordBlock


class SlicedBlock(NamedTuple):
    block: RecordBlock  # It may be empty.
    indices: NDArray[np.int64]  # Its records had these places in the whole block.
    is_later: NDArray[np.bool_]  # Those of the whole block that belong to later slices.


class Slice(NamedTuple):
    """The records whose draws are from `low` up to `high`. Stored corpora rely on the draws."""

    seed: int
    low: float
    high: float

    def of(self, block: RecordBlock) -> SlicedBlock:
        view, borders = memoryview(block.data), offsets(block.table[:, LENGTH])
        hash_of, seed = xxhash.xxh3_64_intdigest, self.seed
        hashes = [hash_of(view[start:stop], seed) for start, stop in pairwise(borders.tolist())]
        draws = (np.array(hashes, np.uint64) >> np.uint64(11)) / 2.0**53
        # What could not be read may stand for the rest of a file, so the first slice reports it.
        draws[block.table[:, KIND] == BAD] = 0
        is_later = draws >= self.high
        indices = np.flatnonzero((draws >= self.low) & ~is_later)
        ranges = zip(borders[indices].tolist(), borders[indices + 1].tolist(), strict=True)
        data = b"".join([view[start:stop] for start, stop in ranges])
        return SlicedBlock(RecordBlock(block.file, data, block.table[indices]), indices, is_later)
