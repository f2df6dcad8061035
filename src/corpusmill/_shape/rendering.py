"""Rendering a chat with its Jinja template, and finding each message in the result.

The loss goes on the answers, but few templates mark them. So they are found in one of two ways.

By skeleton: the template is run once for each order of roles, with placeholders as the messages.
That shows its fixed texts, and the real rendering is matched against those:

    placeholders   user: ‹0›<|end|>assistant: ‹1›<|end|>
    fixed texts    "user: ", "<|end|>assistant: ", "<|end|>"
    real chat      user: Hi<|end|>assistant: Hello<|end|>        The messages are "Hi" and "Hello".

By difference: that match fails if the template does more to a message than trim it, as with tool
calls and reasoning. Each message is then replaced in turn, and it lies where the rendering changes.
If the same template wrote its messages in capitals:

    real chat      user: HI<|end|>assistant: HELLO<|end|>
    1 replaced     user: HI<|end|>assistant: ‹0›<|end|>          Message 1 is "HELLO".

This module imports Jinja, so the code for plain text must import it late.
"""

import os
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from corpusmill._base.errors import first_line
from corpusmill._read.records import BadRecordError
from corpusmill._shape.chat_templates import BUILT_IN, Message
from corpusmill._shape.context import Markers
from corpusmill._shape.jinja import GENERATION_END, GENERATION_START, compile_template
from corpusmill._tokenize.spans import Span, SpanStyle

# These four are noncharacters, which Unicode reserves for a program's internal use.
_SENTINELS = "\ufdd0\ufdd1\ufdd2\ufdd3"
GENERATION_TAG = re.compile(f"([{GENERATION_START}{GENERATION_END}])")
_PLACEHOLDER = "\ufdd2{}\ufdd3"
_PLACEHOLDER_PATTERN = re.compile(_PLACEHOLDER.format(r"(\d+)"))
# A marker or sentinel inside a message must not be taken for the template's. So it is escaped as
# this prefix and a number, because digits pass unchanged through any of a template's filters.
_ESCAPE_PREFIX = "7305918246031975"
_ESCAPE_PATTERN = re.compile(rf"{_ESCAPE_PREFIX}(\d{{6}})")

# These keys hold what a message says, as opposed to who says it.
_BODY_KEYS = (
    "content",
    "tool_calls",
    "function_call",
    "reasoning_content",
    "reasoning",
    "thinking",
)
_QUESTION: list[Message] = [{"role": "user", "content": _PLACEHOLDER.format(0)}]
_TRIMS = (str, str.strip, str.lstrip, str.rstrip)


class TemplateFailedError(BadRecordError):
    """A chat template has raised an error. `cause` says so, without a next step."""

    def __init__(self, error: Exception) -> None:
        self.cause = f"the chat template refuses this chat ({first_line(error)})"
        super().__init__("template-failed", f"{self.cause}. Mend the record or the template")


class SplitChat(NamedTuple):
    """A rendered chat, in which fixed texts and messages alternate, with a text at each end."""

    fixed_texts: list[str]
    messages: list[tuple[int, str]]  # Each has its index in the chat, and its text as rendered.


class _Skeleton(NamedTuple):
    """A template's fixed texts for one order of roles, and which messages go between them."""

    fixed_texts: list[str]
    message_indices: list[int]


