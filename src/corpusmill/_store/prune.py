"""Freeing space. Only files that corpusmill wrote are deleted, and never what a run still uses."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import Location, children, is_abandoned, is_temporary
from corpusmill._base.ownership import RUN_MARKER, SELECTION_MARKER
from corpusmill._store import inventory
from corpusmill._store.folder import CorpusFolder, Pin
from corpusmill._store.manifest import content_key
from corpusmill._store.page_cache import disk_cache_folder
from corpusmill._store.settings import PruneSettings


def prune(corpus: str | None, settings: PruneSettings) -> dict[str, Any]:
    """Prune the named corpus, or all known ones, and return what `cache prune` reports.

    Old versions are deleted everywhere. A whole corpus is deleted for its age or size only if it
    lies in the cache or was named, since a folder that was given with --out is the user's own.
    """
    pruner = _Pruner(settings, is_named=corpus is not None)
    with explain_os_errors(corpus or "the cache"):
        folders = inventory.named_or_known(corpus)
        for folder in sorted(folders, key=inventory.last_used, reverse=True):
            pruner.prune_corpus(folder)
        if corpus is None:
            pruner.empty_disk_cache()
    return {
        "dry_run": settings.dry_run,
        "freed": sum(entry["size"] for entry in pruner.deleted),
        "deleted": pruner.deleted,
        "kept": pruner.kept,
    }


class _Pruner:
    """One call of `prune`. It must be given the corpora that were used last first."""

    def __init__(self, settings: PruneSettings, is_named: bool) -> None:
        self._settings = settings
        self._is_named = is_named
        self._counted_bytes = 0  # The corpora so far have taken this much of --max-size.
        self.deleted: list[dict[str, Any]] = []
        self.kept: list[dict[str, str]] = []

    def prune_corpus(self, folder: CorpusFolder) -> None:
        files = list(folder.own_files())
        if any(is_temporary(path) and not is_abandoned(path) for path in files):
            self._note_kept(folder, "it is being written")
            return
        to_delete, what = _unused_files(folder, files), "old versions and leftovers"
        may_delete_whole = self._is_named or inventory.is_cached(folder)
        exceeds_size = False
        if may_delete_whole and self._settings.max_size is not None:
            self._counted_bytes += inventory.size_of(set(files) - set(to_delete))
            exceeds_size = self._counted_bytes > self._settings.max_size

        if exceeds_size or self._is_too_old(folder):
            if pins := _live_pins(folder):
                user = min(pin.run for pin in pins)
                kind = "selection" if Path(user, SELECTION_MARKER).exists() else "run"
                self._note_kept(folder, f"the {kind} {user} uses it")
            elif not may_delete_whole:
                self._note_kept(folder, "it was made with --out; name it to have it deleted")
            else:
                to_delete, what = files, "the whole corpus"
        if to_delete:
            self._note_deleted(folder.path, what, to_delete)
            if not self._settings.dry_run:
                _delete(folder, to_delete)

    def empty_disk_cache(self) -> None:
        files = children(disk_cache_folder())
        if not files:
            return
        self._note_deleted(disk_cache_folder(), "local copies from remote corpora", files)
        if not self._settings.dry_run:
            for path in files:
                path.unlink(missing_ok=True)

    def _is_too_old(self, folder: CorpusFolder) -> bool:
        max_age = self._settings.older_than
        return max_age is not None and time.time() - inventory.last_used(folder) >= max_age

    def _note_kept(self, folder: CorpusFolder, why: str) -> None:
        self.kept.append({"path": str(folder.path), "why": why})

    def _note_deleted(self, path: Location, what: str, files: list[Location]) -> None:
        self.deleted.append({"path": str(path), "what": what, "size": inventory.size_of(files)})


def _live_pins(folder: CorpusFolder) -> list[Pin]:
    """Return the pins of the runs and selections that may still exist.

    A run whose parent folder is gone too may be on an unmounted drive, and the runs of a remote
    corpus may be on any machine.
    """
    return [
        pin
        for pin in folder.pins()
        if folder.is_remote
        or any(Path(pin.run, marker).exists() for marker in (RUN_MARKER, SELECTION_MARKER))
        or not Path(pin.run).parent.exists()
    ]


def _unused_files(folder: CorpusFolder, files: list[Location]) -> list[Location]:
    """Pick the files that neither the current version nor a run's version needs."""
    abandoned = [path for path in files if is_abandoned(path)]
    try:
        manifests = [folder.read(), *(folder.read(pin.fingerprint) for pin in _live_pins(folder))]
    except CorpusmillError:
        return abandoned  # With no manifest to go by, any chunk may be needed.
    chunks = {folder.chunk(chunk.name) for manifest in manifests for chunk in manifest.chunks()}
    if folder.progress.exists():  # An unfinished `prepare` will want the chunks that it has made.
        chunks |= set(folder.chunks().values())
    fingerprints = tuple(manifest.fingerprint for manifest in manifests)
    tokenizers = {folder.tokenizer(manifest.tokenizer) for manifest in manifests}

    measured = {content_key(m.tokenizer, chunk) for m in manifests for chunk in m.chunks()}

    def is_unused(path: Location) -> bool:
        subfolder = folder.relative_path(path).partition("/")[0]
        if subfolder in ("versions", "plans", "curation"):
            return not path.name.startswith(fingerprints)
        if subfolder == "attributes":
            return path.name.partition("-")[0] not in measured
        if subfolder == "tokenizers":
            return path.parent not in tokenizers
        return subfolder == "chunks" and path not in chunks

    return abandoned + [path for path in files if not is_temporary(path) and is_unused(path)]


def _delete(folder: CorpusFolder, files: list[Location]) -> None:
    """Delete files of a corpus, and the folders that this empties."""

    def turn(path: Location) -> int:
        """Put manifests first and the marker last, so that a kill leaves a usable folder."""
        if path.name.endswith(".json") and "tokenizer" not in path.name:
            return 0
        return 2 if path == folder.marker else 1

    for path in sorted(files, key=turn):
        path.unlink(missing_ok=True)
    parents = {parent for path in files if isinstance(path, Path) for parent in path.parents}
    for parent in sorted(parents, reverse=True):
        if parent.is_relative_to(str(folder.path)):
            with suppress(OSError):  # The folder still holds something.
                os.rmdir(parent)
    if folder.marker in files:
        inventory.forget(folder)
