"""Deciding which documents are kept, from their attributes alone.

A document is dropped for the first reason that holds, in this order: --where, --language, the
rules, --exclude, a user's function, --near-duplicates and --like. So the document that a cluster
keeps is one that nothing else has dropped, and --keep counts only such documents.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import offsets
from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import non_defaults
from corpusmill._curate import conditions
from corpusmill._curate.attributes import Attributes, ChunkSpan, Measure
from corpusmill._curate.clusters import Numbers, first_of_clusters, slices
from corpusmill._curate.language import Languages, main_languages, shares_of
from corpusmill._curate.likeness import Likeness
from corpusmill._curate.minhash import Signatures, Unreadable
from corpusmill._curate.overlap import Overlaps, TestSet, check_size
from corpusmill._curate.phrases import FEWEST_WORDS
from corpusmill._curate.rules import Rules
from corpusmill._curate.samples import read_texts
from corpusmill._curate.settings import CurateSettings, parse_amount
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import absolute, storable
from corpusmill._store.selected import Request
from corpusmill._store.table import Bools

# Each rule is a reason too, under its own name.
WHERE, LANGUAGE, OVERLAP, FUNCTION = "where", "language", "test-overlap", "function"
NEAR_DUPLICATE, UNLIKE = "near-duplicate", "unlike"
TEST_SETS = "test_sets"  # Under this, a selection's request has the keys of its test sets.
_NONE = np.iinfo(np.int32).max


class RunNeeds(NamedTuple):
    """What a run of `pretrain` asks beyond the options."""

    # These files of --exclude are scored, and have been read as `eval` reads them.
    scored: Mapping[str, TestSet] = {}
    # The run's selection is older than the loosened rules and the care for stock phrases and
    # unknown tokens, and must come out as it was.
    is_first_revision: bool = False


class Choices:
    """A call's settings, checked against the corpus and turned into what must be measured."""

    def __init__(
        self,
        settings: CurateSettings,
        functions: Sequence[conditions.Function],
        read: ReadSettings,
        attributes: Attributes,
        console: Console,
        needs: RunNeeds,
    ) -> None:
        scored, is_old = needs
        self.settings, self.functions, self._read = settings, functions, read
        kept_fields = list(attributes.corpus.manifest.counted("fields"))
        self.conditions = conditions.parse_conditions(settings.where, kept_fields)
        self.languages = Languages() if settings.language or settings.has_rules else None
        self.wanted_languages = (
            self.languages.indices_of(settings.language) if self.languages else []
        )
        self.rules = Rules(settings, attributes, is_old) if settings.has_rules else None
        self.overlaps = self.likeness = None
        self._test_keys: list[str] = []
        if settings.exclude:
            names = [name for name in settings.exclude if name not in scored]
            sets = [TestSet(read_texts(name, read, console)) for name in names]
            check_size(sets)
            sets += scored.values()
            self._test_keys = [test.key for test in sets]
            self.overlaps = Overlaps(sets, settings.exclude_words, attributes, not is_old)
            if not scored and not len(self.overlaps.phrases):
                raise CorpusmillError(
                    f"--exclude has no text of {FEWEST_WORDS} or more words that this tokenizer "
                    "knows. Check that it names the right files."
                )
        if settings.like:
            texts = [text for name in settings.like for text in read_texts(name, read, console)]
            self.likeness = Likeness(texts, attributes)
        may_be_unreadable = settings.near_duplicates and attributes.has_unknown_token
        self.unreadable = Unreadable() if may_be_unreadable and not is_old else None

    def describe(self) -> str:
        functions = (f"where={conditions.name_of(function)}" for function in self.functions)
        return " ".join([self.settings.as_flags(), *functions]).strip()

    def as_request(self, is_plain: bool) -> Request:
        """With `is_plain`, the settings were only tried."""
        options = (
            {} if is_plain else self.settings.with_paths(_whole_path) | non_defaults(self._read)
        )
        measures = {"like": self.likeness, "exclude": self.overlaps}
        keys = {name: measure.key for name, measure in measures.items() if measure}
        if self._test_keys:
            keys[TEST_SETS] = self._test_keys
        return Request(options, keys, bool(self.functions))

    @property
    def memory(self) -> int:
        """The bytes that the measures take in each worker, where that can be much."""
        return 2 * self.overlaps.memory if self.overlaps else 0

    @property
    def measures_of_each(self) -> list[Measure]:
        """The measures that judge a document without regard to the others."""
        measures = (self.languages, self.rules and self.rules.signals, self.overlaps)
        return [measure for measure in measures if measure]

    @property
    def measures(self) -> list[Measure]:
        signatures = Signatures() if self.settings.near_duplicates else None
        others = (signatures, self.unreadable, self.likeness)
        return [*self.measures_of_each, *(measure for measure in others if measure)]


def _whole_path(name: str) -> str:
    return storable(absolute(name))


class Verdicts:
    """For each document: why it is dropped, the value that decided that, and what else it names."""

    def __init__(self, count: int) -> None:
        self.reasons = [""]  # `codes` index this list, so 0 means that a document is kept.
        self.codes = np.zeros(count, np.uint8)
        self.values = np.full(count, np.nan, np.float32)
        # This is the kept copy, the test text, the language or the condition, by the reason.
        self.details = np.zeros(count, np.int32)
        # This counts what each choice objects to, even if an earlier one has dropped it.
        self.objections: Counter[str] = Counter()
        self.languages: Counter[str] = Counter()
        self.least_score: float | None = None

    def code_of(self, reason: str) -> int:
        if reason not in self.reasons:
            self.reasons.append(reason)
        return self.reasons.index(reason)

    def drop(
        self, reason: str, among: slice, is_bad: Bools, values: Any = np.nan, details: Any = 0
    ) -> None:
        self.objections[reason] += int(np.count_nonzero(is_bad))
        is_new = is_bad & (self.codes[among] == 0)
        self.codes[among][is_new] = self.code_of(reason)
        np.copyto(self.values[among], values, "unsafe", is_new)
        np.copyto(self.details[among], details, "unsafe", is_new)


