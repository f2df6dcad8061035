"""A small read-only web server: the page's own files, and one view's answers as JSON."""

import errno
import ipaddress
import socket
import socketserver
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import msgspec

from corpusmill._base.errors import CorpusmillError, explain_os_errors, first_line
from corpusmill._view.query import Query
from corpusmill._view.settings import ViewSettings

_PORTS = range(8600, 8700)
_QUESTIONS = ("about", "row", "image", "warnings", "summary", "search", "curves", "batch")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
# The names under which Colab's proxy reaches a notebook's ports.
_COLAB = (
    ".colab.dev",
    ".colab.googleusercontent.com",
    "-colab.googleusercontent.com",
    ".codatalab-user-runtimes.internal",
)


class Server(ThreadingHTTPServer):
    allow_reuse_address = sys.platform != "win32"  # there it would share a busy port

    def __init__(self, view: object, settings: ViewSettings) -> None:
        self.view, self._settings = view, settings
        self.page = {f"/{file.name}": file for file in (files(__package__) / "page").iterdir()}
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
        socketserver.TCPServer.server_bind(self)  # without HTTPServer's slow look-up of the name

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # the page has moved on
            super().handle_error(request, client_address)

    def is_ours(self, host: str) -> bool:
        """Another site could otherwise point its own name at this address, and read the corpus."""
        settings, name = self._settings, ""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return (
                ipaddress.ip_address(name).is_loopback
                or not is_local(settings.host)
                or name in settings.allow_host
            )
        names = ["localhost", settings.host, *settings.allow_host]
        names += [socket.gethostname()] * (not is_local(settings.host))
        return name in map(str.lower, names) or (
            "google.colab" in sys.modules and name.endswith(_COLAB)
        )


def is_local(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        question = path.removeprefix("/api/")
        if not self.server.is_ours(self.headers.get("Host", "")):
            self._refuse(403, "The page is not served under this name. Add it with --allow-host.")
        elif file := self.server.page.get("/index.html" if path == "/" else path):
            self._send(
                200, _TYPES[file.name.rpartition(".")[2]] + "; charset=utf-8", file.read_bytes()
            )
        elif question not in _QUESTIONS or not hasattr(self.server.view, question):
            self._refuse(404, "There is no such page.")
        elif self.headers.get("Sec-Fetch-Site") == "cross-site":
            self._refuse(403, "Only the page itself may ask this.")
        else:
            self._answer(question, Query(parse_qsl(query)))

    def _answer(self, question: str, query: Query) -> None:
        try:
            with explain_os_errors("a file"):
                answer = getattr(self.server.view, question)(query)
        except CorpusmillError as error:
            self._refuse(400, str(error))
        except Exception as error:
            self._refuse(500, f"The viewer failed ({type(error).__name__}: {first_line(error)}).")
            raise
        else:
            self._send(
                200,
                *(
                    answer
                    if question == "image"
                    else ("application/json", msgspec.json.encode(answer))
                ),
            )

    def _refuse(self, status: int, message: str) -> None:
        message = message.encode(errors="replace").decode()
        self._send(status, "application/json", msgspec.json.encode({"error": message}))

    def _send(self, status: int, kind: str, body: bytes) -> None:
        self.send_response(status)
        for name, value in (
            _HEADERS | {"Content-Type": kind, "Content-Length": str(len(body))}
        ).items():
            self.send_header(name, value)
        # A browser asks for the icon at every change of address.
        self.send_header("Cache-Control", "max-age=3600" if "svg" in kind else "no-store")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
