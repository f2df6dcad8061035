"""metrics.jsonl: a line for each step, each step once."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from corpusmill._base.errors import require
from corpusmill._base.files import read_bytes, write_bytes
from corpusmill._train.run import Run

Line = dict[str, Any]


def parse(data: bytes) -> Iterator[Line]:
    """Without a line that a kill tore."""
    for text in data.splitlines():
        with suppress(ValueError):
            yield msgspec.json.decode(text, type=Line)


def read_metrics(run: Run) -> Iterator[Line]:
    return parse(read_bytes(run.metrics) if run.metrics.exists() else b"")


class Metrics:
    """Checkpoints hold the lines too, so the file is only a copy, and never a reason to stop."""

    def __init__(self, run: Run, earlier: bytes, tensorboard: bool) -> None:
        self._run, self.data = run, bytearray(earlier)
        self._is_behind = False
        write_bytes(run.metrics, earlier)
        self._board = None
        if tensorboard:
            module = require("torch.utils.tensorboard", "tensorboard", "--tensorboard")
            first = earlier.count(b"\n") + 1
            self._board = module.SummaryWriter(run.path / "tensorboard", purge_step=first)

    def add(self, line: Line) -> None:
        self.data += (text := msgspec.json.encode(line) + b"\n")
        try:
            if self._is_behind:
                self._catch_up()
            else:
                self._append(text)
        except OSError:
            self._is_behind = True
        if self._board:
            for name in line.keys() - {"step"}:
                self._board.add_scalar(name, line[name], line["step"])

    def _append(self, text: bytes) -> None:
        # Closed each time: a mounted drive uploads a file only when it is closed.
        with self._run.metrics.open("ab") as file:
            file.write(text)

    def _catch_up(self) -> None:
        write_bytes(self._run.metrics, bytes(self.data))
        self._is_behind = False

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._is_behind:
            self._catch_up()
