"""A run's metrics as columns that follow metrics.jsonl, and thinning them to what can be drawn."""

import threading
from bisect import bisect_right
from collections import defaultdict
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.files import read_bytes
from corpusmill._run.folder import Run
from corpusmill._run.metrics import COUNTERS, INITIAL, Line, parse_metrics

Floats = NDArray[np.float64]
MAX_POINTS = 1500
_BLOCK_BYTES = 1 << 18


class Curve(NamedTuple):
    steps: NDArray[Any]
    values: Floats

    def extremes(self) -> list[tuple[int, float]]:
        """Keep both ends, and the least and greatest of each few, so no spike or dip is lost."""
        count = len(self.steps)
        kept: Any = slice(None)
        if count > MAX_POINTS:
            size = -(-count // (MAX_POINTS // 2 - 1))
            groups = [(start, self.values[start : start + size]) for start in range(0, count, size)]
            found = (
                start + at for start, group in groups for at in (group.argmin(), group.argmax())
            )
            kept = sorted({0, count - 1, *found})
        return list(zip(map(int, self.steps[kept]), self.values[kept].tolist(), strict=True))

    def means(self, count: int) -> "Curve":
        """Average neighbours, so that there are at most `count` points."""
        starts = np.arange(0, len(self.steps), max(1, -(-len(self.steps) // count)))
        sizes = np.diff(starts, append=len(self.steps))
        return Curve(*(np.add.reduceat(column, starts, dtype=float) / sizes for column in self))


NO_CURVE = Curve(np.empty(0), np.empty(0))


class Metrics:
    """Reads only what has been appended, unless the run has gone back or has been started over."""

    def __init__(self, run: Run) -> None:
        self._path, self._lock = run.metrics, threading.Lock()
        self._forget()
        # A long run takes a moment to read, and so does the page to load.
        threading.Thread(target=self._read_early, daemon=True).start()

    def _read_early(self) -> None:
        with suppress(OSError):  # The page's request meets it again, and reports it.
            self.read()

    def _forget(self) -> None:
        self._size = 0  # So many bytes have been read.
        self._tail = b""  # They end with these.
        self._parts: dict[str, list[Curve]] = defaultdict(list)
        self._blocks: list[tuple[int, int, int]] = []  # Each is a first step, a start and a size.
        self._names: list[str] = []
        self._decoder: Any = None

    def read(self) -> tuple[dict[str, Curve], Line | None]:
        """Return each metric's curve, with what was measured at step 0, and the last line."""
        with self._lock:
            self._catch_up()
            for parts in self._parts.values():
                if len(parts) > 1:
                    parts[:] = [Curve(*map(np.concatenate, zip(*parts, strict=True)))]
            curves = {name: parts[0] for name, parts in self._parts.items()}
            return curves, next(parse_metrics(self._tail), None)

    def line(self, step: int) -> Line | None:
        with self._lock:
            self._catch_up()
            number = bisect_right(self._blocks, step, key=lambda block: block[0]) - 1
            data = read_bytes(self._path, *self._blocks[number][1:]) if number >= 0 else b""
        return next((line for line in parse_metrics(data) if line.get("step") == step), None)

    def _catch_up(self) -> None:
        try:
            if read_bytes(self._path, self._size - len(self._tail), len(self._tail)) != self._tail:
                self._forget()
            while data := self._next_block():
                self._add(data)
        except FileNotFoundError:
            self._forget()

    def _next_block(self) -> bytes:
        data = read_bytes(self._path, self._size, _BLOCK_BYTES)
        # The last line may still be on its way. A drive may also leave a long stretch of zeros.
        return data[: data.rfind(b"\n") + 1] or (data if len(data) == _BLOCK_BYTES else b"")

    def _add(self, data: bytes) -> None:
        columns = self._known_columns(data) or self._any_columns(data)
        steps = columns["step"]
        for name, values in columns.items():
            is_there = np.isfinite(values)
            if name in COUNTERS or not is_there.any():
                continue
            if name.startswith(INITIAL):
                initial = Curve(np.zeros(1, np.int32), values[is_there][:1])
                self._parts[name.removeprefix(INITIAL)].insert(0, initial)
            else:
                self._parts[name].append(Curve(steps[is_there].astype(np.int32), values[is_there]))
        if len(steps):
            self._blocks.append((int(steps[0]), self._size, len(data)))
        self._size += len(data)
        self._tail = data[data.rfind(b"\n", 0, -1) + 1 :]

    def _known_columns(self, data: bytes) -> dict[str, Floats] | None:
        """Parsing into a struct is several times faster, but it needs the names beforehand."""
        try:
            lines = self._decoder.decode_lines(data) if self._decoder else []
        except ValueError:
            return None
        if not lines:
            return None
        getters = {name: attrgetter(f"_{number}") for number, name in enumerate(self._names)}
        first, last = map(getters["step"], (lines[0], lines[-1]))
        if last - first + 1 != len(lines):  # A drive has lost some.
            return None
        return {"step": np.arange(first, last + 1)} | {
            name: np.fromiter(map(getter, lines), float, len(lines))
            for name, getter in getters.items()
            if name not in COUNTERS and not name.startswith(INITIAL)
        }

    def _any_columns(self, data: bytes) -> dict[str, Floats]:
        lines = [line for line in parse_metrics(data) if "step" in line]
        names = (name for line in lines for name in line)
        self._names = list(dict.fromkeys(["step", *self._names, *names]))
        fields = [(f"_{number}", float, np.nan) for number in range(len(self._names))]
        rename = {field[0]: name for field, name in zip(fields, self._names, strict=True)}
        try:
            kind = msgspec.defstruct(
                "Line", fields, rename=rename, forbid_unknown_fields=True, gc=False
            )
            self._decoder = msgspec.json.Decoder(kind)
        except ValueError:  # A corpus's name has a character that a field's may not.
            self._decoder = None
        return {name: np.array([line.get(name) for line in lines], float) for name in self._names}
