"""Examples for fine-tuning: chats, prompts with completions, preference pairs and captions.

A record's field names tell which of these it is. `_read.examples` lists the usual names.

Alpaca's question is the instruction, a blank line and the input. A pair without a prompt has what
both sides begin with as one, and its loss is on the last answer. OpenAI's pairs have theirs in
`input.messages` and `input.tools`. A `context` beside a prompt is counted but not used.
"""

import os
from typing import Any

import numpy as np

from corpusmill._read import fields, records
from corpusmill._read.examples import IMAGES, LAYOUTS, ExampleLayout
from corpusmill._read.records import BadRecordError, LeftOutError
from corpusmill._shape.chat_templates import Message
from corpusmill._shape.cleaning import Clean
from corpusmill._shape.context import ShapeContext
from corpusmill._shape.conversations import (
    Conversations,
    images_in,
    invalid_chat,
    parse_if_messages,
)
from corpusmill._shape.images import Images, paths_in
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tokenize.spans import (
    CHAT,
    FRAME,
    VERBATIM,
    Document,
    MarkedDocument,
    Note,
    SpanStyle,
)

UNUSED_SYSTEM = "unused-system"  # This notice counts records with a system prompt but no chat.
UNUSED_CONTEXT = "unused-context"  # This one counts prompts whose context lies in another field.
SAME_ANSWERS = "same-answers"  # This one counts preference pairs whose two answers are equal.


def _named_layouts(settings: ShapeSettings) -> list[ExampleLayout]:
    """Return the layouts that options such as --messages-key name, if any is given."""
    if settings.chosen_key or settings.rejected_key:
        keys = settings.chosen_key or "chosen", settings.rejected_key or "rejected"
        return [ExampleLayout("pair", keys)]
    if settings.messages_key:
        return [ExampleLayout("chat", (settings.messages_key,))]
    if settings.caption_key:
        return [ExampleLayout("caption", (settings.caption_key,))]
    if settings.completion_key:
        keys = settings.prompt_key or "prompt", settings.completion_key
        return [ExampleLayout("completion", keys)]
    if settings.prompt_key:
        return [
            ExampleLayout("pair", ("chosen", "rejected")),
            ExampleLayout("completion", (settings.prompt_key, "response")),
            ExampleLayout("completion", (settings.prompt_key, "completion")),
        ]
    return []


def _usual_layouts(settings: ShapeSettings) -> list[ExampleLayout]:
    layouts = list(LAYOUTS)
    if settings.has_images:
        layouts += [ExampleLayout("caption", ("caption",)), ExampleLayout("caption", ("text",))]
    return layouts


def layouts_of(settings: ShapeSettings) -> list[ExampleLayout]:
    """Return the layouts that a record may have."""
    return _named_layouts(settings) or _usual_layouts(settings)


def _has_unused_context(record: Any, used_keys: list[str | None]) -> bool:
    """Alpaca's layout joins its context to the instruction, but a prompt is taken as it stands."""
    context = fields.lookup(record, "context")
    is_used = any(key and fields.normalize(key).partition(".")[0] == "context" for key in used_keys)
    return context is not fields.MISSING and bool(context) and not is_used


def _is_labelled_false(record: Any) -> bool:
    label = record.get("label") if isinstance(record, dict) else None
    return label is False or label in ("false", "False", "FALSE")


