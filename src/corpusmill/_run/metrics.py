"""A run's metrics: metrics.jsonl, which has one line for each step.

A line has the `STANDARD_NAMES`, and whatever the objective and the evaluators add. Those others
are called extra metrics here, and everything that shows a run shows them under `title_of`.

Steps count from 1, so the scores of step 0 stand in the first line, with `initial_` before their
names. A slash in a name sets off the corpus that it was measured on, as in `val_loss/books`.
`tokens` counts from the run's start, and `time` in seconds since 1970. A step that fp16 has skipped
has no `grad_norm`.
"""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import read_bytes, write_bytes
from corpusmill._base.journal import Journal, whole_lines
from corpusmill._run import migrations
from corpusmill._run.folder import Run
from corpusmill._run.recipe import Recipe

Line = dict[str, Any]
Series = list[tuple[int, float]]  # Each point is a step and a value.

COUNTERS = ("step", "time")  # `time` is when the step ended, in seconds since 1970.
STANDARD_NAMES = (*COUNTERS, "loss", "lr", "tokens", "tokens_per_second", "grad_norm", "val_loss")
INITIAL = "initial_"
_LONGEST_LINE = 1 << 20
# Writes lie this share of the call's time apart, so that its first steps show at once.
_PAUSE_SHARE, _LONGEST_PAUSE = 0.05, 5.0


def parse_metrics(data: bytes) -> Iterator[Line]:
    """Yield the lines, leaving out one that a kill has torn."""
    return whole_lines(data, Line)


def read_metrics(run: Run) -> list[Line]:
    return Journal(run.metrics, Line).read()


def lines_up_to(lines: Iterable[Line], step: int) -> list[Line]:
    """Return the lines that describe the model of this step. Step 0 is measured in the first."""
    if step:
        return [line for line in lines if line["step"] <= step]
    first = next(iter(lines), {})
    scores = {name: first[name] for name in first if name.startswith(INITIAL)}
    return [
        {"step": 0, "tokens": 0, "tokens_per_second": 0}
        | {n.removeprefix(INITIAL): x for n, x in scores.items()}
        | scores
    ]


def is_extra(name: str) -> bool:
    return name not in STANDARD_NAMES


def title_of(name: str) -> str:
    """Spell out a metric's name: `val_bits_per_byte` becomes "validation bits per byte"."""
    if name == "loss":
        return "training loss"
    name, _, corpus = name.partition("/")
    title = re.sub(r"\bval\b", "validation", name.replace("_", " "))
    return f"{title} on {corpus}" if corpus else title


def last_lines(lines: Iterable[Line]) -> dict[str, Line]:
    """Map each name to the last line that has it."""
    return {name: line for line in lines for name in line}


def tokens_trained(last: Line, recipe: Recipe) -> int:
    """Count the tokens up to a line."""
    step, data = last.get("step", 0), recipe.data
    guess = migrations.tokens_unless_logged(step, data.batch_size, data.seq_len)
    return int(last.get("tokens", guess))


def count_skipped(lines: Iterable[Line]) -> int:
    """Count the steps that changed no weight, because their gradient overflowed in fp16."""
    return sum("grad_norm" not in line for line in lines)


def seconds_trained(lines: Iterable[Line], recipe: Recipe) -> float:
    """Add up the time of the steps themselves."""
    seconds, before = 0.0, 0
    for line in lines:
        tokens = tokens_trained(line, recipe)
        seconds += (tokens - before) / max(line["tokens_per_second"], 0.1)
        before = tokens
    return seconds


def collect_series(lines: Iterable[Line]) -> dict[str, Series]:
    """Return the points of the two losses and of the extra metrics, where they are finite."""
    series: dict[str, Series] = defaultdict(list)
    for line in lines:
        for name, value in line.items():
            if value is None:
                continue
            if name.startswith(INITIAL):
                series[name.removeprefix(INITIAL)].insert(0, (0, value))
            elif name in ("loss", "val_loss") or is_extra(name):
                series[name].append((line["step"], value))
    return dict(series)


class MetricsWriter:
    """Appends to metrics.jsonl. Checkpoints hold the lines too, so a failed write stops nothing.

    A mounted drive uploads the whole file after each write. So a thread writes every few seconds,
    and no step waits for it.
    """

    def __init__(self, run: Run, earlier: bytes, check_owner: Callable[[], None]) -> None:
        """`earlier` holds the lines up to the restored step. They replace what the file has.

        `check_owner` raises if another call has taken the run over.
        """
        self._run, self._check_owner = run, check_owner
        self.data = bytearray(earlier)
        self._written: int | None = None  # The file holds so many bytes of `data`, if it is known.
        self._lock = threading.Lock()
        self._has_news, self._is_closed = threading.Event(), threading.Event()
        self._keep_scores_of_stop()
        self._write()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def add(self, line: Line) -> None:
        self.data += msgspec.json.encode(line) + b"\n"
        self._has_news.set()

    def amend(self, scores: Line) -> None:
        """Add scores to the last line."""
        with self._lock:
            self._replace_last_line(self._last_line() | scores)
            self._written = None

    def _last_line(self) -> Line:
        return msgspec.json.decode(self.data[self._start_of_last_line() :], type=Line)

    def _replace_last_line(self, line: Line) -> None:
        self.data[self._start_of_last_line() :] = msgspec.json.encode(line) + b"\n"

    def _start_of_last_line(self) -> int:
        return self.data.rfind(b"\n", 0, -1) + 1

    def _keep_scores_of_stop(self) -> None:
        """A stopping run saves first and measures then, so only the file has those scores."""
        if not self.data or not self._run.metrics.exists():
            return
        saved = self._last_line()
        in_file = read_bytes(self._run.metrics, self._start_of_last_line(), _LONGEST_LINE)
        line = next(parse_metrics(in_file), {})
        if saved.items() < line.items():
            self._replace_last_line(line)

    def close(self) -> None:
        self._is_closed.set()
        self._has_news.set()
        self._thread.join()
        self._write()

    def _keep_writing(self) -> None:
        began = time.monotonic()
        while self._has_news.wait() and not self._is_closed.is_set():
            self._has_news.clear()
            with suppress(OSError, CorpusmillError):  # The loop learns of a rival by itself.
                self._write()
            pause = min(_LONGEST_PAUSE, _PAUSE_SHARE * (time.monotonic() - began))
            if self._is_closed.wait(pause):
                return

    def _write(self) -> None:
        """Append the new lines. A file that is not as it was left is written anew."""
        with self._lock:
            written, size = self._written, len(self.data)
            if written == size:
                return
            self._written = None
            if written is None or not self._append(self.data[written:size], written):
                self._check_owner()
                write_bytes(self._run.metrics, bytes(self.data[:size]))
            self._written = size

    def _append(self, lines: bytearray, start: int) -> bool:
        with suppress(OSError), self._run.metrics.open("ab") as file:
            if file.tell() == start:
                file.write(lines)
                file.close()  # A drive reports its errors only now.
                return True
        return False
