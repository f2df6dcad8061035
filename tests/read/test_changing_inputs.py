"""Inputs that are linked, overwritten, or served badly are read once and whole, or not at all."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import refusal, sentences, settle, write_jsonl

from corpusmill._read import columnar
from corpusmill._read.streams import RetryingFile

TEXTS = sentences(50)


def test_a_pattern_through_loops_of_links_reads_each_file_once(read):
    write_jsonl("all/deep/a.jsonl", TEXTS)
    for name in ("all/one", "all/two"):
        Path(name).symlink_to(".")
    Path("all/other.jsonl").symlink_to("deep/a.jsonl")
    assert read("all/**/*.jsonl") == read("all") == TEXTS


def test_a_file_that_is_overwritten_at_the_same_size_as_it_is_read(read, monkeypatch):
    path, real = write_jsonl("in.jsonl", TEXTS), RetryingFile.read
    settle()

    def read_then_overwrite(*args):
        data = real(*args)
        path.write_bytes(path.read_bytes().replace(b"class", b"glass"))
        return data

    monkeypatch.setattr(RetryingFile, "read", read_then_overwrite)
    assert "changed while it was being read" in refusal(read, "in.jsonl", text_key="text")


def test_a_long_text_in_a_parquet_dictionary_bounds_the_batch(read, monkeypatch):
    """The file is small, and 4,096 of its rows at once would not be."""
    pq.write_table(pa.table({"text": ["short"] * 20 + ["long " * 4000] * 50}), "in.parquet")
    sizes, real = [], columnar._text_block

    def noting(column, *others):
        sizes.append(column.nbytes)
        return real(column, *others)

    monkeypatch.setattr(columnar, "_text_block", noting)
    assert len(read("in.parquet", max_record_size="100kB")) == 70
    assert max(sizes) < 101_000


def test_normalizing_cannot_take_a_record_past_the_limit(read):
    options = {"normalize": "NFKC", "max_record_size": "10kB"}
    assert "larger than the limit of 10 kB" in refusal(read, "in.txt", "\ufdfa" * 999, **options)
    assert len(read("in.txt", normalize="NFKC")[0]) == 18 * 999


class Handler(BaseHTTPRequestHandler):
    """It serves `content`, after so many `failures`, and without any bytes past `served`."""

    def log_message(self, *args):
        pass

    def do_HEAD(self):
        self.answer(200, len(self.server.content))

    def do_GET(self):
        content = self.server.content
        if not (asked := self.headers.get("Range")):
            self.answer(200, len(content), content)
            return
        start, last = map(int, asked.removeprefix("bytes=").split("-"))
        part = content[: self.server.served][start : last + 1]
        self.answer(206, len(part), part)

    def answer(self, status, length, body=b""):
        if self.server.failures:
            self.server.failures -= 1
            status, length, body = 503, 0, b""
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content = write_jsonl("in.jsonl", TEXTS).read_bytes()
        server.failures, server.served = 0, None
        server.url = f"http://127.0.0.1:{server.server_port}/in.jsonl"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.medium
def test_a_server_that_fails_at_the_first_look_up_is_asked_again(read, server):
    server.failures = 4
    assert read(server.url) == TEXTS


@pytest.mark.medium
def test_a_remote_file_that_ends_before_its_size_is_an_error(read, server, monkeypatch):
    monkeypatch.setattr("corpusmill._base.urls._PATIENCE", 0)
    server.served = server.content.index(b"\n", 1000) + 1
    assert f"ends at byte {server.served:,} of" in refusal(read, server.url)
    server.served = None
    assert read(server.url) == TEXTS
