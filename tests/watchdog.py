"""A pytest plugin that watches the processes and servers that each test starts.

A test that fails or runs out of time has its processes killed. A quick test fails if it starts any.
"""

import multiprocessing.process
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

# These hold what has been started in the current phase of a test: its setup, call or teardown.
_processes: list[psutil.Process] = []
_sessions: list[psutil.Process] = []
_not_quick: list[str] = []
_LIMIT = pytest.StashKey()


def pytest_configure(config):
    # A shell starts a background job with SIGINT ignored, and every child would inherit that.
    # A handler is not inherited, so with one the children hear Ctrl-C as a user's command does.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)

    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)

    def after(kind, name, note):
        real = getattr(kind, name)

        def noting(self, *args, **kwargs):
            real(self, *args, **kwargs)
            with suppress(psutil.NoSuchProcess):
                note(self, **kwargs)

        patch.setattr(kind, name, noting)

    after(subprocess.Popen, "__init__", _note_command)
    after(multiprocessing.process.BaseProcess, "start", _note_fork)
    after(socket.socket, "listen", lambda _: _not_quick.append("a server"))


def _note_command(popen, start_new_session=False, **_):
    # Only Python counts, because libraries run small tools such as uname when they are imported.
    if isinstance(popen.args, list | tuple) and popen.args[0] == sys.executable:
        _not_quick.append("a process")
    _processes.append(process := psutil.Process(popen.pid))
    if start_new_session:
        _sessions.append(process)


def _note_fork(process):
    _not_quick.append("a process")
    _processes.append(psutil.Process(process.pid))


def _kill_all():
    """psutil knows a process by its start time too, so an id that was used again is left alone."""
    family = list(_processes)
    for process in _processes:
        with suppress(psutil.Error):
            family += process.children(recursive=True)
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    # A worker whose parent has died is nobody's child, but it is still in the parent's group.
    for leader in _sessions:
        if leader.is_running() or not psutil.pid_exists(leader.pid):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(leader.pid, signal.SIGKILL)


def _watch(item):
    for started in (_processes, _sessions, _not_quick):
        started.clear()
    try:
        result = yield
        if _not_quick and item.get_closest_marker("quick"):
            pytest.fail(f"This test starts {_not_quick[0]}. Mark it `medium`.", pytrace=False)
    except pytest.skip.Exception:
        raise
    except BaseException:
        _kill_all()
        raise
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    return (yield from _watch(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from _watch(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    # pytest-timeout stops its timer when a test fails, but the teardown needs a limit too.
    if _LIMIT in item.stash and not signal.getitimer(signal.ITIMER_REAL)[0]:
        item.config.hook.pytest_timeout_set_timer(item=item, settings=item.stash[_LIMIT])
    return (yield from _watch(item))


@pytest.hookimpl(wrapper=True)
def pytest_timeout_set_timer(item, settings):
    """Kills come before the timeout's exception, or `with Popen(...)` would wait for good."""
    result = yield
    if callable(fail := signal.getsignal(signal.SIGALRM)):

        def kill_and_fail(*args):
            _kill_all()
            fail(*args)

        signal.signal(signal.SIGALRM, kill_and_fail)
        item.stash[_LIMIT] = settings
    return result
