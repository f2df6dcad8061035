"""A passage is a few documents that are measured at once, small enough for a processor's cache."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._curate.atoms import (
    AFTER_SPACE,
    DIGITS,
    LETTERS,
    UNSPACED,
    WORD,
    Atoms,
    AtomTable,
    Hashes,
    RunningHash,
)
from corpusmill._store.table import Bools

MAX_TOKENS = 1 << 16
MAX_DOCUMENTS = 1 << 11
_OVERLAP = 256  # The sections of a long document share so many tokens, so no phrase is cut in both.


def mixed(hashes: Hashes) -> Hashes:
    """Make the high bits depend on all the others, in place."""
    hashes ^= hashes >> np.uint64(32)
    hashes *= np.uint64(0x94D049BB133111EB)
    return hashes


class Words:
    """The words of a passage, without its punctuation. An unspaced letter counts as a word."""

    def __init__(self, passage: "Passage") -> None:
        flags = passage.flags
        is_word = flags & WORD > 0
        may_continue = flags & (AFTER_SPACE | UNSPACED) == 0
        may_continue[1:] &= flags[:-1] & (LETTERS | DIGITS) > 0
        may_continue[passage.atom_borders[:-1]] = False
        self.starts = np.flatnonzero(is_word & ~may_continue)  # These count atoms.
        self.borders = np.searchsorted(self.starts, passage.atom_borders)
        self.counts = np.diff(self.borders)
        running = RunningHash(passage.atoms["hash"] * is_word, passage.atoms["size"] * is_word)
        self._sums = running.sums.take(np.append(self.starts, len(flags)))
        self._inverses = running.inverses.take(self.starts)

    def __len__(self) -> int:
        return len(self.starts)

    def ngrams(self, n: int) -> Hashes:
        """Hash every run of n words. Those at `crossing(n)` reach into the next document."""
        return mixed(
            (self._sums[n:] - self._sums[:-n]) * self._inverses[: max(0, len(self) - n + 1)]
        )

    def crossing(self, n: int) -> Ints:
        starts = (self.borders[1:, None] - np.arange(1, n)).ravel()
        return starts[(starts >= 0) & (starts <= len(self) - n)]

    def phrases(self, starts: Ints, stops: Ints) -> Hashes:
        """Hash runs of at least one word, as `ngrams` does."""
        return mixed((self._sums[stops] - self._sums[starts]) * self._inverses[starts])

    def document_of(self, words: Ints) -> Ints:
        return np.searchsorted(self.borders, words, "right") - 1


class Passage:
    """Whole documents with up to `MAX_TOKENS` together, or a single one that may be longer."""

    def __init__(self, table: AtomTable, ids: NDArray[Any], borders: Ints) -> None:
        self.table, self.ids, self.borders = table, ids, borders

    def __len__(self) -> int:
        return len(self.borders) - 1

    def sections(self) -> Iterator["Passage"]:
        """Yield the passage or, if it is one long document, its overlapping parts."""
        if len(self.ids) <= MAX_TOKENS:
            yield self
            return
        for start in range(0, len(self.ids) - _OVERLAP, MAX_TOKENS - _OVERLAP):
            ids = self.ids[start : start + MAX_TOKENS]
            yield Passage(self.table, ids, np.array([0, len(ids)]))

    @cached_property
    def _looked_up(self) -> tuple[Atoms, Ints]:
        return self.table.look_up(self.ids, self.borders)

    @property
    def atoms(self) -> Atoms:
        return self._looked_up[0]

    @property
    def atom_borders(self) -> Ints:
        return self._looked_up[1]

    @cached_property
    def flags(self) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self.atoms["flags"])

    @cached_property
    def words(self) -> Words:
        return Words(self)


def passages_of(table: AtomTable, ids: NDArray[Any], borders: Ints) -> Iterator[Passage]:
    """Divide documents, none of which is empty, into passages."""
    first = 0
    while first < len(borders) - 1:
        fitting = int(np.searchsorted(borders, borders[first] + MAX_TOKENS, "right")) - 1
        stop = min(max(fitting, first + 1), first + MAX_DOCUMENTS)
        own = borders[first : stop + 1]
        yield Passage(table, ids[own[0] : own[-1]], own - own[0])
        first = stop


def totals(values: NDArray[Any] | Bools, borders: Ints) -> Ints:
    """Add up whole numbers between each border and the next."""
    return np.diff(offsets(values).take(borders))
