"""`curate`, `eval` and `finetune` where no file can grow large, as on a full disk."""

import resource
import shutil
from functools import partial
from pathlib import Path

import pytest
from curating import corpus_of, paragraphs
from support import cli, refusal, write_jsonl

import corpusmill


def refused(limit, *arguments):
    set_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limit))
    said = cli(*arguments, status=2, preexec_fn=set_limit).stderr
    assert "File too large. Finished work is kept." in said
    return said


@pytest.mark.medium
def test_curate_names_the_disk_that_is_full(bpe, tmp_path, monkeypatch):
    corpus_of(paragraphs(400, 15), bpe, chunk_size="5kB")
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    flags = ("curate", "corpus", "--workers", 1, "--out", "kept")
    assert "scratch: " in refused(30_000, *flags, "--near-duplicates")


@pytest.mark.medium
def test_eval_names_the_file_of_details(run_of):
    shutil.copytree(run_of("gpt2") / "model", "model")
    write_jsonl("pairs.jsonl", [{"good": "It is.", "bad": "It are."}] * 500)
    flags = ("eval", "model", "--pairs", "pairs.jsonl", "--details", "details.jsonl")
    assert "details.jsonl: " in refused(30_000, *flags)


@pytest.mark.medium
def test_finetune_when_it_writes_the_model(run_of):
    """Checkpoints are larger than the model, so a file in its way first has the last one saved."""
    write_jsonl("a.jsonl", [{"text": f"Text {n}", "label": n % 2} for n in range(20)])
    finetune = partial(corpusmill.finetune, run_of("bert"), "a.jsonl", out="run", epochs=1)
    finetune(time_limit="0s", precision="fp32", kernels="reference")
    Path("run/model").touch()
    refusal(finetune)
    Path("run/model").unlink()
    said = refused(100_000, "finetune", run_of("bert"), "a.jsonl", "--out", "run")
    assert "Going on from the checkpoint of step 2" in said
    assert finetune()["status"] == "finished"
