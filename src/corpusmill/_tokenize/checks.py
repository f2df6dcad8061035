r"""Running a fast engine while checking its ids against the reference's, in three ways.

1. Before its first use with a tokenizer, the engine encodes a test text for each ASCII character,
   and some 300 hard strings. If it gets a hard string wrong, it is never used for that tokenizer.
   The result is stored, so this happens once.
2. Every other character is checked when it is first met, because the engines know newer Unicode
   tables than the reference. For example, gigatoken knows that U+088F is a letter and the reference
   does not, so under GPT-2 they split "a\u088f's" differently. Every text with that character then
   goes to the reference, and all other texts stay with gigatoken. Over 4,000 characters differ so.
3. A thousandth of all text is encoded again by the reference, and at least one text of each chunk.
   Of 1,000 texts with 3,000 bytes each, that is one. A difference raises `EngineMismatchError`,
   and `prepare` then has the reference redo all of this engine's chunks.
"""

import importlib.util
import os
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._base.errors import first_line
from corpusmill._base.files import cache_folder, read_optional_json, write_json
from corpusmill._base.hashing import digest
from corpusmill._base.machine import resident
from corpusmill._tokenize.adapting import splits_digits
from corpusmill._tokenize.canonical import Json
from corpusmill._tokenize.engines import (
    MAX_CACHE_BYTES,
    Encoded,
    Engine,
    Gigatoken,
    Nanotoken,
    Reference,
    UnsupportedTokenizerError,
)
from corpusmill._tokenize.hard_strings import hard_strings
from corpusmill._tokenize.unigram import WordCache

FAST_ENGINES: dict[str, type[Engine]] = {
    "BPE": Gigatoken,
    "WordPiece": Nanotoken,
    "Unigram": WordCache,
}
_SAMPLED_SHARE = 0.001
_MAX_WRONG_ASCII = 32  # An engine that gets more ASCII characters wrong is not used at all.
_COMMON_COUNT = 5000  # A first byte is common if it starts more characters than this in a batch.
_UNCHECKED, _RIGHT, _WRONG = 0, 1, 2  # This is what is known of the engine for a character.


class EngineMismatchError(Exception):
    """A fast engine passed the hard strings, and then failed or gave wrong ids."""


class _EngineCheck(msgspec.Struct):
    """The stored result of checking one build of an engine with one tokenizer."""

    problem: str = ""  # If the engine must not be used, this says why.
    wrong_characters: list[int] = []  # These are ASCII. Each process finds the others for itself.


def fast_engine_for(kind: str) -> type[Engine] | None:
    """Return the fast engine for a kind of tokenizer, if there is one and it is installed."""
    engine = FAST_ENGINES.get(kind)
    return engine if engine and importlib.util.find_spec(engine.library) else None


