"""A small read-only web server for the page's files, and for one view's answers under /api/.

Of the user's files it serves only the images that rows name.
"""

import errno
import html
import ipaddress
import re
import secrets
import socket
import socketserver
import sys
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

import msgspec

from corpusmill._base.errors import CorpusmillError, explain_os_errors, first_line
from corpusmill._base.files import read_bytes
from corpusmill._view.settings import ViewSettings

_PORTS = range(8600, 8700)
# Each route calls the view's method of that name, if it has one.
_ROUTES = (
    *("about", "row", "image", "warnings", "summary", "search"),
    *("curves", "batch", "samples", "mixture", "compare"),
    *("curation", "kept", "cluster", "document"),
)
_CONTENT_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
# Without the token no style sheet is served, so this page has its own style.
_REFUSAL_POLICY = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
_REFUSAL_PAGE = """<!doctype html>
<html lang="en" style="color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>corpusmill</title>
<main style="max-width: 34em; margin: 15vh auto; padding: 0 20px">
<h1>corpusmill</h1>
<p role="alert">{}</p>
</main>
"""
_NO_TOKEN = "This viewer needs its token. Open the whole address that it has printed."
_OTHER_TOKEN = (
    "The viewer has a new token each time it starts, and this address has another. "
    "Open the new address that it has printed."
)
# Colab's proxy reaches a notebook's ports under host names with these endings.
_COLAB_SUFFIXES = (
    ".colab.dev",
    ".colab.googleusercontent.com",
    "-colab.googleusercontent.com",
    ".codatalab-user-runtimes.internal",
)


_MAX_IMAGE_BYTES = 64 << 20
# An image is known by its first bytes. SVG is not served, since it can hold a script.
_IMAGE_MAGIC = {
    "png": rb"\x89PNG\r\n",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "bmp": rb"BM....\0\0\0\0",
    "avif": rb"....ftypavif",
}


class OutOfRangeError(CorpusmillError):
    """A number in the address is too high or too low. The page goes to `nearest` instead."""

    def __init__(self, name: str, given: int, first: int, last: int) -> None:
        super().__init__(f"There is no {name} {given:,}. Choose from {first} to {last:,}.")
        self.nearest = {name: min(max(given, first), last)}


class Query(dict[str, str]):
    """A parsed query string."""

    def number(self, name: str, count: int, first: int = 0) -> int:
        """Return a parameter that picks one of `count` items, which are numbered from `first`.

        It may be "last". If it is missing, it picks the first.
        """
        if not count:
            raise CorpusmillError(f"There is no {name} to show.")
        last = first + count - 1
        given = self.get(name) or str(first)
        if given == "last":
            return last
        if not re.fullmatch(r"-?[0-9]{1,19}", given):
            raise CorpusmillError(
                f"There is no {name} {given[:40]}. Choose from {first} to {last:,}."
            )
        if not first <= int(given) <= last:
            raise OutOfRangeError(name, int(given), first, last)
        return int(given)


class Current(NamedTuple):
    """The view, or else why there is none for now."""

    version: str  # When this changes, the page draws everything again.
    view: object | None
    problem: str = ""


class Server(ThreadingHTTPServer):
    """Listens on the port that is given, or else on the first free one of `_PORTS`."""

    allow_reuse_address = sys.platform != "win32"  # On Windows, this would share a busy port.

    def __init__(self, current: Callable[[], Current], settings: ViewSettings) -> None:
        self.current = current
        # A proxy brings others to a page on loopback as well.
        is_shared = not _is_loopback(settings.host) or not all(
            map(_is_loopback, settings.allow_host)
        )
        self.token = secrets.token_hex(24) if settings.token or is_shared else ""
        self.is_closed = False
        self._settings = settings
        page = files(__package__) / "page"
        self.page_files = {f"/{file.name}": file for file in page.iterdir()}
        self.address_family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        for port in _PORTS if settings.port is None else [settings.port]:
            try:
                super().__init__((settings.host, port), _Handler)
                return
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise CorpusmillError(
                        f"The page cannot listen on {settings.host}, port {port} "
                        f"({error.strerror}). Check --host and --port."
                    ) from None
        raise CorpusmillError(
            f"Port {port} is in use, perhaps by another viewer. Choose another with --port."
        )

    def server_bind(self) -> None:
        # This skips HTTPServer's look-up of the host's name, which can be slow.
        socketserver.TCPServer.server_bind(self)

    def close(self) -> None:
        self.is_closed = True  # A browser's connections outlive the listening socket.
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # The page drops stale requests.
            super().handle_error(request, client_address)

    def allows_host(self, host: str) -> bool:
        """Check a request's Host header, to prevent DNS rebinding.

        Another site could otherwise point its own name at this address, and read the corpus.
        """
        settings, name = self._settings, ""
        is_exposed = not _is_loopback(settings.host)
        with suppress(ValueError):  # The header is no IP address.
            name = urlsplit(f"//{host}").hostname or ""
            is_loopback = ipaddress.ip_address(name).is_loopback
            return is_loopback or is_exposed or name in settings.allow_host
        allowed = ["localhost", settings.host, *settings.allow_host]
        if is_exposed:
            allowed.append(socket.gethostname())
        is_colab = "google.colab" in sys.modules and name.endswith(_COLAB_SUFFIXES)
        return is_colab or name in map(str.lower, allowed)


