"""What `curate` would keep under other thresholds, worked out quickly enough to follow a slider.

It reads what has been measured, and must agree with `verdicts`. One pass notes which of the usual
thresholds each document breaks. An attribute is read in full only once its threshold may move.
"""

from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._base.console import SilentConsole
from corpusmill._base.settings import changed
from corpusmill._curate import conditions
from corpusmill._curate.attributes import NotMeasuredError, StoredAttributes
from corpusmill._curate.clusters import first_of_clusters, slices
from corpusmill._curate.language import Languages, main_languages, shares_of
from corpusmill._curate.likeness import Likeness
from corpusmill._curate.minhash import Unreadable
from corpusmill._curate.overlap import Overlaps
from corpusmill._curate.passages import Passage
from corpusmill._curate.rules import RULES, Rules, breaks, parse_thresholds
from corpusmill._curate.settings import CurateSettings, parse_amount
from corpusmill._store.table import Bools

Values = NDArray[np.float32]
_SAMPLED = 200_000
_BITS = {name: np.uint32(1 << number) for number, name in enumerate(RULES)}


class _Stored:
    """A `Measure` of which only the key is at hand. Its files of text need not be there."""

    def __init__(self, key: object, dtype: np.dtype[Any]) -> None:
        self.key, self.dtype = key, dtype

    def measure(self, passage: Passage) -> NDArray[Any]:
        raise NotImplementedError


class Outcome(NamedTuple):
    documents: int  # So many are kept.
    tokens: int
    last: int | None  # Under --like, this is the worst document that is kept.
    is_sound: Bools  # No condition, rule or test set objects to these.


class Clusters(NamedTuple):
    """The documents that have a near-copy: cluster by cluster, and in each the best first."""

    members: NDArray[np.int32]
    numbers: NDArray[np.int32]  # Each member is in this cluster.
    borders: Ints
    largest_first: Ints


