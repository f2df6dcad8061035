"""A chunk: one immutable container of consecutive documents. docs/formats.md lists its arrays."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, BinaryIO

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._base.files import Location, retry, stamp_of
from corpusmill._base.hashing import digest
from corpusmill._store.container import Container, ContainerWriter
from corpusmill._tokenize.spans import CHAT, IMAGE, MARK, Marks, Note

EMPTY = "empty"  # A record with no text is skipped for this reason.
_MAX_DETAILS = 100  # For each reason, only this many skipped records keep their detail.
_MAX_NAMES = 200

# A chain hashes a sequence of documents, as a polynomial of their digests modulo a prime. The chain
# of A followed by B is chain(A) * _BASE ** len(B) + chain(B). So the chains of chunks combine to
# the same value wherever the corpus was split into chunks.
_PRIME = 2**127 - 1
_BASE = 0x2545F4914F6CDD1D9E3779B97F4A7C15


class SkippedRecord(msgspec.Struct, array_like=True):
    """A record that became no document."""

    record: int  # It counts from the chunk's first record.
    line: int  # It counts from the first line of the record's segment.
    reason: str
    detail: str = ""


class OmittedPart(SkippedRecord, array_like=True):
    """Parts of a kept record that were left out or could not be read."""

    count: int = 1


class ChunkInfo(msgspec.Struct, omit_defaults=True):
    """What a chunk says of itself in its footer. The manifest repeats it."""

    key: str
    engine: str
    documents: int
    tokens: int
    text_bytes: int
    chain: str
    skipped: dict[str, int]  # This counts the skipped records by reason.
    noticed: dict[str, int]  # This counts oddities in the records that were kept.
    first_bad: SkippedRecord | None  # This is the first record that was skipped for a fault.
    holds: dict[str, int] = {}  # `count_kinds` lists the keys. `prepare` adds "markers".
    names: list[str] = []  # These are the fields and roles that its marks name.
    fields: dict[str, int] = {}  # So many documents have a value in each field of --keep-field.
    omitted: dict[str, int] = {}  # This counts the omitted parts of kept records by reason.


class Chunk(msgspec.Struct):
    """A chunk's file, as a manifest lists it."""

    name: str
    size: int
    checksum: str
    info: ChunkInfo


class WrittenChunk(msgspec.Struct):
    """A chunk with the stamp of its file, which tells later whether the file has been touched."""

    chunk: Chunk
    stamp: str

    @classmethod
    def at(cls, path: Location) -> "WrittenChunk":
        stat = retry(lambda: path.stat())
        return cls(describe_chunk(path, verify=False, size=stat.st_size), stamp_of(stat))


def chunk_name(key: str, engine: str, refused_at: int = 0, missing: Sequence[str] = ()) -> str:
    """Return a chunk's file name, which is KEY.ENGINE[-LIMIT][_MISSING].chunk.

    The same records give another chunk if one was refused for exceeding the size `refused_at`, or
    if the images in `missing` were not found. So those are part of the name.
    """
    name = f"{key}.{engine}"
    if refused_at:
        name += f"-{refused_at}"
    if missing:
        name += f"_{digest(missing)[:8]}"
    return f"{name}.chunk"


def engine_and_limit(name: str) -> tuple[str, str]:
    """Read those two parts from a chunk's file name. The limit may be empty."""
    without_missing = name.split(".")[1].partition("_")[0]
    engine, _, limit = without_missing.partition("-")
    return engine, limit


def chain_of(infos: Iterable[ChunkInfo]) -> str:
    """Combine the chains of consecutive chunks into that of all their documents."""
    chain = 0
    for info in infos:
        chain = (chain * pow(_BASE, info.documents, _PRIME) + int(info.chain, 16)) % _PRIME
    return f"{chain:x}"


