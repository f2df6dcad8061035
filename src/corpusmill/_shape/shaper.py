"""A record's bytes to a document: spans of text, and ids that are already known."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.settings import chosen
from corpusmill._encode.canonical import Json
from corpusmill._encode.tokenizer import TokenizerInfo
from corpusmill._read.blocks import BAD, JSON, LINE, Wanted
from corpusmill._shape import records, template
from corpusmill._shape.cleaning import cleaners
from corpusmill._shape.hook import hook_digest, load_hook
from corpusmill._shape.pretokenized import bare_ids
from corpusmill._shape.settings import ShapeSettings

Document = list[str | NDArray[np.uint32]]


def wanted(settings: ShapeSettings) -> Wanted:
    if settings.template:
        return Wanted(True, tuple(dict.fromkeys(template.parse(settings.template)[1])))
    if settings.ids_key:
        return Wanted(True, (settings.ids_key,))
    return Wanted(bool(settings.hook), (settings.text_key,) if settings.text_key else ())


def shaping(settings: ShapeSettings, tokenizer: TokenizerInfo) -> dict[str, Any]:
    """What of the settings decides a document."""
    deciding = chosen(settings)
    deciding.pop("text_key", None)  # the field that was used, given or found, is part of the input
    if settings.hook:
        deciding["hook"] = hook_digest(settings.hook)
    if settings.ids_key:
        deciding["framing"] = [tokenizer.identity, tokenizer.roles.get("bos")]
    return deciding


class Shaper:
    def __init__(
        self, settings: ShapeSettings, tokenizer: TokenizerInfo | None, added_tokens: list[Json]
    ) -> None:
        self._tokenizer, self._ids_key = tokenizer, settings.ids_key
        self._cleaners = cleaners(settings)
        self._template = settings.template and template.Template(settings.template, added_tokens)
        self._hook = load_hook(settings.hook) if settings.hook else None
        self._takes_text = not wanted(settings).whole

    def _clean(self, text: str) -> str:
        for cleaner in self._cleaners:
            text = cleaner(text)
        return text

    def shape(self, data: bytes, kind: int, key: str) -> Document:
        if kind == JSON:
            record = records.text_of(data, key) if self._takes_text else records.parse(data)
        elif kind == BAD:
            raise records.BadRecordError(*data.decode().split("\t", 1))
        else:
            record = records.decode(data[:-1] if kind == LINE else data)
        if self._takes_text:
            return [self._clean(record) if self._cleaners else record]
        if isinstance(record, str):
            record = {"text": record}
        if self._template:
            return self._template.render(record, self._clean)
        if self._hook:
            return [self._clean(self._hook(record))]
        assert self._ids_key
        assert self._tokenizer
        return [bare_ids(record, self._ids_key, self._tokenizer)]
