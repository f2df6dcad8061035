"""What the viewer holds of a corpus's attributes, so that `judge` can follow a slider.

It remembers each filter's answer as a bit for each document, and the values under the thresholds
that were moved last. Its histograms and examples come from an even sample of the documents.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.console import SilentConsole
from corpusmill._base.settings import changed
from corpusmill._curate.attributes import ChunkSpan, NotMeasuredError, StoredAttributes
from corpusmill._curate.clusters import Comparison
from corpusmill._curate.copies import CopyFinder
from corpusmill._curate.filters import (
    Filter,
    GivenRule,
    Measures,
    Objection,
    Threshold,
    filters_of,
)
from corpusmill._curate.judge import Columns, Ranking, Values
from corpusmill._curate.measures.likeness import Likeness
from corpusmill._curate.measures.overlap import Overlaps
from corpusmill._curate.measures.words import Passage
from corpusmill._curate.rules import RULES, Rules
from corpusmill._curate.settings import CurateSettings
from corpusmill._store.table import Bools

_SAMPLED = 200_000


class _Stored:
    """A `Measure` of which only the key is at hand. Its files of text need not be there."""

    def __init__(self, key: object, dtype: np.dtype[Any]) -> None:
        self.key, self.dtype = key, dtype

    def measure(self, passage: Passage) -> NDArray[Any]:
        raise NotImplementedError


def _stored_measures(
    attributes: StoredAttributes, settings: CurateSettings, keys: dict[str, Any]
) -> Measures:
    rules = Rules(settings.rules_file, attributes)
    has_languages = attributes.has(rules.languages)
    return Measures(
        rules.languages if has_languages else None,
        rules if has_languages and attributes.has(rules.signals) else None,
        _Stored(keys["exclude"], Overlaps.dtype) if "exclude" in keys else None,
        _Stored(keys["like"], Likeness.dtype) if "like" in keys else None,
        Comparison.of(attributes),
    )


class _Answer(NamedTuple):
    """Which documents a filter objects to, with an array for each chunk."""

    bits: list[NDArray[np.uint8]]
    sampled: list[Bools]


class Preview(Columns):
    """It serves settings that differ in any threshold, but not in their files."""

    def __init__(
        self, attributes: StoredAttributes, settings: CurateSettings, keys: dict[str, Any]
    ) -> None:
        """`keys` are those of a selection's `CurateCall`."""
        super().__init__(attributes, _stored_measures(attributes, settings, keys), SilentConsole())
        self._stride = -(-len(attributes.corpus) // _SAMPLED)
        self.sampled = np.arange(0, len(attributes.corpus), self._stride)
        self._finder, self._ranking = cache(super().copy_finder), cache(super().ranking)
        self._values = lru_cache(3)(self._read_values)
        self._threshold_answer = lru_cache(len(RULES) + 1)(self._apply_threshold)
        self.language_counts = self.count_languages()
        self.signals: dict[str, Values] = {}  # These are the rules' values for `sampled`.
        self.languages = np.zeros(0, np.uint8)  # These are their main languages, if measured.
        self._answers: dict[Filter, _Answer] = {}
        self._survey(self.filters(changed(settings, rules=True, threshold=(), language=())))
        self.clusters: int | None = None  # There are so many, if they have been looked for.
        with suppress(NotMeasuredError):
            self.clusters = self.copy_finder(settings.similarity).clusters.size

    def filters(self, settings: CurateSettings) -> list[Filter]:
        return list(filters_of(settings, self.measures, self.attributes.corpus))

    def _survey(self, filters: list[Filter]) -> None:
        """Apply the filters that no slider changes and sample the signals, all in one pass."""
        rules = self.measures.rules
        signals: dict[GivenRule, list[Values]] = {}
        if rules:
            signals = {GivenRule(0, rules, n): [] for n in RULES if n not in rules.unmeasurable}
        self._answers = {each: _Answer([], []) for each in filters}
        measures = [measure for each in filters for measure in each.measures]
        languages = [self.languages]
        for chunk in self.chunks([*measures, *filter(None, [self.measures.languages])]):
            if self.measures.languages:
                languages.append(self._sample(chunk.span, chunk.languages))
            for each, answer in self._answers.items():
                self._add(answer, chunk.span, each.objection(chunk).is_bad)
            for rule, parts in signals.items():
                parts.append(self._sample(chunk.span, rule.values(chunk)))
        self.signals = {rule.name: np.concatenate(parts) for rule, parts in signals.items()}
        self.languages = np.concatenate(languages)

    def _sample(self, span: ChunkSpan, values: NDArray[Any]) -> NDArray[Any]:
        return values[-span.documents.start % self._stride :: self._stride].copy()

    def _add(self, answer: _Answer, span: ChunkSpan, is_bad: Bools) -> None:
        answer.bits.append(np.packbits(is_bad))
        answer.sampled.append(self._sample(span, is_bad))

    def values(self, threshold: Threshold) -> list[Values]:
        """Return each chunk's values under a threshold, and hold them while its limit moves."""
        return self._values(replace(threshold, limit=0))

    def _read_values(self, threshold: Threshold) -> list[Values]:
        return [threshold.values(c).astype(np.float32) for c in self.chunks(threshold.measures)]

    def _apply_threshold(self, threshold: Threshold) -> _Answer:
        answer = _Answer([], [])
        for span, values in zip(self.attributes.spans, self.values(threshold), strict=True):
            self._add(answer, span, threshold.is_beyond(values))
        return answer

    def _answer(self, each: Filter) -> _Answer:
        return self._threshold_answer(each) if isinstance(each, Threshold) else self._answers[each]

    def sampled_values(self, threshold: Threshold) -> Values:
        return np.concatenate([*map(self._sample, self.attributes.spans, self.values(threshold))])

    def sampled_objections(self, each: Filter) -> Bools:
        return np.concatenate(self._answer(each).sampled)

    def objections(self, filters: Sequence[Filter]) -> Iterator[Objection]:
        """Merge the objections to each chunk, since the page asks for no document's reason."""
        answers = [self._answer(each).bits for each in filters]
        for number, span in enumerate(self.attributes.spans if answers else ()):
            merged = np.bitwise_or.reduce([bits[number] for bits in answers])
            is_bad = np.unpackbits(merged, count=span.chunk.info.documents).view(bool)
            yield Objection("", span.documents, is_bad)

    def copy_finder(self, similarity: float) -> CopyFinder:
        return self._finder(similarity)

    def ranking(self) -> Ranking:
        return self._ranking()
