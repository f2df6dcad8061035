"""Parsing one record's bytes and reading its fields, or saying why that cannot be done."""

import json
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from corpusmill._read import fields
from corpusmill._read.blocks import BAD, JSON, LINE, RAW
from corpusmill._read.encodings import NAME_THE_ENCODING
from corpusmill._read.json_cursor import TOO_DEEP
from corpusmill._read.raw.extraction import Extracted, NoTextError, extract

SKIP_ADVICE = "or leave such records out with --on-error skip. Finished work is kept."


class BadRecordError(Exception):
    """A record cannot become a document.

    The summary counts it under `reason`. `detail` gives the cause and the next step. It starts in
    lower case and has no final stop, because it goes between the record's place and `SKIP_ADVICE`.
    """

    is_fault = True  # A fault stops the job, unless --on-error skip is given.

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.detail = reason, detail


class LeftOutError(BadRecordError):
    """A shape leaves this record out on purpose. It is counted, and never stops the job."""

    is_fault = False


class GrownTooLargeError(BadRecordError):
    """A record has passed --max-record-size while it was shaped."""


def decode(data: bytes) -> str:
    """Decode UTF-8. Surrogates are let through, for `without_surrogates` to repair later."""
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        near = data[max(0, error.start - 20) : error.end + 20].decode(errors="replace").strip()
        raise BadRecordError(
            "invalid-encoding", f"the text is not UTF-8 near {near!r}. {NAME_THE_ENCODING}"
        ) from None


def without_surrogates(text: str) -> str:
    """Join each pair of surrogates into its character, and replace a lone one with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def parse(data: bytes) -> Any:
    """Parse JSON with msgspec, which is fast, or else with `json`, which is lenient."""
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


def parse_record(data: bytes, kind: int) -> Any:
    """Return a record with all its fields. A plain text becomes the one field `text`."""
    if kind == RAW:
        return dict(extracted(data).fields)
    record = parse(data) if kind == JSON else plain_text(data, kind)
    return {"text": record} if isinstance(record, str) else record


def kept_values(data: bytes, kind: int, keys: tuple[str, ...]) -> list[Any]:
    """Return the values of the fields that --keep-field names, and None for a missing one."""
    record = parse_record(data, kind)
    values = (fields.lookup(record, key) for key in keys)
    return [None if value is fields.MISSING else value for value in values]


@lru_cache(1)  # A record is asked for its text, its omissions and any kept fields.
def extracted(data: bytes) -> Extracted:
    try:
        return extract(data)
    except NoTextError as error:
        kind = BadRecordError if error.is_fault else LeftOutError
        raise kind(error.reason, error.detail) from None


def plain_text(data: bytes, kind: int) -> str:
    """Return the text of a record that is not JSON, or raise the error that its reader found."""
    if kind == BAD:
        reason, detail = data.decode().split("\t", 1)
        raise BadRecordError(reason, detail)
    return decode(data[:-1] if kind == LINE else data)


def field(record: Any, key: str) -> Any:
    """Return the value of a field that the record must have."""
    value = fields.lookup(record, key)
    if value is fields.MISSING:
        names = (name for name, _ in fields.leaves(record))
        raise BadRecordError("missing-field", fields.missing_field_message(key, names))
    return value


def as_text(value: Any, key: str) -> str:
    """Return a field's value as text. Null is empty, and a number is written out.

    Numbers are accepted because a spreadsheet turns a text such as "1984" into one.
    """
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, float) and math.isnan(value):  # pandas writes a missing text as NaN.
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, dict):
        value = "an object"
    elif isinstance(value, list):
        value = "a list"
    raise BadRecordError("not-text", f"the field {key} holds {value}, not text. Name a text field")


def optional_text(record: Any, *keys: str) -> str:
    """Return the text of the first of these fields that has any, or else an empty text."""
    for key in keys:
        value = fields.lookup(record, key)
        text = "" if value is fields.MISSING else as_text(value, key)
        if text:
            return text
    return ""


def text_of(data: bytes, key: str) -> str:
    """Return the text in one field of a JSON record. A record that is a string is its own text."""
    try:
        return _field_parser(key)(data).text  # type: ignore[no-any-return]
    except (ValueError, RecursionError):
        return text_in(parse(data), key)


def text_in(record: Any, key: str) -> str:
    return as_text(record if isinstance(record, str | None) else field(record, key), key)


@lru_cache
def _field_parser(key: str) -> Callable[[bytes], Any]:
    """Return a fast parser for the usual record, in which `key` is a string. It skips all else."""
    struct = msgspec.defstruct("Record", [("text", str)], rename={"text": key}, gc=False)
    return msgspec.json.Decoder(struct).decode
