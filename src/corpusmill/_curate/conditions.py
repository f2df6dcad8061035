"""--where: comparisons on the fields that `prepare` kept, or a user's function."""

import json
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import suggestion
from corpusmill._base.units import first_few
from corpusmill._curate.attributes import Attributes, ChunkSpan
from corpusmill._read import fields
from corpusmill._store.chunk import read_field
from corpusmill._store.documents import Documents, open_chunk
from corpusmill._store.table import Bools

_FORM = re.compile(r"\s*(.+?)\s*(<=|>=|!=|==?|<|>)\s*(.*?)\s*", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


def _number(text: str) -> float | None:
    if not _NUMBER.fullmatch(text):
        return None
    # Ids may have more digits than a float holds.
    return int(text) if text.strip().isdecimal() and len(text) < 100 else float(text)


class Condition(NamedTuple):
    """A field compared with a value, or with any of several for equality."""

    field: str
    sign: str
    values: tuple[str, ...]

    def __str__(self) -> str:
        return " or ".join(f"{self.field}{self.sign}{value}" for value in self.values)

    def holds(self, values: list[Any]) -> Bools:
        test = lru_cache(1 << 12, typed=True)(self._matches)
        found = (
            any(map(test, map(_scalar, v))) if type(v) is list else test(_scalar(v)) for v in values
        )
        matches = np.fromiter(found, bool, len(values))
        return ~matches if self.sign == "!=" else matches

    def _matches(self, value: object) -> bool:
        """A CSV has only text, so whatever reads as a number is compared as one."""
        is_missing = value is None or (isinstance(value, float) and math.isnan(value))
        text = "" if is_missing else str(value).strip()
        if text.lower() in ("true", "false"):
            return self.sign not in _ORDERS and text.lower() in map(str.lower, self.values)
        compare, number = _ORDERS.get(self.sign, operator.eq), _number(text)
        for wanted, wanted_number in zip(self.values, _numbers(self.values), strict=True):
            if wanted_number is not None:
                is_match = number is not None and compare(number, wanted_number)
            else:
                is_match = compare(text, wanted) and (bool(text) or self.sign not in _ORDERS)
            if is_match:
                return True
        return False


@lru_cache
def _numbers(texts: tuple[str, ...]) -> list[float | None]:
    return list(map(_number, texts))


def _scalar(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, dict | list) else value


def parse_conditions(given: tuple[str, ...], kept: list[str]) -> list[Condition]:
    """All conditions must hold, but of several equalities on one field, any will do."""
    conditions, equal = [], defaultdict(list)
    for text in given:
        form = _FORM.fullmatch(text)
        if not form:
            raise CorpusmillError(
                f"--where {text} is no comparison. Write FIELD=VALUE, or use !=, <, <=, > or >=. "
                "In a shell, put it in quotes."
            )
        name, sign, value = fields.match(kept, form[1]), form[2], form[3]
        if name is None:
            there = f"only {first_few(kept, 10)}" if kept else "no fields"
            raise CorpusmillError(
                f"--where {text}: the corpus keeps {there}.{suggestion(form[1], kept)} "
                f"Prepare it with --keep-field {form[1]}."
            )
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            value = value[1:-1]
        if sign in ("=", "=="):
            equal[name].append(value)
        else:
            conditions.append(Condition(name, sign, (value,)))
    return [*(Condition(name, "=", tuple(values)) for name, values in equal.items()), *conditions]


def conditions_on(corpus: Documents, given: tuple[str, ...]) -> list[Condition]:
    return parse_conditions(given, list(corpus.manifest.counted("fields"))) if given else []


def fields_of(corpus: Documents, span: ChunkSpan, names: list[str]) -> dict[str, list[Any]]:
    if not names:
        return {}
    chunk = open_chunk(corpus.folder, span.chunk)
    return {name: read_field(chunk, name) for name in names}


class Document:
    """What a function given as `where` is called with. Only what it asks for is read."""

    def __init__(
        self, index: int, fields: dict[str, Any], corpus: Documents, decode: Callable[..., str]
    ) -> None:
        self.index, self.fields = index, fields
        self._corpus, self._decode = corpus, decode

    @cached_property
    def ids(self) -> NDArray[Any]:
        return self._corpus.document(self.index)

    @cached_property
    def text(self) -> str:
        """The decoded ids, which lack whatever the tokenizer drops."""
        return self._decode(self.ids.tolist(), skip_special_tokens=False)

    @property
    def file(self) -> str:
        return self._corpus.origin(self.index).file

    @property
    def line(self) -> int:
        return self._corpus.origin(self.index).number


Function = Callable[[Document], object]


def name_of(function: Function) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def answers(
    function: Function, attributes: Attributes, is_asked: Bools
) -> Iterator[tuple[slice, Bools]]:
    """Call a user's function on some documents, and yield which of each chunk's it refuses."""
    corpus = attributes.corpus
    decode = tokenizers.Tokenizer.from_buffer(attributes.tokenizer.json).decode
    for span in attributes.spans:
        first, is_refused = span.documents.start, is_asked[span.documents].copy()
        columns = fields_of(corpus, span, list(span.chunk.info.fields))
        for index in np.flatnonzero(is_refused).tolist():
            values = {name: column[index] for name, column in columns.items()}
            document = Document(first + index, values, corpus, decode)
            try:
                is_refused[index] = not function(document)
            except Exception as error:
                error.add_note(f"`where` was given {document.file}, line {document.line}.")
                raise
        yield span.documents, is_refused
