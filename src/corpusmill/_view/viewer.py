"""Starting the viewer, and showing it in a browser or a notebook."""

import os
import sys
import threading
import webbrowser
from pathlib import Path
from typing import Any, Self

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import display_path
from corpusmill._base.ownership import CORPUS_MARKER, RUN_MARKER
from corpusmill._base.settings import flag, non_defaults
from corpusmill._base.urls import is_url
from corpusmill._corpus import Corpus, documents_of, open_corpus
from corpusmill._store.folder import CorpusFolder
from corpusmill._view.corpus import CorpusView
from corpusmill._view.server import Server, is_local
from corpusmill._view.settings import ViewOptions

_HEIGHT = 760  # The page is this many pixels high in a notebook.


class Viewer:
    """A page that is served in the background until `close`. `corpusmill.view` returns one."""

    def __init__(self, target: Any, options: ViewOptions, console: Console) -> None:
        settings = options.view
        with explain_os_errors(target):
            self._server = Server(_view_of(target, options), settings)
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True)
        self._thread.start()
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.port: int = self._server.server_address[1]
        if ":" in host:
            host = f"[{host}]"
        self.url = f"http://{host}:{self.port}/"
        if not is_local(settings.host):
            console.warn(f"anyone who can reach {settings.host} can read this corpus.")
        console.say(f"The page is at {self.url}")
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
        self._server.shutdown()
        self._server.server_close()

    def _show(self) -> None:
        """Embed the page in the notebook that is running, or else open it in a browser."""
        modules: Any = sys.modules
        if "google.colab" in modules:
            modules["google.colab"].output.serve_kernel_port_as_iframe(self.port, height=_HEIGHT)
        elif "ipykernel" in modules and modules["IPython"].get_ipython():
            display = modules["IPython"].display
            display.display(display.IFrame(self.url, "100%", _HEIGHT))
        elif _has_browser():
            threading.Thread(target=webbrowser.open, args=(self.url,), daemon=True).start()


def _has_browser() -> bool:
    """Without a screen, Linux would start a text browser, which takes over the terminal."""
    variables = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
    return sys.platform != "linux" or any(name in os.environ for name in variables)


def _view_of(target: Any, options: ViewOptions) -> object:
    """Return the view that suits a `Corpus`, a URL or a path."""
    settings = options.view

    def view_of_corpus(corpus: Corpus) -> CorpusView:
        return CorpusView(
            documents_of(corpus), options.rows, options.per_document, settings.image_dir
        )

    if isinstance(target, Corpus):
        return view_of_corpus(target)
    if isinstance(target, str) and is_url(target):
        return view_of_corpus(open_corpus(CorpusFolder(target)))
    path = Path(target).expanduser().absolute()
    if (path / CORPUS_MARKER).exists() or CorpusFolder(path).is_selection:
        return view_of_corpus(open_corpus(CorpusFolder(path)))
    row_options = non_defaults(options.rows) | non_defaults(options.per_document)
    if row_options and path.exists():
        raise CorpusmillError(
            f"{flag(min(row_options))} is for a corpus, and {display_path(path)} is none. "
            "Leave it out."
        )
    if (path / RUN_MARKER).exists():
        from corpusmill._train.run import Run
        from corpusmill._view.run import RunView

        return RunView(Run(path))
    from corpusmill._view.hdf5 import Hdf5View, hdf5_files

    files = hdf5_files(path) if path.is_dir() or path.suffix in (".h5", ".hdf5") else []
    if files:
        return Hdf5View(path, files, settings)
    what = "is not a corpus, a run or HDF5 output" if path.exists() else "does not exist"
    raise CorpusmillError(
        f"{display_path(path)} {what}. Name the --out of `prepare` or `train`, "
        "or a folder of .h5 files."
    )
