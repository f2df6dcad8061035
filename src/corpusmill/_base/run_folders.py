"""Telling whether a path is a run or a checkpoint, for the stages that lie below training."""

import os
from pathlib import Path
from typing import NamedTuple

from corpusmill._base.ownership import RUN_MARKER

CHECKPOINT_MARKER = "state.bin"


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
