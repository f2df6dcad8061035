"""A run's samples.jsonl: what its model made of the same few prompts, at some of its steps."""

import msgspec

from corpusmill._base.journal import Journal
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


def samples_of(run: Run) -> Journal[Samples]:
    return Journal(run.samples, Samples)
