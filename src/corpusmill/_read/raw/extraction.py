"""A raw record: a line of JSON that says what it is, and then its bytes as the file had them.

A reader cuts out the records. An extractor, `(content, **options)`, gives one's fields in a worker.

**When a reader or an extractor comes to give other text,** raise `revision` in its format's row in
`formats.py`. It enters the digest of that format's records, and so the key of their chunks, and the
stamp of each file that may hold the format. So `prepare` reads those files again, makes only the
chunks that hold the format again, and says why. Stored corpora, and the runs on them, stay as they
are. A new format starts at 1, which has the archives that passed it over read again.

**What is not stored is counted,** under a reason such as "hidden-text", in one of three ways:

    a whole record         raise `NoTextError`, or give its header `left_out`
    a part of a record     the extractor returns `Extracted(fields, [Omission(...)])`
    a part of a file       the reader calls `file.omit(reason, number, detail, count)`

The first goes into skipped.jsonl. The others are stored with the chunk and with the file's stamp,
and go into omitted.jsonl, the summary and `--json`, each with its file and place.

Any other exception of an extractor makes its record a bad one. That of a reader, also a
`NoTextError`, makes the rest of its file one bad record. Only a `CorpusmillError`, which is for a
wrong call, and a failure of the machine end a job under --on-error skip.
"""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import msgspec

from corpusmill._base.errors import CorpusmillError, first_line, require
from corpusmill._read.blocks import RAW, BlockBuilder, InputFile

Fields = dict[str, str]


class RawHeader(msgspec.Struct, omit_defaults=True):
    """All that the extraction may depend on, since a chunk's key covers only the records."""

    extractor: str  # This is "module.function" in this package.
    fields: Fields = {}  # The reader already knows these, such as a page's URL.
    options: dict[str, Any] = {}
    left_out: str = ""  # The record is not wanted, for this reason.


class Omission(NamedTuple):
    """Parts of a kept record that were left out or could not be read. Give one for each reason."""

    reason: str  # The summary says "3 scanned-page".
    detail: str  # It says which and why, in lower case and with no stop: "pages 2, 5 need OCR".
    parts: int = 1


class Extracted(NamedTuple):
    """What an extractor gives. One that omits nothing may return just the fields."""

    fields: Fields
    omissions: Sequence[Omission] = ()


class NoTextError(Exception):
    """A raw record gives no text. Unless it `is_fault`, that is counted and stops no job."""

    def __init__(self, reason: str, detail: str, is_fault: bool = True) -> None:
        super().__init__(detail)
        self.reason, self.detail, self.is_fault = reason, detail, is_fault


def library(module: str, what: str) -> ModuleType:
    return require(module, "formats", f"Reading {what}")


def begin(file: InputFile, unit: str) -> BlockBuilder:
    file.unit = unit
    if not file.wanted.whole:
        file.text_key = file.text_key or "text"
    return BlockBuilder(file)


def add(builder: BlockBuilder, number: int, header: RawHeader, content: bytes = b"") -> None:
    builder.add(msgspec.json.encode(header) + b"\n" + content, number, RAW)


def extract(record: bytes) -> Extracted:
    """The fields are the record's `text`, `title` and `url`, each of which may be empty."""
    line, _, content = record.partition(b"\n")
    header = msgspec.json.decode(line, type=RawHeader)
    if header.left_out:
        name = header.fields.get("url") or header.fields.get("title", "")
        raise NoTextError(header.left_out, name[:200], is_fault=False)
    module, _, function = header.extractor.partition(".")
    extractor = getattr(import_module(f"{__package__}.{module}"), function)
    try:
        found: Fields | Extracted = extractor(content, **header.options)
    except (NoTextError, CorpusmillError, MemoryError):  # The last two are no fault of the record.
        raise
    except Exception as error:  # Damage can make a library raise anything.
        cause = f"{type(error).__name__}: {first_line(error)}"
        detail = f"its text cannot be extracted ({cause}). Download or save it again"
        raise NoTextError("invalid-document", detail) from error
    fields, omissions = found if isinstance(found, Extracted) else (found, ())
    return Extracted({"text": "", "title": "", "url": ""} | fields | header.fields, omissions)
