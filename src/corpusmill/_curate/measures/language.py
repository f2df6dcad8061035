"""A document's languages, judged by eldc on short windows from its start, middle and end.

An example is judged without its system prompt and its template's words. Serbian in Latin letters
cannot be told from Croatian and Bosnian, so `sr` and `sr-Latn` keep those too.
"""

import unicodedata
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._curate.attributes import Attributes
from corpusmill._curate.measures.examples import Examples
from corpusmill._curate.measures.words import Passage

UNKNOWN = "und"
_WINDOW_TOKENS = 80
# The first three windows are looked at, and the others only if those do not agree.
_PLACES = (1 / 7, 3 / 6, 6 / 7, 0, 2 / 6, 4 / 6, 1)
_FIRST_LOOKS = 3

# eldc knows each language in one script, which has these codes of ISO 15924. The others are Latin.
_SCRIPTS = {
    "arab": "ar fa ku ur",
    "aran": "fa ur",
    "armn": "hy",
    "beng": "bn",
    "cyrl": "be bg ru sr uk",
    "deva": "hi mr",
    "ethi": "am",
    "geor": "ka",
    "grek": "el",
    "gujr": "gu",
    "guru": "pa",
    "hang": "ko",
    "hani": "zh",
    "hans": "zh",
    "hant": "zh",
    "hebr": "he",
    "jpan": "ja",
    "knda": "kn",
    "kore": "ko",
    "laoo": "lo",
    "mlym": "ml",
    "orya": "or",
    "taml": "ta",
    "telu": "te",
    "thai": "th",
}
# Many people write these in another script too.
_KNOWN_ONLY_IN = {"az": "Latin", "ku": "Arabic", "ms": "Latin", "pa": "Gurmukhi"}
# Once a tokenizer has dropped its accents, much text in the first language passes for the second.
_WITHOUT_ACCENTS = {"cs": "sk", "mr": "hi"}


def _detector() -> ModuleType:
    try:
        import eldc
    except ImportError:
        raise CorpusmillError(
            "Telling languages apart needs the package eldc, which has no wheel for this machine. "
            "With a C compiler at hand, run: pip install eldc"
        ) from None
    module: ModuleType = eldc
    return module


def _scripts_of(code: str) -> list[str]:
    return [script for script, codes in _SCRIPTS.items() if code in codes.split()] or ["latn"]


