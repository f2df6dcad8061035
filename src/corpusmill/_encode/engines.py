"""Engines: a batch of UTF-8 texts in, flat ids and lengths out, with nothing put around a text."""

import importlib.util
import os
import string
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._encode.canonical import Json, model_kind, steps_of

REFERENCE = "reference"
_PARALLELISM = "TOKENIZERS_PARALLELISM"
_REFERENCE_BATCH = 1 << 16  # it takes over 100 bytes of memory for each byte of text


class Encoded(NamedTuple):
    ids: NDArray[np.uint32]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, arrays: Sequence[NDArray[np.uint32]]) -> "Encoded":
        ids = np.concatenate(arrays) if arrays else np.empty(0, np.uint32)
        return cls(ids, np.fromiter(map(len, arrays), np.int64, len(arrays)))

    def split(self) -> list[NDArray[np.uint32]]:
        ends = np.cumsum(self.lengths).tolist()
        return [self.ids[end - n : end] for end, n in zip(ends, self.lengths.tolist(), strict=True)]


class Located(NamedTuple):
    """One text's tokens, with the bytes that each covers."""

    ids: NDArray[np.uint32]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


class Engine(Protocol):
    name: str

    def __init__(self, json: bytes) -> None: ...
    def encode(self, texts: Sequence[bytes]) -> Encoded: ...


@contextmanager
def _one_thread() -> Iterator[None]:
    """The workers already fill the cores, and the library's only switch is this variable."""
    before = os.environ.get(_PARALLELISM)
    os.environ[_PARALLELISM] = "false"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_PARALLELISM, None)
        else:
            os.environ[_PARALLELISM] = before


class Reference:
    """Hugging Face `tokenizers`, which defines the right answer."""

    def __init__(self, spec: Json, json: bytes, parse_special: bool) -> None:
        import tokenizers

        if not parse_special and model_kind(spec["model"]) != "BPE":
            json = msgspec.json.encode(_hide_special_pieces(spec))
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(json)
        except Exception as error:  # the library raises the base class
            raise CorpusmillError(
                f"tokenizers {tokenizers.__version__} cannot load the tokenizer "
                f"({first_line(error)}). Check the file, or upgrade tokenizers."
            ) from None
        self._tokenizer.encode_special_tokens = not parse_special
        # Some trim the spaces off their tokens' offsets.
        self._tokenizer.post_processor = tokenizers.processors.Sequence([])

    def ids(self, texts: list[str]) -> list[list[int]]:
        try:
            with _one_thread():
                found = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise _cannot_encode(error) from None
        return [encoding.ids for encoding in found]

    def locate(self, text: bytes) -> Located:
        try:
            found = self._tokenizer.encode(text.decode(), add_special_tokens=False)
        except Exception as error:
            raise _cannot_encode(error) from None
        byte_of = np.flatnonzero(np.frombuffer(text + b" ", np.uint8) & 0xC0 != 0x80)
        starts, ends = byte_of[np.array(found.offsets, np.int64).reshape(-1, 2).T]
        # A token that the tokenizer made up, such as a space in front, covers nothing.
        starts = np.maximum.accumulate(np.minimum(starts, len(text) - 1))
        ends = np.maximum.accumulate(np.maximum(ends, starts + 1))
        return Located(np.array(found.ids, np.uint32), starts, ends)

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        ids = [np.empty(0, np.uint32)]
        lengths: list[int] = []
        batch: list[str] = []
        size = 0
        for number, text in enumerate(texts, start=1):
            batch.append(text.decode())
            size += len(text) + 16
            if size >= _REFERENCE_BATCH or number == len(texts):
                found = self.ids(batch)
                ids.append(np.fromiter(chain.from_iterable(found), np.uint32))
                lengths += map(len, found)
                batch, size = [], 0
        return Encoded(np.concatenate(ids), np.array(lengths, np.int64))


def _cannot_encode(error: Exception) -> CorpusmillError:
    return CorpusmillError(
        f"The tokenizer cannot encode this text ({first_line(error)}). "
        "Use one that has an unknown token or covers all bytes."
    )


