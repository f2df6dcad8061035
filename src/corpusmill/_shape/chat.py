"""Marking a rendered chat's targets, which are all that the model must write.

They begin where the generation prompt ends, which may be before the answer, as with a <think> of
the template's. And they go on to the marker after it, or the model would never learn to stop:

    rendered   user: Hi<|end|>assistant: Hello<|end|>
    targets                              Hello<|end|>

This module imports Jinja, so the code for plain text must import it late.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

from corpusmill._shape.chat_templates import Message
from corpusmill._shape.context import Markers
from corpusmill._shape.jinja import GENERATION_END, GENERATION_START
from corpusmill._shape.rendering import (
    GENERATION_TAG,
    ChatRenderer,
    without_tags,
)
from corpusmill._tokenize.spans import CONTENT, Span, SpanStyle

_UNTRAINED = SpanStyle()


class ChatTemplate(ChatRenderer):
    """A chat template that also knows which of its own texts belong to an answer."""

    def __init__(
        self,
        source: str,
        token_names: dict[str, str],
        markers: Markers,
        trains_spaced_eos: bool = True,
    ) -> None:
        super().__init__(source, token_names, markers)
        self._eos = token_names.get("eos_token", "")
        self._eos_after_closer = re.compile(r"\s*" * trains_spaced_eos + re.escape(self._eos))
        self._leading_marker = re.compile(rf"\s*{markers.pattern.pattern}")
        self._cached_fixed_spans = lru_cache(256)(self._fixed_spans)
        self._find_turn_markers()

    def _find_turn_markers(self) -> None:
        """Learn from two tiny chats which markers open a turn, and how an answer ends."""
        after_question = self.fixed_texts_for(("user",))[-1]
        exchange = self.fixed_texts_for(("user", "assistant"))
        before_question, after_answer = exchange[0], exchange[-1]
        markers_in = self.markers.pattern.findall
        closers = {*markers_in(after_answer), *markers_in(after_question)[:1]}
        self._openers = set(markers_in(before_question)) - closers

        closer = self.markers.pattern.search(after_answer)
        self.end_marker = closer[0] if closer else None  # This marker ends an answer.
        self._answer_endings = []  # An answer ends with the first of these that follows it.
        if closer:
            self._answer_endings += [after_answer[: closer.end()], after_answer[: closer.start()]]
        self._answer_endings.append(after_answer.rstrip() or after_answer)

    def spans(
        self, messages: list[Message], styles: Sequence[SpanStyle], variables: dict[str, Any]
    ) -> tuple[list[Span], int]:
        """Return a chat's spans, given each message's style, and how many messages they show."""
        chat = None if variables else self.split_by_skeleton(messages)
        if chat:
            shown_styles = tuple([styles[index] for index, _ in chat.messages])
            first, *others = self._cached_fixed_spans(tuple(chat.fixed_texts), shown_styles)
            spans = list(first)
            for (_, text), style, after in zip(chat.messages, shown_styles, others, strict=True):
                spans.append((text, style))
                spans += after
        else:
            chat = self.split_by_difference(self.escape(messages), self.escape(variables))
            shown_styles = tuple([styles[index] for index, _ in chat.messages])
            spans, *others = self._fixed_spans(tuple(chat.fixed_texts), shown_styles)
            for (_, text), style, after in zip(chat.messages, shown_styles, others, strict=True):
                # The template may have put markers inside a message, such as around a tool call.
                spans += self.markers.split(without_tags(text), style) + after
            spans = [(self.unescape(s) if isinstance(s, str) else s, style) for s, style in spans]
        return spans, len(dict(chat.messages))  # A template may show one message twice.

    def _fixed_spans(
        self, fixed_texts: tuple[str, ...], styles: tuple[SpanStyle, ...]
    ) -> list[list[Span]]:
        """Return the spans of each fixed text, given the styles of the messages between them.

        Fixed text is trained on where it ends a trained message, where it lies between one and its
        generation prompt, and where it lies in such a message's `{% generation %}` block.
        """
        all_spans, in_block = [], False
        for text, (before, after) in zip(fixed_texts, pairwise([None, *styles, None]), strict=True):
            plain = without_tags(text)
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
                spans += self.markers.split(plain[start:stop], style)
                start = max(start, stop)
            all_spans.append(spans)
        return all_spans

    def _lead_length(self, text: str) -> int:
        """Return how many characters of the fixed text before an answer the model must write."""
        if not self.after_question or not text.startswith(self.after_question):
            return 0
        lead = text.removeprefix(self.after_question)
        return len(lead) if self.is_models(lead) else 0

    def _ending_length(self, text: str) -> int:
        """Return how many characters of the fixed text after an answer serve to end the answer."""
        return self._closer_length(text) + len(self._after_closer(text))

    def _after_closer(self, text: str) -> str:
        """Return the EOS, with the white space before it, if that follows on another closer.

        Command R7B's <|END_RESPONSE|> and Phi-3's <|end|> are such closers.
        """
        length = self._closer_length(text)
        if not length or self._eos not in self.markers.ids or text[:length].endswith(self._eos):
            return ""
        found = self._eos_after_closer.match(text, length)
        return found[0] if found else ""

    def _closer_length(self, text: str) -> int:
        match = self._leading_marker.match(text)
        if match and match[1] not in self._openers:
            return match.end()
        return next((len(ending) for ending in self._answer_endings if text.startswith(ending)), 0)


def _generation_sections(
    text: str, before: SpanStyle | None, after: SpanStyle | None, in_block: bool
) -> tuple[list[tuple[int, SpanStyle | None]], bool]:
    """Divide a fixed text at its generation tags. Also return whether a block is still open.

    Each section has its end in the text without tags, and the style of the message whose block it
    lies in: that of the message `before` the text, of the one `after` it, or None.
    """
    items = GENERATION_TAG.split(text)  # The tags are at the odd indices.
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
