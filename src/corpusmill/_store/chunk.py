"""A chunk: one immutable file of consecutive documents. docs/formats.md lists its arrays."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.files import Location, retry, stamp_of
from corpusmill._base.hashing import digest
from corpusmill._store.container import Container, ContainerWriter
from corpusmill._store.marks import MarksWriter
from corpusmill._tokenize.spans import Marks

EMPTY = "empty"
_DETAILS_KEPT = 100

# Documents' digests are chained as a polynomial, so chunks combine to the same value however cut.
_PRIME = 2**127 - 1
_BASE = 0x2545F4914F6CDD1D9E3779B97F4A7C15


class SkippedRecord(msgspec.Struct, array_like=True):
    """A record that became no document."""

    record: int  # counted from the chunk's first
    line: int  # counted from its segment's first
    reason: str
    detail: str = ""


class ChunkInfo(msgspec.Struct, omit_defaults=True):
    key: str
    engine: str
    documents: int
    tokens: int
    text_bytes: int
    chain: str
    skipped: dict[str, int]
    noticed: dict[str, int]
    first_bad: SkippedRecord | None
    holds: dict[str, int] = {}  # what its marks tell: see `tally`
    names: list[str] = []  # of its marks


class Chunk(msgspec.Struct):
    """A chunk's file, as a manifest lists it."""

    name: str
    size: int
    checksum: str
    info: ChunkInfo


class WrittenChunk(msgspec.Struct):
    """A chunk as its writer left it."""

    chunk: Chunk
    stamp: str

    @classmethod
    def at(cls, path: Location) -> "WrittenChunk":
        stat = retry(lambda: path.stat())
        return cls(describe_chunk(path, verify=False, size=stat.st_size), stamp_of(stat))


def chunk_name(key: str, engine: str, refused_at: int = 0, missing: Sequence[str] = ()) -> str:
    """The same records give another chunk under another limit, or with other images missing."""
    limit = f"-{refused_at}" * bool(refused_at)
    return f"{key}.{engine}{limit}{f'_{digest(missing)[:8]}' * bool(missing)}.chunk"


def engine_and_limit(name: str) -> tuple[str, str]:
    engine, _, limit = name.split(".")[1].partition("_")[0].partition("-")
    return engine, limit


def describe_chunk(path: Location, verify: bool, size: int | None = None) -> Chunk:
    container = Container(path, size=size)
    if verify:
        container.verify()
    info = msgspec.json.decode(container.about, type=ChunkInfo)
    if not path.name.startswith(f"{info.key}.{info.engine}"):
        raise container.damaged("holds another chunk")
    return Chunk(path.name, container.size, container.checksum, info)


def chain_of(infos: Iterable[ChunkInfo]) -> str:
    chain = 0
    for info in infos:
        chain = (chain * pow(_BASE, info.documents, _PRIME) + int(info.chain, 16)) % _PRIME
    return f"{chain:x}"


def read_skips(container: Container) -> Iterable[SkippedRecord]:
    lines = container.read("skips").tobytes().splitlines()
    return (msgspec.json.decode(line, type=SkippedRecord) for line in lines)


class ChunkWriter:
    """Streams ids to the file, and keeps only the small tables in memory."""

    def __init__(self, file: BinaryIO, vocab_size: int) -> None:
        self._out = ContainerWriter(file)
        self._dtype = np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")
        self._tables: dict[str, list[NDArray[Any]]] = {"offsets": [np.zeros(1, np.int64)]}
        self.marks = MarksWriter()
        self._skips = bytearray()
        self._skipped: Counter[str] = Counter()
        self._first_bad: SkippedRecord | None = None
        self._documents = self._tokens = self._chain = 0
        self.add(np.empty(0, np.uint32), np.empty(0, np.int64), np.empty((0, 2), np.int64))

    def add(
        self,
        ids: NDArray[Any],
        lengths: NDArray[Any],
        places: NDArray[Any],
        marks: Marks | None = None,
        notes: Sequence[bytes] = (),
    ) -> None:
        """Add documents, none of them empty, with the (record, line) that each came from."""
        ids = ids.astype(self._dtype)
        self._out.append("ids", ids)
        ends = np.cumsum(lengths)
        starts, view, hash_of = ends - lengths, ids.data, xxhash.xxh3_64_intdigest
        digests = [hash_of(view[a:b]) for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
        digests = self.marks.add(digests, marks, notes)
        chain = self._chain
        for link in digests:
            chain = (chain * _BASE + link + 1) % _PRIME
        for name, values in (
            ("offsets", ends + self._tokens),
            ("digests", np.array(digests, np.uint64)),
            ("first_ids", ids[starts]),
            ("last_ids", ids[ends - 1]),
            ("records", places[:, 0].astype(np.uint32)),
            ("lines", places[:, 1].astype(np.uint32)),
        ):
            self._tables.setdefault(name, []).append(values)
        self._chain = chain
        self._documents += len(lengths)
        self._tokens += len(ids)

    def skip(self, skip: SkippedRecord, is_fault: bool) -> None:
        self._skipped[skip.reason] += 1
        if is_fault and self._first_bad is None:
            self._first_bad = skip
        if self._skipped[skip.reason] > _DETAILS_KEPT:
            skip = SkippedRecord(skip.record, skip.line, skip.reason)
        self._skips += msgspec.json.encode(skip) + b"\n"

    def finish(self, key: str, engine: str, text_bytes: int, noticed: dict[str, int]) -> ChunkInfo:
        for name, parts in self._tables.items():
            for part in parts:
                self._out.append(name, part)
        self._out.append("skips", np.frombuffer(self._skips, np.uint8))
        self.marks.write(self._out)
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
            holds=dict(+self.marks.holds),
            names=sorted(self.marks.names),
        )
        self._out.finish(info)
        return info
