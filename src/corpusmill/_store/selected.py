"""A selection on disk, and reading it as a corpus that has only the kept documents.

    manifest.json                   the current `SelectionManifest`
    versions/FINGERPRINT.json       every version, the current one included
    versions/FINGERPRINT.kept       a bit for each of the corpus's documents
    dropped.jsonl                   each document that the current version drops, and why
    plans/                          as in a corpus

The kept documents are numbered from 0. Their tokens keep their places in the corpus's stream.
"""

import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.files import (
    Location,
    children,
    display_path,
    location,
    read_bytes,
    read_versioned,
    remove_abandoned,
    write_bytes,
)
from corpusmill._base.hashing import digest
from corpusmill._base.ownership import SELECTION_MARKER
from corpusmill._base.units import plural
from corpusmill._store import inventory
from corpusmill._store.chunk import count_kinds
from corpusmill._store.documents import Documents, ranges_around
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.manifest import Origin
from corpusmill._store.migrations import drop_former_options
from corpusmill._store.table import Bools, DocumentTable
from corpusmill._tokenize.spans import Marks, Note

FORMAT = 1
_BLOCK_BYTES = 64  # The kept documents are counted once for each block of so many bytes of bits.
_DOCUMENTS_PER_READ = 1 << 16
_REMEDY = "Run the same `corpusmill curate` again."


class Curation(msgspec.Struct):
    """What was asked of `curate`, and what came of it. Runs store it too."""

    choices: str  # These are the flags, with no file's folder.
    documents: int  # So many were kept.
    dropped: dict[str, int]

    def describe(self, code: Callable[[str], str] = str, plain: Callable[[str], str] = str) -> str:
        """The two functions make the flags and the reasons safe for a model's card."""
        total = plural(self.documents + sum(self.dropped.values()), "document")
        reasons = ", ".join(f"{count:,} {plain(why)}" for why, count in self.dropped.items())
        kept = f"{code(self.choices)} kept {self.documents:,} of {total}"
        return f"{kept} (dropped: {reasons or 'none'})"


class CurateCall(msgspec.Struct):
    """The call of `curate` in full, with which the viewer tries other thresholds."""

    options: dict[str, Any]  # These are not at their defaults. Files have their whole paths.
    keys: dict[str, Any]  # The attributes of --like and --exclude are stored under these.
    has_function: bool
    revision: int = 0  # This is that of the code that judged.


class SelectionManifest(msgspec.Struct, kw_only=True):
    """One version of a selection."""

    format: int = FORMAT
    fingerprint: str
    corpus: str
    relative_path: str  # It leads from the selection to the corpus, which may have moved together.
    corpus_fingerprint: str
    tokens: int
    holds: dict[str, int]
    curation: Curation
    request: CurateCall | None = None


def claim(folder: CorpusFolder) -> None:
    """Mark the folder as a selection, and clear away what killed calls left half written."""
    write_bytes(folder.path / SELECTION_MARKER, b"A selection. Open it with corpusmill.open().\n")
    remove_abandoned([*children(folder.path), *children(folder.path / "versions")])


def dropped_file(folder: CorpusFolder) -> Location:
    return folder.path / "dropped.jsonl"


def write_selection(
    folder: CorpusFolder,
    corpus: Documents,
    is_kept: Bools,
    tokens: int,
    curation: Curation,
    request: CurateCall | None,
    is_current: bool = True,
) -> SelectionManifest:
    """Store a version in a folder that has been claimed."""
    bits = np.packbits(is_kept, bitorder="little").tobytes()
    paths = corpus.folder.path, folder.path
    is_local = not (corpus.folder.is_remote or folder.is_remote)
    is_one_drive = is_local and len({os.path.splitdrive(str(path))[0] for path in paths}) == 1
    manifest = SelectionManifest(
        fingerprint=_fingerprint(corpus.fingerprint, bits),
        corpus=str(corpus.folder.path),
        relative_path=os.path.relpath(*map(str, paths)) if is_one_drive else "",
        corpus_fingerprint=corpus.fingerprint,
        tokens=tokens,
        holds=_holds(corpus, is_kept, tokens),
        curation=curation,
        request=request,
    )
    corpus.pin(str(folder.path))
    write_bytes(_bits_file(folder, manifest.fingerprint), bits)
    folder.publish(manifest.fingerprint, manifest, is_current)
    return manifest


def _fingerprint(corpus_fingerprint: str, bits: bytes) -> str:
    return digest("selection", corpus_fingerprint, xxhash.xxh3_128_hexdigest(bits))


def _bits_file(folder: CorpusFolder, fingerprint: str) -> Location:
    return folder.path / "versions" / f"{fingerprint}.kept"


