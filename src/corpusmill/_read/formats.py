"""The table of formats, and what a file's name or first bytes say about its content.

To add a format, write a module with a function `(stream, file) -> Iterator[RecordBlock]`, give it
a row in `FORMATS`, and run `make keywords`. `--help` imports this module, so it must stay light.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from corpusmill._base.units import MB


class InputFormat(NamedTuple):
    """A format in which records are stored."""

    name: str  # This is its value for --format.
    reader: str  # This is "module.function" in this package. It is imported when it is first used.
    suffixes: tuple[str, ...]  # The message that lists the formats shows these.
    rare_suffixes: tuple[str, ...] = ()
    magic: tuple[bytes, ...] = ()  # These first bytes tell the format, whatever the name.
    is_text: bool = True  # The reader of a text format is given UTF-8, whatever the encoding was.
    has_user_fields: bool = True  # Only records whose fields the user names can be examples.
    is_compressed: bool = False  # The format compresses its text itself.
    memory: int = 0  # The libraries of the reader's module need this much.
    is_raw: bool = False  # Its text has to be extracted, by a library of the `formats` extra.
    names: str = ""  # This pattern is for the files that a suffix does not tell.
    revision: int = 0  # It rises when a raw format gives other text: see `raw.extraction`.


def _raw(name: str, reader: str, *suffixes: str, **others: Any) -> InputFormat:
    usual: dict[str, Any] = {"is_text": False, "has_user_fields": False, "memory": 30 * MB}
    return InputFormat(name, f"raw.{reader}", suffixes, is_raw=True, **usual | others)


_TABLE = (
    InputFormat("jsonl", "json_files.read_json_lines", ("jsonl",), ("ndjson", "jsonlines")),
    InputFormat("json", "json_files.read_json", ("json",)),
    InputFormat("csv", "csv_files.read_csv", ("csv",)),
    InputFormat("tsv", "csv_files.read_tsv", ("tsv",), ("tab",)),
    InputFormat(
        "txt", "text.read_text", ("txt", "md"), ("text", "markdown"), has_user_fields=False
    ),
    InputFormat(
        "parquet",
        "columnar.read_parquet",
        ("parquet",),
        ("pq",),
        magic=(b"PAR1\x15",),
        is_text=False,
        is_compressed=True,
        memory=130 * MB,
    ),
    InputFormat(
        "arrow",
        "columnar.read_arrow",
        ("arrow",),
        ("feather", "ipc"),
        magic=(b"ARROW1\0",),
        is_text=False,
        memory=130 * MB,
    ),
    InputFormat(
        "fasta", "fasta.read_fasta", ("fasta",), ("fa", "faa", "fna"), has_user_fields=False
    ),
    _raw("html", "web.read_html", "html", "htm", "xhtml", revision=1),
    _raw("warc", "crawls.read_crawl", "warc", "wet", magic=(b"WARC/1.", b"WARC/0."), revision=1),
    _raw(
        "wikipedia",
        "wikipedia.read_dump",
        names=r".*(wik|pages).*\.xml(-p\d+p\d+)?",
        magic=(b"<mediawiki",),
        revision=1,
    ),
    _raw("wikiextractor", "wikipedia.read_extracted", names=r"wiki_\d+", magic=(b'<doc id="',)),
    _raw("epub", "epub.read_epub", "epub", is_compressed=True, revision=1),
    _raw("subtitles", "subtitles.read_subtitles", "srt", "vtt", magic=(b"WEBVTT",), revision=1),
    _raw("pdf", "documents.read_pdf", "pdf", magic=(b"%PDF-",), revision=1),
    _raw("docx", "documents.read_word", "docx", is_compressed=True, revision=1),
    _raw(
        "xlsx",
        "excel.read_excel",
        *("xlsx", "xlsm"),
        has_user_fields=True,
        is_compressed=True,
        memory=250 * MB,
        revision=1,
    ),
)
FORMATS = {format.name: format for format in _TABLE}

# An archive holds files, not records, so it is no format.
ARCHIVE_SUFFIXES = {"tar": "tar", "tgz": "tar", "tbz2": "tar", "txz": "tar", "zip": "zip"}

_BY_SUFFIX = {
    suffix: format for format in _TABLE for suffix in (*format.suffixes, *format.rare_suffixes)
}
_UNREAD_DOCUMENTS = ("doc", "odt", "rtf", "pages", "mobi", "djvu", "xls", "xlsb", "ods")
_COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")

_ABOUT_A_DUMP = re.compile(
    r".*multistream-index\d*\.txt(-p\d+p\d+)?|\w*wik\w*-(\d{8}|latest)-(md5|sha1)sums\.txt"
)
_ABOUT_A_DUMP_BESIDE_IT = re.compile(r"(.*[-_.])?index\d*\.txt\.bz2|dumpstatus\.json")


def known_formats_message() -> str:
    *others, last = (f".{suffix}" for format in FORMATS.values() for suffix in format.suffixes)
    return (
        f"corpusmill reads {', '.join(others)} and {last}, and Wikipedia's dumps, "
        "also compressed (gz, zst, bz2, xz) or inside tar and zip. "
        "If a file is one of these under another name, say which with --format."
    )


def file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2].lower()


def _suffix(path: str) -> str:
    """Return the suffix that comes before any of compression: `csv` for `a.CSV.gz`."""
    _, dot, suffix = _COMPRESSION_SUFFIX.sub("", file_name(path)).rpartition(".")
    return suffix if dot else ""


def format_by_name(path: str) -> InputFormat | None:
    if format := _BY_SUFFIX.get(_suffix(path)):
        return format
    name = _COMPRESSION_SUFFIX.sub("", file_name(path))
    return next((x for x in FORMATS.values() if x.names and re.fullmatch(x.names, name)), None)


def expected_format(path: str, named: str) -> InputFormat | None:
    """Return the format that --format has `named`, or else the one that the path tells."""
    return FORMATS.get(named) or format_by_name(path)


def revisions_for(path: str, named: str) -> dict[str, int]:
    """Return the revisions above 0 of the formats that a file may turn out to hold.

    A raw format's first bytes count more than its name: a downloaded `a.html` may be a PDF.
    """
    expected = None if archive_by_name(path) else expected_format(path, named)
    if expected and not expected.is_raw:
        return {}
    return {name: format.revision for name, format in FORMATS.items() if format.revision}


def format_by_magic(head: bytes) -> InputFormat | None:
    return next((format for format in FORMATS.values() if head.startswith(format.magic)), None)


def archive_by_name(path: str) -> str | None:
    """Return "tar" or "zip" if the name is that of an archive."""
    return ARCHIVE_SUFFIXES.get(_suffix(path))


def has_known_suffix(path: str) -> bool:
    return bool(format_by_name(path) or archive_by_name(path))


def known_suffix(path: str) -> str:
    """Return a format's or an archive's suffix, with any of compression, such as `.csv.gz`."""
    suffix, compression = _suffix(path), _COMPRESSION_SUFFIX.search(file_name(path))
    is_known = suffix in _BY_SUFFIX or suffix in ARCHIVE_SUFFIXES
    return f".{suffix}{compression[0] if compression else ''}" if is_known else ""


def is_unread_document(path: str) -> bool:
    """Tell whether the name is that of a document or a table in a format that is not read."""
    return _suffix(path) in _UNREAD_DOCUMENTS and not format_by_name(path)


def is_raw(path: str) -> bool:
    format = format_by_name(path)
    return bool(format and format.is_raw)


def is_compressed(path: str) -> bool:
    """Tell whether the name is that of a compressed file, an archive or a compressed format."""
    suffix = _suffix(path)
    if suffix in ARCHIVE_SUFFIXES or _COMPRESSION_SUFFIX.search(file_name(path)):
        return True
    return suffix in _BY_SUFFIX and _BY_SUFFIX[suffix].is_compressed


def text_size(path: str, stored_size: int) -> int:
    """Guess how much text a file holds.

    The guess decides which files share chunks, so changing it would move the chunks' boundaries.
    """
    return 4 * stored_size if is_compressed(path) else stored_size


def library_memory(paths: Iterable[str]) -> int:
    """Return the memory that the readers of these files need for their libraries."""
    present = {format_by_name(path) for path in paths}
    # An archive, or a file with an unknown suffix, may hold Parquet or Arrow.
    possible = [x for x in FORMATS.values() if x in present or (None in present and not x.is_raw)]
    by_module = {format.reader.rpartition(".")[0]: format.memory for format in possible}
    return sum(by_module.values())


def is_hidden(path: str) -> bool:
    """Tell whether any part of a relative path is hidden, or litter from Office or macOS."""
    parts = (part for part in path.split("/") if part not in (".", ".."))
    return any(part.startswith((".", "~$")) or part == "__MACOSX" for part in parts)


def about_dumps(paths: Sequence[str]) -> list[str]:
    """Return the files that only describe a Wikipedia dump, though their suffix is a text's."""
    found, doubtful = [], []
    for path in paths:
        name = file_name(path)
        if _ABOUT_A_DUMP.fullmatch(_COMPRESSION_SUFFIX.sub("", name)):
            found.append(path)
        elif _ABOUT_A_DUMP_BESIDE_IT.fullmatch(name):
            doubtful.append(path)
    has_dump = doubtful and FORMATS["wikipedia"] in map(format_by_name, paths)
    return found + doubtful if has_dump else found
