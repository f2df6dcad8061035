"""Queries with their passages, from any table.

A pair is an `Example` whose text is the query, and whose labels are the right passage and then any
hard negatives. So it is held out, kept from a test and counted as any example is.
"""

import re
from typing import NamedTuple

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import excerpt, plural
from corpusmill._read import fields
from corpusmill._read.questions import find_questions_and_answers, strings_in
from corpusmill._read.records import without_surrogates
from corpusmill._read.tables import TWO_TEXTS, Record, Role, Table
from corpusmill._tasks.examples import Columns, Example, LabelledFile
from corpusmill._tasks.labels import NO_VALUE

# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words.
UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"

_QUERIES = ("query", "question", "anchor", "sorgu", "soru", "title", "headline", "başlık")
_PASSAGES = (
    *("positive", "pos", "passage", "context", "paragraph", "document", "paragraf", "answer"),
    *("cevap", "yanıt", "text", "body", "content", "abstract", "metin"),
)
_PAIR = Role(
    "a pair",
    "",
    [(query, passage) for query in _QUERIES for passage in _PASSAGES],
)
_NEGATIVE = re.compile(r"(hard_?)?neg(atives?|atif)?(_passages?)?(_?\d+)?")
_TWO_WORDS = re.compile(r"[^\W\d] +[^\W\d]")
_JUDGEMENT = re.compile(r"(gold_)?label|score|similarity|relevan(ce|t)|is_\w+|etiket|puan")


class Pairs(NamedTuple):
    file: LabelledFile
    unasked: list[str]  # These passages have no query. In a test they are there to be passed over.
    copies: int  # So many rows repeat another, or have one text in both columns.
    grades: str | None  # This column may say that some rows are no pairs, and was not read.

    def announce(self, console: Console, is_test: bool) -> None:
        file, (query, passage, *negatives) = self.file, self.file.columns.text_keys
        lost = len(file.incomplete) + (0 if is_test else len(self.unasked))
        wrong = f" Column {' and '.join(negatives)} has hard negatives." if negatives else ""
        console.say(
            f"{file.name}: column {query} has the query, and column {passage} its passage.{wrong} "
            f"The first pair: {excerpt(file.examples[0].texts[0])} and "
            f"{excerpt(file.examples[0].labels[0])}"
        )
        if lost:
            console.say(f"{file.name}: {plural(lost, 'row')} with an empty cell left out.")
        if self.copies:
            copies = plural(self.copies, "row")
            console.say(f"{file.name}: {copies} left out as a copy, or for having one text twice.")
        if self.grades:
            console.warn(f"every row of {file.name} counts as a match, whatever its {self.grades}.")


def plain(text: str) -> str:
    """Texts that are equal in this form are copies."""
    return " ".join(text.casefold().split())


def usual_columns(table: Table) -> list[str]:
    """Return the query's column and the passage's, if their names or question marks tell."""
    if found := table.find(_PAIR) or table.find(TWO_TEXTS):
        return found
    asking, answering = find_questions_and_answers(table.sample) or ([], [])
    return [*asking, *answering] if len(asking) == len(answering) == 1 else []


def prose_columns(table: Table) -> list[str]:
    texts = {name: strings_in(values) for name, values in table.sample.items()}
    return [name for name, own in texts.items() if fields.is_prose(own)]


def judging_column(table: Table) -> str | None:
    """Return a column that tells how well two texts match, so that not every row is a pair."""
    for name, values in table.sample.items():
        cells = {str(value).strip() for value in values}
        is_verdict = not table.find(_PAIR) or all(map(_is_number_or_flag, cells))
        if _JUDGEMENT.fullmatch(fields.normalize(name)) and len(cells) > 1 and is_verdict:
            return name
    return None


def _is_number_or_flag(cell: str) -> bool:
    return bool(re.fullmatch(r"[-\d.,]*|true|false|yes|no|none", cell, re.IGNORECASE))


def may_hold_pairs(table: Table) -> bool:
    """Tell a table of two texts from one of a text with its id, source or class."""
    if usual_columns(table) or len(prose_columns(table)) > 1:
        return True
    columns = [strings_in(values) for values in table.sample.values()]
    return len(columns) == 2 and all(
        2 * len({text for text in own if _TWO_WORDS.search(text)}) > len(own) for own in columns
    )


