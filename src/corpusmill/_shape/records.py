"""Parsing one record's bytes, or saying why that cannot be done."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from corpusmill._read import fields
from corpusmill._read.blocks import BAD, JSON, LINE
from corpusmill._read.encodings import NAME_THE_ENCODING
from corpusmill._read.json_cursor import TOO_DEEP

SKIP_ADVICE = "or leave such records out with --on-error skip. Finished work is kept."


class BadRecordError(Exception):
    is_fault = True  # it stops the job, unless --on-error skip

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.detail = reason, detail


class LeftOutError(BadRecordError):
    """The settings ask for such a record to be skipped."""

    is_fault = False


def decode(data: bytes) -> str:
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        near = data[max(0, error.start - 20) : error.end + 20].decode(errors="replace").strip()
        raise BadRecordError(
            "invalid-encoding", f"the text is not UTF-8 near {near!r}. {NAME_THE_ENCODING}"
        ) from None


def without_surrogates(text: str) -> str:
    """Halves that belong together are joined, and a lone one becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def parse(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except (ValueError, RecursionError):
        pass
    # Python writes NaN and lone surrogates, and joined files have a byte-order mark inside.
    try:
        return json.loads(decode(data).lstrip("\ufeff"), strict=False)
    except RecursionError:
        raise BadRecordError("too-deep", TOO_DEEP) from None
    except ValueError as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        raise BadRecordError("invalid-json", f"not valid JSON ({cause}). Mend the line") from None


def whole(data: bytes, kind: int) -> Any:
    """A record with all its fields. That of a plain text is called `text`."""
    record = parse(data) if kind == JSON else plain_text(data, kind)
    return {"text": record} if isinstance(record, str) else record


def plain_text(data: bytes, kind: int) -> str:
    if kind == BAD:
        raise BadRecordError(*data.decode().split("\t", 1))
    return decode(data[:-1] if kind == LINE else data)


def field(record: Any, key: str) -> Any:
    value = fields.lookup(record, key)
    if value is fields.MISSING:
        names = (name for name, _ in fields.leaves(record))
        raise BadRecordError("missing-field", fields.missing_field_message(key, names))
    return value


def as_text(value: Any, key: str) -> str:
    """Null is empty. A number is what a spreadsheet made of a text such as 1984."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value) if value == value else ""  # pandas writes a missing text as NaN
    kind = (
        "an object" if isinstance(value, dict) else "a list" if isinstance(value, list) else value
    )
    raise BadRecordError("not-text", f"the field {key} holds {kind}, not text. Name a text field")


def text_of(data: bytes, key: str) -> str:
    try:
        return _only(key)(data).text  # type: ignore[no-any-return]
    except (ValueError, RecursionError):
        record = parse(data)
        return as_text(record if isinstance(record, str | None) else field(record, key), key)


@lru_cache
def _only(key: str) -> Callable[[bytes], Any]:
    """A parser for the usual case that builds no other field."""
    shape = msgspec.defstruct("Record", [("text", str)], rename={"text": key}, gc=False)
    return msgspec.json.Decoder(shape).decode
