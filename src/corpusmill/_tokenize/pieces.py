"""Cutting a long text where that changes no id, so that no engine ever holds much of it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, groupby, islice
from typing import Any

from corpusmill._tokenize.engines import Reference
from corpusmill._tokenize.spans import BREAK, Span

PIECE = 1 << 15  # characters
_CONTEXT = 256
_TRIES = 6
# Where pre-tokenizers split anyway: before white space, or else between a word and a sign.
_BREAKS = re.compile(r"(?<=\S)(?: (?=\S)|\n)"), re.compile(r"(?<=[^\W_])[^\w\s']")


class NoBreakError(Exception):
    """A text goes on for too long with no place to cut."""


def longest_unbroken(record_limit: int) -> int:
    """In characters. The reference needs some 200 bytes for each byte that it holds at once."""
    return max(record_limit // 64, 2 * PIECE)


def cut(text: str, reference: Reference, longest: int) -> list[tuple[int, int]]:
    """Where the pieces start and stop."""
    pieces, start, target = [], 0, PIECE
    while len(text) - start > 2 * PIECE and target < min(len(text), start + longest):
        if seam := _seam(text, target, reference):
            pieces.append((start, seam[0]))
            start = target = seam[1]
        target += PIECE
    if len(text) - start > longest:
        raise NoBreakError
    return [*pieces, (start, len(text))]


def with_breaks(spans: list[Span], reference: Reference, longest: int) -> Iterator[Span]:
    """The same spans, with a break at every cut."""
    for (is_text, _), group in groupby(spans, lambda s: (isinstance(s[0], str), s[1].sequence)):
        run: list[Any] = list(group)
        if not is_text:
            yield from run
            continue
        whole, ends = "".join(text for text, _ in run), [0, *accumulate(len(t) for t, _ in run)]
        for start, stop in cut(whole, reference, longest):
            if start:
                yield BREAK, run[0][1]
            for number in range(bisect_right(ends, start) - 1, bisect_left(ends, stop)):
                yield whole[max(start, ends[number]) : min(stop, ends[number + 1])], run[number][1]


def _seam(text: str, target: int, reference: Reference) -> tuple[int, int] | None:
    """Where one piece can end and the next begin, soon after `target`."""
    for pattern in _BREAKS:
        for match in islice(pattern.finditer(text, target, target + PIECE), _TRIES):
            at = match.start()
            left, right = text[at - _CONTEXT : at], text[at : at + _CONTEXT]
            (left + right).encode()  # a lone surrogate must raise this error, not the library's
            whole, before, after = reference.ids([left + right, left, right])
            if whole == before + after:
                return at, at
            # Llama 2's tokenizer and its like put a space in front of every text.
            if right[0] == " " and whole == before + reference.ids([right[1:]])[0]:
                return at, at + 1
    return None
