"""Which documents go into the rows: those in a share of the corpus that pass every filter."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill._base.hashing import scrambled
from corpusmill._rows.account import Account
from corpusmill._rows.filters import Filter, NoTarget
from corpusmill._store.documents import Documents
from corpusmill._store.table import Bools, DocumentTable

_MAX_VALIDATION_DOCUMENTS = 2000
_DOCUMENTS_PER_READ = 1 << 16


def usual_validation_fraction(documents: int) -> float:
    """Hold out 1% of the documents, but no more than about 2,000."""
    return min(0.01, _MAX_VALIDATION_DOCUMENTS / documents)


def with_chance(draws: NDArray[np.uint64], chance: float) -> Bools:
    """Turn uniform 64-bit numbers into booleans, each of which is true with the given chance."""
    if chance >= 1:
        return np.ones(len(draws), bool)
    return draws < np.uint64(int(chance * 2**64))


class Share(NamedTuple):
    """The documents whose digest, read as a fraction of 2**64, lies from `low` up to `high`.

    With 1% held out, validation is Share(0, 0.01) and training is Share(0.01, 1). Content decides,
    so a document stays in its share as the corpus grows, and its copies are in the same share.
    """

    low: float
    high: float
    seed: int | None = None  # Shares with different seeds are independent of one another.

    def holds(self, digests: NDArray[np.uint64]) -> Bools:
        draws = digests if self.seed is None else scrambled(digests, self.seed)
        return ~with_chance(draws, self.low) & with_chance(draws, self.high)


def draws_of(table: DocumentTable, documents: Documents, by_prompt: bool) -> NDArray[np.uint64]:
    """Return the hashes that decide the documents' shares.

    With `by_prompt` they cover the ids before the first target, where a document has any.
    """
    if not by_prompt or not len(table):
        return table.digests
    digests = table.digests.copy()
    for index, ids in enumerate(documents.gather(table.starts, table.prompt_lengths())):
        if len(ids):
            digests[index] = xxhash.xxh3_64_intdigest(ids.astype("<u4").tobytes())
    return digests


def lowest_draw(corpora: Iterable[Documents], by_prompt: bool) -> int:
    """Return the draw of the document that is held out first, as the fraction rises from 0."""
    return min(
        int(draws_of(table, corpus, by_prompt).min())
        for corpus in corpora
        for table in corpus.tables(_DOCUMENTS_PER_READ)
    )


class Subset(NamedTuple):
    """The documents that lie in all the shares and pass all the filters.

    The account counts what a filter leaves out. It does not see documents outside the shares, since
    those belong to another split.
    """

    shares: tuple[Share, ...] = ()
    filters: tuple[Filter, ...] = ()
    needs_target: bool = True  # This adds `NoTarget` as the last filter.
    by_prompt: bool = False  # A document's prompt decides its share.

    def groups(self, documents: Documents, size: int, account: Account) -> Iterator[DocumentTable]:
        """Yield the subset's documents in corpus order, in full groups of `size` and a last one."""
        waiting: list[DocumentTable] = []
        for table in self._passing(documents, size, account):
            waiting.append(table)
            if sum(map(len, waiting)) >= size:
                joined = DocumentTable.joined(waiting)
                is_in_group = np.arange(len(joined)) < size
                yield joined.pick(is_in_group)
                waiting = [joined.pick(~is_in_group)]
        if sum(map(len, waiting)):
            yield DocumentTable.joined(waiting)

    def in_split(self, table: DocumentTable, documents: Documents) -> DocumentTable:
        for share in self.shares:
            table = table.pick(share.holds(draws_of(table, documents, self.by_prompt)))
        return table

    def _passing(
        self, documents: Documents, size: int, account: Account
    ) -> Iterator[DocumentTable]:
        """Read the corpus `size` documents at a time, and yield those of the subset."""
        # What a scan notes can be large, and a layout is sent to every worker of a DataLoader.
        filters = [copy(rule) for rule in self.filters]
        if self.needs_target:
            filters.append(NoTarget())
        for rule in filters:
            rule.scan(documents)
        for table in documents.tables(size):
            table = self.in_split(table, documents)
            account.add_documents(table)
            for rule in filters:
                if not len(table):
                    break
                is_kept = rule.keep(table, documents)
                lost = table.lengths[~is_kept]
                account.leave_out(rule.reason.name, len(lost), lost.sum())
                table = table.pick(is_kept)
            yield table
