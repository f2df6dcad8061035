"""S3 against a local moto server, and Hugging Face data sets from local folders."""

import gzip
import os

import boto3
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer
from support import refusal, sentences, write_jsonl

TEXTS = sentences(300)


@pytest.fixture
def s3(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    once = {"retries": {"max_attempts": 0}}
    options = {"endpoint_url": url, "key": "dummy", "secret": "dummy", "config_kwargs": once}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    client = boto3.client("s3", endpoint_url=url, region_name="us-east-1", **keys)
    client.create_bucket(Bucket="texts")
    client.put = lambda key, body: client.put_object(Bucket="texts", Key=key, Body=body)
    client.stop = server.stop
    yield client
    server.stop()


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


def test_an_s3_object_counts_by_its_content(read, s3, forbid_tokenizing, capsys):
    s3.put("one.txt", b"aaa")
    assert read("s3://texts/one.txt") == ["aaa"]
    s3.put("one.txt", b"bbb")
    assert read("s3://texts/one.txt") == ["bbb"]
    forbid_tokenizing()
    assert read("s3://texts/one.txt") == ["bbb"]
    s3.stop()
    fsspec.filesystem("s3").clear_instance_cache()
    assert read("s3://texts/one.txt") == ["bbb"]
    assert "could not be reached" in capsys.readouterr().err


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
