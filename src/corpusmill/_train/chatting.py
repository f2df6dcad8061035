"""A model that was trained on chats is asked, and stops, as its template has it."""

import msgspec

from corpusmill._shape.chat import ChatTemplate
from corpusmill._shape.chat_templates import templates_in, token_names
from corpusmill._shape.context import Markers
from corpusmill._tokenize.tokenizer import Tokenizer, vocabulary
from corpusmill._train.run import RunState


def chat_of(record: RunState, tokenizer: Tokenizer) -> ChatTemplate | None:
    source = templates_in(tokenizer.config).get("default")
    if not (source and record.corpus and record.corpus.has_chats):
        return None
    markers = Markers(msgspec.json.decode(tokenizer.json)["added_tokens"])
    return ChatTemplate(source, token_names(tokenizer.config), markers)


def stops_of(chat: ChatTemplate, tokenizer: Tokenizer) -> list[int]:
    closer = vocabulary(msgspec.json.decode(tokenizer.json)).get(chat.closer or "")
    return list(dict.fromkeys(id for id in (closer, tokenizer.info.eos) if id is not None))