def _is_loopback(host: str) -> bool:
    """Tell whether only this machine can reach a server that listens on the address."""
    with suppress(ValueError):  # A name such as 127.example.org may stand for any address.
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class _Handler(BaseHTTPRequestHandler):
    """Handles one connection from the browser."""

    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60

    def do_GET(self) -> None:
        self._version = ""
        path, _, text = self.path.partition("?")
        query, token = Query(parse_qsl(text)), self.server.token
        given = query.get("token", "")
        if token and not given:  # The page's files have it as their folder, which imports keep.
            given, slash, rest = path[1:].partition("/")
            path = slash + rest
        route = path.removeprefix("/api/")
        file = self.server.page_files.get("/index.html" if path == "/" else path)
        if self.server.is_closed:
            self.close_connection = True
        elif not self.server.allows_host(self.headers.get("Host", "")):
            self._refuse(403, "The page is not served under this name. Add it with --allow-host.")
        elif token and not secrets.compare_digest(given.encode(), token.encode()):
            self._refuse(403, _OTHER_TOKEN if "token" in query else _NO_TOKEN)
        elif file:
            self._send_file(file.name, file.read_bytes())
        elif route not in (*_ROUTES, "version"):
            self._refuse(404, "There is no such page.")
        elif self.headers.get("Sec-Fetch-Site") == "cross-site":
            self._refuse(403, "Only the page itself may ask this.")
        else:
            self._version, view, problem = self.server.current()
            if route == "version":
                self._send(200, "application/json", msgspec.json.encode({"version": self._version}))
            elif view is None:
                self._refuse(400, problem)
            elif not hasattr(view, route):
                self._refuse(404, "There is no such page.")
            else:
                self._answer(view, route, query)

    def _send_file(self, name: str, data: bytes) -> None:
        if name == "index.html" and self.server.token:
            data = re.sub(rb'(?:src|href)="', rb"\g<0>%s/" % self.server.token.encode(), data)
        self._send(200, f"{_CONTENT_TYPES[name.rpartition('.')[2]]}; charset=utf-8", data)

    def _answer(self, view: object, route: str, query: Query) -> None:
        try:
            with explain_os_errors("a file"):
                answer = getattr(view, route)(query)
        except OutOfRangeError as error:
            self._refuse(400, str(error), nearest=error.nearest)
        except CorpusmillError as error:
            self._refuse(400, str(error))
        except Exception as error:
            self._refuse(500, f"The viewer failed ({type(error).__name__}: {first_line(error)}).")
            raise
        else:
            if route == "image":
                self._send(200, *answer)
            else:
                self._send(200, "application/json", msgspec.json.encode(answer))

    def _refuse(self, status: int, message: str, **details: object) -> None:
        """A person who has opened the address gets a page, and a script gets JSON."""
        message = message.encode(errors="replace").decode()  # A path may hold lone surrogates.
        if "text/html" in self.headers.get("Accept", ""):
            page = _REFUSAL_PAGE.format(html.escape(message)).encode()
            self._send(status, "text/html; charset=utf-8", page, _REFUSAL_POLICY)
        else:
            body = msgspec.json.encode({"error": message} | details)
            self._send(status, "application/json", body)

    def _send(
        self, status: int, content_type: str, body: bytes, headers: dict[str, str] | None = None
    ) -> None:
        self.send_response(status)
        for name, value in (_SECURITY_HEADERS | (headers or {})).items():
            self.send_header(name, value)
        if self._version:
            self.send_header("Corpusmill-Version", self._version)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        # Only the icon is cached, since a browser asks for it at every change of address.
        self.send_header("Cache-Control", "max-age=3600" if "svg" in content_type else "no-store")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Keep requests out of the terminal."""


def read_image(folder: str | None, name: str) -> tuple[str, bytes]:
    """Return the content type and the bytes of an image, which must lie inside the folder."""
    root = Path(folder or ".").expanduser().resolve()
    path = (root / name.replace("\0", "")).resolve()
    if not path.is_relative_to(root):
        raise CorpusmillError(f"{name} lies outside the image folder {root}, so it is not shown.")
    if not path.is_file():
        raise CorpusmillError(f"{name} is not in {root}. Name the images' folder with --image-dir.")
    data = read_bytes(path, 0, _MAX_IMAGE_BYTES + 1)
    kind = next(
        (kind for kind, magic in _IMAGE_MAGIC.items() if re.match(magic, data, re.DOTALL)), None
    )
    if kind is None or len(data) > _MAX_IMAGE_BYTES:
        raise CorpusmillError(
            f"{name} is not shown: only {', '.join(_IMAGE_MAGIC)} are, up to 64 MB."
        )
    return f"image/{kind}", data
