"""Finding a text among token ids.

The ids are decoded and the bytes are searched, since a text's tokens depend on its neighbours.
An item is what a hit is counted in: a document of a corpus, or a row of an HDF5 file.
"""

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

_MAX_HITS = 30
_MAX_SECONDS = 0.4  # A request returns after this long, and the page then asks for more.
_MAX_CHARACTERS = 200
_CONTEXT_TOKENS = 16
_UTF8_SPACES = rb"(?:\s|\xc2[\x85\xa0]|\xe2\x80[\x80-\x8a\xa8\xa9\xaf]|\xe3\x80\x80)+"
_FORMS_OF_I = "iİıI"  # These match each other, since Turkish pairs them otherwise than English.


class Hit(NamedTuple):
    """A match with the text around it. The page reads these fields by their names."""

    item: int
    token: int  # The match starts at this token of the item.
    before: str
    match: str
    after: str


# This reads some items from a given one on. It returns their ids end to end, and the offsets at
# which each starts and the last one ends.
ReadItems = Callable[[int], tuple[NDArray[Any], NDArray[np.int64]]]


class Searcher:
    """Searches the ids of one tokenizer, whatever the case and the kind of white space."""

    def __init__(self, texts: TokenTexts) -> None:
        self._texts = texts
        self._vocab_size = texts.info.vocab_size

    def search(self, text: str, read: ReadItems, first: int, count: int) -> tuple[list[Hit], int]:
        """Return each item's first hit until there are enough or time is up, and the next item."""
        pattern = self._pattern(text)
        deadline = time.monotonic() + _MAX_SECONDS
        hits = []
        while first < count:
            ids, borders = read(first)
            for hit in self._hits(pattern, ids, borders, first):
                hits.append(hit)
                if len(hits) == _MAX_HITS:
                    return hits, hit.item + 1
            first += len(borders) - 1
            if time.monotonic() > deadline:
                break
        return hits, first

    def _normalize(self, text: str) -> str:
        """Treat the text as the stored ones were. An uncased tokenizer strips accents, for one."""
        if not self._texts.normalizer:
            return text
        from tokenizers import Tokenizer

        # The library loads a normalizer's JSON only as part of a tokenizer, so this one is empty.
        model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
        spec = json.dumps({"normalizer": self._texts.normalizer, "model": model})
        return str(Tokenizer.from_str(spec).normalizer.normalize_str(text)).replace("▁", " ")

    def _pattern(self, text: str) -> re.Pattern[bytes]:
        text = " ".join(self._normalize(text).split())
        if not 0 < len(text) <= _MAX_CHARACTERS:
            raise CorpusmillError(f"Search for 1 to {_MAX_CHARACTERS} characters.")
        # WordPiece forgets whether there was a space beside punctuation.
        between = b"" if self._texts.keeps_spaces else b" ?"
        return re.compile(between.join(map(_character_pattern, text)))

    @cached_property
    def _token_bytes(self) -> Any:
        """Return each token's bytes with ASCII in lower case, and one entry for all unknown ids."""
        import pyarrow as pa

        tokens = [self._texts.bytes_of(id).lower() for id in range(self._vocab_size)]
        return pa.array([*tokens, b"\0"], pa.large_binary())

    def _hits(
        self, pattern: re.Pattern[bytes], ids: NDArray[Any], borders: NDArray[np.int64], first: int
    ) -> Iterator[Hit]:
        # Arrow decodes all ids in one call, to one buffer of bytes and each token's offset in it.
        decoded = self._token_bytes.take(np.minimum(ids.astype(np.uint32), self._vocab_size))
        _, offset_buffer, data = decoded.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(ids) + 1)
        position = 0
        while match := pattern.search(data, position, offsets[-1]):
            start = int(np.searchsorted(offsets, match.start(), "right")) - 1
            stop = int(np.searchsorted(offsets, match.end(), "left"))
            item = int(np.searchsorted(borders, start, "right")) - 1
            item_start, item_stop = int(borders[item]), int(borders[item + 1])
            position = int(offsets[item_stop])
            if stop > item_stop:  # The match runs on into the next item.
                continue
            left = max(item_start, start - _CONTEXT_TOKENS)
            right = min(item_stop, stop + _CONTEXT_TOKENS)
            texts = self._texts.texts(ids[left:right].tolist())
            yield Hit(
                item=first + item,
                token=start - item_start,
                before="".join(texts[: start - left]),
                match="".join(texts[start - left : stop - left]),
                after="".join(texts[stop - left :]),
            )


def _character_pattern(character: str) -> bytes:
    """Return a pattern for the character in either case, given bytes whose ASCII is lower case."""
    if character == " ":
        return _UTF8_SPACES
    cases = {character, character.lower(), character.upper()}
    if character in _FORMS_OF_I:
        cases = set(_FORMS_OF_I)
    choices = sorted({re.escape(case.encode(errors="replace").lower()) for case in cases})
    return choices[0] if len(choices) == 1 else b"(?:%s)" % b"|".join(choices)


searcher_of = lru_cache(2)(Searcher)
