"""A run on Google Drive, which keeps what is deleted, and on Windows, where scanners hold files."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from training import checkpoints, train

from corpusmill._base import files, heartbeat
from corpusmill._base.console import Console


def test_a_checkpoint_is_emptied_before_it_is_deleted(little, monkeypatch):
    real, binned = os.unlink, []

    def move_to_the_bin(path, *, dir_fd=None):
        if str(path).endswith(".bin"):
            binned.append(os.stat(path, dir_fd=dir_fd).st_size)
        real(path, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", move_to_the_bin)
    train(little, steps=6, checkpoint_every=1)
    assert binned
    assert not any(binned)


def test_a_heartbeat_writes_seldom_unless_another_call_knocks(monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.001)
    path, looks = Path("heartbeat.json"), []

    def after_some_looks():
        count = len(looks)
        while len(looks) < count + 5:
            time.sleep(0.001)
        return path.read_bytes()

    with heartbeat.Heartbeat(path, "the run", Console(), looks.append):
        first = path.read_bytes()
        assert after_some_looks() == first
        path.with_suffix(".knock").touch()
        assert after_some_looks() != first


@pytest.mark.parametrize("is_held_for_good", [False, True])
def test_a_checkpoint_outlives_a_rename_that_is_refused(little, monkeypatch, is_held_for_good):
    real, refused = Path.replace, set()

    def replace(source, target):
        if source not in refused or (is_held_for_good and "step-" in source.name):
            refused.add(source)
            raise PermissionError(13, "Access is denied")
        return real(source, target)

    monkeypatch.setattr(files, "_PAUSES", (0,))
    monkeypatch.setattr(Path, "replace", replace)
    assert train(little, steps=2, checkpoint_every=1)["status"] == "finished"
    assert any("step-" in path.name for path in refused)
    assert (checkpoints()[-1] / "state.bin").exists()
    assert checkpoints()[-1].name == "step-00000002"


def test_a_file_that_was_just_changed_has_no_stamp_where_ctime_is_its_creation():
    now = time.time()
    old = {"st_ctime": now - 99.5, "st_ctime_ns": int(now - 99) * 10**9}
    assert not files.has_reliable_stamp(SimpleNamespace(**old, st_mtime=now))
    assert files.has_reliable_stamp(SimpleNamespace(**old, st_mtime=now - 9))
