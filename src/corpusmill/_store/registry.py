"""The corpora that this machine has made or opened, wherever they lie. One small file for each."""

import time
from contextlib import suppress
from pathlib import Path

import msgspec

from corpusmill._base.files import cache_folder, read_optional_json, write_json
from corpusmill._base.hashing import digest
from corpusmill._store.folder import CorpusFolder


class _Use(msgspec.Struct):
    path: str
    last_used: float


def _note(folder: CorpusFolder) -> Path:
    return cache_folder() / "known" / f"{digest(str(folder.path))}.json"


def remember(folder: CorpusFolder) -> None:
    if folder.is_remote:  # or every later command would wait on the network
        return
    with suppress(OSError):  # a cache that cannot be written must not stop the job
        write_json(_note(folder), _Use(str(folder.path), time.time()))


def forget(folder: CorpusFolder) -> None:
    _note(folder).unlink(missing_ok=True)


def last_used(folder: CorpusFolder) -> float:
    use = read_optional_json(_note(folder), _Use)
    return use.last_used if use else getattr(folder.marker.stat(), "st_mtime", time.time())


def known() -> list[CorpusFolder]:
    """Those that are there now. One on a drive that is not mounted stays remembered."""
    notes = (read_optional_json(path, _Use) for path in cache_folder().glob("known/*.json"))
    paths = {Path(use.path) for use in notes if use} | set(cache_folder().glob("corpora/*"))
    found = []
    for folder in map(CorpusFolder, sorted(paths)):
        with suppress(OSError):
            if folder.marker.exists():
                found.append(folder)
    return found


def is_cached(folder: CorpusFolder) -> bool:
    """Whether we chose its place, rather than the user with --out."""
    return folder.path.parent == CorpusFolder(cache_folder() / "corpora").path
