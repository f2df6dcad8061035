"""What `eval` gives: its JSON, the table with the models side by side, and what the scores mean."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from corpusmill._base.console import printable
from corpusmill._base.estimates import Estimate, shortfall
from corpusmill._base.units import first_few, format_size, plural
from corpusmill._evaluate.pairs import Pair, PairScores
from corpusmill._evaluate.text_scores import TextScore
from corpusmill._run.results import Score
from corpusmill._tasks import scorecard
from corpusmill._tasks.scorecard import Scorecard

CHANCE = 0.5
_LONGEST_TITLE = 48
_MOST_PARADIGMS = 20  # With more, the table lists their phenomena.


class ScoredText(NamedTuple):
    name: str
    key: str  # Scores with the same key are of the same text.
    score: TextScore
    caveats: list[str]


class ScoredPairs(NamedTuple):
    name: str
    scores: PairScores
    caveats: list[str]


@dataclass
class ModelReport:
    """All that one model has scored."""

    name: str
    step: int | None
    is_masked: bool
    parameters: int
    texts: list[ScoredText] = field(default_factory=list)
    pairs: list[ScoredPairs] = field(default_factory=list)
    tests: list[Scorecard] = field(default_factory=list)


def text_figures(score: TextScore) -> list[Score]:
    """Return a text's figures with their floors, as a run keeps them."""
    bits, floor = score.bits_per_byte, score.unigram_bits_per_byte.value
    metric = "pseudo bits per byte" if score.accuracy else "bits per byte"
    figures = [Score(metric, bits.value, bits.standard_error, floor, "unigram model", False)]
    if score.accuracy:
        value, error = score.accuracy.value, score.accuracy.standard_error
        commonest = score.commonest_share or 0
        figures.append(Score("masked accuracy", value, error, commonest, "commonest token", True))
    return figures


def pairs_figure(scores: PairScores) -> Score:
    accuracy = scores.accuracy
    return Score("accuracy", accuracy.value, accuracy.standard_error, CHANCE, "chance", True)


def as_json(reports: Sequence[ModelReport]) -> dict[str, Any]:
    models = [
        {
            "model": report.name,
            "step": report.step,
            "masked": report.is_masked,
            "parameters": report.parameters,
            "text": [
                {"file": name} | _text_json(score) | {"caveats": caveats}
                for name, _, score, caveats in report.texts
            ],
            "pairs": [
                {"file": name} | _pairs_json(scores) | {"caveats": caveats}
                for name, scores, caveats in report.pairs
            ],
            "test": [{"file": card.file} | card.as_json() for card in report.tests],
        }
        for report in reports
    ]
    return {"models": models, "notes": [*scorecard.notes_of(_cards(reports)), *notes(reports)]}


def _cards(reports: Sequence[ModelReport]) -> list[Scorecard]:
    return [card for report in reports for card in report.tests]


def _text_json(score: TextScore) -> dict[str, Any]:
    entry = {
        "bits_per_byte": score.bits_per_byte.value,
        "standard_error": score.bits_per_byte.standard_error,
        "pseudo": score.accuracy is not None,
        "unigram_bits_per_byte": score.unigram_bits_per_byte.value,
        "documents": score.documents,
        "tokens": score.tokens,
        "bytes": score.text_bytes,
        "unknown_share": score.unknown_share,
        "seq_len": score.seq_len,
    }
    if not score.accuracy:
        return entry | {"perplexity": _perplexity(score)}
    return entry | {
        "sampled_tokens": score.sampled,
        "accuracy": score.accuracy.value,
        "accuracy_standard_error": score.accuracy.standard_error,
        "commonest_token_accuracy": score.commonest_share,
    }


def _perplexity(score: TextScore) -> float:
    return math.exp(min(score.nats_per_token, 700))  # A float holds no more.


