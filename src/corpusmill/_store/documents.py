"""Reading one version of a corpus as a single stream of documents, whatever its cuts."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import explain_os_errors
from corpusmill._base.prefetch import Prefetcher
from corpusmill._store.chunk import SkippedRecord, read_skips
from corpusmill._store.container import Container
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.manifest import Manifest
from corpusmill._store.marks import read_marks, read_notes
from corpusmill._store.page_cache import PageCache
from corpusmill._store.spool import Spool
from corpusmill._store.table import DocumentTable, filled
from corpusmill._tokenize.spans import Note, name_hash
from corpusmill._tokenize.tokenizer import Tokenizer, load_stored

_OPEN_CHUNKS = 4096
_TABLES_AHEAD = 16  # chunks
_NEAR = 256  # documents
_READ_THROUGH = 1 << 15  # tokens: a gap this small costs less to read than to seek over


def skips_in(
    folder: CorpusFolder, manifest: Manifest
) -> Iterator[tuple[SkippedRecord, tuple[str, str, int]]]:
    """Each skipped record with its file, unit and number."""
    for group in manifest.file_groups:
        for entry in (entry for entry in group.entries if entry.chunk.info.skipped):
            yield from group.places(
                entry.segments, read_skips(Container(folder.chunk(entry.chunk.name)))
            )


class Documents:
    def __init__(self, folder: CorpusFolder, manifest: Manifest) -> None:
        self.folder = folder
        self.fingerprint = manifest.fingerprint
        self.tokenizer = manifest.tokenizer
        self.cache = PageCache()
        self.manifest = manifest
        self.holds = Counter(manifest.counted("holds"))
        self._entries = [
            (group, entry)
            for group in manifest.file_groups
            for entry in group.entries
            if entry.chunk.info.documents
        ]
        self._chunks = [entry.chunk for _, entry in self._entries]
        self._documents = [0, *accumulate(chunk.info.documents for chunk in self._chunks)]
        self._tokens = [0, *accumulate(chunk.info.tokens for chunk in self._chunks)]
        self._bytes = [0, *accumulate(chunk.size for chunk in self._chunks)]
        self._open: dict[int, Container] = {}
        self._spool = Spool() if folder.is_remote else None

    def __len__(self) -> int:
        return self._documents[-1]

    @cached_property
    def names(self) -> dict[int, str]:
        """Those of the marks, by their hashes."""
        return {name_hash(name): name for chunk in self._chunks for name in chunk.info.names}

    def load_tokenizer(self) -> Tokenizer:
        return load_stored(self.folder.local_tokenizer(self.tokenizer), self.tokenizer)

    @property
    def tokens(self) -> int:
        return self._tokens[-1]

    @property
    def stored_bytes(self) -> int:
        return self._bytes[-1]

    def spooled(self, at: int) -> tuple[Spool, int] | None:
        """Where a remote file is kept, `at` bytes after the first chunk. Chunks lie end to end."""
        return (self._spool, int(self.fingerprint, 16) + at) if self._spool else None

    def _chunk(self, number: int) -> Container:
        if (container := self._open.get(number)) is None:
            chunk = self._chunks[number]
            remedy = (
                "Run `corpusmill cache verify` on the corpus, then the same "
                "`corpusmill prepare` again: only damaged chunks are redone."
            )
            path, spool = self.folder.chunk(chunk.name), self.spooled(self._bytes[number])
            container = Container(path, remedy, self.cache, chunk.size, spool)
            if container.checksum != chunk.checksum:
                raise container.damaged("is not the chunk that the manifest lists")
            if len(self._open) >= _OPEN_CHUNKS:
                self._open.clear()
            self._open[number] = container
        return container

    def _read(self, number: int, name: str, start: int, stop: int) -> NDArray[Any]:
        with explain_os_errors(self.folder):
            return self._chunk(number).read(name, start, stop, is_shared=name != "ids")

    def _find(self, index: int) -> tuple[int, int]:
        """A document's chunk, and its number there."""
        number = bisect_right(self._documents, index) - 1
        return number, index - self._documents[number]

    def document(self, index: int) -> NDArray[Any]:
        number, index = self._find(index)
        start, stop = self._read(number, "offsets", index, index + 2).tolist()
        return self._read(number, "ids", start, stop)

    def note(self, index: int) -> Note:
        return self.notes(index, index + 1)[0]

    def notes(self, first: int, stop: int) -> list[Note]:
        notes: list[Note] = []
        while (left := stop - first - len(notes)) > 0:
            number, at = self._find(stop - left)
            end = min(at + left, self._chunks[number].info.documents)
            with explain_os_errors(self.folder):
                notes += read_notes(self._chunk(number), at, end)
        return notes

    def skips(self) -> Iterator[tuple[SkippedRecord, tuple[str, str, int]]]:
        return skips_in(self.folder, self.manifest)

    def source(self, index: int) -> tuple[str, str, int]:
        """The file that a document came from, "line" or "row", and which."""
        number, index = self._find(index)
        record, line = (
            int(self._read(number, n, index, index + 1)[0]) for n in ("records", "lines")
        )
        group, entry = self._entries[number]
        return next(group.places(entry.segments, [SkippedRecord(record, line, "")]))[1]

    def gather(self, starts: NDArray[Any], lengths: NDArray[Any]) -> list[NDArray[Any]]:
        """Spans of the token stream, each within a document. Neighbours come in one long read."""
        order = np.argsort(starts, kind="stable")
        firsts, ends = starts[order], starts[order] + lengths[order]
        chunks = np.minimum(np.searchsorted(self._tokens, firsts, "right"), len(self._chunks)) - 1
        is_far = (firsts[1:] - ends[:-1] > _READ_THROUGH) | (chunks[1:] != chunks[:-1])
        borders = [0, *(np.flatnonzero(is_far) + 1).tolist(), len(order)]
        spans: list[Any] = [None] * len(order)
        for a, b in pairwise(borders):
            number, first = int(chunks[a]), int(firsts[a])
            base = self._tokens[number]
            ids = self._read(number, "ids", first - base, int(ends[a:b].max()) - base)
            places = (order[a:b], firsts[a:b] - first, ends[a:b] - first)
            is_dense = 2 * lengths[order[a:b]].sum() >= len(ids)  # else let go of the gaps
            for i, start, end in zip(*(column.tolist() for column in places), strict=True):
                spans[i] = ids[start:end] if is_dense else ids[start:end].copy()
        return spans

    def table(self, first: int, stop: int) -> DocumentTable:
        parts = []
        while first < stop:
            number, at = self._find(first)
            count = min(stop, self._documents[number + 1]) - first
            offsets = self._read(number, "offsets", at, at + count + 1)
            digests, first_ids, last_ids = (
                self._read(number, name, at, at + count)
                for name in ("digests", "first_ids", "last_ids")
            )
            with explain_os_errors(self.folder):
                marks = read_marks(self._chunk(number), at, at + count)
            numbers, lengths = np.arange(first, first + count), np.diff(offsets)
            marks = filled(marks, lengths) if self.holds["marked"] else marks
            starts = offsets[:-1] + self._tokens[number]
            parts.append(
                DocumentTable(numbers, starts, lengths, digests, first_ids, last_ids, *marks)
            )
            first += count
        return DocumentTable.joined(parts)

    def tables(self, size: int) -> Iterator[DocumentTable]:
        """The documents in groups of `size`."""
        ahead: Prefetcher[int, None] = Prefetcher(self._fetch_tables)
        begun = 0
        for at in range(0, len(self), size):
            stop = min(at + size, len(self))
            if self.folder.is_remote:  # one chunk after the other would mostly wait
                reached = self._find(stop - 1)[0] + 1
                ahead.expect(range(begun, min(reached + _TABLES_AHEAD, len(self._chunks))))
                for number in range(begun, begun := reached):
                    ahead.take(number)
            yield self.table(at, stop)

    def _fetch_tables(self, number: int) -> None:
        with explain_os_errors(self.folder):
            self._chunk(number).fetch_after("ids")

    def table_around(self, numbers: NDArray[np.int64]) -> DocumentTable:
        """Of these documents, and of those between near ones."""
        numbers = np.unique(numbers)
        runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > _NEAR) + 1)
        return DocumentTable.joined([self.table(int(run[0]), int(run[-1]) + 1) for run in runs])
