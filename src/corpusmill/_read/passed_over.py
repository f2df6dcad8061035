"""Which files of a folder or an archive are not read, and telling the user how they could be."""

import re
from collections import defaultdict
from collections.abc import Sequence

from corpusmill._base.console import Console
from corpusmill._base.files import display_path
from corpusmill._base.units import first_few, plural
from corpusmill._read.formats import (
    FORMATS,
    about_dumps,
    file_name,
    format_by_name,
    has_known_suffix,
    is_raw,
    known_formats_message,
)
from corpusmill._read.settings import ReadSettings

# These are reasons for which a file is passed over.
HIDDEN = "hidden"
UNKNOWN_FORMAT = "not a known format; see --format"
ABOUT_A_DUMP = "a dump's index or checksums, and no text"
NOT_IN_THE_RUN = "the run began without it"

_DATASETS_CACHE = re.compile(r"cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow$")
_DESCRIPTION = re.compile(r"(readme|licen[cs]e)\.(md|txt)|(dataset_(infos?|dict)|state)\.json")
_NEVER_TEXT = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".ico", ".css", ".woff", ".woff2")


def reasons_to_pass_over(
    paths: Sequence[str], settings: ReadSettings, among_data: bool = False
) -> dict[str, str]:
    """Return those files of a folder or an archive that are not read, each with the reason.

    A README is passed over only among data. In a folder of plain texts it is one more text.
    """
    indices = set(about_dumps(paths) if settings.passes_over_indices else ())
    among_data = among_data or any(map(_is_data, paths))
    saved_data_sets = {
        path.removesuffix("state.json") for path in paths if path.endswith("state.json")
    }
    reasons = {}
    for path in paths:
        if path in indices:
            reasons[path] = ABOUT_A_DUMP
        elif among_data and _describes_data(path):
            reasons[path] = "describes the data; name it to have it read"
        elif saved_data_sets and _DATASETS_CACHE.sub("", path) in saved_data_sets:
            reasons[path] = "left in a saved data set by a later `map`, and no part of it"
        elif settings.format == "auto" and (
            not has_known_suffix(path) or _is_later(path, settings)
        ):
            reasons[path] = UNKNOWN_FORMAT
        elif settings.format == "auto" and not settings.reads_raw and is_raw(path):
            reasons[path] = NOT_IN_THE_RUN
    return reasons


def _is_later(path: str, settings: ReadSettings) -> bool:
    return any(format_by_name(path) is FORMATS[name] for name in settings.later_formats)


def _describes_data(path: str) -> bool:
    return bool(_DESCRIPTION.fullmatch(file_name(path)))


def _is_data(path: str) -> bool:
    """Tell whether a file is data of another kind than a README could be."""
    is_plain_text = format_by_name(path) is FORMATS["txt"] or is_raw(path)
    return not is_plain_text and has_known_suffix(path) and not _describes_data(path)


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
