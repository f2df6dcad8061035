"""A user's token generator. What it returns is stored, so it too runs once for a record."""

import copy
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

import msgspec
import numpy as np

from corpusmill._base.errors import CorpusmillError, first_line, require
from corpusmill._shape.hook import HOOK_FAILED, load_object
from corpusmill._shape.records import BadRecordError, LeftOutError
from corpusmill._tokenize.spans import VERBATIM, MarkedDocument, Note, SpanStyle

_Packed = dict[str, tuple[str, list[int], bytes | list[str]]]


def make_generator(name: str, params: dict[str, Any], tokenizer_folder: str) -> Any:
    transformers = require("transformers", "train", "A token_generator")
    kind, processing = load_object(name), params["processing"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    try:
        with redirect_stdout(sys.stderr):
            return kind(
                copy.deepcopy(params), tokenizer, processing["eos_id"], processing["pad_id"]
            )
    except Exception as error:
        raise CorpusmillError(
            f"The token_generator {name} cannot be built ({type(error).__name__}: "
            f"{first_line(error)}). It is called as Class(params, tokenizer, eos_id, pad_id)."
        ) from error


def generated(generator: Any, turns: list[dict[str, Any]]) -> MarkedDocument:
    """A document with one stand-in id for each row, and the rows in its note."""
    try:
        with redirect_stdout(sys.stderr):
            given, counts = generator.encode(turns)
        arrays = {name: np.asarray(values) for name, values in (given or {}).items()}
        rows = {len(values) for values in arrays.values()}
        packed, counts = _packed(arrays), {str(k): int(v) for k, v in (counts or {}).items()}
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise BadRecordError(HOOK_FAILED, f"the token generator raised {cause}. Mend it") from None
    if len(rows) > 1:
        raise BadRecordError(HOOK_FAILED, "the token generator's arrays differ in rows. Mend it")
    if not any(rows):
        raise LeftOutError("no-rows", "the token generator gave none")
    note = Note(arrays=msgspec.msgpack.encode(packed), counts=counts)
    return MarkedDocument(
        [(np.zeros(rows.pop(), np.uint32), SpanStyle.of("", True, 0))], VERBATIM, note
    )


def _packed(arrays: Mapping[str, Any]) -> _Packed:
    packed: _Packed = {}
    for name, values in arrays.items():
        if values.dtype.kind in "OSU":
            texts = [
                v.decode() if isinstance(v, bytes) else str(v) for v in values.ravel().tolist()
            ]
            packed[name] = "O", list(values.shape), texts
            continue
        if values.dtype.kind in "iu" and np.array_equal(values, values.astype(np.int32)):
            values = values.astype(np.int32)
        packed[name] = values.dtype.str, list(values.shape), values.tobytes()
    return packed


def arrays_of(note: Note) -> dict[str, Any]:
    return {
        name: (
            np.frombuffer(data, kind) if isinstance(data, bytes) else np.array(data, object)
        ).reshape(shape)
        for name, (kind, shape, data) in msgspec.msgpack.decode(note.arrays, type=_Packed).items()
    }
