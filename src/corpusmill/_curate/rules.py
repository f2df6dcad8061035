"""The rules of --rules: a threshold on each signal, by the document's language.

English has the thresholds of Gopher (Rae et al., 2021) and FineWeb (Penedo et al., 2024), and
Turkish those of FineWeb-2 (Penedo et al., 2025). Other languages get a lenient mix of the two.
As published they drop over a third of clean laws, manuals and books, so some are loosened.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import read_yaml, suggestion
from corpusmill._curate.attributes import Attributes, Measure
from corpusmill._curate.measures.language import Languages
from corpusmill._curate.measures.signals import (
    MAX_STOP_WORDS,
    OF_LINES,
    REPEATED_NGRAMS,
    TOP_NGRAMS,
    QualitySignals,
)
from corpusmill._curate.settings import CurateSettings
from corpusmill._store.table import Bools

OFF = math.nan
_LEAST_FIT = 0.6  # By default a document needs this share of the corpus's bytes per token.


class Rule(NamedTuple):
    """A rule's name is "min-" or "max-" and the name of its signal."""

    english: float
    turkish: float
    other: float
    wording: str


def _ngram_rules() -> dict[str, Rule]:
    english = (0.2, 0.18, 0.16, 0.15, 0.14, 0.13, 0.12, 0.11, 0.1)
    turkish = (0.214, 0.168, 0.147, 0.154, 0.144, 0.134, 0.124, 0.113, 0.103)
    rules = {}
    for n, en, tr in zip((*TOP_NGRAMS, *REPEATED_NGRAMS), english, turkish, strict=True):
        if n in TOP_NGRAMS:
            rules[f"max-top-{n}-gram"] = Rule(en, tr, en, f"one run of {n} words is much of it")
        else:
            rules[f"max-repeated-{n}-grams"] = Rule(en, tr, en, f"runs of {n} words repeat")
    return rules


# A document is dropped under the first of these that it breaks.
RULES = {
    "min-words": Rule(50, 50, 50, "too few words"),
    "max-words": Rule(100_000, 100_000, 100_000, "too many words"),
    "max-unknown-tokens": Rule(0.05, 0.05, 0.05, "the tokenizer lacks its characters"),
    "min-bytes-per-token": Rule(OFF, OFF, OFF, "the tokenizer fits it badly"),
    "max-repeated-paragraphs": Rule(0.3, OFF, OFF, "paragraphs repeat"),
    "max-repeated-paragraph-characters": Rule(0.2, OFF, OFF, "long paragraphs repeat"),
    "max-repeated-lines": Rule(0.3, 0.272, 0.3, "lines repeat"),
    **_ngram_rules(),
    "min-word-length": Rule(3, 3, 2, "its words are too short"),
    "max-word-length": Rule(10, 21, 21, "its words are too long"),
    "max-hashes": Rule(0.1, 0.1, 0.1, "too many # signs"),
    "max-ellipses": Rule(0.1, 0.1, 0.1, "too many ellipses"),
    "max-bullet-lines": Rule(0.9, 0.9, 0.9, "it is a bulleted list"),
    "max-ellipsis-lines": Rule(0.3, 0.3, 0.3, "many lines trail off"),
    "min-letter-words": Rule(0.8, 0.773, 0.7, "too many numbers and marks"),
    "min-stop-words": Rule(2, 2, OFF, "it lacks the commonest words"),
    "min-punctuated-lines": Rule(0.12, 0.091, 0.09, "few lines end a sentence"),
    "max-short-lines": Rule(0.67, OFF, OFF, "most lines are short"),
    "max-repeated-line-characters": Rule(0.01, 0.1, 0.1, "much of it is repeated lines"),
    "max-lines-per-word": Rule(0.3, 0.222, 0.3, "it is a list"),
}
# Each of these lies beyond all but a few in a hundred of clean English and Turkish documents.
_LOOSENED = {
    **{f"max-repeated-{n}-grams": (35 - n) / 100 for n in REPEATED_NGRAMS},
    "min-letter-words": 0.6,
    "min-punctuated-lines": 0.05,
    "max-repeated-line-characters": 0.15,
    "max-lines-per-word": 0.45,
}
_ENGLISH_STOP_WORDS = "the be to of and that have with"
_TURKISH_STOP_WORDS = (
    "ve bir olarak bu ile için olan da de tarafından yılında sonra en daha ilk the"
)


class Thresholds(NamedTuple):
    """What applies to one language."""

    limits: dict[str, float]
    stop_words: list[str]


def _built_in(as_published: bool) -> dict[str, Thresholds]:
    """The empty name stands for every other language."""
    loosened = {} if as_published else _LOOSENED
    english, turkish, other = (
        {name: float(rule[n]) for name, rule in RULES.items()} | loosened for n in range(3)
    )
    unpunctuated = Thresholds(other | {"min-punctuated-lines": OFF}, [])
    return {
        "": Thresholds(other, []),
        "en": Thresholds(english, _ENGLISH_STOP_WORDS.split()),
        "tr": Thresholds(turkish, _TURKISH_STOP_WORDS.split()),
        "th": unpunctuated,
        "lo": unpunctuated,
    }


class _FineWeb2Config(msgspec.Struct):
    dup_line_frac: float
    top_n_grams: list[tuple[int, float]]
    dup_n_grams: list[tuple[int, float]]
    min_avg_word_length: float
    max_avg_word_length: float
    max_non_alpha_words_ratio: (
        float  # Despite its name, it is the least share of words with letters.
    )
    line_punct_thr: float
    new_line_ratio: float
    stopwords: list[str]


