"""ftfy's result, without its cost on the lines where that is known in advance.

A line of ASCII and the usual punctuation has no byte pair that could be misread UTF-8, so all that
ftfy does to it is straighten the quotes.
"""

import re
import unicodedata
from typing import Any

_QUOTES = {"‘": "'", "’": "'", "“": '"', "”": '"'}
# All else: other characters, control characters, and & as the start of an entity.
_TO_LOOK_AT = re.compile(r"[^\t\n -%'-~‘’“”–—…]")


def _calm(text: str, normalization: Any) -> str:
    if text.isascii():
        return text
    for curly, straight in _QUOTES.items():
        text = text.replace(curly, straight)
    return unicodedata.normalize(normalization, text)


def mend(text: str, normalization: Any = "NFC") -> str:
    parts: list[str] = []
    at = 0
    while found := _TO_LOOK_AT.search(text, at):
        import ftfy

        if not parts:  # ftfy leaves entities alone from the first line that looks like HTML
            markup = text.find("<")
        start = text.rfind("\n", 0, found.start()) + 1
        stop = text.find("\n", found.start()) + 1 or len(text)
        entities: Any = False if 0 <= markup < start else "auto"
        config = ftfy.TextFixerConfig(entities, normalization=normalization, explain=False)
        parts += _calm(text[at:start], normalization), ftfy.fix_text(text[start:stop], config)
        at = stop
    rest = _calm(text[at:], normalization)
    return "".join([*parts, rest]) if parts else rest
