"""The corpus folder: where each file lies, and which files are ours."""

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
    remove_abandoned,
    write_bytes,
    write_json,
)
from corpusmill._base.hashing import digest
from corpusmill._base.ownership import CORPUS_MARKER, refuse_foreign
from corpusmill._base.urls import Url
from corpusmill._store.manifest import Manifest, read_manifest
from corpusmill._tokenize.tokenizer import TokenizerInfo

_KEY = "[0-9a-f]{32}"
_CHUNK = re.compile(rf"{_KEY}\.[\w-]+\.chunk")
_OURS = re.compile(
    rf"(manifest|ledger|progress)\.json|skipped\.jsonl|{re.escape(CORPUS_MARKER)}"
    rf"|chunks/[0-9a-f]/{_CHUNK.pattern}|(versions|runs)/{_KEY}\.json|plans/{_KEY}-{_KEY}\.plan"
    rf"|tokenizers/{_KEY}/tokenizer(_config)?\.json"
)
_FOLDERS = re.compile(rf"chunks(/[0-9a-f])?|versions|runs|plans|tokenizers(/{_KEY})?")


class Ledger(msgspec.Struct):
    """What this copy of the corpus has learnt. Losing it costs only checking again."""

    verified: dict[str, str] = {}  # chunk name to the stamp that it had when found whole
    distrusted: list[tuple[str, str]] = []  # (tokenizer digest, engine) caught giving wrong ids

    def distrusts(self, tokenizer: TokenizerInfo) -> bool:
        return any(digest == tokenizer.digest for digest, _ in self.distrusted)


class Pin(msgspec.Struct):
    """A run's claim on a version, which `prune` respects."""

    run: str
    fingerprint: str


class CorpusFolder:
    """On a disk, or at a URL."""

    def __init__(self, path: str | os.PathLike[str] | Url) -> None:
        self.path = location(path)
        self.is_remote = isinstance(self.path, Url)
        self.manifest = self.path / "manifest.json"
        self.ledger = self.path / "ledger.json"
        self.progress = self.path / "progress.json"
        self.skipped = self.path / "skipped.jsonl"
        self.marker = self.path / CORPUS_MARKER

    def __str__(self) -> str:
        return display_path(self.path)

    def chunk(self, name: str) -> Location:
        if not _CHUNK.fullmatch(name):
            raise DamagedError(f"{self} lists {name!r}, which is no chunk. Prepare it again.")
        return self.path / f"chunks/{name[0]}/{name}"  # sixteen folders: drives choke on huge ones

    def version(self, fingerprint: str) -> Location:
        return self.path / "versions" / f"{fingerprint}.json"

    def versions(self) -> list[Location]:
        found = children(self.path / "versions")
        return sorted((p for p in found if re.fullmatch(rf"{_KEY}\.json", p.name)), key=str)

    def tokenizer(self, info: TokenizerInfo) -> Location:
        name = digest(info.identity, info.chat) if info.chat else info.identity
        return self.path / "tokenizers" / name

    def local_tokenizer(self, info: TokenizerInfo) -> Path:
        """Libraries load tokenizers from a disk, so a remote one is copied to the cache."""
        if isinstance(stored := self.tokenizer(info), Path):
            return stored
        copy = cache_folder() / "tokenizers" / digest(str(stored))
        with explain_os_errors(self):
            for path in children(stored):
                write_bytes(copy / path.name, read_bytes(path))
        return copy

    def chunks(self) -> dict[str, Location]:
        """Those that are here, by name."""
        paths = (path for folder in children(self.path / "chunks") for path in children(folder))
        return {p.name: p for p in sorted(paths, key=str) if _CHUNK.fullmatch(p.name)}

    def name_of(self, path: Location) -> str:
        """A file's path within the folder."""
        return str(path).removeprefix(str(self.path)).replace(os.sep, "/").lstrip("/")

    def own_files(self) -> Iterator[Location]:
        """Every file here that corpusmill wrote, and no other."""
        folders = [self.path]
        while folders:
            for path in children(folders.pop()):
                if is_temporary(path) or _OURS.fullmatch(self.name_of(path)):
                    yield path
                elif _FOLDERS.fullmatch(self.name_of(path)):
                    folders.append(path)

    def check_usable(self) -> None:
        refuse_foreign(self.path, CORPUS_MARKER, "a corpus")

    def claim(self) -> None:
        """Mark the folder as a corpus, and clear away what killed calls left half written."""
        if not self.marker.exists():
            write_bytes(self.marker, b"A tokenized corpus. Open it with corpusmill.open().\n")
        # An upload leaves nothing half written.
        remove_abandoned(children(self.path) if self.is_remote else self.own_files())

    def read(self, fingerprint: str | None = None) -> Manifest:
        """The current manifest, or that of an earlier version."""
        path = self.version(fingerprint) if fingerprint else self.manifest
        if self.marker.exists() and path.exists():
            return read_manifest(path)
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

    def publish(self, manifest: Manifest) -> None:
        data = msgspec.json.encode(manifest) + b"\n"
        write_bytes(self.version(manifest.fingerprint), data)
        write_bytes(self.manifest, data)

    def read_ledger(self) -> Ledger:
        return read_optional_json(self.ledger, Ledger) or Ledger()

    def pin(self, key: str, pin: Pin) -> None:
        with suppress(OSError):  # a read-only corpus cannot be pruned either
            write_json(self.path / "runs" / f"{key}.json", pin)

    def pins(self) -> list[Pin]:
        paths = (path for path in children(self.path / "runs") if path.name.endswith(".json"))
        return [pin for path in paths if (pin := read_optional_json(path, Pin))]
