"""A run's samples.jsonl: what its model made of the same few prompts, at some of its steps."""

from collections.abc import Iterable

import msgspec

from corpusmill._base.files import read_bytes, whole_lines, write_bytes
from corpusmill._run.folder import Run


class Part(msgspec.Struct, omit_defaults=True):
    """A stretch of a sample. The model was given it, or has written it."""

    text: str
    is_written: bool = False
    original: str | None = None  # A masked model has guessed `text` where this stood.


class Samples(msgspec.Struct):
    """One line of the file."""

    step: int
    samples: list[list[Part]]


def read_samples(run: Run) -> list[Samples]:
    return list(whole_lines(read_bytes(run.samples) if run.samples.exists() else b"", Samples))


def write_samples(run: Run, lines: Iterable[Samples]) -> None:
    write_bytes(run.samples, msgspec.json.Encoder().encode_lines(lines))


def add_samples(run: Run, line: Samples) -> None:
    with run.samples.open("ab") as file:
        file.write(msgspec.json.encode(line) + b"\n")
