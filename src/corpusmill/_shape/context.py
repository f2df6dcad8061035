"""Special tokens in a template's own text. They become ids here, so that a record's stay text.

What a shape needs to know of the tokenizer and the machine.
"""

import re
from dataclasses import dataclass

import numpy as np

from corpusmill._tokenize.canonical import WHITE_SPACE, Json
from corpusmill._tokenize.spans import Span, SpanStyle
from corpusmill._tokenize.tokenizer import TokenizerInfo


class Markers:
    def __init__(self, added_tokens: list[Json]) -> None:
        special = [token for token in added_tokens if token.get("special")]
        self.ids = {token["content"]: np.array([token["id"]], np.uint32) for token in special}
        names = sorted(self.ids, key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self._greedy = [{t["id"] for t in special if t.get(side)} for side in ("rstrip", "lstrip")]

    def split(self, text: str, style: SpanStyle) -> list[Span]:
        items = enumerate(self.pattern.split(text))
        return [(self.ids[item] if i % 2 else item, style) for i, item in items if item]

    def tidy(self, spans: list[Span]) -> list[Span]:
        """Take away the spaces that some markers swallow."""
        if not any(self._greedy):
            return spans
        order = range(len(spans))
        sides = ((order, str.lstrip), (reversed(order), str.rstrip))
        for greedy, (numbers, strip) in zip(self._greedy, sides, strict=True):
            is_stripping = False
            for i in numbers if greedy else ():
                span, style = spans[i]
                if not isinstance(span, str):
                    is_stripping = len(span) > 0 and int(span[0]) in greedy
                elif is_stripping:
                    spans[i] = (span := strip(span, WHITE_SPACE)), style
                    is_stripping = not span
        return spans


@dataclass(frozen=True)
class ShapeContext:
    tokenizer: TokenizerInfo | None  # None while one is being trained
    config: Json  # its chat template and the names of its special tokens
    markers: Markers
    parse_special: bool = False
    image_dir: str = ""
