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

Either way, the targets are all that the model must write. They begin where the generation prompt
ends, which may be before the answer, as with a <think> of the template's. And they go on to the
<|end|> after it, or the model would never learn to stop.

This module imports Jinja, so the code for plain text must import it late.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from corpusmill._base.errors import first_line
from corpusmill._read.records import BadRecordError
from corpusmill._shape.chat_templates import BUILT_IN, Message
from corpusmill._shape.context import Markers
from corpusmill._shape.jinja import GENERATION_END, GENERATION_START, compile_template
from corpusmill._tokenize.spans import CONTENT, Span, SpanStyle

# These four are noncharacters, which Unicode reserves for a program's internal use.
_SENTINELS = "\ufdd0\ufdd1\ufdd2\ufdd3"
_GENERATION_TAG = re.compile(f"([{GENERATION_START}{GENERATION_END}])")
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
_UNTRAINED = SpanStyle()


class SplitChat(NamedTuple):
    """A rendered chat, in which fixed texts and messages alternate, with a text at each end."""

    fixed_texts: list[str]
    messages: list[tuple[int, str]]  # Each has its index in the chat, and its text as rendered.


class _Skeleton(NamedTuple):
    """A template's fixed texts for one order of roles, and which messages go between them."""

    fixed_texts: list[str]
    message_indices: list[int]


