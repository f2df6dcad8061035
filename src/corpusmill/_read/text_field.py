"""Deciding which field of a file holds its text, or refusing where a guess might leave text out.

It refuses questions with answers, a field called text beside an example, and a second field of
sentences that is no title, summary or the like. Beside a usual name, that second field must be
`_MUCH_LONGER`. A named field is found whatever its case and the spaces around it. A number there
becomes its digits, and null is empty.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import first_few
from corpusmill._read.blocks import InputFile, TextField, display_name
from corpusmill._read.examples import find_examples
from corpusmill._read.fields import has_usual_name, is_prose, leaves, normalize, text_candidates
from corpusmill._read.questions import (
    Columns,
    find_questions_and_answers,
    holds_sentences,
    may_name_a_part,
    mean_length,
    strings_in,
    words_of,
)

PLAIN_CHAT = ("--chat-template", "plain")  # Unlike --chat, this works with any tokenizer.
# A field with one of these words in its name describes a text, or is its source with the markup.
_BESIDE_A_TEXT = re.compile(
    r"(sub)?titles?|headline|heading|subject|summary|caption|names?|authors?|source|location|address"
    r"|tags|keywords|topics?|licen[cs]e|meta(data)?|html|raw|xml|json|wikitext"
    r"|ba[sş]li(k|[gğ]i)|[oö]zeti?|konu(su)?|yazari?|adi?|kaynak|adresi?|etiketler"
)
_MUCH_LONGER = 3
_SHORTEST_RIVAL = 40  # A date or a place may be longer than a very short text.


class UnclearTextError(CorpusmillError):
    """A file has text, and the user must say which is meant."""


def may_rival_text(names: Sequence[str]) -> bool:
    """Tell from the fields' names alone whether the one called text may not be the one meant."""
    others = [name for name in names if name != "text"]
    if find_examples({normalize(name): [] for name in others}):
        return True
    return any(may_name_a_part(name) or has_usual_name(name) for name in others)


def find_text_field(
    samples: Sequence[Any], file: InputFile, names: Sequence[str] = ()
) -> str | None:
    """Return the field that holds the text of these sample records, if there is no doubt of it.

    If the records are examples, this sets `file.examples` and returns None.
    `names` are fields that the file is known to have, even if no sample does.
    """
    values: dict[str, list[Any]] = defaultdict(list, {name: [] for name in names})
    for record in samples:
        for path, value in leaves(record):
            values[path].append(value)
    if not values:
        return "text"
    name = display_name(file.path, file.member)
    by_normalized_name = {normalize(path): found for path, found in values.items()}
    examples = find_examples(by_normalized_name)
    if examples and "text" not in by_normalized_name:
        file.examples = examples
        return None
    is_strict = file.settings.refuses_doubt
    if is_strict and examples:
        raise UnclearTextError(
            f"{name}: the records are chats, pairs or prompts with answers, and have a field "
            "called text too. To train on all of that field, give --text-key text. To train on "
            "the answers:",
            add_flags=["--examples"],
        )
    if is_strict and (pair := find_questions_and_answers(values)):
        raise _questions_and_answers(name, values, *pair)
    candidates = text_candidates(values)
    with_prose = [path for path, found in values.items() if _holds_prose(found)]
    if len(candidates) != 1:
        raise (UnclearTextError if with_prose else CorpusmillError)(_not_obvious(name, values))
    key = candidates[0]
    left_out = [path for path in with_prose if path != key]
    # SQuAD's only string at the top is a title.
    is_unlikely = left_out and not has_usual_name(key) and key not in with_prose
    if is_unlikely or (is_strict and any(_is_rival(path, key, values) for path in left_out)):
        raise UnclearTextError(_not_obvious(name, values))
    file.text_field = TextField(key, tuple(values), file.path, file.member)
    if normalize(key) != "text":
        file.note(f"the text is taken from the field {key}")
    if left_out:
        others = first_few([path[:60] for path in left_out])
        file.note(f"the text in {others} is left out; --template combines several fields")
    return key


def _is_rival(path: str, key: str, values: Columns) -> bool:
    """Tell whether another field with prose may be wanted as well as the likeliest, or instead."""
    if not strings_in(values[key]):
        return True
    if any(map(_BESIDE_A_TEXT.fullmatch, words_of(path))):
        return False
    # Without a usual name, nothing but its length speaks for the likeliest.
    if not has_usual_name(key) and holds_sentences(values[path]):
        return True
    lengths = [len(text) for text in _strings_within(values[path]) if is_prose([text])]
    mean = sum(lengths) / len(values[path])
    return mean > max(_SHORTEST_RIVAL, _MUCH_LONGER * mean_length(values[key]))


def _strings_within(value: Any, depth: int = 8) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_within(item, depth - 1)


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


def _not_obvious(file: str, names: Iterable[str]) -> str:
    return (
        f"{file}: it is not obvious which field holds the text. The fields are "
        f"{first_few([name[:60] for name in names], 20)}. Name one with --text-key, "
        "or combine several with --template."
    )


def _questions_and_answers(
    file: str, values: Columns, questions: list[str], answers: list[str]
) -> UnclearTextError:
    """The flags are given only where there is no doubt of them."""
    message = _not_obvious(file, values)
    is_nested = any(isinstance(value, list | dict) for value in values[answers[0]])
    if len(questions) == len(answers) == 1 and not is_nested:
        return UnclearTextError(
            f"{message} These are questions and answers, so for a chat model:",
            add_flags=["--prompt-key", *questions, "--completion-key", *answers, *PLAIN_CHAT],
        )
    return UnclearTextError(message)


class TextFieldCheck:
    """Refuses files that have the same fields but whose text was found in different ones.

    Each reader goes by its own file alone. Whoever takes their records shows this what they found.
    """

    def __init__(self) -> None:
        self._first_keys: dict[frozenset[str], str] = {}

    def see(self, found: TextField) -> None:
        if self._first_keys.setdefault(frozenset(found.among), found.key) != found.key:
            raise UnclearTextError(
                _not_obvious(display_name(found.path, found.member), found.among)
            )
