"""What a shape is given to work with: the tokenizer's special tokens, and a few settings."""

import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from corpusmill._tokenize.canonical import WHITE_SPACE, Json
from corpusmill._tokenize.spans import Span, SpanStyle
from corpusmill._tokenize.tokenizer import TokenizerInfo

_NEVER_MATCHES = "(?!)"


class Markers:
    """Finds markers, which are the special tokens in a template's text.

    They become ids here, before tokenizing, so that the same characters in a record can stay text.
    """

    def __init__(self, added_tokens: list[Json]) -> None:
        special = [token for token in added_tokens if token.get("special")]
        self.ids = {token["content"]: np.array([token["id"]], np.uint32) for token in special}
        longest_first = sorted(self.ids, key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or _NEVER_MATCHES})")
        self._strip_after = {token["id"] for token in special if token.get("rstrip")}
        self._strip_before = {token["id"] for token in special if token.get("lstrip")}

    def split(self, text: str, style: SpanStyle) -> list[Span]:
        """Split a template's text into spans of text and spans with a marker's id."""
        items = enumerate(self.pattern.split(text))  # The markers are at the odd indices.
        return [(self.ids[item] if i % 2 else item, style) for i, item in items if item]

    def strip_spaces(self, spans: list[Span]) -> list[Span]:
        """Strip white space, in place, beside the markers that have `lstrip` or `rstrip` set."""
        if self._strip_after:
            _strip_beside(spans, range(len(spans)), self._strip_after, str.lstrip)
        if self._strip_before:
            _strip_beside(spans, reversed(range(len(spans))), self._strip_before, str.rstrip)
        return spans


def _strip_beside(
    spans: list[Span], order: Iterable[int], marker_ids: set[int], strip: Callable[[str, str], str]
) -> None:
    """Visit the spans in this order, and after each of these markers strip until text remains."""
    is_stripping = False
    for i in order:
        content, style = spans[i]
        if not isinstance(content, str):
            is_stripping = len(content) > 0 and int(content[0]) in marker_ids
        elif is_stripping:
            stripped = strip(content, WHITE_SPACE)
            spans[i] = stripped, style
            is_stripping = not stripped


@dataclass(frozen=True)
class ShapeContext:
    """What a shape needs to know of the tokenizer, and of the machine that it runs on."""

    tokenizer: TokenizerInfo | None  # This is None while a tokenizer is being trained.
    config: Json  # It has the tokenizer's chat template and the names of its special tokens.
    markers: Markers
    parse_special: bool = False
    image_dir: str = ""
    record_limit: int = sys.maxsize
    # The first releases did not train on an EOS after white space, and their corpora are mended so.
    trains_spaced_eos: bool = True
