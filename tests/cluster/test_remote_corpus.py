"""A corpus on S3 can be made, opened, trained on and repaired there."""

import json
import os
import pickle
from pathlib import Path
from urllib.request import urlopen

import pytest
from support import cli, files_in, prepare, refusal, sentences, settle, texts_of, write_jsonl

import corpusmill
from corpusmill._base.ownership import EXPORT_MARKER

pytestmark = pytest.mark.s3

TEXTS = sentences(3000)
URL = "s3://texts/corpus"


@pytest.fixture
def remote(s3, bpe):
    write_jsonl("in.jsonl", TEXTS)
    settle()
    return prepare("in.jsonl", bpe, URL, chunk_size="30kB")


def have_same_labels(rows, others):
    return all((a["labels"] == b["labels"]).all() for a, b in zip(rows, others, strict=True))


def chunk_reads(s3):
    return [path for method, path, *_ in s3.requests if method == "GET" and "/chunks/" in path]


def disk_cache_bytes():
    return sum(p.stat().st_size for p in Path(os.environ["CORPUSMILL_CACHE"]).glob("remote/*"))


def test_it_is_the_local_corpus_whatever_requests_fail(s3, bpe, forbid_tokenizing):
    write_jsonl("in.jsonl", [*TEXTS, ""])
    settle()
    s3.failing = 0.15
    made = prepare("in.jsonl", bpe, URL, chunk_size="30kB", workers=2)
    corpus, local = corpusmill.open(URL), prepare("in.jsonl", bpe, chunk_size="30kB")
    assert (corpus.path, corpus.fingerprint) == (URL, local.fingerprint)
    assert texts_of(corpus) == TEXTS
    assert have_same_labels(corpus.rows(64, "mlm").shuffled(), local.rows(64, "mlm").shuffled())
    assert s3.failures > 10
    s3.failing = 0
    assert s3.get("corpus/skipped.jsonl") == Path("corpus/skipped.jsonl").read_bytes()
    forbid_tokenizing()
    s3.requests.clear()
    assert prepare("in.jsonl", bpe, URL, chunk_size="30kB").report["up_to_date"]
    assert not [path for _, path, *_ in s3.requests if "/chunks/" in path]
    assert prepare("in.jsonl", bpe, f"{URL}-copy/", chunk_size="30kB").tokens == made.tokens


@pytest.mark.parametrize(("size", "fits"), [("20MB", True), ("100kB", False), ("0", False)])
def test_the_local_cache_spares_reads_and_is_bounded(s3, remote, monkeypatch, size, fits):
    monkeypatch.setenv("CORPUSMILL_REMOTE_CACHE", "1GB")
    expected = list(corpusmill.open(URL).rows(64).shuffled())
    monkeypatch.setenv("CORPUSMILL_REMOTE_CACHE", size)
    for _ in range(2):
        s3.requests.clear()
        assert have_same_labels(corpusmill.open(URL).rows(64).shuffled(), expected)
    footers = remote.report["chunks"]
    assert (len(set(chunk_reads(s3))), len(chunk_reads(s3)) < 1.3 * footers) == (footers, fits)
    assert disk_cache_bytes() <= {"20MB": 20e6, "100kB": 1e5, "0": 0}[size]


def test_a_damaged_local_cache_is_fetched_again(remote, monkeypatch):
    monkeypatch.setenv("CORPUSMILL_REMOTE_CACHE", "1MB")
    assert texts_of(corpusmill.open(URL)) == TEXTS
    (ring,) = Path(os.environ["CORPUSMILL_CACHE"]).glob("remote/*")
    ring.write_bytes(ring.read_bytes()[::-1])
    assert texts_of(corpusmill.open(URL)) == TEXTS
    assert json.loads(cli("cache", "prune", "--json").stdout)["freed"] > 0
    assert not disk_cache_bytes()


def test_a_plan_is_shared_if_it_can_be(s3, remote):
    s3.is_read_only = True
    rows = corpusmill.open(URL).rows(64)
    assert not s3.keys("corpus/plans")
    assert have_same_labels(pickle.loads(pickle.dumps(rows.shuffled(50))), rows.shuffled(50))
    s3.is_read_only = False
    corpusmill.open(URL).rows(128)
    assert [key[-5:] for key in s3.keys("corpus/plans")] == [".plan"]


def test_a_forked_data_loader_reads_it(remote):
    import torch

    rows = corpusmill.open(URL).rows(64)
    order = rows.shuffled(400)
    expected = [order[at]["input_ids"].tolist() for at in range(4)]
    loader = torch.utils.data.DataLoader(order, 8, num_workers=2, collate_fn=rows.collate)
    found = [ids for batch in loader for ids in batch["input_ids"].tolist()]
    assert found == expected + [row["input_ids"].tolist() for row in order][4:]