def judge(choices: Choices, attributes: Attributes, console: Console) -> Verdicts:
    settings, firsts = choices.settings, None
    if settings.near_duplicates:  # This comes first, while no other large array is in memory.
        firsts = first_of_clusters(attributes, settings.similarity, choices.unreadable, console)
    verdicts, measures = Verdicts(len(attributes.corpus)), choices.measures_of_each
    for span, measured in attributes.by_chunk(measures):
        _judge_chunk(
            choices, attributes, span, dict(zip(measures, measured, strict=True)), verdicts
        )
    for number, function in enumerate(choices.functions):
        for among, is_refused in conditions.answers(function, attributes, verdicts.codes == 0):
            verdicts.drop(FUNCTION, among, is_refused, details=number)
    scores = attributes.column(choices.likeness, "score") if choices.likeness else None
    if firsts is not None:
        _drop_copies(verdicts, firsts, scores)
        del firsts
    if scores is not None:
        share, tokens = parse_amount(settings.keep, "--keep")
        _keep_best(verdicts, scores, attributes.lengths, tokens or share * attributes.corpus.tokens)
    return verdicts


def _judge_chunk(
    choices: Choices,
    attributes: Attributes,
    span: ChunkSpan,
    measured: dict[Measure, NDArray[Any]],
    verdicts: Verdicts,
) -> None:
    among = span.documents
    fields = conditions.fields_of(attributes.corpus, span, [c.field for c in choices.conditions])
    for number, condition in enumerate(choices.conditions):
        verdicts.drop(WHERE, among, ~condition.holds(fields[condition.field]), details=number)
    if choices.languages:
        main, codes = main_languages(measured[choices.languages]), choices.languages.codes
        verdicts.languages += Counter(dict(zip(codes, np.bincount(main).tolist(), strict=False)))
        if choices.wanted_languages:
            shares = shares_of(measured[choices.languages], choices.wanted_languages)
            is_other = shares < np.float32(choices.settings.language_share)
            verdicts.drop(LANGUAGE, among, is_other, shares, main)
        if rules := choices.rules:
            for name, is_broken, values in rules.judge(measured[rules.signals], main):
                verdicts.drop(name, among, is_broken, values)
    if choices.overlaps:
        texts = measured[choices.overlaps]["text"]
        verdicts.drop(OVERLAP, among, texts > 0, details=texts - 1)


def _drop_copies(verdicts: Verdicts, firsts: Numbers, scores: NDArray[np.float32] | None) -> None:
    """Each cluster keeps its best document or, without scores, its first."""
    count, is_candidate = len(firsts), verdicts.codes == 0
    if scores is not None:
        best = np.full(count, -np.inf, np.float32)
        for part in slices(count):
            np.maximum.at(best, firsts[part], np.where(is_candidate[part], scores[part], -np.inf))
        for part in slices(count):
            is_candidate[part] &= scores[part] == best[firsts[part]]
        del best
    keepers = np.full(count, _NONE, np.int32)
    for part in slices(count):
        numbers = np.arange(part.start, part.stop, dtype=np.int32)[is_candidate[part]]
        np.minimum.at(keepers, firsts[numbers], numbers)
    for part in slices(count):
        kept = keepers[firsts[part]]
        is_copy = (kept != np.arange(part.start, part.stop)) & (kept != _NONE)
        verdicts.drop(NEAR_DUPLICATE, part, is_copy, details=kept)


def _keep_best(
    verdicts: Verdicts, scores: NDArray[np.float32], lengths: NDArray[np.int32], tokens: float
) -> None:
    """Keep the best documents until they have so many tokens. Of equal ones, the first are kept."""
    count = len(scores)

    def tokens_from(least: float) -> int:
        is_in = (scores >= least) & (verdicts.codes == 0)
        return sum(int(lengths[part] @ is_in[part].astype(np.int64)) for part in slices(count))

    ranked = scores[verdicts.codes == 0]
    ranked.sort()
    # This finds the highest score from which on there are enough tokens.
    beyond = bisect_left(ranked, True, key=lambda score: tokens_from(score) < tokens)
    least = ranked[beyond - 1] if beyond else np.float32(-np.inf)
    del ranked
    needed = tokens - tokens_from(np.nextafter(least, np.float32(np.inf)))
    for part in slices(count):
        is_tied = (scores[part] == least) & (verdicts.codes[part] == 0)
        tied_tokens = offsets(lengths[part] * is_tied)
        is_spare = is_tied & (tied_tokens[:-1] >= needed)
        verdicts.drop(UNLIKE, part, is_spare | (scores[part] < least), scores[part])
        needed -= tied_tokens[-1]
    verdicts.least_score = float(least) if beyond else None

    # The copies of a dropped document score no higher, and have no kept one to name.
    if NEAR_DUPLICATE in verdicts.reasons:
        copy, unlike = map(verdicts.code_of, (NEAR_DUPLICATE, UNLIKE))
        for part in slices(count):
            copies = part.start + np.flatnonzero(verdicts.codes[part] == copy)
            orphans = copies[verdicts.codes[verdicts.details[copies]] != 0]
            verdicts.codes[orphans], verdicts.values[orphans] = unlike, scores[orphans]