class Gigatoken:
    name = "gigatoken"

    def __init__(self, json: bytes) -> None:
        import gigatoken

        self._encode = gigatoken.Tokenizer.from_json(json).backend.encode

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        # Its batch call is no faster and imports awkward, which takes 0.3 s.
        return Encoded.of(list(map(self._encode, texts)))


class Nanotoken:
    name = "nanotoken"

    def __init__(self, json: bytes) -> None:
        import nanotoken

        nanotoken.set_cache_entries(1 << 18)
        self._tokenizer = nanotoken.Tokenizer.from_json(json)

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        found = self._tokenizer.encode_batch(texts, add_special_tokens=False, parallel=False)
        return Encoded(found.ids, found.lengths)


FAST_ENGINES: dict[str, type[Engine]] = {"BPE": Gigatoken, "WordPiece": Nanotoken}


def fast_engine_for(kind: str) -> type[Engine] | None:
    """None where there is none, or it has no wheel for this platform."""
    engine = FAST_ENGINES.get(kind)
    return engine if engine and importlib.util.find_spec(engine.name) else None


def fast_engine_json(spec: Json, parse_special: bool) -> bytes:
    """The fast engines have no switch for special tokens, so they are handed a file without."""
    if not parse_special:
        if model_kind(spec["model"]) != "BPE":
            spec = _hide_special_pieces(spec)
        spec = spec | {"added_tokens": [t for t in spec["added_tokens"] if not t.get("special")]}
    if splits_digits(spec):
        spec = _with_digits_as_tokens(spec)
    return msgspec.json.encode(_with_all_bytes(spec) | {"post_processor": None})


def splits_digits(spec: Json) -> bool:
    """As SmolLM2's and StarCoder's tokenizers do, with a step that gigatoken lacks."""
    steps = steps_of(spec.get("pre_tokenizer"))
    kinds = [step["type"] for step in steps]
    return kinds == ["Digits", "ByteLevel"] and bool(steps[0].get("individual_digits"))


def _with_digits_as_tokens(spec: Json) -> Json:
    """An added token splits the text as that step does. Other numerals go to the reference."""
    vocab = spec["model"]["vocab"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    digits = [{"id": vocab[d], "content": d, **flags} for d in string.digits if d in vocab]
    splitter = steps_of(spec["pre_tokenizer"])[1]
    return spec | {"pre_tokenizer": splitter, "added_tokens": spec["added_tokens"] + digits}


def _with_all_bytes(spec: Json) -> Json:
    """gigatoken refuses a vocabulary that lacks a byte. A character that needs one of the stand-ins
    differs from the reference when it is first tried, so they never reach a corpus."""
    kinds = {step["type"] for step in steps_of(spec.get("pre_tokenizer"))}
    if "ByteLevel" not in kinds or model_kind(spec["model"]) != "BPE":
        return spec
    from tokenizers.pre_tokenizers import ByteLevel

    vocab = spec["model"]["vocab"]
    if not (missing := sorted(set(ByteLevel.alphabet()) - vocab.keys())):
        return spec
    first = 1 + max([*vocab.values(), *(token["id"] for token in spec["added_tokens"])])
    vocab = vocab | {piece: id for id, piece in enumerate(missing, start=first)}
    return spec | {"model": spec["model"] | {"vocab": vocab}}


def _hide_special_pieces(spec: Json) -> Json:
    """XLM-R's and T5's `</s>` is also a vocabulary piece: rename those, so no text matches."""
    hidden = {
        token["content"]: f"\U0010fffe{token['id']}\U0010ffff"
        for token in spec["added_tokens"]
        if token.get("special") and len(token["content"]) > 1
    }
    model: dict[str, Any] = dict(spec["model"])
    if isinstance(model["vocab"], list):
        model["vocab"] = [(hidden[e[0]], e[1]) if e[0] in hidden else e for e in model["vocab"]]
    else:
        model["vocab"] = {hidden.get(piece, piece): i for piece, i in model["vocab"].items()}
        model["unk_token"] = hidden.get(model["unk_token"], model["unk_token"])
    added = [t | {"content": hidden.get(t["content"], t["content"])} for t in spec["added_tokens"]]
    return spec | {"model": model, "added_tokens": added, "post_processor": None}
