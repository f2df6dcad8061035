"""The journal in an export's folder, which says what belongs there and how far the writing got.

It is a file of JSON lines. The first holds the export's key and names its files. One more is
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
import threading
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path, read_bytes, remove_abandoned, write_bytes
from corpusmill._base.ownership import EXPORT_MARKER


class Splits(msgspec.Struct):
    """Which files hold which side of a corpus that is divided for validation."""

    key: str  # Two sides belong together if their exports have the same.
    files: dict[str, list[str]]
    export_keys: dict[str, str]  # Each side was written by the export with this key.


class _Header(msgspec.Struct, omit_defaults=True):
    """The journal's first line."""

    key: str
    files: list[str]
    splits: Splits | None = None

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


class JournalEntry(msgspec.Struct):
    """The state of one file. Its fields are stored, so they keep their names and order."""

    name: str
    size: int
    checksum: str
    blocks: int | None = None  # It is None once the file is finished.
    stamp: str = ""  # While a finished file has this stamp, it need not be hashed again.
    counts: dict[str, int] = {}


def partial_path(path: Path) -> Path:
    """Return where a growing file lies until it is finished."""
    return path.with_name(f"{path.name}.partial")


class Journal:
    """The latest entry for each file of one export. Several threads may add to it."""

    def __init__(self, out: Path, key: str, files: list[str], splits: Splits | None) -> None:
        """Remove what an export with another key has left in the folder, but for the other side."""
        self._path = out / EXPORT_MARKER
        self._lock = threading.Lock()
        header = _Header(key, files, splits)
        earlier, entries = self._read()
        earlier = earlier or header
        _refuse_stray_files(out, files, earlier.files)
        header, staying = header.with_other_side(earlier)
        self.files_removed = _remove_export(out, [n for n in earlier.files if n not in staying])
        self.entries = {name: entry for name, entry in entries.items() if name in staying}
        # Writing the journal anew drops a torn last line, which would hide every line after it.
        lines = [header, *self.entries.values()]
        write_bytes(self._path, msgspec.json.Encoder().encode_lines(lines))

    def _read(self) -> tuple[_Header | None, dict[str, JournalEntry]]:
        header, entries = None, {}
        with suppress(FileNotFoundError, ValueError):  # A kill can tear the last line.
            first, *lines = read_bytes(self._path).splitlines()
            header = msgspec.json.decode(first, type=_Header)
            for line in lines:
                entry = msgspec.json.decode(line, type=JournalEntry)
                entries[entry.name] = entry
        return header, entries

    def add(self, entry: JournalEntry) -> None:
        with self._lock, self._path.open("ab") as file:
            file.write(msgspec.json.encode(entry) + b"\n")
            self.entries[entry.name] = entry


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
