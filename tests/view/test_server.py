import http.client
import json
import signal
import socket
import subprocess
import sys
import types
import zipfile
from pathlib import Path
from urllib.parse import quote

import h5py
import nbclient
import nbformat
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, cli, hub_tokenizer, prepare, refusal, start

import corpusmill
from corpusmill._rows import plan, planning


def get(port, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(
        "GET", path, headers={name.replace("_", "-"): v for name, v in headers.items()}
    )
    response = connection.getresponse()
    found = response.status, response.read()
    connection.close()
    return found


def view(target, **options):
    return corpusmill.view(target, **{"port": 0, "no_browser": True, "quiet": True} | options)


@pytest.mark.medium
def test_the_command_listens_on_loopback_until_ctrl_c(corpus_path):
    process = start("view", corpus_path, "--port", 0, "--no-browser", "--json")
    url = json.loads(process.stdout.readline())["url"]
    (address,) = (c.laddr for c in psutil.net_connections() if c.pid == process.pid)
    assert (address.ip, url) == ("127.0.0.1", f"http://127.0.0.1:{address.port}/")
    assert get(address.port, "/")[0] == 200
    assert (
        f"Port {address.port} is in use"
        in cli("view", corpus_path, "--port", address.port, status=2).stderr
    )
    process.send_signal(signal.SIGINT)
    assert ("Traceback" in process.communicate()[1], process.returncode) == (False, 0)


@pytest.mark.medium
def test_only_its_own_names_and_files_are_served(corpus_path):
    with view(corpus_path) as viewer:
        for host in ("localhost:1", "[::1]:80", "127.0.0.1", "LOCALHOST"):
            assert get(viewer.port, "/api/row", Host=host)[0] == 200
        for host in (
            "other.test",
            "localhost.other.test",
            "127.0.0.1.other.test",
            "",
            "[",
            "a.colab.dev",
        ):
            assert get(viewer.port, "/api/row", Host=host)[0] == 403
        assert get(viewer.port, "/api/row", Sec_Fetch_Site="cross-site")[0] == 403
        for path in (
            "/../server.py",
            "/%2e%2e/server.py",
            f"/{corpus_path}/manifest.json",
            "/api/texts",
            "/api/curves",
        ):
            assert get(viewer.port, path)[0] == 404
        assert get(viewer.port, "/api/image?image=0&path=manifest.json")[0] == 400
    with pytest.raises(ConnectionError), socket.create_connection(("127.0.0.1", viewer.port)):
        pass


@pytest.mark.medium
def test_with_a_token_nothing_is_served_without_it(corpus_path):
    with view(corpus_path, token=True) as viewer, view(corpus_path, token=True) as other:
        token, others = (each.url.partition("?token=")[2] for each in (viewer, other))
        for path in ("/", "/app.js", "/api/row", "/api/version"):
            assert get(viewer.port, f"{path}?token={token}")[0] == 200
            for wrong in (
                path,
                f"{path}?token={others}",
                f"{path}?token=%C3%A9",
                f"/{others}{path}",
            ):
                assert get(viewer.port, wrong)[0] == 403


@pytest.mark.medium
@pytest.mark.parametrize("options", [{"host": "0.0.0.0"}, {"allow_host": "proxy.test"}])
def test_beyond_loopback_there_is_always_a_token(corpus_path, options, capsys):
    host = options.get("allow_host", "localhost").upper()
    with view(corpus_path, quiet=False, **options) as viewer:
        assert get(viewer.port, "/api/row", Host=host)[0] == 403
        path = f"/api/row?{viewer.url.partition('?')[2]}"
        assert get(viewer.port, path, Host=host)[0] == 200
        assert get(viewer.port, path, Host="other.test")[0] == 403
        assert viewer.url in capsys.readouterr().err


def test_what_cannot_be_viewed():
    Path("files").mkdir()
    assert "gone does not exist" in refusal(view, "gone")
    assert "is not a corpus, a run or HDF5" in refusal(view, "files")
    Path("files/a.h5").touch()
    assert "--data-params" in refusal(view, "files")


@pytest.mark.medium
def test_modelzoos_missing_eos_is_warned_of():
    data = np.full((40, 3, 8), 7, np.int32)
    data[:, 1], data[::2, 2, -1], data[3, 1] = 1, 9, 0
    with h5py.File("a.h5", "w") as file:
        file["data"] = data
    Path("params.json").write_text(json.dumps({"processing": {"eos_id": 9, "pad_id": 9}}))
    with view("a.h5", data_params="params.json") as viewer:
        warnings = " ".join(json.loads(get(viewer.port, "/api/warnings")[1]))
    for text in (
        "No EOS separates",
        "1 of 40 sampled rows have nothing to train on",
        "Give --tokenizer",
    ):
        assert text in warnings


@given(
    lengths=st.lists(st.integers(1, 30), min_size=1, max_size=60),
    packing=st.sampled_from(["concat", "best-fit", "none"]),
    min_tokens=st.sampled_from([0, 20]),
)
def test_every_token_is_found_in_its_row(bpe, monkeypatch, lengths, packing, min_tokens):
    for module in (plan, planning):
        monkeypatch.setattr(module, "GROUP", 5)
    corpus = prepare(
        [{"ids": [9] * n} for n in [*lengths, 25]], bpe, ids_key="ids", engine="reference"
    )
    sheet = corpus.rows(12, packing=packing, min_tokens=min_tokens)._dataset.source
    rows = {int(place): row for row in range(len(sheet)) for place in sheet.pack(row).places}
    for document, end in enumerate(np.cumsum(lengths).tolist()):
        places = np.arange(end - lengths[document], end)
        assert sheet.plan.rows_of(document, places).tolist() == [rows.get(p, -1) for p in places]


@pytest.mark.medium
def test_inline_in_jupyter(corpus_path):
    code = f"import corpusmill\nprint(corpusmill.view({str(corpus_path)!r}, quiet=True).url)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    frame, printed = nbclient.NotebookClient(notebook).execute().cells[0].outputs
    assert f'src="{printed.text.strip()}"' in frame.data["text/html"]


@pytest.mark.medium
def test_inline_in_a_stand_in_for_colab(corpus_path, monkeypatch):
    ports = []
    output = types.SimpleNamespace(
        serve_kernel_port_as_iframe=lambda port, height: ports.append(port)
    )
    monkeypatch.setitem(sys.modules, "google.colab", types.SimpleNamespace(output=output))
    with view(corpus_path, no_browser=False) as viewer:
        assert ports == [viewer.port]
        assert get(viewer.port, "/", Host="8600-m-abc.us-west1-a.prod.colab.dev")[0] == 200


@pytest.mark.medium
def test_the_page_is_in_the_wheel():
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()],
        cwd=ROOT,
        check=True,
    )
    names = set(zipfile.ZipFile(next(Path().glob("*.whl"))).namelist())
    page = ROOT / "src/corpusmill/_view/page"
    assert {f"corpusmill/_view/page/{path.name}" for path in page.iterdir()} <= names


@pytest.mark.medium
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_text_pasted_from_a_document_is_found(name):
    texts = ["Un Café\u00a0noir", "中文\u3000世", "other"]
    with view(prepare([{"text": text} for text in texts], hub_tokenizer(name))) as viewer:
        for number, text in enumerate(texts):
            found = json.loads(get(viewer.port, f"/api/search?text={quote(text)}")[1])
            assert [hit["item"] for hit in found["hits"]] == [number]


@pytest.mark.medium
def test_each_folder_of_hdf5_has_its_own_tokenizer(bpe, wordpiece):
    for name, tokenizer in (("a", bpe), ("b", wordpiece)):
        corpus = prepare([{"text": "the class"}], tokenizer)
        corpusmill.export(corpus, "hdf5", f"both/{name}", seq_len=8, objective="causal", quiet=True)
    with view("both") as viewer:
        for number in (0, 1):
            row = json.loads(get(viewer.port, f"/api/row?file={number}")[1])
            assert "the class" in "".join(row["sequences"][0]["texts"])