def pairs_of(table: Table, name: str, given: Columns, flags: str, is_named: bool = False) -> Pairs:
    """Read by the `given` columns, or by its `usual` ones if the table has those.

    The user names columns with the `flags`. With `is_named`, that was done for the usual ones.
    """
    keys = _choose_columns(table, given, flags)
    grades = judging_column(table)
    if grades and not (is_named or given.text_keys or given.label_key):
        raise table.file.error(
            f"the column {grades} seems to say how well two texts match, and here every row counts "
            f"as a match. Keep only those rows. If they all do match, name the query's column and "
            f"the passage's with {flags}."
        )
    examples, incomplete, unasked, copies = [], [], [], 0
    for record in table.records:
        queries, passages, *others = (_texts(record, key) for key in keys)
        negatives = [text for own in others for text in own]
        if not passages:
            incomplete.append((record.file, record.number))
        elif not queries:
            unasked += passages + negatives
        for query, passage in ((x, y) for x in queries for y in passages):
            if plain(query) == plain(passage):
                copies += 1
            else:
                examples.append(Example((query,), (passage, *negatives)))
    file = LabelledFile(name, list(dict.fromkeys(examples)), Columns(keys, ""), incomplete)
    if not examples:
        cause = "the same text in both" if copies else "an empty cell in one"
        raise CorpusmillError(
            f"{name} has no pair: every row has {cause} of the columns {keys[0]} and {keys[1]}. "
            "Give each row a query and its passage, or name other columns with --text-key."
        )
    return Pairs(file, unasked, copies + len(examples) - len(file.examples), grades)


def check_for_training(pairs: Pairs) -> None:
    """A model learns by telling passages apart, and needs several."""
    file, (query, passage, *_) = pairs.file, pairs.file.columns.text_keys
    examples, lost = file.examples, len(file.incomplete) + len(pairs.unasked)
    if lost > len(examples) and len(examples) < 100:
        first = min(file.incomplete, key=lambda place: place[1], default=None)
        where = f" The first without a passage is {first[0].unit} {first[1]}." if first else ""
        raise CorpusmillError(
            f"{file.name}: {plural(lost, 'row')} have an empty cell under {query} or {passage}, "
            f"and only {len(examples):,} have both.{where} Fill them in, or name other columns "
            "with --text-key."
        )
    counts = {
        query: len({plain(example.texts[0]) for example in examples}),
        passage: len({plain(example.labels[0]) for example in examples}),
    }
    if 1 in counts.values():
        same = [key for key, count in counts.items() if count == 1]
        cause = "only one pair, or only copies of it"
        if len(same) == 1:
            cause = f"only copies of one text under {same[0]}"
        raise CorpusmillError(
            f"{file.name} has {cause}. An embedder learns to tell a query's passage from those of "
            "other queries, so add different pairs: some hundreds work well."
        )


def _texts(record: Record, key: str) -> list[str]:
    """A cell has one text, or in JSON and Parquet a list of them."""
    value = fields.lookup(record.values, key)
    if value is fields.MISSING:
        return []
    is_list = isinstance(value, list) and all(isinstance(text, str) for text in value)
    texts = map(without_surrogates, value) if is_list else [record.text(key)]
    return [text.strip() for text in texts if text.strip() and not NO_VALUE.fullmatch(text.strip())]


def _choose_columns(table: Table, given: Columns, flags: str) -> list[str]:
    """Return those of the query, the passage and any hard negatives."""
    keys = [table.named(key, "--text-key") for key in given.text_keys]
    passage = [table.named(given.label_key, "--label-key")] if given.label_key else []
    negatives = [name for name in table.names if _NEGATIVE.fullmatch(fields.normalize(name))]
    if len(keys) + len(passage) < 2:
        named, has_header = keys + passage, not table.file.settings.no_header
        trained = given.usual.text_keys[:2] if given.usual else ()
        names = [name for name in table.names if name not in negatives]
        # Without names, the third of three columns can only be what the manual says it is.
        widths = (2,) if has_header else (2, 3)
        guesses = (
            table.find(Role("", "", [trained])),
            usual_columns(table),
            names,
            prose_columns(table),
        )
        found = next((x for x in guesses if len(x) in widths and set(named) <= set(x)), None)
        if not found:
            raise table.file.error(
                "it is not obvious which columns hold the query and its passage. The columns are "
                f"{table.listed_names}. Name them with {flags}."
            )
        if has_header and not named and table.lacks_header(found):
            raise table.file.error(
                f"the first row looks like a pair, not like a header ({found[0][:60]!r}). If it is "
                f"one, add --no-header; if it is the header, name its columns with {flags}."
            )
        keys += [name for name in found if name not in named]
    keys[1:1] = passage
    if len(set(keys)) < len(keys):
        raise table.file.error("the query and its passage need two columns. Name another.")
    return list(dict.fromkeys([*keys, *negatives]))
