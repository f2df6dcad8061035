"""Chats, prompts with completions, preference pairs and captions, each known by its fields."""

import os
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from corpusmill._base.errors import CorpusmillError
from corpusmill._encode.spans import CHAT, FRAME, VERBATIM, Document, Marked, Note, Span, Style
from corpusmill._read import fields
from corpusmill._read.layouts import IMAGES, LAYOUTS, Layout
from corpusmill._shape import records
from corpusmill._shape.chat_templates import templates_in, token_names
from corpusmill._shape.context import Context
from corpusmill._shape.images import Images, paths_in
from corpusmill._shape.messages import (
    Message,
    alpaca,
    invalid,
    messages_of,
    optional_text,
    unpacked,
)
from corpusmill._shape.records import BadRecordError
from corpusmill._shape.settings import ShapeSettings

if TYPE_CHECKING:
    from corpusmill._shape.chat import ChatTemplate


def layouts_for(settings: ShapeSettings) -> tuple[Layout, ...]:
    """The one that the options name, or else all the usual ones."""
    s = settings
    if s.chosen_key or s.rejected_key:
        return (Layout("pair", (s.chosen_key or "chosen", s.rejected_key or "rejected")),)
    if s.messages_key:
        return (Layout("chat", (s.messages_key,)),)
    if s.caption_key:
        return (Layout("caption", (s.caption_key,)),)
    named = Layout("completion", (s.prompt_key or "prompt", s.completion_key or "completion"))
    if s.completion_key or s.prompt_key:
        return (named,) if s.completion_key else (LAYOUTS[0], named)
    captions = (Layout("caption", (key,)) for key in ("caption", "text") if s.has_images)
    return (*LAYOUTS, *captions)


