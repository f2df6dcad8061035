"""The shape for --template, which has fixed text, fields in braces, and special tokens.

A special token after the last field is trained on if that field is.
"""

import re
from typing import Any

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import suggestion
from corpusmill._base.units import first_few
from corpusmill._read import fields, records
from corpusmill._shape.cleaning import Clean
from corpusmill._shape.context import ShapeContext
from corpusmill._tokenize.spans import ENDED, Document, MarkedDocument, SpanStyle

# This matches a doubled brace, a field (with its name in group 1), an escape, or a stray brace.
_SYNTAX = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|\\[nt\\]|[{}]")
_ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t", "\\\\": "\\"}


def parse(template: str) -> tuple[list[str], list[str]]:
    """Return the fixed texts, and the names of the fields between them.

    "Q: {q} A: {a}" gives ["Q: ", " A: ", ""] and ["q", "a"].
    """
    texts, keys = [""], []
    position = 0
    for match in _SYNTAX.finditer(template):
        texts[-1] += template[position : match.start()]
        position = match.end()
        if match[1]:
            keys.append(match[1])
            texts.append("")
        elif match[0] in _ESCAPES:
            texts[-1] += _ESCAPES[match[0]]
        else:
            raise CorpusmillError(
                f"--template has a stray {match[0]} at character {position}. "
                f"Write a field as {{name}}, and a brace as {match[0] * 2}."
            )
    texts[-1] += template[position:]
    if not keys:
        raise CorpusmillError('--template names no field. Write it like "{title}\\n{body}".')
    return texts, keys


def check_train_on(template: str, train_on: tuple[str, ...]) -> None:
    """Refuse a --train-on that names no field of the template."""
    _, keys = parse(template)
    for name in train_on:
        if fields.match(keys, name) is None:
            raise CorpusmillError(
                f"--train-on {name} is not a field of the template, which has "
                f"{first_few(list(dict.fromkeys(keys)), 20)}."
                f"{suggestion(name, keys) or ' Name one.'}"
            )


class Template:
    """Fills a template from a record. The loss is on the fields in `train_on`, or else on all."""

    def __init__(self, template: str, train_on: tuple[str, ...], context: ShapeContext) -> None:
        texts, self._keys = parse(template)
        self._markers = context.markers
        trained_keys = {fields.match(self._keys, name) for name in train_on}
        trains_on_all = not train_on
        self._styles = [
            SpanStyle.of(key, trains_on_all or key in trained_keys) for key in self._keys
        ]
        fixed_style = SpanStyle.of("", trains_on_all, flags=0)
        self._fixed_spans = [self._markers.split(text, fixed_style) for text in texts]
        self._flags = 0
        self._train_on_ending(context.tokenizer.eos if context.tokenizer else None)

    def _train_on_ending(self, eos: int | None) -> None:
        """Put the loss on the markers that end the answer, or the model would never learn to stop.

        An EOS after the last field is always trained on. A marker right after that field is trained
        on if the field is.
        """
        ending = self._fixed_spans[-1]
        for i, (content, _) in enumerate(ending):
            if isinstance(content, str):
                continue
            is_eos = content.tolist() == [eos]
            if is_eos or (i == 0 and self._styles[-1].weight):
                ending[i] = content, SpanStyle.of("", is_trained=True, flags=0)
            if is_eos and i < len(ending) - 1:
                self._flags |= ENDED

    def render(self, record: Any, clean: Clean) -> Document:
        """Return the record's document, which is empty if all its fields are."""
        values = [clean(records.as_text(records.field(record, key), key)) for key in self._keys]
        if not any(values):
            return ""
        spans = list(self._fixed_spans[0])
        for value, style, after in zip(values, self._styles, self._fixed_spans[1:], strict=True):
            spans += [(value, style), *after]
        return MarkedDocument(self._markers.strip_spaces(spans), self._flags)
