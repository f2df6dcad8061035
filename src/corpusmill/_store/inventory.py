"""What corpora there are, and whether they are whole."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, DamagedError, explain_os_errors
from corpusmill._base.files import Location, display_path, write_json
from corpusmill._store import registry
from corpusmill._store.chunk import Chunk, describe_chunk
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.manifest import read_manifest
from corpusmill._tokenize.tokenizer import load_stored


def size_of(paths: Iterable[Location]) -> int:
    size = 0
    for path in paths:
        with suppress(FileNotFoundError):
            size += path.stat().st_size
    return size


def named_or_known(corpus: str | None) -> list[CorpusFolder]:
    """The one named, or all that are known."""
    if corpus is None:
        return registry.known()
    folder = CorpusFolder(corpus)
    with explain_os_errors(folder):
        if not folder.marker.exists():
            folder.read()  # says what is wrong
    return [folder]


def list_corpora() -> list[dict[str, Any]]:
    """The one used last comes first."""
    rows = []
    for folder in sorted(registry.known(), key=registry.last_used, reverse=True):
        used = datetime.fromtimestamp(registry.last_used(folder)).astimezone()
        row: dict[str, Any] = {
            "path": str(folder.path),
            "size": size_of(folder.own_files()),
            "last_used": used.isoformat(timespec="seconds"),
        }
        try:
            manifest = folder.read()
        except (CorpusmillError, OSError):
            row["state"] = "unreadable" if folder.manifest.exists() else "unfinished"
        else:
            row |= {
                "state": "ready",
                "inputs": manifest.arguments,
                "tokenizer": manifest.tokenizer.name,
                "documents": manifest.documents,
                "tokens": manifest.tokens,
                "fingerprint": manifest.fingerprint,
                "versions": len(folder.versions()),
            }
        rows.append(row)
    return rows


def verify(folder: CorpusFolder, console: Console) -> dict[str, Any]:
    """Read every chunk in full. The next `prepare` redoes those found damaged."""
    expected: dict[str, Chunk] = {}
    problems, tokenizers = [], {}
    with explain_os_errors(folder):
        for path in [*folder.versions(), *[folder.manifest] * folder.manifest.exists()]:
            try:
                manifest = read_manifest(path)
            except DamagedError:
                problems.append(f"{display_path(path)} is damaged.")
                continue
            expected |= {chunk.name: chunk for chunk in manifest.chunks()}
            tokenizers[folder.tokenizer(manifest.tokenizer)] = manifest.tokenizer
        for path, info in tokenizers.items():
            try:
                load_stored(folder.local_tokenizer(info), info)
            except DamagedError:
                problems.append(f"{display_path(path)} is missing or altered.")
        names = sorted({*expected, *folder.chunks()})
        ledger = folder.read_ledger()
        with console.progress("Verifying", len(names)) as update:
            for done, name in enumerate(names, start=1):
                try:
                    chunk = describe_chunk(folder.chunk(name), verify=True)
                    if chunk != expected.get(name, chunk):
                        raise DamagedError(
                            f"{display_path(folder.chunk(name))} is not as it was written."
                        )
                except DamagedError as error:
                    problems.append(str(error))
                    ledger.verified.pop(name, None)
                update(done, f"{done:,} of {len(names):,} chunks")
        if problems:
            with suppress(OSError):
                write_json(folder.ledger, ledger)
    return {"path": str(folder.path), "chunks": len(names), "problems": problems}
