"""Cutting a long text where that changes no id, so that no engine ever holds much of it."""

import re
from itertools import islice

from corpusmill._encode.engines import Reference

PIECE = 1 << 15  # characters
_CONTEXT = 256
_TRIES = 6
# After the last letter or digit of a word: where every common pre-tokenizer splits anyway.
_WORD_END = re.compile(r"(?<=[^\W_])(?: (?=[^\W_])|[^\w '])")


class NoBreakError(Exception):
    """A text goes on for too long with no place to cut."""


def longest_unbroken(record_limit: int) -> int:
    """In characters. The reference needs some 200 bytes for each byte that it holds at once."""
    return max(record_limit // 64, 2 * PIECE)


def cut(text: str, reference: Reference, longest: int) -> list[str]:
    pieces, start, target = [], 0, PIECE
    while len(text) - start > 2 * PIECE and target < min(len(text), start + longest):
        for match in islice(_WORD_END.finditer(text, target, target + PIECE), _TRIES):
            if _is_seamless(text, match.start(), reference):
                pieces.append(text[start : match.start()])
                start = target = match.start()
                break
        target += PIECE
    if len(text) - start > longest:
        raise NoBreakError
    return [*pieces, text[start:]]


def _is_seamless(text: str, at: int, reference: Reference) -> bool:
    left, right = text[at - _CONTEXT : at], text[at : at + _CONTEXT]
    (left + right).encode()  # a lone surrogate must raise the usual error, not the library's
    whole, before, after = reference.ids([left + right, left, right])
    return whole == before + after