class Examples:
    """Recognises each record's layout, and makes it a document with the loss on the answer."""

    def __init__(
        self, settings: ShapeSettings, context: ShapeContext, images: Images | None, clean: Clean
    ) -> None:
        self._settings, self._context, self._images = settings, context, images
        self._has_named_layouts = bool(_named_layouts(settings))
        self._layouts = layouts_of(settings)
        self._conversations = Conversations(settings, context, clean)
        self._pairs = _Pairs(settings, context, self._conversations)

    def document(self, record: Any) -> Document:
        if isinstance(record, list) and all(isinstance(item, dict) for item in record):
            record = {"messages": record}
        layout, values = self._recognise(record)
        if layout.kind != "pair" and _is_labelled_false(record):
            raise LeftOutError("labelled-false", "its label marks an answer to avoid, as in KTO")
        paths = self._image_paths(record, values[0])
        if layout.kind == "pair":
            if paths:
                raise BadRecordError(
                    "invalid-image", "a preference pair cannot have images. Leave them out"
                )
            document = self._pairs.document(record, layout.keys, values)
        else:
            document = self._single_sequence(record, layout, values, len(paths))
            if self._images and paths and document.spans:
                token = self._settings.image_token
                document.spans = self._images.insert(document.spans, token, len(paths))
                document.note = Note(images=paths)
            self._context.markers.strip_spaces(document.spans)
        if not document.flags & CHAT and isinstance(record, dict) and record.get("system"):
            document.notices += (UNUSED_SYSTEM,)
        used_keys = [*layout.keys, self._settings.prompt_key]
        if layout.kind in ("completion", "pair") and _has_unused_context(record, used_keys):
            document.notices += (UNUSED_CONTEXT,)
        return document

    def _recognise(self, record: Any) -> tuple[ExampleLayout, list[Any]]:
        """Return the first layout that the record fits, and the values of that layout's fields."""
        if isinstance(record, dict):
            for layout in self._layouts:
                if None not in map(record.get, layout.keys):
                    return layout, [record[key] for key in layout.keys]
        # This lookup is slower, but also accepts nulls, dotted paths and other spellings.
        for layout in self._layouts:
            values = [fields.lookup(record, key) for key in layout.keys]
            if all(value is not fields.MISSING for value in values):
                return layout, values
        if self._has_named_layouts:
            for key in self._layouts[-1].keys:
                records.field(record, key)  # This raises an error that names the missing field.
        names = ", ".join(name[:60] for name, _ in list(fields.leaves(record, 0))[:20])
        raise BadRecordError(
            "missing-field",
            f"the record (with {names or 'no fields'}) is no chat, preference pair or prompt with "
            "a completion. Name its fields with --messages-key, or --prompt-key and "
            "--completion-key; plain text belongs in a corpus of its own",
        )

    def _image_paths(self, record: Any, messages: Any) -> list[str]:
        """Return the paths of a record's images, from its image field or else from its messages."""
        if self._images is None:
            for key in IMAGES:
                if isinstance(record, dict) and record.get(key):
                    raise BadRecordError(
                        "invalid-image",
                        f"the record has an image. Give --image-key {key} to use it",
                    )
            return []
        keys = (self._settings.image_key,) if self._settings.image_key else IMAGES
        paths = []
        for key in keys:
            value = fields.lookup(record, key)
            if value is not fields.MISSING:
                paths = paths_in(value, key)
                break
        paths = paths or paths_in(images_in(messages), "content")
        self._images.check(paths)
        return paths

    def _single_sequence(
        self, record: Any, layout: ExampleLayout, values: list[Any], images: int
    ) -> MarkedDocument:
        """Make the document for any layout but a pair. Its images are still tokens in its text."""
        if layout.kind == "caption":
            return self._caption(layout.keys[0], values[0], images)
        if layout.kind == "completion":
            return self._completion(record, layout.keys, values, images)
        if layout.kind == "alpaca":
            messages = self._conversations.alpaca_messages(record, layout.keys[1])
        else:
            messages = self._conversations.messages(values[0], layout.keys[0])
        return self._conversations.document(record, messages, images=images)

    def _caption(self, key: str, value: Any, images: int) -> MarkedDocument:
        text = self._conversations.text(value, key)
        if self._settings.image_token not in text:
            text = self._settings.image_token * images + text
        return MarkedDocument([(text, self._conversations.style(key, True))] if text else [])

    def _completion(
        self, record: Any, keys: tuple[str, ...], values: list[Any], images: int
    ) -> MarkedDocument:
        conversations = self._conversations
        prompt_key, completion_key = keys
        if conversations.always_chat or any(isinstance(parse_if_messages(v), list) for v in values):
            question = conversations.messages(values[0], prompt_key, "user")
            answer = conversations.messages(values[1], completion_key, "assistant")
            return conversations.document(record, question + answer, len(answer), images)
        prompt, completion = map(conversations.text, values, keys)
        prompt = conversations.with_image_tokens(prompt, images)
        return MarkedDocument(
            [
                (prompt, conversations.style(prompt_key, False)),
                (completion, conversations.style(completion_key, True)),
            ]
        )


