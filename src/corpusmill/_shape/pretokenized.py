"""Records that hold token ids already, as --ids-key reads them."""

import re
from typing import Any

import numpy as np

from corpusmill._base.arrays import Ints
from corpusmill._read import fields
from corpusmill._read.records import BadRecordError, field
from corpusmill._tokenize.spans import Ids
from corpusmill._tokenize.tokenizer import TokenizerInfo

# A CSV cell holds a list as text, such as "[1, 2, 3]" or "1 2 3".
_LIST_AS_TEXT = re.compile(r"[\[(]?[\d\s,-]*[\])]?", re.ASCII)


def _integers(value: Any, key: str) -> Ints:
    if isinstance(value, str) and _LIST_AS_TEXT.fullmatch(value.strip()):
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


def bare_ids(record: Any, key: str, tokenizer: TokenizerInfo) -> Ids:
    """Return a record's ids, checked, and without the padding and frame that rows will add."""
    is_list_of_ids = isinstance(record, list) and not key.isdecimal()
    ids = _integers(record if is_list_of_ids else field(record, key), key)
    mask = fields.lookup(record, fields.MASK)
    if mask is not fields.MISSING:
        mask = _integers(mask, fields.MASK)
        if len(mask) == len(ids):
            ids = ids[mask != 0]
    outside = ids[(ids < 0) | (ids >= tokenizer.vocab_size)]
    if len(outside):
        raise BadRecordError(
            "invalid-ids",
            f"the id {outside[0]} is outside the vocabulary of {tokenizer.vocab_size:,}. "
            "Give the tokenizer that made these ids",
        )
    return _strip_frame(ids, tokenizer).astype(np.uint32)


def _strip_frame(ids: Ints, tokenizer: TokenizerInfo) -> Ints:
    leading, trailing = list(tokenizer.prefix), list(tokenizer.suffix)
    if "bos" in tokenizer.roles:
        leading.append(tokenizer.roles["bos"])
    if tokenizer.eos is not None:
        trailing.append(tokenizer.eos)
    if tokenizer.eos is not None or "pad" in tokenizer.roles:  # Otherwise `pad` is an ordinary id.
        leading.append(tokenizer.pad)
        trailing.append(tokenizer.pad)
    may_start = np.flatnonzero(~np.isin(ids, leading))
    may_end = np.flatnonzero(~np.isin(ids, trailing))
    if not len(may_start) or not len(may_end):
        return ids[:0]
    return ids[may_start[0] : may_end[-1] + 1]
