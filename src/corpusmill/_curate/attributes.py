"""Documents' attributes: the pass that measures them, and the files that keep them.

Each measure has one file for each chunk, named after the chunk's content and the measure's key. So
a killed pass goes on with the files that are missing, and a changed corpus needs only its new
chunks measured.
"""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base import machine
from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError, explain_os_errors
from corpusmill._base.executor import Executor
from corpusmill._base.files import (
    Location,
    atomic_write,
    cache_folder,
    children,
    remove_abandoned,
    retry,
)
from corpusmill._base.hashing import digest
from corpusmill._base.prefetch import Prefetcher
from corpusmill._base.units import MB, format_size, plural
from corpusmill._curate.measures.words import AtomTable, Passage, passages_of
from corpusmill._prepare.settings import JobSettings
from corpusmill._store.chunk import Chunk, read_marks
from corpusmill._store.container import Container, ContainerWriter
from corpusmill._store.documents import Documents, open_chunk
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.manifest import ChunkEntry, FileGroup, content_key
from corpusmill._tokenize.engines import Reference
from corpusmill._tokenize.tokenizer import Tokenizer

_VERSION = 1  # Raise this when the same ids would give other attributes.
_CHUNKS_AHEAD = 8
_DOCUMENTS_PER_READ = 1 << 16

# benchmarks/corpora/curation.py checks these allowances.
_PROCESS = 170 * MB
_PER_TOKEN_OF_VOCABULARY = 1000
_PER_DOCUMENT_MEASURED = 1200  # A chunk's attributes are copied a few times on their way.
_PER_DOCUMENT_SELECTED = 32


class Measure(Protocol):
    """Something that is measured of every document. Workers get it pickled."""

    key: object  # This JSON value covers all that decides the result, apart from the ids.
    dtype: np.dtype[Any]

    def measure(self, passage: Passage) -> NDArray[Any]:
        """Return one `dtype` for each document, which must not depend on its neighbours."""


class ChunkTask(NamedTuple):
    chunk: Chunk
    measures: list[int]  # These are indices into the measures of `MeasureChunk`.


class MeasureChunk:
    """Measures chunks, in this process or in another."""

    def __init__(self, folder: CorpusFolder, table: AtomTable, measures: list[Measure]) -> None:
        self.folder, self._table, self._measures = folder, table, measures

    def check_node(self) -> None:
        if not self.folder.marker.exists():
            raise CorpusmillError(
                f"it does not see {self.folder}. Put the corpus at a URL, or in a folder that "
                "every node mounts at the same path."
            )

    def __call__(self, task: ChunkTask) -> list[bytes]:
        with explain_os_errors(self.folder):
            chunk = open_chunk(self.folder, task.chunk)
            ids, borders = chunk.read("ids", cache_long=False), chunk.read("offsets")
        results: dict[int, list[bytes]] = {index: [] for index in task.measures}
        for passage in passages_of(self._table, ids, borders, partial(read_marks, chunk)):
            for index, parts in results.items():
                parts.append(self._measures[index].measure(passage).tobytes())
        return [b"".join(parts) for parts in results.values()]


class ChunkSpan(NamedTuple):
    """A chunk, and the numbers of its documents in the corpus."""

    documents: slice
    group: FileGroup
    entry: ChunkEntry

    @property
    def chunk(self) -> Chunk:
        return self.entry.chunk


