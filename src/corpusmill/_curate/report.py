"""The summary of `curate`: each reason's share with examples, and the warnings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from corpusmill._base.files import display_path
from corpusmill._base.text_tables import Row, aligned
from corpusmill._base.units import first_few, plural
from corpusmill._curate.attributes import Attributes
from corpusmill._curate.choices import Choices
from corpusmill._curate.dropped import Drops, Entries
from corpusmill._curate.filters import DROP_REASONS, LANGUAGE, OVERLAP
from corpusmill._curate.measures.minhash import MOST_UNKNOWN
from corpusmill._curate.measures.overlap import FEWEST_WORDS
from corpusmill._curate.rules import RULES
from corpusmill._curate.samples import read_middles
from corpusmill._curate.survey import Survey

_EXAMPLES, _EXCERPT_TOKENS, _EXCERPT_CHARACTERS = 3, 120, 70
_LISTED_LANGUAGES = 8
_WEAK_CLASSIFIER = 0.6
_RULES_WARN_AT = 5  # The rules warn if they drop one document in so many.
_LOOKED_AT = 200  # So many dropped documents are searched for unknown tokens, each for as many.
_NO_OVERLAP = "No document overlaps a test set."


@dataclass(kw_only=True)
class Report:
    """The result of `curate`. The fields have the names that `--json` gives them."""

    corpus: str
    out: str | None = None
    corpus_documents: int
    corpus_tokens: int
    documents: int  # So many are kept.
    tokens: int
    dropped: dict[str, int]
    dropped_tokens: dict[str, int]
    examples: dict[str, list[dict[str, Any]]]
    thresholds: dict[str, list[float]]
    least_score: float | None
    languages: dict[str, int]
    notes: list[str]
    warnings: list[str]
    fingerprint: str | None = None  # Only a selection that was written has one.
    # Only a call without any choice has these two.
    would_drop: dict[str, int] | None = None
    survey: Survey | None = None
    documents_measured: int = 0
    seconds: float = 0

    @classmethod
    def of(
        cls,
        attributes: Attributes,
        choices: Choices,
        entries: Entries,
        languages: dict[str, int],
        least_score: float | None,
    ) -> "Report":
        corpus, drops, rules = attributes.corpus, entries.drops, choices.rules
        documents, tokens = drops.count(attributes.lengths)
        codes = {name: code for code, name in enumerate(drops.reasons) if code and documents[code]}
        dropped = {reason: documents[code] for reason, code in codes.items()}
        return cls(
            corpus=str(corpus.folder.path),
            corpus_documents=len(corpus),
            corpus_tokens=corpus.tokens,
            documents=documents[0],
            tokens=tokens[0],
            dropped=dropped,
            dropped_tokens={reason: tokens[code] for reason, code in codes.items()},
            examples={name: _examples(code, attributes, entries) for name, code in codes.items()},
            thresholds=rules.limits_for(choices.settings, languages) if rules else {},
            least_score=least_score,
            languages=languages,
            notes=list(_notes(attributes, choices, drops)),
            warnings=[
                *_language_warnings(choices, entries, languages),
                *_warnings(choices, dropped, len(corpus)),
            ],
        )

    def keep_all(self) -> None:
        """Make this the report of choices that were only tried."""
        self.documents, self.tokens = self.corpus_documents, self.corpus_tokens
        self.would_drop, self.dropped, self.dropped_tokens = self.dropped, {}, {}
        self.warnings = []

    def as_json(self) -> dict[str, Any]:
        result = vars(self) | (self.survey._asdict() if self.survey else {})
        absent = {
            "survey",
            *(name for name in ("fingerprint", "would_drop") if result[name] is None),
        }
        return {name: value for name, value in result.items() if name not in absent}

    def __str__(self) -> str:
        total, is_plain = self.corpus_documents, self.would_drop is not None
        size = f"{plural(total, 'document')}, {plural(self.corpus_tokens, 'token')}"
        lines = [f"{display_path(self.corpus)}: {size}."]
        if self.languages:
            shares = [f"{code} {count / total:.1%}" for code, count in self.languages.items()]
            lines.append(f"Languages: {first_few(shares, _LISTED_LANGUAGES)}.")
        if self.survey:
            lines += _survey_lines(self.survey, total)
        dropped = self.would_drop or self.dropped
        title = "--rules and --near-duplicates would drop" if is_plain else "Dropped"
        lines += ["", f"{title}:" if dropped else f"{title}: nothing."]
        rows: list[Row] = []
        for reason, count in sorted(dropped.items(), key=lambda item: -item[1]):
            meaning = (RULES.get(reason) or DROP_REASONS[reason]).wording
            if limits := self.thresholds.get(reason):
                meaning += f"; the threshold is {' or '.join(f'{limit:g}' for limit in limits)}"
            rows.append((f"{count / total:7.1%}", f"{count:,}", f"{reason}: {meaning}"))
            rows += map(_example_line, self.examples[reason][: 1 if is_plain else None])
        lines += [*aligned(rows, ">><"), "", *self.notes]
        if not is_plain:
            lines.append(
                f"Kept: {plural(self.documents, 'document')} ({self.documents / total:.1%}), "
                f"{plural(self.tokens, 'token')} ({self.tokens / self.corpus_tokens:.1%})."
            )
        if self.out:
            out = display_path(self.out)
            lines.append(f"The selection is {out}. Its dropped.jsonl lists every dropped document.")
        else:
            step = "Add those flags and --out FOLDER" if is_plain else "Add --out FOLDER"
            lines.append(f"This was only a report. {step} to make a selection.")
        return "\n".join(lines)


def _examples(code: int, attributes: Attributes, entries: Entries) -> list[dict[str, Any]]:
    """Pick a few documents from all over the corpus, each with its first words."""
    numbers = np.flatnonzero(entries.drops.codes == code)
    picked = np.unique(numbers[(2 * np.arange(_EXAMPLES) + 1) * len(numbers) // (2 * _EXAMPLES)])
    examples = []
    for entry in entries.of(picked):
        table = attributes.corpus.table(entry.document, entry.document + 1)
        (ids,) = attributes.corpus.gather(table.starts, table.lengths.clip(max=_EXCERPT_TOKENS))
        text = " ".join(attributes.table.decode(ids).split())[:_EXCERPT_CHARACTERS]
        examples.append(msgspec.to_builtins(entry) | {"text": text})
    return examples


def language_doubts(choices: Choices, entries: Entries) -> list[str]:
    """Say why --language may have dropped text that is in the language."""
    given, drops, attributes = choices.settings.language, entries.drops, entries.attributes
    if not (choices.languages and drops.objections[LANGUAGE]):
        return []
    doubts = list(choices.languages.scripts_unknown(given))
    if attributes.has_unknown_token and not choices.languages.are_all_latin(given):
        corpus, numbers = attributes.corpus, np.flatnonzero(drops.codes == drops.code_of(LANGUAGE))
        numbers = numbers[:: len(numbers) // _LOOKED_AT + 1]
        sample = []
        if len(numbers):
            table = corpus.table_around(numbers)
            sample = read_middles(corpus, table.pick(np.isin(table.numbers, numbers)), _LOOKED_AT)
        shares = [np.mean(ids == attributes.table.unknown) for ids in sample]
        if count := sum(share > MOST_UNKNOWN for share in shares):
            doubts.append(
                f"The tokenizer {corpus.tokenizer.name} cannot write {count / len(sample):.0%} of "
                "the documents that --language drops, so their language cannot be told. Prepare "
                "the corpus with a tokenizer that has their letters."
            )
    return doubts


def _language_warnings(choices: Choices, entries: Entries, found: dict[str, int]) -> Iterator[str]:
    yield from language_doubts(choices, entries)
    if choices.languages:
        also_kept = choices.languages.also_kept(choices.settings.language)
        yield from (sentence for code, sentence in also_kept if code in found)


def _warnings(choices: Choices, dropped: dict[str, int], total: int) -> Iterator[str]:
    """Warn of each choice that takes much of the corpus or that cannot do its work."""
    for reason, (option, _, advice) in DROP_REASONS.items():
        if advice and dropped.get(reason, 0) > total / 2:
            yield f"{option} drops most of the corpus: {dropped[reason] / total:.0%}. {advice}"
    if rules := choices.rules:
        by_rules = {name: dropped.get(name, 0) for name in RULES}
        worst = max(by_rules, key=by_rules.__getitem__)
        if _RULES_WARN_AT * sum(by_rules.values()) >= total:
            yield (
                f"the rules drop {sum(by_rules.values()) / total:.0%} of the corpus, and "
                f"{worst} alone {by_rules[worst] / total:.0%}. They are made for web pages. "
                f"If its examples are good text, give --threshold {worst}=off."
            )
        for name in choices.given_limits.keys() & set(rules.unmeasurable):
            yield f"--threshold {name} has no effect, since this tokenizer drops line breaks."
    accuracy = choices.likeness and choices.likeness.accuracy
    if accuracy and accuracy < _WEAK_CLASSIFIER:
        yield (
            f"--like can hardly tell the sample from the corpus ({accuracy:.0%} right), so its "
            "ranking means little. Give a sample that is clearly better than the average."
        )


def _notes(attributes: Attributes, choices: Choices, drops: Drops) -> Iterator[str]:
    objections = drops.objections
    for reason, (option, _, _) in DROP_REASONS.items():
        if reason in objections and not objections[reason]:
            yield _NO_OVERLAP if reason == OVERLAP else f"{option} drops nothing."
    if choices.comparison and (unreadable := choices.comparison.unreadable):
        count = int(attributes.column(unreadable, "is_unreadable").sum())
        if count:
            yield (
                f"--near-duplicates does not compare {plural(count, 'document')} whose ids do not "
                "tell enough, because of unknown tokens or images."
            )
    if choices.rules and choices.rules.unmeasurable:
        yield "This tokenizer drops line breaks, so the rules on lines are not applied."
    if choices.overlaps and choices.overlaps.phrases.too_short:
        lines = plural(choices.overlaps.phrases.too_short, "line")
        yield f"Test sets: {lines} of under {FEWEST_WORDS} words not looked for."
    if choices.overlaps and (stock := choices.overlaps.stock_lines()):
        yield (
            f"Test sets: stock phrases, which many documents have, are no overlap. They are in "
            f"{plural(len(stock), 'line')}, such as {_place(stock[0].file, stock[0].line)}."
        )
    if choices.likeness and choices.likeness.accuracy:
        yield (
            f"--like tells {choices.likeness.accuracy:.0%} of unseen stretches of the sample and "
            "the corpus apart. Chance is 50%."
        )


def _place(file: str, line: int) -> str:
    return f"{display_path(file)}, line {line}"


def _example_line(example: dict[str, Any]) -> str:
    why = example.get("language") or example.get("condition") or ""
    if "kept" in example:
        why = f"kept: {_place(example['kept_file'], example['kept_line'])}"
    elif "test_file" in example:
        why = _place(example["test_file"], example["test_line"])
    elif not why:
        why = f"{example['value']:.3g}"
    return f"      {_place(example['file'], example['line'])} ({why}): {example['text']}"


def _survey_lines(survey: Survey, total: int) -> Iterator[str]:
    leak = survey.validation
    held_out = plural(leak["documents"], "document")
    yield f"Validation: {leak['with_near_copy']:,} of {held_out} have a near-copy in training."
    of = "documents" if survey.sampled == total else f"{survey.sampled:,} sampled documents"
    yield (
        f"Contacts: {survey.with_email:.1%} of the {of} have an e-mail address, and "
        f"{survey.with_phone:.1%} a phone number."
    )
    if survey.repeated_lines:
        yield f"\nThe commonest lines, with the share of the {of} that have them:"
        yield from (f"{x['share']:7.1%}  {x['line'][:90]}" for x in survey.repeated_lines)
