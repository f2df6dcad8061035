"""Reading a conversation's messages from any of the usual layouts, and making them a document.

ShareGPT's `from` and `value` are `role` and `content`, its `human` and `gpt` are `user` and
`assistant`, and its `function_call` turn becomes a tool call in the template's own syntax. A call's
arguments take the form that the template wants, an object or a string of JSON. Content in parts is
joined. Messages in a CSV's cell are read as JSON, or as pandas writes them.
"""

import ast
import json
import re
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from corpusmill._base.errors import CorpusmillError
from corpusmill._read import fields, records
from corpusmill._read.records import BadRecordError
from corpusmill._shape.chat_templates import Message, templates_in, token_names
from corpusmill._shape.cleaning import Clean
from corpusmill._shape.context import ShapeContext
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tokenize.spans import CHAT, VERBATIM, MarkedDocument, Span, SpanStyle

if TYPE_CHECKING:
    from corpusmill._shape.chat import ChatTemplate

# These notices count the chats that the template shows only in part, and those with an odd role.
NOT_IN_TEMPLATE = "not-in-template"
UNKNOWN_ROLE = "unknown-role"

# Data sets use these other names for the standard roles.
ROLE_ALIASES = {
    "human": "user",
    "prompter": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "observation": "tool",
}
_STANDARD_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text")
_CALL_KEYS = ("tool_calls", "function_call")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_END_OF_THOUGHT = "</think>"
_IS_CALL = "is_function_call"  # This key marks ShareGPT's calls until the template is known.
_REPR_OF_MESSAGES = re.compile(r"\s*\[\{'(role|content|from|value)': ")
_MAX_MESSAGES = 50_000  # A message takes kilobytes of memory, however short it is.


class _SimpleMessage(msgspec.Struct, forbid_unknown_fields=True):
    """Most messages have just this form, which msgspec checks far faster than Python can."""

    role: Literal["system", "user", "assistant"]
    content: str


_SIMPLE_MESSAGES = list[_SimpleMessage]


def invalid_chat(detail: str) -> BadRecordError:
    return BadRecordError("invalid-chat", f"{detail}. Mend the record")


def parse_if_messages(value: Any) -> Any:
    """Parse a string that holds a list of messages, as a CSV cell does. Leave all else."""
    if isinstance(value, str) and _REPR_OF_MESSAGES.match(value) and value.rstrip().endswith("}]"):
        return _parse_repr(value.strip())
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        try:
            items = records.parse(value.encode(errors="surrogatepass"))
        except BadRecordError:
            return value
        if items and all(isinstance(m, dict) and any(k in m for k in _ROLE_KEYS) for m in items):
            return items
    return value


def _parse_repr(text: str) -> Any:
    """pandas writes a list into a CSV as Python does, and an array of objects without commas."""
    try:
        return msgspec.to_builtins(ast.literal_eval(text.replace("}\n {'", "}, {'")))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise invalid_chat("a field holds messages as Python writes them, but damaged") from None


def images_in(messages: Any) -> list[Any]:
    """Return the images that messages name in parts of type "image", as in Qwen-VL's layout."""
    images = []
    for message in messages if isinstance(messages, list) else []:
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            for part in message["content"]:
                if isinstance(part, dict) and part.get("type") == "image":
                    # A part without a path must still count, so that the record is refused.
                    images.append(part.get("image") or part.get("path") or {"path": None})
    return images