def _holds(corpus: Documents, is_kept: Bools, tokens: int) -> dict[str, int]:
    """Count the chats, pairs and so on that are kept. The markers' count is an estimate."""
    if not corpus.holds["marked"]:
        return {}
    holds = Counter(markers=corpus.holds["markers"] * tokens // corpus.tokens)
    for table in corpus.tables(_DOCUMENTS_PER_READ):
        kept = table.pick(is_kept[table.numbers])
        holds += count_kinds(Marks(kept.mark_counts, kept.marks))
    return dict(holds)


def read_selection(folder: CorpusFolder, fingerprint: str | None = None) -> SelectionManifest:
    """Read the current version, or the one with this fingerprint."""
    path = folder.version(fingerprint) if fingerprint else folder.manifest
    if not path.exists():
        what = f"has no version {fingerprint}" if fingerprint else "is not finished"
        raise DamagedError(f"{folder} {what}. {_REMEDY}")
    try:
        selection = read_versioned(path, SelectionManifest, FORMAT, display_path(path))
    except ValueError as error:
        raise DamagedError(f"{display_path(path)} is damaged ({error}). {_REMEDY}") from None
    if selection.request:
        drop_former_options(selection.request.options)
    return selection


def _find_corpus(folder: CorpusFolder, manifest: SelectionManifest) -> CorpusFolder:
    """Look beside the selection, then where the corpus was, then in all that this machine knows."""
    places = [location(manifest.corpus)]
    if manifest.relative_path and isinstance(folder.path, Path):
        places.insert(0, location(folder.path / manifest.relative_path))
    for corpus in (*map(CorpusFolder, places), *inventory.known()):
        if corpus.version(manifest.corpus_fingerprint).exists():
            return corpus
    raise CorpusmillError(
        f"The selection {folder} holds no tokens, and its corpus {display_path(manifest.corpus)} "
        "is gone or has lost that version. If it has moved, run `corpusmill show` on it once, "
        "and it will be found."
    )


class SelectedDocuments(Documents):
    """The kept documents of a selection. `manifest` is that of the whole corpus."""

    def __init__(self, folder: CorpusFolder, selection: SelectionManifest) -> None:
        corpus = _find_corpus(folder, selection)
        super().__init__(corpus, corpus.read(selection.corpus_fingerprint))
        self.folder = folder
        self.selection = selection
        self.fingerprint = selection.fingerprint
        self.holds = Counter(selection.holds)
        path = _bits_file(folder, selection.fingerprint)
        bits = read_bytes(path) if path.exists() else b""
        if _fingerprint(selection.corpus_fingerprint, bits) != selection.fingerprint:
            raise DamagedError(f"{display_path(path)} is missing or altered. {_REMEDY}")
        padded = bits + bytes(-len(bits) % _BLOCK_BYTES)
        self._blocks = np.frombuffer(padded, np.uint8).reshape(-1, _BLOCK_BYTES)
        self._kept_before = offsets(np.bitwise_count(self._blocks).sum(axis=1, dtype=np.int64))

    def __len__(self) -> int:
        return int(self._kept_before[-1])

    @property
    def tokens(self) -> int:
        return self.selection.tokens

    @property
    def text_bytes(self) -> int:
        """This is an estimate, since a corpus stores the bytes only of whole chunks."""
        return super().text_bytes * self.tokens // super().tokens

    def originals(self, first: int, stop: int) -> Ints:
        """Return the corpus's numbers of the kept documents from `first` up to `stop`."""
        low, high = np.searchsorted(self._kept_before, [first, stop - 1], "right") - 1
        bits = np.unpackbits(self._blocks[low : high + 1], bitorder="little")
        numbers = np.flatnonzero(bits) + low * _BLOCK_BYTES * 8
        skipped = first - self._kept_before[low]
        return np.asarray(numbers[skipped : skipped + stop - first])

    def _original(self, index: int) -> int:
        return int(self.originals(index, index + 1)[0])

    def _kept_of(self, table: DocumentTable, first: int) -> DocumentTable:
        """Narrow a table of the corpus to the kept documents, and number those from `first`."""
        byte, bit = table.numbers >> 3, table.numbers & 7
        kept = table.pick(self._blocks.ravel()[byte] >> bit & 1 == 1)
        return replace(kept, numbers=np.arange(first, first + len(kept)))

    def store_last_slice(self) -> Documents | None:
        corpus, whole = Documents(self.corpus_folder, self.manifest), self.selection
        is_kept = np.unpackbits(self._blocks, count=len(corpus), bitorder="little").view(bool)
        is_kept[: len(corpus) - self.manifest.last_slice().documents] = False
        tables = corpus.tables(_DOCUMENTS_PER_READ)
        tokens = sum(int(table.lengths[is_kept[table.numbers]].sum()) for table in tables)
        if not tokens:
            return None
        # Its `curation` tells of all the slices, since they were judged together.
        part = write_selection(
            self.folder, corpus, is_kept, tokens, whole.curation, whole.request, is_current=False
        )
        return SelectedDocuments(self.folder, part)

    def document(self, index: int) -> NDArray[Any]:
        return super().document(self._original(index))

    def table(self, first: int, stop: int) -> DocumentTable:
        ranges = ranges_around(self.originals(first, stop))
        return self._kept_of(DocumentTable.joined([self._stored_table(*r) for r in ranges]), first)

    def tables(self, size: int) -> Iterator[DocumentTable]:
        """Yield the tables of all the kept documents, at most `size` at a time."""
        first = 0
        for table in super().tables(size):
            if len(kept := self._kept_of(table, first)):
                yield kept
                first += len(kept)

    def notes(self, first: int, stop: int) -> list[Note]:
        read = super().notes
        return [read(number, number + 1)[0] for number in self.originals(first, stop).tolist()]

    def origin(self, index: int) -> Origin:
        return super().origin(self._original(index))

    def end_of_chunk(self, index: int) -> int:
        end = super().end_of_chunk(self._original(index))
        return bisect_left(range(len(self)), end, key=self._original)
