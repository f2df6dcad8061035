"""The runs that this machine has trained: remembering them, and what each takes on disk."""

import os
import time
from collections import Counter
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import cache_folder, read_optional_json, write_json
from corpusmill._base.hashing import digest
from corpusmill._base.ownership import RUN_MARKER
from corpusmill._read.sources import storable
from corpusmill._run.folder import Run
from corpusmill._run.status import status_of
from corpusmill._store import inventory as corpora
from corpusmill._store.inventory import LastUse, size_of

# Each folder of a run counts towards one of these, and all else towards "other".
_PARTS = {
    "model": "model",
    "adapter": "model",
    "checkpoints": "checkpoints",
    "corpus": "corpus",
    "selection": "corpus",
}


def _last_use_file(run: Run) -> Path:
    return cache_folder() / "runs" / f"{digest(storable(str(run.path)))}.json"


def remember(run: Run) -> None:
    with suppress(OSError):  # A cache that cannot be written to must not stop the job.
        write_json(_last_use_file(run), LastUse(storable(str(run.path)), time.time()))


def known() -> list[Run]:
    """Return the runs that are there now. The corpora know of those that other machines began."""
    uses = (read_optional_json(path, LastUse) for path in cache_folder().glob("runs/*.json"))
    paths = {use.path for use in uses if use}
    for folder in corpora.known():
        with suppress(OSError):
            paths.update(pin.run for pin in folder.pins())
    runs = (Run(path) for path in sorted(paths) if os.path.exists(Path(path, RUN_MARKER)))
    return list({run.path.resolve(): run for run in runs}.values())


def _last_used(run: Run) -> float:
    use = read_optional_json(_last_use_file(run), LastUse)
    return use.last_used if use else run.state_file.stat().st_mtime


def size_of_folder(folder: Path) -> int:
    return size_of(Path(top, name) for top, _, names in os.walk(folder) for name in names)


def list_runs() -> list[dict[str, Any]]:
    """Describe each known run for `cache list`, starting with the one that was trained last."""
    described = []
    for run in known():
        with suppress(OSError):  # It has gone meanwhile, or cannot be read.
            described.append((_last_used(run), _describe(run)))
    return [facts for _, facts in sorted(described, key=lambda pair: -pair[0])]


def _describe(run: Run) -> dict[str, Any]:
    sizes = Counter(dict.fromkeys([*_PARTS.values(), "other"], 0))
    for path in run.path.iterdir():
        size = size_of_folder(path) if path.is_dir() else size_of([path])
        sizes[_PARTS.get(path.name, "other")] += size
    used = datetime.fromtimestamp(_last_used(run)).astimezone()
    facts = {
        "path": str(run.path),
        "size": sizes.total(),
        "sizes": dict(sizes),
        "last_used": used.isoformat(timespec="seconds"),
    }
    try:
        status, state = status_of(run), run.read_state()
    except CorpusmillError as error:
        unknown = {"step": 0, "steps": 0, "command": None}
        return facts | {"state": "unreadable", "message": str(error)} | unknown
    return facts | {
        "state": status.state,
        "message": f"{status.message} {status.checkpoint}".strip(),
        "step": state.steps if state.has_ended else max(run.committed_steps(), default=0),
        "steps": state.steps,
        "command": state.commands.lines[0] if state.commands else None,
    }
