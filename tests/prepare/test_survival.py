"""Kills, full disks, flaky drives, damage and rivals."""

import builtins
import errno
import io
import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support import (
    chunks_in,
    cli,
    files_in,
    flip_a_byte,
    kill,
    prepare,
    refusal,
    sentences,
    settle,
    start,
    texts_of,
    wait_for,
    write_jsonl,
)

import corpusmill
from corpusmill._prepare.worker import ChunkBuilder
from corpusmill._read.streams import RetryingFile

TEXTS = sentences(4000)
SMALL = {"chunk_size": "8kB"}
FLAGS = ("--chunk-size", "8kB", "--workers", 2, "--json")


def contents(folder):
    return files_in(folder, but=["ledger.json"])  # it holds this copy's file times


@pytest.fixture
def unbroken(bpe, monkeypatch, tmp_path):
    write_jsonl("in.jsonl", TEXTS)
    settle()
    prepare("in.jsonl", bpe, "unbroken", **SMALL)
    monkeypatch.setenv("CORPUSMILL_CACHE", str(tmp_path / "cache-that-knows-nothing"))
    return contents("unbroken")


@pytest.mark.kills
@pytest.mark.parametrize("seed", range(2))
def test_kills_at_random_moments_end_in_the_unbroken_bytes(bpe, unbroken, seed):
    """Twenty-five for each seed, each of a process that is still at work."""
    rng, kills = random.Random(seed), 0
    total = len(chunks_in("unbroken"))
    command = ("prepare", "in.jsonl", "--tokenizer", bpe, "--out", "corpus", *FLAGS)
    while kills < 25:
        process = start(*command)
        before = {path: path.stat().st_mtime_ns for path in chunks_in()}
        if rng.random() < 0.25:
            time.sleep(rng.uniform(0, 0.6))
        else:
            goal = min(total, len(before) + rng.randint(1, 15))
            wait_for(lambda goal=goal: len(chunks_in()) >= goal, lambda p=process: p.poll() is None)
            time.sleep(rng.uniform(0, 0.004))
        kill(process)
        assert process.returncode in (0, -signal.SIGKILL)
        kills += process.returncode != 0
        assert all(path.stat().st_mtime_ns == made for path, made in before.items())
        if len(chunks_in()) == total or kills == 25:
            cli(*command)
            assert contents("corpus") == unbroken
            shutil.rmtree("corpus")


@pytest.mark.medium
@pytest.mark.parametrize("name", ["in.jsonl", "in.csv", "in.txt"])
def test_a_stopped_call_goes_on_inside_a_file(bpe, monkeypatch, name):
    monkeypatch.setattr("corpusmill._read.splitting.BLOCK_SIZE", 20_000)
    monkeypatch.setattr("corpusmill._prepare.assembly._SAVE_COST", 0)
    write_jsonl("in.jsonl", [{"n": 1, "body": text} for text in TEXTS])
    Path("in.csv").write_text("n,body\r\n" + "".join(f'1,"{text}"\r\n' for text in TEXTS))
    Path("in.txt").write_text("\n\n".join(TEXTS))
    settle()
    options, make, jumps = SMALL | {"document_per": "paragraph"}, ChunkBuilder.make, []

    def stop_halfway(*args):
        if len(chunks_in()) == 30:
            raise KeyboardInterrupt
        return make(*args)

    with monkeypatch.context() as patch:
        patch.setattr(ChunkBuilder, "make", stop_halfway)
        with pytest.raises(KeyboardInterrupt):
            prepare(name, bpe, **options)
    assert "is not finished" in refusal(corpusmill.open, "corpus")

    seek = RetryingFile.seek
    monkeypatch.setattr(RetryingFile, "seek", lambda f, to: jumps.append(to) or seek(f, to))
    corpus = prepare(name, bpe, **options)
    assert texts_of(corpus) == TEXTS
    left = corpus.report["chunks"] - 30
    assert corpus.report["reasons"][0].endswith(f"; {left} of {left + 30} chunks to do")
    assert "an earlier call was stopped" in corpus.report["reasons"][0]
    finished = 1 - corpus.report["documents_tokenized"] / len(TEXTS)
    assert jumps[0] / os.path.getsize(name) == pytest.approx(finished, abs=0.06)
    prepare(name, bpe, "fresh", **options)
    assert contents("corpus") == contents("fresh")


