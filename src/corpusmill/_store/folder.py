"""The corpus folder: where each file lies, and which files corpusmill wrote.

    manifest.json                   the current version
    versions/FINGERPRINT.json       every version, the current one included
    chunks/0/ to chunks/f/          the chunks, by the first character of their names
    tokenizers/IDENTITY/            each tokenizer that a version uses
    plans/FINGERPRINT-KEY.plan      a plan for each version and layout
    attributes/0/ to attributes/f/  what `curate` has measured of each chunk
    curation/FINGERPRINT-KEY.bin    what it has worked out for a whole version
    vectors/MODEL-KEY.bin           the vectors of `search` for some records, by their content
    runs/KEY.json                   a `Pin` for each run or selection that uses the corpus
    ledger.json                     the `Ledger`
    skipped.jsonl                   the records that became no document
    omitted.jsonl                   the parts of records and files that were left out
    progress.json                   how far an unfinished `prepare` has come

corpusmill-corpus.txt says that the folder is a corpus.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from corpusmill._base.errors import CorpusmillError, DamagedError, explain_os_errors
from corpusmill._base.files import (
    Location,
    cache_folder,
    children,
    display_path,
    is_temporary,
    location,
    read_bytes,
    read_optional_json,
    read_versioned,
    remove_abandoned,
    write_bytes,
    write_json,
)
from corpusmill._base.hashing import digest
from corpusmill._base.ownership import CORPUS_MARKER, SELECTION_MARKER, refuse_foreign
from corpusmill._base.redaction import redacted_url
from corpusmill._base.urls import Url
from corpusmill._store.manifest import FORMAT, Manifest, Progress, fingerprint_of
from corpusmill._store.migrations import migrate_manifest, old_progress
from corpusmill._tokenize.tokenizer import TokenizerInfo

_KEY = "[0-9a-f]{32}"
_CHUNK_NAME = re.compile(rf"{_KEY}\.[\w-]+\.chunk")
_CORPUS_FILE = re.compile(
    rf"(manifest|ledger|progress)\.json|(skipped|omitted)\.jsonl|{re.escape(CORPUS_MARKER)}"
    rf"|chunks/[0-9a-f]/{_CHUNK_NAME.pattern}|(versions|runs)/{_KEY}\.json|plans/{_KEY}-{_KEY}\.plan"
    rf"|tokenizers/{_KEY}/tokenizer(_config)?\.json"
    rf"|{re.escape(SELECTION_MARKER)}|versions/{_KEY}\.kept"
    rf"|(attributes/[0-9a-f]|curation|vectors)/{_KEY}-{_KEY}\.bin"
)
_CORPUS_SUBFOLDER = re.compile(
    rf"(chunks|attributes)(/[0-9a-f])?|versions|runs|plans|curation|vectors|tokenizers(/{_KEY})?"
)


class Ledger(msgspec.Struct):
    """What has been checked in this copy of the corpus. Losing it costs only checking again."""

    # This maps a chunk's name to the stamp that its file had when it was found intact.
    verified: dict[str, str] = {}
    # Each pair is a tokenizer's digest, and an engine that was caught giving wrong ids for it.
    distrusted: list[tuple[str, str]] = []

    def distrusts(self, tokenizer: TokenizerInfo) -> bool:
        return any(digest == tokenizer.digest for digest, _ in self.distrusted)


class Pin(msgspec.Struct):
    """A run's or a selection's claim on a version, which `prune` respects."""

    run: str
    fingerprint: str


def read_manifest(path: Location) -> Manifest:
    """Read a manifest, and check it against its own fingerprint."""
    try:
        manifest = read_versioned(path, Manifest, FORMAT, display_path(path))
        if fingerprint_of(manifest.tokenizer, manifest.file_groups) != manifest.fingerprint:
            raise ValueError("its chunks do not give its fingerprint")
    except ValueError as error:
        raise DamagedError(
            f"{display_path(path)} is damaged ({error}). Run the same `corpusmill prepare` again: "
            "it rebuilds the manifest from the chunks."
        ) from None
    migrate_manifest(manifest)
    return manifest


class CorpusFolder:
    """The folder of a corpus, on a disk or at a URL."""

    def __init__(self, path: str | os.PathLike[str] | Url) -> None:
        self.path = location(path)
        self.is_remote = isinstance(self.path, Url)
        if self.is_remote and (name := redacted_url(str(self.path))) != str(self.path):
            raise CorpusmillError(
                f"The URL of a corpus is stored in its runs and selections, so it cannot hold a "
                f"password or a query. Give {name}, and put the credentials in fsspec's settings."
            )
        self.manifest = self.path / "manifest.json"
        self.ledger = self.path / "ledger.json"
        self.progress = self.path / "progress.json"
        self.skipped = self.path / "skipped.jsonl"
        self.omitted = self.path / "omitted.jsonl"
        self.marker = self.path / CORPUS_MARKER

    def __str__(self) -> str:
        return display_path(self.path)

    @property
    def is_selection(self) -> bool:
        """Whether the folder holds a selection, whose chunks lie in another folder."""
        return (self.path / SELECTION_MARKER).exists()

    def chunk(self, name: str) -> Location:
        if not _CHUNK_NAME.fullmatch(name):
            raise DamagedError(f"{self} lists {name!r}, which is no chunk. Prepare it again.")
        # Network drives fail on huge folders, so the chunks are spread over sixteen.
        return self.path / f"chunks/{name[0]}/{name}"

    def version(self, fingerprint: str) -> Location:
        return self.path / "versions" / f"{fingerprint}.json"

    def versions(self) -> list[Location]:
        paths = children(self.path / "versions")
        return sorted((p for p in paths if re.fullmatch(rf"{_KEY}\.json", p.name)), key=str)

    def tokenizer(self, info: TokenizerInfo) -> Location:
        """Return a tokenizer's folder. One with another chat template gets another folder."""
        name = digest(info.identity, info.chat) if info.chat else info.identity
        return self.path / "tokenizers" / name

    def local_tokenizer(self, info: TokenizerInfo) -> Path:
        """Return a folder that libraries can load a tokenizer from. A remote one is copied."""
        stored = self.tokenizer(info)
        if isinstance(stored, Path):
            return stored
        copy = cache_folder() / "tokenizers" / digest(str(stored))
        with explain_os_errors(self):
            for path in children(stored):
                write_bytes(copy / path.name, read_bytes(path))
        return copy

    def chunks(self) -> dict[str, Location]:
        """Return all the chunk files by name, whether or not a manifest lists them."""
        paths = (path for folder in children(self.path / "chunks") for path in children(folder))
        return {p.name: p for p in sorted(paths, key=str) if _CHUNK_NAME.fullmatch(p.name)}

    def relative_path(self, path: Location) -> str:
        """Return a file's path within the folder, with forward slashes."""
        return str(path).removeprefix(str(self.path)).replace(os.sep, "/").lstrip("/")

    def own_files(self) -> Iterator[Location]:
        """Yield every file in the folder that corpusmill wrote, and no other."""
        folders = [self.path]
        while folders:
            for path in children(folders.pop()):
                if is_temporary(path) or _CORPUS_FILE.fullmatch(self.relative_path(path)):
                    yield path
                elif _CORPUS_SUBFOLDER.fullmatch(self.relative_path(path)):
                    folders.append(path)

    def check_usable(self) -> None:
        """Refuse a folder that holds other files and is not a corpus."""
        refuse_foreign(self.path, CORPUS_MARKER, "a corpus")

    def claim(self) -> None:
        """Mark the folder as a corpus, and clear away what killed calls left half written."""
        if not self.marker.exists():
            write_bytes(self.marker, b"A tokenized corpus. Open it with corpusmill.open().\n")
        # An upload leaves nothing half written, so a remote corpus's subfolders are not listed.
        remove_abandoned(children(self.path) if self.is_remote else self.own_files())

    def read(self, fingerprint: str | None = None) -> Manifest:
        """Read the current manifest, or that of the version with this fingerprint."""
        path = self.version(fingerprint) if fingerprint else self.manifest
        if self.marker.exists() and path.exists():
            return read_manifest(path)
        if self.is_selection:
            raise CorpusmillError(f"{self} is a selection, and has no chunks. Name its corpus.")
        if not self.marker.exists():
            what = "is not a corpus" if self.path.exists() else "does not exist"
            raise CorpusmillError(
                f"{self} {what}. Name a folder made by `corpusmill prepare`; "
                "`corpusmill cache list` shows them."
            )
        if fingerprint:
            raise CorpusmillError(
                f"{self} has no version {fingerprint}. "
                "Prepare it from the same text with the same tokenizer to get that version."
            )
        raise CorpusmillError(f"{self} is not finished. Run the same `corpusmill prepare` again.")

    def publish(self, fingerprint: str, manifest: msgspec.Struct, is_current: bool = True) -> None:
        """Store a version, and then make it the current one."""
        data = msgspec.json.encode(manifest) + b"\n"
        write_bytes(self.version(fingerprint), data)
        if is_current:
            write_bytes(self.manifest, data)

    def read_progress(self) -> Progress | None:
        return read_optional_json(self.progress, Progress) or old_progress(self.progress)

    def read_ledger(self) -> Ledger:
        return read_optional_json(self.ledger, Ledger) or Ledger()

    def pin(self, key: str, pin: Pin) -> None:
        with suppress(OSError):  # A read-only corpus needs no pin, since it cannot be pruned.
            write_json(self.path / "runs" / f"{key}.json", pin)

    def pins(self) -> list[Pin]:
        paths = (path for path in children(self.path / "runs") if path.name.endswith(".json"))
        pins = (read_optional_json(path, Pin) for path in paths)
        return [pin for pin in pins if pin]
