"""An export's folder, whose journal says what belongs there and how far the writing got.

The journal's first line holds the export's key and names its files. One more is
appended for each finished file, and for each block of a growing one. This tiny Megatron-LM export
was killed while it added the last line (some fields are left out):

    {"key": "17f5…", "files": ["train.bin", "train.idx", …]}
    {"name": "train.bin", "size": 188, "checksum": "47ba…", "blocks": 1}
    {"name": "train.bin", "size": 384, "checksum": "2d07…", "blocks": 2}
    {"name": "tr

The last whole line about a file counts. So the same command checks the first 384 bytes of
train.bin.partial against the checksum, goes on with the third block, and then writes train.idx.
A command with another key removes the files that the first line names, and starts afresh.
Only the other side of the same split stays, so that `--split` can write one after the other.
"""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path, remove_abandoned
from corpusmill._base.journal import Journal
from corpusmill._base.ownership import EXPORT_MARKER


class Splits(msgspec.Struct):
    """Which files hold which side of a corpus that is divided for validation."""

    key: str  # Two sides belong together if their exports have the same.
    files: dict[str, list[str]]
    export_keys: dict[str, str]  # Each side was written by the export with this key.


class FileState(msgspec.Struct):
    """How far one file has been written."""

    name: str
    size: int
    checksum: str
    blocks: int | None = None  # It is None once the file is finished.
    stamp: str = ""  # While a finished file has this stamp, it need not be hashed again.
    counts: dict[str, int] = {}


class _Header(msgspec.Struct, omit_defaults=True):
    """The journal's first line. Every release must read it, to know which files are ours."""

    key: str
    files: list[str]
    splits: Splits | None = None
    states: list[FileState] = []  # Earlier calls left these.

    def with_other_side(self, earlier: "_Header") -> tuple["_Header", set[str]]:
        """Take over the side that this export leaves alone. Return the files that stay, too."""
        new, old = self.splits, earlier.splits
        staying = set(earlier.files) if earlier.key == self.key else set()
        if not new or not old or new.key != old.key:
            return self, staying
        for side, files in old.files.items():
            if side not in new.files or old.export_keys[side] == self.key:
                staying.update(files)
        in_sides = {name for files in (*old.files.values(), *new.files.values()) for name in files}
        staying.update(set(self.files) - in_sides)  # Both sides share the tokenizer's files.
        splits = Splits(new.key, old.files | new.files, old.export_keys | new.export_keys)
        others = [name for name in earlier.files if name in staying and name not in self.files]
        return _Header(self.key, others + self.files, splits), staying


def partial_path(path: Path) -> Path:
    """Return where a growing file lies until it is finished."""
    return path.with_name(f"{path.name}.partial")


class ExportFolder:
    """The latest state of each file of one export. Several threads may record states."""

    def __init__(self, path: Path, key: str, files: list[str], splits: Splits | None) -> None:
        """Remove what an export with another key has left in the folder, but for the other side."""
        self.path = path
        headers = Journal(path / EXPORT_MARKER, _Header)
        self._journal = Journal(headers.path, FileState)
        header = _Header(key, files, splits)
        earlier = next(iter(headers.read()), header)
        _refuse_stray_files(path, files, earlier.files)
        header, staying = header.with_other_side(earlier)
        self.files_removed = _remove_export(path, [n for n in earlier.files if n not in staying])
        states = (*earlier.states, *self._journal.read())
        self.states = {state.name: state for state in states if state.name in staying}
        header.states = list(self.states.values())
        headers.rewrite([header])

    def record(self, state: FileState) -> None:
        self._journal.append(state)
        self.states[state.name] = state


def _remove_export(out: Path, names: list[str]) -> int:
    """Remove these files and the folders that they leave empty, and count the files."""
    # The names come from a file, so none may lead out of the folder.
    names = [
        name for name in names if not os.path.isabs(name) and ".." not in PurePosixPath(name).parts
    ]
    count = 0
    # The summary files are listed last. They go first, since they vouch for the rest.
    for name in reversed(names):
        path = out / name
        if path.exists():
            count += 1
        path.unlink(missing_ok=True)
        partial_path(path).unlink(missing_ok=True)
    remove_abandoned(out.rglob("*.tmp"))
    folders = {folder for name in names for folder in PurePosixPath(name).parents[:-1]}
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):  # The folder still holds something of the user's.
            (out / folder).rmdir()
    return count


def _refuse_stray_files(out: Path, names: list[str], written: list[str]) -> None:
    """Refuse other files with the export's suffixes, since a trainer reads all that it finds."""
    paths, ours = {out / name for name in names}, {out / name for name in written}
    suffixes = {path.suffix for path in paths} - {".json"}
    for folder in {path.parent for path in paths if path.parent.is_dir()}:
        for path in folder.iterdir():
            if (path.suffix in suffixes or path in paths) and path not in ours:
                raise CorpusmillError(
                    f"{display_path(path)} is not part of this export, and a trainer would read it "
                    "too. Move it away, or name another folder."
                )
