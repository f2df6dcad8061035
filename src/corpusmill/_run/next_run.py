"""Naming the folder for a new run, where an old one cannot take a call."""

import re
from itertools import count
from pathlib import Path

from corpusmill._base.files import display_path


def free_folder(run: Path) -> str:
    """Return bot-2 after bot, and bot-3 after that."""
    stem = re.sub(r"-\d$", "", run.name)
    paths = (run.with_name(f"{stem}-{number}") for number in count(2))
    return display_path(next(path for path in paths if not path.exists()))
