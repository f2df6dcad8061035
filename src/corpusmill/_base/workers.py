"""Worker processes, and the messages in their pipes.

They are plain subprocesses: forking is unsafe in a notebook, and multiprocessing's spawn runs a
user's script again unless it has a `__main__` guard.
"""

import gc
import importlib
import os
import pickle
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, Generic, TypeVar

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.machine import worker_environment

Process = subprocess.Popen[bytes]
A = TypeVar("A")
R = TypeVar("R")

# Ctrl-C reaches the whole process group. Workers ignore it, and their parent stops them.
_START = (
    "import gc, signal; gc.disable(); signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "import sys; from corpusmill._base.workers import main; main(sys.argv[1])"
)
_SIZE = struct.Struct("<Q")


def spawn(module: str) -> Process:
    """Start a worker that runs the module's `serve(requests, replies)`."""
    path = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _START, module],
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
    assert process.stdin
    with suppress(OSError):
        process.stdin.close()
    process.wait()


def death_message(process: Process) -> str:
    return (
        f"A worker process ended with status {process.wait()}; the system may have run out of "
        "memory. Finished work is kept. Run the same command again"
    )


def send(pipe: IO[bytes], message: object) -> None:
    data = msgspec.msgpack.encode(message)
    pipe.write(_SIZE.pack(len(data)))
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes], kind: Any) -> Any:
    """Read one message of this type. Raise EOFError if the other side has gone."""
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


class SharedWork(Generic[A, R]):
    """A function that `threads` threads can call at once, without waiting for Python's lock.

    With `runs_here`, the first thread runs it in this process. Each other gets a worker with a
    pickled copy, which never leaves their pipe.
    """

    def __init__(self, function: Callable[[A], R], threads: int, runs_here: bool = True) -> None:
        self._function = function
        self._processes = [spawn(__name__) for _ in range(threads - runs_here)]
        self._pickled = pickle.dumps(function) if self._processes else b""
        self._unclaimed: list[Process | None] = [*self._processes]
        if runs_here:
            self._unclaimed.append(None)
        self._thread = threading.local()

    def __call__(self, argument: A) -> R:
        messages = [pickle.dumps(argument)]
        if not hasattr(self._thread, "process"):
            self._thread.process = self._unclaimed.pop()
            messages.insert(0, self._pickled)
        if (process := self._thread.process) is None:
            return self._function(argument)
        try:
            for message in messages:
                send(process.stdin, message)
            reply: R | CorpusmillError = pickle.loads(receive(process.stdout, bytes))
        except (EOFError, BrokenPipeError):
            raise CorpusmillError(f"{death_message(process)}.") from None
        if isinstance(reply, CorpusmillError):
            raise reply
        return reply

    def close(self) -> None:
        for process in self._processes:
            stop(process)
            assert process.stdout
            process.stdout.close()


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Run a worker of a `SharedWork`."""
    function = pickle.loads(receive(requests, bytes))
    collect_rarely()
    while True:
        try:
            reply = function(pickle.loads(receive(requests, bytes)))
        except CorpusmillError as error:
            reply = error
        send(replies, pickle.dumps(reply))


def main(module: str) -> None:
    """Run the module's `serve` until the pipes close, which they do however the parent ends."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a hook prints must not reach the pipe.
    try:
        importlib.import_module(module).serve(requests, replies)
    except (EOFError, BrokenPipeError):
        sys.stdout.flush()
        os._exit(0)
