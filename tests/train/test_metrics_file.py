"""metrics.jsonl on a drive that is slow, fails, and uploads every write."""

import errno
import os
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import wait_for
from training import metrics, steps_logged, train

from corpusmill._base.errors import CorpusmillError
from corpusmill._run.folder import Run
from corpusmill._run.metrics import MetricsWriter


@pytest.fixture
def writer():
    Path("run").mkdir()
    writer = MetricsWriter(Run("run"), b"", lambda: None)
    yield writer
    writer.close()


def on_append(monkeypatch, action):
    real = Path.open

    def opened(path, mode="r", *args, **kwargs):
        if (path.name, mode) == ("metrics.jsonl", "ab"):
            action()
        return real(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", opened)


def steps():
    return [line["step"] for line in metrics()]


def test_a_call_that_has_lost_its_run_leaves_the_new_owners_lines():
    def check_owner():
        if steps_logged():
            raise CorpusmillError("Another call has taken over.")

    Path("run").mkdir()
    former = MetricsWriter(Run("run"), b"", check_owner)
    Path("run/metrics.jsonl").write_text('{"step":1}\n{"step":2}\n')
    former.add({"step": 1, "loss": 5.0})
    with pytest.raises(CorpusmillError, match="taken over"):
        former.close()
    assert steps() == [1, 2]


def test_an_hour_into_a_run_the_lines_of_some_seconds_are_one_write(writer, monkeypatch):
    writes, pauses, has_passed = [], [], threading.Semaphore(0)
    on_append(monkeypatch, lambda: writes.append(steps_logged()))
    writer.add({"step": 1})
    wait_for(steps_logged)

    def pause(seconds):
        pauses.append(seconds)
        return not has_passed.acquire(timeout=60)

    later = SimpleNamespace(monotonic=lambda now=time.monotonic: now() + 3600)
    monkeypatch.setattr("corpusmill._run.metrics.time", later)
    monkeypatch.setattr(writer._is_closed, "wait", pause)
    writer.add({"step": 2})
    wait_for(lambda: steps_logged() == 2 and pauses)
    for step in range(3, 101):
        writer.add({"step": step})
    assert steps() == [1, 2]
    has_passed.release(2)
    wait_for(lambda: steps_logged() == 100)  # No further step is needed to bring them out.
    assert (writes, pauses[0]) == ([0, 1, 2], 5)


def test_no_step_waits_for_the_drive(short_corpus, monkeypatch):
    last_step, has_waited = threading.Event(), []
    on_append(monkeypatch, lambda: has_waited.append(last_step.wait(60)))
    train(short_corpus, steps=20, callback=lambda line: line["step"] < 20 or last_step.set())
    assert has_waited in ([True], [True, True])
    assert steps() == list(range(1, 21))


def test_failed_writes_do_not_stop_the_run(short_corpus, monkeypatch):
    failures = []

    def fail():
        failures.append(steps_logged())
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    on_append(monkeypatch, fail)
    train(short_corpus, steps=6)
    assert failures
    assert steps() == list(range(1, 7))


@pytest.mark.parametrize("found", [b"", b'{"step":1}\n{"st', b'{"step":1}\n{"step":2}\n'])
def test_a_file_that_was_lost_torn_or_added_to_gets_each_step_once(writer, found):
    writer.add({"step": 1})
    wait_for(steps_logged)
    Path("run/metrics.jsonl").write_bytes(found)
    writer.add({"step": 2})
    writer.close()
    assert steps() == [1, 2]
