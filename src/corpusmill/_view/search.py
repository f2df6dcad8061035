"""Finding a text among token ids.

The ids are decoded and the bytes are searched, since a text's tokens depend on its neighbours.
An item is what a hit is counted in: a document of a corpus, or a row of an HDF5 file.
"""

import time
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._store.table import Bools
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._view.phrases import MAX_CHARACTERS, Phrases
from corpusmill._view.server import Query

_MAX_HITS = 30  # The page lists so many at a time.
_MAX_SECONDS = 0.4  # A request returns after this long, and the page then asks for more.
LONGEST_MATCH = 4 * MAX_CHARACTERS  # It counts tokens, each of which may be a byte.
_CONTEXT_TOKENS = 16
_CUT_CHARACTER = "\ufffd"  # The context may begin or end among the bytes of a character.
_HAS_UNKNOWN = "Some of the text is stored as the unknown token, and what it said is lost."

Result = dict[str, Any]  # The page reads its fields by their names.


class Hit(NamedTuple):
    """All the matches of one item."""

    item: int
    ids: NDArray[Any]  # These are the item's, and those that a match runs on into.
    matches: Ints  # Each has the index of its first token, and that after its last.
    is_certain: Bools  # The match has no unknown token, which may have stood for another text.
    seam: int  # A pair's rejected side begins at this token. Other items have 0.


class Stretch(NamedTuple):
    """Consecutive items, with their ids end to end."""

    ids: NDArray[Any]
    borders: Ints  # Each item starts at one of these, and the last one ends.
    runs_on: bool = False  # A match may end beyond its item, even beyond the last.
    seams: Ints | None = None  # These are each item's `Hit.seam`, if the items are pairs.


def count_in(matches: Ints, flags: Bools) -> Ints:
    """Count the tokens of each match that are flagged."""
    return np.diff(offsets(flags)[matches]).ravel()


@lru_cache(2)
def _vocabulary(texts: TokenTexts) -> tuple[Phrases, Any]:
    """Return the maker of patterns, and each token's bytes with one entry for all other ids."""
    import pyarrow as pa

    phrases = Phrases(texts)
    tokens = map(phrases.bytes_of, range(texts.info.vocab_size))
    return phrases, pa.array([*tokens, b"\0"], pa.large_binary())


class Search:
    """One request's search for its `text`. The page has `listed` some hits of this turn already."""

    def __init__(self, texts: TokenTexts, query: Query) -> None:
        self._texts = texts
        phrases, self._token_bytes = _vocabulary(texts)
        self._unknown = phrases.unknown
        self._pattern, self._ending, self.notes = phrases.phrase(query.get("text", ""))
        self._wanted = _MAX_HITS - query.number("listed", _MAX_HITS)

    def run(
        self,
        read: Callable[[int], Stretch],
        describe: Callable[[Hit], Result],
        item: int,
        stop: int,
    ) -> tuple[list[Result], int]:
        """Describe the hits from `item` on until there are enough or time is up.

        `read` returns some items from a given one on. The item to go on from is returned too.
        """
        deadline, results = time.monotonic() + _MAX_SECONDS, []
        while item < stop:
            stretch = read(item)
            if _HAS_UNKNOWN not in self.notes and self._unknown in stretch.ids:
                self.notes.append(_HAS_UNKNOWN)
            for hit in self._hits(stretch, item):
                results.append(describe(hit))
                if len(results) == self._wanted or time.monotonic() > deadline:
                    return results, hit.item + 1
            item += len(stretch.borders) - 1
            if time.monotonic() > deadline:
                break
        return results, item

    def excerpt(self, hit: Hit, number: int) -> Result:
        """Describe a hit by one of its matches, with the text around that."""
        start, stop = hit.matches[number].tolist()
        low, high = (0, hit.seam) if start < hit.seam else (hit.seam, None)
        left = max(low, start - _CONTEXT_TOKENS)
        texts = self._texts.texts(hit.ids[:high][left : stop + _CONTEXT_TOKENS].tolist())
        return {
            "item": hit.item,
            "token": start,
            "size": stop - start,
            "matches": len(hit.matches),
            "is_certain": bool(hit.is_certain[number]),
            "before": "".join(texts[: start - left]).lstrip(_CUT_CHARACTER),
            "match": "".join(texts[start - left : stop - left]),
            "after": "".join(texts[stop - left :]).rstrip(_CUT_CHARACTER),
        }

    def _hits(self, stretch: Stretch, first: int) -> Iterator[Hit]:
        ids, borders, runs_on, seams = stretch
        if not len(ids):
            return
        # Arrow decodes all ids in one call, to one buffer of bytes and each token's offset in it.
        indices = np.minimum(ids.astype(np.uint32), len(self._token_bytes) - 1)
        _, offset_buffer, data = self._token_bytes.take(indices).buffers()
        starts = np.frombuffer(offset_buffer, np.int64, len(ids) + 1)
        if not self._ending.search(data, 0, starts[-1]):
            return
        item_starts, find, position = starts[borders], self._pattern.search, 0
        while (found := find(data, position, starts[-1])) and found.start() < item_starts[-1]:
            item = int(np.searchsorted(item_starts, found.start(), "right")) - 1
            start, stop = borders[item : item + 2].tolist()
            reach = min(len(ids), stop + LONGEST_MATCH) if runs_on else stop
            position, end = starts[[stop, reach]].tolist()
            spans, at = [], found.start()
            while (found := find(data, at, end)) and found.start() < position:
                spans.append(found.span())
                at = found.start() + 1
            if not spans:
                continue
            lefts, rights = np.array(spans).T
            tokens = np.searchsorted(starts, lefts, "right") - 1, np.searchsorted(starts, rights)
            last = int(tokens[1].max())
            its_ids = ids[start : min(reach, last + _CONTEXT_TOKENS) if last > stop else stop]
            matches = np.column_stack(tokens) - start
            seam = 0 if seams is None else int(seams[item])
            matches = matches[(matches[:, 1] <= seam) | (seam <= matches[:, 0])]
            if len(matches):
                unknowns = count_in(matches, its_ids == self._unknown)
                yield Hit(first + item, its_ids, matches, unknowns == 0, seam)
