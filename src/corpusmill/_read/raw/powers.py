"""The text of a <sup> or a <sub>, written so that it joins no number: 10³, and not 103."""

import re

from corpusmill._read.raw.symbols import as_power, raised

_LOWERED = dict(zip("0123456789+-−–=()", "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎", strict=True))
_POWER = re.compile(r"[-+−–]?\d\S*|[ikmnxy]([-+−–]\d+)?")  # The "st" of 1st is none.


def shifted(text: str, tag: str) -> str:
    """Return nothing for a text that reads well as it is."""
    if not (core := text.strip()):
        return ""
    if tag == "sub":
        new = "".join(map(_LOWERED.__getitem__, core)) if _LOWERED.keys() >= set(core) else None
    else:
        new = as_power(core) if _POWER.fullmatch(core) else raised(core)
    return text.replace(core, new) if new else ""
