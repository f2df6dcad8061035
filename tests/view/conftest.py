"""Fixtures that open the viewer in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import corpusmill

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    """Start Chromium for one module only, since Playwright's event loop blocks a notebook's."""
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
    """Open the viewer, and fail if a script raises or anything is requested of another host."""
    viewers, problems = [], []
    context = browser.new_context(viewport={"width": 1280, "height": 800})

    def open_page(target, fragment="", **options):
        viewer = corpusmill.view(target, port=0, no_browser=True, quiet=True, **options)
        viewers.append(viewer)

        def check_host(request):
            if not request.url.removeprefix("blob:").startswith(viewer.url):
                problems.append(request.url)

        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", check_host)
        page.goto(f"{viewer.url}#{fragment}")
        page.wait_for_selector("body[aria-busy=false]")
        return page

    yield open_page
    context.close()
    for viewer in viewers:
        viewer.close()
    assert not problems
