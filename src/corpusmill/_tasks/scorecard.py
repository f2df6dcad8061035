"""A model's scores on one file, beside those of the simple alternatives, and what they mean.

The baseline is the best simple alternative, such as counting words. The floor is the score of a
model that knows next to nothing, such as chance or the commonest label.
"""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from corpusmill._base.console import printable
from corpusmill._base.estimates import Estimate, shortfall
from corpusmill._base.redaction import redacted
from corpusmill._base.text_tables import aligned
from corpusmill._read.sources import names_of, storable
from corpusmill._run.results import Result, Score

_LONGEST_NAME = 48


class Metric(NamedTuple):
    key: str  # This is its name in JSON.
    title: str
    is_share: bool = True
    digits: int = 3  # A number that is no share is shown with so many decimals.
    sign: int = 1  # It is -1 where less is better.


class Entry(NamedTuple):
    """The scores of a model or of an alternative, by their metrics' keys."""

    name: str
    scores: dict[str, Estimate]


@dataclass
class Scorecard:
    file: str
    key: str  # Cards with the same key are of the same examples, so their scores compare.
    count: int
    amount: str  # It says how much was scored, as in "204 texts".
    metrics: Sequence[Metric]  # JSON's `baseline`, `floor` and `standard_error` are of the first.
    deciding: Metric  # This one says which of two is better.
    model: Entry
    alternatives: list[Entry]
    floor: Entry  # This is what a guess gets.
    caveats: list[str]  # A card shows these too, so they name no path.
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)  # These are further keys of the JSON.
    advice: str = ""  # This is what to try if the model does not beat the baseline.
    start: Entry | None = None  # This alternative is the model that the run began as.
    hybrid: Entry | None = None  # This is an embedder together with BM25.

    def add_start(self, start: Entry) -> None:
        self.start = start
        self.alternatives.append(start)

    def _merit(self, entry: Entry) -> Estimate:
        return entry.scores[self.deciding.key].times(self.deciding.sign)

    def gap(self, entry: Entry, other: Entry) -> Estimate:
        return self._merit(entry).minus(self._merit(other))

    @property
    def baseline(self) -> Entry:
        """The best that can be had without this model."""
        return max([*self.alternatives, self.floor], key=lambda entry: self._merit(entry).value)

    @property
    def beats_baseline(self) -> bool:
        return self.gap(self.model, self.baseline).is_clear

    @property
    def beats_start(self) -> bool:
        return bool(self.start and self.gap(self.model, self.start).is_clear)

    @property
    def is_worse_than_start(self) -> bool:
        return bool(self.start and self.gap(self.start, self.model).is_clear)

    def figure(self, metric: Metric, entry: Entry) -> Score:
        own, baseline = entry.scores[metric.key], self.baseline
        error = own.standard_error if own.has_enough_units else None
        other = baseline.scores[metric.key].value
        return Score(
            metric.title, own.value, error, other, baseline.name, metric.is_share, metric.digits
        )

    def as_result(self, step: int, steps: int) -> Result:
        """Return it as a run keeps it, for its card."""
        figures = [self.figure(metric, self.model) for metric in self.metrics]
        gap = self.gap(self.model, self.baseline)
        caveats = [*self.caveats, *shortfall(gap, self.baseline.name)]
        if self.is_worse_than_start:
            caveats.append("Training made it worse than the model that it began as.")
        name, path = names_of([self.file])[0], storable(self.file)
        return Result(name, self.amount, step, steps, figures, caveats, path, self.key)

    def as_json(self) -> dict[str, Any]:
        def values(entry: Entry) -> dict[str, float]:
            return {metric.key: entry.scores[metric.key].value for metric in self.metrics}

        first = self.metrics[0].key
        result: dict[str, Any] = values(self.model)
        result["standard_error"] = self.model.scores[first].standard_error
        for role, entry in (("baseline", self.baseline), ("floor", self.floor)):
            for key, value in values(entry).items():
                result[role if key == first else f"{role}_{key}"] = value
        if self.hybrid:
            result |= {f"hybrid_{key}": value for key, value in values(self.hybrid).items()}
        return result | {
            "baseline_name": self.baseline.name,
            "beats_baseline": self.beats_baseline,
            "alternatives": [{"name": x.name} | values(x) for x in self.alternatives],
            "count": self.count,
            "caveats": self.caveats,
            **self.details,
        }

    def amount_of(self, gap: Estimate) -> str:
        metric = self.deciding
        factor, digits = (100, 1) if metric.is_share else (1, metric.digits)
        size, error = factor * abs(gap.value), factor * gap.standard_error
        unit = "points of" if metric.is_share else "in"
        return f"{size:.{digits}f} ± {error:.{digits}f} {unit} {metric.title.partition(',')[0]}"


