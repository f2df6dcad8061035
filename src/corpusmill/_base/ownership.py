"""The files by which our own folders are known, so that none is read as input or written over."""

import os
from pathlib import Path

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import Location, children, display_path, is_temporary
from corpusmill._base.units import first_few

CORPUS_MARKER = "corpusmill-corpus.txt"
SELECTION_MARKER = "corpusmill-selection.txt"
RUN_MARKER = "corpusmill-run.json"
TOKENIZER_MARKER = "corpusmill-tokenizer.json"
EXPORT_MARKER = ".corpusmill-export.jsonl"  # It is hidden, or `datasets` would read it as data.
MODEL_MARKER = ".corpusmill-model.json"

_FOLDERS_OF_A_RUN = (
    "tokenizer",
    "corpus",
    "selection",
    "checkpoints",
    "model",
    "adapter",
    "evaluations",
)
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints", "lost+found"}


def refuse_part_of_run(out: Location, option: str = "--out") -> None:
    """Refuse a folder that a run keeps its own files in, and any folder within one."""
    if not isinstance(out, Path):
        return
    real = Path(os.path.realpath(out))
    for path in (out, *out.parents, real, *real.parents):
        if path.name.lower() in _FOLDERS_OF_A_RUN and os.path.exists(path.parent / RUN_MARKER):
            raise CorpusmillError(
                f"{option} {display_path(out)} belongs to the run {display_path(path.parent)}, "
                "and only that run's own command writes there. Name a folder outside it."
            )


def refuse_foreign(out: Location, marker: str, what: str, option: str = "--out") -> None:
    """Refuse a folder that holds files but not our marker, so that we never write among others'."""
    if isinstance(out, Path) and out.is_file():
        raise CorpusmillError(
            f"{option} {display_path(out)} is a file. Name a new or empty folder."
        )
    found = sorted({path.name for path in children(out) if not is_temporary(path)} - _LITTER)
    if found and marker not in found:
        raise CorpusmillError(
            f"{option} {display_path(out)} holds other files ({first_few(found)}) and is not "
            f"{what}. "
            "Name a new or empty folder."
        )
