"""Joining a PDF's lines and pages, and the words that are broken at their ends.

A word keeps its hyphen if the file spells it so elsewhere, or its halves show it to be a compound.
"""

import re
from collections import Counter

_WORD = re.compile(r"[^\W_]+")
_BREAK = re.compile(r"(?<=\w)([-\u2010\xad])\n(?=\w)")
_COMPOUND = re.compile(r"\b(\w+)[-\u2010\u2011](?=(\w+))")
_LAST_WORD = re.compile(r"(-?)\b(\w+)$")
_FIRST_WORD = re.compile(r"(\w+)(-?)")
_SENTENCE_END = re.compile(r"[.!?:…。！？؟।][\"'”’»)」]*$")
_LONGEST_WORD = 60


def joined(pages: list[list[str]]) -> str:
    """Put a blank line between two pages, unless a sentence goes on."""
    parts, last = [], ""
    for lines in pages:
        if lines:
            parts += ["\n" if _goes_on(last, lines[0]) else "\n\n", "\n".join(lines)]
        last = lines[-1] if lines else ""
    text = "".join(parts[1:])
    return _BREAK.sub(_Spelling(text).hyphen, text).replace("\xad", "")


def _goes_on(last: str, first: str) -> bool:
    if not last or _SENTENCE_END.search(last[-9:]):
        return False
    # A short line before a capital is more likely the end of a list, a table or a title page.
    return first[0].islower() or len(last) > 0.7 * max(len(first), 30)


class _Spelling:
    """How a text spells its words where they are not broken."""

    def __init__(self, text: str) -> None:
        text = text.lower()
        self._compounds = {found.groups() for found in _COMPOUND.finditer(text)}
        self._words = Counter(found[0] for found in _WORD.finditer(text))
        breaks = [_halves(found) for found in _BREAK.finditer(text)]
        self._words.subtract(half for before, after, _ in breaks for half in (before, after))
        # Many programs break a line only at a hyphen that the author has typed.
        broken = sum(self._words[before + after] > 0 for before, after, _ in breaks)
        typed = sum((before, after) in self._compounds for before, after, _ in breaks)
        self._breaks_words = broken > typed

    def hyphen(self, found: re.Match[str]) -> str:
        """Return the hyphen at a line's end if it belongs to the word, and else nothing."""
        before, after, has_more_hyphens = _halves(found)
        first, second = before.lower(), after.lower()
        if (first, second) in self._compounds or not (before[-1:] + after[0]).isalpha():
            return found[1]
        if self._words[first + second] > 0:
            return ""
        if after[0].isupper() and not (before + after).isupper():
            return found[1]
        are_words = self._words[first] > 0 and self._words[second] > 0
        signs_needed = 2 if self._breaks_words else 1
        return found[1] if has_more_hyphens + are_words >= signs_needed else ""


def _halves(found: re.Match[str]) -> tuple[str, str, bool]:
    """Return the letters on both sides of a break, and whether another hyphen adjoins them."""
    text = found.string
    before = _LAST_WORD.search(text[max(found.start() - _LONGEST_WORD, 0) : found.start()])
    after = _FIRST_WORD.match(text, found.end(), found.end() + _LONGEST_WORD)
    assert before
    assert after
    return before[2], after[1], bool(before[1] or after[2])
