"""A rendered chat in spans, with no help from its template.

The template is first run on stand-ins for the messages' texts. That shows its own text for these
roles, and the real rendering is matched against it. Where a template does more with a message than
trim it, as with tool calls and reasoning, the message's place is what changes when it is replaced.
"""

import os
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from corpusmill._base.errors import first_line
from corpusmill._shape.chat_templates import BUILT_IN
from corpusmill._shape.context import Markers
from corpusmill._shape.jinja import GENERATION_OFF, GENERATION_ON, compiled
from corpusmill._shape.messages import Message
from corpusmill._shape.records import BadRecordError
from corpusmill._tokenize.spans import CONTENT, Span, SpanStyle

# The template's own texts, and between them the number and the text of each message.
Rendered = tuple[list[str], list[tuple[int, str]]]

_STAND_IN = "\ufdd2{}\ufdd3"
_STAND_INS = re.compile("\ufdd2(\\d+)\ufdd3")
_SIGNS = re.compile(f"([{GENERATION_ON}{GENERATION_OFF}])")
# Hides a typed marker from the search for the template's. Digits pass through any filter.
_ESCAPE = "7305918246031975"
_ESCAPED = re.compile(rf"{_ESCAPE}(\d{{6}})")
_SPOKEN = ("content", "tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
_TRIMS = (str, str.strip, str.lstrip, str.rstrip)
_FIXED = SpanStyle()


class ChatTemplate:
    def __init__(self, source: str, names: dict[str, str], markers: Markers) -> None:
        self._template, self._markers = compiled(source, names), markers
        self._is_verbatim = source in BUILT_IN.values()  # so the skeleton tells all
        self.words = set(re.findall(r"\w+", source))
        self._hidden = [*markers.ids, _ESCAPE, *map(chr, range(0xFDD0, 0xFDD4))]
        self._to_hide = re.compile("|".join(map(re.escape, self._hidden)))
        self._numbers = {text: number for number, text in enumerate(self._hidden)}
        self._skeleton = lru_cache(1024)(self._find_skeleton)
        self._known_frame = lru_cache(256)(self._frame)
        self._first_marker = re.compile(rf"\s*{markers.pattern.pattern}")
        self._learn_endings()

    def _learn_endings(self) -> None:
        asked, answered = (
            [_SIGNS.sub("", text) for text in (self._skeleton(roles) or ([""], []))[0]]
            for roles in (("user",), ("user", "assistant"))
        )
        find, ending = self._markers.pattern.findall, answered[-1]
        self._openers = set(find(answered[0])) - {*find(ending), *find(asked[-1])[:1]}
        closer = self._markers.pattern.search(ending)
        self.closer = closer[0] if closer else None
        self._endings = [ending[: closer.end()], ending[: closer.start()]] if closer else []
        self._endings += [ending.rstrip() or ending]

    def text(self, messages: list[Message], **extras: Any) -> str:
        return _SIGNS.sub("", self._render(messages, extras))

    def apart(self, messages: list[Message]) -> Rendered:
        """For a caller that marks the text itself."""
        fixed, said = self._by_skeleton(messages) or self._by_difference(messages, {})
        return [_SIGNS.sub("", text) for text in fixed], said

    def _render(self, messages: list[Message], extras: dict[str, Any]) -> str:
        try:
            return self._template(messages=messages, **extras)
        except Exception as error:  # a template can run into any
            raise BadRecordError(
                "template-failed",
                f"the chat template refuses this chat ({first_line(error)}). "
                "Mend the record or the template",
            ) from None

    def spans(
        self, messages: list[Message], styles: Sequence[SpanStyle], extras: dict[str, Any]
    ) -> tuple[list[Span], int]:
        """And how many messages they show. A trained one's style covers its closing token too."""
        rendered = None if extras else self._by_skeleton(messages)
        fixed, said = rendered or self._by_difference(self._hide(messages), self._hide(extras))
        order = tuple([styles[number] for number, _ in said])
        if rendered:
            first, *others = self._known_frame(tuple(fixed), order)
            spans = list(first)
            for (_, text), style, after in zip(said, order, others, strict=True):
                spans.append((text, style))
                spans += after
        else:
            spans, *others = self._frame(tuple(fixed), order)
            for (_, text), style, after in zip(said, order, others, strict=True):
                spans += self._markers.split(_SIGNS.sub("", text), style) + after
            spans = [(self._reveal(s) if isinstance(s, str) else s, style) for s, style in spans]
        return spans, len(dict(said))

    def _frame(self, fixed: tuple[str, ...], styles: tuple[SpanStyle, ...]) -> list[list[Span]]:
        """The template's own texts as spans, given the styles of the messages between them."""
        frame, inside = [], False
        for text, (before, after) in zip(fixed, pairwise([None, *styles, None]), strict=True):
            spans, inside = self._fixed_spans(text, before, after, inside)
            frame.append(spans)
        return frame

    def _fixed_spans(
        self, text: str, before: SpanStyle | None, after: SpanStyle | None, inside: bool
    ) -> tuple[list[Span], bool]:
        """The template's text between two messages, and whether a generation block is open."""
        items = _SIGNS.split(text)
        plain = "".join(items[0::2])
        closing = self._closing(plain) if before and before.weight else 0
        edges: list[tuple[int, SpanStyle | None]] = []
        # A generation block belongs to the message inside it.
        owner, at = before if inside else None, 0
        for number, item in enumerate(items):
            if number % 2:
                inside = item == GENERATION_ON
                is_own = GENERATION_OFF in items[number:]  # an empty message leaves no place
                owner = (before if is_own else after) if inside else None
            else:
                edges.append((at := at + len(item), owner))
        spans, at = [], 0
        for end, owner in [(closing, before), *edges]:
            is_trained = owner is not None and owner.weight
            style = owner._replace(flags=owner.flags & ~CONTENT) if owner and is_trained else _FIXED
            spans += self._markers.split(plain[at:end], style)
            at = max(at, end)
        return spans, inside

    def _closing(self, text: str) -> int:
        """How much of the text after an answer ends it."""
        found = self._first_marker.match(text)
        if found and found[1] not in self._openers:
            return found.end()
        return next((len(ending) for ending in self._endings if text.startswith(ending)), 0)

    def _find_skeleton(self, roles: tuple[str, ...]) -> tuple[list[str], list[int]] | None:
        if any(map(self._to_hide.search, roles)):
            return None
        messages = [{"role": role, "content": _STAND_IN.format(i)} for i, role in enumerate(roles)]
        try:
            items = _STAND_INS.split(self._render(messages, {}))
        except BadRecordError:
            return None
        order = list(map(int, items[1::2]))
        return (items[0::2], order) if max(order, default=0) < len(roles) else None

    def _by_skeleton(self, messages: list[Message]) -> Rendered | None:
        if sum(map(len, messages)) != 2 * len(messages):
            return None
        skeleton = self._skeleton(tuple([message["role"] for message in messages]))
        if skeleton and self._is_verbatim:
            return skeleton[0], [(number, messages[number]["content"]) for number in skeleton[1]]
        text = self._render(messages, {})
        if skeleton is None or not text.startswith(skeleton[0][0]):
            return None
        fixed, said, at = skeleton[0], [], len(skeleton[0][0])
        for number, after in zip(skeleton[1], fixed[1:], strict=True):
            content = messages[number]["content"]
            for trim in _TRIMS:
                if text.startswith((shown := trim(content)) + after, at):
                    break
            else:
                return None
            said.append((number, shown))
            at += len(shown) + len(after)
        return (fixed, said) if at == len(text) else None

    def _by_difference(self, messages: list[Message], extras: dict[str, Any]) -> Rendered:
        text, places = self._render(messages, extras), []
        markers = [found.span() for found in self._markers.pattern.finditer(text)]
        for number, message in enumerate(messages):
            silent = {key: value for key, value in message.items() if key not in _SPOKEN}
            silent["content"] = _STAND_IN.format(0)
            other = self._render([*messages[:number], silent, *messages[number + 1 :]], extras)
            start = len(os.path.commonprefix([text, other]))
            stop = len(text) - len(os.path.commonprefix([text[start:][::-1], other[start:][::-1]]))
            if text != other:
                # What the template would write anyway, such as <think>, the message may hold too.
                content = message["content"].strip()
                at = text.find(content, max(stop - len(content), 0), start + len(content))
                if at >= 0:
                    start, stop = at, at + len(content)
                start = next((a for a, b in markers if a < start < b), start)
                places.append((start, next((b for a, b in markers if a < stop < b), stop), number))
        fixed, said, at = [], [], 0
        for start, stop, number in sorted(places):
            fixed.append(text[at:start])
            said.append((number, text[max(at, start) : stop]))
            at = max(at, stop)
        return [*fixed, text[at:]], said

    def _hide(self, value: Any) -> Any:
        return _mapped(value, lambda text: self._to_hide.sub(self._escape, text))

    def _escape(self, found: re.Match[str]) -> str:
        return f"{_ESCAPE}{self._numbers[found[0]]:06}"

    def _reveal(self, text: str) -> str:
        return _ESCAPED.sub(lambda found: self._hidden[int(found[1])], text)


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_mapped(key, change): _mapped(inner, change) for key, inner in value.items()}
    if isinstance(value, list):
        return [_mapped(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value
