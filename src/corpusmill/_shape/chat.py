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

Either way, the <|end|> after the answer is trained on too, or the model would never learn to stop.

This module imports Jinja, so the code for plain text must import it late.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import lru_cache
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from corpusmill._base.errors import CorpusmillError, first_line
from corpusmill._shape.chat_templates import BUILT_IN
from corpusmill._shape.context import Markers
from corpusmill._shape.conversations import Message
from corpusmill._shape.records import BadRecordError
from corpusmill._tokenize.spans import CONTENT, Span, SpanStyle

# These four are noncharacters, which Unicode reserves for a program's internal use.
_SENTINELS = "\ufdd0\ufdd1\ufdd2\ufdd3"
_GENERATION_START, _GENERATION_END = "\ufdd0", "\ufdd1"
_GENERATION_TAG = re.compile(f"([{_GENERATION_START}{_GENERATION_END}])")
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
_TRIMS = (str, str.strip, str.lstrip, str.rstrip)
_UNTRAINED = SpanStyle()
# A corpus must not depend on the day when it was made. Llama 3's template defaults to this date.
_FIXED_DATE = datetime(2024, 7, 26)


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

    def __init__(self, source: str, token_names: dict[str, str], markers: Markers) -> None:
        self._template = _compile(source, token_names)
        self._markers = markers
        self._is_built_in = source in BUILT_IN.values()
        # If "tools" is not among these, for example, the template cannot be showing the tools.
        self.identifiers = set(re.findall(r"\w+", source))
        self._escaped_texts = [*markers.ids, _ESCAPE_PREFIX, *_SENTINELS]
        self._escape_numbers = {text: number for number, text in enumerate(self._escaped_texts)}
        self._needs_escape = re.compile("|".join(map(re.escape, self._escaped_texts)))
        self._leading_marker = re.compile(rf"\s*{markers.pattern.pattern}")
        self._skeleton = lru_cache(1024)(self._find_skeleton)
        self._cached_fixed_spans = lru_cache(256)(self._fixed_spans)
        self._find_turn_markers()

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

    def _fixed_texts_for(self, roles: tuple[str, ...]) -> list[str]:
        skeleton = self._skeleton(roles)
        return list(map(_without_tags, skeleton.fixed_texts)) if skeleton else [""]

    def text(self, messages: list[Message], **variables: Any) -> str:
        """Render a chat as `transformers` would."""
        return _without_tags(self._render(messages, variables))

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
            replacement = {key: value for key, value in message.items() if key not in _BODY_KEYS}
            replacement["content"] = _PLACEHOLDER.format(0)
            other = self._render(
                [*messages[:index], replacement, *messages[index + 1 :]], variables
            )
            if other != text:  # Otherwise the template leaves this message out.
                start, stop = _locate_message(text, other, message["content"].strip(), markers)
                ranges.append((start, stop, index))
        fixed_texts, shown, position = [], [], 0
        for start, stop, index in sorted(ranges):
            fixed_texts.append(text[position:start])
            shown.append((index, text[max(position, start) : stop]))
            position = max(position, stop)
        return SplitChat([*fixed_texts, text[position:]], shown)

    def _fixed_spans(
        self, fixed_texts: tuple[str, ...], styles: tuple[SpanStyle, ...]
    ) -> list[list[Span]]:
        """Return the spans of each fixed text, given the styles of the messages between them.

        Fixed text is trained on where it ends a trained message, and where it lies in such a
        message's `{% generation %}` block.
        """
        all_spans, in_block = [], False
        for text, (before, after) in zip(fixed_texts, pairwise([None, *styles, None]), strict=True):
            plain = _without_tags(text)
            ending = self._ending_length(plain) if before and before.weight else 0
            sections, in_block = _generation_sections(text, before, after, in_block)
            spans, start = [], 0
            for stop, owner in [(ending, before), *sections]:
                style = _UNTRAINED
                if owner and owner.weight:
                    style = owner._replace(flags=owner.flags & ~CONTENT)
                spans += self._markers.split(plain[start:stop], style)
                start = max(start, stop)
            all_spans.append(spans)
        return all_spans

    def _ending_length(self, text: str) -> int:
        """Return how many characters of the fixed text after an answer serve to end the answer."""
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
        elif item == _GENERATION_START:
            # A block that also ends in this text held an empty message, which left no trace.
            in_block, owner = True, before if _GENERATION_END in items[i:] else after
        else:
            in_block, owner = False, None
    return sections, in_block


def _compile(source: str, token_names: dict[str, str]) -> Callable[..., str]:
    """Compile a template in Jinja's sandbox, set up as `transformers` sets it up."""
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _raise_exception, "strftime_now": _FIXED_DATE.strftime}
    sandbox.globals |= token_names
    sandbox.globals |= {"tools": None, "documents": None, "add_generation_prompt": False}
    try:
        template = sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise CorpusmillError(
            f"The chat template, line {error.lineno}: {error.message}. "
            "Mend it, or give another with --chat-template."
        ) from None
    template.globals = dict(template.globals)  # It was a ChainMap, which is slow to copy each time.
    return template.render


class _GenerationBlock(Extension):
    """Renders `{% generation %}` and `{% endgeneration %}`, which mark an answer, as sentinels."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start, end = (
            jinja2.nodes.Output([jinja2.nodes.TemplateData(tag)]).set_lineno(line)
            for tag in (_GENERATION_START, _GENERATION_END)
        )
        return [start, jinja2.nodes.Scope(body).set_lineno(line), end]


class _Sandbox(ImmutableSandboxedEnvironment):
    """Remembers which attributes of a class are safe, since checking takes most of a rendering."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._is_safe: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, type):  # For a class itself, the answer does not follow from its type.
            return super().is_safe_attribute(obj, attr, value)
        is_safe = self._is_safe.get((type(obj), attr))
        if is_safe is None:
            is_safe = self._is_safe[type(obj), attr] = super().is_safe_attribute(obj, attr, value)
        return is_safe


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """This replaces Jinja's `tojson`, which escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
