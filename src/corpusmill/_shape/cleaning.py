"""Optional changes to a record's text before it is tokenized."""

import re
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Any

from corpusmill._shape.settings import ShapeSettings

Clean = Callable[[str], str]

_STRAIGHT_QUOTES = {"‘": "'", "’": "'", "“": '"', "”": '"'}
# This matches all but printable ASCII and the usual punctuation, and also &, which starts entities.
_NEEDS_FTFY = re.compile(r"[^\t\n -%'-~‘’“”–—…]")

# WikiText was split into words, and each rule here removes some of the spaces that this added.
_WIKITEXT_RULES: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r" @([-,.])@ ", r"\1"),
        (r" ([:;.!?,])(?=\s|$)", r"\1"),
        (r"([(\[{]) +", r"\1"),
        (r"(?<! ) ++([)\]}])", r"\1"),
        (r'" ([^"\n]*+)(?<= )"', lambda match: f'"{match[1].strip(" ")}"'),
        (r" ('(?:s|t|re|ve|ll|d|m)|n't)\b", r"\1"),
        (r"s '(?=\s)", "s'"),
        (r"(?<==) (?==)", ""),
        (r" ° ", "°"),
        (r" ?\n ?", "\n"),
    )
]


def cleaner(settings: ShapeSettings) -> Clean:
    """Return one function that does all the cleaning that the settings ask for."""
    steps: list[Clean] = []
    if settings.ftfy:
        steps.append(fix_text)
    if settings.normalize != "none":
        steps.append(partial(unicodedata.normalize, settings.normalize))
    if settings.wikitext_detokenize:
        steps.append(detokenize_wikitext)

    def clean(text: str) -> str:
        for step in steps:
            text = step(text)
        return text

    return clean if steps else str  # `str` returns a text as it is, without a call in Python.


def detokenize_wikitext(text: str) -> str:
    """Turn "a well @-@ known fact ( or not ) ." into "a well-known fact (or not)."."""
    for pattern, replacement in _WIKITEXT_RULES:
        text = pattern.sub(replacement, text)
    return text


def fix_text(text: str, normalization: Any = "NFC") -> str:
    """Return what `ftfy.fix_text` would, but run ftfy, which is slow, only on lines that need it.

    A line of ASCII and the usual punctuation has no pair of characters that could be misread UTF-8,
    so all that ftfy does to it is straighten the quotes and normalize it.
    """
    match = _NEEDS_FTFY.search(text)
    if not match:
        return _fix_simple_lines(text, normalization)
    import ftfy

    first_tag = text.find("<")
    fixed, done = [], 0
    while match:
        start = text.rfind("\n", 0, match.start()) + 1
        stop = text.find("\n", match.start()) + 1 or len(text)
        # Once ftfy has seen a line that looks like HTML, it leaves entities alone.
        unescape_html: Any = False if 0 <= first_tag < start else "auto"
        config = ftfy.TextFixerConfig(unescape_html, normalization=normalization, explain=False)
        fixed.append(_fix_simple_lines(text[done:start], normalization))
        fixed.append(ftfy.fix_text(text[start:stop], config))
        done = stop
        match = _NEEDS_FTFY.search(text, done)
    return "".join([*fixed, _fix_simple_lines(text[done:], normalization)])


def _fix_simple_lines(text: str, normalization: Any) -> str:
    if text.isascii():
        return text
    for curly, straight in _STRAIGHT_QUOTES.items():
        text = text.replace(curly, straight)
    return unicodedata.normalize(normalization, text)