class _Pairs:
    """Makes a preference pair one document of two sequences, the chosen and then the rejected.

    Each sequence is whole, with its own copy of the prompt.
    """

    def __init__(
        self, settings: ShapeSettings, context: ShapeContext, conversations: Conversations
    ) -> None:
        self._settings, self._context, self._conversations = settings, context, conversations

    def document(self, record: Any, keys: tuple[str, ...], values: list[Any]) -> MarkedDocument:
        """`keys` and `values` are those of the chosen and the rejected answer."""
        conversations = self._conversations
        prompt_key = self._settings.prompt_key or "prompt"
        request = record.get("input") if isinstance(record, dict) else None
        if isinstance(request, dict) and "messages" in request:  # OpenAI has the tools there too.
            record = {"prompt": request["messages"], "tools": request.get("tools")} | record
        prompt = self._find_prompt(record)
        if any(value in (None, "", []) for value in values):
            raise BadRecordError("invalid-pair", f"{' or '.join(keys)} is empty. Mend the record")
        if conversations.always_chat or any(
            isinstance(parse_if_messages(value), list | dict) for value in (prompt, *values)
        ):
            messages = conversations.messages(prompt, prompt_key, "user") if prompt else []
            chosen, rejected = self._as_chats(record, messages, keys, values)
        else:
            chosen, rejected = self._as_texts(conversations.text(prompt, prompt_key), keys, values)
        spans = [
            (content, style._replace(sequence=sequence))
            for sequence, document in enumerate((chosen, rejected))
            for content, style in self._context.markers.strip_spaces(document.spans)
        ]
        notices = {*chosen.notices, *rejected.notices}
        if values[0] == values[1]:
            notices.add(SAME_ANSWERS)
        return MarkedDocument(spans, VERBATIM | chosen.flags, notices=tuple(notices))

    def _find_prompt(self, record: Any) -> Any:
        """Return the prompt as a text or as messages. It is empty if only the answers hold it."""
        if self._settings.prompt_key:
            return records.field(record, self._settings.prompt_key)
        prompt = fields.lookup(record, "prompt")
        if prompt is not fields.MISSING:
            return prompt
        question = records.optional_text(record, "question", "instruction")
        input_text = records.optional_text(record, "input")
        messages = fields.lookup(record, "conversations")
        if messages is not fields.MISSING:
            return messages
        return "\n\n".join(filter(None, (question, input_text)))

    def _as_chats(
        self, record: Any, prompt: list[Message], keys: tuple[str, ...], values: list[Any]
    ) -> list[MarkedDocument]:
        """Render both sides as chats. Messages with which both sides start count as prompt."""
        chosen, rejected = (
            self._conversations.messages(value, key, "assistant")
            for value, key in zip(values, keys, strict=True)
        )
        if all(message in chosen[:-1] for message in prompt):
            prompt = []  # The sides repeat the prompt, which must not come twice.
        shared, max_shared = 0, min(len(chosen), len(rejected)) - 1
        while shared < max_shared and chosen[shared] == rejected[shared]:
            shared += 1
        if not prompt and not shared:
            raise invalid_chat(f"{' and '.join(keys)} have no prompt, and start differently")
        # Making a document may change its messages, so each side gets copies of the prompt's.
        return [
            self._conversations.document(record, [*map(dict, prompt), *side], len(side) - shared)
            for side in (chosen, rejected)
        ]

    def _as_texts(
        self, prompt: str, keys: tuple[str, ...], values: list[Any]
    ) -> list[MarkedDocument]:
        answers = list(map(self._conversations.text, values, keys))
        if not prompt:  # Take what both answers start with, up to its last whole word.
            shared = os.path.commonprefix(answers)
            prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)] or shared
            answers = [answer[len(prompt) :] for answer in answers]
        if not prompt:
            raise BadRecordError(
                "invalid-pair", "the pair has no prompt. Name it with --prompt-key"
            )
        return [
            self._framed(prompt, answer, key) for answer, key in zip(answers, keys, strict=True)
        ]

    def _framed(self, prompt: str, answer: str, key: str) -> MarkedDocument:
        """Give one sequence its BOS and EOS. Rows would frame only the two ends of the document."""
        prompt_style = SpanStyle.of("prompt", is_trained=False)
        answer_style = SpanStyle.of(key, is_trained=True)
        tokenizer = self._context.tokenizer
        if tokenizer is None:
            return MarkedDocument([(prompt, prompt_style), (answer, answer_style)])
        if tokenizer.eos is None:
            raise tokenizer.missing_eos_error()
        if self._context.parse_special:  # A frame that the record spells out must not come twice.
            names = {int(ids[0]): name for name, ids in self._context.markers.ids.items()}
            prompt = prompt.removeprefix("".join(names.get(id, "") for id in tokenizer.prefix))
            answer = answer.removesuffix(names.get(tokenizer.eos, ""))
        return MarkedDocument(
            [
                (np.array(tokenizer.prefix, np.uint32), FRAME),
                (prompt, prompt_style),
                (answer, answer_style),
                (np.array([tokenizer.eos], np.uint32), answer_style._replace(flags=0)),
            ]
        )
