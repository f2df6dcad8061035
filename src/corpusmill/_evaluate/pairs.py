"""Minimal pairs: two sentences that differ in one point of grammar, of which one is right.

A paradigm is a set of pairs of one pattern, and a phenomenon has one or more paradigms.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import NamedTuple

import msgspec
import numpy as np

from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.estimates import Estimate, Floats
from corpusmill._base.redaction import redacted_url
from corpusmill._base.settings import changed
from corpusmill._base.units import excerpt, first_few
from corpusmill._curate.measures.overlap import TestSet
from corpusmill._curate.samples import Text
from corpusmill._evaluate.scorers import CausalScorer, MaskedScorer, Progress, Scorer, part_of
from corpusmill._read import fields
from corpusmill._read.headers import is_column_name
from corpusmill._read.questions import mean_length, words_of
from corpusmill._read.settings import ReadSettings
from corpusmill._read.tables import (
    GOOD_AND_BAD,
    PARADIGM,
    PHENOMENON,
    SAMPLE_RECORDS,
    Record,
    Table,
    read_table,
)
from corpusmill._tokenize.engines import Reference, Words
from corpusmill._tokenize.tokenizer import Tokenizer

_GROUP_SENTENCES = 4096  # A masked model needs a copy of a sentence for each of its tokens.

# A column's name may have these words. They are normalized, so a Turkish ı is an i.
_GOOD = {"good", "grammatical", "acceptable", "correct", "right", "positive", "doğru", "iyi"}
_BAD = {"bad", "ungrammatical", "unacceptable", "incorrect", "wrong", "negative", "yanliş", "kötü"}
_NEGATIONS = {"not", "non"}
_SENTENCE = {"sentence", "sentences", "sent", "example", "text", "column", "version", "cümle"}
_FULL_STOPS = (".", "。", "？", "！")


class Pair(NamedTuple):
    good: str
    bad: str
    phenomenon: str
    paradigm: str  # A phenomenon may have several, as in BLiMP.
    file: str
    line: int


def read_pairs(
    argument: str, settings: ReadSettings, limit: int | None, console: Console
) -> list[Pair]:
    """Read a file or a folder. Without a column for it, the phenomenon is the file's name."""
    tables = read_table(argument, settings, console, SAMPLE_RECORDS, _has_pairs).by_file()
    if headless := [table.file.name for table in tables if _begins_with_pair(table)]:
        names = first_few(headless)
        console.say(f"{names}: the first row has two sentences, so it is read as a pair.")
        whole = read_table(argument, changed(settings, no_header=True), SilentConsole())
        again = {table.file.name: table for table in whole.by_file() if table.file.name in headless}
        tables = [again.get(table.file.name, table) for table in tables]
    files = [_pairs_of(table, console) for table in tables]
    first = files[0][0]
    console.say(
        f"{redacted_url(argument)}: the first pair is read as {excerpt(first.good)} (good) and "
        f"{excerpt(first.bad)} (bad)."
    )
    paradigms = [{pair.paradigm for pair in in_file} for in_file in files]
    pairs = []
    counts: Counter[str] = Counter()
    for in_file, own in zip(files, paradigms, strict=True):
        # TurBLiMP has two files under one name, and only the files' names tell them apart.
        is_ambiguous = len(own) == 1 and paradigms.count(own) > 1
        for pair in in_file:
            paradigm = _stem(pair.file) if is_ambiguous else pair.paradigm
            counts[paradigm] += 1
            if limit is None or counts[paradigm] <= limit:
                pairs.append(pair._replace(paradigm=paradigm))
    return pairs


def pairs_test_set(pairs: list[Pair]) -> TestSet:
    return TestSet([Text(text, pair.file, pair.line) for pair in pairs for text in pair[:2]])


def _pairs_of(table: Table, console: Console) -> list[Pair]:
    """Read the records of one file."""
    columns, place = _sentence_columns(table, console), table.file.name
    phenomenon_column, paradigm_column = table.find(PHENOMENON), table.find(PARADIGM)
    pairs = []
    for record in table.records:
        good, bad = (_optional(record, [column]) for column in columns)
        if not good or not bad:
            raise record.error("a pair needs two sentences. Fill in the other, or delete it.")
        phenomenon = _optional(record, phenomenon_column) or _stem(place)
        paradigm = _optional(record, paradigm_column) or phenomenon
        pairs.append(Pair(good, bad, phenomenon, paradigm, place, record.number))
    return pairs


def _optional(record: Record, columns: list[str]) -> str:
    there = (key for key in columns if fields.lookup(record.values, key) is not fields.MISSING)
    return "".join(map(record.text, there)).strip()


def _stem(path: str) -> str:
    return os.path.basename(path).partition(".")[0]


def _has_pairs(table: Table) -> bool:
    return bool(_named_columns(table)) or _begins_with_pair(table)


def _begins_with_pair(table: Table) -> bool:
    """Tell whether the header is a pair: two sentences, or two phrases that are much alike."""
    if len(table.names) != 2 or table.file.settings.no_header or table.find(GOOD_AND_BAD):
        return False
    if table.lacks_header(table.names):
        return True
    first, second = table.names
    words = [set(words_of(name)) for name in table.names]
    are_phrases = all(" " in name or name.endswith(_FULL_STOPS) for name in table.names)
    are_alike = words[0] & words[1] or SequenceMatcher(None, first, second).ratio() > 0.5
    are_names = all(own & _SENTENCE for own in words) or _named_columns(table)
    return bool(are_phrases and are_alike and not are_names)


