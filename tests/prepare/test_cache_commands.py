"""`corpusmill cache list`, `verify` and `prune`."""

import json
import os
import time
from pathlib import Path

import pytest
from support import chunks_in, cli, files_in, flip_a_byte, prepare, sentences, texts_of, write_jsonl

import corpusmill
from corpusmill._base.files import temporary_name
from corpusmill._base.ownership import RUN_MARKER
from corpusmill._store.folder import CorpusFolder, Pin

pytestmark = pytest.mark.medium


def cache(*args, **kwargs):
    return json.loads(cli("cache", *args, "--json", **kwargs).stdout)


def cached(name, bpe, monkeypatch, days_ago=0):
    """Prepare a corpus in the cache, as if that had been done some days ago."""
    with monkeypatch.context() as patch:
        then = time.time() - days_ago * 86400
        patch.setattr("corpusmill._store.inventory.time", type("Clock", (), {"time": lambda: then}))
        return prepare(write_jsonl(f"{name}.jsonl", sentences(50, name)), bpe, None).path


def test_list_shows_inputs_tokenizer_size_and_last_use(bpe, monkeypatch):
    old = cached("old", bpe, monkeypatch, days_ago=40)
    prepare(write_jsonl("new.jsonl", ["a"]), bpe)
    new, listed = cache("list")["corpora"]
    assert new["inputs"] == [os.path.abspath("new.jsonl")]
    assert (listed["path"], listed["tokenizer"]) == (str(old), str(bpe))
    assert listed["size"] == sum(map(len, files_in(old).values()))
    assert listed["last_used"][:10] == time.strftime("%F", time.localtime(time.time() - 40 * 86400))
    assert "  inputs     old.jsonl" in cli("cache", "list").stdout


def test_verify_finds_rot_that_file_times_do_not_show(bpe):
    texts = sentences(300)
    prepare(write_jsonl("in.jsonl", texts), bpe, chunk_size="8kB")
    assert cache("verify")["ok"]
    victim = chunks_in()[1]
    flip_a_byte(victim)
    options = {"chunk_size": "8kB", "trust_sizes": True}
    assert prepare("in.jsonl", bpe, **options).report["up_to_date"]
    [problem] = cache("verify", "corpus", status=2)["corpora"][0]["problems"]
    assert victim.name in problem
    assert texts_of(prepare("in.jsonl", bpe, **options)) == texts


def test_prune_deletes_old_versions_and_nothing_else(bpe, wordpiece):
    prepare(write_jsonl("in.jsonl", ["old"]), wordpiece).rows(8, "mlm")
    current = prepare(write_jsonl("in.jsonl", ["new"]), bpe)
    users_files = [Path("corpus/notes.txt"), chunks_in()[0].with_name("mine.chunk")]
    for path in users_files:
        path.write_text("mine")
    before = files_in("corpus")
    planned = cache("prune", "--dry-run")
    assert files_in("corpus") == before
    assert cache("prune")["freed"] == planned["freed"] > 0
    assert planned["freed"] == sum(map(len, before.values())) - sum(
        map(len, files_in("corpus").values())
    )
    assert all(path.exists() for path in users_files)
    assert [len(os.listdir(f"corpus/{part}")) for part in ("versions", "tokenizers")] == [1, 1]
    assert texts_of(corpusmill.open("corpus")) == texts_of(current) == ["new"]

    cache("prune", "corpus", "--max-size", 0)
    assert set(files_in("corpus")) == {
        path.relative_to("corpus").as_posix() for path in users_files
    }


def test_prune_by_age_and_by_size(bpe, monkeypatch):
    paths = [cached(name, bpe, monkeypatch, days) for name, days in (("a", 50), ("b", 9), ("c", 1))]
    with_out = prepare("a.jsonl", bpe).path
    cache("prune", "--older-than", "30d")
    assert [path.exists() for path in paths] == [False, True, True]
    cache("prune", "--max-size", sum(map(len, files_in(paths[2]).values())) + 100)
    assert [path.exists() for path in paths] == [False, False, True]
    assert "--out" in cache("prune", "--older-than", "0s")["kept"][0]["why"]
    assert len(corpusmill.open(with_out)) == 50


def test_prune_keeps_what_a_run_uses(bpe):
    old = prepare(write_jsonl("in.jsonl", ["old"]), bpe)
    marker = write_jsonl(f"run/{RUN_MARKER}", [])
    CorpusFolder("corpus").pin("0" * 32, Pin(os.path.abspath("run"), old.fingerprint))
    prepare(write_jsonl("in.jsonl", ["new"]), bpe)
    assert "uses it" in cache("prune", "corpus", "--max-size", 0)["kept"][0]["why"]
    assert texts_of(corpusmill.open("corpus", fingerprint=old.fingerprint)) == ["old"]
    marker.unlink()
    cache("prune")
    assert len(chunks_in()) == 1


def test_prune_leaves_a_corpus_that_is_being_written(bpe):
    prepare(write_jsonl("in.jsonl", ["old"]), bpe)
    prepare(write_jsonl("in.jsonl", ["new"]), bpe)
    temporary_name(chunks_in()[0]).touch()
    assert cache("prune")["freed"] == 0
