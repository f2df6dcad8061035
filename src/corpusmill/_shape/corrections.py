"""Which records give other documents than they did in format 1's first release.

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
_ANY_CHAT = rb'"(?:role|from|speaker|instruction)\\?"'


class _Added(msgspec.Struct):
    """The one part of a tokenizer.json that is needed. The vocabulary is passed over quickly."""

    added_tokens: list[dict[str, Any]]


def corrected_records(settings: ShapeSettings, tokenizer: Tokenizer) -> re.Pattern[bytes] | None:
    """Return a pattern that finds such records, or None if this shape has no corrections."""
    if not (settings.hook or settings.has_examples):
        return None
    patterns = list(_CORRECTED)
    if source := templates_in(tokenizer.config).get("default"):
        from corpusmill._shape.chat import ChatTemplate

        markers = Markers(msgspec.json.decode(tokenizer.json, type=_Added).added_tokens)
        try:
            template = ChatTemplate(source, token_names(tokenizer.config), markers)
        except CorpusmillError:  # It does not compile, which matters only if there is a chat.
            template = None
        if template and template.writes_around_answers():
            makes_chats = settings.hook or settings.chat or settings.chat_template
            patterns.append(b"." if makes_chats else _ANY_CHAT)
    return re.compile(b"|".join(patterns))
