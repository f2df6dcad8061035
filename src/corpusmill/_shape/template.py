"""A template: fixed text, fields in braces, and special tokens as markers."""

import re
from collections.abc import Callable
from typing import Any

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import suggestion
from corpusmill._base.units import first_few
from corpusmill._read import fields
from corpusmill._shape import records
from corpusmill._shape.context import ShapeContext
from corpusmill._tokenize.spans import ENDED, Document, MarkedDocument, SpanStyle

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


def check_train_on(template: str, train_on: tuple[str, ...]) -> None:
    keys = parse(template)[1]
    for name in train_on:
        if fields.match(keys, name) is None:
            raise CorpusmillError(
                f"--train-on {name} is not a field of the template, which has "
                f"{first_few(list(dict.fromkeys(keys)), 20)}."
                f"{suggestion(name, keys) or ' Name one.'}"
            )


class Template:
    def __init__(self, template: str, train_on: tuple[str, ...], context: ShapeContext) -> None:
        texts, self._keys = parse(template)
        self._markers = markers = context.markers
        chosen = {fields.match(self._keys, name) for name in train_on}
        self._styles = [SpanStyle.of(key, not chosen or key in chosen) for key in self._keys]
        self._fixed = [markers.split(text, SpanStyle.of("", not chosen, 0)) for text in texts]
        self._flags, ending = 0, self._fixed[-1]
        eos = [context.tokenizer.eos] if context.tokenizer else None
        for at, (span, _) in enumerate(ending):
            if not isinstance(span, str):
                is_eos = span.tolist() == eos
                # A model that never learns the marker after its answer cannot stop.
                if is_eos or (at == 0 and self._styles[-1].weight):
                    ending[at] = span, SpanStyle.of("", True, 0)
                self._flags |= ENDED * (is_eos and at < len(ending) - 1)

    def render(self, record: Any, clean: Callable[[str], str]) -> Document:
        values = [clean(records.as_text(records.field(record, key), key)) for key in self._keys]
        if not any(values):
            return ""
        spans = list(self._fixed[0])
        for value, style, fixed in zip(values, self._styles, self._fixed[1:], strict=True):
            spans += [(value, style), *fixed]
        return MarkedDocument(self._markers.tidy(spans), self._flags)
