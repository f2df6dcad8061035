"""What an export's folder holds, and how far the writing got. A line is added for each step."""

import os
import threading
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path, read_bytes, remove_abandoned, write_bytes
from corpusmill._base.ownership import EXPORT_MARKER, refuse_foreign

PARTIAL = ".partial"


class _Head(msgspec.Struct):
    key: str
    files: list[str]


class Step(msgspec.Struct):
    name: str
    size: int
    checksum: str
    blocks: int | None = None  # of a file that is still growing
    stamp: str = ""
    counts: dict[str, int] = {}


class Journal:
    def __init__(self, out: Path, key: str, files: list[str]) -> None:
        """Claims the folder, and removes whatever another export left in it."""
        self._path, self._lock = out / EXPORT_MARKER, threading.Lock()
        refuse_foreign(out, EXPORT_MARKER, "an export of corpusmill's")
        head, self.steps = self._read()
        self.replaced = 0
        if head and head.key != key:
            self.replaced, self.steps = _remove(out, head.files), {}
        remove_abandoned(out.rglob("*.tmp"))
        _refuse_strays(out, files)
        lines = (msgspec.json.encode(line) for line in (_Head(key, files), *self.steps.values()))
        write_bytes(self._path, b"\n".join(lines) + b"\n")

    def _read(self) -> tuple[_Head | None, dict[str, Step]]:
        head, steps = None, {}
        with suppress(FileNotFoundError, ValueError):  # a kill can tear the last line
            first, *lines = read_bytes(self._path).splitlines()
            head = msgspec.json.decode(first, type=_Head)
            for line in lines:
                step = msgspec.json.decode(line, type=Step)
                steps[step.name] = step
        return head, steps

    def add(self, step: Step) -> None:
        with self._lock, self._path.open("ab") as file:
            file.write(msgspec.json.encode(step) + b"\n")
            self.steps[step.name] = step


def _remove(out: Path, names: list[str]) -> int:
    """The summaries go first, since they vouch for the rest."""
    inside = [n for n in names if not os.path.isabs(n) and ".." not in PurePosixPath(n).parts]
    count = 0
    for path in (out / name for name in reversed(inside)):
        count += path.exists()
        path.unlink(missing_ok=True)
        path.with_name(path.name + PARTIAL).unlink(missing_ok=True)
    remove_abandoned(out.rglob("*.tmp"))
    for folder in sorted(
        {up for n in inside for up in PurePosixPath(n).parents[:-1]}, reverse=True
    ):
        with suppress(OSError):  # it holds something of the user's
            (out / folder).rmdir()
    return count


def _refuse_strays(out: Path, names: list[str]) -> None:
    """A trainer reads every file of its kind in the folder."""
    ours = {out / name for name in names}
    suffixes = {path.suffix for path in ours} - {".json"}
    for folder in {path.parent for path in ours if path.parent.is_dir()}:
        for path in folder.iterdir():
            if path.suffix in suffixes and path not in ours:
                raise CorpusmillError(
                    f"{display_path(path)} is not part of this export, and a trainer would read it "
                    "too. "
                    "Move it away, or name another folder."
                )
