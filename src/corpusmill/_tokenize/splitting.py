"""Splitting a long text into sections that are tokenized separately and still give the same ids.

This bounds an engine's memory, whatever the length of a document. About every 32,768 characters,
the reference tries a likely place: it encodes the 256 characters on each side, together and apart.
Under GPT-2, for the text "the cat sat":

    "the cat sat"          the |  cat |  sat
    "the cat" + " sat"     the |  cat |  sat          The ids are the same, so it may be split here.
    "the c" + "at sat"     the |  c | at |  sat       The ids differ, so it may not be split here.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, groupby, islice
from typing import Any

from corpusmill._tokenize.engines import Reference
from corpusmill._tokenize.spans import BREAK, Span

# All lengths in this module count characters.
_SECTION_LENGTH = 1 << 15
SPLIT_ABOVE = 2 * _SECTION_LENGTH  # A text of up to this length is left whole.
_CONTEXT_LENGTH = 256
_TRIES_PER_PATTERN = 6
# Pre-tokenizers tend to split in these places anyway, so they are tried, in this order.
_BEFORE_WHITE_SPACE = re.compile(r"(?<=\S)(?: (?=\S)|\n)")
_BEFORE_PUNCTUATION = re.compile(r"(?<=[^\W_])[^\w\s']")


class NoBreakError(Exception):
    """A text goes on for too long with no place where it can be split."""


def max_section_length(record_limit: int) -> int:
    """Return the most characters that a section may have, given the most bytes that a record may.

    It is far less, because the reference needs some 200 bytes for each byte that it holds at once.
    """
    return max(record_limit // 64, SPLIT_ABOVE)


def split_text(text: str, reference: Reference, max_length: int) -> list[tuple[int, int]]:
    """Return where each section starts and stops, or raise `NoBreakError` if one is too long."""
    sections = []
    start, target = 0, _SECTION_LENGTH
    while len(text) - start > SPLIT_ABOVE and target < min(len(text), start + max_length):
        if split := _find_split(text, target, reference):
            stop, next_start = split
            sections.append((start, stop))
            start = target = next_start
        target += _SECTION_LENGTH
    if len(text) - start > max_length:
        raise NoBreakError
    return [*sections, (start, len(text))]


def split_spans(spans: list[Span], reference: Reference, max_length: int) -> Iterator[Span]:
    """Yield the same spans, divided by a `BREAK` wherever their joined text is split."""
    for (is_text, _), group in groupby(spans, _kind_and_sequence):
        neighbours: list[Any] = list(group)
        if not is_text:
            yield from neighbours
            continue
        texts, styles = zip(*neighbours, strict=True)
        joined = "".join(texts)
        borders = [0, *accumulate(map(len, texts))]
        for start, stop in split_text(joined, reference, max_length):
            if start:
                yield BREAK, styles[0]
            for i in range(bisect_right(borders, start) - 1, bisect_left(borders, stop)):
                yield joined[max(start, borders[i]) : min(stop, borders[i + 1])], styles[i]


def _kind_and_sequence(span: Span) -> tuple[bool, int]:
    content, style = span
    return isinstance(content, str), style.sequence


def _find_split(text: str, target: int, reference: Reference) -> tuple[int, int] | None:
    """Return where one section can stop and the next can start, soon after `target`."""
    for pattern in (_BEFORE_WHITE_SPACE, _BEFORE_PUNCTUATION):
        matches = pattern.finditer(text, target, target + _SECTION_LENGTH)
        for match in islice(matches, _TRIES_PER_PATTERN):
            at = match.start()
            left, right = text[at - _CONTEXT_LENGTH : at], text[at : at + _CONTEXT_LENGTH]
            # A lone surrogate must raise UnicodeEncodeError, which the caller knows how to handle.
            (left + right).encode()
            together, left_ids, right_ids = reference.encode_to_lists([left + right, left, right])
            if together == left_ids + right_ids:
                return at, at
            # Tokenizers like Llama 2's put a space in front of every text, so leave this one out.
            if right[0] == " " and together == left_ids + reference.encode_to_lists([right[1:]])[0]:
                return at, at + 1
    return None
