"""Finding a field in a record, and finding which field holds the text."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from corpusmill._base.errors import ADD, CorpusmillError
from corpusmill._base.settings import suggestion
from corpusmill._base.units import first_few
from corpusmill._read.blocks import InputFile, TextField, display_name
from corpusmill._read.examples import ANSWERS, QUESTIONS, FoundExamples, find_examples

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
TAKEN_FROM = "the text is taken from the field"  # Manifests hold notes that start so.
PLAIN_CHAT = "--chat-template plain"  # Unlike --chat, this works with any tokenizer.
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


def is_prose(values: list[str]) -> bool:
    """Tell whether over a quarter of the values are sentences, not labels, ids, dates or URLs."""
    wordy = [v for v in values if v.count(" ") >= 2 or len(v.encode(errors="ignore")) > 100]
    wordy = [v for v in wordy if not v.startswith(("http://", "https://"))]
    return len(wordy) * 4 > len([v for v in values if v])


class NoTextFieldError(CorpusmillError):
    """A file has no text field. If its records are examples, `examples` says so to the probe."""

    def __init__(self, message: str, examples: FoundExamples | None = None) -> None:
        super().__init__(message)
        self.examples = examples


def find_text_field(samples: Sequence[Any], file: InputFile, names: Sequence[str] = ()) -> str:
    """Return the field that holds the text of these sample records, if there is no doubt of it.

    `names` are fields that the file is known to have, even if no sample does.
    """
    values: dict[str, list[Any]] = defaultdict(list, {name: [] for name in names})
    for record in samples:
        for path, value in leaves(record):
            values[path].append(value)
    if not values:
        return "text"
    by_normalized_name = {normalize(path): found for path, found in values.items()}
    examples = find_examples(by_normalized_name)
    if examples and "text" not in by_normalized_name:
        name = display_name(file.path, file.member)
        raise NoTextFieldError(f"{name}: the records are examples. Give --examples.", examples)
    candidates = text_candidates(values)
    if len(candidates) != 1:
        raise _not_obvious(file.path, file.member, values)
    key = candidates[0]
    with_prose = [path for path, found in values.items() if path != key and _holds_prose(found)]
    is_likely = normalize(key.rpartition(".")[2]) in USUAL_TEXT_NAMES or _holds_prose(values[key])
    if with_prose and not is_likely:  # SQuAD's only string at the top is a title.
        raise _not_obvious(file.path, file.member, values)
    file.text_field = TextField(key, tuple(values), file.path, file.member)
    if normalize(key) != "text":
        file.note(f"{TAKEN_FROM} {key}")
    elif examples:
        file.note("all of the field text is trained on; --examples trains on the answers")
    if with_prose and not examples:
        names = first_few([name[:60] for name in with_prose])
        advice = "--template combines several fields"
        if flags := _flags_for_chats(values):
            advice = f"for a chat model, add {flags}"
        file.note(f"the text in {names} is left out; {advice}")
    return key


def _holds_prose(values: list[Any], depth: int = 6) -> bool:
    """Tell whether a field's values are prose, or have prose in one field anywhere below them."""
    below: dict[str, list[Any]] = defaultdict(list)
    for value in values:
        if isinstance(value, dict):
            for name, item in value.items():
                below[name].append(item)
        elif isinstance(value, list):
            below[""] += value[:20]
    strings = [value for value in values if isinstance(value, str)]
    return is_prose(strings) or (
        depth > 0 and any(_holds_prose(x, depth - 1) for x in below.values())
    )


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
    with_usual_name = [
        path
        for path in strings
        if normalize(path.rpartition(".")[2]) in USUAL_TEXT_NAMES and longest in (path, None)
    ]
    greatest_length = max(prose_lengths.values(), default=0)
    long_prose = [path for path, length in prose_lengths.items() if length * 10 > greatest_length]
    return with_usual_name or long_prose or list(strings)


def _flags_for_chats(names: Iterable[str]) -> str:
    """Return the flags that make chats of a table of questions and answers, if it is one."""
    found = [[n for n in names if normalize(n) in usual] for usual in (QUESTIONS, ANSWERS)]
    if list(map(len, found)) != [1, 1]:
        return ""
    (question,), (answer,) = found
    return f"{shlex.join(['--prompt-key', question, '--completion-key', answer])} {PLAIN_CHAT}"


def _not_obvious(path: str, member: str, names: Iterable[str]) -> CorpusmillError:
    flags = _flags_for_chats(names)
    chats = f" These are questions and answers, so for a chat model:{ADD}{flags}" if flags else ""
    return CorpusmillError(
        f"{display_name(path, member)}: it is not obvious which field holds the text. The fields "
        f"are {first_few([name[:60] for name in names], 20)}. Name one with --text-key, "
        f"or combine several with --template.{chats}"
    )


class TextFieldCheck:
    """Refuses files that have the same fields but whose text was found in different ones.

    Each reader goes by its own file alone. Whoever takes their records shows this what they found.
    """

    def __init__(self) -> None:
        self._first_keys: dict[frozenset[str], str] = {}

    def see(self, found: TextField) -> None:
        if self._first_keys.setdefault(frozenset(found.among), found.key) != found.key:
            raise _not_obvious(found.path, found.member, found.among)
