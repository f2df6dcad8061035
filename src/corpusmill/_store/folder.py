"""The corpus folder: where each file lies, and which files are ours."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from corpusmill._base.errors import CorpusmillError, DamagedError
from corpusmill._base.files import (
    CORPUS_MARKER,
    is_abandoned,
    is_temporary,
    read_hint,
    refuse_foreign,
    shown,
    write_bytes,
    write_json,
)
from corpusmill._base.hashing import digest
from corpusmill._encode.tokenizer import TokenizerInfo
from corpusmill._store.manifest import Manifest, read_manifest

_KEY = "[0-9a-f]{32}"
_CHUNK = re.compile(rf"{_KEY}\.[\w-]+\.chunk")
_OURS = re.compile(
    rf"(manifest|ledger|progress)\.json|skipped\.jsonl|{re.escape(CORPUS_MARKER)}"
    rf"|chunks/[0-9a-f]/{_CHUNK.pattern}|(versions|runs)/{_KEY}\.json|plans/{_KEY}-{_KEY}\.plan"
    rf"|tokenizers/{_KEY}/tokenizer(_config)?\.json"
)


class Ledger(msgspec.Struct):
    """What this copy of the corpus has learnt. Losing it costs only checking again."""

    verified: dict[str, str] = {}  # chunk name to the stamp that it had when found whole
    distrusted: list[tuple[str, str]] = []  # (tokenizer digest, engine) caught giving wrong ids


class Pin(msgspec.Struct):
    """A run's claim on a version, which `prune` respects."""

    run: str
    fingerprint: str


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.manifest = self.path / "manifest.json"
        self.ledger = self.path / "ledger.json"
        self.progress = self.path / "progress.json"
        self.skipped = self.path / "skipped.jsonl"
        self.marker = self.path / CORPUS_MARKER

    def __str__(self) -> str:
        return shown(self.path)

    def chunk(self, name: str) -> Path:
        if not _CHUNK.fullmatch(name):
            raise DamagedError(f"{self} lists {name!r}, which is no chunk. Prepare it again.")
        return self.path / "chunks" / name[0] / name  # sixteen folders: drives choke on huge ones

    def version(self, fingerprint: str) -> Path:
        return self.path / "versions" / f"{fingerprint}.json"

    def versions(self) -> list[Path]:
        return sorted(p for p in self.path.glob("versions/*.json") if re.fullmatch(_KEY, p.stem))

    def tokenizer(self, info: TokenizerInfo) -> Path:
        name = digest(info.identity, info.chat) if info.chat else info.identity
        return self.path / "tokenizers" / name

    def chunk_names(self) -> list[str]:
        return sorted(p.name for p in self.path.glob("chunks/?/*") if _CHUNK.fullmatch(p.name))

    def own_files(self) -> Iterator[Path]:
        """Every file here that corpusmill wrote, and no other."""
        for root, _, names in os.walk(self.path):
            for path in (Path(root, name) for name in names):
                if is_temporary(path) or _OURS.fullmatch(path.relative_to(self.path).as_posix()):
                    yield path

    def check_usable(self) -> None:
        refuse_foreign(self.path, CORPUS_MARKER, "a corpus")

    def claim(self) -> None:
        """Mark the folder as a corpus, and clear away what killed calls left half written."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self.marker.exists():
            self.marker.write_text("A tokenized corpus. Open it with corpusmill.open().\n")
        for path in self.own_files():
            if is_abandoned(path):
                path.unlink(missing_ok=True)

    def read(self, fingerprint: str | None = None) -> Manifest:
        """The current manifest, or that of an earlier version."""
        path = self.version(fingerprint) if fingerprint else self.manifest
        if self.marker.exists() and path.is_file():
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
        return read_hint(self.ledger, Ledger) or Ledger()

    def pin(self, key: str, pin: Pin) -> None:
        with suppress(OSError):  # a read-only corpus cannot be pruned either
            write_json(self.path / "runs" / f"{key}.json", pin)

    def pins(self) -> list[Pin]:
        return [pin for path in self.path.glob("runs/*.json") if (pin := read_hint(path, Pin))]
