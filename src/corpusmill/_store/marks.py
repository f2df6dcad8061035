"""The part of a chunk that only marked documents need: their marks, notes and missing images."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.arrays import offsets
from corpusmill._store.container import Container, ContainerWriter
from corpusmill._tokenize.spans import CHAT, IMAGE, MARK, Marks, Note

_NAMES_KEPT = 200


def tally(marks: Marks) -> Counter[str]:
    items, documents = marks.items, np.repeat(np.arange(len(marks.counts)), marks.counts)

    def having(which: NDArray[np.bool_]) -> int:
        return len(np.unique(documents[which]))

    marked, is_trained = int(np.count_nonzero(marks.counts)), items["weight"] != 0
    return Counter(
        marked=marked,
        examples=having(~is_trained),
        without_target=marked - having(is_trained),
        chats=having(items["flags"] & CHAT > 0),
        pairs=having(items["sequence"] > 0),
        images=int(np.count_nonzero(items["flags"] & IMAGE)),
        untrained_tokens=int(items["length"][~is_trained].sum()),
    )


class MarksWriter:
    def __init__(self) -> None:
        self._counts: list[NDArray[np.int64]] = []
        self._items: list[NDArray[np.void]] = []
        self._notes = bytearray()
        self._note_sizes: list[NDArray[np.int64]] = []
        self.holds: Counter[str] = Counter()
        self.names: set[str] = set()
        self.missing: set[str] = set()  # images whose absence decided what the chunk holds

    def name(self, names: Iterable[str]) -> None:
        self.names = set(sorted(self.names.union(filter(None, names)))[:_NAMES_KEPT])

    def add(self, digests: list[int], marks: Marks | None, notes: Sequence[bytes]) -> list[int]:
        """Returns the documents' digests, now covering their marks and notes."""
        none = np.zeros(len(digests), np.int64)
        self._counts.append(marks.counts if marks else none)
        self._note_sizes.append(np.array(list(map(len, notes)), np.int64) if marks else none)
        if marks is None:
            return digests
        self._items.append(marks.items)
        self._notes += b"".join(notes)
        self.holds += tally(marks)
        data = marks.items.tobytes()
        bounds = pairwise([0, *(np.cumsum(marks.counts) * MARK.itemsize).tolist()])
        return [
            xxhash.xxh3_64_intdigest(data[a:b] + note, seed) if b > a else seed
            for (a, b), note, seed in zip(bounds, notes, digests, strict=True)
        ]

    def write(self, out: ContainerWriter) -> None:
        if self.holds["marked"]:
            out.append("mark_offsets", offsets(np.concatenate(self._counts)))
            out.append("marks", np.concatenate(self._items).view(np.uint8))
        if self._notes:
            out.append("note_offsets", offsets(np.concatenate(self._note_sizes)))
            out.append("notes", np.frombuffer(self._notes, np.uint8))
        if self.missing:
            out.append(
                "missing", np.frombuffer(msgspec.json.encode(sorted(self.missing)), np.uint8)
            )


def read_marks(chunk: Container, first: int, stop: int) -> Marks:
    if "marks" not in chunk:
        return Marks(np.zeros(stop - first, np.int64), np.empty(0, MARK))
    bounds = chunk.read("mark_offsets", first, stop + 1)
    data = chunk.read("marks", *(int(at) * MARK.itemsize for at in bounds[[0, -1]]))
    return Marks(np.diff(bounds), data.view(MARK))


def read_notes(chunk: Container, first: int, stop: int) -> list[Note]:
    if "notes" not in chunk:
        return [Note()] * (stop - first)
    bounds = chunk.read("note_offsets", first, stop + 1)
    data = chunk.read("notes", int(bounds[0]), int(bounds[-1])).tobytes()
    return [Note.of(data[a:b]) for a, b in pairwise((bounds - bounds[0]).tolist())]


def read_missing(chunk: Container) -> list[str]:
    data = chunk.read("missing").tobytes() if "missing" in chunk else b"[]"
    return msgspec.json.decode(data, type=list[str])
