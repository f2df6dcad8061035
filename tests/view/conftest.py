"""Fixtures that open the viewer in Chromium."""

import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright
from visitors import Visitor

import corpusmill

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    """Start Chromium for one module only, since Playwright's event loop blocks a notebook's."""
    # The headless shell is the same engine without a window's parts, and opens a page far sooner.
    names = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if not path:
        pytest.skip("no Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def serve():
    viewers = []

    def serve(target, **options):
        options = {"port": 0, "no_browser": True, "quiet": True} | options
        viewers.append(corpusmill.view(target, **options))
        return viewers[-1]

    yield serve
    for viewer in viewers:
        viewer.close()


@pytest.fixture
def open_address(browser, serve):
    """Open a page, and fail if a script raises or anything is requested of another host."""
    problems, context = [], browser.new_context()

    def open_address(url, width=1280):
        def check_host(request):
            if urlsplit(request.url.removeprefix("blob:")).netloc != urlsplit(url).netloc:
                problems.append(request.url)

        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 800})
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on("request", check_host)
        page.goto(url)
        page.wait_for_selector("body[aria-busy=false]")
        return page

    yield open_address
    context.close()
    assert not problems


@pytest.fixture
def open_page(serve, open_address):
    return lambda target, fragment="", **options: open_address(
        f"{serve(target, **options).url}#{fragment}"
    )


@pytest.fixture
def visit(open_address, request):
    """Give three visitors of one viewer. At the end, none of their pages may be too wide."""
    visitors = []

    def visit(viewer, fragment=""):
        widths = {"mouse": 1280, "keyboard": 1280, "phone": 390}
        url = f"{viewer.url}#{fragment}"
        visitors.extend(Visitor(kind, open_address(url, width)) for kind, width in widths.items())
        return visitors[-3:]

    yield visit
    for visitor in visitors[-3:]:
        visitor.check_width(request.node.name)
