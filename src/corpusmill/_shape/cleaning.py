"""Optional changes to the text before it is encoded."""

import re
import unicodedata
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from corpusmill._shape.mending import mend
from corpusmill._shape.settings import ShapeSettings

_WIKITEXT: list[tuple[re.Pattern[str], Any]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r" @([-,.])@ ", r"\1"),
        (r" ([:;.!?,])(?=\s|$)", r"\1"),
        (r"([(\[{]) +", r"\1"),
        (r"(?<! ) ++([)\]}])", r"\1"),
        (r'" ([^"\n]*+)(?<= )"', lambda found: f'"{found[1].strip(" ")}"'),
        (r" ('(?:s|t|re|ve|ll|d|m)|n't)\b", r"\1"),
        (r"s '(?=\s)", "s'"),
        (r"(?<==) (?==)", ""),
        (r" ° ", "°"),
        (r" ?\n ?", "\n"),
    )
]


def detokenize_wikitext(text: str) -> str:
    for pattern, replacement in _WIKITEXT:
        text = pattern.sub(replacement, text)
    return text


def cleaner(settings: ShapeSettings) -> Callable[[str], str]:
    steps: list[Callable[[str], str]] = [mend] if settings.ftfy else []
    if settings.normalize != "none":
        steps.append(partial(unicodedata.normalize, settings.normalize))
    if settings.wikitext_detokenize:
        steps.append(detokenize_wikitext)
    return partial(reduce, lambda text, step: step(text), steps) if steps else str
