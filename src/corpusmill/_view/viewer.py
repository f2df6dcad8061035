"""Starting the viewer, and showing it in a browser or a notebook."""

import os
import sys
import threading
import webbrowser
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, plain_os_errors
from corpusmill._base.files import shown
from corpusmill._base.ownership import CORPUS_MARKER, RUN_MARKER
from corpusmill._base.settings import build, chosen, flag
from corpusmill._base.urls import is_url
from corpusmill._corpus import Corpus, open_corpus
from corpusmill._rows.settings import ROW_SETTINGS
from corpusmill._store.folder import Folder
from corpusmill._view.corpus import CorpusView
from corpusmill._view.server import Server, is_local
from corpusmill._view.settings import ViewSettings

_HEIGHT = 760  # pixels, in a notebook


class Viewer:
    """A page that is served in the background until `close`. Made by `corpusmill.view`."""

    def __init__(self, target: Any, options: Mapping[str, Any], console: Console) -> None:
        settings = build(ViewSettings, options)
        with plain_os_errors(target):
            self._server = Server(_view_of(target, settings, options), settings)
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


def _view_of(target: Any, settings: ViewSettings, options: Mapping[str, Any]) -> object:
    layout = {
        name: value for kind in ROW_SETTINGS for name, value in chosen(build(kind, options)).items()
    }
    if isinstance(target, Corpus):
        return CorpusView(target._documents, layout, settings.image_dir)
    if isinstance(target, str) and is_url(target):
        return CorpusView(open_corpus(Folder(target))._documents, layout, settings.image_dir)
    path = Path(target).expanduser().absolute()
    if (path / CORPUS_MARKER).exists():
        return CorpusView(open_corpus(Folder(path))._documents, layout, settings.image_dir)
    if layout and path.exists():
        raise CorpusmillError(
            f"{flag(min(layout))} is for a corpus, and {shown(path)} is none. Leave it out."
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
        f"{shown(path)} {what}. Name the --out of `prepare` or `train`, or a folder of .h5 files."
    )
