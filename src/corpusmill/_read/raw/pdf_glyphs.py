"""Putting one line's glyphs into the order of reading, by where they stand.

PDFium gives glyphs in about the order in which they are drawn. That misplaces an accent which is a
glyph of its own, and the ligatures, vowels, brackets and Latin words of right-to-left text.
"""

import re
import unicodedata
from bisect import bisect
from dataclasses import dataclass
from functools import cache
from itertools import groupby, pairwise

RIGHT_TO_LEFT = re.compile(
    r"[\u0591-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]"  # No digit is here.
)
_ACCENTS = dict(
    zip(
        "`´ˆ^˜~¯ˉ˘˙¨˚˝ˇ¸˛",
        "\u0300\u0301\u0302\u0302\u0303\u0303\u0304\u0304"
        "\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328",
        strict=True,
    )
)
ACCENT = re.compile(f"[{''.join(_ACCENTS)}]")
_SPACE_WIDTH = 0.12  # A gap of this share of the font's size parts two words.

# These match the kinds of a line's glyphs from left to right: Left, Right, Digit or punctuation.
_RIGHTWARD_RUN = re.compile(r"D*L(?:[^R]*[LD])?|D+(?:[.]D+)*%?")
_LEFTWARD_RUN = re.compile(r"R(?:[^L]*R)?")
_KINDS = {"L": "L", "R": "R", "AL": "R", "EN": "D", "AN": "D", "CS": ".", "ES": ".", "ET": "%"}
_OPENING, _CLOSING = "([{«", ")]}»"


@dataclass(slots=True)
class Glyph:
    """Its places are measured along its line."""

    text: str
    index: int  # This is its number among PDFium's characters.
    origin: float
    start: float
    end: float
    middle: float  # This is the middle of its ink.
    size: float


def in_reading_order(glyphs: list[Glyph], is_page_leftward: bool) -> str:
    """Return a line's text. It is given without the spaces that PDFium has made up."""
    if not any(RIGHT_TO_LEFT.match(glyph.text) for glyph in glyphs):
        return "".join(_spaced(_with_marks(glyphs)))
    clusters = [_cluster(list(same)) for _, same in groupby(glyphs, lambda x: round(x.origin, 2))]
    shown = _spaced(sorted(_with_marks(clusters), key=lambda glyph: glyph.start + glyph.end))
    kinds = "".join(_KINDS.get(unicodedata.bidirectional(text[0]), " ") for text in shown)
    kinds = kinds.replace("R.", "R ")
    is_amid_others = "L" in kinds.partition("R")[0] and "L" in kinds.rpartition("R")[2]
    if kinds.count("R") >= kinds.count("L") or (is_page_leftward and not is_amid_others):
        return _read_leftward(shown, kinds)
    for run in reversed(list(_LEFTWARD_RUN.finditer(kinds))):
        shown[run.start() : run.end()] = [_read_leftward(shown[run.start() : run.end()], run[0])]
    return "".join(shown)


def _is_mark(text: str) -> bool:
    return all(unicodedata.category(character) == "Mn" for character in text)


def _with_marks(glyphs: list[Glyph]) -> list[Glyph]:
    """Give each accent to the letter that it is over or under, and each vowel to the nearest."""
    letters = [x for x in glyphs if x.text[0].isalpha() and x.text not in _ACCENTS]
    letters.sort(key=lambda glyph: glyph.middle)
    middles = [letter.middle for letter in letters]
    kept = []
    for glyph in glyphs:
        if letters and (glyph.text in _ACCENTS or _is_mark(glyph.text)):
            place = bisect(middles, glyph.middle)
            beside = letters[max(place - 1, 0) : place + 1]
            letter = min(beside, key=lambda x: max(x.start - glyph.middle, glyph.middle - x.end))
            if glyph.text not in _ACCENTS:
                letter.text += glyph.text
                continue
            if letter.start < glyph.middle < letter.end and not _is_beside(glyph, letter):
                # An accent takes the place of the dot on an i.
                dotted = letter.text.replace("ı", "i").replace("ȷ", "j")
                letter.text = unicodedata.normalize("NFC", dotted + _ACCENTS[glyph.text])
                continue
        kept.append(glyph)
    return kept


def _is_beside(accent: Glyph, letter: Glyph) -> bool:
    """A slanted letter may reach over the sign that is typed next to it."""
    overlap = min(accent.end, letter.end) - max(accent.start, letter.start)
    return overlap < min(accent.end - accent.start, letter.end - letter.start) / 2


def _cluster(same: list[Glyph]) -> Glyph:
    """Join the characters of one glyph, which PDFium may have reversed along with their line."""
    first, text = same[0], "".join(glyph.text for glyph in same)
    is_ligature = len(same) > 1 and all(glyph.middle == first.middle for glyph in same)
    if is_ligature and all(map(RIGHT_TO_LEFT.match, text)):
        is_spelt_out = text in _ligatures() and text[::-1] not in _ligatures()
        text = text if is_spelt_out else text[::-1]
    elif _is_mark(text[0]):
        text = text[::-1]
    start, end = min(glyph.start for glyph in same), max(glyph.end for glyph in same)
    middle = sum(glyph.middle for glyph in same) / len(same)
    return Glyph(text, min(x.index for x in same), first.origin, start, end, middle, first.size)


@cache
def _ligatures() -> frozenset[str]:
    """Return those that Unicode has a character for. PDFium spells these out in the right order."""
    return frozenset(unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB1D, 0xFEFD))


def _spaced(glyphs: list[Glyph]) -> list[str]:
    """Letters that PDFium gave side by side stay so, however widely they are set."""
    texts = [glyph.text for glyph in glyphs[:1]]
    draws_spaces = any(glyph.text == " " for glyph in glyphs)
    for last, glyph in pairwise(glyphs):
        is_apart = glyph.start - last.end > _SPACE_WIDTH * glyph.size or glyph.end < last.start
        # A letter that is stored as one with its vowel has only the vowel's place.
        is_doubtful = draws_spaces and (_is_mark(last.text[-1]) or _is_mark(glyph.text[-1]))
        if is_apart and not is_doubtful and abs(glyph.index - last.index) != 1:
            texts.append(" ")
        texts.append(glyph.text)
    return texts


def _read_leftward(shown: list[str], kinds: str) -> str:
    """Read from right to left, but for numbers and words of other scripts."""
    for run in reversed(list(_RIGHTWARD_RUN.finditer(kinds))):
        shown[run.start() : run.end()] = ["".join(shown[run.start() : run.end()])]
    texts = [" ", *reversed(shown), " "]
    # Programs disagree on whether a mirrored bracket is stored as it looks or as it was typed.
    for place, text in enumerate(texts):
        if len(text) == 1 and (kind := (_OPENING + _CLOSING).find(text)) >= 0:
            before, after = texts[place - 1], texts[place + 1]
            if before == " " and after != " ":
                texts[place] = _OPENING[kind % len(_OPENING)]
            elif before != " " and not after[0].isalnum():
                texts[place] = _CLOSING[kind % len(_OPENING)]
    return "".join(texts[1:-1])