def _pairs_json(scores: PairScores) -> dict[str, Any]:
    def entry(scores: PairScores) -> dict[str, Any]:
        accuracy = scores.accuracy
        error, count = accuracy.standard_error, len(scores.pairs)
        return {"accuracy": accuracy.value, "standard_error": error, "count": count}

    def entries(name_of: Callable[[Pair], str]) -> dict[str, Any]:
        return {name: entry(group) for name, group in scores.by(name_of).items()}

    return entry(scores) | {
        "chance": CHANCE,
        "ties": scores.ties,
        "phenomena": entries(lambda pair: pair.phenomenon),
        "paradigms": entries(lambda pair: pair.paradigm),
    }


class _Section(NamedTuple):
    """The scores on one text, by the columns of the models that were scored on it."""

    title: str
    scores: dict[int, TextScore]


def _sections(reports: Sequence[ModelReport]) -> list[_Section]:
    """Scores of different texts never stand side by side, where they would look comparable."""
    by_key: dict[str, _Section] = {}
    for column, report in enumerate(reports):
        for text in report.texts:
            by_key.setdefault(text.key, _Section(text.name, {})).scores[column] = text.score
    return [
        _Section(title, scores)
        if len(scores) == len(reports)
        else _Section(f"{title} for {reports[min(scores)].name}", scores)
        for title, scores in by_key.values()
    ]


def table(reports: Sequence[ModelReport]) -> str:
    blocks = [scorecard.text_of(_cards(reports))]
    if any(report.texts or report.pairs for report in reports):
        blocks.append(_language_table(reports))
    blocks.append("\n".join(map(printable, notes(reports))))
    return "\n\n".join(filter(None, blocks))


def _language_table(reports: Sequence[ModelReport]) -> str:
    """Lay out a column for each model, and a section for each file."""
    rows = [["", *(_shortened(report.name) for report in reports)]]
    if any(report.step is not None for report in reports):
        rows.append(["", *("" if r.step is None else f"step {r.step:,}" for r in reports)])
    for section in _sections(reports):
        rows += _text_rows(section, len(reports))
    for pairs in zip(*(report.pairs for report in reports), strict=True):
        rows += _pairs_rows(pairs)
    rows = [[printable(" ".join(cell.splitlines()).expandtabs(1)) for cell in row] for row in rows]
    full_rows = [row for row in rows if len(row) > 1]
    widths = [max(map(len, column)) for column in zip(*full_rows, strict=True)]
    lines = []
    for title, *cells in rows:
        aligned = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=False))
        lines.append("   ".join([title.ljust(widths[0]), *aligned]).rstrip())
    return "\n".join(lines)


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_TITLE else "…" + name[1 - _LONGEST_TITLE :]


def _text_rows(section: _Section, columns: int) -> list[list[str]]:
    first = next(iter(section.scores.values()))
    title = (
        f"{section.title}: {plural(first.documents, 'document')}, {format_size(first.text_bytes)}"
    )
    cells: dict[str, dict[int, str]] = {}
    for column, score in sorted(section.scores.items(), key=lambda item: bool(item[1].accuracy)):
        for figure in text_figures(score):
            cells.setdefault(figure.metric, {})[column] = figure.with_error()
            floor = f"  floor: {figure.floor_name}\0{figure.metric}"
            cells.setdefault(floor, {})[column] = figure.format(figure.floor)
        if not score.accuracy:
            cells.setdefault("perplexity per token", {})[column] = f"{_perplexity(score):,.1f}"
    return [[title]] + [
        ["  " + name.partition("\0")[0], *(row.get(column, "") for column in range(columns))]
        for name, row in cells.items()
    ]


def _pairs_rows(pairs: Sequence[ScoredPairs]) -> list[list[str]]:
    name, first, _ = pairs[0]
    rows = [
        [f"{name}: {plural(len(first.pairs), 'pair')}"],
        ["  accuracy", *(pairs_figure(scores).with_error() for _, scores, _ in pairs)],
        ["    floor: chance", *(f"{CHANCE:.1%}" for _ in pairs)],
    ]
    groups = [scores.by(lambda pair: pair.paradigm) for _, scores, _ in pairs]
    if len(groups[0]) > _MOST_PARADIGMS and len({pair.phenomenon for pair in first.pairs}) > 1:
        groups = [scores.by(lambda pair: pair.phenomenon) for _, scores, _ in pairs]
    for title in groups[0] if len(groups[0]) > 1 else ():
        cells = (pairs_figure(group[title]).with_error() for group in groups)
        rows.append([f"  {_shortened(title)}", *cells])
    return rows