def test_training_on_it_gives_the_local_weights(s3, remote, bpe):
    options = {"size": "tiny", "seq_len": 32, "batch_size": 4, "quiet": True}
    local = prepare("in.jsonl", bpe)
    corpusmill.train(local, "gpt2", "here", steps=6, **options)
    s3.failing = 0.1
    corpusmill.train(f"{URL}:1", "gpt2", "there", steps=6, **options)
    s3.failing = 0
    weights = [Path(run, "model/model.safetensors").read_bytes() for run in ("here", "there")]
    assert weights[0] == weights[1]
    # A newer version changes neither the run, nor what `prune` keeps for it.
    prepare(write_jsonl("in.jsonl", TEXTS[:500]), bpe, URL)
    cli("cache", "prune", URL)
    assert corpusmill.train(URL, out="there", steps=8, quiet=True)["step"] == 8
    assert len(s3.keys("corpus/versions")) == 2


def test_damage_is_found_and_mended(s3, remote, bpe):
    cut, altered, lost = s3.keys("corpus/chunks")[:3]
    s3.put(cut, s3.get(cut)[:500])
    s3.put(altered, b"?" + s3.get(altered)[1:])
    s3.client.delete_object(Bucket="texts", Key=lost)
    assert "corpusmill cache verify" in refusal(list, corpusmill.open(URL))
    message = cli("cache", "verify", URL, status=2).stderr
    assert all(f"s3://texts/{key} is " in message for key in (cut, altered, lost))
    repaired = prepare("in.jsonl", bpe, URL, chunk_size="30kB")
    assert "3 chunks missing or damaged; 3 of" in repaired.report["reasons"][0]
    assert texts_of(repaired) == TEXTS


def test_prune_deletes_old_versions_only(s3, remote, bpe):
    s3.put("corpus/notes.txt", b"mine")
    corpus = prepare(write_jsonl("in.jsonl", TEXTS[:500]), bpe, URL)
    cli("cache", "prune", URL)
    assert len(s3.keys("corpus/chunks")) == len(s3.keys("corpus/notes")) == 1
    assert texts_of(corpus) == TEXTS[:500]


def test_mistakes_and_outages_are_clear(s3, bpe, monkeypatch):
    write_jsonl("in.jsonl", TEXTS[:5])
    s3.put("photos/a.png", b"x")
    assert "s3://texts/none does not exist" in refusal(corpusmill.open, "s3://texts/none")
    assert "s3://texts/photos is not a corpus" in refusal(corpusmill.open, "s3://texts/photos")
    assert "holds other files (a.png)" in refusal(prepare, "in.jsonl", bpe, "s3://texts/photos")
    assert "bucket does not exist" in refusal(prepare, "in.jsonl", bpe, "s3://none/corpus")
    assert "cannot be used" in refusal(corpusmill.open, "s4://texts/corpus")
    s3.is_read_only = True
    assert "permissions or credentials" in refusal(prepare, "in.jsonl", bpe, URL)
    s3.is_down = True
    monkeypatch.setattr("corpusmill._base.urls._PATIENCE", 0)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    assert "Check the address and the connection" in refusal(corpusmill.open, URL)


def test_it_is_shown_viewed_and_exported(remote, bpe):
    local = prepare("in.jsonl", bpe)
    assert json.loads(cli("show", URL, "--json").stdout)["tokens"] == local.tokens
    with corpusmill.view(URL, no_browser=True, quiet=True) as viewer, urlopen(viewer.url) as page:
        assert page.status == 200
    for corpus, out in ((URL, "there"), (local, "here")):
        corpusmill.export(corpus, "megatron", out, quiet=True)
    assert files_in("there", but=[EXPORT_MARKER]) == files_in("here", but=[EXPORT_MARKER])
    assert "is a URL" in refusal(corpusmill.export, URL, "megatron", "s3://texts/rows")
    assert "is a URL" in refusal(corpusmill.train, URL, "gpt2", "s3://texts/run")
    assert "is a URL" in refusal(corpusmill.train_tokenizer, "in.jsonl", "s3://texts/tokenizer")


@pytest.mark.parametrize("out", ["kept", "s3://texts/kept"])
def test_it_is_curated_there(s3, remote, out):
    options = {"near_duplicates": True, "threshold": "min-words=20", "workers": 2, "quiet": True}
    assert corpusmill.curate(URL, out, **options)["documents_measured"] == len(TEXTS)
    assert texts_of(corpusmill.open(out)) == [text for text in TEXTS if len(text.split()) >= 20]
    assert corpusmill.curate(URL, out, **options)["documents_measured"] == 0
    assert corpusmill.show(out, quiet=True)["account"]["rows"]