def _named_columns(table: Table) -> list[str]:
    """Find the good and the bad column by their usual names, or by a word such as bad_example's."""
    if found := table.find(GOOD_AND_BAD):
        return found
    good, bad = [], []
    for name in filter(is_column_name, table.names):
        words = set(words_of(name))
        if len(words - _SENTENCE - _NEGATIONS) == 1:
            if words & _BAD or (words & _GOOD and words & _NEGATIONS):
                bad.append(name)
            elif words & _GOOD:
                good.append(name)
    if len(table.names) == 2 and len(good + bad) == 1:
        others = [name for name in table.names if name not in good + bad]
        good, bad = good or others, bad or others
    return good + bad if len(good) == len(bad) == 1 else []


def _sentence_columns(table: Table, console: Console) -> list[str]:
    if found := table.find(GOOD_AND_BAD):
        return found
    columns = _named_columns(table) or table.names
    if len(columns) == 2:
        shorter, longer = sorted(mean_length(table.sample[name]) for name in columns)
        if shorter * 3 > longer:  # Otherwise one holds labels.
            good, bad = columns
            console.say(f"{table.file.name}: the column {good} is taken as good, and {bad} as bad.")
            return columns
    raise table.file.error(
        "minimal pairs need the columns sentence_good and sentence_bad, or just two columns of "
        f"sentences with the good one first. This has {table.listed_names}. "
        "Rename the two; for text with tabs, give --format tsv."
    )


@dataclass
class PairScores:
    """The log-probabilities that a model gives to both sentences of every pair."""

    pairs: list[Pair]
    good: Floats
    bad: Floats
    unknown_share: float = 0

    @property
    def accuracy(self) -> Estimate:
        """A tie counts as wrong. It means that the model saw the same tokens twice."""
        return Estimate.mean(self.good > self.bad)

    @property
    def ties(self) -> int:
        return int((self.good == self.bad).sum())

    def by(self, name_of: Callable[[Pair], str]) -> dict[str, "PairScores"]:
        groups = defaultdict(list)
        for index, pair in enumerate(self.pairs):
            groups[name_of(pair)].append(index)
        return {
            name: PairScores(
                [self.pairs[i] for i in indices], self.good[indices], self.bad[indices]
            )
            for name, indices in sorted(groups.items())
        }


def score_pairs(
    scorer: Scorer, tokenizer: Tokenizer, pairs: list[Pair], progress: Progress
) -> PairScores:
    """Score each sentence as it stands, with no space before it and no end token after it."""
    reference = Reference(msgspec.json.decode(tokenizer.json), tokenizer.json, parse_special=False)
    sentences = reference.encode_with_words([text for pair in pairs for text in pair[:2]])
    # Each distinct sequence is scored once, so that rounding cannot break a tie.
    distinct = list({tuple(sentence.ids): sentence for sentence in sentences}.values())
    distinct.sort(key=lambda sentence: sentence.ids)
    scores: dict[tuple[int, ...], float] = {}
    for start in range(0, len(distinct), _GROUP_SENTENCES):
        group = distinct[start : start + _GROUP_SENTENCES]
        part = part_of(progress, start / len(distinct), len(group) / len(distinct))
        if isinstance(scorer, CausalScorer):
            totals = _log_likelihoods(scorer, group, part)
        else:
            totals = _pseudo_log_likelihoods(scorer, group, part)
        scores.update(zip((tuple(sentence.ids) for sentence in group), totals, strict=True))
    good, bad = np.array([scores[tuple(sentence.ids)] for sentence in sentences]).reshape(-1, 2).T
    ids = np.array([id for sentence in sentences for id in sentence.ids])
    unknown = tokenizer.info.roles.get("unk", -1)
    is_unknown = (ids == unknown) & (unknown != tokenizer.info.eos)
    return PairScores(pairs, good, bad, is_unknown.sum() / max(1, len(ids)))


def _log_likelihoods(scorer: CausalScorer, sentences: list[Words], progress: Progress) -> Floats:
    windows, owners = [], []
    for index, sentence in enumerate(sentences):
        for window in scorer.windows(scorer.start + sentence.ids, len(scorer.start)):
            windows.append(window)
            owners.append(index)
    sums = [values.sum() for values in scorer.score(windows, progress)]
    return _sum_by_sentence(sums, owners, len(sentences))


def _pseudo_log_likelihoods(
    scorer: MaskedScorer, sentences: list[Words], progress: Progress
) -> Floats:
    clozes, owners = [], []
    for index, (ids, words) in enumerate(sentences):
        word_stops = {word: position + 1 for position, word in enumerate(words)}
        for position, word in enumerate(words):
            clozes.append(scorer.cloze(ids, position, word_stops[word], scorer.seq_len))
            owners.append(index)
    scores, _ = scorer.score(clozes, progress)
    return _sum_by_sentence(scores.tolist(), owners, len(sentences))


def _sum_by_sentence(values: list[float], owners: list[int], count: int) -> Floats:
    return np.bincount(np.array(owners, np.int64), values, count).astype(np.float64)
