"""Knowing our own folders by their marker files, so that none is read as input or written over."""

import os
from pathlib import Path
from typing import NamedTuple

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import Location, children, display_path, is_temporary
from corpusmill._base.units import first_few

CORPUS_MARKER = "corpusmill-corpus.txt"
SELECTION_MARKER = "corpusmill-selection.txt"
RUN_MARKER = "corpusmill-run.json"
TOKENIZER_MARKER = "corpusmill-tokenizer.json"
EXPORT_MARKER = ".corpusmill-export.jsonl"  # It is hidden, or `datasets` would read it as data.
MODEL_MARKER = ".corpusmill-model.json"
CHECKPOINT_MARKER = "state.bin"
# A call is about to make a run here. It is hidden, so that it is never read as input.
STARTING = ".corpusmill-starting.json"

_FOLDERS_OF_A_RUN = (
    "tokenizer",
    "corpus",
    "selection",
    "checkpoints",
    "model",
    "adapter",
    "evaluations",
)
_FILES_OF_A_RUN = (
    "metrics.jsonl",
    "references.jsonl",
    "samples.jsonl",
    "spikes.jsonl",
    "options.yaml",
)
_OPEN_FOLDERS = ("model", "adapter")  # A run keeps the files that the user adds to these.
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints", "lost+found", STARTING}


class RunFolder(NamedTuple):
    """A run, and which of its checkpoints was named, if one was."""

    path: Path  # For a checkpoint that was copied out of its run, this is the copy.
    checkpoint: Path | None = None

    def tokenizer(self) -> Path | None:
        folders = (self.path / "tokenizer", self.path / "model")
        return next((folder for folder in folders if (folder / "tokenizer.json").is_file()), None)


def state_files(run: Path) -> list[Path]:
    """List the copies of a run's state. Each checkpoint has one, in case the first is lost."""
    copies = sorted(run.glob(f"checkpoints/step-*[0-9]/{RUN_MARKER}"), reverse=True)
    return [run / RUN_MARKER, *copies] if (run / RUN_MARKER).exists() else copies


def find_run(name: str) -> RunFolder | None:
    """Return None for any other path, and for a Hub name."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if not os.path.isdir(path) or not state_files(path):
        return None
    if path.parent.name == "checkpoints" and path.name.startswith("step-"):
        return RunFolder(path.parent.parent, path)
    return RunFolder(path, path if (path / CHECKPOINT_MARKER).exists() else None)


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


def refuse_file_of_run(out: Path) -> None:
    """Refuse a file that a run would write over or delete, even if it has not written it yet."""
    path = out.resolve()
    if path.name in _FILES_OF_A_RUN and path.with_name(RUN_MARKER).exists():
        raise CorpusmillError(
            f"--out {display_path(out)} belongs to the run {display_path(path.parent)}, which "
            "would write over it. Name another file."
        )
    is_open = (p.name in _OPEN_FOLDERS and p.with_name(RUN_MARKER).exists() for p in path.parents)
    if not any(is_open):
        refuse_part_of_run(out)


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
