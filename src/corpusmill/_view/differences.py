"""Marking the words in which two near-duplicates differ."""

import re
from difflib import SequenceMatcher

_CONTEXT_WORDS = 12
# Scripts without spaces are compared by the character.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+ ?|\s+|.")


def differences(kept: str, other: str) -> list[tuple[str, str]]:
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
