"""torch's process groups, from their making to the end of the process."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_groups: dict[tuple[str, float, str], Any] = {}


def group_for(backend: str, timeout: float, purpose: str) -> Any:
    """Groups last as long as the process: torch cannot reliably set them up a second time."""
    if (key := (backend, timeout, purpose)) not in _groups:
        if not _groups:
            atexit.register(_end_groups)
        with without_greetings():
            _groups[key] = dist.new_group(backend=backend, timeout=timedelta(seconds=timeout))
    return _groups[key]


@contextmanager
def without_greetings() -> Iterator[None]:
    """In torch 2.10 gloo tells of each connection on stdout, which belongs to --json."""
    sys.stdout.flush()
    with open(os.dup(1), "wb") as stdout, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)


def _end_groups() -> None:
    """A group's threads end with its last reference. One that is still freeing the last message
    when Python shuts down aborts the process, and torchrun takes the finished job for failed."""
    while _groups:
        group = _groups.popitem()[1]
        with suppress(ValueError):  # the script has ended all groups itself
            dist.destroy_process_group(group)
