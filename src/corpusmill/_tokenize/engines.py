"""Engines turn a batch of UTF-8 texts into one flat array of ids, and add no BOS or EOS.

`Reference` is Hugging Face `tokenizers`, which defines the right ids. The fast engines are
`Gigatoken` for BPE, `Nanotoken` for WordPiece and `unigram.WordCache` for Unigram. They are only
ever used through `CheckedEngine`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._base.machine import release_freed
from corpusmill._tokenize.adapting import (
    compiled_engine_json,
    depends_on_neighbours,
    hide_special_tokens,
    matched_tokens,
    split_normalizer,
)
from corpusmill._tokenize.canonical import Json, model_kind
from corpusmill._tokenize.hard_strings import character_test_text
from corpusmill._tokenize.spans import Ids

REFERENCE = "reference"
MAX_CACHE_BYTES = 100 << 20  # A fast engine is reset once its word cache has grown by this much.
_REFERENCE_BATCH_BYTES = 1 << 16  # The reference takes over 100 bytes of memory a byte of text.
_PARALLELISM_VARIABLE = "TOKENIZERS_PARALLELISM"


class UnsupportedTokenizerError(Exception):
    """A fast engine cannot be used for this tokenizer. The message completes "because ..."."""


class Encoded(NamedTuple):
    """The ids of a batch of texts, one text after the other, and the number that each text has."""

    ids: Ids
    lengths: Ints

    @classmethod
    def from_arrays(cls, arrays: Sequence[Ids]) -> "Encoded":
        ids = np.concatenate(arrays) if arrays else np.empty(0, np.uint32)
        return cls(ids, np.fromiter(map(len, arrays), np.int64, len(arrays)))

    @classmethod
    def concatenate(cls, batches: Iterable["Encoded"]) -> "Encoded":
        ids, lengths = zip(cls.from_arrays([]), *batches, strict=True)
        return cls(np.concatenate(ids), np.concatenate(lengths))

    def take(self, indices: Ints) -> "Encoded":
        """Select texts by their indices, which may repeat."""
        lengths = self.lengths[indices]
        starts = np.cumsum(self.lengths)[indices] - lengths
        return Encoded(gather(self.ids, starts, lengths), lengths)

    def replace_texts(self, indices: list[int], replacements: "Encoded") -> "Encoded":
        """Return a copy in which the texts at these ascending indices have other ids."""
        ends = np.cumsum(self.lengths)
        arrays, copied = [], 0
        for index, ids in zip(indices, replacements.split(), strict=True):
            arrays += [self.ids[copied : ends[index] - self.lengths[index]], ids]
            copied = ends[index]
        lengths = self.lengths.copy()
        lengths[indices] = replacements.lengths
        return Encoded(np.concatenate([*arrays, self.ids[copied:]]), lengths)

    def split(self) -> list[Ids]:
        """Return an array for each text."""
        ends = np.cumsum(self.lengths).tolist()
        return [self.ids[end - n : end] for end, n in zip(ends, self.lengths.tolist(), strict=True)]


def gather(ids: Ids, starts: NDArray[Any], lengths: NDArray[Any]) -> Ids:
    """Concatenate the slices of `ids` that have these starts and lengths, with no Python loop."""
    positions = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    positions += np.arange(len(positions))
    return np.asarray(ids[positions])


def in_batches(texts: Sequence[bytes], size: int) -> Iterator[Sequence[bytes]]:
    """Yield batches that each end with the text that takes them to `size` bytes.

    A text counts as 16 bytes more than it has, so that tiny texts cannot swell a batch.
    """
    ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 16)
    start = 0
    while start < len(texts):
        stop = 1 + int(ends.searchsorted(size + (ends[start - 1] if start else 0)))
        yield texts[start:stop]
        start = stop


class TokenOffsets(NamedTuple):
    """One text's tokens, with the range of bytes that each covers."""

    ids: Ids
    starts: Ints
    ends: Ints


class Words(NamedTuple):
    """A text's ids, and for each the number of the word that it is a part of."""

    ids: list[int]
    words: list[int]