class Examples:
    def __init__(
        self,
        settings: ShapeSettings,
        context: Context,
        images: Images | None,
        clean: Callable[[str], str],
    ) -> None:
        self._settings, self._context, self._clean = settings, context, clean
        self._layouts, self._images = layouts_for(settings), images
        self._is_chat = settings.chat or bool(settings.chat_template)
        self._image_token = settings.image_token if settings.has_images else ""
        self._style = lru_cache(256)(self._style_of)

    def _style_of(self, name: str, by_default: bool) -> Style:
        train_on = self._settings.train_on
        return Style.of(name, fields.match(train_on, name) is not None if train_on else by_default)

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

    def document(self, record: Any) -> Document:
        layout, values = self._recognise(record)
        paths = self._paths(record)
        if layout.kind == "pair":
            if paths:
                raise BadRecordError(
                    "invalid-image", "a preference pair cannot have images. Leave them out"
                )
            return self._pair(record, layout.keys, values)
        if layout.kind == "caption":
            document = self._caption(layout.keys[0], values[0], len(paths))
        elif layout.kind == "chat":
            document = self._chat(record, self._messages(values[0], layout.keys[0]), None, paths)
        elif layout.kind == "alpaca":
            document = self._chat(record, alpaca(record, layout.keys[1], self._clean), None, paths)
        else:
            document = self._completion(record, layout.keys, values, paths)
        if self._images and paths and document.spans:
            spans = self._images.put_in(document.spans, self._image_token, len(paths))
            document.spans, document.note = spans, Note(images=paths)
        self._context.markers.tidy(document.spans)
        return document

    def _recognise(self, record: Any) -> tuple[Layout, list[Any]]:
        is_dict = isinstance(record, dict)
        for layout in self._layouts:
            if is_dict and all(record.get(key) is not None for key in layout.keys):
                return layout, [record[key] for key in layout.keys]
        for layout in self._layouts:
            values = [fields.lookup(record, key) for key in layout.keys]
            if all(value is not fields.MISSING for value in values):
                return layout, values
        if len(self._layouts) <= 2:
            for key in self._layouts[-1].keys:
                records.field(record, key)
        names = ", ".join(name[:60] for name, _ in list(fields.leaves(record, 0))[:20])
        raise BadRecordError(
            "missing-field",
            f"the record (with {names or 'no fields'}) is no chat, preference pair or prompt with "
            "a completion. Name its fields with --messages-key, or --prompt-key and "
            "--completion-key; plain text belongs in a corpus of its own",
        )

    def _paths(self, record: Any) -> list[str]:
        keys = (self._settings.image_key,) if self._settings.image_key else IMAGES
        if self._images is None:
            key = next(
                (key for key in IMAGES if isinstance(record, dict) and record.get(key)), None
            )
            if key:
                raise BadRecordError(
                    "invalid-image", f"the record has an image. Give --image-key {key} to use it"
                )
            return []
        found = ((key, fields.lookup(record, key)) for key in keys)
        paths = next(
            (paths_in(value, key) for key, value in found if value is not fields.MISSING), []
        )
        self._images.check(paths)
        return paths

    def _text(self, value: Any, key: str) -> str:
        return self._clean(records.as_text(value, key))

    def _messages(self, value: Any, key: str, role: str | None = None) -> list[Message]:
        """With `role`, a text is one message."""
        value = unpacked(value)
        if role and not isinstance(value, list | dict):
            return [{"role": role, "content": self._text(value, key)}]
        items = [value] if role and isinstance(value, dict) else value or []
        return messages_of(items, key, self._clean, self._image_token)

    def _with_images(self, text: str, count: int) -> str:
        return text if self._image_token in text else f"{self._image_token}\n" * count + text

    def _caption(self, key: str, value: Any, images: int) -> Marked:
        text = self._text(value, key)
        text = text if self._image_token in text else self._image_token * images + text
        return Marked([(text, self._style(key, True))] if text else [])

    def _completion(
        self, record: Any, keys: tuple[str, ...], values: list[Any], paths: list[str]
    ) -> Marked:
        if self._is_chat or any(isinstance(unpacked(value), list) for value in values):
            asked = self._messages(values[0], keys[0], "user")
            answer = self._messages(values[1], keys[1], "assistant")
            return self._chat(record, asked + answer, len(answer), paths)
        prompt, completion = map(self._text, values, keys)
        prompt = self._with_images(prompt, len(paths))
        return Marked(
            [(prompt, self._style(keys[0], False)), (completion, self._style(keys[1], True))]
        )

    def _chat(
        self, record: Any, messages: list[Message], answers: int | None, paths: list[str]
    ) -> Marked:
        """Only the last `answers` messages are trained on, if that is given."""
        if not any(message["content"] or len(message) > 2 for message in messages):
            return Marked([])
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
            first["content"] = self._with_images(first["content"], len(paths))
        first_answer = 0 if answers is None else len(messages) - answers
        styles = []
        for number, message in enumerate(messages):
            role = message["role"]
            style = self._style(role, role == "assistant" and number >= first_answer)
            # OpenAI's format rules a turn out with a weight of 0.
            is_silent = message.pop("weight", 1) == 0 or (
                len(message) == 2 and not message["content"]
            )
            styles.append(Style.of(role, False) if is_silent else style)
        templates = self._templates
        template = templates.get("tool_use" if extras else "default") or templates["default"]
        return Marked(template.spans(messages, styles, extras), VERBATIM | CHAT)

    def _pair(self, record: Any, keys: tuple[str, ...], values: list[Any]) -> Marked:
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
        if not all(values):
            raise BadRecordError("invalid-pair", f"{' or '.join(keys)} is empty. Mend the record")
        if self._is_chat or any(isinstance(unpacked(v), list | dict) for v in (prompt, *values)):
            asked_in = self._messages(prompt, prompt_key, "user") if prompt else []
            sides = self._chat_sides(record, asked_in, keys, values)
        else:
            sides = self._text_sides(self._text(prompt, prompt_key), keys, values)
        spans = [
            (span, style._replace(sequence=number))
            for number, side in enumerate(sides)
            for span, style in self._context.markers.tidy(side.spans)
        ]
        return Marked(spans, VERBATIM | sides[0].flags)

    def _chat_sides(
        self, record: Any, prompt: list[Message], keys: tuple[str, ...], values: list[Any]
    ) -> list[Marked]:
        sides = [self._messages(v, key, "assistant") for v, key in zip(values, keys, strict=True)]
        if any(message["role"] == "user" for message in sides[0][:-1]):
            prompt = []  # the answers repeat it
        shared, most = 0, min(map(len, sides)) - 1
        while shared < most and sides[0][shared] == sides[1][shared]:
            shared += 1
        if not prompt and not shared:
            raise invalid(f"{' and '.join(keys)} have no prompt, and start differently")
        chats = ([*map(dict, prompt), *side] for side in sides)
        return [self._chat(record, chat, len(chat) - len(prompt) - shared, []) for chat in chats]

    def _text_sides(self, prompt: str, keys: tuple[str, ...], values: list[Any]) -> list[Marked]:
        answers = list(map(self._text, values, keys))
        if not prompt:  # it is what both begin with, up to the last whole word
            shared = os.path.commonprefix(answers)
            prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)] or shared
            answers = [answer[len(prompt) :] for answer in answers]
        if not prompt:
            raise BadRecordError(
                "invalid-pair", "the pair has no prompt. Name it with --prompt-key"
            )
        asked = prompt, Style.of("prompt", False)
        return [
            self._framed([asked, (a, Style.of(key, True))])
            for a, key in zip(answers, keys, strict=True)
        ]

    def _framed(self, spans: list[Span]) -> Marked:
        """Rows frame a document's two ends only, and a pair has four."""
        if (tokenizer := self._context.tokenizer) is None:
            return Marked(spans)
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
        return Marked(
            [(head, FRAME), (prompt, asked), (answer, answered), (tail, answered._replace(flags=0))]
        )
