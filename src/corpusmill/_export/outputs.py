"""The files of an export. Each follows from the corpus and the settings alone."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

Counts = Counter[str]


class WholeFile(NamedTuple):
    """A file that is written again from its start after a kill."""

    name: str
    write: Callable[[Path], Counts | None]


class GrowingFile(NamedTuple):
    """A file too long for that. `blocks(n)` gives its bytes from the nth block on."""

    name: str
    blocks: Callable[[int], Iterator[bytes]]


class SummaryFile(NamedTuple):
    """A small file that sums up the others in its folder, and tells that they are all there."""

    name: str
    content: Callable[[Counts], bytes]


Output = WholeFile | GrowingFile | SummaryFile


def shards(count: int, most: int) -> list[range]:
    """As few as hold `count` items, and even, so that the last is not too small for a batch."""
    files = -(-count // max(most, 1))
    return [range(a, b) for a, b in pairwise(count * n // max(files, 1) for n in range(files + 1))]


def slices(items: range, size: int) -> Iterator[range]:
    return (items[at : at + max(size, 1)] for at in range(0, len(items), max(size, 1)))
