"""Real processes that start at once, as forks of a server that has imported the large libraries.

Importing torch and transformers takes five seconds. The server imports nothing of corpusmill, so a
fork loads it as a user's process does. It cannot show what those libraries do as they are imported,
such as reading `HF_ENDPOINT`.
"""

import atexit
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

_CONTEXT = multiprocessing.get_context("forkserver")
SERVER_ENVIRONMENT = {}  # `conftest` fills this in, before any test has set a variable.


def _start_server():
    _CONTEXT.set_forkserver_preload(["preloaded"])
    path = os.pathsep.join(entry for entry in sys.path if entry)
    with mock.patch.dict(os.environ, SERVER_ENVIRONMENT | {"PYTHONPATH": path}, clear=True):
        multiprocessing.forkserver.ensure_running()


def in_a_process(function, *args, **kwargs):
    """Start the call in a process that can be killed, with this one's folder and environment."""
    _start_server()
    call = (dict(os.environ), function, args, kwargs)
    process = _CONTEXT.Process(target=_call, args=call, daemon=True)
    process.start()
    return process


def _call(environment, function, args, kwargs):
    os.environ.clear()
    os.environ.update(environment)
    function(*args, **kwargs)


def run_command(arguments, input=None, preexec_fn=None, timeout=None):
    """Do as `subprocess.run` does for `python -m corpusmill`, with its output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = in_a_process(_be_the_command, arguments, input, outputs, preexec_fn)
        process.join(timeout)
        if process.exitcode is None:
            raise subprocess.TimeoutExpired(arguments, timeout)
        said = [path.read_text() for path in outputs]
    return subprocess.CompletedProcess(arguments, process.exitcode, *said)


def _be_the_command(arguments, input, outputs, preexec_fn):
    for number, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    if input is None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    else:
        reader, writer = os.pipe()
        with open(writer, "w") as pipe:
            pipe.write(input)
        os.dup2(reader, 0)
    sys.stdin = sys.__stdin__ = open(0)  # noqa: SIM115
    if preexec_fn:
        preexec_fn()
    sys.argv[1:] = arguments
    atexit._clear()
    try:
        runpy.run_module("corpusmill", run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # A fork would skip them.
