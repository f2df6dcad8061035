"""A run on Google Drive, which keeps what is deleted, and on Windows, where scanners hold files."""

import os
import time
from pathlib import Path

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


def test_a_rename_that_windows_refuses_at_first_is_tried_again(little, monkeypatch):
    real, refused = Path.replace, set()

    def replace(source, target):
        if source not in refused:
            refused.add(source)
            raise PermissionError(13, "Access is denied")
        return real(source, target)

    monkeypatch.setattr(files, "platform", type("Windows", (), {"system": lambda: "Windows"}))
    monkeypatch.setattr(files.platform, "node", lambda: "pc", raising=False)
    monkeypatch.setattr(files, "_PAUSES", (0,))
    monkeypatch.setattr(Path, "replace", replace)
    assert train(little, steps=2, checkpoint_every=1)["status"] == "finished"
    assert any("step-" in path.name for path in refused)
    assert checkpoints()[-1].name == "step-00000002"
