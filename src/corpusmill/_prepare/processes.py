"""Starting and ending worker processes. This imports little, so that they can start first.

They are plain subprocesses: forking is unsafe in a notebook, and multiprocessing's spawn runs a
user's script again unless it has a `__main__` guard.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from corpusmill._base import machine
from corpusmill._base.units import MB

Process = subprocess.Popen[bytes]

# Ctrl-C reaches the whole group, and the parent answers for it.
_START = (
    "import gc, signal; gc.disable(); signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from corpusmill._prepare.worker import main; main()"
)
_WORTH_IT = 32 * MB


def spawn() -> Process:
    path = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _START],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
    )
    if sys.platform == "linux" and process.stdin:
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(process.stdin, fcntl.F_SETPIPE_SZ, 1 << 20)
    return process


def stop(process: Process) -> None:
    process.kill()
    assert process.stdin
    with suppress(OSError):
        process.stdin.close()
    process.wait()


@contextmanager
def head_start(inputs: object, options: Mapping[str, Any]) -> Iterator[list[Process]]:
    """Two workers that import while the parent does, if there is plainly work for them.
    Whoever uses one takes it from the list."""
    size = 0
    with suppress(OSError, TypeError, ValueError):
        if (
            not os.path.exists(options["out"])
            and int(options.get("workers") or machine.cores()) > 1
        ):
            paths: Any = inputs if isinstance(inputs, list | tuple) else [inputs]
            size = sum(os.path.getsize(os.fspath(path)) for path in paths)
    early = [spawn(), spawn()] if size >= _WORTH_IT else []
    try:
        yield early
    finally:
        for process in early:
            stop(process)
            assert process.stdout
            process.stdout.close()