class Conversations:
    """Reads a record's texts and messages, and makes chats with their answers marked."""

    def __init__(self, settings: ShapeSettings, context: ShapeContext, clean: Clean) -> None:
        self._settings, self._context, self._clean = settings, context, clean
        # If this is set, a prompt and an answer that are plain texts become a chat too.
        self.always_chat = settings.chat or bool(settings.chat_template)
        self._image_token = settings.image_token if settings.has_images else ""
        self.style = lru_cache(256)(self._style)

    def _style(self, name: str, is_trained_by_default: bool) -> SpanStyle:
        """Return the style of a field or role. --train-on overrides the default."""
        train_on = self._settings.train_on
        is_trained = fields.match(train_on, name) is not None if train_on else is_trained_by_default
        return SpanStyle.of(name, is_trained)

    @cached_property
    def _templates(self) -> dict[str, "ChatTemplate"]:
        """Compile the templates at the first chat, since other records need none, nor Jinja."""
        from corpusmill._shape.chat import ChatTemplate

        config = self._context.config
        sources = templates_in(config)
        if "default" not in sources:
            raise CorpusmillError(
                "The records are chats, and the tokenizer has no chat template. "
                "Give one with --chat-template: chatml, plain, or a Jinja file."
            )
        markers, trains_spaced_eos = self._context.markers, self._context.trains_spaced_eos
        return {
            name: ChatTemplate(sources[name], token_names(config), markers, trains_spaced_eos)
            for name in sources.keys() & {"default", "tool_use"}
        }

    def text(self, value: Any, key: str) -> str:
        """Return the value of the field `key` as a cleaned text."""
        return self._clean(records.as_text(value, key))

    def messages(self, value: Any, key: str, default_role: str | None = None) -> list[Message]:
        """Return the value of the field `key` as messages.

        With a `default_role`, the value may also be a single message, or a text from that role.
        """
        value = parse_if_messages(value)
        if default_role and isinstance(value, dict):
            value = [value]
        elif default_role and not isinstance(value, list):
            return [{"role": default_role, "content": self.text(value, key)}]
        items = value or []
        if not isinstance(items, list):
            raise invalid_chat(f"the field {key} is not a list of messages")
        if len(items) > _MAX_MESSAGES:
            raise BadRecordError(
                "too-large", f"the chat has over {_MAX_MESSAGES:,} messages. Split it into several"
            )
        try:
            simple = msgspec.convert(items, _SIMPLE_MESSAGES)
        except msgspec.ValidationError:
            return [self._message(item, key) for item in items]
        return [{"role": each.role, "content": self._clean(each.content)} for each in simple]

    def _message(self, item: Any, key: str) -> Message:
        """Give a message the standard keys and role, and keep its other keys for the template."""
        if not isinstance(item, dict):
            raise invalid_chat(f"a message in {key} is not an object with a role and its content")
        # Parquet gives every message every key, with null where it had none.
        rest = {name: value for name, value in item.items() if value is not None}
        role = _pop_first(rest, _ROLE_KEYS)
        content = _pop_first(rest, _CONTENT_KEYS)
        if not isinstance(role, str):
            raise invalid_chat(f"a message in {key} has no role (or from)")
        if not any(name in item for name in (*_CONTENT_KEYS, *_CALL_KEYS)):
            raise invalid_chat(f"a message in {key} has no content (or value)")
        lowered = role.strip().lower()
        role = lowered if lowered in _STANDARD_ROLES else ROLE_ALIASES.get(lowered, role)
        if lowered == "function_call":
            rest[_IS_CALL] = True
        if isinstance(content, list):
            content = "".join(self._part_text(part, key) for part in content)
        return {"role": role, "content": self.text(content, f"{key}.content"), **rest}

    def _part_text(self, part: Any, key: str) -> str:
        """Return the text for one item of a content that is a list of texts and images."""
        if not isinstance(part, dict):
            return records.as_text(part, f"{key}.content")
        kind = part.get("type", "text")
        if kind == "text":
            texts = [part[name] for name in _CONTENT_KEYS[::-1] if part.get(name) is not None]
            if not texts and not any(name in part for name in _CONTENT_KEYS):
                raise invalid_chat(f"a part of a message in {key} has no text (or value)")
            return records.as_text(texts[0] if texts else None, f"{key}.content")
        if kind == "image" and self._image_token:
            return self._image_token
        advice = "Name the field with its path in --image-key" if kind == "image" else "Use a hook"
        raise BadRecordError("invalid-chat", f"a message in {key} holds {kind}, not text. {advice}")

    def alpaca_messages(self, record: Any, answer_key: str) -> list[Message]:
        """Read Alpaca's layout: any history, the instruction with its input, and the answer."""
        instruction = records.optional_text(record, "instruction")
        input_text = records.optional_text(record, "input", "context")
        history = fields.lookup(record, "history")
        turns = list(history) if isinstance(history, list) else []
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
            raise invalid_chat("the field history is not a list of pairs")
        prompt = "\n\n".join(filter(None, (instruction, input_text)))
        turns.append([prompt, records.field(record, answer_key)])
        messages = []
        for question, answer in turns:
            messages.append({"role": "user", "content": self.text(question, "history")})
            messages.append({"role": "assistant", "content": self.text(answer, answer_key)})
        return messages

    def with_image_tokens(self, text: str, count: int) -> str:
        """Put a line for each image in front of a text, unless it places its images itself."""
        return text if self._image_token in text else f"{self._image_token}\n" * count + text

    def document(
        self, record: Any, messages: list[Message], answers: int | None = None, images: int = 0
    ) -> MarkedDocument:
        """Render messages, with the record's system prompt and tools, as a marked document.

        By default the loss is on the assistant's messages. If `answers` is given, it is only on
        those among that many last messages. `images` is the number of images that the record has.
        """
        if not any(message["content"] or len(message) > 2 for message in messages):
            return MarkedDocument([])
        variables = {}
        if isinstance(record, dict) and len(record) > 1:
            messages = self._with_system_prompt(record, messages)
            variables = _template_variables(record)
        if images and not any(self._image_token in message["content"] for message in messages):
            first = next((m for m in messages if m["role"] == "user"), messages[0])
            first["content"] = self.with_image_tokens(first["content"], images)
        template = self._templates["default"]
        notices = set()
        if variables:
            template = self._templates.get("tool_use", template)
            if "tools" not in template.identifiers:
                notices.add(NOT_IN_TEMPLATE)

        first_answer = 0 if answers is None else len(messages) - answers
        styles = []
        for index, message in enumerate(messages):
            if len(message) > 2:
                _fit_calls(message, template)
            role, is_trainable = message["role"], bool(message["content"])
            if len(message) > 2:
                calls = {key for key in _CALL_KEYS if message.get(key)}
                if calls - template.identifiers:
                    notices.add(NOT_IN_TEMPLATE)
                if calls & template.identifiers:
                    is_trainable = True
                # This is how the formats of OpenAI and of XTuner exclude a turn.
                if 0 in (message.pop("weight", 1), message.pop("loss_weight", 1)):
                    is_trainable = False
            if role not in _STANDARD_ROLES and not self._settings.train_on:
                notices.add(UNKNOWN_ROLE)
            if is_trainable:
                styles.append(self.style(role, role == "assistant" and index >= first_answer))
            else:
                styles.append(SpanStyle.of(role, is_trained=False))
        spans, shown_count = template.spans(messages, styles, variables)
        if shown_count < len(messages) or _lacks_reasoning(messages, spans):
            notices.add(NOT_IN_TEMPLATE)
        return MarkedDocument(spans, VERBATIM | CHAT, notices=tuple(notices))

    def _with_system_prompt(self, record: Any, messages: list[Message]) -> list[Message]:
        """Start the chat with the record's field `system`, unless it has a system message."""
        if messages[0]["role"] == "system":
            return messages
        system = records.optional_text(record, "system")
        if not system:
            return messages
        return [{"role": "system", "content": self._clean(system)}, *messages]


