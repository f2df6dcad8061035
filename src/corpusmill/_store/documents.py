"""Reading one version of a corpus as a single sequence of documents, whatever its chunks.

Documents are numbered across all the chunks. Their ids, end to end, are the corpus's token stream,
and a token's index in that stream is its place.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._base.errors import explain_os_errors
from corpusmill._base.hashing import digest
from corpusmill._base.prefetch import Prefetcher
from corpusmill._store.chunk import Chunk, SkippedRecord, read_marks, read_notes, read_skips
from corpusmill._store.container import Container
from corpusmill._store.folder import CorpusFolder, Pin
from corpusmill._store.manifest import Manifest, Origin
from corpusmill._store.page_cache import DiskCache, DiskSlot, PageCache
from corpusmill._store.table import DocumentTable, with_plain_marks
from corpusmill._tokenize.spans import Note, name_hash
from corpusmill._tokenize.tokenizer import Tokenizer, load_stored

_MAX_OPEN_CHUNKS = 4096
_CHUNKS_AHEAD = 16  # The tables of this many remote chunks are fetched before they are needed.
# A gap of up to this many tokens, or documents of a table, costs less to read than to seek over.
_MAX_TOKEN_GAP = 1 << 15
_MAX_DOCUMENT_GAP = 256
_REMEDY = (
    "Run `corpusmill cache verify` on the corpus, then the same "
    "`corpusmill prepare` again: only damaged chunks are redone."
)


def skips_in(folder: CorpusFolder, manifest: Manifest) -> Iterator[tuple[SkippedRecord, Origin]]:
    """Yield each skipped record of a version, and where it came from."""
    for group in manifest.file_groups:
        for entry in group.entries:
            if entry.chunk.info.skipped:
                skips = read_skips(Container(folder.chunk(entry.chunk.name)))
                yield from group.origins(entry.segments, skips)


def open_chunk(
    folder: CorpusFolder, chunk: Chunk, cache: PageCache | None = None, slot: DiskSlot | None = None
) -> Container:
    container = Container(folder.chunk(chunk.name), _REMEDY, cache, chunk.size, slot)
    if container.checksum != chunk.checksum:
        raise container.damaged("is not the chunk that the manifest lists")
    return container


def ranges_around(numbers: Ints) -> list[tuple[int, int]]:
    """Cover documents with few ranges, each of which is worth reading whole."""
    numbers = np.unique(numbers)
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > _MAX_DOCUMENT_GAP) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]


class Documents:
    """The documents of one version. Users see them through `corpusmill.Corpus`."""

    def __init__(self, folder: CorpusFolder, manifest: Manifest) -> None:
        self.folder = folder
        self.corpus_folder = folder  # The chunks lie here, even if `folder` is a selection's.
        self.manifest = manifest
        self.fingerprint = manifest.fingerprint
        self.tokenizer = manifest.tokenizer
        # This counts the corpus's "examples", "pairs", "images" and so on. See `ChunkInfo.holds`.
        self.holds = Counter(manifest.counted("holds"))
        self._entries = [
            (group, entry)
            for group in manifest.file_groups
            for entry in group.entries
            if entry.chunk.info.documents
        ]
        self._chunks = [entry.chunk for _, entry in self._entries]
        # Each of these has the count before every chunk, and then the total.
        self._document_offsets = [0, *accumulate(chunk.info.documents for chunk in self._chunks)]
        self._token_offsets = [0, *accumulate(chunk.info.tokens for chunk in self._chunks)]
        self._byte_offsets = [0, *accumulate(chunk.size for chunk in self._chunks)]
        self._open_chunks: dict[int, Container] = {}
        self._page_cache = PageCache()
        self._disk_cache = DiskCache() if folder.is_remote else None

    def __len__(self) -> int:
        return self._document_offsets[-1]

    @property
    def tokens(self) -> int:
        return self._token_offsets[-1]

    @property
    def text_bytes(self) -> int:
        return self.manifest.text_bytes

    @property
    def stored_bytes(self) -> int:
        return self._byte_offsets[-1]

    @cached_property
    def names(self) -> dict[int, str]:
        """The fields and roles that the marks name, by the hashes that the marks hold."""
        return {name_hash(name): name for chunk in self._chunks for name in chunk.info.names}

    def tokenizer_folder(self) -> Path:
        return self.corpus_folder.local_tokenizer(self.tokenizer)

    def load_tokenizer(self) -> Tokenizer:
        return load_stored(self.tokenizer_folder(), self.tokenizer)

    def pin(self, user: str) -> None:
        """Note that the run or the selection at this path needs the chunks, for `prune`."""
        fingerprint = self.manifest.fingerprint
        # A run may use several versions of one corpus: through selections, or as its sample grows.
        is_only = self.fingerprint == fingerprint and not self.manifest.slices
        key = digest(user) if is_only else digest(user, fingerprint)
        self.corpus_folder.pin(key, Pin(user, fingerprint))

    def store_last_slice(self) -> "Documents | None":
        """Store the documents of the last slice as a version that is not current, if it has any."""
        manifest = self.manifest.last_slice()
        if not manifest.documents:
            return None
        self.folder.publish(manifest.fingerprint, manifest, is_current=False)
        return Documents(self.folder, manifest)

    def document(self, index: int) -> NDArray[Any]:
        """Return a document's ids, as a read-only array."""
        chunk, index_in_chunk = self._locate(index)
        start, stop = self._read(chunk, "offsets", index_in_chunk, index_in_chunk + 2).tolist()
        return self._read(chunk, "ids", start, stop)

    def gather(self, starts: NDArray[Any], lengths: NDArray[Any]) -> list[NDArray[Any]]:
        """Return the ids in one or more ranges of the token stream, each within a document.

        The ranges may come in any order. Those that lie near one another are got in one long read.
        """
        order = np.argsort(starts, kind="stable")
        starts, lengths = starts[order], lengths[order]
        stops = starts + lengths
        chunks = np.searchsorted(self._token_offsets, starts, "right") - 1
        chunks = np.minimum(
            chunks, len(self._chunks) - 1
        )  # An empty range may lie at the very end.
        needs_new_read = (starts[1:] - stops[:-1] > _MAX_TOKEN_GAP) | (chunks[1:] != chunks[:-1])
        borders = [0, *(np.flatnonzero(needs_new_read) + 1).tolist(), len(order)]

        arrays: list[Any] = [None] * len(order)
        for a, b in pairwise(borders):
            chunk = int(chunks[a])
            read_start, read_stop = int(starts[a]), int(stops[a:b].max())
            chunk_start = self._token_offsets[chunk]
            ids = self._read(chunk, "ids", read_start - chunk_start, read_stop - chunk_start)
            # A view keeps the whole read in memory, so copies are better if most of it is gaps.
            is_dense = 2 * lengths[a:b].sum() >= len(ids)
            for index, start, stop in zip(
                order[a:b].tolist(),
                (starts[a:b] - read_start).tolist(),
                (stops[a:b] - read_start).tolist(),
                strict=True,
            ):
                arrays[index] = ids[start:stop] if is_dense else ids[start:stop].copy()
        return arrays

    def table(self, first: int, stop: int) -> DocumentTable:
        """Return the table of the documents from `first` up to `stop`."""
        return self._stored_table(first, stop)

    def tables(self, size: int) -> Iterator[DocumentTable]:
        """Yield the tables of all the documents, `size` at a time."""
        prefetcher: Prefetcher[int, None] = Prefetcher(self._fetch_table_arrays)
        fetched_chunks, count = 0, self._document_offsets[-1]
        for first in range(0, count, size):
            stop = min(first + size, count)
            if self.corpus_folder.is_remote:  # One chunk after another would be mostly waiting.
                needed_chunks = self._locate(stop - 1)[0] + 1
                expected_chunks = min(needed_chunks + _CHUNKS_AHEAD, len(self._chunks))
                prefetcher.expect(range(fetched_chunks, expected_chunks))
                for chunk in range(fetched_chunks, needed_chunks):
                    prefetcher.take(chunk)
                fetched_chunks = needed_chunks
            yield self._stored_table(first, stop)

    def table_around(self, numbers: Ints) -> DocumentTable:
        """Return a table that has these documents, and those in the small gaps between them."""
        return DocumentTable.joined([self.table(*ends) for ends in ranges_around(numbers)])

    def note(self, index: int) -> Note:
        return self.notes(index, index + 1)[0]

    def notes(self, first: int, stop: int) -> list[Note]:
        """Return the notes of the documents from `first` up to `stop`."""
        notes: list[Note] = []
        for chunk, first_in_chunk, stop_in_chunk in self._chunk_ranges(first, stop):
            with explain_os_errors(self.corpus_folder):
                notes += read_notes(self._open(chunk), first_in_chunk, stop_in_chunk)
        return notes

    def origin(self, index: int) -> Origin:
        """Tell where a document came from."""
        chunk, index_in_chunk = self._locate(index)
        record = int(self._read(chunk, "records", index_in_chunk, index_in_chunk + 1)[0])
        line = int(self._read(chunk, "lines", index_in_chunk, index_in_chunk + 1)[0])
        group, entry = self._entries[chunk]
        # A document's record is located in the same way as a skipped one.
        _, origin = next(group.origins(entry.segments, [SkippedRecord(record, line, reason="")]))
        return origin

    def end_of_chunk(self, index: int) -> int:
        """Return the number of the first document after the chunk that holds this one."""
        return self._document_offsets[self._locate(index)[0] + 1]

    def skips(self) -> Iterator[tuple[SkippedRecord, Origin]]:
        return skips_in(self.corpus_folder, self.manifest)

    def disk_slot(self, offset: int) -> DiskSlot | None:
        """Tell where the disk cache keeps a file of a remote corpus. A local corpus needs none.

        The chunks lie end to end there, and `offset` counts bytes from the start of the first.
        """
        if self._disk_cache is None:
            return None
        return DiskSlot(self._disk_cache, int(self.manifest.fingerprint, 16) + offset)

    def _locate(self, index: int) -> tuple[int, int]:
        """Return the number of a document's chunk, and the document's index in that chunk."""
        chunk = bisect_right(self._document_offsets, index) - 1
        return chunk, index - self._document_offsets[chunk]

    def _chunk_ranges(self, first: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield each chunk that a range of documents lies in, with the first and the stop there."""
        while first < stop:
            chunk, first_in_chunk = self._locate(first)
            count = min(stop, self._document_offsets[chunk + 1]) - first
            yield chunk, first_in_chunk, first_in_chunk + count
            first += count

    def _stored_table(self, first: int, stop: int) -> DocumentTable:
        return DocumentTable.joined(
            [self._chunk_table(*chunk_range) for chunk_range in self._chunk_ranges(first, stop)]
        )

    def _chunk_table(self, chunk: int, first: int, stop: int) -> DocumentTable:
        offsets = self._read(chunk, "offsets", first, stop + 1)
        lengths = np.diff(offsets)
        with explain_os_errors(self.corpus_folder):
            marks = read_marks(self._open(chunk), first, stop)
        if self.holds["marked"]:
            marks = with_plain_marks(marks, lengths)
        return DocumentTable(
            numbers=np.arange(first, stop) + self._document_offsets[chunk],
            starts=offsets[:-1] + self._token_offsets[chunk],
            lengths=lengths,
            digests=self._read(chunk, "digests", first, stop),
            first_ids=self._read(chunk, "first_ids", first, stop),
            last_ids=self._read(chunk, "last_ids", first, stop),
            mark_counts=marks.counts,
            marks=marks.items,
        )

    def _fetch_table_arrays(self, chunk: int) -> None:
        with explain_os_errors(self.corpus_folder):
            self._open(chunk).fetch_after("ids")

    def _read(self, chunk: int, name: str, start: int, stop: int) -> NDArray[Any]:
        # A long run of ids goes into a row block, which is itself cached.
        with explain_os_errors(self.corpus_folder):
            return self._open(chunk).read(name, start, stop, cache_long=name != "ids")

    def _open(self, number: int) -> Container:
        container = self._open_chunks.get(number)
        if container is None:
            chunk, slot = self._chunks[number], self.disk_slot(self._byte_offsets[number])
            container = open_chunk(self.corpus_folder, chunk, self._page_cache, slot)
            if len(self._open_chunks) >= _MAX_OPEN_CHUNKS:
                self._open_chunks.clear()
            self._open_chunks[number] = container
        return container
