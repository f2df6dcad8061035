"""Worker processes, and the messages in their pipes.

They are plain subprocesses: forking is unsafe in a notebook, and multiprocessing's spawn runs a
user's script again unless it has a `__main__` guard.
"""

import gc
import importlib
import os
import struct
import subprocess
import sys
from contextlib import suppress
from typing import IO, Any

import msgspec

from corpusmill._base.machine import worker_environment

Process = subprocess.Popen[bytes]

# Ctrl-C reaches the whole process group. Workers ignore it, and their parent stops them.
_START = (
    "import gc, signal; gc.disable(); signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "import sys; from corpusmill._base.workers import main; main(*sys.argv[1:])"
)
_SIZE = struct.Struct("<Q")


def spawn(module: str, *imports: str) -> Process:
    """Start a worker that imports some modules, and runs the first's `serve(requests, replies)`."""
    path = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _START, module, *imports],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | worker_environment() | {"PYTHONPATH": path},
    )
    if sys.platform == "linux" and process.stdin:
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(process.stdin, fcntl.F_SETPIPE_SZ, 1 << 20)
    return process


def stop(process: Process) -> None:
    process.kill()
    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(OSError):
            pipe.close()
    process.wait()


def send(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe
    data = msgspec.msgpack.encode(message)
    pipe.write(_SIZE.pack(len(data)))
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes] | None, kind: Any) -> Any:
    """Read one message of this type. Raise EOFError if the other side has gone."""
    assert pipe
    head = pipe.read(_SIZE.size)
    if len(head) < _SIZE.size:
        raise EOFError
    (size,) = _SIZE.unpack(head)
    data = pipe.read(size)
    if len(data) < size:
        raise EOFError
    return msgspec.msgpack.decode(data, type=kind)


def collect_rarely() -> None:
    """Turn the collector on, once a worker is set up. It makes many small objects and no cycles."""
    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()


def main(module: str, *imports: str) -> None:
    """Run the module's `serve` until the pipes close, which they do however the parent ends."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a hook prints must not reach the pipe.
    for name in imports:
        importlib.import_module(name)
    try:
        importlib.import_module(module).serve(requests, replies)
    except (EOFError, BrokenPipeError):
        sys.stdout.flush()
        os._exit(0)