class _Entry(NamedTuple):
    """A model's score on one file, signed so that more is better."""

    model: str
    score: Estimate
    over_floor: Estimate


def _text_entry(model: str, score: TextScore) -> _Entry:
    bits = score.bits_per_byte
    return _Entry(model, bits.times(-1), score.unigram_bits_per_byte.minus(bits))


def _pairs_entry(model: str, scores: PairScores) -> _Entry:
    accuracy = scores.accuracy
    return _Entry(model, accuracy, Estimate(accuracy.value - CHANCE, accuracy.residuals))


def floor_caveats(score: TextScore | PairScores) -> list[str]:
    """Say for a card what `notes` says of a score that does not beat its floor."""
    entry = _text_entry("", score) if isinstance(score, TextScore) else _pairs_entry("", score)
    return shortfall(entry.over_floor, "the floor")


def notes(reports: Sequence[ModelReport]) -> Iterator[str]:
    """Say in sentences what the scores mean."""
    sections = _sections(reports)
    if any(len(section.scores) < len(reports) for section in sections):
        yield (
            "Each run was scored on its own documents or fields, so those scores do not compare. "
            "To compare on one text, give --text, and for a table --text-key or --template."
        )
    for section in sections:
        yield from _text_notes(reports, section)
    for pairs in zip(*(report.pairs for report in reports), strict=True):
        entries = [_pairs_entry(r.name, p.scores) for r, p in zip(reports, pairs, strict=True)]
        yield from _verdicts(pairs[0].name, entries, "chance", _points)
    for report in reports:
        files = defaultdict(list)
        results: list[ScoredText | ScoredPairs] = [*report.texts, *report.pairs]
        for result in results:
            for caveat in result.caveats:
                files[caveat].append(result.name)
        yield from (f"{report.name} on {first_few(on)}: {what}" for what, on in files.items())
    if any(report.texts for report in reports):
        kinds = {report.is_masked for report in reports}
        if False in kinds:
            yield "Fewer bits per byte are better, and they compare across tokenizers."
        if True in kinds:
            yield (
                "A masked model sees both sides of a token, so its pseudo bits per byte are not "
                "comparable with a causal model's bits per byte. Fewer are better."
            )
    yield "± is one standard error."


def _text_notes(reports: Sequence[ModelReport], section: _Section) -> Iterator[str]:
    for is_masked in (False, True):
        entries = [
            _text_entry(reports[column].name, score)
            for column, score in section.scores.items()
            if reports[column].is_masked == is_masked
        ]
        unit = "pseudo bits per byte" if is_masked else "bits per byte"
        yield from _verdicts(section.title, entries, "the unigram model", _in_unit(unit))


def _points(gap: Estimate) -> str:
    return f"{100 * abs(gap.value):.1f} ± {100 * gap.standard_error:.1f} points"


def _in_unit(unit: str) -> Callable[[Estimate], str]:
    return lambda gap: f"{abs(gap.value):.3f} ± {gap.standard_error:.3f} {unit}"


def _verdicts(
    file: str, entries: list[_Entry], floor: str, amount: Callable[[Estimate], str]
) -> Iterator[str]:
    """Compare each model with the floor, and the best with each of the others."""
    for model, _, gap in entries:
        if gap.is_clear:
            if len(entries) == 1:
                yield f"On {file}, {model} beats {floor} by {amount(gap)}."
        elif gap.times(-1).is_clear:
            yield f"On {file}, {model} is worse than {floor}, by {amount(gap)}."
        else:
            yield f"On {file}, {model} is within the noise of {floor}."
    if not entries:
        return
    best, *others = sorted(entries, key=lambda entry: -entry.score.value)
    for other in others:
        gap = best.score.minus(other.score)
        if gap.is_clear:
            yield f"On {file}, {best.model} beats {other.model} by {amount(gap)}."
        else:
            yield (
                f"On {file}, the difference between {best.model} and {other.model} is within the "
                f"noise: {amount(gap)}."
            )
