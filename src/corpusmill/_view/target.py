"""What is being viewed. Its view is made anew whenever the folder has been written again."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import children, display_path, is_temporary, location, stamp_of
from corpusmill._base.hashing import digest
from corpusmill._base.ownership import CORPUS_MARKER, STARTING, state_files
from corpusmill._base.settings import flag, non_defaults
from corpusmill._corpus import Corpus, documents_of, open_documents
from corpusmill._store.documents import Documents
from corpusmill._store.folder import CorpusFolder
from corpusmill._view.corpus import CorpusView
from corpusmill._view.server import Current
from corpusmill._view.settings import ViewOptions

# A bucket or a huge folder is looked at for no more than this share of the time.
_TIME_SHARE = 0.05
_PATIENCE = 3.0  # A command that was started just now makes its folder within so many seconds.


class _Found(NamedTuple):
    stamp: object  # This JSON value changes with all that the view keeps in memory.
    make_view: Callable[[], object]


class Target:
    def __init__(self, given: Sequence[Any], options: ViewOptions) -> None:
        """Refuse what cannot be shown now. Later it may come and go."""
        self._options = options
        self._given = list(map(_place_of, given))
        self._lock = threading.Lock()
        self._instance = os.urandom(8).hex()  # Another viewer on this port may have other options.
        self._next_look = 0.0
        self._current = Current("", None)
        deadline = time.monotonic() + _PATIENCE
        with explain_os_errors("The folder"):
            while any(map(_is_not_there_yet, self._given)) and time.monotonic() < deadline:
                time.sleep(0.05)
            if problem := self.current().problem:
                raise CorpusmillError(problem)
            if moved := options.view.corpus:
                from corpusmill._view.run_corpora import refuse_unused

                refuse_unused(moved, list(filter(_is_run, self._given)))

    def current(self) -> Current:
        with self._lock:
            if time.monotonic() >= self._next_look:
                try:
                    with explain_os_errors("The folder"):
                        self._look()
                except CorpusmillError as error:
                    self._current = Current(digest(self._instance, ascii(error)), None, str(error))
            return self._current

    def _look(self) -> None:
        began = time.monotonic()
        found = self._find_one(self._given[0]) if len(self._given) == 1 else self._find_runs()
        self._next_look = began + (time.monotonic() - began) / _TIME_SHARE
        version = digest(self._instance, ascii(found.stamp))
        if version != self._current.version:
            self._current = Current(version, found.make_view())

    def _find_one(self, place: Any) -> _Found:
        if isinstance(place, Documents):
            return _Found(place.fingerprint, partial(self._corpus_view, place))
        folder = CorpusFolder(place)
        if folder.is_remote or (place / CORPUS_MARKER).exists() or folder.is_selection:
            try:
                stamp = stamp_of(folder.manifest.stat())
            except FileNotFoundError:  # Opening it gives the reason.
                stamp = ""
            return _Found(stamp, lambda: self._corpus_view(open_documents(folder)))
        if place.exists():
            self._refuse_row_options(place)
        if _is_run(place):
            from corpusmill._view.run import RunView, stamp_of_run

            moved = self._options.view.corpus
            return _Found(stamp_of_run(place, moved), partial(RunView, place, moved))
        return self._find_hdf5(place)

    def _corpus_view(self, documents: Documents) -> CorpusView:
        options = self._options
        return CorpusView(documents, options.rows, options.per_document, options.view.image_dir)

    def _find_hdf5(self, path: Path) -> _Found:
        from corpusmill._view.hdf5 import Hdf5View, hdf5_files, stamp_of_files

        files = hdf5_files(path) if path.is_dir() or path.suffix in (".h5", ".hdf5") else []
        if not files:
            what = "is not a corpus, a run or HDF5 output" if path.exists() else "does not exist"
            raise CorpusmillError(
                f"{display_path(path)} {what}. Name the --out of `prepare` or `train`, "
                "or a folder of .h5 files."
            )
        settings = self._options.view
        return _Found(stamp_of_files(files, settings), partial(Hdf5View, path, files, settings))

    def _find_runs(self) -> _Found:
        from corpusmill._view.comparison import MOST_RUNS, ComparisonView

        if not 0 < len(self._given) <= MOST_RUNS:
            raise CorpusmillError(f"Name 1 to {MOST_RUNS} runs, not {len(self._given)}.")
        for place in self._given:
            if not _is_run(place):
                name = place.folder if isinstance(place, Documents) else display_path(place)
                raise CorpusmillError(
                    f"{name} is not a run, and only runs are compared. Check it, or view it alone."
                )
        runs = list(map(self._find_one, self._given))
        stamps = [run.stamp for run in runs]
        return _Found(stamps, lambda: ComparisonView([run.make_view() for run in runs]))

    def _refuse_row_options(self, path: Path) -> None:
        if given := non_defaults(self._options.rows) | non_defaults(self._options.per_document):
            raise CorpusmillError(
                f"{flag(min(given))} is for a corpus, and {display_path(path)} is none. "
                "Leave it out."
            )


def _is_run(place: Any) -> bool:
    if not isinstance(place, Path):
        return False
    # After a kill at the start, another command may have filled the folder.
    is_empty = all(path.name.startswith(".") or is_temporary(path) for path in children(place))
    return (is_empty and (place / STARTING).exists()) or bool(state_files(place))


def _is_not_there_yet(place: Any) -> bool:
    is_folder = isinstance(place, Path) and not place.is_file()
    return is_folder and all(map(is_temporary, children(place)))


def _place_of(given: Any) -> Any:
    """Return a path or URL to follow, or the documents of an older version that was asked for."""
    if isinstance(given, Corpus):
        documents = documents_of(given)
        is_current = open_documents(documents.folder).fingerprint == given.fingerprint
        return documents.folder.path if is_current else documents
    if not isinstance(given, str | os.PathLike):
        raise CorpusmillError(f"TARGET is a path or a corpus, not {given!r:.60}.")
    return location(given)
