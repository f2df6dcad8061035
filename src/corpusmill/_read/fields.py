"""Finding a field in a record, and telling which fields could hold its text."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from corpusmill._base.settings import suggestion
from corpusmill._base.units import first_few

MISSING: Any = object()  # `lookup` returns this for a field that is not there, as None is a value.
USUAL_TEXT_NAMES = (
    "text",
    "content",
    "body",
    "document",
    "raw_content",
    "article",
    "sentence",
    "metin",
)
# This column is read beside the wanted ones, since it marks the padding in ids made elsewhere.
MASK = "attention_mask"
_LIST_INDEX = re.compile("[0-9]{1,9}")


def normalize(name: str) -> str:
    """Drop the case, spaces and invisible marks that come and go as a file is saved again."""
    name = name.strip("\ufeff\u200b").replace("İ", "i").replace("ı", "i")
    return "_".join(name.casefold().split())


def match(names: Sequence[str], key: str) -> str | None:
    """Return the name that equals the key, or else the only one that does when normalized."""
    if key in names:
        return key
    alike = [name for name in names if normalize(name) == normalize(key)]
    return alike[0] if len(alike) == 1 else None


def lookup(record: Any, key: str) -> Any:
    """Return a field by its name or its dotted path, in which a number picks from a list.

    In {"Meta": {"tags": ["a", "b"]}}, `meta.tags.1` is "b" and `meta.title` is MISSING.
    """
    if isinstance(record, dict):
        if key in record:
            return record[key]
        if (name := match(list(record), key)) is not None:
            return record[name]
    elif isinstance(record, list) and _LIST_INDEX.fullmatch(key):
        return record[int(key)] if int(key) < len(record) else MISSING
    # A name may itself hold dots, so each one is tried as the end of the first name.
    for dot in re.finditer(r"\.", key):
        parent = lookup(record, key[: dot.start()])
        if parent is None:
            return None
        if parent is not MISSING:
            value = lookup(parent, key[dot.end() :])
            if value is not MISSING:
                return value
    return MISSING


def leaves(record: Any, depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Yield each field's dotted path and value. A record that is a list has fields 0, 1, 2..."""
    if isinstance(record, list):
        yield from ((str(i), value) for i, value in enumerate(record[:50]))
    elif isinstance(record, dict):
        for name, value in record.items():
            if isinstance(value, dict) and value and depth:
                yield from ((f"{name}.{path}", leaf) for path, leaf in leaves(value, depth - 1))
            else:
                yield name, value


def missing_field_message(key: str, names: Iterable[str]) -> str:
    names = [name[:60] for name in names]
    there = f"The fields are {first_few(names, 20)}." if names else "The record has no fields."
    return f"there is no field {key}. {there}{suggestion(key, names)} Name one that is there"


def has_usual_name(path: str) -> bool:
    return normalize(path.rpartition(".")[2]) in USUAL_TEXT_NAMES


def is_prose(values: list[str]) -> bool:
    """Tell whether over a quarter of the values are sentences, not labels, ids, dates or URLs."""
    wordy = [v for v in values if v.count(" ") >= 2 or len(v.encode(errors="ignore")) > 100]
    wordy = [v for v in wordy if not v.startswith(("http://", "https://"))]
    return len(wordy) * 4 > len([v for v in values if v])


def text_candidates(values: Mapping[str, list[Any]]) -> list[str]:
    """Return the fields that meet the first of these rules that any field meets.

    1. It is called text.
    2. It has another usual name, such as body, and no other field holds longer prose.
    3. It holds prose that is over a tenth as long as the longest. So `story` wins over a short
       `title`, but `question` and `answer` tie.
    4. It holds strings.
    """
    if called_text := [path for path in values if normalize(path) == "text"]:
        return called_text
    strings = {
        path: [value for value in found if isinstance(value, str)]
        for path, found in values.items()
        if any(isinstance(value, str) for value in found) or all(value is None for value in found)
    }
    prose_lengths = {
        path: sum(map(len, found)) / len(found)
        for path, found in strings.items()
        if is_prose(found)
    }
    longest = max(prose_lengths, key=lambda path: prose_lengths[path], default=None)
    with_usual_name = [x for x in strings if has_usual_name(x) and longest in (x, None)]
    greatest_length = max(prose_lengths.values(), default=0)
    long_prose = [path for path, length in prose_lengths.items() if length * 10 > greatest_length]
    return with_usual_name or long_prose or list(strings)
