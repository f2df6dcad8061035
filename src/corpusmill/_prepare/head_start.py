"""Workers that import while the parent does. This imports little, so that they can start first."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from corpusmill._base import machine
from corpusmill._base.processes import Process, spawn, stop
from corpusmill._base.units import MB

WORKER = "corpusmill._prepare.worker"
_WORTH_IT = 32 * MB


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
            size = sum(os.path.getsize(os.fspath(path)) for path in paths)
    early = [spawn(WORKER), spawn(WORKER)] if size >= _WORTH_IT else []
    try:
        yield early
    finally:
        for process in early:
            stop(process)
            assert process.stdout
            process.stdout.close()
