"""Filters: the rules that leave whole documents out of the rows.

To add one, declare its setting in `DocumentSettings`, write a class here whose field has that
setting's name, and list the class in `FILTERS`:

    @dataclass
    class TooManyTokens(Filter):
        max_tokens: int
        reason = Reason("too-many-tokens", "too many tokens", "Raise --max-tokens.")

        def keep(self, table: DocumentTable, documents: Documents) -> Bools:
            return table.lengths <= self.max_tokens

The filter then runs whenever one of its settings is not at its default, under every command that
takes `DocumentSettings`. The account counts what it drops. Its fields enter the plan's key, so they
must hold all that decides what is kept: a file's digest, and not only its name.
"""

from abc import abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.settings import non_defaults
from corpusmill._rows.settings import DocumentSettings
from corpusmill._store.documents import Documents
from corpusmill._store.table import Bools, DocumentTable

_DIGESTS_PER_PASS = 1 << 22  # The search for copies sorts about this many, which bounds its memory.
_DOCUMENTS_PER_READ = 1 << 16


class Reason(NamedTuple):
    """Why a filter leaves a document out."""

    name: str  # The account counts under this name, and --json shows it.
    wording: str  # Users read this, as in "3 documents left out (too short)".
    advice: str = ""  # This sentence ends the error when no document is left.


@dataclass
class Filter(Protocol):
    """A rule that keeps some documents. It is a dataclass whose fields are its settings."""

    reason: ClassVar[Reason]

    def scan(self, documents: Documents) -> None:
        """Look at the whole corpus before the first `keep`, and note the result on `self`.

        This runs only when a plan is made, and on a copy of the filter that is then thrown away.
        """
        return

    @abstractmethod
    def keep(self, table: DocumentTable, documents: Documents) -> Bools:
        """Return whether each of the table's documents stays.

        The table is never empty, and holds only documents that the earlier filters have kept. Its
        `numbers` index anything that is known for each document of the corpus. A filter that needs
        the ids gets them from `documents.gather(table.starts, table.lengths)`.
        """


@dataclass
class Duplicates(Filter):
    """Leaves out a document if an earlier one has the same ids and marks."""

    dedupe: bool
    reason = Reason("duplicate", "an exact copy")

    def scan(self, documents: Documents) -> None:
        self._copy_bits = _find_copies(documents)

    def keep(self, table: DocumentTable, documents: Documents) -> Bools:
        byte, bit = table.numbers >> 3, table.numbers & 7
        return np.asarray((self._copy_bits[byte] >> bit) & 1 == 0)


def _find_copies(documents: Documents) -> NDArray[np.uint8]:
    """Return a bit for each document, which is set if an earlier document has the same digest.

    A large corpus takes several passes. Each pass takes the digests with one remainder, so that
    equal digests always meet.
    """
    bits = np.zeros(len(documents) // 8 + 1, np.uint8)
    passes = len(documents) // _DIGESTS_PER_PASS + 1
    for remainder in range(passes):
        digests, numbers = [], []
        for table in documents.tables(_DOCUMENTS_PER_READ):
            is_in_pass = table.digests % np.uint64(passes) == remainder
            digests.append(table.digests[is_in_pass])
            numbers.append(table.numbers[is_in_pass])
        _, originals = np.unique(np.concatenate(digests), return_index=True)
        copies = np.delete(np.concatenate(numbers), originals)
        np.bitwise_or.at(bits, copies >> 3, (1 << (copies & 7)).astype(np.uint8))
    return bits


@dataclass
class TooShort(Filter):
    """Leaves out a document with too few tokens. Its frame does not count."""

    min_tokens: int
    reason = Reason("too-short", "too short", "Lower --min-tokens.")

    def keep(self, table: DocumentTable, documents: Documents) -> Bools:
        return table.lengths >= self.min_tokens


@dataclass
class NoTarget(Filter):
    """Leaves out a document with no token that is trained on, such as a prompt with no answer."""

    reason = Reason("no-target", "nothing to train on")

    def keep(self, table: DocumentTable, documents: Documents) -> Bools:
        if not len(table.marks):  # A corpus without marks is trained on throughout.
            return np.ones(len(table), bool)
        return table.any_mark(table.marks["weight"])


# Settings switch these filters on. They run in this order, and a document counts under the first
# that leaves it out. `NoTarget` has no setting: `Subset` runs it after them.
FILTERS: tuple[type[Filter], ...] = (Duplicates, TooShort)


def filters_of(settings: DocumentSettings) -> tuple[Filter, ...]:
    """Build the filters that the settings switch on."""
    changed, filters = non_defaults(settings), []
    for kind in FILTERS:
        values = {field.name: getattr(settings, field.name) for field in fields(kind)}
        if values.keys() & changed.keys():
            filters.append(kind(**values))
    return tuple(filters)


def filter_settings() -> set[str]:
    """Return the names of all the settings that belong to filters."""
    return {field.name for kind in FILTERS for field in fields(kind)}
