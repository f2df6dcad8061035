"""Starting workers before the caller imports NumPy, so that all processes import side by side.

This module must itself import little.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from corpusmill._base import machine
from corpusmill._base.units import MB
from corpusmill._base.workers import Process, spawn, stop
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.formats import text_size

WORKER = "corpusmill._prepare.worker"
_WORTH_IT = 24 * MB  # More text than this is likely to make two chunks.


@contextmanager
def head_start(inputs: object, job: JobSettings) -> Iterator[list[Process]]:
    """Yield two workers if there is plainly work for them, and stop those that stay in the list."""
    size = 0
    is_new = job.out is not None and not os.path.exists(job.out)
    if is_new and not job.ray and (job.workers or machine.cores()) > 1:
        with suppress(OSError, TypeError, ValueError):  # The inputs need not be files.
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