class Preview:
    """Its methods take settings that may differ in any threshold, but not in their files."""

    def __init__(
        self, attributes: StoredAttributes, settings: CurateSettings, keys: dict[str, Any]
    ) -> None:
        """`keys` are those of a selection's `Request`."""
        self._attributes, self._settings, self._keys = attributes, settings, keys
        self.count = len(attributes.corpus)
        self._stride = -(-self.count // _SAMPLED)
        self.sampled = np.arange(0, self.count, self._stride)
        self.languages = Languages() if attributes.has(Languages()) else None
        rules = Rules(changed(settings, rules=True, threshold=()), attributes)
        self.rules = rules if self.languages and attributes.has(rules.signals) else None
        self.column = lru_cache(2)(self._read_column)
        self.shares = lru_cache(2)(self._read_shares)
        self._breaking = lru_cache(len(RULES))(self._find_breaking)
        self._unsound = lru_cache(4)(self._find_unsound)

        self.samples: dict[str, Values] = {}  # These are the rules' values for `sampled`.
        self.language_counts: dict[str, int] = {}
        self._broken = np.zeros(self.count, np.uint32)  # It has a bit for each usual threshold.
        if self.languages:
            self._survey(self.languages)

    def _survey(self, languages: Languages) -> None:
        rules, counts = self.rules, np.zeros(len(languages.codes), np.int64)
        samples: list[tuple[Any, Any]] = []
        for span, measured in self._attributes.by_chunk(self._measures):
            main = main_languages(measured[0])
            counts += np.bincount(main, minlength=len(counts))
            if rules:
                for name, is_broken, _ in rules.judge(measured[1], main):
                    self._broken[span.documents] |= is_broken * _BITS[name]
                picked = slice(-span.documents.start % self._stride, None, self._stride)
                samples.append((measured[1][picked].copy(), main[picked].copy()))
        ranked = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        self.language_counts = {languages.codes[n]: int(counts[n]) for n in ranked}
        if rules:
            signals, main = map(np.concatenate, zip(*samples, strict=True))
            names = (name for name in RULES if name not in rules.unmeasurable)
            self.samples = {name: rules.values(name, signals, main) for name in names}

    @property
    def _measures(self) -> list[Any]:
        return [self.languages, *([self.rules.signals] if self.rules else [])]

    def _read_column(self, name: str) -> Values:
        assert self.rules
        values = np.empty(self.count, np.float32)
        for span, (windows, signals) in self._attributes.by_chunk(self._measures):
            values[span.documents] = self.rules.values(name, signals, main_languages(windows))
        return values

    def _read_shares(self, language: tuple[str, ...]) -> Values:
        languages = Languages()
        wanted = languages.indices_of(language)
        chunks = self._attributes.by_chunk([languages])
        return np.concatenate([shares_of(windows, wanted) for _, (windows,) in chunks])

    def _find_breaking(self, name: str, limit: float) -> NDArray[np.uint8]:
        return np.packbits(breaks(name, self.column(name), np.float32(limit)))

    def _find_unsound(self, usual_bits: np.uint32) -> NDArray[np.uint8]:
        """This stays the same while a slider moves."""
        return np.packbits(~self._is_allowed | (self._broken & usual_bits != 0))

    @cached_property
    def _sampled_broken(self) -> NDArray[np.uint32]:
        return self._broken[self.sampled]

    @cached_property
    def scores(self) -> Values | None:
        key = self._keys.get("like")
        return self._attributes.column(_Stored(key, Likeness.dtype), "score") if key else None

    @cached_property
    def clusters(self) -> Clusters | None:
        with suppress(NotMeasuredError):
            attributes, similarity = self._attributes, self._settings.similarity
            unreadable = Unreadable() if attributes.has(Unreadable()) else None
            firsts = first_of_clusters(attributes, similarity, unreadable, SilentConsole())
            members = np.flatnonzero(np.bincount(firsts)[firsts] > 1).astype(np.int32)
            ranks = () if self.scores is None else (-self.scores[members],)
            members = members[np.lexsort((*ranks, firsts[members]))]
            is_first = np.diff(firsts[members], prepend=-1) != 0
            borders = np.append(np.flatnonzero(is_first), len(members))
            numbers = np.cumsum(is_first, dtype=np.int32) - 1
            return Clusters(members, numbers, borders, np.argsort(-np.diff(borders), kind="stable"))
        return None

    @cached_property
    def _ranking(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The documents from the best score down, and their lengths."""
        assert self.scores is not None
        order = np.argsort(-self.scores, kind="stable").astype(np.int32)
        return order, self._attributes.lengths[order]

    @cached_property
    def _is_allowed(self) -> Bools:
        """What --where and --exclude keep. They have no threshold."""
        attributes, is_allowed = self._attributes, np.ones(self.count, bool)
        fields = list(attributes.corpus.manifest.counted("fields"))
        for condition in conditions.parse_conditions(self._settings.where, fields):
            for span in attributes.spans:
                values = conditions.fields_of(attributes.corpus, span, [condition.field])
                is_allowed[span.documents] &= condition.holds(values[condition.field])
        if key := self._keys.get("exclude"):
            is_allowed &= attributes.column(_Stored(key, Overlaps.dtype), "text") == 0
        return is_allowed

    def sampled_breaking(self, name: str, settings: CurateSettings) -> Bools:
        """Tell which of the sampled documents break a rule."""
        limit = parse_thresholds(settings.threshold).get(name)
        if limit is not None:
            return breaks(name, self.samples[name], np.float32(limit))
        return np.asarray(self._sampled_broken & (self._usual_bits(settings) & _BITS[name]) > 0)

    def _usual_bits(self, settings: CurateSettings) -> np.uint32:
        given = parse_thresholds(settings.threshold)
        is_on = settings.rules or settings.rules_file
        return np.uint32(
            sum(int(bit) for name, bit in _BITS.items() if is_on and name not in given)
        )

    def outcome(self, settings: CurateSettings) -> Outcome:
        limits = parse_thresholds(settings.threshold).items()
        breaking = [self._breaking(name, limit) for name, limit in limits if not np.isnan(limit)]
        packed = np.bitwise_or.reduce([self._unsound(self._usual_bits(settings)), *breaking])
        is_sound = np.unpackbits(~packed, count=self.count).view(bool)
        if settings.language:
            is_sound &= self.shares(settings.language) >= np.float32(settings.language_share)
        is_kept = is_sound.copy()
        if settings.near_duplicates and self.clusters:
            members, numbers, *_ = self.clusters
            sound = np.flatnonzero(is_sound[members])
            is_kept[members[sound[1:][np.diff(numbers[sound]) == 0]]] = False
        if settings.keep is not None:
            share, tokens = parse_amount(settings.keep, "--keep")
            wanted = tokens or share * self._attributes.corpus.tokens
            return Outcome(*self._best(is_kept, wanted), is_sound)
        lengths = self._attributes.lengths
        tokens = int(np.einsum("i,i", lengths, is_kept, dtype=np.int64))
        return Outcome(int(np.count_nonzero(is_kept)), tokens, None, is_sound)

    def _best(self, is_kept: Bools, wanted: float) -> tuple[int, int, int | None]:
        """Take the best documents until they have so many tokens."""
        (order, lengths), documents, tokens, last = self._ranking, 0, 0, None
        for part in slices(self.count):
            is_taken = is_kept.take(order[part])
            sizes = lengths[part] * is_taken
            if tokens + sizes.sum() >= wanted:
                is_taken[np.searchsorted(tokens + np.cumsum(sizes), wanted) + 1 :] = False
                sizes *= is_taken
            if is_taken.any():
                last = int(order[part][-1 - is_taken[::-1].argmax()])
            documents += int(np.count_nonzero(is_taken))
            tokens += int(sizes.sum())
            if tokens >= wanted:
                break
        return documents, tokens, last
