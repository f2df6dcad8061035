"""Keeping a command's output file away from what a run writes, and later replaces or deletes."""

from pathlib import Path

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import display_path
from corpusmill._base.ownership import RUN_MARKER, refuse_part_of_run

_FILES_OF_A_RUN = ("metrics.jsonl", "references.jsonl", "samples.jsonl")
_OPEN_FOLDERS = ("model", "adapter")  # A run keeps the files that the user adds to these.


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
