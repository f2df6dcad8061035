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

_HEIGHT = 760  # pixels, in a notebook


class Viewer:
    """A page that is served in the background until `close`. Made by `corpusmill.view`."""

    def __init__(self, target: Any, options: ViewOptions, console: Console) -> None:
        settings = options.view
        with explain_os_errors(target):
            self._server = Server(_view_of(target, options), settings)
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True)
        self._thread.start()
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.port: int = self._server.server_address[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/"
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
        self._server.shutdown()
        self._server.server_close()

    def _show(self) -> None:
        modules: Any = sys.modules
        if "google.colab" in modules:
            modules["google.colab"].output.serve_kernel_port_as_iframe(self.port, height=_HEIGHT)
        elif "ipykernel" in modules and modules["IPython"].get_ipython():
            display = modules["IPython"].display
            display.display(display.IFrame(self.url, "100%", _HEIGHT))
        elif (
            sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()
        ):
            # Without a screen it would be a text browser, which takes the terminal.
            threading.Thread(target=webbrowser.open, args=(self.url,), daemon=True).start()


def _view_of(target: Any, options: ViewOptions) -> object:
    settings = options.view

    def view_of_corpus(corpus: Corpus) -> CorpusView:
        return CorpusView(documents_of(corpus), options.rows, options.examples, settings.image_dir)

    if isinstance(target, Corpus):
        return view_of_corpus(target)
    if isinstance(target, str) and is_url(target):
        return view_of_corpus(open_corpus(CorpusFolder(target)))
    path = Path(target).expanduser().absolute()
    if (path / CORPUS_MARKER).exists():
        return view_of_corpus(open_corpus(CorpusFolder(path)))
    layout = non_defaults(options.rows) | non_defaults(options.examples)
    if layout and path.exists():
        raise CorpusmillError(
            f"{flag(min(layout))} is for a corpus, and {display_path(path)} is none. Leave it out."
        )
    if (path / RUN_MARKER).exists():
        from corpusmill._train.run import Run
        from corpusmill._view.run import RunView

        return RunView(Run(path))
    from corpusmill._view.hdf5 import Hdf5View, hdf5_files

    if (path.is_dir() or path.suffix in (".h5", ".hdf5")) and (files := hdf5_files(path)):
        return Hdf5View(path, files, settings)
    what = "is not a corpus, a run or HDF5 output" if path.exists() else "does not exist"
    raise CorpusmillError(
        f"{display_path(path)} {what}. Name the --out of `prepare` or `train`, or a folder of .h5 "
        "files."
    )
