"""metrics.jsonl: a line for each step, each step once."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from corpusmill._base.errors import require
from corpusmill._base.files import replacing, retrying
from corpusmill._train.run import Run

Line = dict[str, Any]


def read_metrics(run: Run) -> Iterator[Line]:
    """Without a line that a kill tore, or one that comes twice."""
    last = 0
    with suppress(FileNotFoundError), retrying(lambda: run.metrics.open("rb")) as file:
        for text in file:
            with suppress(ValueError, KeyError, TypeError):
                if (line := msgspec.json.decode(text))["step"] > last:
                    last = line["step"]
                    yield line


class Metrics:
    def __init__(self, run: Run, done: int, tensorboard: bool) -> None:
        """Steps after `done` are about to be trained again, so their lines go."""
        self._run = run
        with replacing(run.metrics) as pending:
            for line in read_metrics(run):
                if line["step"] <= done:
                    pending.file.write(msgspec.json.encode(line) + b"\n")
        self._board = None
        if tensorboard:
            module = require("torch.utils.tensorboard", "tensorboard", "--tensorboard")
            self._board = module.SummaryWriter(run.path / "tensorboard", purge_step=done + 1)

    def add(self, line: Line) -> None:
        # Closed each time: a mounted drive uploads a file only when it is closed.
        with self._run.metrics.open("ab") as file:
            file.write(msgspec.json.encode(line) + b"\n")
        for name in line.keys() - {"step"} if self._board else ():
            self._board.add_scalar(name, line[name], line["step"])  # type: ignore[union-attr]

    def close(self) -> None:
        if self._board:
            self._board.close()
