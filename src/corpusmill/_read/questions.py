"""Recognising a table of questions and answers, by its columns' names or by its question marks."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from corpusmill._read.fields import is_prose, normalize

Columns = Mapping[str, list[Any]]  # It has a few values of each field, by its dotted path.

# Each of these matches one word of a name, in English, Turkish and a few other languages.
_QUESTION = re.compile(r"questions?|sorus?u?|sorulari?|sual|fragen?|preguntas?|domanda|вопрос")
_ANSWER = re.compile(
    r"answers?|responses?|repl(y|ies)|ceva(p|bi|plari?)|yanit(i|lari?)?"
    r"|antwort(en)?|respuestas?|r[eé]ponses?|risposta|ответ"
)
# These have other senses too, so they count only together.
_PROMPT = re.compile(
    r"prompts?|quer(y|ies)|inquiry|instructions?|inputs?|problems?|user|human"
    r"|istem|talimat|girdi|sorun|kullanici"
)
_COMPLETION = re.compile(
    r"completions?|outputs?|solutions?|targets?|assistant|bot|[cç]ikti|[cç][oö]z[uü]m[uü]?|asistan"
)
# A field such as `question_id` says something about a question, and holds none.
_ABOUT = re.compile(
    r"id|ids|no|number|count|date|time|type|score|status|url|link|author|name|category|language"
    r"|tarihi?|t[uü]r[uü]|tipi|sayisi|numarasi|kategorisi"
)


def words_of(name: str) -> list[str]:
    """Split `questionText`, `Soru Metni` or `faq.answer_1` into normalized words."""
    return re.findall(r"[^\W\d_]+", normalize(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def strings_in(values: list[Any]) -> list[str]:
    return [value for value in values if isinstance(value, str) and value.strip()]


def mean_length(values: list[Any]) -> float:
    return sum(map(len, strings_in(values))) / max(len(values), 1)


def holds_sentences(values: list[Any]) -> bool:
    """Tell whether these are texts, and not labels, dates or names that happen to have spaces."""
    strings = strings_in(values)
    starts = (text[:1000] for text in strings)  # Counting in whole books would delay every start.
    with_words = [text for text in starts if sum(map(str.isdigit, text)) * 5 < len(text)]
    is_long = sum(len(text) > 40 or len(text.split()) >= 4 for text in with_words) * 2
    return is_prose(strings) and is_long > len(strings) and len(set(strings)) * 2 > len(strings)


def _is_called(name: str, *patterns: re.Pattern[str]) -> bool:
    words = words_of(name)
    has_word = any(pattern.fullmatch(word) for pattern in patterns for word in words)
    return has_word and not any(map(_ABOUT.fullmatch, words))


def may_name_a_part(name: str) -> bool:
    """Tell whether a field of this name may hold a question or an answer."""
    return normalize(name) == "q" or _is_called(name, _QUESTION, _ANSWER, _PROMPT, _COMPLETION)


def are_questions(texts: Collection[str]) -> bool:
    return sum(text.rstrip().endswith(("?", "？", "؟")) for text in texts) * 2 > len(texts)


def _asks(name: str, values: list[Any]) -> bool:
    strings = strings_in(values)
    if normalize(name) == "q" or _is_called(name, _QUESTION):
        return any(not text.strip().isdecimal() for text in strings)
    return are_questions(strings)


def find_questions_and_answers(columns: Columns) -> tuple[list[str], list[str]] | None:
    """Return the fields that may hold the question and the answer, if the table has both."""
    filled = [name for name in columns if any(x not in (None, "", []) for x in columns[name])]
    filled.sort(key=lambda name: -mean_length(columns[name]))
    prose = [name for name in filled if is_prose(strings_in(columns[name]))]
    sentences = [name for name in prose if holds_sentences(columns[name])]
    questions = [name for name in filled if _asks(name, columns[name])]
    prompts = [name for name in prose if _is_called(name, _PROMPT)]
    answers = [name for name in filled if _is_called(name, _ANSWER)]
    completions = [x for x in filled if _is_called(x, _COMPLETION) or normalize(x) == "a"]
    for asking, answering in (
        (questions, answers),
        (questions, completions),
        (questions, prose if set(sentences) - set(questions) else []),
        (prompts, answers),
        (prompts, [name for name in completions if name in sentences]),
        ([x for x in sentences if x not in answers], [x for x in answers if x in sentences]),
    ):
        others = [name for name in answering if name not in asking]
        if asking and others:
            return asking, others
    return None
