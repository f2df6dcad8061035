"""Optional changes to a record's text before it is tokenized."""

import re
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Any

from corpusmill._base.units import format_size
from corpusmill._read.records import GrownTooLargeError
from corpusmill._shape.settings import ShapeSettings

Clean = Callable[[str], str]

_MOST_BYTES_OF_A_CHARACTER, _PIECE = 33, 1 << 16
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


def cleaner(settings: ShapeSettings, record_limit: int) -> Clean:
    """Return one function that does all the cleaning that the settings ask for."""
    steps: list[Clean] = []
    if settings.ftfy:
        steps.append(fix_text)
    if settings.normalize != "none":
        steps.append(partial(_normalize, settings.normalize, record_limit))
    if settings.wikitext_detokenize:
        steps.append(detokenize_wikitext)

    def clean(text: str) -> str:
        for step in steps:
            text = step(text)
        return text

    return clean if steps else str  # `str` returns a text as it is, without a call in Python.


def _normalize(form: Any, limit: int, text: str) -> str:
    """NFKC makes one Arabic ligature 18 letters, so a long text is first measured in pieces."""
    if "K" in form and len(text) * _MOST_BYTES_OF_A_CHARACTER > limit and not text.isascii():
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        normalized = (unicodedata.normalize(form, piece) for piece in pieces)
        if sum(len(piece.encode(errors="surrogatepass")) for piece in normalized) > limit:
            raise GrownTooLargeError(
                "too-large",
                f"--normalize {form} makes the text larger than the limit of {format_size(limit)}. "
                "Raise the limit with --max-record-size",
            )
    return unicodedata.normalize(form, text)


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