def slow_job(bpe):
    Path("slow.py").write_text(
        "import time\ndef text(r):\n    time.sleep(.002)\n    return r['text']"
    )
    write_jsonl("in.jsonl", TEXTS)
    process = start(
        "prepare",
        "in.jsonl",
        "--tokenizer",
        bpe,
        "--out",
        "corpus",
        *FLAGS,
        "--hook",
        "slow.py:text",
    )
    wait_for(lambda: len(chunks_in()) > 2)
    return process, psutil.Process(process.pid).children()


@pytest.mark.medium
def test_workers_do_not_outlive_a_killed_parent(bpe):
    process, workers = slow_job(bpe)
    assert len(workers) == 2
    process.kill()
    process.communicate(timeout=30)  # they hold its stderr for as long as they live
    assert len(chunks_in()) < 20


@pytest.mark.medium
def test_a_killed_worker_is_a_clear_error(bpe):
    process, workers = slow_job(bpe)
    workers[0].kill()
    assert "A worker process ended with status -9" in process.communicate(timeout=60)[1]
    assert process.returncode == 2


@pytest.mark.medium
def test_ctrl_c_ends_quietly(bpe):
    process, _ = slow_job(bpe)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == 130


@pytest.mark.medium
def test_two_calls_at_once(bpe, unbroken):
    command = ("prepare", "in.jsonl", "--tokenizer", bpe, "--out", "corpus", *FLAGS)
    for process in [start(*command), start(*command)]:
        out, err = process.communicate(timeout=120)
        assert process.returncode == 0, err
        assert json.loads(out)["documents"] == len(TEXTS)
    assert contents("corpus") == unbroken


@pytest.fixture
def drive(monkeypatch):
    """Files that fail as the test asks: `drive.fault(operation, size)` runs before each."""
    drive, real = SimpleNamespace(fault=lambda operation, size: None), io.open

    class Faulty(io.FileIO):
        def read(self, size=-1):
            drive.fault("read", size)
            return super().read(size)

        def write(self, data):
            drive.fault("write", len(data))
            return super().write(data)

    def open_(path, mode="r", *args, **kwargs):
        is_ours = mode in ("rb", "wb") and os.path.abspath(str(path)).startswith(os.getcwd())
        return Faulty(path, mode) if is_ours else real(path, mode, *args, **kwargs)

    monkeypatch.setattr(io, "open", open_)
    monkeypatch.setattr(builtins, "open", open_)
    monkeypatch.setattr("corpusmill._base.files._PAUSES", (0,) * 8)
    return drive


@pytest.mark.medium
@pytest.mark.parametrize("share", [0.1, 0.5, 0.97])
def test_a_full_disk_is_a_clear_error_and_loses_nothing(bpe, unbroken, drive, share):
    def fault(operation, size):
        used = sum(p.stat().st_size for p in Path("corpus").rglob("*") if p.is_file())
        if operation == "write" and used + size > share * sum(map(len, unbroken.values())):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    drive.fault = fault
    assert "No space left on device" in refusal(prepare, "in.jsonl", bpe, **SMALL)
    drive.fault = lambda operation, size: None
    assert prepare("in.jsonl", bpe, **SMALL).report["documents_tokenized"] < len(TEXTS) * (
        1.05 - share
    )
    assert contents("corpus") == unbroken


@pytest.mark.medium
def test_a_write_that_the_system_refuses_in_a_worker(bpe, unbroken):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))

    command = ("prepare", "in.jsonl", "--tokenizer", bpe, "--out", "corpus", *FLAGS)
    assert "File too large" in cli(*command, preexec_fn=limit, status=2).stderr
    cli(*command)
    assert contents("corpus") == unbroken


