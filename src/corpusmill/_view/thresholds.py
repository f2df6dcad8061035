"""Each threshold's histogram, and the documents on either side of it, from an even sample.

Which documents a threshold drops is never worked out here. That is the answer of its filter.
"""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from corpusmill._curate.filters import Filter, GivenRule, OtherLanguage, Threshold, UsualRule
from corpusmill._curate.judge import Values
from corpusmill._curate.preview import Preview
from corpusmill._curate.rules import RULES
from corpusmill._curate.settings import CurateSettings
from corpusmill._store.table import Bools
from corpusmill._view.figures import round_edges

SHARE, KEEP = "language-share", "keep"  # These have a threshold, as the rules do.
_WORDINGS = {SHARE: "too little of it is in the language", KEEP: "it is least like the sample"}
_NEIGHBOURS = 4

# Each usual limit of a rule has the languages that it is for. With None the rule is off.
UsualLimits = dict[float | None, list[str]]


class Histogram:
    """The bins at both ends also take what lies beyond them."""

    def __init__(self, name: str, values: Values, usual: UsualLimits) -> None:
        self.name, self.values, self._usual = name, values, usual
        self.usual_limits = [limit for limit in usual if limit is not None]
        is_geometric = name in ("min-words", "max-words")
        self._edges = round_edges(values[np.isfinite(values)], self.usual_limits, is_geometric)
        bins = np.searchsorted(np.array(self._edges[1:-1], np.float32), values, "right")
        self._size = len(self._edges) - 1
        self._bins = np.where(np.isnan(values), self._size, bins).astype(np.uint8)

    def count(self, among: Bools | slice = slice(None)) -> list[int]:
        return [*map(int, np.bincount(self._bins[among], minlength=self._size)[: self._size])]

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "wording": _WORDINGS.get(self.name) or RULES[self.name].wording,
            "edges": self._edges,
            "counts": self.count(),
            "usual": list(self._usual.items()),
        }


class Cut(NamedTuple):
    """What one threshold does to the sample, whatever the other choices do."""

    histogram: Histogram
    limits: list[float]  # A usual rule may have several, and one that is off or infinite has none.
    is_dropped: Bools
    bars: list[int]  # So many of each bin are dropped.
    usual_rule: UsualRule | None = None


class Thresholds:
    """It remembers each histogram and each filter's cut, since a slider changes only one."""

    def __init__(self, preview: Preview) -> None:
        self._preview = preview
        self._histogram = lru_cache(2 * len(RULES))(self._make_histogram)
        self._cut = lru_cache(2 * len(RULES))(self._make_cut)

    def histograms(self, settings: CurateSettings) -> list[Histogram]:
        found = [self._histogram(KEEP)] if settings.like else []
        for each in self._preview.filters(settings):
            if isinstance(each, OtherLanguage):
                found.append(self._histogram(SHARE, replace(each, limit=0)))
        return [*found, *map(self._histogram, self._preview.signals)]

    def _make_histogram(self, name: str, language: OtherLanguage | None = None) -> Histogram:
        preview = self._preview
        if language:
            usual_share = CurateSettings().language_share
            return Histogram(name, preview.sampled_values(language), {usual_share: []})
        if name == KEEP:
            assert preview.scores is not None
            return Histogram(name, preview.scores[preview.sampled], {})
        rules, usual = preview.measures.rules, UsualLimits()
        assert rules
        languages = np.array([*map(rules.languages.codes.index, preview.language_counts)], np.uint8)
        limits = map(_plain, rules.usual_limits(name, languages))
        for code, limit in zip(preview.language_counts, limits, strict=True):
            usual.setdefault(None if math.isnan(limit) else limit, []).append(code)
        return Histogram(name, preview.signals[name], usual)

    def cuts(
        self, settings: CurateSettings, least_score: float | None, is_unlike: Bools
    ) -> dict[str, Cut]:
        """The last arguments say what `judge` has made of --keep, for the sampled documents."""
        filters: dict[str, Filter] = {
            SHARE if isinstance(each, OtherLanguage) else each.name: each
            for each in self._preview.filters(settings)
            if isinstance(each, OtherLanguage | GivenRule | UsualRule)
        }
        cuts = {}
        for each in self.histograms(settings):
            if each.name == KEEP:
                limits = [] if least_score is None else [_plain(least_score)]
                cuts[KEEP] = Cut(each, limits, is_unlike, each.count(is_unlike))
            else:
                cuts[each.name] = self._cut(each, filters.get(each.name))
        return cuts

    def _make_cut(self, histogram: Histogram, rule: Filter | None) -> Cut:
        is_dropped = np.zeros(len(histogram.values), bool)
        if rule:
            is_dropped = self._preview.sampled_objections(rule)
        bars = histogram.count(is_dropped)
        if isinstance(rule, UsualRule):
            return Cut(histogram, histogram.usual_limits, is_dropped, bars, rule)
        limits = [rule.limit] if isinstance(rule, Threshold) and math.isfinite(rule.limit) else []
        return Cut(histogram, limits, is_dropped, bars)

    def neighbours(self, cut: Cut) -> dict[str, list[dict[str, Any]]]:
        """Return the documents that are nearest to their own limits, beyond them and within.

        If the threshold is off, those within are the ones that it would drop first.
        """
        preview, values, rule = self._preview, cut.histogram.values, cut.usual_rule
        limits = np.full(len(values), cut.limits[0] if cut.limits else 0, np.float32)
        if rule and cut.limits:
            limits = rule.rules.usual_limits(rule.name, preview.languages)
        excess = values - limits if cut.histogram.name.startswith("max-") else limits - values
        codes = preview.measures.languages.codes if preview.measures.languages else None

        def describe(index: int) -> dict[str, Any]:
            return {
                "document": int(preview.sampled[index]),
                "value": _plain(values[index]),
                "limit": _plain(limits[index]) if cut.limits else None,
                "language": codes and codes[preview.languages[index]],
            }

        return {
            "dropped": [*map(describe, _least(excess, cut.is_dropped))],
            "kept": [*map(describe, _least(-excess, ~cut.is_dropped & ~np.isnan(excess)))],
        }


def _plain(value: float) -> float:
    """Return 0.1 for the float32 that stands for it, rather than 0.10000000149."""
    return float(str(np.float32(value)))


def _least(values: Values, among: Bools) -> list[int]:
    """Return the indices of the few least values among some."""
    indices = np.flatnonzero(among)
    if len(indices) > _NEIGHBOURS:
        most = np.partition(values[indices], _NEIGHBOURS)[_NEIGHBOURS]
        indices = indices[values[indices] <= most]
    return [*map(int, indices[np.argsort(values[indices], kind="stable")[:_NEIGHBOURS]])]
