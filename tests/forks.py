"""Real processes that start at once, as forks of a server that has imported the large libraries.

Importing torch and transformers takes five seconds. The server imports nothing of corpusmill, so a
fork loads it as a user's process does. The Hub's library reads its variables as it is imported, so
each setting of those has a server of its own.
"""

import atexit
import functools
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


@functools.cache
def _server_with(hub_variables):
    server = multiprocessing.forkserver.ForkServer()
    server.set_forkserver_preload(["preloaded"])
    path = os.pathsep.join(entry for entry in sys.path if entry)
    variables = SERVER_ENVIRONMENT | dict(hub_variables) | {"PYTHONPATH": path}
    with mock.patch.dict(os.environ, variables, clear=True):
        server.ensure_running()
    return server


def in_a_process(function, *args, **kwargs):
    """Start the call in a process that can be killed, with this one's folder and environment."""
    return _fork(os.environ, function, args, kwargs)


def _fork(environment, function, args, kwargs):
    # HF_TOKEN is read only when it is needed.
    names = sorted(name for name in environment if name.startswith("HF_") and name != "HF_TOKEN")
    server = _server_with(tuple((name, environment[name]) for name in names))
    call = (dict(environment), function, args, kwargs)
    process = _CONTEXT.Process(target=_call, args=call, daemon=True)
    connect = server.connect_to_new_process
    with mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", connect):
        process.start()
    return process


def _call(environment, function, args, kwargs):
    os.environ.clear()
    os.environ.update(environment)
    function(*args, **kwargs)


def run_command(arguments, input=None, env=None, preexec_fn=None, timeout=None):
    """Do as `subprocess.run` does for `python -m corpusmill`, with its output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        call = (arguments, input, outputs, preexec_fn)
        process = _fork(env or os.environ, _be_the_command, call, {})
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
