"""The reasons for dropping a document, and the filters, which judge each document by itself.

A new kind of filter is a class here, a line in `filters_of` and a row in `DROP_REASONS`. Then
`curate` applies it and reports on it, and the viewer's preview follows it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._curate import conditions
from corpusmill._curate.attributes import ChunkSpan, Measure
from corpusmill._curate.clusters import Comparison
from corpusmill._curate.measures.language import Languages, main_languages, shares_of
from corpusmill._curate.rules import Rules, breaks
from corpusmill._curate.settings import CurateSettings
from corpusmill._store.documents import Documents
from corpusmill._store.table import Bools


class DropReason(NamedTuple):
    flag: str
    wording: str
    advice: str  # This is what to do if it takes most of the corpus.


# Each rule is a reason too, under its own name.
WHERE, LANGUAGE, OVERLAP, FUNCTION = "where", "language", "test-overlap", "function"
NEAR_DUPLICATE, UNLIKE = "near-duplicate", "unlike"
DROP_REASONS = {
    WHERE: DropReason("--where", "a condition is false", "Check the value's spelling."),
    LANGUAGE: DropReason(
        "--language", "in another language", "Check the code against the languages found."
    ),
    OVERLAP: DropReason(
        "--exclude", "overlaps a test set", "Check the files, or raise --exclude-words."
    ),
    FUNCTION: DropReason(
        "A function in `where`", "the function refused it", "It must return True for what is kept."
    ),
    NEAR_DUPLICATE: DropReason("--near-duplicates", "a near-copy is kept", "Look at the examples."),
    UNLIKE: DropReason("--like", "least like the sample", ""),
}


class Objection(NamedTuple):
    """What one choice holds against some documents. Each array has an entry for each of them."""

    reason: str
    documents: slice | NDArray[np.int32]
    is_bad: Bools
    values: Any = np.nan  # These have decided it.
    details: Any = 0  # By the reason, the kept copy, the test text, the language or the condition.


class Measures(NamedTuple):
    """What has been measured of a corpus. A choice may be made only if its measure is here."""

    languages: Languages | None
    rules: Rules | None
    overlaps: Measure | None
    likeness: Measure | None
    comparison: Comparison | None


@dataclass
class MeasuredChunk:
    """A chunk's documents, with the attributes that some filters have asked for."""

    corpus: Documents
    span: ChunkSpan
    measured: dict[Measure, NDArray[Any]]

    @cached_property
    def languages(self) -> NDArray[np.uint8]:
        """Each document's main language, if languages were asked for."""
        (windows,) = (x for m, x in self.measured.items() if isinstance(m, Languages))
        return main_languages(windows)


class Filter(ABC):
    """It is a frozen dataclass, since the viewer remembers what an equal one has answered."""

    @property
    def measures(self) -> list[Measure]:
        """The chunks that it is given have these attributes."""
        return []

    @abstractmethod
    def objection(self, chunk: MeasuredChunk) -> Objection: ...


@dataclass(frozen=True)
class Threshold(Filter):
    """A filter with one limit on one value. The viewer holds the values while the limit moves."""

    limit: float

    @abstractmethod
    def values(self, chunk: MeasuredChunk) -> NDArray[Any]: ...

    @abstractmethod
    def is_beyond(self, values: NDArray[Any]) -> Bools: ...


@dataclass(frozen=True)
class FalseCondition(Filter):
    condition: conditions.Condition
    number: int

    def objection(self, chunk: MeasuredChunk) -> Objection:
        field = self.condition.field
        holds = self.condition.holds(conditions.fields_of(chunk.corpus, chunk.span, [field])[field])
        return Objection(WHERE, chunk.span.documents, ~holds, details=self.number)


@dataclass(frozen=True)
class OtherLanguage(Threshold):
    languages: Languages
    wanted: tuple[int, ...]

    @property
    def measures(self) -> list[Measure]:
        return [self.languages]

    def values(self, chunk: MeasuredChunk) -> NDArray[Any]:
        return shares_of(chunk.measured[self.languages], list(self.wanted))

    def is_beyond(self, values: NDArray[Any]) -> Bools:
        return values < np.float32(self.limit)

    def objection(self, chunk: MeasuredChunk) -> Objection:
        shares, documents = self.values(chunk), chunk.span.documents
        return Objection(LANGUAGE, documents, self.is_beyond(shares), shares, chunk.languages)


@dataclass(frozen=True)
class GivenRule(Threshold):
    """A rule with the limit of --threshold."""

    rules: Rules
    name: str

    @property
    def measures(self) -> list[Measure]:
        return self.rules.measures

    def values(self, chunk: MeasuredChunk) -> NDArray[Any]:
        return self.rules.values(self.name, chunk.measured[self.rules.signals], chunk.languages)

    def is_beyond(self, values: NDArray[Any]) -> Bools:
        return breaks(self.name, values, np.float32(self.limit))

    def objection(self, chunk: MeasuredChunk) -> Objection:
        values = self.values(chunk)
        return Objection(self.name, chunk.span.documents, self.is_beyond(values), values)


@dataclass(frozen=True)
class UsualRule(Filter):
    """A rule with the limit of each document's language."""

    rules: Rules
    name: str

    @property
    def measures(self) -> list[Measure]:
        return self.rules.measures

    def objection(self, chunk: MeasuredChunk) -> Objection:
        values = self.rules.values(self.name, chunk.measured[self.rules.signals], chunk.languages)
        is_broken = breaks(self.name, values, self.rules.usual_limits(self.name, chunk.languages))
        return Objection(self.name, chunk.span.documents, is_broken, values)


@dataclass(frozen=True)
class OverlapsTestSet(Filter):
    overlaps: Measure

    @property
    def measures(self) -> list[Measure]:
        return [self.overlaps]

    def objection(self, chunk: MeasuredChunk) -> Objection:
        texts = chunk.measured[self.overlaps]["text"]
        return Objection(OVERLAP, chunk.span.documents, texts > 0, details=texts - 1)


def filters_of(settings: CurateSettings, measures: Measures, corpus: Documents) -> Iterator[Filter]:
    """Yield the filters that the settings ask for, in the order in which they are applied."""
    for number, condition in enumerate(conditions.conditions_on(corpus, settings.where)):
        yield FalseCondition(condition, number)
    if settings.language and (languages := measures.languages):
        wanted = tuple(languages.indices_of(settings.language))
        yield OtherLanguage(settings.language_share, languages, wanted)
    if rules := measures.rules:
        for name, limit in rules.asked_for(settings).items():
            yield UsualRule(rules, name) if limit is None else GivenRule(limit, rules, name)
    if measures.overlaps:
        yield OverlapsTestSet(measures.overlaps)
