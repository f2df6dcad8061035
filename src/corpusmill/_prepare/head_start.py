"""Workers that import while the parent does. This imports little, so that they can start first."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from corpusmill._base import machine
from corpusmill._base.processes import Process, spawn, stop
from corpusmill._base.units import MB
from corpusmill._read.names import text_size

WORKER = "corpusmill._prepare.worker"
_WORTH_IT = 24 * MB  # of text: more is likely to make two chunks


@contextmanager
def head_start(inputs: object, options: Mapping[str, Any]) -> Iterator[list[Process]]:
    """Two, if there is plainly work for them. Whoever uses one takes it from the list."""
    size = 0
    with suppress(OSError, TypeError, ValueError):
        if (
            not os.path.exists(options["out"])
            and not options.get("ray")
            and int(options.get("workers") or machine.cores()) > 1
        ):
            paths: Any = inputs if isinstance(inputs, list | tuple) else [inputs]
            size = sum(text_size(path, os.path.getsize(path)) for path in map(os.fspath, paths))
    early = [spawn(WORKER), spawn(WORKER)] if size >= _WORTH_IT else []
    try:
        yield early
    finally:
        for process in early:
            stop(process)
            assert process.stdout
            process.stdout.close()