@pytest.mark.medium
def test_a_disk_that_will_not_hold_the_result_is_noticed_at_once(bpe, monkeypatch, capsys):
    monkeypatch.setattr("corpusmill._read.splitting.BLOCK_SIZE", 8000)
    counts = []
    usage = SimpleNamespace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: counts.append(len(chunks_in())) or usage)
    prepare(write_jsonl("in.jsonl", sentences(30000)), bpe, chunk_size="1MB")
    assert "its disk has 1 kB free" in capsys.readouterr().err
    assert counts == [1]


def test_reads_that_fail_at_random(bpe, unbroken, drive, monkeypatch):
    monkeypatch.setattr("corpusmill._read.splitting.BLOCK_SIZE", 5000)
    rng, failures = random.Random(0), []

    def fault(operation, size):
        if operation == "read" and rng.random() < 0.3:
            failures.append(size)
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    drive.fault = fault
    assert texts_of(prepare("in.jsonl", bpe, **SMALL)) == TEXTS
    drive.fault = lambda operation, size: None
    assert len(failures) > 50
    assert contents("corpus") == unbroken


def test_reads_that_always_fail(bpe, drive):
    def fault(operation, size):
        if operation == "read":
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    write_jsonl("in.jsonl", ["a"])
    drive.fault = fault
    assert refusal(prepare, "in.jsonl", bpe).startswith("in.jsonl: Input/output error")


def test_it_needs_no_links_locks_or_memory_maps(bpe, unbroken, monkeypatch, forbid_tokenizing):
    def refuse(*args, **kwargs):
        raise OSError(errno.EOPNOTSUPP, "not supported")

    for name in ("os.link", "os.symlink", "fcntl.flock", "fcntl.lockf", "mmap.mmap"):
        monkeypatch.setattr(name, refuse)
    prepare("in.jsonl", bpe, **SMALL)
    forbid_tokenizing()
    copy = prepare("in.jsonl", bpe, "copy", **SMALL)
    assert contents("copy") == unbroken
    assert copy.rows(64)[3]["attention_mask"].all()


DAMAGE = {
    "altered": flip_a_byte,
    "altered at the end": lambda path: flip_a_byte(path, -60),
    "truncated": lambda path: os.truncate(path, 500),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": os.remove,
    "swapped": lambda path: shutil.copy(chunks_in()[0], path),
}


@pytest.mark.medium
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_chunk_is_never_served_and_is_redone(bpe, unbroken, damage):
    prepare("in.jsonl", bpe, **SMALL)
    settle()
    DAMAGE[damage](victim := chunks_in()[7])
    assert victim.name in refusal(list, corpusmill.open("corpus"))
    report = prepare("in.jsonl", bpe, **SMALL).report
    assert report["reasons"][0].startswith("1 chunk missing or damaged; 1 of ")
    assert contents("corpus") == unbroken


def test_a_file_that_grows_while_it_is_read(bpe, monkeypatch):
    make = ChunkBuilder.make

    def append(*args):
        if not chunks_in():
            write_jsonl("in.jsonl", ["late"], "a")
        return make(*args)

    monkeypatch.setattr(ChunkBuilder, "make", append)
    write_jsonl("in.jsonl", TEXTS[:500])
    assert "changed while it was being read" in refusal(prepare, "in.jsonl", bpe, **SMALL)
    assert texts_of(prepare("in.jsonl", bpe, **SMALL))[-1] == "late"


def test_a_newer_format_is_refused(bpe):
    prepare(write_jsonl("in.jsonl", ["a"]), bpe)
    Path("corpus/manifest.json").write_text('{"format": 2}')
    assert "Upgrade corpusmill" in refusal(corpusmill.open, "corpus")
    assert "Upgrade corpusmill" in refusal(prepare, "in.jsonl", bpe)


def test_too_little_memory_is_refused_with_the_minimum(bpe, capsys):
    write_jsonl("in.jsonl", TEXTS)
    least = (
        refusal(prepare, "in.jsonl", bpe, memory="100MB", **SMALL)
        .split("at least ")[1]
        .split(",")[0]
    )
    assert len(prepare("in.jsonl", bpe, memory=least, workers=8, quiet=False, **SMALL)) == len(
        TEXTS
    )
    assert "Using 1 worker, not 8, to fit --memory" in capsys.readouterr().err
