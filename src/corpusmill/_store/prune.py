"""Freeing space. Only files that corpusmill wrote are deleted, and never what a run still uses."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import Location, children, is_abandoned, is_temporary
from corpusmill._base.ownership import RUN_MARKER
from corpusmill._store import registry
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.inventory import named_or_known, size_of
from corpusmill._store.settings import PruneSettings
from corpusmill._store.spool import spool_folder


def prune(corpus: str | None, settings: PruneSettings) -> dict[str, Any]:
    """Delete old versions everywhere. By age or size, delete whole corpora, but only those in the
    cache or the one named: a folder given with --out is the user's own."""
    age, most = settings.older_than, settings.max_size
    deleted: list[dict[str, Any]] = []
    kept = []
    with explain_os_errors(corpus or "the cache"):
        folders = sorted(named_or_known(corpus), key=registry.last_used, reverse=True)
        room = most
        for folder in folders:
            files = list(folder.own_files())
            if any(is_temporary(path) and not is_abandoned(path) for path in files):
                kept.append({"path": str(folder.path), "why": "it is being written"})
                continue
            doomed, what = _unused(folder, files), "old versions and leftovers"
            size = size_of(set(files) - set(doomed))
            is_old = age is not None and time.time() - registry.last_used(folder) >= age
            may_go = corpus is not None or registry.is_cached(folder)
            if may_go and room is not None:
                room -= size
            if is_old or (may_go and room is not None and room < 0):
                if runs := _live_runs(folder):
                    kept.append({"path": str(folder.path), "why": f"the run {min(runs)} uses it"})
                elif not may_go:
                    why = "it was made with --out; name it to have it deleted"
                    kept.append({"path": str(folder.path), "why": why})
                else:
                    doomed, what = files, "the whole corpus"
            if doomed:
                deleted.append({"path": str(folder.path), "what": what, "size": size_of(doomed)})
                if not settings.dry_run:
                    _delete(folder, doomed)
        if corpus is None and (pages := children(spool_folder())):
            what = "local copies from remote corpora"
            deleted.append({"path": str(spool_folder()), "what": what, "size": size_of(pages)})
            for path in [] if settings.dry_run else pages:
                path.unlink(missing_ok=True)
    freed = sum(entry["size"] for entry in deleted)
    return {"dry_run": settings.dry_run, "freed": freed, "deleted": deleted, "kept": kept}


def _live_runs(folder: CorpusFolder) -> dict[str, str]:
    """Runs and their versions. One whose parent folder is gone too may be on an unmounted drive,
    and those of a remote corpus may be on any machine."""
    return {
        pin.run: pin.fingerprint
        for pin in folder.pins()
        if folder.is_remote
        or Path(pin.run, RUN_MARKER).exists()
        or not Path(pin.run).parent.exists()
    }


def _unused(folder: CorpusFolder, files: list[Location]) -> list[Location]:
    abandoned = [path for path in files if is_abandoned(path)]
    try:
        manifests = [folder.read(), *map(folder.read, _live_runs(folder).values())]
    except CorpusmillError:
        return abandoned  # with no manifest to go by, every chunk may be needed
    used = {folder.chunk(chunk.name) for manifest in manifests for chunk in manifest.chunks()}
    if folder.progress.exists():  # an unfinished call's chunks are work to keep
        used |= set(folder.chunks().values())
    prefixes = tuple(manifest.fingerprint for manifest in manifests)
    tokenizers = {folder.tokenizer(manifest.tokenizer) for manifest in manifests}

    def is_unused(path: Location) -> bool:
        kind = folder.name_of(path).partition("/")[0]
        if kind in ("versions", "plans"):
            return not path.name.startswith(prefixes)
        if kind == "tokenizers":
            return path.parent not in tokenizers
        return kind == "chunks" and path not in used

    return abandoned + [path for path in files if not is_temporary(path) and is_unused(path)]


def _delete(folder: CorpusFolder, files: list[Location]) -> None:
    def order(path: Location) -> int:
        """Manifests go first and the marker last, so that a kill leaves a usable folder."""
        return (
            0
            if path.name.endswith(".json") and "tokenizer" not in path.name
            else 1 + (path == folder.marker)
        )

    for path in sorted(files, key=order):
        path.unlink(missing_ok=True)
    above = {up for path in files if isinstance(path, Path) for up in path.parents}
    for up in sorted((up for up in above if up.is_relative_to(str(folder.path))), reverse=True):
        with suppress(OSError):  # it still holds something
            os.rmdir(up)
    if folder.marker in files:
        registry.forget(folder)
