"""A fast engine under the reference's watch.

Three checks: hard strings before first use, each other character when first met (the engines know
newer Unicode tables than the reference), and a thousandth of all text as it passes.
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

from corpusmill._base.errors import first_line
from corpusmill._base.files import cache_folder, read_optional_json, write_json
from corpusmill._base.hashing import digest
from corpusmill._base.machine import resident
from corpusmill._tokenize.adapting import splits_digits
from corpusmill._tokenize.batches import Encoded
from corpusmill._tokenize.canonical import Json
from corpusmill._tokenize.engines import (
    WORD_CACHE,
    Engine,
    Gigatoken,
    Nanotoken,
    Reference,
    UnfitError,
)
from corpusmill._tokenize.hard_strings import hard_strings
from corpusmill._tokenize.unigram.wordcache import WordCache

FAST_ENGINES: dict[str, type[Engine]] = {
    "BPE": Gigatoken,
    "WordPiece": Nanotoken,
    "Unigram": WordCache,
}
_SAMPLED = 0.001
_MANY = 5000  # characters with one first byte in a batch
_MOST_WRONG = 32  # an engine that fails on more of ASCII is simply wrong
_UNTRIED, _RIGHT, _WRONG = 0, 1, 2


class EngineMismatchError(Exception):
    """The engine passed the hard strings and then gave wrong ids."""


class _Verdict(msgspec.Struct):
    problem: str = ""
    wrong_characters: list[int] = []


def fast_engine_for(kind: str) -> type[Engine] | None:
    """None where there is none, or it has no wheel for this platform."""
    engine = FAST_ENGINES.get(kind)
    return engine if engine and importlib.util.find_spec(engine.library) else None


class CheckedEngine:
    def __init__(
        self, kind: type[Engine], reference: Reference, spec: Json, key: str, parse_special: bool
    ) -> None:
        self.name = kind.name
        self._reference = reference
        self._splits_digits = splits_digits(spec)
        with _failures_as(UnfitError, "it does not load it"):
            self._engine = kind(spec, parse_special, reference)
            self._engine.renew()
        builds = map(_build_of, (kind.__module__, kind.library, "tokenizers"))
        key = digest(key, parse_special, *builds)
        self._verdict_file = cache_folder() / "verdicts" / f"{key}.json"
        verdict = read_optional_json(self._verdict_file, _Verdict)
        if verdict is None:
            try:
                verdict = self._examine([token["content"] for token in spec["added_tokens"]])
            except EngineMismatchError as error:
                verdict = _Verdict(str(error))
            self._record(verdict)
        if verdict.problem:
            raise UnfitError(verdict.problem)
        self._characters = np.zeros(0x110000, np.uint8)
        self._wrong_ascii = [bytes([c]) for c in verdict.wrong_characters]
        self._lowest_lead = 0xC2  # the first byte of the lowest character that needs a look
        self.start_chunk(0)
        self._baseline = resident()

    def _record(self, verdict: _Verdict) -> None:
        with suppress(OSError):
            write_json(self._verdict_file, verdict)

    def _unchecked(self, texts: Sequence[bytes]) -> Encoded:
        with _failures_as(EngineMismatchError, "it fails on some text"):
            return self._engine.encode(texts)

    def _differing(self, texts: Sequence[bytes]) -> list[int]:
        ours, right = self._unchecked(texts), self._reference.encode(texts)
        if np.array_equal(ours.ids, right.ids) and np.array_equal(ours.lengths, right.lengths):
            return []
        pairs = zip(ours.split(), right.split(), strict=True)
        return [i for i, pair in enumerate(pairs) if not np.array_equal(*pair)]

    def _examine(self, added_tokens: list[str]) -> _Verdict:
        wrong = self._differing(list(map(self._engine.probe, range(0x80))))
        if len(wrong) > _MOST_WRONG:
            return _Verdict(f"it differs from the reference on {len(wrong)} ASCII characters")
        avoided = self._engine.avoids + [chr(c).encode() for c in wrong]
        texts = [t for t in hard_strings(added_tokens) if not any(a in t for a in avoided)]
        if self._splits_digits:
            plain = ("".join(c for c in t.decode() if not _is_numeral(ord(c))) for t in texts)
            texts = [text.encode() for text in plain]
        if differing := self._differing(texts):
            return _Verdict(f"it differs from the reference on {_excerpt(texts[differing[0]])}")
        return _Verdict("", wrong)

    def start_chunk(self, held: int) -> None:
        """Every chunk gets a check. `held` is memory that the caller holds, not the engine."""
        self._owed = 0.0
        self._held = held

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        if not texts:
            return Encoded.of([])
        encoded = self._unchecked(texts)
        if doubtful := self._doubtful(texts):
            right = self._reference.encode([texts[i] for i in doubtful])
            encoded = encoded.replaced(doubtful, right)
        self._sample(texts, encoded)
        if resident() > self._baseline + self._held + WORD_CACHE:
            self._renew()
        return encoded

    def _doubtful(self, texts: Sequence[bytes]) -> list[int]:
        """The texts of a kind that this engine gets wrong."""
        marks = self._engine.avoids + self._wrong_ascii
        joined = b"".join(texts) if marks else b""
        present = [mark for mark in marks if mark in joined]
        found = {i for mark in present for i, text in enumerate(texts) if mark in text}
        return sorted(found.union(self._with_wrong_characters(texts)))

    def _with_wrong_characters(self, texts: Sequence[bytes]) -> list[int]:
        is_wide = ~np.fromiter(map(bytes.isascii, texts), bool, len(texts))
        texts = list(compress(texts, is_wide.tolist()))
        data = np.frombuffer(b"".join([*texts, b"   "]), np.uint8)
        places = np.flatnonzero(data >= self._lowest_lead)
        lead = data[places].astype(np.int32)
        b1, b2, b3 = (data[places + i].astype(np.int32) & 0x3F for i in (1, 2, 3))
        codes = np.where(lead < 0xE0, (lead & 0x1F) << 6 | b1, (lead & 0xF) << 12 | b1 << 6 | b2)
        codes = np.where(lead < 0xF0, codes, (lead & 7) << 18 | b1 << 12 | b2 << 6 | b3)
        # Where characters of two bytes abound, trying all up to them spares searching for them.
        if len(common := np.flatnonzero(np.bincount(lead)[:0xE0] > _MANY)):
            stop = (int(common[-1]) - 0xBF) << 6
            self._try(np.arange(0x80, stop))
            lowest = 0x80 + int((self._characters[0x80:0x800] == _RIGHT).cumprod().sum())
            self._lowest_lead = chr(lowest).encode()[0]
        self._try(codes)
        if not len(wrong := places[self._characters[codes] == _WRONG]):
            return []
        ends = np.cumsum([len(text) for text in texts])
        return list(np.flatnonzero(is_wide)[np.searchsorted(ends, wrong, "right")].tolist())

    def _try(self, codes: NDArray[Any]) -> None:
        if untried := sorted(set(codes[self._characters[codes] == _UNTRIED].tolist())):
            self._characters[untried] = _RIGHT
            for i in self._differing(list(map(self._engine.probe, untried))):
                self._characters[untried[i]] = _WRONG
            if self._splits_digits:
                self._characters[[c for c in untried if _is_numeral(c)]] = _WRONG

    def _sample(self, texts: Sequence[bytes], encoded: Encoded) -> None:
        self._owed += _SAMPLED * sum(map(len, texts))
        ends = np.cumsum(encoded.lengths)
        draw = len(encoded.ids)
        while self._owed > 0:
            draw = xxhash.xxh3_64_intdigest(texts[0][:64], seed=draw)
            i = draw % len(texts)
            self._owed -= len(texts[i]) + 1
            ours = encoded.ids[ends[i] - encoded.lengths[i] : ends[i]]
            if not np.array_equal(ours, self._reference.encode([texts[i]]).ids):
                problem = f"it differs from the reference on {_excerpt(texts[i])}"
                self._record(_Verdict(problem))
                raise EngineMismatchError(problem)

    def _renew(self) -> None:
        """gigatoken's word cache has no limit and cannot be emptied."""
        self._engine.renew()
        # Memory that the host program took meanwhile must not cause a renewal at every batch.
        now = resident() - self._held
        self._baseline = max(self._baseline, now - WORD_CACHE // 2)


@contextmanager
def _failures_as(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit, MemoryError, UnfitError):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        raise kind(f"{what} ({first_line(error)})") from None


def _build_of(package: str) -> str:
    """Changes with every upgrade. importlib.metadata would take 40 ms to give the version."""
    stat = os.stat(sys.modules[package].__file__ or "")
    return f"{package}:{stat.st_size}:{stat.st_mtime_ns}"


def _is_numeral(code: int) -> bool:
    return code > 0x7F and unicodedata.category(chr(code)).startswith("N")


def _excerpt(text: bytes) -> str:
    return repr(text[:60].decode(errors="ignore"))
