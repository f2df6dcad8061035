"""Finding a text among token ids.

The ids are decoded and the bytes are searched, since a text's tokens depend on its neighbours.
An item is what a hit is counted in: a document of a corpus, or a row of an HDF5 file.
"""

import re
import time
import unicodedata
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
LONGEST_MATCH = 4 * _MAX_CHARACTERS  # It counts tokens, each of which may be a byte.
_CONTEXT_TOKENS = 16
_UTF8_SPACES = rb"(?:\s|\xc2[\x85\xa0]|\xe2\x80[\x80-\x8a\xa8\xa9\xaf]|\xe3\x80\x80)+"
# Turkish pairs the forms of i otherwise than English, and a keyboard has no curly quotes.
_ALIKE = {character: group for group in ("iİıI", "'‘’ʼ", '"“”') for character in group}


class Hit(NamedTuple):
    """A match with the text around it. The page reads these fields by their names."""

    item: int
    token: int  # The match starts at this token of the item.
    size: int  # It has so many tokens.
    before: str
    match: str
    after: str


class Stretch(NamedTuple):
    """Consecutive items, with their ids end to end."""

    ids: NDArray[Any]
    borders: NDArray[np.int64]  # Each item starts at one of these, and the last one ends.
    runs_on: bool = False  # A match may end beyond its item, even beyond the last.


class Searcher:
    """Searches the ids of one tokenizer, whatever the case and the kind of white space."""

    def __init__(self, texts: TokenTexts) -> None:
        from tokenizers import Tokenizer

        self._texts = texts
        self._vocab_size = texts.info.vocab_size
        self._tokenizer = Tokenizer.from_buffer(texts.json)

    def search(
        self, text: str, read: Callable[[int], Stretch], first: int, count: int
    ) -> tuple[list[Hit], int]:
        """Return each item's first hit until there are enough or time is up, and the next item.

        `read` returns some items from a given one on.
        """
        pattern = self._pattern(text)
        deadline = time.monotonic() + _MAX_SECONDS
        hits = []
        while first < count:
            stretch = read(first)
            for hit in self._hits(pattern, stretch, first):
                hits.append(hit)
                if len(hits) == _MAX_HITS:
                    return hits, hit.item + 1
            first += len(stretch.borders) - 1
            if time.monotonic() > deadline:
                break
        return hits, first

    def notes_on(self, text: str) -> list[str]:
        """Say so if the ids cannot tell this text from others."""
        unknown = self._texts.info.roles.get("unk")
        encoded = self._tokenizer.encode(text, add_special_tokens=False)
        spans = zip(encoded.ids, encoded.offsets, strict=True)
        lost = {text[start:stop].strip(): None for id, (start, stop) in spans if id == unknown}
        lost.pop(self._texts.tokens.get(unknown or 0, ""), None)
        if not lost:
            return []
        return [
            f"The tokenizer stores {' '.join(lost)} as its unknown token, so any of those matches."
        ]

    def _pattern(self, text: str) -> re.Pattern[bytes]:
        """Match the text as it is typed, or as the tokenizer would have stored it."""
        text = " ".join(text.split())
        if not 0 < len(text) <= _MAX_CHARACTERS:
            raise CorpusmillError(f"Search for 1 to {_MAX_CHARACTERS} characters.")
        # WordPiece forgets whether there was a space beside punctuation.
        between = b"" if self._texts.keeps_spaces else b" ?"
        patterns: list[bytes] = []
        for form in (text, *self._stored_forms(text)):
            form = unicodedata.normalize("NFC", " ".join(form.split()))
            if form and not any(re.fullmatch(p, form.encode().lower()) for p in patterns):
                patterns.append(between.join(map(_character_pattern, form)))
        return re.compile(b"|".join(patterns))

    def _stored_forms(self, text: str) -> Iterator[str]:
        """An uncased tokenizer strips accents, for one, and any may have unknown characters."""
        spellings = [unicodedata.normalize(form, text) for form in ("NFC", "NFD")]
        for spelling in dict.fromkeys([*spellings, spellings[0].replace("'", "’")]):
            ids = self._tokenizer.encode(spelling, add_special_tokens=False).ids
            # A lone unknown token would match everywhere, so only what was typed may give one.
            if spelling == text or set(ids) - {self._texts.info.roles.get("unk")}:
                yield b"".join(map(self._texts.bytes_of, ids)).decode(errors="replace")

    @cached_property
    def _token_bytes(self) -> Any:
        """Return each token's bytes with ASCII in lower case, and one entry for all unknown ids."""
        import pyarrow as pa

        tokens = [self._texts.bytes_of(id).lower() for id in range(self._vocab_size)]
        return pa.array([*tokens, b"\0"], pa.large_binary())

    def _hits(self, pattern: re.Pattern[bytes], stretch: Stretch, first: int) -> Iterator[Hit]:
        ids, borders, runs_on = stretch
        if not len(ids):
            return
        # Arrow decodes all ids in one call, to one buffer of bytes and each token's offset in it.
        decoded = self._token_bytes.take(np.minimum(ids.astype(np.uint32), self._vocab_size))
        _, offset_buffer, data = decoded.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(ids) + 1)
        position = 0
        while match := pattern.search(data, position, offsets[-1]):
            start = int(np.searchsorted(offsets, match.start(), "right")) - 1
            stop = int(np.searchsorted(offsets, match.end(), "left"))
            if start >= borders[-1]:
                return
            item = int(np.searchsorted(borders, start, "right")) - 1
            item_start, item_stop = int(borders[item]), int(borders[item + 1])
            position = int(offsets[item_stop])
            if stop > item_stop and not runs_on:
                continue
            left = max(item_start, start - _CONTEXT_TOKENS)
            right = min(len(ids) if stop > item_stop else item_stop, stop + _CONTEXT_TOKENS)
            texts = self._texts.texts(ids[left:right].tolist())
            yield Hit(
                item=first + item,
                token=start - item_start,
                size=stop - start,
                before="".join(texts[: start - left]),
                match="".join(texts[start - left : stop - left]),
                after="".join(texts[stop - left :]),
            )


def _character_pattern(character: str) -> bytes:
    """Match a character in either case, whole or decomposed, in bytes whose ASCII is lower case."""
    if character == " ":
        return _UTF8_SPACES
    cases = _ALIKE.get(character) or (character, character.lower(), character.upper())
    forms = {*cases, *(unicodedata.normalize("NFD", case) for case in cases)}
    choices = sorted({re.escape(form.encode().lower()) for form in forms}, reverse=True)
    return choices[0] if len(choices) == 1 else b"(?:%s)" % b"|".join(choices)


searcher_of = lru_cache(2)(Searcher)
