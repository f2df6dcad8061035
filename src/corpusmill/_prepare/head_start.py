"""Starting workers before the caller imports NumPy, so that all processes import side by side.

This module must itself import little.
"""

import os
from contextlib import AbstractContextManager, suppress
from typing import Any

from corpusmill._base import machine
from corpusmill._base.executor import Executor
from corpusmill._base.units import MB
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.formats import text_size

WORKER = "corpusmill._prepare.worker"
_WORTH_IT = 24 * MB  # More text than this is likely to make two chunks.


def head_start(
    inputs: object, job: JobSettings, executor: Executor
) -> AbstractContextManager[None]:
    """Start two workers if there is plainly work for them."""
    size = 0
    is_new = job.out is not None and not os.path.exists(job.out)
    if is_new and (job.workers or machine.cores()) > 1:
        with suppress(OSError, TypeError, ValueError):  # The inputs need not be files.
            paths: Any = inputs if isinstance(inputs, list | tuple) else [inputs]
            size = sum(text_size(path, os.path.getsize(path)) for path in map(os.fspath, paths))
    return executor.head_start(2 if size >= _WORTH_IT else 0, WORKER)
