"""A document's languages, judged by eldc on short windows from its start, middle and end."""

from functools import reduce
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._curate.measures.words import Passage

UNKNOWN = "und"
_WINDOW_TOKENS = 80
# The first three windows are looked at, and the others only if those do not agree.
_PLACES = (1 / 7, 3 / 6, 6 / 7, 0, 2 / 6, 4 / 6, 1)
_FIRST_LOOKS = 3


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


class Languages:
    """The `Measure` for --language. It stores each window's language, as an index into `codes`."""

    dtype: np.dtype[Any] = np.dtype([("windows", "u1", len(_PLACES))])

    def __init__(self) -> None:
        self.codes: list[str] = [UNKNOWN, *_detector().LANGUAGES]
        self.key: object = ["language", self.codes]

    def indices_of(self, given: tuple[str, ...]) -> list[int]:
        return [self._index_of(code.strip()) for codes in given for code in codes.split(",")]

    def _index_of(self, given: str) -> int:
        """Accept a code of two or three letters, also as in tr-TR or tur_Latn."""
        code = given.lower().replace("_", "-").partition("-")[0]
        for codes in (self.codes, [UNKNOWN, *_detector().LANGUAGES_ISO2T]):
            if code in codes:
                return codes.index(code)
        raise CorpusmillError(
            f"--language {given} is not one that can be told. Choose from "
            f"{', '.join(self.codes[1:])}; for another, give a sample of it to --like."
        )

    def measure(self, passage: Passage) -> NDArray[Any]:
        detector = _detector()
        detector.init()
        indices = {code: index for index, code in enumerate(self.codes)}

        def look(start: int, stop: int) -> int:
            text = passage.table.decode(passage.ids[start:stop])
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
