"""The page in a real Jupyter Notebook: inside a cell, and behind its proxy."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import pytest
from playwright.sync_api import expect
from ranks import free_port
from support import wait_for

pytestmark = pytest.mark.viewer


@pytest.fixture
def jupyter():
    """Start a Notebook server in the test's folder, and give its address."""
    port = free_port()
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    flags += ["--IdentityProvider.token=dummy", "--ServerApp.base_url=/user/student/"]
    for extension in ("jupyterlab=False", "jupyter_server_proxy=True"):
        flags.append(f"--ServerApp.jpserver_extensions={extension}")
    folders = {f"JUPYTER_{kind}_DIR": os.path.abspath(kind) for kind in ("CONFIG", "RUNTIME")}
    command = [sys.executable, "-m", "notebook", *flags]

    def is_listening():
        """Jupyter writes its runtime files before it opens its port."""
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, env=os.environ | folders) as server:
        try:
            assert wait_for(is_listening, lambda: not server.poll())
            yield f"http://localhost:{port}/user/student"
        finally:
            server.terminate()


def test_the_page_inside_a_cell(browser, jupyter, corpus_path):
    code = f"import corpusmill\ncorpusmill.view({str(corpus_path)!r}, port=0, token=True)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python"}
    nbformat.write(notebook, "view.ipynb")
    with browser.new_page() as page:
        page.goto(f"{jupyter}/notebooks/view.ipynb?token=dummy")
        page.get_by_text("Python 3 (ipykernel)").wait_for()
        page.wait_for_selector(".jp-Notebook-ExecutionIndicator[data-status=idle]")
        page.click(".jp-Cell .cm-content")
        page.keyboard.press("Control+Enter")
        frame = page.frame_locator(".jp-OutputArea iframe")
        frame.get_by_title("Next row").click()
        expect(frame.locator(".sequences")).to_have_attribute("data-row", "1")
        if folder := os.environ.get("CORPUSMILL_SCREENSHOTS"):
            page.screenshot(path=Path(folder, "jupyter.png"))


def test_the_page_with_its_token_behind_the_proxy(browser, jupyter, serve, corpus_path):
    """Jupyter has a parameter `token` too. It knows the browser by its cookie instead."""
    viewer = serve(corpus_path, token=True)
    proxied = f"{jupyter}/proxy/{viewer.port}/"
    with browser.new_page() as page:
        page.goto(f"{jupyter}/api/status?token=dummy")
        page.goto(proxied)
        expect(page.locator("[role=alert]")).to_contain_text("needs its token")
        page.goto(f"{proxied}?{urlsplit(viewer.url).query}")
        page.get_by_title("Next row").click()
        expect(page.locator(".sequences")).to_have_attribute("data-row", "1")
        expect(page.locator("header")).to_have_css("display", "flex")
        page.click("#tab-summary")
        expect(page.locator("main")).to_contain_text("Bytes per token")
        viewer.close()
        expect(page.locator("#notice")).to_contain_text("The viewer has stopped")
        again = serve(corpus_path, token=True, port=viewer.port)
        expect(page.locator("#notice")).to_contain_text("Open the new address")
        page.goto(f"{proxied}?{urlsplit(again.url).query}")
        expect(page.locator(".sequences")).to_be_visible()
