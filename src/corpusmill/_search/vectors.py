"""The vectors of a corpus's records under one embedder, kept in the corpus folder.

A file there holds some records' keys, and their windows' spans, vectors and terms. It is never
changed. A key is of a record's content, so an edited or renamed input finds what is done.
"""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from corpusmill._base.arrays import Ints
from corpusmill._base.console import Console
from corpusmill._base.errors import DamagedError
from corpusmill._base.files import Location, atomic_write, children, is_temporary
from corpusmill._base.hashing import digest, seed_of
from corpusmill._search.bm25 import Terms
from corpusmill._search.records import Records
from corpusmill._store import inventory
from corpusmill._store.container import Container, ContainerWriter
from corpusmill._store.table import Bools
from corpusmill._tasks.embedder import Embedder, PassageVectors

_ARRAYS = ("vectors", "counts", "spans", "terms", "term_counts")
_CPU_BYTES, _GPU_BYTES = 1 << 14, 1 << 20  # So much text is embedded between looks at the clock.
_SORTED_RECORDS = 8192  # Among so many, those of one length go together, which spares padding.
# A file is written after a second, and after this share of the time so far. A kill loses no more.
_SHARE_AT_RISK = 0.02
_MOST_IN_A_FILE = 1 << 25


class Part(NamedTuple):
    """Some records, as a file or a batch has them."""

    texts: Ints  # Each has its index among the distinct texts, or -1 if it is not wanted.
    found: PassageVectors
    terms: Terms  # These are by window.


class VectorStore:
    """A record has its number in the corpus, and in `text_of` its text's among the distinct."""

    def __init__(self, records: Records, embedder: Embedder) -> None:
        self._records, self._embedder = records, embedder
        self._prefix = f"{embedder.key}-"
        self._folder = records.documents.corpus_folder.path / "vectors"
        columns = [(table.numbers, table.digests, table.lengths) for table in records.tables()]
        self.numbers, digests, lengths = map(np.concatenate, zip(*columns, strict=True))
        # Equal ids are equal texts only under one tokenizer.
        keys = digests ^ np.uint64(seed_of(records.documents.tokenizer.identity))
        self._keys, self._firsts, self.text_of = np.unique(
            keys, return_index=True, return_inverse=True
        )
        self._lengths = lengths[self._firsts]
        self.embedded = 0  # This counts the records that this call has had to embed.

    def stream(self, console: Console) -> Iterator[Part]:
        """Yield all the vectors, a file's at a time, and embed the records that have none."""
        is_missing = np.ones(len(self._keys), bool)
        for path in self._files():
            try:
                stored = self._read(Container(path), is_missing)
            except DamagedError:  # Its records are embedded again.
                path.unlink(missing_ok=True)
                continue
            if stored:
                is_missing[stored.texts[stored.texts >= 0]] = False
                yield stored
            if not is_missing.any():
                return
        yield from self._embed(np.flatnonzero(is_missing), console)

    def _files(self) -> Iterator[Location]:
        """The corpus's own come first. Others are looked at only if something is missing."""

        def files_in(folder: Location) -> list[Location]:
            paths = (path for path in children(folder) if path.name.startswith(self._prefix))
            return sorted((path for path in paths if not is_temporary(path)), key=str)

        yield from files_in(self._folder)
        for other in inventory.known():
            if other.path / "vectors" != self._folder:
                yield from files_in(other.path / "vectors")

    def _read(self, file: Container, is_missing: Bools) -> Part | None:
        if "terms" not in file:
            raise file.damaged("has no terms")
        keys = file.read("keys")
        indices = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        is_wanted = (self._keys[indices] == keys) & is_missing[indices]
        if not is_wanted.any():
            return None
        spans = file.read("spans").reshape(-1, 2)
        vectors = file.read("vectors", cache_long=False).reshape(len(spans), -1)
        found = PassageVectors(vectors, file.read("counts"), spans)
        terms = Terms(file.read("terms", cache_long=False), file.read("term_counts"))
        return Part(np.where(is_wanted, indices, -1), found, terms)

    def _embed(self, missing: Ints, console: Console) -> Iterator[Part]:
        pending: list[Part] = []
        began = saved = time.monotonic()
        done = 0
        with console.progress("Embedding", int(self._lengths[missing].sum())) as update:
            try:
                for indices in self._groups(missing):
                    numbers = self.numbers[self._firsts[indices]].tolist()
                    texts = list(map(self._records.text, numbers))
                    found = self._embedder.passages(texts)
                    part = Part(indices, found, Terms.of(found.windows_of(texts)))
                    pending.append(part)
                    now, size = time.monotonic(), sum(x.found.vectors.nbytes for x in pending)
                    if now - saved > 1 + _SHARE_AT_RISK * (now - began) or size > _MOST_IN_A_FILE:
                        self._save(pending)
                        pending, saved = [], now
                    self.embedded += len(indices)
                    done += int(self._lengths[indices].sum())
                    update(done, f"{self.embedded:,} of {len(missing):,} records")
                    yield part
            finally:
                if pending:
                    self._save(pending)

    def _groups(self, missing: Ints) -> Iterator[Ints]:
        """A vector's last bits depend on its group, so a killed call's other groups stay whole."""
        documents = self._records.documents
        size = _CPU_BYTES if self._embedder.model.device.type == "cpu" else _GPU_BYTES
        tokens = max(1, size * documents.tokens // max(1, documents.text_bytes or documents.tokens))
        missing = missing[np.argsort(self._firsts[missing])]
        block_numbers = self._firsts[missing] // _SORTED_RECORDS
        for block in np.split(missing, np.flatnonzero(np.diff(block_numbers)) + 1):
            block = block[np.argsort(-self._lengths[block], kind="stable")]
            before = np.cumsum(self._lengths[block]) - self._lengths[block]
            start = 0
            while start < len(block):
                stop = int(np.searchsorted(before, before[start] + tokens))
                yield block[start:stop]
                start = stop

    def _save(self, parts: Sequence[Part]) -> None:
        keys = self._keys[np.concatenate([part.texts for part in parts])]
        columns = zip(*((*part.found, *part.terms) for part in parts), strict=True)
        with atomic_write(self._folder / f"{self._prefix}{digest(keys.tolist())}.bin") as pending:
            writer = ContainerWriter(pending.file)
            writer.append("keys", keys)
            for name, column in zip(_ARRAYS, columns, strict=True):
                writer.append(name, np.concatenate(column))
            writer.finish({})
