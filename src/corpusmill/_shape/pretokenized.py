"""Ids that were made elsewhere: checked, and stripped of the padding and framing that rows add."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._read import fields
from corpusmill._shape.records import BadRecordError, field
from corpusmill._tokenize.tokenizer import TokenizerInfo

_WRITTEN_LIST = re.compile(r"[\[(]?[\d\s,-]*[\])]?", re.ASCII)


def _integers(value: Any, key: str) -> NDArray[np.int64]:
    if isinstance(value, str) and _WRITTEN_LIST.fullmatch(value.strip()):  # a cell of a CSV
        value = [int(number) for number in re.findall(r"-?\d{1,18}", value)]
    value = [] if value is None else value
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        raise BadRecordError(
            "invalid-ids", f"the field {key} is not a list of whole numbers. Name the one with ids"
        )
    try:
        return np.array(value, np.int64)
    except OverflowError:
        raise BadRecordError(
            "invalid-ids", f"the field {key} holds a huge number. Mend it"
        ) from None


def bare_ids(record: Any, key: str, tokenizer: TokenizerInfo) -> NDArray[np.uint32]:
    is_bare = isinstance(record, list) and not key.isdecimal()
    ids = _integers(record if is_bare else field(record, key), key)
    if (mask := fields.lookup(record, fields.MASK)) is not fields.MISSING:
        mask = _integers(mask, fields.MASK)
        ids = ids[mask != 0] if len(mask) == len(ids) else ids
    if len(outside := ids[(ids < 0) | (ids >= tokenizer.vocab_size)]):
        raise BadRecordError(
            "invalid-ids",
            f"the id {outside[0]} is outside the vocabulary of {tokenizer.vocab_size:,}. "
            "Give the tokenizer that made these ids",
        )
    padding = [] if tokenizer.eos is None and "pad" not in tokenizer.roles else [tokenizer.pad]
    opening = [*padding, *tokenizer.prefix, tokenizer.roles.get("bos", -1)]
    closing = [*padding, *tokenizer.suffix, -1 if tokenizer.eos is None else tokenizer.eos]
    inner = np.flatnonzero(~np.isin(ids, opening)), np.flatnonzero(~np.isin(ids, closing))
    if not all(map(len, inner)):
        return np.empty(0, np.uint32)
    return ids[inner[0][0] : inner[1][-1] + 1].astype(np.uint32)