def try_command(lead: str, *words: str) -> str:
    return f"{lead}\n  {redacted(shlex.join(['corpusmill', *words]))}"


def _by_examples(cards: Sequence[Scorecard]) -> list[list[Scorecard]]:
    groups: dict[str, list[Scorecard]] = {}
    for card in cards:
        groups.setdefault(card.key, []).append(card)
    return list(groups.values())


def text_of(cards: Sequence[Scorecard]) -> str:
    """Lay out a table for each set of examples, and below it what its scores mean."""
    blocks = ("\n".join([*_table(group), *_sentences(group)]) for group in _by_examples(cards))
    return printable("\n\n".join(blocks))


def notes_of(cards: Sequence[Scorecard]) -> list[str]:
    return [sentence for group in _by_examples(cards) for sentence in _sentences(group)]


def _table(cards: list[Scorecard]) -> list[str]:
    first = cards[0]

    def row(title: str, entry: Entry) -> tuple[str, ...]:
        return (f"  {title}", *(first.figure(m, entry).with_error() for m in first.metrics))

    rows = [row(_shortened(x.name), x) for card in cards for x in (card.model, card.hybrid) if x]
    # Models that were trained on the same examples have the same alternatives.
    others = [row(f"baseline ({_shortened(x.name)})", x) for c in cards for x in c.alternatives]
    others += [row(f"floor ({card.floor.name})", card.floor) for card in cards]
    head = ("", *(metric.title for metric in first.metrics))
    table = aligned([head, *rows, *dict.fromkeys(others)], "<>", gap=3)
    return [f"{first.file}: {first.amount}", *table]


def _shortened(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= 2 * _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]


def _sentences(cards: list[Scorecard]) -> Iterator[str]:
    first = cards[0]
    best, *others = sorted(cards, key=lambda card: -first.gap(card.model, first.model).value)
    for other in others:
        yield _comparison(first, best.model, other.model)
    advised = {""}
    for card in cards:
        yield _comparison(card, card.model, card.baseline)
        if card.start and card.start is not card.baseline:
            yield _comparison(card, card.model, card.start)
        if card.hybrid:
            yield _comparison(card, card.hybrid, card.baseline)
        if not card.beats_baseline and card.advice not in advised:
            advised.add(card.advice)
            yield card.advice
    for card in cards:
        lead = f"{card.model.name}: " if len(cards) > 1 else ""
        yield from (lead + sentence for sentence in (*card.caveats, *card.notes))


def _comparison(card: Scorecard, entry: Entry, other: Entry) -> str:
    gap = card.gap(entry, other)
    amount = card.amount_of(gap)
    if gap.is_clear:
        return f"{entry.name} beats {other.name} by {amount}."
    if gap.times(-1).is_clear:
        return f"{entry.name} is worse than {other.name}, by {amount}."
    if not gap.value:
        return f"{entry.name} scores the same as {other.name}."
    side = "ahead of" if gap.value > 0 else "behind"
    if not gap.has_enough_units:
        return f"{entry.name} is {side} {other.name}, on too few examples to tell."
    return f"{entry.name} is {side} {other.name} by {amount}, which is within the noise."