def thresholds_in(path: str) -> Thresholds:
    try:
        config = msgspec.convert(read_yaml(Path(path).expanduser()), _FineWeb2Config)
    except msgspec.ValidationError as error:
        raise CorpusmillError(
            f"--rules-file {path} is not a configuration of FineWeb-2 ({error}). Give one such as "
            "its configs/tur_Latn.yml, or set single rules with --threshold."
        ) from None
    given = {
        "max-repeated-lines": config.dup_line_frac,
        **{f"max-top-{n}-gram": limit for n, limit in config.top_n_grams},
        **{f"max-repeated-{n}-grams": limit for n, limit in config.dup_n_grams},
        "min-word-length": config.min_avg_word_length,
        "max-word-length": config.max_avg_word_length,
        "min-letter-words": config.max_non_alpha_words_ratio,
        "min-punctuated-lines": config.line_punct_thr,
        "max-lines-per-word": config.new_line_ratio,
    }
    # To datatrove, which these files are written for, 0 turns a rule off.
    limits = {name: given.get(name, rule.turkish) or OFF for name, rule in RULES.items()}
    return Thresholds(limits, list(filter(None, config.stopwords))[:MAX_STOP_WORDS])


def parse_thresholds(given: tuple[str, ...]) -> dict[str, float]:
    limits = {}
    for text in given:
        name, _, value = (part.strip().lower() for part in text.partition("="))
        name = name.replace("_", "-")
        if name not in RULES:
            hint = suggestion(name, RULES) or f" The rules are {', '.join(RULES)}."
            raise CorpusmillError(f"--threshold {text}: there is no rule {name}.{hint}")
        try:
            scale = 100 if value.endswith("%") else 1
            limits[name] = OFF if value == "off" else float(value.removesuffix("%")) / scale
        except ValueError:
            example = 0.5 if math.isnan(usual := RULES[name].english) else usual
            raise CorpusmillError(
                f"--threshold {text} needs a number or off, as in {name}={example}."
            ) from None
    return limits


def breaks(name: str, values: NDArray[Any], limit: Any) -> Bools:
    """Tell which values are beyond the limit of a rule. None is beyond OFF, and NaN never is."""
    return np.asarray((np.less if name.startswith("min-") else np.greater)(values, limit))


class Rules:
    """The rules' signals, and their usual thresholds: the built-in ones, or those of a file."""

    def __init__(
        self, file: str | None, attributes: Attributes, is_first_revision: bool = False
    ) -> None:
        tables = {"": thresholds_in(file)} if file else _built_in(as_published=is_first_revision)
        corpus = attributes.corpus
        fit = {"min-bytes-per-token": round(_LEAST_FIT * corpus.text_bytes / corpus.tokens, 2)}
        self._tables = {code: t._replace(limits=t.limits | fit) for code, t in tables.items()}
        stop_words = dict.fromkeys(word for table in tables.values() for word in table.stop_words)
        self.signals = QualitySignals(list(stop_words), attributes.keeps_lines)
        self.languages = Languages(attributes, is_first_revision)
        self.measures: list[Measure] = [self.languages, self.signals]
        # These arrays have an entry for each language.
        own = list(map(self._table_of, self.languages.codes))
        self._limits = {name: np.array([t.limits[name] for t in own], np.float32) for name in RULES}
        bits = {word: 1 << number for number, word in enumerate(self.signals.stop_words)}
        self._stop_words = np.array([sum({bits[w] for w in t.stop_words}) for t in own], np.uint64)

    def _table_of(self, language: str) -> Thresholds:
        return self._tables.get(language, self._tables[""])

    @property
    def unmeasurable(self) -> list[str]:
        """The rules that the corpus's ids cannot answer."""
        return [] if self.signals.keeps_lines else [n for n in RULES if n[4:] in OF_LINES]

    def asked_for(self, settings: CurateSettings) -> dict[str, float | None]:
        """Map the rules that are on to their given limits, or to None for the usual ones.

        With --threshold alone, only the named rules are on.
        """
        given = parse_thresholds(settings.threshold)
        usual = RULES if settings.rules or settings.rules_file else ()
        limits = {name: given.get(name) for name in RULES if name in given or name in usual}
        return {name: x for name, x in limits.items() if x is None or not math.isnan(x)}

    def limits_for(
        self, settings: CurateSettings, languages: dict[str, int]
    ) -> dict[str, list[float]]:
        """Return each rule's thresholds for the commonest of these languages, if it is on there."""
        most = max(languages.values())
        tables = [self._table_of(code) for code, count in languages.items() if 10 * count >= most]
        limits = {}
        for name, given in self.asked_for(settings).items():
            found = [t.limits[name] for t in tables] if given is None else [given]
            limits[name] = [*dict.fromkeys(limit for limit in found if not math.isnan(limit))]
        return {name: x for name, x in limits.items() if x and name not in self.unmeasurable}

    def usual_limits(self, name: str, languages: NDArray[np.uint8]) -> NDArray[np.float32]:
        return self._limits[name].take(languages)

    def values(
        self, name: str, signals: NDArray[Any], languages: NDArray[np.uint8]
    ) -> NDArray[Any]:
        """Return what a rule compares with its threshold."""
        signal = np.asarray(signals[name[4:]])
        if name != "min-stop-words":
            return signal
        own = self._stop_words.take(languages)
        return np.where(own > 0, np.bitwise_count(signal & own), np.nan)
