"""Finding a vocabulary's pieces at every place of a text at once."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints

_SCATTER = np.int64(0x1E3779B97F4A7C15)
_CODE_BITS = 21


def codes_of(text: str) -> Ints:
    return np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.int64)


class Trie:
    """A hash table of (node, character), in which a key's slot is the node that it leads to."""

    def __init__(self, pieces: list[str]) -> None:
        codes = codes_of("".join(pieces))
        lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
        self._bits = (len(codes) * 5 // 4 + 1024).bit_length()
        self._keys = np.full(1 << self._bits, -1, np.int64)
        self._ids = np.full(1 << self._bits, -1, np.int32)
        self._root = 1 << self._bits
        ids, ends = np.flatnonzero(lengths), np.cumsum(lengths)
        at, nodes = (ends - lengths)[ids], np.full(len(ids), self._root)
        while len(ids):
            nodes, _ = self._slots(nodes, codes[at], may_add=True)
            at += 1
            goes_on = at < ends[ids]
            self._ids[nodes[~goes_on]] = ids[~goes_on]
            ids, at, nodes = ids[goes_on], at[goes_on], nodes[goes_on]

    def _slots(self, nodes: Ints, codes: Ints, may_add: bool) -> tuple[Ints, NDArray[np.bool_]]:
        """Where each key is or would be, and whether it is there."""
        keys, last = nodes << _CODE_BITS | codes, len(self._keys) - 1
        slots = (keys * _SCATTER >> 64 - self._bits) & last
        found = np.empty(len(keys), np.int64)
        pending: slice | Ints = slice(None)
        while len(tried := slots[pending]):
            if may_add:
                is_free = self._keys[tried] < 0
                self._keys[tried[is_free]] = keys[pending][is_free]
            found[pending] = there = self._keys[tried]
            taken = np.flatnonzero((there != keys[pending]) & (there >= 0))
            pending = taken if isinstance(pending, slice) else pending[taken]
            slots[pending] = (slots[pending] + 1) & last
        return slots, found >= 0

    def matches(self, codes: Ints, is_last: NDArray[np.bool_]) -> Iterator[tuple[Ints, Ints]]:
        """The starts and ids of the pieces of one character, then of two, and so on.

        None runs past a character that `is_last`.
        """
        at, nodes, length = np.arange(len(codes)), np.full(len(codes), self._root), 0
        while len(at):
            nodes, is_there = self._slots(nodes, codes[at], may_add=False)
            ids = self._ids[nodes]
            whole = np.flatnonzero(ids >= 0)
            yield at[whole] - length, ids[whole].astype(np.int64)
            going = np.flatnonzero(is_there & ~is_last[at])
            at, nodes, length = at[going] + 1, nodes[going], length + 1
