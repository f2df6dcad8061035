"""Deciding which documents are kept, from their attributes alone, for `curate` and the viewer.

The choices are applied in this order: the filters (--where, --language, the rules and --exclude),
a user's functions, --near-duplicates and --like. So a copy is dropped only for a document that
nothing else has dropped, and --keep counts only such documents.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.console import Console
from corpusmill._curate import conditions
from corpusmill._curate.attributes import Attributes, Measure
from corpusmill._curate.clusters import find_clusters, slices
from corpusmill._curate.copies import CopyFinder
from corpusmill._curate.filters import (
    FUNCTION,
    NEAR_DUPLICATE,
    UNLIKE,
    Filter,
    MeasuredChunk,
    Measures,
    Objection,
    filters_of,
)
from corpusmill._curate.settings import CurateSettings, parse_amount
from corpusmill._store.table import Bools

Values = NDArray[np.float32]
_NONE = np.iinfo(np.int32).max


class Ranking(NamedTuple):
    """The documents from the best score down, and their lengths. Equal ones keep their order."""

    documents: NDArray[np.int32]
    lengths: NDArray[np.int32]

    @classmethod
    def of(cls, scores: Values, lengths: NDArray[np.int32]) -> "Ranking":
        """This sorts pairs of a number and a key in place, in a third of the memory of argsort."""
        pairs = np.empty((len(scores), 2), "<i4")
        for part in slices(len(scores)):
            bits = (np.float32(0) - scores[part]).view(np.int32)
            pairs[part, 0] = np.arange(part.start, part.stop)
            pairs[part, 1] = np.where(bits < 0, bits ^ _NONE, bits)  # These sort as the floats do.
        pairs.view("<i8").ravel().sort()
        for part in slices(len(scores)):
            pairs[part, 1] = lengths.take(pairs[part, 0])
        return cls(pairs[:, 0], pairs[:, 1])


class Columns:
    """What `judge` reads of a corpus. It is read when asked for, and little of it is held."""

    def __init__(self, attributes: Attributes, measures: Measures, console: Console) -> None:
        self.attributes, self.measures, self._console = attributes, measures, console

    def chunks(self, measures: Iterable[Measure]) -> Iterator[MeasuredChunk]:
        wanted = list(dict.fromkeys(measures))
        for span, arrays in self.attributes.by_chunk(wanted):
            measured = dict(zip(wanted, arrays, strict=True))
            yield MeasuredChunk(self.attributes.corpus, span, measured)

    def objections(self, filters: Sequence[Filter]) -> Iterator[Objection]:
        for chunk in self.chunks(measure for each in filters for measure in each.measures):
            yield from (each.objection(chunk) for each in filters)

    def copy_finder(self, similarity: float) -> CopyFinder:
        assert self.measures.comparison
        attributes = self.attributes
        clusters = find_clusters(attributes, self.measures.comparison, similarity, self._console)
        return CopyFinder(attributes, clusters, self.scores)

    @cached_property
    def scores(self) -> Values | None:
        likeness = self.measures.likeness
        return self.attributes.column(likeness, "score") if likeness else None

    def ranking(self) -> Ranking:
        assert self.scores is not None
        return Ranking.of(self.scores, self.attributes.lengths)

    def count_languages(self) -> dict[str, int]:
        """Count the documents of each main language, the commonest first."""
        if not (languages := self.measures.languages):
            return {}
        size = len(languages.codes)
        counts: Any = sum(np.bincount(c.languages, None, size) for c in self.chunks([languages]))
        found = zip(languages.codes, counts.tolist(), strict=True)
        return {code: n for code, n in sorted(found, key=lambda x: (-x[1], x[0])) if n}


class Judgement(NamedTuple):
    is_kept: Bools
    least_score: float | None  # --keep has cut the ranking here, unless it wants more than is left.


def judge(
    columns: Columns,
    settings: CurateSettings,
    functions: Sequence[conditions.Function] = (),
    record: Callable[[Objection], None] | None = None,
) -> Judgement:
    """Apply the choices. `record` is given each objection, also to a document that is gone."""
    attributes, corpus = columns.attributes, columns.attributes.corpus
    # Finding the clusters comes first, while no other large array is in memory.
    finder = columns.copy_finder(settings.similarity) if settings.near_duplicates else None
    is_kept = np.ones(len(corpus), bool)

    def drop(objections: Iterable[Objection]) -> None:
        for objection in objections:
            is_kept[objection.documents] &= ~objection.is_bad
            if record:
                record(objection)

    drop(columns.objections(list(filters_of(settings, columns.measures, corpus))))
    for number, function in enumerate(functions):
        answers = conditions.answers(function, attributes, is_kept)
        drop(Objection(FUNCTION, *answer, details=number) for answer in answers)
    if finder is not None:
        drop(_copies(finder, is_kept))
        del finder
    if settings.keep is None or columns.scores is None:
        return Judgement(is_kept, None)
    share, tokens = parse_amount(settings.keep, "--keep")
    last = _last_needed(columns.ranking(), is_kept, tokens or share * corpus.tokens)
    drop(_ranked_after(last, is_kept, columns.scores))
    return Judgement(is_kept, None if last is None else float(columns.scores[last]))


def _copies(finder: CopyFinder, is_kept: Bools) -> Iterator[Objection]:
    # Without any copy, one empty objection still shows that the choice was applied.
    yield Objection(NEAR_DUPLICATE, slice(0, 0), is_kept[:0])
    for documents, kept in finder.among(is_kept):
        yield Objection(NEAR_DUPLICATE, documents, np.ones(len(documents), bool), details=kept)


def _last_needed(ranking: Ranking, is_kept: Bools, wanted: float) -> int | None:
    """Take the best of the documents that are left. Return the one that completes the tokens."""
    tokens = 0
    for part in slices(len(is_kept)):
        sizes = ranking.lengths[part] * is_kept.take(ranking.documents[part])
        if tokens + (total := int(sizes.sum())) >= wanted:
            return int(ranking.documents[part][np.searchsorted(tokens + np.cumsum(sizes), wanted)])
        tokens += total
    return None


def _ranked_after(last: int | None, is_kept: Bools, scores: Values) -> Iterator[Objection]:
    least = np.float32(-np.inf) if last is None else scores[last]
    for part in slices(len(scores)):
        is_later_tie = (scores[part] == least) & is_kept[part]
        is_later_tie[: max(0, (last or 0) + 1 - part.start)] = False
        yield Objection(UNLIKE, part, (scores[part] < least) | is_later_tie, scores[part])
