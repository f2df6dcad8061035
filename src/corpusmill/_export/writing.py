"""Writing an export's files: side by side, each whole or not at all, and none twice."""

import os
import pickle
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from corpusmill._base import machine
from corpusmill._base.console import Console
from corpusmill._base.errors import explain_os_errors
from corpusmill._base.files import (
    read_bytes,
    remove_abandoned,
    retry,
    stamp_of,
    temporary_name,
    write_bytes,
)
from corpusmill._base.units import plural
from corpusmill._export.journal import PARTIAL, Journal, Step
from corpusmill._export.outputs import Counts, GrowingFile, Output, SummaryFile, WholeFile
from corpusmill._export.worker import Helper

_READ = 8 << 20
_MOST_WORKERS = 32  # each takes about 200 MB


def _hash(path: Path, size: int) -> Any:
    state = xxhash.xxh3_128()
    for at in range(0, size, _READ):
        state.update(read_bytes(path, at, min(_READ, size - at)))
    return state


def write_export(
    out: Path, key: str, parts: list[Output], workers: int | None, console: Console
) -> dict[str, Any]:
    """`key` stands for all that decides the files."""
    files = [part for part in parts if not isinstance(part, SummaryFile)]
    summaries = [part for part in parts if isinstance(part, SummaryFile)]
    with explain_os_errors(out):
        writer = _Writer(out, Journal(out, key, [part.name for part in (*files, *summaries)]))
        if writer.journal.replaced:
            console.say(f"Removed {plural(writer.journal.replaced, 'file')} of an earlier export.")
        to_do = [part for part in files if not writer.has(part.name)]
        for summary in summaries if to_do else ():
            (out / summary.name).unlink(missing_ok=True)
        with console.progress("Writing", len(files), len(files) - len(to_do)) as update:
            for done, _ in enumerate(writer.write_all(to_do, workers), len(files) - len(to_do) + 1):
                update(done, f"{done:,} of {plural(len(files), 'file')}")
        remove_abandoned(out.rglob("*.tmp"))  # a killed call's helper may have gone on for a moment
        counts: dict[str, Counts] = defaultdict(Counter)
        for part in files:
            counts[os.path.dirname(part.name)].update(writer.journal.steps[part.name].counts)
        for summary in summaries:
            write_bytes(out / summary.name, summary.content(counts[os.path.dirname(summary.name)]))
    return {
        "out": str(out),
        "files": [part.name for part in parts if not part.name.startswith(".")],
        "files_written": len(to_do),
        "stored_bytes": sum(writer.journal.steps[part.name].size for part in files),
    }


class _Writer:
    def __init__(self, out: Path, journal: Journal) -> None:
        self._out, self.journal = out, journal
        self._stop = threading.Event()

    def has(self, name: str) -> bool:
        step, path = self.journal.steps.get(name), self._out / name
        if step is None or step.blocks is not None or not path.is_file():
            return False
        stat = retry(path.stat)
        return stat.st_size == step.size and (
            stamp_of(stat) == step.stamp or _hash(path, step.size).hexdigest() == step.checksum
        )

    def write_all(
        self, parts: list[WholeFile | GrowingFile], workers: int | None
    ) -> Iterator[None]:
        """Yields as each is done."""
        wholes = {part.name: part for part in parts if isinstance(part, WholeFile)}
        count = workers or (machine.cores() if len(wholes) > 2 else 1)
        helpers = [Helper() for _ in range(min(count, len(wholes), _MOST_WORKERS) - 1)]
        pickled = pickle.dumps(wholes) if helpers else b""
        waiting, own = list(helpers), threading.local()

        def write(part: WholeFile | GrowingFile) -> None:
            if not hasattr(own, "helper"):  # one thread finds none, and does the work itself
                own.helper = None
                with suppress(IndexError):
                    own.helper = waiting.pop()
                    own.helper.learn(pickled)
            self._write(part, own.helper)

        pool = ThreadPoolExecutor(len(helpers) + 1)
        try:
            yield from pool.map(write, parts)
        finally:
            self._stop.set()
            pool.shutdown(cancel_futures=True)
            for helper in helpers:
                helper.close()

    def _write(self, part: WholeFile | GrowingFile, helper: Helper | None) -> None:
        path = self._out / part.name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(part, GrowingFile):
            self._grow(part, path)
            return
        temporary = temporary_name(path)
        try:
            counts = helper.write(part.name, temporary) if helper else part.write(temporary)
            self._finish(part.name, temporary, _hash(temporary, temporary.stat().st_size), counts)
        finally:
            temporary.unlink(missing_ok=True)

    def _grow(self, part: GrowingFile, path: Path) -> None:
        partial, step = path.with_name(path.name + PARTIAL), self.journal.steps.get(part.name)
        blocks, size, state = 0, 0, xxhash.xxh3_128()
        if step and step.blocks and partial.is_file():
            found = _hash(partial, step.size)
            if found.hexdigest() == step.checksum:
                blocks, size, state = step.blocks, step.size, found
        with partial.open("r+b" if blocks else "wb") as file:
            file.truncate(file.seek(size))
            for number, data in enumerate(part.blocks(blocks), start=blocks + 1):
                file.write(data)
                file.flush()
                state.update(data)
                self.journal.add(Step(part.name, file.tell(), state.hexdigest(), number))
                if self._stop.is_set():
                    return
        self._finish(part.name, partial, state, None)

    def _finish(
        self, name: str, written: Path, state: Any, counts: Mapping[str, int] | None
    ) -> None:
        stat = written.replace(self._out / name).stat()
        step = Step(name, stat.st_size, state.hexdigest(), None, stamp_of(stat), dict(counts or {}))
        self.journal.add(step)
