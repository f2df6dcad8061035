"""Finding text in ids. They are decoded first, since a text's tokens depend on its neighbours."""

import json
import re
import time
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._tokenize.texts import TokenTexts

_MOST_HITS, _SECONDS, _LONGEST, _CONTEXT = 30, 0.4, 200, 16
_SPACES = rb"(?:\s|\xc2[\x85\xa0]|\xe2\x80[\x80-\x8a\xa8\xa9\xaf]|\xe3\x80\x80)+"
_DOTS = "iİıI"  # one letter to a search, since Turkish pairs them otherwise than English


class Hit(NamedTuple):
    item: int  # a document or a row
    token: int  # within it
    before: str
    match: str
    after: str


# Given where to start: some items' ids, and where each begins and the last ends.
Reading = Callable[[int], tuple[NDArray[Any], NDArray[np.int64]]]


class Searcher:
    def __init__(self, texts: TokenTexts) -> None:
        self._texts, self._size = texts, texts.info.vocab_size

    def _as_stored(self, text: str) -> str:
        """An uncased tokenizer has stripped the accents, for one."""
        if not self._texts.normalizer:
            return text
        from tokenizers import Tokenizer

        model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
        holder = Tokenizer.from_str(
            json.dumps({"normalizer": self._texts.normalizer, "model": model})
        )
        return str(holder.normalizer.normalize_str(text)).replace("▁", " ")

    @cached_property
    def _pieces(self) -> Any:
        import pyarrow as pa

        pieces = [self._texts.bytes_of(id).lower() for id in range(self._size)]
        return pa.array([*pieces, b"\0"], pa.large_binary())

    def _pattern(self, text: str) -> re.Pattern[bytes]:
        if not 0 < len(text := " ".join(self._as_stored(text).split())) <= _LONGEST:
            raise CorpusmillError(f"Search for 1 to {_LONGEST} characters.")

        def either(c: str) -> bytes:
            cases = _DOTS if c in _DOTS else (c, c.lower(), c.upper())
            forms = sorted({re.escape(case.encode(errors="replace").lower()) for case in cases})
            return (
                _SPACES
                if c == " "
                else forms[0]
                if len(forms) == 1
                else b"(?:%s)" % b"|".join(forms)
            )

        # WordPiece forgets whether there was a space beside punctuation.
        return re.compile((b"" if self._texts.keeps_spaces else b" ?").join(map(either, text)))

    def search(self, text: str, read: Reading, first: int, count: int) -> tuple[list[Hit], int]:
        """Each item's first hit, for a moment or until there are enough; and where to go on."""
        pattern, hits, deadline = self._pattern(text), [], time.monotonic() + _SECONDS
        while first < count:
            ids, borders = read(first)
            for hit in self._hits(pattern, ids, borders, first):
                hits.append(hit)
                if len(hits) == _MOST_HITS:
                    return hits, hit.item + 1
            first += len(borders) - 1
            if time.monotonic() > deadline:
                break
        return hits, first

    def _hits(
        self, pattern: re.Pattern[bytes], ids: NDArray[Any], borders: NDArray[np.int64], first: int
    ) -> Iterator[Hit]:
        decoded = self._pieces.take(np.minimum(ids.astype(np.uint32), self._size))
        _, offsets, data = decoded.buffers()
        offsets, at = np.frombuffer(offsets, np.int64, len(ids) + 1), 0
        while found := pattern.search(data, at, offsets[-1]):
            start = int(np.searchsorted(offsets, found.start(), "right")) - 1
            stop = int(np.searchsorted(offsets, found.end(), "left"))
            item = int(np.searchsorted(borders, start, "right")) - 1
            low, high = int(borders[item]), int(borders[item + 1])
            at = int(offsets[high])
            if stop <= high:
                left = max(low, start - _CONTEXT)
                words = self._texts.texts(ids[left : min(high, stop + _CONTEXT)].tolist())
                parts = (
                    words[: start - left],
                    words[start - left : stop - left],
                    words[stop - left :],
                )
                yield Hit(first + item, start - low, *("".join(part) for part in parts))


searcher_of = lru_cache(2)(Searcher)