class ChatTemplate:
    """A chat template. `token_names` gives it variables such as `eos_token`."""

    def __init__(
        self,
        source: str,
        token_names: dict[str, str],
        markers: Markers,
        trains_spaced_eos: bool = True,
    ) -> None:
        self._template = compile_template(source, token_names)
        self._markers = markers
        self._eos = token_names.get("eos_token", "")
        self._eos_after_closer = re.compile(r"\s*" * trains_spaced_eos + re.escape(self._eos))
        self._is_built_in = source in BUILT_IN.values()
        # If "tools" is not among these, for example, the template cannot be showing the tools.
        self.identifiers = set(re.findall(r"\w+", source))
        self._escaped_texts = [*markers.ids, _ESCAPE_PREFIX, *_SENTINELS]
        self._escape_numbers = {text: number for number, text in enumerate(self._escaped_texts)}
        self._needs_escape = re.compile("|".join(map(re.escape, self._escaped_texts)))
        self._leading_marker = re.compile(rf"\s*{markers.pattern.pattern}")
        self._skeleton = lru_cache(1024)(self._find_skeleton)
        self._cached_fixed_spans = lru_cache(256)(self._fixed_spans)
        self._wants_parts = False
        if not self._shows_a_question():  # Those of vision models may take only a list of parts.
            self._wants_parts = True
            self._wants_parts = self._shows_a_question()
        self._find_turn_markers()

    def _shows_a_question(self) -> bool:
        with suppress(BadRecordError):
            return _PLACEHOLDER.format(0) in self.text(_QUESTION)
        return False

    def _find_turn_markers(self) -> None:
        """Learn from two tiny chats which markers open a turn, and how an answer ends."""
        after_question = self._fixed_texts_for(("user",))[-1]
        exchange = self._fixed_texts_for(("user", "assistant"))
        before_question, after_answer = exchange[0], exchange[-1]
        markers_in = self._markers.pattern.findall
        closers = {*markers_in(after_answer), *markers_in(after_question)[:1]}
        self._openers = set(markers_in(before_question)) - closers

        closer = self._markers.pattern.search(after_answer)
        self.end_marker = closer[0] if closer else None  # This marker ends an answer.
        self._answer_endings = []  # An answer ends with the first of these that follows it.
        if closer:
            self._answer_endings += [after_answer[: closer.end()], after_answer[: closer.start()]]
        self._answer_endings.append(after_answer.rstrip() or after_answer)

        self._after_question = ""  # This comes between a question and what the model writes.
        self._has_prompt = False
        with suppress(BadRecordError):
            prompt = self.text(_QUESTION, add_generation_prompt=True)
            self._after_question = prompt.partition(_PLACEHOLDER.format(0))[2]
            self._has_prompt = "add_generation_prompt" in self.identifiers
        self._opening = ""  # The prompt ends with this, which a stored answer has to bring itself.
        if len(exchange) == 3 and self._after_question.startswith(exchange[1]):
            self._opening = self._after_question.removeprefix(exchange[1]).strip()

    def writes_around_answers(self) -> bool:
        """Tell whether a plain answer's targets may be more than itself and one closing token."""
        chat = [{"role": role, "content": "Text"} for role in ("user", "assistant") * 2]
        try:
            split = self._split_by_skeleton(chat)
        except BadRecordError:
            return True
        if not split or self._wants_parts:
            return True
        texts = list(map(_without_tags, split.fixed_texts))
        has_two_closers = bool(self._eos) and self._eos in map(self._after_closer, texts[2::2])
        return has_two_closers or any(map(self._lead_length, texts[1::2]))

    def has_space_before_eos(self) -> bool:
        """Tell whether white space may lie between the marker that ends an answer and the EOS."""
        texts = self._fixed_texts_for(("user", "assistant") * 2)[2::2]
        return any(self._after_closer(text)[:1].isspace() for text in texts)

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        """Tell whether it fails on a tool call's arguments as an object, or writes their repr."""
        function = {"name": "name", "arguments": {"some_key": "value"}}
        call = {"id": "abcdefghi", "type": "function", "function": function}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        try:
            return "{'some_key'" in self.text([{"role": "user", "content": "Text"}, answer])
        except BadRecordError:
            return True

    def _fixed_texts_for(self, roles: tuple[str, ...]) -> list[str]:
        skeleton = self._skeleton(roles)
        return list(map(_without_tags, skeleton.fixed_texts)) if skeleton else [""]

    def text(self, messages: list[Message], **variables: Any) -> str:
        """Render a chat as `transformers` would."""
        return _without_tags(self._render(messages, variables))

    def prompt(self, messages: list[Message], style: SpanStyle) -> list[Span]:
        """Return the spans that ask for the next answer. A marker inside a message stays text."""
        text = self.text(self._escape(messages), add_generation_prompt=True)
        spans = self._markers.split(text, style)
        return [(self._unescape(s) if isinstance(s, str) else s, style) for s, _ in spans]

    def split(self, messages: list[Message]) -> SplitChat:
        """Split a chat into fixed texts and messages, for a caller that makes its own spans."""
        chat = self._split_by_skeleton(messages) or self._split_by_difference(messages, {})
        return SplitChat(list(map(_without_tags, chat.fixed_texts)), chat.messages)

    def spans(
        self, messages: list[Message], styles: Sequence[SpanStyle], variables: dict[str, Any]
    ) -> tuple[list[Span], int]:
        """Return a chat's spans, given each message's style, and how many messages they show."""
        chat = None if variables else self._split_by_skeleton(messages)
        if chat:
            shown_styles = tuple([styles[index] for index, _ in chat.messages])
            first, *others = self._cached_fixed_spans(tuple(chat.fixed_texts), shown_styles)
            spans = list(first)
            for (_, text), style, after in zip(chat.messages, shown_styles, others, strict=True):
                spans.append((text, style))
                spans += after
        else:
            chat = self._split_by_difference(self._escape(messages), self._escape(variables))
            shown_styles = tuple([styles[index] for index, _ in chat.messages])
            spans, *others = self._fixed_spans(tuple(chat.fixed_texts), shown_styles)
            for (_, text), style, after in zip(chat.messages, shown_styles, others, strict=True):
                # The template may have put markers inside a message, such as around a tool call.
                spans += self._markers.split(_without_tags(text), style) + after
            spans = [(self._unescape(s) if isinstance(s, str) else s, style) for s, style in spans]
        return spans, len(dict(chat.messages))  # A template may show one message twice.

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        if self._wants_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return self._template(messages=messages, **variables)
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadRecordError(
                "template-failed",
                f"the chat template refuses this chat ({first_line(error)}). "
                "Mend the record or the template",
            ) from None

    def _find_skeleton(self, roles: tuple[str, ...]) -> _Skeleton | None:
        if any(map(self._needs_escape.search, roles)):
            return None
        messages = [{"role": r, "content": _PLACEHOLDER.format(i)} for i, r in enumerate(roles)]
        try:
            items = _PLACEHOLDER_PATTERN.split(self._render(messages, {}))
        except BadRecordError:
            return None
        indices = list(map(int, items[1::2]))
        return _Skeleton(items[0::2], indices) if max(indices, default=0) < len(roles) else None

    def _split_by_skeleton(self, messages: list[Message]) -> SplitChat | None:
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

    def _split_by_difference(self, messages: list[Message], variables: dict[str, Any]) -> SplitChat:
        text = self._render(messages, variables)
        markers = [match.span() for match in self._markers.pattern.finditer(text)]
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
            last_tag = "".join(_GENERATION_TAG.findall(shown[-1][1])[-1:])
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
            with suppress(BadRecordError):
                head, other = (
                    self._render([*before, m], variables) for m in (message, replacement)
                )
                start, stop = _locate_message(head, other, content, markers)
                if head != other and (end := _end_of_prefix(text, head[:stop])) is not None:
                    return _end_of_prefix(text, head[:start]) or 0, end
            replacement["tool_calls"] = message["tool_calls"]
            with suppress(BadRecordError):
                without = {key: value for key, value in replacement.items() if key != "tool_calls"}
                self._render([*before, without, *after], variables)
                replacement = without
        other = self._render([*before, replacement, *after], variables)
        return None if other == text else _locate_message(text, other, content, markers)

    def _end_of_prompt(
        self, before: list[Message], variables: dict[str, Any], text: str, start: int, stop: int
    ) -> int:
        """Move an answer's start to the end of its generation prompt, if the chat has that."""
        with suppress(BadRecordError):
            prompt = self._render(before, variables | {"add_generation_prompt": True})
            end = _end_of_prefix(text, prompt)
            if end is not None and end <= stop and self._is_models(text[end:start]):
                return end
        return start

    def _fixed_spans(
        self, fixed_texts: tuple[str, ...], styles: tuple[SpanStyle, ...]
    ) -> list[list[Span]]:
        """Return the spans of each fixed text, given the styles of the messages between them.

        Fixed text is trained on where it ends a trained message, where it lies between one and its
        generation prompt, and where it lies in such a message's `{% generation %}` block.
        """
        all_spans, in_block = [], False
        for text, (before, after) in zip(fixed_texts, pairwise([None, *styles, None]), strict=True):
            plain = _without_tags(text)
            ending = self._ending_length(plain) if before and before.weight else 0
            sections, in_block = _generation_sections(text, before, after, in_block)
            if after and after.weight and (lead := self._lead_length(plain)):
                end_of_prompt = len(plain) - lead
                sections = [(min(stop, end_of_prompt), owner) for stop, owner in sections]
                sections.append((len(plain), after))
            spans, start = [], 0
            for stop, owner in [(ending, before), *sections]:
                style = _UNTRAINED
                if owner and owner.weight:
                    style = owner._replace(flags=owner.flags & ~CONTENT)
                spans += self._markers.split(plain[start:stop], style)
                start = max(start, stop)
            all_spans.append(spans)
        return all_spans

    def _lead_length(self, text: str) -> int:
        """Return how many characters of the fixed text before an answer the model must write."""
        if not self._after_question or not text.startswith(self._after_question):
            return 0
        lead = text.removeprefix(self._after_question)
        return len(lead) if self._is_models(lead) else 0

    def _is_models(self, lead: str) -> bool:
        """A template without a generation prompt leaves it to its user to open the answer."""
        return self._has_prompt or lead.isspace()

    def _ending_length(self, text: str) -> int:
        """Return how many characters of the fixed text after an answer serve to end the answer."""
        return self._closer_length(text) + len(self._after_closer(text))

    def _after_closer(self, text: str) -> str:
        """Return the EOS, with the white space before it, if that follows on another closer.

        Command R7B's <|END_RESPONSE|> and Phi-3's <|end|> are such closers.
        """
        length = self._closer_length(text)
        if not length or self._eos not in self._markers.ids or text[:length].endswith(self._eos):
            return ""
        found = self._eos_after_closer.match(text, length)
        return found[0] if found else ""

    def _closer_length(self, text: str) -> int:
        match = self._leading_marker.match(text)
        if match and match[1] not in self._openers:
            return match.end()
        return next((len(ending) for ending in self._answer_endings if text.startswith(ending)), 0)

    def _escape(self, value: Any) -> Any:
        """Escape the markers and sentinels in every string of a JSON value."""
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if isinstance(value, str):
            return self._needs_escape.sub(self._escape_match, value)
        return value

    def _escape_match(self, match: re.Match[str]) -> str:
        return f"{_ESCAPE_PREFIX}{self._escape_numbers[match[0]]:06}"

    def _unescape(self, text: str) -> str:
        return _ESCAPE_PATTERN.sub(lambda match: self._escaped_texts[int(match[1])], text)


