"""A template: fixed text, fields in braces, and special tokens as markers."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._encode.canonical import Json
from corpusmill._shape import records

_ITEM = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|\\[nt\\]|[{}]")
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}


def parse(template: str) -> tuple[list[str], list[str]]:
    """The fixed texts, and the fields between them."""
    texts, keys, at = [""], [], 0
    for item in _ITEM.finditer(template):
        texts[-1] += template[at : item.start()]
        at = item.end()
        if item[1]:
            keys.append(item[1])
            texts.append("")
        elif item[0] in _ESCAPES:
            texts[-1] += _ESCAPES[item[0]]
        else:
            raise CorpusmillError(
                f"--template has a stray {item[0]} at character {at}. "
                f"Write a field as {{name}}, and a brace as {item[0] * 2}."
            )
    texts[-1] += template[at:]
    if not keys:
        raise CorpusmillError('--template names no field. Write it like "{title}\\n{body}".')
    return texts, keys


def check_markers(template: str, spec: Json) -> None:
    """Text after a marker is encoded as a text of its own, which one pre-tokenizer tells apart."""
    if b'"prepend_scheme":"first"' not in msgspec.json.encode(spec.get("pre_tokenizer")):
        return
    for marker in (token["content"] for token in spec["added_tokens"] if token.get("special")):
        if marker in template.removesuffix(marker):
            raise CorpusmillError(
                f"--template has {marker} before more text, and this tokenizer treats the start of "
                "a text specially, so the ids would not be exact. Use plain text there."
            )


class Template:
    def __init__(self, template: str, added_tokens: list[Json]) -> None:
        texts, self._keys = parse(template)
        self._markers = {t["content"]: t for t in added_tokens if t.get("special")}
        longest_first = sorted(self._markers, key=len, reverse=True)
        pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._fixed = [pattern.split(text) for text in texts]  # text, marker, text, ...

    def render(self, record: Any, clean: Callable[[str], str]) -> list[str | NDArray[np.uint32]]:
        """Everything between two markers is one text, since encoding it apart would change ids."""
        values = [clean(records.as_text(records.field(record, key), key)) for key in self._keys]
        if not any(values):
            return []
        items = list(self._fixed[0])
        for value, fixed in zip(values, self._fixed[1:], strict=True):
            items[-1] += value + fixed[0]
            items += fixed[1:]
        markers = [self._markers[name] for name in items[1::2]]
        texts = items[0::2]
        for i, marker in enumerate(markers):
            texts[i] = texts[i].rstrip() if marker.get("lstrip") else texts[i]
            texts[i + 1] = texts[i + 1].lstrip() if marker.get("rstrip") else texts[i + 1]
        spans: list[str | NDArray[np.uint32]] = [texts[0]]
        for marker, text in zip(markers, texts[1:], strict=True):
            spans += [np.array([marker["id"]], np.uint32), text]
        return spans