class Attributes:
    """What is known of a corpus's documents. It lies in the cache if the corpus is read-only."""

    def __init__(self, corpus: Documents) -> None:
        self.corpus = corpus
        self.spans: list[ChunkSpan] = []
        first = 0
        for group in corpus.manifest.file_groups:
            for entry in group.entries:
                if count := entry.chunk.info.documents:
                    self.spans.append(ChunkSpan(slice(first, first + count), group, entry))
                    first += count
        self._homes: list[Location] = [corpus.folder.path, cache_folder()]
        self._is_writable = True
        self.documents_measured = 0

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.corpus.load_tokenizer()

    @cached_property
    def table(self) -> AtomTable:
        return AtomTable(self.tokenizer)

    @cached_property
    def reference(self) -> Reference:
        json = self.tokenizer.json
        return Reference(msgspec.json.decode(json), json, parse_special=False)

    @property
    def has_unknown_token(self) -> bool:
        """GPT-2 names one, which is its EOS and stands for no text."""
        info = self.corpus.tokenizer
        return info.roles.get("unk", info.eos) != info.eos

    @cached_property
    def keeps_lines(self) -> bool:
        """Whether line breaks are in the ids. WordPiece drops them, and so does many a Unigram."""
        return "\n" in self.table.decode(self.reference.encode([b"a\nb"]).ids)

    @cached_property
    def drops_accents(self) -> bool:
        with_accent, without = (self.reference.encode([x.encode()]).ids.tolist() for x in "áa")
        return bool(with_accent == without and self.table.unknown not in without)

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        """Each document's number of tokens."""
        tables = self.corpus.tables(_DOCUMENTS_PER_READ)
        return np.concatenate([table.lengths.astype(np.int32) for table in tables])

    def _name(self, chunk: Chunk, measure: Measure) -> str:
        content = content_key(self.corpus.tokenizer, chunk)
        return f"attributes/{content[0]}/{content}-{digest(_VERSION, measure.key)}.bin"

    def _files(self) -> list[Location]:
        folders = (folder for home in self._homes for folder in children(home / "attributes"))
        return [path for folder in folders for path in children(folder)]

    def measure(
        self, measures: list[Measure], executor: Executor, workers: int, console: Console
    ) -> None:
        """Measure whatever is missing, reading each chunk once."""
        files = self._files()
        with suppress(OSError):
            remove_abandoned(files)
        known, tasks = {path.name for path in files}, []
        for span in self.spans:
            names = [self._name(span.chunk, measure).rpartition("/")[2] for measure in measures]
            if missing := [index for index, name in enumerate(names) if name not in known]:
                tasks.append(ChunkTask(span.chunk, missing))
                known.update(names)
        if not tasks:
            return
        work = MeasureChunk(self.corpus.folder, self.table, measures)
        done = len(self.spans) - len(tasks)
        with (
            console.progress("Measuring", len(self.spans), done) as update,
            executor.map(work, tasks, workers, check_node=work.check_node) as measured,
        ):
            for task, results in zip(tasks, measured, strict=True):
                for index, data in zip(task.measures, results, strict=True):
                    self._write(self._name(task.chunk, measures[index]), data)
                self.documents_measured += task.chunk.info.documents
                done += 1
                update(done, f"{done:,} of {plural(len(self.spans), 'chunk')}")

    def by_chunk(self, measures: Sequence[Measure]) -> Iterator[tuple[ChunkSpan, list[Any]]]:
        """Yield each chunk with its attributes. A damaged file is measured again on the way."""

        def read(number: int) -> list[bytes | None]:
            return [self._read(self._name(self.spans[number].chunk, m)) for m in measures]

        prefetcher = Prefetcher(read, _CHUNKS_AHEAD)
        for number, span in enumerate(self.spans):
            if self.corpus.folder.is_remote:
                prefetcher.expect(range(number, min(number + _CHUNKS_AHEAD, len(self.spans))))
            stored = zip(measures, prefetcher.take(number), strict=True)
            yield span, [np.frombuffer(d or self._redo(span.chunk, m), m.dtype) for m, d in stored]

    def column(self, measure: Measure, field: str) -> NDArray[Any]:
        """Return one attribute of all the documents."""
        values = np.empty(len(self.corpus), measure.dtype[field])
        for span, (measured,) in self.by_chunk([measure]):
            values[span.documents] = measured[field]
        return values

    def _redo(self, chunk: Chunk, measure: Measure) -> bytes:
        (data,) = MeasureChunk(self.corpus.folder, self.table, [measure])(ChunkTask(chunk, [0]))
        self._write(self._name(chunk, measure), data)
        self.documents_measured += chunk.info.documents
        return data

    def remembered(self, key: object, work_out: Callable[[], bytes]) -> bytes:
        """Return something that depends on the whole corpus, and is worked out only once."""
        name = f"curation/{self.corpus.fingerprint}-{digest(_VERSION, key)}.bin"
        data = self._read(name)
        if data is None:
            self._write(name, data := work_out())
        return data

    def _read(self, name: str) -> bytes | None:
        for home in self._homes:
            with suppress(DamagedError, PermissionError):
                return Container(home / name).read("data", cache_long=False).tobytes()
        return None

    def _write(self, name: str, data: bytes) -> None:
        def write(home: Location) -> None:
            with atomic_write(home / name) as pending:
                out = ContainerWriter(pending.file)
                out.append("data", np.frombuffer(data, np.uint8))
                out.finish({})

        in_corpus, in_cache = self._homes
        if self._is_writable:
            try:
                return retry(lambda: write(in_corpus))
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                    raise
                self._is_writable = False
        retry(lambda: write(in_cache))


class NotMeasuredError(CorpusmillError):
    """`curate` has not stored something, or that file is damaged."""


class StoredAttributes(Attributes):
    """Only what `curate` has stored. Nothing is measured, and nothing is written."""

    def has(self, measure: Measure) -> bool:
        known = {path.name for path in self._files()}
        return all(self._name(s.chunk, measure).rpartition("/")[2] in known for s in self.spans)

    def stamp(self) -> str:
        """Return a text that changes when `curate` stores something."""
        whole = (path for home in self._homes for path in children(home / "curation"))
        return digest(sorted(path.name for path in (*self._files(), *whole)))

    def remembered(self, key: object, work_out: Callable[[], bytes]) -> bytes:
        return super().remembered(key, self._refuse)

    def _redo(self, chunk: Chunk, measure: Measure) -> bytes:
        return self._refuse()

    def _refuse(self) -> bytes:
        raise NotMeasuredError(
            f"What was measured of {self.corpus.folder} is missing or damaged. "
            "Run the same `corpusmill curate` again."
        )


def fitting_workers(
    attributes: Attributes, job: JobSettings, in_worker: int = 0, in_caller: int = 0
) -> int:
    """Return how many processes may measure at once, or refuse a --memory that is too small.

    The caller is one of them. The last arguments are the bytes that test sets and samples take.
    """
    corpus = attributes.corpus
    process = _PROCESS + _PER_TOKEN_OF_VOCABULARY * corpus.tokenizer.vocab_size
    chunks = (span.chunk for span in attributes.spans)
    measuring = max(c.size + _PER_DOCUMENT_MEASURED * c.info.documents for c in chunks)
    least = process + in_caller + max(measuring, _PER_DOCUMENT_SELECTED * len(corpus))
    if job.memory is not None and job.memory < least:
        files = " with these files of --like or --exclude" if in_caller else ""
        raise CorpusmillError(
            f"--memory {format_size(job.memory)} is too small to curate "
            f"{plural(len(corpus), 'document')}{files}. "
            f"Give at least {-(-least // (10 * MB)) * 10}MB{', or smaller files' * bool(files)}."
        )
    spare = (job.memory or machine.memory() // 4) - (process + in_caller + measuring)
    further = max(0, spare) // (process + in_worker + measuring)
    return min(job.workers or machine.cores(), 1 + further)
