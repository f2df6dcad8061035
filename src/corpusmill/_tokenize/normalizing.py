"""The normalizer's steps that the compiled engines lack, such as Turkish lower-casing.

Python's own string methods are several times as fast as the reference's. Where their Unicode tables
differ, the check of each character finds it.
"""

import unicodedata
from collections.abc import Callable
from operator import methodcaller

from corpusmill._tokenize.canonical import Json, model_kind, steps_of

Normalize = Callable[[bytes], bytes]


def split_normalizer(spec: Json) -> tuple[Normalize | None, Json | None]:
    """The first steps as a function, if an engine needs them done, and the normalizer left."""
    steps = steps_of(spec.get("normalizer"))
    if model_kind(spec["model"]) == "WordPiece":
        lacking = {"Replace"}
    elif any(step["type"] == "ByteLevel" for step in steps_of(spec.get("pre_tokenizer"))):
        lacking = {"Replace", "Lowercase"}
    else:
        lacking = set()
    count = max((n for n, step in enumerate(steps, 1) if step["type"] in lacking), default=0)
    functions = [function for step in steps[:count] if (function := _function_of(step))]
    if not count or len(functions) < count:
        return None, spec.get("normalizer")

    def normalize(data: bytes) -> bytes:
        text = data.decode()
        for function in functions:
            text = function(text)
        return text.encode()

    return normalize, {"type": "Sequence", "normalizers": steps[count:]} if steps[count:] else None


def _function_of(step: Json) -> Callable[[str], str] | None:
    if step["type"] == "Replace" and (old := step["pattern"].get("String")):
        return methodcaller("replace", old, step["content"])
    return {"NFC": _composed, "Lowercase": _lowered}.get(step["type"])


def _composed(text: str) -> str:
    """Python knows pairs that the reference does not, so it only says whether there is work."""
    if unicodedata.is_normalized("NFC", text):
        return text
    from tokenizers.normalizers import NFC

    return str(NFC().normalize_str(text))


def _lowered(text: str) -> str:
    """The reference does not ask whether a sigma ends its word."""
    return text.replace("Σ", "σ").lower()
