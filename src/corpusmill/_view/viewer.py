"""Starting the viewer, and showing it in a browser or a notebook."""

import os
import sys
import threading
import webbrowser
from collections.abc import Sequence
from typing import Any, Self

from corpusmill._base.console import Console
from corpusmill._view.server import Server
from corpusmill._view.settings import ViewOptions
from corpusmill._view.target import Target

_HEIGHT = 760  # The page is this many pixels high in a notebook.


class Viewer:
    """A page that is served in the background until `close`. `corpusmill.view` returns one."""

    def __init__(self, targets: Sequence[Any], options: ViewOptions, console: Console) -> None:
        settings = options.view
        self._server = Server(Target(targets, options).current, settings)
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True)
        self._thread.start()
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.port: int = self._server.server_address[1]
        if ":" in host:
            host = f"[{host}]"
        self._path = f"/?token={self._server.token}" if self._server.token else "/"
        self.url = f"http://{host}:{self.port}{self._path}"
        console.say_with_secret(f"The page is at {self.url}")
        if not settings.no_browser:
            self._show()

    def __repr__(self) -> str:
        return f"<Viewer at {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop serving the page, and free its port."""
        self._server.close()

    def _show(self) -> None:
        """Embed the page in the notebook that is running, or else open it in a browser."""
        modules: Any = sys.modules
        if "google.colab" in modules:
            path = {"path": self._path} if self._server.token else {}
            output = modules["google.colab"].output
            output.serve_kernel_port_as_iframe(self.port, height=_HEIGHT, **path)
        elif "ipykernel" in modules and modules["IPython"].get_ipython():
            display = modules["IPython"].display
            display.display(display.IFrame(self.url, "100%", _HEIGHT))
        elif _has_browser():
            threading.Thread(target=webbrowser.open, args=(self.url,), daemon=True).start()


def _has_browser() -> bool:
    """Without a screen, Linux would start a text browser, which takes over the terminal."""
    variables = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
    return sys.platform != "linux" or any(name in os.environ for name in variables)