class ChatRenderer:
    """Runs a chat template. `token_names` gives it variables such as `eos_token`."""

    def __init__(self, source: str, token_names: dict[str, str], markers: Markers) -> None:
        self._template = compile_template(source, token_names)
        self.markers = markers
        self._is_built_in = source in BUILT_IN.values()
        # If "tools" is not among these, for example, the template cannot be showing the tools.
        self.identifiers = set(re.findall(r"\w+", source))
        self._escaped_texts = [*markers.ids, _ESCAPE_PREFIX, *_SENTINELS]
        self._escape_numbers = {text: number for number, text in enumerate(self._escaped_texts)}
        self._needs_escape = re.compile("|".join(map(re.escape, self._escaped_texts)))
        self._skeleton = lru_cache(1024)(self._find_skeleton)
        self.wants_parts = False
        if not self._shows_a_question():  # Those of vision models may take only a list of parts.
            self.wants_parts = True
            self.wants_parts = self._shows_a_question()
        self._find_generation_prompt()

    def _shows_a_question(self) -> bool:
        with suppress(TemplateFailedError):
            return _PLACEHOLDER.format(0) in self.text(_QUESTION)
        return False

    def _find_generation_prompt(self) -> None:
        self.after_question = ""  # This comes between a question and what the model writes.
        self._has_prompt = False
        with suppress(TemplateFailedError):
            prompt = self.text(_QUESTION, add_generation_prompt=True)
            self.after_question = prompt.partition(_PLACEHOLDER.format(0))[2]
            self._has_prompt = "add_generation_prompt" in self.identifiers
        self._opening = ""  # The prompt ends with this, which a stored answer has to bring itself.
        exchange = self.fixed_texts_for(("user", "assistant"))
        if len(exchange) == 3 and self.after_question.startswith(exchange[1]):
            self._opening = self.after_question.removeprefix(exchange[1]).strip()

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        """Tell whether it fails on a tool call's arguments as an object, or writes their repr."""
        function = {"name": "name", "arguments": {"some_key": "value"}}
        call = {"id": "abcdefghi", "type": "function", "function": function}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            return "{'some_key'" in self.text([{"role": "user", "content": "Text"}, answer])
        except TemplateFailedError:
            return True

    def fixed_texts_for(self, roles: tuple[str, ...]) -> list[str]:
        skeleton = self._skeleton(roles)
        return list(map(without_tags, skeleton.fixed_texts)) if skeleton else [""]

    def text(self, messages: list[Message], **variables: Any) -> str:
        """Render a chat as `transformers` would."""
        return without_tags(self._render(messages, variables))

    def prompt(self, messages: list[Message], style: SpanStyle) -> list[Span]:
        """Return the spans that ask for the next answer. A marker inside a message stays text."""
        text = self.text(self.escape(messages), add_generation_prompt=True)
        spans = self.markers.split(text, style)
        return [(self.unescape(s) if isinstance(s, str) else s, style) for s, _ in spans]

    def split(self, messages: list[Message]) -> SplitChat:
        """Split a chat into fixed texts and messages, for a caller that makes its own spans."""
        chat = self.split_by_skeleton(messages) or self.split_by_difference(messages, {})
        return SplitChat(list(map(without_tags, chat.fixed_texts)), chat.messages)

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        if self.wants_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return self._template(messages=messages, **variables)
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateFailedError(error) from None

    def _find_skeleton(self, roles: tuple[str, ...]) -> _Skeleton | None:
        if any(map(self._needs_escape.search, roles)):
            return None
        messages = [{"role": r, "content": _PLACEHOLDER.format(i)} for i, r in enumerate(roles)]
        try:
            items = _PLACEHOLDER_PATTERN.split(self._render(messages, {}))
        except TemplateFailedError:
            return None
        indices = list(map(int, items[1::2]))
        return _Skeleton(items[0::2], indices) if max(indices, default=0) < len(roles) else None

    def split_by_skeleton(self, messages: list[Message]) -> SplitChat | None:
        """Return None unless the rendering is exactly the skeleton filled with the messages."""
        if sum(map(len, messages)) != 2 * len(messages):  # One has more than a role and content.
            return None
        if self._opening and any(m["content"].startswith(self._opening) for m in messages):
            return None
        skeleton = self._skeleton(tuple([message["role"] for message in messages]))
        if skeleton and self._is_built_in:  # It changes no message, so it need not be run.
            shown = [(i, messages[i]["content"]) for i in skeleton.message_indices]
            return SplitChat(skeleton.fixed_texts, shown)
        text = self._render(messages, {})
        if skeleton is None or not text.startswith(skeleton.fixed_texts[0]):
            return None
        shown, position = [], len(skeleton.fixed_texts[0])
        for index, after in zip(skeleton.message_indices, skeleton.fixed_texts[1:], strict=True):
            content = messages[index]["content"]
            for trim in _TRIMS:
                trimmed = trim(content)
                if text.startswith(trimmed + after, position):
                    break
            else:
                return None
            shown.append((index, trimmed))
            position += len(trimmed) + len(after)
        return SplitChat(skeleton.fixed_texts, shown) if position == len(text) else None

    def split_by_difference(self, messages: list[Message], variables: dict[str, Any]) -> SplitChat:
        text = self._render(messages, variables)
        markers = [match.span() for match in self.markers.pattern.finditer(text)]
        ranges = []
        for index, message in enumerate(messages):
            if found := self._locate(messages, index, variables, text, markers):
                start, stop = found
                if message["role"] == "assistant" and index:
                    start = self._end_of_prompt(messages[:index], variables, text, start, stop)
                ranges.append((start, stop, index))
        fixed_texts, shown, position, last_tag = [], [], 0, ""
        for start, stop, index in sorted(ranges):
            fixed_texts.append(last_tag + text[position:start])
            shown.append((index, text[max(position, start) : stop]))
            position = max(position, stop)
            # A generation block may open or close within a message, and the next text must know.
            last_tag = "".join(GENERATION_TAG.findall(shown[-1][1])[-1:])
        return SplitChat([*fixed_texts, last_tag + text[position:]], shown)

    def _locate(
        self,
        messages: list[Message],
        index: int,
        variables: dict[str, Any],
        text: str,
        markers: list[tuple[int, int]],
    ) -> tuple[int, int] | None:
        """Return where a message lies in the chat's `text`, or None if the template omits it."""
        message, before, after = messages[index], messages[:index], messages[index + 1 :]
        content = message["content"].strip()
        replacement = {key: value for key, value in message.items() if key not in _BODY_KEYS}
        replacement["content"] = _PLACEHOLDER.format(0)
        if after and message.get("tool_calls"):
            # Without its call, a tool's result may be refused or written otherwise. So the chat is
            # cut off after the call, unless a last turn is itself written otherwise.
            with suppress(TemplateFailedError):
                head, other = (
                    self._render([*before, m], variables) for m in (message, replacement)
                )
                start, stop = _locate_message(head, other, content, markers)
                if head != other and (end := _end_of_prefix(text, head[:stop])) is not None:
                    return _end_of_prefix(text, head[:start]) or 0, end
            replacement["tool_calls"] = message["tool_calls"]
            with suppress(TemplateFailedError):
                without = {key: value for key, value in replacement.items() if key != "tool_calls"}
                self._render([*before, without, *after], variables)
                replacement = without
        other = self._render([*before, replacement, *after], variables)
        return None if other == text else _locate_message(text, other, content, markers)

    def _end_of_prompt(
        self, before: list[Message], variables: dict[str, Any], text: str, start: int, stop: int
    ) -> int:
        """Move an answer's start to the end of its generation prompt, if the chat has that."""
        with suppress(TemplateFailedError):
            prompt = self._render(before, variables | {"add_generation_prompt": True})
            end = _end_of_prefix(text, prompt)
            if end is not None and end <= stop and self.is_models(text[end:start]):
                return end
        return start

    def is_models(self, lead: str) -> bool:
        """A template without a generation prompt leaves it to its user to open the answer."""
        return self._has_prompt or lead.isspace()

    def escape(self, value: Any) -> Any:
        """Escape the markers and sentinels in every string of a JSON value."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, str):
            return self._needs_escape.sub(self._escape_match, value)
        return value

    def _escape_match(self, match: re.Match[str]) -> str:
        return f"{_ESCAPE_PREFIX}{self._escape_numbers[match[0]]:06}"

    def unescape(self, text: str) -> str:
        return _ESCAPE_PATTERN.sub(lambda match: self._escaped_texts[int(match[1])], text)


def without_tags(text: str) -> str:
    return GENERATION_TAG.sub("", text)


def _end_of_prefix(text: str, prefix: str) -> int | None:
    """Return where `prefix` ends in `text`, if that starts with it, generation tags aside."""
    plain = without_tags(prefix)
    if not without_tags(text).startswith(plain):
        return None
    end = len(plain)
    for tag in GENERATION_TAG.finditer(text):
        end += tag.start() <= end
    return end


def _locate_message(
    text: str, other: str, content: str, markers: list[tuple[int, int]]
) -> tuple[int, int]:
    """Return where a message starts and stops in `text`, given the `other` rendering without it."""
    start = len(os.path.commonprefix([text, other]))
    stop = len(text) - len(os.path.commonprefix([text[start:][::-1], other[start:][::-1]]))
    # The difference misses what a message holds and the template would write anyway, as <think>.
    content_start = text.find(content, max(stop - len(content), 0), start + len(content))
    if content_start >= 0:
        start, stop = content_start, content_start + len(content)
    # Widen the range so that it never starts or stops inside a marker.
    start = next((left for left, right in markers if left < start < right), start)
    stop = next((right for left, right in markers if left < stop < right), stop)
    return start, stop
