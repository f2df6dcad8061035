"""A record's texts and messages, and those as a chat with its answers marked."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from corpusmill._base.errors import CorpusmillError
from corpusmill._read import fields
from corpusmill._shape import records
from corpusmill._shape.chat_templates import templates_in, token_names
from corpusmill._shape.context import ShapeContext
from corpusmill._shape.messages import (
    KNOWN_ROLES,
    Message,
    messages_of,
    optional_text,
    unpacked,
)
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tokenize.spans import CHAT, VERBATIM, MarkedDocument, SpanStyle

if TYPE_CHECKING:
    from corpusmill._shape.chat import ChatTemplate


UNRENDERED, UNKNOWN_ROLE = "not-in-template", "unknown-role"


class Conversations:
    def __init__(
        self, settings: ShapeSettings, context: ShapeContext, clean: Callable[[str], str]
    ) -> None:
        self._settings, self._context, self._clean = settings, context, clean
        self.is_asked_for = settings.chat or bool(settings.chat_template)  # also for plain texts
        self._image_token = settings.image_token if settings.has_images else ""
        self.style = lru_cache(256)(self._style_of)

    def _style_of(self, name: str, by_default: bool) -> SpanStyle:
        train_on = self._settings.train_on
        return SpanStyle.of(
            name, fields.match(train_on, name) is not None if train_on else by_default
        )

    @cached_property
    def _templates(self) -> dict[str, "ChatTemplate"]:
        from corpusmill._shape.chat import ChatTemplate

        context = self._context
        if "default" not in (sources := templates_in(context.config)):
            raise CorpusmillError(
                "The records are chats, and the tokenizer has no chat template. "
                "Give one with --chat-template: chatml, plain, or a Jinja file."
            )
        names = token_names(context.config)
        return {
            name: ChatTemplate(sources[name], names, context.markers)
            for name in sources.keys() & {"default", "tool_use"}
        }

    def text(self, value: Any, key: str) -> str:
        return self._clean(records.as_text(value, key))

    def messages(self, value: Any, key: str, role: str | None = None) -> list[Message]:
        """With `role`, a text is one message."""
        value = unpacked(value)
        if role and not isinstance(value, list | dict):
            return [{"role": role, "content": self.text(value, key)}]
        items = [value] if role and isinstance(value, dict) else value or []
        return messages_of(items, key, self._clean, self._image_token)

    def with_images(self, text: str, count: int) -> str:
        return text if self._image_token in text else f"{self._image_token}\n" * count + text

    def chat(
        self, record: Any, messages: list[Message], answers: int | None, paths: list[str]
    ) -> MarkedDocument:
        """Only the last `answers` messages are trained on, if that is given."""
        if not any(message["content"] or len(message) > 2 for message in messages):
            return MarkedDocument([])
        extras = {}
        if isinstance(record, dict) and len(record) > 1:
            if messages[0]["role"] != "system" and (system := optional_text(record, "system")):
                messages = [{"role": "system", "content": self._clean(system)}, *messages]
            if tools := record.get("tools"):
                is_text = isinstance(tools, str)
                extras["tools"] = (
                    records.parse(tools.encode(errors="replace")) if is_text else tools
                )
        if paths and not any(self._image_token in message["content"] for message in messages):
            first = next(
                (message for message in messages if message["role"] == "user"), messages[0]
            )
            first["content"] = self.with_images(first["content"], len(paths))
        templates = self._templates
        template = templates.get("tool_use" if extras else "default") or templates["default"]
        first_answer = 0 if answers is None else len(messages) - answers
        styles, notices = [], [UNRENDERED] * bool(extras and "tools" not in template.words)
        for number, message in enumerate(messages):
            role, is_said = message["role"], bool(message["content"])
            style = self.style(role, role == "assistant" and number >= first_answer)
            if len(message) > 2:
                calls = {key for key in ("tool_calls", "function_call") if message.get(key)}
                notices += [UNRENDERED] * bool(calls - template.words)
                # OpenAI's format rules a turn out with a weight of 0.
                is_said = message.pop("weight", 1) != 0 and (
                    is_said or bool(calls & template.words)
                )
            if role not in KNOWN_ROLES and not self._settings.train_on:
                notices.append(UNKNOWN_ROLE)
            styles.append(style if is_said else SpanStyle.of(role, False))
        spans, shown = template.spans(messages, styles, extras)
        notices += [UNRENDERED] * (shown < len(messages))
        return MarkedDocument(spans, VERBATIM | CHAT, None, tuple(set(notices)))
