"""Finding a field in a record, and finding which field is the text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from corpusmill._base.settings import suggestion
from corpusmill._base.units import first_few
from corpusmill._read.blocks import InputFile
from corpusmill._read.examples import ExamplesFoundError, options_for

MISSING: Any = object()
USUAL = ("text", "content", "body", "document", "raw_content", "article", "sentence", "metin")
MASK = "attention_mask"  # read beside other fields: it tells padding in ids made elsewhere
_INDEX = re.compile("[0-9]{1,9}")


def loose(name: str) -> str:
    """A field's name without the case, spaces and marks that come and go with saving."""
    name = name.strip("\ufeff\u200b").replace("İ", "i").replace("ı", "i")
    return "_".join(name.casefold().split())


def match(names: Sequence[str], key: str) -> str | None:
    if key in names:
        return key
    alike = [name for name in names if loose(name) == loose(key)]
    return alike[0] if len(alike) == 1 else None


def lookup(record: Any, key: str) -> Any:
    """A field by its name or dotted path, in which a number picks from a list."""
    if isinstance(record, dict):
        if key in record:
            return record[key]
        if (name := match(list(record), key)) is not None:
            return record[name]
    elif isinstance(record, list) and _INDEX.fullmatch(key):
        return record[int(key)] if int(key) < len(record) else MISSING
    for dot in re.finditer(r"\.", key):
        inner = lookup(record, key[: dot.start()])
        if inner is None:
            return None
        if inner is not MISSING and (found := lookup(inner, key[dot.end() :])) is not MISSING:
            return found
    return MISSING


def leaves(record: Any, depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Every field under its dotted path."""
    if isinstance(record, list):
        yield from ((str(i), value) for i, value in enumerate(record[:50]))
    elif isinstance(record, dict):
        for name, value in record.items():
            if isinstance(value, dict) and value and depth:
                yield from ((f"{name}.{path}", v) for path, v in leaves(value, depth - 1))
            else:
                yield name, value


def missing_field_message(key: str, names: Iterable[str]) -> str:
    names = [name[:60] for name in names]
    there = f"The fields are {first_few(names, 20)}." if names else "The record has no fields."
    return f"there is no field {key}. {there}{suggestion(key, names)} Name one that is there"


def find_text(samples: Sequence[Any], file: InputFile, names: Sequence[str] = ()) -> str:
    """The text field, if there is no doubt about it."""
    values: dict[str, list[Any]] = defaultdict(list, {name: [] for name in names})
    for record in samples:
        for path, value in leaves(record):
            values[path].append(value)
    by_name: dict[str, Sequence[Any]] = {loose(path): found for path, found in values.items()}
    if "text" not in by_name and (options := options_for(by_name)):
        raise ExamplesFoundError(
            str(file.error("the records are examples. Give --examples.")), options
        )
    texts = {
        path: [v for v in found if isinstance(v, str)]
        for path, found in values.items()
        if any(isinstance(v, str) for v in found) or all(v is None for v in found)
    }
    mean = {path: sum(map(len, found)) / max(len(found), 1) for path, found in texts.items()}
    prose = [path for path in texts if is_prose(texts[path])]
    longest = max(prose, key=mean.__getitem__, default=None)
    for candidates in (
        [path for path in values if loose(path) == "text"],
        [
            path
            for path in texts
            if loose(path.rpartition(".")[2]) in USUAL and longest in (path, None)
        ],
        [path for path in prose if mean[path] * 10 > mean[longest or path]],
        list(texts),
    ):
        if len(candidates) == 1:
            earlier = file.wanted.found.setdefault(frozenset(values), candidates[0])
            if earlier != candidates[0]:
                break  # files with the same fields must not each go their own way
            if loose(candidates[0]) != "text":
                file.note(f"the text is taken from the field {candidates[0]}")
            elif options_for(by_name):
                file.note("all of the field text is trained on; --examples trains on the answers")
            return candidates[0]
        if candidates:
            break
    if not values:
        return "text"
    raise file.error(
        f"it is not obvious which field holds the text. The fields are "
        f"{first_few([path[:60] for path in values], 20)}. Name one with --text-key, "
        "or combine several with --template."
    )


def is_prose(values: list[str]) -> bool:
    """Unlike labels, ids, dates and addresses."""
    wordy = [v for v in values if (v.count(" ") >= 2 or len(v.encode(errors="ignore")) > 100)]
    wordy = [v for v in wordy if not v.startswith(("http://", "https://"))]
    return len(wordy) * 4 > len([v for v in values if v])