def _without_tags(text: str) -> str:
    return _GENERATION_TAG.sub("", text)


def _end_of_prefix(text: str, prefix: str) -> int | None:
    """Return where `prefix` ends in `text`, if that starts with it, generation tags aside."""
    plain = _without_tags(prefix)
    if not _without_tags(text).startswith(plain):
        return None
    end = len(plain)
    for tag in _GENERATION_TAG.finditer(text):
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


def _generation_sections(
    text: str, before: SpanStyle | None, after: SpanStyle | None, in_block: bool
) -> tuple[list[tuple[int, SpanStyle | None]], bool]:
    """Divide a fixed text at its generation tags. Also return whether a block is still open.

    Each section has its end in the text without tags, and the style of the message whose block it
    lies in: that of the message `before` the text, of the one `after` it, or None.
    """
    items = _GENERATION_TAG.split(text)  # The tags are at the odd indices.
    sections, stop = [], 0
    owner = before if in_block else None
    for i, item in enumerate(items):
        if i % 2 == 0:
            stop += len(item)
            sections.append((stop, owner))
        elif item == GENERATION_START:
            # A block that also ends in this text held an empty message, which left no trace.
            in_block, owner = True, before if GENERATION_END in items[i:] else after
        else:
            in_block, owner = False, None
    return sections, in_block
