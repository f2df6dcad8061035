"""Which records give other documents than they did in an earlier release of format 1.

A chunk's key covers its records, and not the code that shapes them. So a chunk that may hold such a
record gets another key and is made again, and every other chunk keeps the key that it had. The test
is on the records' bytes, and errs on the side of making a chunk again.
"""

import re
from typing import Any

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._shape.chat_templates import templates_in, token_names
from corpusmill._shape.context import Markers
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tokenize.tokenizer import Tokenizer

# A quote is escaped where messages are JSON within a CSV's cell.
_CORRECTED = (
    rb'"(?:tool_calls|tools|function_call|reasoning(?:_content)?|thinking|loss_weight)\\?"',
    rb"</think>",
    rb'"type\\?":\s*+\\?"text\\?"',
    rb'"label":\s*+(?:false|"[Ff](?:alse|ALSE)")',
    rb"\[\{'",
)
_END_OF_THOUGHT = rb"/think(?:>|\\u003[eE])"
_ANY_CHAT = rb'"(?:role|from|speaker|instruction)\\?"'

# If a pattern finds a record of a chunk, the chunk's key is hashed once more, with that word.
Corrections = dict[str, re.Pattern[bytes]]
SECOND = "corrected again"


class _Added(msgspec.Struct):
    """The one part of a tokenizer.json that is needed. The vocabulary is passed over quickly."""

    added_tokens: list[dict[str, Any]]


def corrected_records(settings: ShapeSettings, tokenizer: Tokenizer) -> Corrections:
    """Return the patterns that find such records, for each revision that corrected any."""
    if not (settings.hook or settings.has_examples):
        return {}
    first: list[bytes] = list(_CORRECTED)
    second: list[bytes] = []
    if source := templates_in(tokenizer.config).get("default"):
        from corpusmill._shape.chat import ChatTemplate

        markers = Markers(msgspec.json.decode(tokenizer.json, type=_Added).added_tokens)
        try:
            template = ChatTemplate(source, token_names(tokenizer.config), markers)
        except CorpusmillError:  # It does not compile, which matters only if there is a chat.
            template = None
        makes_chats = settings.hook or settings.chat or settings.chat_template
        chats = b"." if makes_chats else _ANY_CHAT
        if template and template.writes_around_answers():
            first.append(chats)
        if template and template.has_space_before_eos():
            second.append(chats)
        if "</think>" in source:
            second.append(b"." if settings.hook else _END_OF_THOUGHT)
    by_word = {"corrected": first, SECOND: second}
    return {word: re.compile(b"|".join(found)) for word, found in by_word.items() if found}
