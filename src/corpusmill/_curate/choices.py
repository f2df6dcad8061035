"""A call's choices, checked against the corpus, and what must be measured for them."""

from collections.abc import Mapping, Sequence

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import flag, non_defaults
from corpusmill._curate import conditions
from corpusmill._curate.attributes import Attributes, Measure
from corpusmill._curate.clusters import Comparison
from corpusmill._curate.filters import Measures
from corpusmill._curate.measures.language import Languages
from corpusmill._curate.measures.likeness import Likeness
from corpusmill._curate.measures.overlap import FEWEST_WORDS, Overlaps, TestSet
from corpusmill._curate.rules import Rules, parse_thresholds
from corpusmill._curate.samples import read_texts, tell_of_first
from corpusmill._curate.settings import CurateSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import absolute, storable
from corpusmill._store.selected import CurateCall

TEST_SETS = "test_sets"  # Under this, a selection's request has the keys of its test sets.
REVISION = 1  # This rises when the same choices may keep other documents.
# By its option, this says what a choice does since the first release.
_CHANGES = {
    "near_duplicates": "drops a document only for a kept one that it resembles itself, and "
    "compares examples by their questions and answers",
    "language": "knows Serbian in Latin letters and Korean that was taken apart, and passes over "
    "system prompts",
    "rules": "has looser thresholds",
    "exclude": "drops nothing for a stock phrase",
}


def changes_since(request: CurateCall | None) -> str:
    """Say why a stored selection's choices may keep other documents today, if they may."""
    if not request or request.revision >= REVISION:
        return ""
    return "; ".join(f"{flag(n)} now {x}" for n, x in _CHANGES.items() if n in request.options)


class Choices:
    """A call's settings, checked against the corpus and turned into what must be measured."""

    def __init__(
        self,
        settings: CurateSettings,
        attributes: Attributes,
        console: Console,
        read: ReadSettings,
        functions: Sequence[conditions.Function],
        scored: Mapping[str, TestSet],
        is_first_revision: bool,
    ) -> None:
        """Read the files of --like and --exclude, but not those that `scored` holds already.

        `is_first_revision` makes a stored run's selection come out as the first release made it.
        """
        self.settings, self.functions, self._read = settings, functions, read
        self._revision = 0 if is_first_revision else REVISION
        self.conditions = conditions.conditions_on(attributes.corpus, settings.where)
        self.rules = (
            Rules(settings.rules_file, attributes, is_first_revision)
            if settings.has_rules
            else None
        )
        self.languages = self.rules.languages if self.rules else None
        if settings.language:
            self.languages = self.languages or Languages(attributes, is_first_revision)
            self.languages.indices_of(settings.language)
        self.given_limits = parse_thresholds(settings.threshold)
        self.overlaps = self.likeness = None
        self._test_keys: list[str] = []
        if settings.exclude:
            names = [name for name in settings.exclude if name not in scored]
            sets = [TestSet(read_texts(name, read, console)) for name in names]
            for name, test in zip(names, sets, strict=True):
                tell_of_first(name, test.texts, console)
            sets += scored.values()
            self._test_keys = [test.key for test in sets]
            self.overlaps = Overlaps(
                sets, settings.exclude_words, attributes, not is_first_revision
            )
            if not scored and not len(self.overlaps.phrases):
                raise CorpusmillError(
                    f"--exclude has no text of {FEWEST_WORDS} or more words that this tokenizer "
                    "knows. Check that it names the right files."
                )
        if settings.like:
            texts = [text for name in settings.like for text in read_texts(name, read, console)]
            self.likeness = Likeness(texts, attributes)
        self.comparison = None
        if settings.near_duplicates:
            self.comparison = Comparison.of(attributes, is_first_revision)

    def describe(self) -> str:
        functions = (f"where={conditions.name_of(function)}" for function in self.functions)
        return " ".join([self.settings.as_flags(), *functions]).strip()

    def as_request(self, is_plain: bool) -> CurateCall:
        """With `is_plain`, the settings were only tried."""
        options = (
            {} if is_plain else self.settings.with_paths(_whole_path) | non_defaults(self._read)
        )
        measures = {"like": self.likeness, "exclude": self.overlaps}
        keys = {name: measure.key for name, measure in measures.items() if measure}
        if self._test_keys:
            keys[TEST_SETS] = self._test_keys
        return CurateCall(options, keys, bool(self.functions), self._revision)

    @property
    def measures(self) -> Measures:
        return Measures(self.languages, self.rules, self.overlaps, self.likeness, self.comparison)

    @property
    def to_measure(self) -> list[Measure]:
        signals = self.rules.signals if self.rules else None
        compared = self.comparison.measures if self.comparison else ()
        every = (self.languages, signals, self.overlaps, *compared, self.likeness)
        return [measure for measure in every if measure]


def _whole_path(name: str) -> str:
    return storable(absolute(name))
