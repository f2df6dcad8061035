"""A URL's query and login open the file, and are in no file that is written and in no message."""

import json
import subprocess
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from support import files_in, prepare, refusal, sentences, texts_of

import corpusmill

pytestmark = pytest.mark.medium
SECRET = "hunter2"
TEXTS = sentences(200)


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


FILES = {
    "a.jsonl": lines([*TEXTS, ""]),
    "one.jsonl": lines(["The first file."]),
    "two.jsonl": lines(["The other file."]),
    "one.csv": b"text\nA row of a table.\n",
    "bad.jsonl": b'{"text": "fine"}\n{"text": \n',
    "empty.jsonl": lines([""]),
}


class Handler(BaseHTTPRequestHandler):
    """Serves a file by its path or by `?file=`. As under nginx, equal sizes have equal ETags."""

    def do_HEAD(self):
        url = urlsplit(self.path)
        name = parse_qs(url.query).get("file", [url.path[1:]])[0]
        status = self.server.failures.get(self.command, 200 if name in FILES else 403)
        body = FILES[name] if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{len(body)}"')
        self.end_headers()
        return body

    def do_GET(self):
        self.server.downloads += 1
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("_PATIENCE", "_FIRST_PATIENCE"):
        monkeypatch.setattr(f"corpusmill._base.urls.{name}", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.failures, server.downloads = {}, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def signed(server, name, signature=SECRET):
    return f"{server.url.replace('//', f'//me:{SECRET}@')}/{name}?X-Amz-Signature={signature}/x"


def leaks(*folders):
    files = {f"{at}/{name}": data for at in folders for name, data in files_in(at).items()}
    return [name for name, data in files.items() if SECRET.encode() in name.encode() + data]


def test_no_file_and_no_message_has_the_secret(server, bpe, monkeypatch, capsys):
    monkeypatch.setenv("CORPUSMILL_CACHE", "cache")
    url = signed(server, "a.jsonl")
    results = [
        corpusmill.train_tokenizer(url, "tokenizer", vocab_size=300),
        corpusmill.explain(url, bpe),
        corpusmill.prepare([url, url], bpe, workers=1).report,
        prepare(url, bpe, quiet=False).report,
    ]
    assert texts_of(corpusmill.open("corpus")) == TEXTS
    assert json.loads(Path("corpus/skipped.jsonl").read_text())["file"] == f"{server.url}/a.jsonl"
    assert SECRET not in f"{results}{capsys.readouterr()}"
    assert not leaks(".")


@pytest.mark.parametrize(
    ("name", "failures"),
    [
        ("missing.jsonl", {}),
        ("bad.jsonl", {}),
        ("empty.jsonl", {}),
        ("a.jsonl", {"HEAD": 503, "GET": 503}),
        ("a.jsonl", {"GET": 403}),
    ],
)
def test_no_error_has_the_secret(server, bpe, name, failures):
    server.failures = failures
    with pytest.raises(corpusmill.CorpusmillError) as caught:
        prepare(signed(server, name), bpe)
    assert f"{server.url}/{name}" in str(caught.value)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_url_that_is_signed_anew_is_not_tokenized_again(server, bpe, forbid_tokenizing):
    first = corpusmill.prepare(signed(server, "a.jsonl"), bpe, workers=1)
    forbid_tokenizing()
    server.downloads = 0
    again = corpusmill.prepare(signed(server, "a.jsonl", "other"), bpe, workers=1)
    assert (again.path, again.report["up_to_date"], server.downloads) == (first.path, True, 0)
    assert prepare(f"{server.url}/a.jsonl?token=new", bpe, first.path).report["up_to_date"]


def test_urls_that_differ_only_in_their_query_are_different_files(server, bpe):
    one, two = (f"{server.url}/get?key={SECRET}&file={name}.jsonl" for name in ("one", "two"))
    assert texts_of(prepare(one, bpe)) == ["The first file."]
    assert texts_of(prepare(two, bpe, trust_sizes=True)) == ["The other file."]
    table = f"{server.url}/get?file=one.csv"
    together = texts_of(prepare([one, two, table], bpe, "all"))
    assert together == ["The first file.", "The other file.", "A row of a table."]
    assert prepare(one, bpe, None).path != prepare(two, bpe, None).path
    server.failures = {"HEAD": 503, "GET": 503}
    assert texts_of(prepare(two, bpe)) == ["The other file."]
    assert "could not be reached" in refusal(prepare, one, bpe)
    assert not leaks(".")


def test_a_manifest_that_holds_a_secret_loses_it(server, bpe, forbid_tokenizing):
    url = f"{server.url}/a.jsonl?X-Amz-Signature={SECRET}"
    prepare(url, bpe)
    for path in [*Path("corpus").glob("*.json*"), *Path("corpus").glob("versions/*")]:
        path.write_text(path.read_text().replace('/a.jsonl"', f'/a.jsonl?sig={SECRET}"'))
    forbid_tokenizing()
    assert prepare(url, bpe).report["up_to_date"]
    assert not leaks(".")


def test_a_corpus_cannot_lie_at_a_url_with_a_secret(server):
    said = refusal(corpusmill.open, signed(server, "corpus"))
    assert f"Give {server.url}/corpus, and put the credentials" in said
    assert SECRET not in said


def test_a_missing_client_is_named_with_its_extra(server, bpe):
    program = "import sys; sys.modules['aiohttp'] = None; from corpusmill import __main__"
    command = [sys.executable, "-c", program, "prepare", signed(server, "a.jsonl"), "--tokenizer"]
    done = subprocess.run([*command, bpe], capture_output=True, text=True)
    assert done.returncode == 2
    assert 'pip install ".[http]"' in done.stderr
    assert SECRET not in done.stderr
