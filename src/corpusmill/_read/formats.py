"""What a file's name says of its format, and which files in a folder are not data."""

import re
from collections.abc import Sequence

FORMATS = (
    "corpusmill reads .jsonl, .json, .csv, .tsv, .txt, .md, .parquet, .arrow and .fasta, "
    "also compressed (gz, zst, bz2, xz) or inside tar and zip. "
    "If a file is one of these under another name, say which with --format."
)
HIDDEN = "hidden"
ARCHIVES = ("tar", "zip")

_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_SUFFIXES = {
    "jsonl": "jsonl ndjson jsonlines",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv tab",
    "txt": "txt text md markdown",
    "parquet": "parquet pq",
    "arrow": "arrow feather ipc",
    "fasta": "fasta fa faa fna",
    "tar": "tar tgz tbz2 txz",
    "zip": "zip",
}
_FORMAT_OF = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_DESCRIPTION = re.compile(r"(readme|licen[cs]e)\.(md|txt)|(dataset_(infos?|dict)|state)\.json")


def _base(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2].lower()


def is_compressed(path: str) -> bool:
    return bool(_COMPRESSED.search(_base(path))) or format_of(path) in (*ARCHIVES, "parquet")


def text_size(path: str, stored: int) -> int:
    """A guess. It decides which files share chunks, so changing it would move their cuts."""
    return stored * (4 if is_compressed(path) else 1)


def format_of(path: str) -> str | None:
    _, dot, suffix = _COMPRESSED.sub("", _base(path)).rpartition(".")
    return _FORMAT_OF.get(suffix) if dot else None


def is_hidden(path: str) -> bool:
    parts = (part for part in path.split("/") if part not in (".", ".."))
    return any(part.startswith((".", "~$")) or part == "__MACOSX" for part in parts)


def describes_data(path: str) -> bool:
    return bool(_DESCRIPTION.fullmatch(_base(path)))


def passed_over(paths: Sequence[str], format: str, among_data: bool = False) -> dict[str, str]:
    """Which of the files in a folder or archive are not read, and why."""
    # In a folder of plain texts a README is a text like any other.
    among_data = among_data or any(
        format_of(path) not in (None, "txt") and not describes_data(path) for path in paths
    )
    why = {}
    for path in paths:
        if among_data and describes_data(path):
            why[path] = "describes the data; name it to have it read"
        elif format == "auto" and not format_of(path):
            why[path] = "not a known format; see --format"
    return why
