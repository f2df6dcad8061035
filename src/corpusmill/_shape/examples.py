"""Chats, prompts with completions, preference pairs and captions, each known by its fields."""

from collections.abc import Callable
from typing import Any

from corpusmill._read import fields
from corpusmill._read.examples import IMAGES, LAYOUTS, ExampleLayout
from corpusmill._shape import records
from corpusmill._shape.context import ShapeContext
from corpusmill._shape.conversations import Conversations
from corpusmill._shape.images import Images, paths_in
from corpusmill._shape.messages import (
    alpaca,
    images_among,
    unpacked,
)
from corpusmill._shape.pairs import Pairs
from corpusmill._shape.records import BadRecordError
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tokenize.spans import CHAT, Document, MarkedDocument, Note

UNUSED_SYSTEM = "unused-system"


def layouts_for(settings: ShapeSettings) -> tuple[ExampleLayout, ...]:
    """The one that the options name, or else all the usual ones."""
    s = settings
    if s.chosen_key or s.rejected_key:
        return (ExampleLayout("pair", (s.chosen_key or "chosen", s.rejected_key or "rejected")),)
    if s.messages_key:
        return (ExampleLayout("chat", (s.messages_key,)),)
    if s.caption_key:
        return (ExampleLayout("caption", (s.caption_key,)),)
    if s.completion_key or s.prompt_key:
        answers = (s.completion_key,) if s.completion_key else ("response", "completion")
        named = (ExampleLayout("completion", (s.prompt_key or "prompt", key)) for key in answers)
        return (*LAYOUTS[: not s.completion_key], *named)
    captions = (ExampleLayout("caption", (key,)) for key in ("caption", "text") if s.has_images)
    return (*LAYOUTS, *captions)


class Examples:
    def __init__(
        self,
        settings: ShapeSettings,
        context: ShapeContext,
        images: Images | None,
        clean: Callable[[str], str],
    ) -> None:
        self._settings, self._context, self._clean = settings, context, clean
        self._layouts, self._images = layouts_for(settings), images
        self._talk = Conversations(settings, context, clean)
        self._pairs = Pairs(settings, context, self._talk)

    def document(self, record: Any) -> Document:
        if isinstance(record, list) and all(isinstance(item, dict) for item in record):
            record = {"messages": record}
        layout, values = self._recognise(record)
        paths = self._paths(record, values[0])
        if layout.kind == "pair":
            if paths:
                raise BadRecordError(
                    "invalid-image", "a preference pair cannot have images. Leave them out"
                )
            return self._noting_system(record, self._pairs.document(record, layout.keys, values))
        if layout.kind == "caption":
            document = self._caption(layout.keys[0], values[0], len(paths))
        elif layout.kind == "chat":
            document = self._talk.chat(
                record, self._talk.messages(values[0], layout.keys[0]), None, paths
            )
        elif layout.kind == "alpaca":
            document = self._talk.chat(
                record, alpaca(record, layout.keys[1], self._clean), None, paths
            )
        else:
            document = self._completion(record, layout.keys, values, paths)
        if self._images and paths and document.spans:
            spans = self._images.put_in(document.spans, self._settings.image_token, len(paths))
            document.spans, document.note = spans, Note(images=paths)
        self._context.markers.tidy(document.spans)
        return self._noting_system(record, document)

    def _noting_system(self, record: Any, document: MarkedDocument) -> MarkedDocument:
        if not document.flags & CHAT and isinstance(record, dict) and record.get("system"):
            document.notices += (UNUSED_SYSTEM,)
        return document

    def _recognise(self, record: Any) -> tuple[ExampleLayout, list[Any]]:
        is_dict = isinstance(record, dict)
        for layout in self._layouts:
            if is_dict and None not in map(record.get, layout.keys):
                return layout, [record[key] for key in layout.keys]
        for layout in self._layouts:
            values = [fields.lookup(record, key) for key in layout.keys]
            if all(value is not fields.MISSING for value in values):
                return layout, values
        if len(self._layouts) <= 3:
            for key in self._layouts[-1].keys:
                records.field(record, key)
        names = ", ".join(name[:60] for name, _ in list(fields.leaves(record, 0))[:20])
        raise BadRecordError(
            "missing-field",
            f"the record (with {names or 'no fields'}) is no chat, preference pair or prompt with "
            "a completion. Name its fields with --messages-key, or --prompt-key and "
            "--completion-key; plain text belongs in a corpus of its own",
        )

    def _paths(self, record: Any, messages: Any) -> list[str]:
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
        paths = paths or paths_in(images_among(messages), "content")
        self._images.check(paths)
        return paths

    def _caption(self, key: str, value: Any, images: int) -> MarkedDocument:
        text = self._talk.text(value, key)
        text = (
            text
            if self._settings.image_token in text
            else self._settings.image_token * images + text
        )
        return MarkedDocument([(text, self._talk.style(key, True))] if text else [])

    def _completion(
        self, record: Any, keys: tuple[str, ...], values: list[Any], paths: list[str]
    ) -> MarkedDocument:
        if self._talk.is_asked_for or any(isinstance(unpacked(value), list) for value in values):
            asked = self._talk.messages(values[0], keys[0], "user")
            answer = self._talk.messages(values[1], keys[1], "assistant")
            return self._talk.chat(record, asked + answer, len(answer), paths)
        prompt, completion = map(self._talk.text, values, keys)
        prompt = self._talk.with_images(prompt, len(paths))
        return MarkedDocument(
            [
                (prompt, self._talk.style(keys[0], False)),
                (completion, self._talk.style(keys[1], True)),
            ]
        )
