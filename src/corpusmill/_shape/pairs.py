"""Preference pairs, of texts or of chats."""

import os
from typing import Any

import numpy as np

from corpusmill._read import fields
from corpusmill._shape import records
from corpusmill._shape.context import ShapeContext
from corpusmill._shape.conversations import Conversations
from corpusmill._shape.messages import (
    Message,
    invalid,
    optional_text,
    unpacked,
)
from corpusmill._shape.records import BadRecordError
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tokenize.spans import FRAME, VERBATIM, MarkedDocument, Span, SpanStyle

SAME_ANSWERS = "same-answers"


class Pairs:
    def __init__(self, settings: ShapeSettings, context: ShapeContext, talk: Conversations) -> None:
        self._settings, self._context, self._talk = settings, context, talk

    def document(self, record: Any, keys: tuple[str, ...], values: list[Any]) -> MarkedDocument:
        """Both sequences whole, each with its own copy of the prompt."""
        prompt_key = self._settings.prompt_key or "prompt"
        prompt = fields.lookup(record, prompt_key)
        if prompt is fields.MISSING and self._settings.prompt_key:
            records.field(record, prompt_key)
        elif prompt is fields.MISSING:
            asked = (
                optional_text(record, "question", "instruction"),
                optional_text(record, "input"),
            )
            prompt = fields.lookup(record, "conversations")
            prompt = "\n\n".join(filter(None, asked)) if prompt is fields.MISSING else prompt
        if any(value in (None, "", []) for value in values):
            raise BadRecordError("invalid-pair", f"{' or '.join(keys)} is empty. Mend the record")
        if self._talk.is_asked_for or any(
            isinstance(unpacked(v), list | dict) for v in (prompt, *values)
        ):
            asked_in = self._talk.messages(prompt, prompt_key, "user") if prompt else []
            sides = self._chat_sides(record, asked_in, keys, values)
        else:
            sides = self._text_sides(self._talk.text(prompt, prompt_key), keys, values)
        spans = [
            (span, style._replace(sequence=number))
            for number, side in enumerate(sides)
            for span, style in self._context.markers.tidy(side.spans)
        ]
        notices = {*sides[0].notices, *sides[1].notices, *[SAME_ANSWERS] * (values[0] == values[1])}
        return MarkedDocument(spans, VERBATIM | sides[0].flags, notices=tuple(notices))

    def _chat_sides(
        self, record: Any, prompt: list[Message], keys: tuple[str, ...], values: list[Any]
    ) -> list[MarkedDocument]:
        sides = [
            self._talk.messages(v, key, "assistant") for v, key in zip(values, keys, strict=True)
        ]
        if all(message in sides[0][:-1] for message in prompt):
            prompt = []  # the answers repeat it
        shared, most = 0, min(map(len, sides)) - 1
        while shared < most and sides[0][shared] == sides[1][shared]:
            shared += 1
        if not prompt and not shared:
            raise invalid(f"{' and '.join(keys)} have no prompt, and start differently")
        chats = ([*map(dict, prompt), *side] for side in sides)
        return [
            self._talk.chat(record, chat, len(chat) - len(prompt) - shared, []) for chat in chats
        ]

    def _text_sides(
        self, prompt: str, keys: tuple[str, ...], values: list[Any]
    ) -> list[MarkedDocument]:
        answers = list(map(self._talk.text, values, keys))
        if not prompt:  # it is what both begin with, up to the last whole word
            shared = os.path.commonprefix(answers)
            prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)] or shared
            answers = [answer[len(prompt) :] for answer in answers]
        if not prompt:
            raise BadRecordError(
                "invalid-pair", "the pair has no prompt. Name it with --prompt-key"
            )
        asked = prompt, SpanStyle.of("prompt", False)
        return [
            self._framed([asked, (a, SpanStyle.of(key, True))])
            for a, key in zip(answers, keys, strict=True)
        ]

    def _framed(self, spans: list[Span]) -> MarkedDocument:
        """Rows frame a document's two ends only, and a pair has four."""
        if (tokenizer := self._context.tokenizer) is None:
            return MarkedDocument(spans)
        if tokenizer.eos is None:
            raise tokenizer.lacks_eos()
        (prompt, asked), (answer, answered) = spans
        assert isinstance(prompt, str)
        assert isinstance(answer, str)
        if self._context.parse_special:
            names = {int(ids[0]): name for name, ids in self._context.markers.ids.items()}
            prompt = prompt.removeprefix("".join(names.get(id, "") for id in tokenizer.prefix))
            answer = answer.removesuffix(names.get(tokenizer.eos, ""))
        head, tail = (np.array(ids, np.uint32) for ids in (tokenizer.prefix, [tokenizer.eos]))
        return MarkedDocument(
            [(head, FRAME), (prompt, asked), (answer, answered), (tail, answered._replace(flags=0))]
        )
