"""Telling the user which files were not read, and how they could be."""

from collections import defaultdict

from corpusmill._base.console import Console
from corpusmill._base.files import display_path
from corpusmill._base.units import first_few, plural
from corpusmill._read.formats import UNKNOWN_FORMAT, known_formats_message

_NEVER_TEXT = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".ico", ".css", ".woff", ".woff2")


def tell_of_passed_over(reasons: dict[str, str], files_read: int, console: Console) -> None:
    """List the files by reason. If they are most of what could be text, warn."""
    by_reason = defaultdict(list)
    for path, reason in reasons.items():
        by_reason[reason].append(display_path(path))
    for reason, paths in by_reason.items():
        console.say(f"  Passed over {first_few(paths)} ({reason}).")

    unknown = sum(not path.lower().endswith(_NEVER_TEXT) for path in by_reason[UNKNOWN_FORMAT])
    if unknown > files_read:
        total = plural(files_read + unknown, "file")
        console.warn(f"only {files_read:,} of {total} were read. {known_formats_message()}")
