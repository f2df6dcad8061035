"""Batches of texts, and their ids in one flat array."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


def in_batches(texts: Sequence[bytes], size: int) -> Iterator[Sequence[bytes]]:
    """Each ends with the text that takes it to `size` bytes, counting 16 more for each."""
    ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 16)
    start = 0
    while start < len(texts):
        stop = 1 + int(ends.searchsorted(size + (ends[start - 1] if start else 0)))
        yield texts[start:stop]
        start = stop


class Encoded(NamedTuple):
    ids: NDArray[np.uint32]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, arrays: Sequence[NDArray[np.uint32]]) -> "Encoded":
        ids = np.concatenate(arrays) if arrays else np.empty(0, np.uint32)
        return cls(ids, np.fromiter(map(len, arrays), np.int64, len(arrays)))

    @classmethod
    def joined(cls, parts: Iterable["Encoded"]) -> "Encoded":
        return cls(*map(np.concatenate, zip(cls.of([]), *parts, strict=True)))

    def take(self, which: NDArray[np.int64]) -> "Encoded":
        lengths = self.lengths[which]
        starts = np.cumsum(self.lengths)[which] - lengths
        return Encoded(gathered(self.ids, starts, lengths), lengths)

    def replaced(self, which: list[int], others: "Encoded") -> "Encoded":
        """With other ids for some texts, whose numbers are in order."""
        ends, parts, done = np.cumsum(self.lengths), [], 0
        for number, ids in zip(which, others.split(), strict=True):
            parts += [self.ids[done : ends[number] - self.lengths[number]], ids]
            done = ends[number]
        lengths = self.lengths.copy()
        lengths[which] = others.lengths
        return Encoded(np.concatenate([*parts, self.ids[done:]]), lengths)

    def split(self) -> list[NDArray[np.uint32]]:
        ends = np.cumsum(self.lengths).tolist()
        return [self.ids[end - n : end] for end, n in zip(ends, self.lengths.tolist(), strict=True)]


def gathered(
    ids: NDArray[np.uint32], starts: NDArray[Any], lengths: NDArray[Any]
) -> NDArray[np.uint32]:
    """Runs of `ids`, one after the other."""
    places = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    places += np.arange(len(places))
    return np.asarray(ids[places])
