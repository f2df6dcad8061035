import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import corpusmill

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    """For a module only, since Playwright's event loop is in the way of a notebook's."""
    path = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if not path:
        (pytest.fail if os.environ.get("CORPUSMILL_NEEDS_BROWSER") else pytest.skip)("no Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def open_page(browser):
    """Opens the viewer. No script may fail, and nothing may be asked of another host."""
    viewers, problems = [], []
    context = browser.new_context(viewport={"width": 1280, "height": 800})

    def open_page(target, place="", **options):
        viewers.append(
            viewer := corpusmill.view(target, port=0, no_browser=True, quiet=True, **options)
        )
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on(
            "request",
            lambda r: r.url.removeprefix("blob:").startswith(viewer.url) or problems.append(r.url),
        )
        page.goto(f"{viewer.url}#{place}")
        page.wait_for_selector("body[aria-busy=false]")
        return page

    yield open_page
    context.close()
    for viewer in viewers:
        viewer.close()
    assert not problems