def _fit_calls(message: Message, template: "ChatTemplate") -> None:
    """Give a message's tool calls, in place, the form that the template wants."""
    knows_calls = "tool_calls" in template.identifiers
    is_call = message.pop(_IS_CALL, False)
    if is_call and knows_calls and (calls := _calls_in(message["content"])):
        message |= {"content": "", "tool_calls": calls}
    if knows_calls and (calls := message.get("tool_calls")):
        message["tool_calls"] = _with_arguments_as(calls, template.wants_arguments_as_text)


def _parsed(text: str) -> Any:
    try:
        return records.parse(text.encode(errors="surrogatepass"))
    except BadRecordError:
        return None


def _calls_in(text: str) -> list[dict[str, Any]] | None:
    """Read ShareGPT's `function_call` turn, which is the JSON of one call or of a list of them."""
    parsed = _parsed(text)
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not calls or not all(isinstance(call, dict) and "name" in call for call in calls):
        return None
    return [{"type": "function", "function": {"arguments": {}} | call} for call in calls]


def _with_arguments_as(calls: Any, wants_text: bool) -> Any:
    """OpenAI's files hold the arguments as a string of JSON, and most templates want an object."""
    if not isinstance(calls, list):
        return calls
    return [_converted_call(call, wants_text) for call in calls]


def _converted_call(call: Any, wants_text: bool) -> Any:
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("function"), dict):
        return call | {"function": _converted_call(call["function"], wants_text)}
    arguments = call.get("arguments")
    if wants_text and isinstance(arguments, dict):
        return call | {"arguments": json.dumps(arguments, ensure_ascii=False)}
    if not wants_text and isinstance(arguments, str):
        parsed = _parsed(arguments or "{}")
        return call | {"arguments": parsed} if isinstance(parsed, dict) else call
    return call


def _lacks_reasoning(messages: list[Message], spans: list[Span]) -> bool:
    """Many templates show no reasoning, or only that of the last turn."""
    found = [m[key] for m in messages if len(m) > 2 for key in _REASONING_KEYS if m.get(key)]
    for message in messages:
        if _END_OF_THOUGHT in message["content"]:
            thought = message["content"].partition(_END_OF_THOUGHT)[0]
            found.append(thought.rpartition("<think>")[2])
    if not found:
        return False
    shown = "".join(text for text, _ in spans if isinstance(text, str))
    return any(str(reasoning).strip() not in shown for reasoning in found)


def _template_variables(record: dict[str, Any]) -> dict[str, Any]:
    """Return the record's tools, if it has any. They may be given as a string of JSON."""
    tools = record.get("tools")
    if not tools:
        return {}
    if isinstance(tools, str):
        tools = records.parse(tools.encode(errors="replace"))
    return {"tools": tools}


def _pop_first(values: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in values:
            return values.pop(key)
    return None
