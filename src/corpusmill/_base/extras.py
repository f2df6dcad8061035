"""What the optional parts need, as the installed package's own metadata has it."""

import re
import shlex
import sys


def requirements(extra: str) -> list[str]:
    """Such as `torch>=2.9`. There are none to find where corpusmill runs from bare source."""
    from importlib import metadata

    try:
        lines = metadata.requires("corpusmill") or []
    except metadata.PackageNotFoundError:
        return []
    pairs = (line.partition(";") for line in lines)
    return [what for what, _, when in pairs if re.fullmatch(rf" ?extra == .{extra}.", when)]


def how_to_install(extra: str) -> str:
    """By the packages' names: corpusmill is in no index, where its name could be a stranger's."""
    in_a_clone = f'In a clone of corpusmill, run: pip install ".[{extra}]"'
    if not (packages := requirements(extra)):
        return in_a_clone
    command = shlex.join([sys.executable, "-m", "pip", "install", *packages])
    return f"{in_a_clone}. Or, anywhere:\n  {command}"
