"""The words in which a near-duplicate differs from the document that it resembles."""

import re
from collections.abc import Callable
from difflib import SequenceMatcher
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.units import plural

Ids = NDArray[Any]
Stretches = list[tuple[str, str]]

_COMPARED_TOKENS = 4000  # Matching words takes quadratic time.
_CONTEXT_TOKENS, _CONTEXT_WORDS = 24, 12
# Scripts without spaces are compared by the character.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+ ?|\s+|.")


def compare(kept: Ids, other: Ids, decode: Callable[[Ids], str]) -> Stretches:
    """Return the `differences` of two documents of any length, or nothing if they are equal.

    Long ones are compared from their first difference on, and a gap says what that leaves out.
    """
    if np.array_equal(kept, other):
        return []
    start = end = 0
    if max(len(kept), len(other)) > _COMPARED_TOKENS:
        start = _equal_start(kept, other)
        end = max(0, _equal_start(kept[start:][::-1], other[start:][::-1]) - _CONTEXT_TOKENS)
        start = max(0, start - _CONTEXT_TOKENS)
    middles = [ids[start : len(ids) - end] for ids in (kept, other)]
    stretches = differences(*(decode(ids[:_COMPARED_TOKENS]) for ids in middles))
    if max(map(len, middles)) > _COMPARED_TOKENS:
        # The two are cut at different words, which is no difference between them.
        same = [number for number, (kind, _) in enumerate(stretches) if kind == "same"]
        stretches = stretches[: same[-1] + 1] if len(same) > 1 else stretches
        stretches.append(("gap", "the rest differs too, and is not shown"))
    elif end:
        stretches.append(("gap", plural(end, "equal token")))
    return [("gap", plural(start, "equal token")), *stretches] if start else stretches


def _equal_start(one: Ids, other: Ids) -> int:
    size = min(len(one), len(other))
    return int(np.append(one[:size] != other[:size], True).argmax())


def differences(kept: str, other: str) -> Stretches:
    """Return `other` in stretches: "same", "added", "removed" and, for long same ones, "gap".

    "a b c" and "a x c" give: same "a ", removed "b ", added "x ", same "c".
    """
    old, new = _WORD.findall(kept), _WORD.findall(other)
    stretches = []
    for kind, *ends in SequenceMatcher(None, old, new).get_opcodes():
        removed, words = old[ends[0] : ends[1]], new[ends[2] : ends[3]]
        if kind != "equal":
            stretches += [("removed", "".join(removed)), ("added", "".join(words))]
        elif len(words) > 3 * _CONTEXT_WORDS:
            start, end = "".join(words[:_CONTEXT_WORDS]), "".join(words[-_CONTEXT_WORDS:])
            left_out = len("".join(words)) - len(start + end)
            stretches += [("same", start), ("gap", f"{left_out:,} equal characters"), ("same", end)]
        else:
            stretches.append(("same", "".join(words)))
    return [(kind, text) for kind, text in stretches if text]
