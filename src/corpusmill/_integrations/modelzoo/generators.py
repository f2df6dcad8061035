"""Running a user's token generator, which makes the samples itself under `mode: custom`.

What it returns is stored in the corpus, so that it too runs only once for a record. The document
has one dummy token for each sample, and the arrays and counters are in its note.
"""

import copy
import sys
from contextlib import redirect_stdout
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError, first_line, require
from corpusmill._integrations.modelzoo.hooks import SemanticDataArray
from corpusmill._integrations.modelzoo.shape_settings import ModelZooSettings
from corpusmill._read.records import BadRecordError, LeftOutError
from corpusmill._shape.hook import HOOK_FAILED, load_object
from corpusmill._tokenize.spans import VERBATIM, MarkedDocument, Note, SpanStyle

# An array is stored as its dtype, its shape, and its bytes or strings.
_StoredArray = tuple[str, list[int], bytes | list[str]]


def build_generator(settings: ModelZooSettings) -> Any:
    """Import the generator's class, and call it as ModelZoo does."""
    transformers = require("transformers", "train", "A token_generator")
    name, processing = settings.token_generator, settings.params["processing"]
    generator_class = load_object(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.tokenizer_folder)
    try:
        with redirect_stdout(sys.stderr):
            params = copy.deepcopy(settings.params)
            return generator_class(params, tokenizer, processing["eos_id"], processing["pad_id"])
    except Exception as error:
        raise CorpusmillError(
            f"The token_generator {name} cannot be built ({type(error).__name__}: "
            f"{first_line(error)}). It is called as Class(params, tokenizer, eos_id, pad_id)."
        ) from error


def run_generator(generator: Any, turns: SemanticDataArray) -> MarkedDocument:
    """Encode one record's turns, and return the document that holds the result."""
    try:
        with redirect_stdout(sys.stderr):
            result, counts = generator.encode(turns)
        arrays = {name: np.asarray(values) for name, values in (result or {}).items()}
        sample_counts = {len(values) for values in arrays.values()}
        stored = {name: _to_stored(values) for name, values in arrays.items()}
        counts = {str(name): int(count) for name, count in (counts or {}).items()}
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise BadRecordError(HOOK_FAILED, f"the token generator raised {cause}. Mend it") from None
    if len(sample_counts) > 1:
        raise BadRecordError(HOOK_FAILED, "the token generator's arrays differ in rows. Mend it")
    if not any(sample_counts):
        raise LeftOutError("no-rows", "the token generator gave none")
    dummy_ids = np.zeros(sample_counts.pop(), np.uint32)
    note = Note(arrays=msgspec.msgpack.encode(stored), counts=counts)
    return MarkedDocument([(dummy_ids, SpanStyle.of("", True, 0))], VERBATIM, note)


def _to_stored(values: NDArray[Any]) -> _StoredArray:
    if values.dtype.kind in "OSU":
        texts = [v.decode() if isinstance(v, bytes) else str(v) for v in values.ravel().tolist()]
        return "O", list(values.shape), texts
    # ModelZoo writes int32. Wider integers are kept only where they would otherwise wrap.
    if values.dtype.kind in "iu" and np.array_equal(values, values.astype(np.int32)):
        values = values.astype(np.int32)
    return values.dtype.str, list(values.shape), values.tobytes()


def stored_arrays(note: Note) -> dict[str, NDArray[Any]]:
    """Return the arrays that `run_generator` put into a note."""
    arrays = {}
    stored = msgspec.msgpack.decode(note.arrays, type=dict[str, _StoredArray])
    for name, (dtype, shape, data) in stored.items():
        flat = np.frombuffer(data, dtype) if isinstance(data, bytes) else np.array(data, object)
        arrays[name] = flat.reshape(shape)
    return arrays
