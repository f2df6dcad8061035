"""Writing an export's files: in parallel, each whole or not at all, and none of them twice.

Packing rows holds Python's global lock, so whole files are shared out among worker processes.
Only the main process renames files and adds to the journal.
"""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from corpusmill._base import machine
from corpusmill._base.console import Console
from corpusmill._base.errors import explain_os_errors
from corpusmill._base.executor import LocalExecutor
from corpusmill._base.files import (
    display_path,
    read_bytes,
    remove_abandoned,
    retry,
    stamp_of,
    temporary_name,
    write_bytes,
)
from corpusmill._base.heartbeat import Heartbeat
from corpusmill._base.ownership import EXPORT_MARKER, refuse_foreign, refuse_part_of_run
from corpusmill._base.units import plural
from corpusmill._export.folder import ExportFolder, FileState, Splits, partial_path
from corpusmill._export.outputs import Counts, GrowingFile, Output, SummaryFile, WholeFile

_READ_SIZE = 8 << 20
_MAX_WORKERS = 32  # Each takes about 200 MB.
_DataFile = WholeFile | GrowingFile


def _claiming(out: Path, console: Console) -> Heartbeat:
    """Two calls in one folder would leave some files of each."""
    refuse_part_of_run(out)
    refuse_foreign(out, EXPORT_MARKER, "an export of corpusmill's")
    out.mkdir(parents=True, exist_ok=True)
    (out / EXPORT_MARKER).open("ab").close()
    return Heartbeat(out / ".corpusmill-heartbeat", f"the folder {display_path(out)}", console)


def write_export(
    out: Path,
    key: str,
    outputs: list[Output],
    worker_count: int | None,
    console: Console,
    splits: Splits | None = None,
) -> dict[str, Any]:
    """Write the outputs that the folder lacks. `key` stands for all that decides their bytes."""
    files = [output for output in outputs if not isinstance(output, SummaryFile)]
    summaries = [output for output in outputs if isinstance(output, SummaryFile)]
    with explain_os_errors(out), _claiming(out, console):
        folder = ExportFolder(out, key, [output.name for output in (*files, *summaries)], splits)
        if folder.files_removed:
            console.say(f"Removed {plural(folder.files_removed, 'file')} of an earlier export.")
        writer = _Writer(folder)
        missing = [file for file in files if not writer.is_finished(file.name)]
        if missing:  # A summary must not vouch for an incomplete export.
            for summary in summaries:
                (out / summary.name).unlink(missing_ok=True)

        done = len(files) - len(missing)
        with console.progress("Writing", len(files), done) as update:
            for _ in writer.write_all(missing, worker_count):
                done += 1
                update(done, f"{done:,} of {plural(len(files), 'file')}")
        # The worker of a killed call may have gone on writing for a moment.
        remove_abandoned(out.rglob("*.tmp"))

        counts_by_folder: dict[str, Counts] = defaultdict(Counter)
        for file in files:
            counts_by_folder[os.path.dirname(file.name)].update(folder.states[file.name].counts)
        for summary in summaries:
            counts = counts_by_folder[os.path.dirname(summary.name)]
            write_bytes(out / summary.name, summary.content(counts))
    return {
        "out": str(out),
        "files": [output.name for output in outputs if not output.name.startswith(".")],
        "files_written": len(missing),
        "stored_bytes": sum(folder.states[file.name].size for file in files),
    }


def _hash_start(path: Path, size: int) -> xxhash.xxh3_128:
    """Return a hasher that has been given the file's first `size` bytes, and can take more."""
    hasher = xxhash.xxh3_128()
    for offset in range(0, size, _READ_SIZE):
        hasher.update(read_bytes(path, offset, min(_READ_SIZE, size - offset)))
    return hasher


class _Writer:
    """Writes data files into an export's folder, and records them in its journal."""

    def __init__(self, folder: ExportFolder) -> None:
        self._folder = folder

    def is_finished(self, name: str) -> bool:
        """Tell whether the file was written to its end, and has not been changed since."""
        state, path = self._folder.states.get(name), self._folder.path / name
        if state is None or state.blocks is not None or not path.is_file():
            return False
        stat = retry(path.stat)
        if stat.st_size != state.size:
            return False
        if stamp_of(stat) == state.stamp:
            return True
        return _hash_start(path, state.size).hexdigest() == state.checksum

    def write_all(self, files: list[_DataFile], worker_count: int | None) -> Iterator[None]:
        """Write the files, and yield once for each when it is done."""
        whole_files = {file.name: file for file in files if isinstance(file, WholeFile)}
        if not worker_count:
            worker_count = machine.cores() if len(whole_files) > 2 else 1
        temporaries = {name: temporary_name(self._folder.path / name) for name in whole_files}
        write, tasks = functools.partial(_write_whole, whole_files), list(temporaries.items())
        try:
            with LocalExecutor().map(write, tasks, min(worker_count, _MAX_WORKERS)) as written:
                for file in files:
                    if isinstance(file, GrowingFile):
                        self._write_growing(file, partial_path(self._folder.path / file.name))
                    else:
                        self._commit(file.name, temporaries[file.name], *next(written))
                        del temporaries[file.name]
                    yield
        finally:
            for temporary in temporaries.values():
                temporary.unlink(missing_ok=True)

    def _write_growing(self, file: GrowingFile, partial: Path) -> None:
        """Append the blocks that the partial file lacks, with a journal entry for each."""
        partial.parent.mkdir(parents=True, exist_ok=True)
        blocks, size, hasher = 0, 0, xxhash.xxh3_128()
        state = self._folder.states.get(file.name)
        if state and state.blocks and partial.is_file():
            resumed = _hash_start(partial, state.size)
            if resumed.hexdigest() == state.checksum:
                blocks, size, hasher = state.blocks, state.size, resumed
        with partial.open("r+b" if blocks else "wb") as stream:
            stream.seek(size)
            stream.truncate()
            for data in file.blocks(blocks):
                stream.write(data)
                stream.flush()
                hasher.update(data)
                blocks += 1
                self._folder.record(FileState(file.name, stream.tell(), hasher.hexdigest(), blocks))
        self._commit(file.name, partial, hasher.hexdigest(), {})

    def _commit(self, name: str, written: Path, checksum: str, counts: Mapping[str, int]) -> None:
        """Give a written file its final name, and record it as finished."""
        stat = written.replace(self._folder.path / name).stat()
        self._folder.record(
            FileState(name, stat.st_size, checksum, stamp=stamp_of(stat), counts=dict(counts))
        )


def _write_whole(
    files: dict[str, WholeFile], name_and_path: tuple[str, Path]
) -> tuple[str, dict[str, int]]:
    """Write a file, in any process, and return its checksum and its counters."""
    name, path = name_and_path
    with explain_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        counts = dict(files[name].write(path) or {})
        return _hash_start(path, path.stat().st_size).hexdigest(), counts