class Reference:
    """Hugging Face `tokenizers`. `json` is the tokenizer.json, and `spec` is the same, parsed."""

    def __init__(self, spec: Json, json: bytes, parse_special: bool) -> None:
        import tokenizers

        if not parse_special and model_kind(spec["model"]) != "BPE":
            json = msgspec.json.encode(hide_special_tokens(spec))
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(json)
        except Exception as error:  # The library raises nothing more specific.
            raise CorpusmillError(
                f"tokenizers {tokenizers.__version__} cannot load the tokenizer "
                f"({first_line(error)}). Check the file, or upgrade tokenizers."
            ) from None
        self._tokenizer.encode_special_tokens = not parse_special
        # Some post-processors would trim the spaces off the tokens' offsets.
        self._tokenizer.post_processor = tokenizers.processors.Sequence([])

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        arrays = [np.empty(0, np.uint32)]
        lengths: list[int] = []
        for batch in in_batches(texts, _REFERENCE_BATCH_BYTES):
            lists = self.encode_to_lists(list(map(bytes.decode, batch)))
            arrays.append(np.fromiter(chain.from_iterable(lists), np.uint32))
            lengths += map(len, lists)
        return Encoded(np.concatenate(arrays), np.array(lengths, np.int64))

    def encode_to_lists(self, texts: list[str]) -> list[list[int]]:
        try:
            with _one_thread():
                encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:
            raise _cannot_encode(error) from None
        return [encoding.ids for encoding in encodings]

    def encode_with_words(self, texts: list[str]) -> list[Words]:
        """A word is what the tokenizer's own splitting makes one."""
        try:
            with _one_thread():
                encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        except Exception as error:
            raise _cannot_encode(error) from None
        # Only a special token belongs to no word, and none was added.
        return [Words(e.ids, [word or 0 for word in e.word_ids]) for e in encodings]

    def encode_with_offsets(self, text: bytes) -> TokenOffsets:
        try:
            encoding = self._tokenizer.encode(text.decode(), add_special_tokens=False)
        except Exception as error:
            raise _cannot_encode(error) from None
        # The library counts characters. In UTF-8, one starts at each byte that is not 10xxxxxx.
        character_starts = np.flatnonzero(np.frombuffer(text + b" ", np.uint8) & 0xC0 != 0x80)
        starts, ends = character_starts[np.array(encoding.offsets, np.int64).reshape(-1, 2).T]
        # A token that the tokenizer made up, such as a space in front, covers no text.
        # Give every token at least one byte, and keep both arrays sorted for binary search.
        starts = np.maximum.accumulate(np.minimum(starts, len(text) - 1))
        ends = np.maximum.accumulate(np.maximum(ends, starts + 1))
        return TokenOffsets(np.array(encoding.ids, np.uint32), starts, ends)

    def normalize(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text


@contextmanager
def _one_thread() -> Iterator[None]:
    """The workers already fill the cores, and this variable is the library's only switch."""
    previous = os.environ.get(_PARALLELISM_VARIABLE)
    os.environ[_PARALLELISM_VARIABLE] = "false"
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(_PARALLELISM_VARIABLE, None)
        else:
            os.environ[_PARALLELISM_VARIABLE] = previous


def _cannot_encode(error: Exception) -> CorpusmillError:
    return CorpusmillError(
        f"The tokenizer cannot encode this text ({first_line(error)}). "
        "Use one that has an unknown token or covers all bytes."
    )


class Engine(Protocol):
    """A fast engine. To add one, implement this and list it in `FAST_ENGINES`."""

    name: str
    library: str  # The engine is used only where this package is installed.
    memory: int  # It takes at most this many bytes, beyond the tokenizer itself.
    unsupported_strings: list[bytes]  # A text that holds one of these goes to the reference.

    def __init__(self, spec: Json, parse_special: bool, reference: Reference) -> None:
        """Raise `UnsupportedTokenizerError` if the engine cannot handle this tokenizer."""

    def reset(self) -> None:
        """Start with an empty word cache. This is also called before the first text."""

    @staticmethod
    def test_text(code_point: int) -> bytes:
        """Return a text whose ids show whether the engine gets this character right."""

    def encode(self, texts: Sequence[bytes]) -> Encoded: ...


class _CompiledEngine(ABC):
    """An engine from a compiled library. Python does the normalizing that the library lacks."""

    # A word cache doubles as it grows, and holds both tables while it does.
    memory = MAX_CACHE_BYTES * 3 // 2

    def __init__(self, spec: Json, parse_special: bool, reference: Reference) -> None:
        tokens = matched_tokens(spec, parse_special)
        self._normalize, remaining_normalizer = split_normalizer(spec)
        if self._normalize:
            # Added tokens must be found before the text is normalized, which the library can no
            # longer do. So it gets none, and the texts that hold one go to the reference.
            if any(token.get("normalized") for token in tokens):
                raise UnsupportedTokenizerError("it cannot normalize added tokens")
            unmatched = [token for token in spec["added_tokens"] if token not in tokens]
            spec = spec | {"normalizer": remaining_normalizer, "added_tokens": unmatched}
            unsupported = tokens
        else:
            unsupported = [token for token in tokens if depends_on_neighbours(token)]
        self.unsupported_strings = [token["content"].encode() for token in unsupported]
        self._json = compiled_engine_json(spec, parse_special)

    @staticmethod
    def test_text(code_point: int) -> bytes:
        return character_test_text(code_point)

    def reset(self) -> None:
        """Load the tokenizer again, since gigatoken's cache has no limit and cannot be emptied."""
        self._tokenizer: Any = None
        release_freed()
        self._tokenizer = self._load()

    @abstractmethod
    def _load(self) -> Any:
        """Import the library and return its tokenizer for `self._json`."""

    def _normalized(self, texts: Sequence[bytes]) -> Sequence[bytes]:
        return list(map(self._normalize, texts)) if self._normalize else texts


class Gigatoken(_CompiledEngine):
    """The fast engine for BPE."""

    name = library = "gigatoken"

    def _load(self) -> Any:
        import gigatoken

        return gigatoken.Tokenizer.from_json(self._json).backend

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        # The library's batch call is no faster, and it spends 0.3 s importing `awkward`.
        return Encoded.from_arrays(list(map(self._tokenizer.encode, self._normalized(texts))))


class Nanotoken(_CompiledEngine):
    """The fast engine for WordPiece."""

    name = library = "nanotoken"

    def _load(self) -> Any:
        import nanotoken

        nanotoken.set_cache_entries(1 << 19)  # This many entries take at most 65 MB.
        return nanotoken.Tokenizer.from_json(self._json)

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        texts = self._normalized(texts)
        batch = self._tokenizer.encode_batch(texts, add_special_tokens=False, parallel=False)
        return Encoded(batch.ids, batch.lengths)