class CheckedEngine:
    """A fast engine with the three checks around it."""

    def __init__(
        self,
        engine_type: type[Engine],
        reference: Reference,
        spec: Json,
        tokenizer_digest: str,
        parse_special: bool,
    ) -> None:
        """Raise `UnsupportedTokenizerError` if the engine does not load or has failed a check."""
        self.name = engine_type.name
        self._reference = reference
        self._splits_digits = splits_digits(spec)
        with _failures_as(UnsupportedTokenizerError, "it does not load it"):
            self._engine = engine_type(spec, parse_special, reference)
            self._engine.reset()

        builds = map(_build_of, (engine_type.__module__, engine_type.library, "tokenizers"))
        key = digest(tokenizer_digest, parse_special, *builds)
        self._check_file = cache_folder() / "verdicts" / f"{key}.json"
        check = read_optional_json(self._check_file, _EngineCheck)
        if check is None:
            try:
                check = self._check_hard_strings([t["content"] for t in spec["added_tokens"]])
            except EngineMismatchError as error:
                check = _EngineCheck(str(error))
            self._store_check(check)
        if check.problem:
            raise UnsupportedTokenizerError(check.problem)

        self._wrong_ascii = [bytes([code]) for code in check.wrong_characters]
        self._status = np.zeros(0x110000, np.uint8)  # Every code point starts as `_UNCHECKED`.
        # Characters with a lower first byte are not looked for. At first that means only ASCII.
        self._min_first_byte = 0xC2
        self.start_chunk(0)
        self._baseline_memory = resident()

    def start_chunk(self, caller_memory: int) -> None:
        """Make sure that the next batch is sampled, and note the bytes that the caller now holds.

        Those bytes must not be mistaken for growth of the engine's word cache.
        """
        self._bytes_to_sample = 0.0
        self._caller_memory = caller_memory

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        if not texts:
            return Encoded.from_arrays([])
        encoded = self._encode_unchecked(texts)
        if indices := self._texts_for_reference(texts):
            expected = self._reference.encode([texts[i] for i in indices])
            encoded = encoded.replace_texts(indices, expected)
        self._check_sample(texts, encoded)
        self._limit_cache()
        return encoded

    def _encode_unchecked(self, texts: Sequence[bytes]) -> Encoded:
        with _failures_as(EngineMismatchError, "it fails on some text"):
            return self._engine.encode(texts)

    def _mismatches(self, texts: Sequence[bytes]) -> list[int]:
        """Return the indices of the texts on which the engine and the reference differ."""
        actual, expected = self._encode_unchecked(texts), self._reference.encode(texts)
        same_lengths = np.array_equal(actual.lengths, expected.lengths)
        if same_lengths and np.array_equal(actual.ids, expected.ids):
            return []
        pairs = zip(actual.split(), expected.split(), strict=True)
        return [i for i, pair in enumerate(pairs) if not np.array_equal(*pair)]

    def _check_hard_strings(self, added_tokens: list[str]) -> _EngineCheck:
        """Do the first check, leaving out the texts that would go to the reference anyway."""
        wrong = self._mismatches(list(map(self._engine.test_text, range(0x80))))
        if len(wrong) > _MAX_WRONG_ASCII:
            return _EngineCheck(f"it differs from the reference on {len(wrong)} ASCII characters")
        unsupported = self._engine.unsupported_strings + [bytes([code]) for code in wrong]
        texts = [t for t in hard_strings(added_tokens) if not any(s in t for s in unsupported)]
        if self._splits_digits:
            texts = list(map(_without_non_ascii_numerals, texts))
        if mismatches := self._mismatches(texts):
            return _EngineCheck(_describe_mismatch(texts[mismatches[0]]))
        return _EngineCheck(wrong_characters=wrong)

    def _texts_for_reference(self, texts: Sequence[bytes]) -> list[int]:
        """Return the indices of the texts that hold something that the engine gets wrong."""
        unsupported = self._engine.unsupported_strings + self._wrong_ascii
        joined = b"".join(texts) if unsupported else b""
        present = [string for string in unsupported if string in joined]
        indices = {i for string in present for i, text in enumerate(texts) if string in text}
        return sorted(indices.union(self._check_characters(texts)))

    def _check_characters(self, texts: Sequence[bytes]) -> list[int]:
        """Do the second check, and return the indices of the texts with a wrong character."""
        is_non_ascii = ~np.fromiter(map(bytes.isascii, texts), bool, len(texts))
        texts = list(compress(texts, is_non_ascii.tolist()))
        data = np.frombuffer(b"".join([*texts, b"   "]), np.uint8)
        positions = np.flatnonzero(data >= self._min_first_byte)
        code_points = _code_points_at(data, positions)
        self._check_common_alphabets(data[positions])
        self._check_code_points(code_points)
        wrong_positions = positions[self._status[code_points] == _WRONG]
        if not len(wrong_positions):
            return []
        text_ends = np.cumsum([len(text) for text in texts])
        indices = np.flatnonzero(is_non_ascii)[np.searchsorted(text_ends, wrong_positions, "right")]
        return list(indices.tolist())

    def _check_common_alphabets(self, first_bytes: NDArray[np.uint8]) -> None:
        """Where two-byte characters abound, check them all once, and then stop looking for them.

        Turkish text is full of ş, whose first byte is 0xC5. So every character up to U+017F, the
        last with that first byte, is checked. If all are right, later searches start at 0xC6.
        """
        common = np.flatnonzero(np.bincount(first_bytes)[:0xE0] > _COMMON_COUNT)
        if not len(common):
            return
        # Each first byte from 0xC0 on stands for the next 64 code points.
        self._check_code_points(np.arange(0x80, (int(common[-1]) - 0xC0 + 1) * 64))
        leading_right = int((self._status[0x80:0x800] == _RIGHT).cumprod().sum())
        self._min_first_byte = chr(0x80 + leading_right).encode()[0]

    def _check_code_points(self, code_points: NDArray[Any]) -> None:
        """Find out whether the engine gets these characters right, where that is not known yet."""
        unchecked = sorted(set(code_points[self._status[code_points] == _UNCHECKED].tolist()))
        if not unchecked:
            return
        self._status[unchecked] = _RIGHT
        for i in self._mismatches(list(map(self._engine.test_text, unchecked))):
            self._status[unchecked[i]] = _WRONG
        # A test text shows a wrong split only if the vocabulary has a merge across it.
        self._status[_unassigned_for_reference(unchecked)] = _WRONG
        if self._splits_digits:
            self._status[[code for code in unchecked if _is_non_ascii_numeral(code)]] = _WRONG

    def _check_sample(self, texts: Sequence[bytes], encoded: Encoded) -> None:
        """Do the third check. Texts are drawn by hashing, so the same input gets the same check."""
        self._bytes_to_sample += _SAMPLED_SHARE * sum(map(len, texts))
        ends = np.cumsum(encoded.lengths)
        draw = len(encoded.ids)
        while self._bytes_to_sample > 0:
            draw = xxhash.xxh3_64_intdigest(texts[0][:64], seed=draw)
            i = draw % len(texts)
            self._bytes_to_sample -= len(texts[i]) + 1
            actual = encoded.ids[ends[i] - encoded.lengths[i] : ends[i]]
            if not np.array_equal(actual, self._reference.encode([texts[i]]).ids):
                problem = _describe_mismatch(texts[i])
                self._store_check(_EngineCheck(problem))
                raise EngineMismatchError(problem)

    def _store_check(self, check: _EngineCheck) -> None:
        with suppress(OSError):  # Without a writable cache, the next process just checks again.
            write_json(self._check_file, check)

    def _limit_cache(self) -> None:
        """Reset the engine if the process has grown too much, which is all that can be measured."""
        if resident() <= self._baseline_memory + self._caller_memory + MAX_CACHE_BYTES:
            return
        self._engine.reset()
        # Memory that the host program took meanwhile must not cause a reset at every batch.
        memory = resident() - self._caller_memory
        self._baseline_memory = max(self._baseline_memory, memory - MAX_CACHE_BYTES // 2)


@contextmanager
def _failures_as(error_type: type[Exception], summary: str) -> Iterator[None]:
    """Turn whatever goes wrong inside an engine into an error of this type."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError, UnsupportedTokenizerError):
        raise
    except BaseException as error:  # A panic in Rust does not derive from Exception.
        raise error_type(f"{summary} ({first_line(error)})") from None


def _build_of(package: str) -> str:
    """Return a string that changes with every upgrade. Looking up the version would take 40 ms."""
    stat = os.stat(sys.modules[package].__file__ or "")
    return f"{package}:{stat.st_size}:{stat.st_mtime_ns}"


def _code_points_at(data: NDArray[np.uint8], positions: Ints) -> NDArray[np.int32]:
    """Decode the non-ASCII characters that start there. `data` must end with three spare bytes."""
    first = data[positions].astype(np.int32)
    b1, b2, b3 = (data[positions + i].astype(np.int32) & 0x3F for i in (1, 2, 3))
    # A first byte below 0xE0 starts two bytes of UTF-8, one below 0xF0 three, and any other four.
    codes = np.where(first < 0xE0, (first & 0x1F) << 6 | b1, (first & 0xF) << 12 | b1 << 6 | b2)
    return np.where(first < 0xF0, codes, (first & 7) << 18 | b1 << 12 | b2 << 6 | b3)


def _unassigned_for_reference(code_points: list[int]) -> list[int]:
    """Return the characters newer than the reference's tables, which the engine may know."""
    from tokenizers import Regex, normalizers

    drop_known = normalizers.Replace(Regex(r"\P{Cn}"), "")
    return list(map(ord, drop_known.normalize_str("".join(map(chr, code_points)))))


def _is_non_ascii_numeral(code_point: int) -> bool:
    return code_point > 0x7F and unicodedata.category(chr(code_point)).startswith("N")


def _without_non_ascii_numerals(text: bytes) -> bytes:
    return "".join(c for c in text.decode() if not _is_non_ascii_numeral(ord(c))).encode()


def _describe_mismatch(text: bytes) -> str:
    return f"it differs from the reference on {text[:60].decode(errors='ignore')!r}"