class ChunkWriter:
    """Streams ids to the file, and keeps only the small arrays in memory until `finish`."""

    def __init__(self, file: BinaryIO, vocab_size: int, fields: Sequence[str] = ()) -> None:
        self._fields: dict[str, list[Any]] = {name: [] for name in fields}
        self.marks = MarksWriter()
        self._out = ContainerWriter(file)
        self._dtype = np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")
        self._columns: dict[str, list[NDArray[Any]]] = {"offsets": [np.zeros(1, np.int64)]}
        self._skip_lines = bytearray()
        self._skipped: Counter[str] = Counter()
        self._first_bad: SkippedRecord | None = None
        self.omitted: list[OmittedPart] = []
        self._documents = 0
        self._tokens = 0
        self._chain = 0
        # Even a chunk without documents must have all the arrays.
        self.add(np.empty(0, np.uint32), np.empty(0, np.int64), np.empty((0, 2), np.int64))

    def add(
        self,
        ids: NDArray[Any],
        lengths: NDArray[Any],
        places: NDArray[Any],
        marks: Marks | None = None,
        notes: Sequence[bytes] = (),
    ) -> None:
        """Add documents, none of them empty. `places` has the record and the line of each."""
        ids = ids.astype(self._dtype)
        self._out.append("ids", ids)
        ends = np.cumsum(lengths)
        starts = ends - lengths
        view, hash_of = ids.data, xxhash.xxh3_64_intdigest
        digests = [hash_of(view[a:b]) for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
        digests = self.marks.add(digests, marks, notes)
        chain = self._chain
        for document_digest in digests:
            chain = (chain * _BASE + document_digest + 1) % _PRIME
        columns = {
            "offsets": ends + self._tokens,
            "digests": np.array(digests, np.uint64),
            "first_ids": ids[starts],
            "last_ids": ids[ends - 1],
            "records": places[:, 0].astype(np.uint32),
            "lines": places[:, 1].astype(np.uint32),
        }
        for name, values in columns.items():
            self._columns.setdefault(name, []).append(values)
        self._chain = chain
        self._documents += len(lengths)
        self._tokens += len(ids)

    def add_fields(self, documents: Iterable[list[Any]]) -> None:
        """Add each document's values of the kept fields. They do not enter its digest."""
        for values in documents:
            for column, value in zip(self._fields.values(), values, strict=True):
                column.append(value)

    def skip(self, skip: SkippedRecord, is_fault: bool) -> None:
        """Note a record that became no document. A fault is one at which the job may stop."""
        self._skipped[skip.reason] += 1
        if is_fault and self._first_bad is None:
            self._first_bad = skip
        if self._skipped[skip.reason] > _MAX_DETAILS:
            skip = SkippedRecord(skip.record, skip.line, skip.reason)
        self._skip_lines += msgspec.json.encode(skip) + b"\n"

    def finish(self, key: str, engine: str, text_bytes: int, noticed: dict[str, int]) -> ChunkInfo:
        for name, parts in self._columns.items():
            for part in parts:
                self._out.append(name, part)
        self._out.append("skips", np.frombuffer(self._skip_lines, np.uint8))
        omitted: Counter[str] = Counter()
        for omission in self.omitted:
            omitted[omission.reason] += omission.count
        if omitted:
            self._out.append("omitted", np.frombuffer(msgspec.json.encode(self.omitted), np.uint8))
        self.marks.write(self._out)
        for name, values in self._fields.items():
            # Unlike msgspec, `json` can write a lone surrogate.
            self._out.append(f"field:{name}", np.frombuffer(json.dumps(values).encode(), np.uint8))
        info = ChunkInfo(
            key=key,
            engine=engine,
            documents=self._documents,
            tokens=self._tokens,
            text_bytes=text_bytes,
            chain=f"{self._chain:x}",
            skipped=dict(self._skipped),
            noticed={name: count for name, count in noticed.items() if count},
            first_bad=self._first_bad,
            holds={name: count for name, count in self.marks.holds.items() if count > 0},
            names=sorted(self.marks.names),
            fields={name: len(v) - v.count(None) for name, v in self._fields.items()},
            omitted=dict(omitted),
        )
        self._out.finish(info)
        return info


class MarksWriter:
    """Collects the arrays that only marked documents need: marks, notes and missing images."""

    def __init__(self) -> None:
        self.holds: Counter[str] = Counter()
        self.names: set[str] = set()
        self.missing: set[str] = set()  # The absence of these images decided what the chunk holds.
        self._mark_counts: list[Ints] = []
        self._marks: list[NDArray[np.void]] = []
        self._note_sizes: list[Ints] = []
        self._notes = bytearray()

    def add_names(self, names: Iterable[str]) -> None:
        """Remember the names of marks, since a mark itself holds only its name's hash."""
        all_names = self.names | {name for name in names if name}
        self.names = set(sorted(all_names)[:_MAX_NAMES])

    def add(self, digests: list[int], marks: Marks | None, notes: Sequence[bytes]) -> list[int]:
        """Add the marks and notes of some documents, and return digests that cover those too.

        `digests` cover the documents' ids. That of a document without marks stays as it is.
        """
        if marks is None:
            zeros = np.zeros(len(digests), np.int64)
            self._mark_counts.append(zeros)
            self._note_sizes.append(zeros)
            return digests
        self._mark_counts.append(marks.counts)
        self._marks.append(marks.items)
        self._note_sizes.append(np.array([len(note) for note in notes], np.int64))
        self._notes += b"".join(notes)
        self.holds += count_kinds(marks)
        data = marks.items.tobytes()
        byte_ranges = pairwise((offsets(marks.counts) * MARK.itemsize).tolist())
        return [
            xxhash.xxh3_64_intdigest(data[a:b] + note, ids_digest) if b > a else ids_digest
            for (a, b), note, ids_digest in zip(byte_ranges, notes, digests, strict=True)
        ]

    def write(self, out: ContainerWriter) -> None:
        """Append the arrays. A chunk of plain documents gets none of them."""
        if self.holds["marked"]:
            out.append("mark_offsets", offsets(np.concatenate(self._mark_counts)))
            out.append("marks", np.concatenate(self._marks).view(np.uint8))
        if self._notes:
            out.append("note_offsets", offsets(np.concatenate(self._note_sizes)))
            out.append("notes", np.frombuffer(self._notes, np.uint8))
        if self.missing:
            paths = msgspec.json.encode(sorted(self.missing))
            out.append("missing", np.frombuffer(paths, np.uint8))


def count_kinds(marks: Marks) -> Counter[str]:
    """Count what the marks tell. All but the last two counts are of documents."""
    items = marks.items
    document_of_mark = np.repeat(np.arange(len(marks.counts)), marks.counts)

    def documents_with(is_such_a_mark: NDArray[np.bool_]) -> int:
        return len(np.unique(document_of_mark[is_such_a_mark]))

    marked = int(np.count_nonzero(marks.counts))
    is_trained = items["weight"] != 0
    return Counter(
        marked=marked,
        examples=documents_with(~is_trained),  # An example has text that is not trained on.
        without_target=marked - documents_with(is_trained),
        chats=documents_with(items["flags"] & CHAT > 0),
        pairs=documents_with(items["sequence"] > 0),
        images=int(np.count_nonzero(items["flags"] & IMAGE)),
        untrained_tokens=int(items["length"][~is_trained].sum()),
    )


def describe_chunk(path: Location, verify: bool, size: int | None = None) -> Chunk:
    """Read a chunk's footer. With `verify`, read and check all its pages too."""
    container = Container(path, size=size)
    if verify:
        container.verify()
    info = msgspec.json.decode(container.about, type=ChunkInfo)
    if not path.name.startswith(f"{info.key}.{info.engine}"):
        raise container.damaged("holds another chunk")
    return Chunk(path.name, container.size, container.checksum, info)


def read_skips(chunk: Container) -> Iterable[SkippedRecord]:
    lines = chunk.read("skips").tobytes().splitlines()
    return (msgspec.json.decode(line, type=SkippedRecord) for line in lines)


def read_omitted(chunk: Container) -> list[OmittedPart]:
    return msgspec.json.decode(chunk.read("omitted").tobytes(), type=list[OmittedPart])


def read_marks(chunk: Container, first: int, stop: int) -> Marks:
    """Read the marks of the chunk's documents from `first` up to `stop`."""
    if "marks" not in chunk:
        return Marks(np.zeros(stop - first, np.int64), np.empty(0, MARK))
    borders = chunk.read("mark_offsets", first, stop + 1)
    data = chunk.read("marks", int(borders[0]) * MARK.itemsize, int(borders[-1]) * MARK.itemsize)
    return Marks(np.diff(borders), data.view(MARK))


def read_notes(chunk: Container, first: int, stop: int) -> list[Note]:
    """Read the notes of the chunk's documents from `first` up to `stop`."""
    if "notes" not in chunk:
        return [Note()] * (stop - first)
    borders = chunk.read("note_offsets", first, stop + 1)
    data = chunk.read("notes", int(borders[0]), int(borders[-1])).tobytes()
    return [Note.from_bytes(data[a:b]) for a, b in pairwise((borders - borders[0]).tolist())]


def read_field(chunk: Container, name: str) -> list[Any]:
    """Read a kept field's value for each of the chunk's documents."""
    return list(json.loads(chunk.read(f"field:{name}").tobytes()))


def read_missing(chunk: Container) -> list[str]:
    """Read the paths of the images that were not found when the chunk was made."""
    if "missing" not in chunk:
        return []
    return msgspec.json.decode(chunk.read("missing").tobytes(), type=list[str])
