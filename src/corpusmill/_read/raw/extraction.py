"""A raw record: a line of JSON that says what it is, and then its bytes as the file had them."""

from importlib import import_module
from types import ModuleType
from typing import Any

import msgspec

from corpusmill._base.errors import require
from corpusmill._read.blocks import RAW, BlockBuilder, InputFile

Fields = dict[str, str]


class RawHeader(msgspec.Struct, omit_defaults=True):
    """All that the extraction may depend on, since a chunk's key covers only the records."""

    extractor: str  # This is "module.function" in this package.
    fields: Fields = {}  # The reader already knows these, such as a page's URL.
    options: dict[str, Any] = {}
    left_out: str = ""  # The record is not wanted, for this reason.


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


def extract(record: bytes) -> Fields:
    """Return the record's `text`, `title` and `url`, each of which may be empty."""
    line, _, content = record.partition(b"\n")
    header = msgspec.json.decode(line, type=RawHeader)
    if header.left_out:
        name = header.fields.get("url") or header.fields.get("title", "")
        raise NoTextError(header.left_out, name[:200], is_fault=False)
    module, _, function = header.extractor.partition(".")
    extractor = getattr(import_module(f"{__package__}.{module}"), function)
    found: Fields = extractor(content, **header.options)
    return {"text": "", "title": "", "url": ""} | found | header.fields
