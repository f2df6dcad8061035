"""Engines: a batch of UTF-8 texts in, flat ids and lengths out, with nothing put around a text."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.machine import release_freed
from corpusmill._tokenize.adapting import (
    fast_engine_json,
    hide_special_pieces,
    is_greedy,
    matched_tokens,
)
from corpusmill._tokenize.batches import Encoded, in_batches
from corpusmill._tokenize.canonical import Json, model_kind
from corpusmill._tokenize.hard_strings import probe
from corpusmill._tokenize.normalizing import split_normalizer

REFERENCE = "reference"
WORD_CACHE = 100 << 20
_PARALLELISM = "TOKENIZERS_PARALLELISM"
_REFERENCE_BATCH = 1 << 16  # it takes over 100 bytes of memory for each byte of text


class UnfitError(Exception):
    """The engine cannot be used for this tokenizer."""


class Located(NamedTuple):
    """One text's tokens, with the bytes that each covers."""

    ids: NDArray[np.uint32]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


class Engine(Protocol):
    name: str
    library: str
    memory: int  # the most that it takes beside the tokenizer
    avoids: list[bytes]  # it would get a text with one of these wrong

    def __init__(self, spec: Json, parse_special: bool, reference: "Reference") -> None: ...
    def renew(self) -> None:
        """Start with an empty word cache. This comes before the first text."""

    @staticmethod
    def probe(code_point: int) -> bytes:
        """A text that shows whether it gets this character right."""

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
            json = msgspec.json.encode(hide_special_pieces(spec))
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

    def normalize(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text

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
        for some in in_batches(texts, _REFERENCE_BATCH):
            found = self.ids(list(map(bytes.decode, some)))
            ids.append(np.fromiter(chain.from_iterable(found), np.uint32))
            lengths += map(len, found)
        return Encoded(np.concatenate(ids), np.array(lengths, np.int64))


def _cannot_encode(error: Exception) -> CorpusmillError:
    return CorpusmillError(
        f"The tokenizer cannot encode this text ({first_line(error)}). "
        "Use one that has an unknown token or covers all bytes."
    )


class _Compiled(ABC):
    """An engine from a library, with our own normalizing in front where the library lacks it."""

    memory = WORD_CACHE * 3 // 2  # the cache doubles as it grows, and holds both tables meanwhile

    def __init__(self, spec: Json, parse_special: bool, reference: Reference) -> None:
        tokens = matched_tokens(spec, parse_special)
        self._normalize, rest = split_normalizer(spec)
        if self._normalize:
            # Added tokens are to be found before normalizing, which only the reference can do.
            if any(token.get("normalized") for token in tokens):
                raise UnfitError("it cannot normalize added tokens")
            kept = [token for token in spec["added_tokens"] if token not in tokens]
            spec = spec | {"normalizer": rest, "added_tokens": kept}
        self.avoids = [t["content"].encode() for t in tokens if self._normalize or is_greedy(t)]
        self._json = fast_engine_json(spec, parse_special)

    @staticmethod
    def probe(code_point: int) -> bytes:
        return probe(code_point)

    def renew(self) -> None:
        self._tokenizer: Any = None
        release_freed()
        self._tokenizer = self._load()

    @abstractmethod
    def _load(self) -> Any: ...

    def _normalized(self, texts: Sequence[bytes]) -> Sequence[bytes]:
        return list(map(self._normalize, texts)) if self._normalize else texts


class Gigatoken(_Compiled):
    name = library = "gigatoken"

    def _load(self) -> Any:
        import gigatoken

        return gigatoken.Tokenizer.from_json(self._json).backend

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        # Its batch call is no faster and imports awkward, which takes 0.3 s.
        return Encoded.of(list(map(self._tokenizer.encode, self._normalized(texts))))


class Nanotoken(_Compiled):
    name = library = "nanotoken"

    def _load(self) -> Any:
        import nanotoken

        nanotoken.set_cache_entries(1 << 19)  # 65 MB at most
        return nanotoken.Tokenizer.from_json(self._json)

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        texts = self._normalized(texts)
        found = self._tokenizer.encode_batch(texts, add_special_tokens=False, parallel=False)
        return Encoded(found.ids, found.lengths)
