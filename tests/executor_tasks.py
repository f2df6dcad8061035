"""Functions for the executor's tests, in a module that its workers can import."""

import os
import signal
import time
from pathlib import Path

from corpusmill import CorpusmillError
from corpusmill._base.executor import report_progress


def meet(number):
    """The first task ends only after the second has, so they need two processes."""
    deadline = time.monotonic() + 60
    while number == 0 and not Path("1").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    Path(str(number)).touch()
    report_progress(number)
    return number, os.getpid()


def timed(cost):
    began = time.time()
    time.sleep(0.1)
    return began, time.time()


def fail_at_two(number):
    if number == 2:
        raise CorpusmillError("Two.", add_flags=["--three"])
    return number


class DiesAtTheStart:
    def warm_up(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def __call__(self, number):
        time.sleep(0.1)
        return number
