"""Which documents are laid out: a share of the corpus, less copies and short ones."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.hashing import scrambled
from corpusmill._rows.account import Account
from corpusmill._store.documents import Documents
from corpusmill._store.table import DocumentTable

_AT_ONCE = 1 << 22  # digests sorted in one pass, which bounds the memory
_SCAN = 1 << 16
_VALIDATION_DOCUMENTS = 2000


class Share(NamedTuple):
    """By content, so a document keeps its side as the corpus grows, and copies share a side."""

    low: float
    high: float
    seed: int | None = None

    def holds(self, digests: NDArray[np.uint64]) -> NDArray[np.bool_]:
        draws = digests if self.seed is None else scrambled(digests, self.seed)
        return ~below(draws, self.low) & below(draws, self.high)


def usual_validation_fraction(documents: int) -> float:
    return min(0.01, _VALIDATION_DOCUMENTS / documents)


def below(draws: NDArray[np.uint64], chance: float) -> NDArray[np.bool_]:
    return draws < np.uint64(int(chance * 2**64)) if chance < 1 else np.ones(len(draws), bool)


class Selection(NamedTuple):
    shares: tuple[Share, ...] = ()
    min_tokens: int = 0
    dedupe: bool = False
    needs_target: bool = True

    def groups(self, documents: Documents, size: int, account: Account) -> Iterator[DocumentTable]:
        copies = _copies(documents) if self.dedupe else None
        held: list[DocumentTable] = []
        for table in documents.tables(size):
            for share in self.shares:
                table = table.pick(share.holds(table.digests))
            account.see(table)
            if copies is not None:
                is_copy = (copies[table.numbers >> 3] >> (table.numbers & 7)) & 1 > 0
                table = account.without(table, is_copy, "duplicate")
            table = account.without(table, table.lengths < self.min_tokens, "too-short")
            if len(table.marks) and self.needs_target:
                table = account.without(table, ~table.have(table.marks["weight"]), "no-target")
            held.append(table)
            if sum(map(len, held)) >= size:
                table = DocumentTable.joined(held)
                is_first = np.arange(len(table)) < size
                yield table.pick(is_first)
                held = [table.pick(~is_first)]
        if sum(map(len, held)):
            yield DocumentTable.joined(held)


def _copies(documents: Documents) -> NDArray[np.uint8]:
    """A bit for each document: whether an earlier one has the same ids and marks."""
    bits = np.zeros(len(documents) // 8 + 1, np.uint8)
    passes = len(documents) // _AT_ONCE + 1
    for turn in range(passes):
        digests, numbers = [], []
        for table in documents.tables(_SCAN):
            ours = table.digests % np.uint64(passes) == turn
            digests.append(table.digests[ours])
            numbers.append(table.numbers[ours])
        firsts = np.unique(np.concatenate(digests), return_index=True)[1]
        later = np.delete(np.concatenate(numbers), firsts)
        np.bitwise_or.at(bits, later >> 3, (1 << (later & 7)).astype(np.uint8))
    return bits