class Languages:
    """The `Measure` for --language. It stores each window's language, as an index into `codes`."""

    dtype: np.dtype[Any] = np.dtype([("windows", "u1", len(_PLACES))])

    def __init__(
        self, attributes: Attributes | None = None, is_first_revision: bool = False
    ) -> None:
        """Without a corpus, it serves only to check codes."""
        self.codes: list[str] = [UNKNOWN, *_detector().LANGUAGES]
        self._is_first_revision = is_first_revision
        self._has_examples = bool(attributes and attributes.corpus.holds["marked"])
        self._lacks_accents = bool(attributes and attributes.drops_accents)
        self._tokenizer = attributes.corpus.tokenizer.name if attributes else ""
        today = [] if is_first_revision else ["composed", self._has_examples]
        self.key: object = ["language", self.codes, *today]

    def indices_of(self, given: tuple[str, ...]) -> list[int]:
        """Return all that the detector calls text in these languages."""
        found = [name for code, script in self._parsed(given) for name in self._names(code, script)]
        return [self.codes.index(name) for name in dict.fromkeys(found)]

    def _names(self, code: str, script: str) -> list[str]:
        if self._is_first_revision:
            return [code]
        if code == "sr":
            return {"": ["sr", "hr"], "latn": ["hr"], "cyrl": ["sr"]}[script]
        if self._lacks_accents and code in _WITHOUT_ACCENTS:
            return [code, _WITHOUT_ACCENTS[code]]
        return [code]

    def _parsed(self, given: tuple[str, ...]) -> list[tuple[str, str]]:
        return [self._parse(name.strip()) for names in given for name in names.split(",")]

    def _parse(self, given: str) -> tuple[str, str]:
        """Accept a code of two or three letters, also as in tr-TR or tur_Latn, and its script."""
        code, *tags = given.lower().replace("_", "-").split("-")
        code = dict(zip(_detector().LANGUAGES_ISO2T, self.codes[1:], strict=True)).get(code, code)
        if code not in self.codes:
            raise CorpusmillError(
                f"--language {given} is not one that can be told. Choose from "
                f"{', '.join(self.codes[1:])}; for another, give a sample of it to --like."
            )
        script = next((tag for tag in tags if len(tag) == 4 and tag.isalpha()), "")
        known = _scripts_of(code) + ["latn"] * (code == "sr")
        if script and script not in known and not self._is_first_revision:
            raise CorpusmillError(
                f"--language {given} cannot be told: {code} is known only in the script "
                f"{known[0].title()}. Give a sample of it to --like."
            )
        return code, script

    def also_kept(self, given: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        """Yield each other language that passes for a wanted one, with a sentence on why."""
        wanted = self._parsed(given)
        for code, script in wanted:
            for other in set(self._names(code, script)) - {code for code, _ in wanted}:
                why = (
                    "Serbian in Latin letters cannot be told from Croatian and Bosnian. For "
                    "Cyrillic alone, give sr-Cyrl."
                    if code == "sr"
                    else f"the tokenizer {self._tokenizer} drops the accents that tell them apart."
                )
                yield other, f"--language {code} also keeps what passes for {other}, since {why}"

    def scripts_unknown(self, given: tuple[str, ...]) -> Iterator[str]:
        """Yield a sentence for each wanted language that would be dropped in its other script."""
        for code, script in self._parsed(given):
            if code in _KNOWN_ONLY_IN and not script:
                yield (
                    f"--language {code} is known only in the {_KNOWN_ONLY_IN[code]} script, and "
                    "is dropped in any other. For that, give a sample to --like instead."
                )

    def are_all_latin(self, given: tuple[str, ...]) -> bool:
        return all(_scripts_of(code) == ["latn"] for code, _ in self._parsed(given))

    def measure(self, passage: Passage) -> NDArray[Any]:
        detector = _detector()
        detector.init()
        indices = {code: index for index, code in enumerate(self.codes)}
        if self._has_examples and not self._is_first_revision:
            passage = Examples(passage).own_text()

        def look(start: int, stop: int) -> int:
            text = passage.table.decode(passage.ids[start:stop])
            if not self._is_first_revision:  # BERT's tokenizers take Korean syllables apart.
                text = unicodedata.normalize("NFC", text)
            return indices[detector.detect(text.replace("\0", " "))]

        borders, rows = passage.borders.tolist(), []
        for start, stop in pairwise(borders):
            room = stop - start - _WINDOW_TOKENS
            if room <= _WINDOW_TOKENS:
                rows.append([look(start, stop)] * len(_PLACES))
                continue
            starts = [start + int(room * place) for place in _PLACES]
            found = [look(at, at + _WINDOW_TOKENS) for at in starts[:_FIRST_LOOKS]]
            if len(set(found)) == 1:
                rows.append(found[:1] * len(_PLACES))
            else:
                rows.append(found + [look(at, at + _WINDOW_TOKENS) for at in starts[_FIRST_LOOKS:]])
        return np.array(rows, np.uint8)


def main_languages(measured: NDArray[Any]) -> NDArray[np.uint8]:
    """Return the language of most windows of each document, not counting those without any."""
    windows = measured["windows"]
    main = windows[:, 0].copy()
    mixed = np.flatnonzero(reduce(np.logical_or, (column != main for column in windows.T[1:])))
    votes = (windows[mixed, :, None] == windows[mixed, None, :]).sum(axis=2) * (windows[mixed] > 0)
    main[mixed] = windows[mixed, votes.argmax(axis=1)]
    return np.asarray(main)


def shares_of(measured: NDArray[Any], wanted: list[int]) -> NDArray[np.float32]:
    """Return the share of each document's windows that is in one of the wanted languages."""
    windows = measured["windows"]
    known = np.maximum(np.count_nonzero(windows, axis=1), 1)
    return np.asarray((np.isin(windows, wanted).sum(axis=1) / known).clip(max=1), np.float32)
