"""S3 against a local moto server, and Hugging Face data sets from local folders."""

import gzip
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
from support import prepare, refusal, sentences, texts_of, write_jsonl

TEXTS = sentences(300)


@pytest.mark.s3
def test_s3_files_folders_and_patterns(read, s3, tmp_path):
    lines = write_jsonl("a.jsonl", TEXTS[:100]).read_bytes()
    pq.write_table(pa.table({"text": TEXTS[100:]}), "b.parquet")
    s3.put("all/a.jsonl.gz", gzip.compress(lines))
    s3.put("all/b/b.parquet", (tmp_path / "b.parquet").read_bytes())
    s3.put("all/photo.png", b"x")
    assert read("s3://texts/all") == TEXTS
    assert list(read.report["passed_over"]) == ["s3://texts/all/photo.png"]
    assert read("s3://texts/all/*.gz") == read("s3://texts/all/a.jsonl.gz") == TEXTS[:100]
    assert "s3://texts/none cannot be read" in refusal(read, "s3://texts/none")


@pytest.mark.s3
def test_an_s3_object_counts_by_its_content(read, s3, forbid_tokenizing, capsys, monkeypatch):
    s3.put("one.txt", b"aaa")
    assert read("s3://texts/one.txt") == ["aaa"]
    s3.put("one.txt", b"bbb")
    assert read("s3://texts/one.txt") == ["bbb"]
    forbid_tokenizing()
    assert read("s3://texts/one.txt") == ["bbb"]
    s3.is_down = True
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setattr("corpusmill._base.urls._PATIENCE", 0)
    assert read("s3://texts/one.txt") == ["bbb"]
    assert "could not be reached" in capsys.readouterr().err


@pytest.mark.s3
def test_a_store_that_fails_every_other_request_is_listed_and_read(read, s3):
    for number in range(8):
        s3.put(f"all/{number}.txt", TEXTS[number].encode())
    s3.failing = 0.5
    assert read("s3://texts/all") == TEXTS[:8]
    assert s3.failures > 10


@pytest.mark.s3
@pytest.mark.parametrize("is_deleted", [False, True])
def test_an_object_that_changes_as_it_is_read_stops_the_job(read, s3, monkeypatch, is_deleted):
    s3.put("a.txt", b"the old text")
    fetch = s3fs.core.S3File._fetch_range

    def change_then_fetch(*args):
        if is_deleted:
            s3.client.delete_object(Bucket="texts", Key="a.txt")
        else:
            s3.put("a.txt", b"the new text")
        return fetch(*args)

    monkeypatch.setattr(s3fs.core.S3File, "_fetch_range", change_then_fetch)
    said = refusal(read, "s3://texts/a.txt")
    assert said.startswith("s3://texts/a.txt: ")
    assert ("does not exist" if is_deleted else "It changed while it was read") in said


CARD = """---
configs:
- config_name: short
  default: true
  data_files:
  - {split: train, path: short.jsonl}
  - {split: test, path: test.jsonl}
- config_name: long
  data_files: long.jsonl
---
"""


@pytest.fixture
def data_set(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    for name, texts in (("short", TEXTS[:3]), ("test", TEXTS[3:5]), ("long", TEXTS)):
        write_jsonl(f"set/{name}.jsonl", [{"body": text, "n": 1} for text in texts])
    (tmp_path / "set" / "README.md").write_text(CARD)
    return f"hf://{tmp_path / 'set'}"


def test_a_data_set_by_split_and_configuration(read, data_set):
    assert read(data_set) == TEXTS[:3]
    assert read(data_set, hf_split="test") == TEXTS[3:5]
    assert read(data_set, hf_config="long") == TEXTS
    assert "Choose one of train, test" in refusal(read, data_set, hf_split="dev")
    assert "long" in refusal(read, data_set, hf_config="medium")


def test_a_data_set_is_redone_only_when_it_changes(read, data_set, forbid_tokenizing):
    read(data_set)
    write_jsonl("set/short.jsonl", [{"body": "a new text"}])
    assert read(data_set) == ["a new text"]
    forbid_tokenizing()
    os.utime("set/short.jsonl")
    assert read(data_set) == ["a new text"]


def test_the_revision_reaches_the_library(read, data_set, monkeypatch):
    import datasets

    real, seen = datasets.load_dataset_builder, []
    monkeypatch.setattr(
        datasets, "load_dataset_builder", lambda *a, **k: seen.append(k) or real(*a, **k)
    )
    read(data_set, hf_revision="v2")
    assert seen == [{"revision": "v2"}]


@pytest.mark.parametrize("pattern", ["", "/**/*.json*"])
def test_our_own_output_in_a_remote_folder_is_not_read(bpe, pattern):
    write_jsonl("all/a.jsonl", ["One."])
    url = Path("all").absolute().as_uri() + pattern
    for _ in range(2):
        corpus = prepare(url, bpe, "all/made/corpus")
        assert texts_of(corpus) == ["One."]
    ((folder, why),) = corpus.report["passed_over"].items()
    assert (folder.endswith("all/made/corpus"), why) == (True, "made by corpusmill")
