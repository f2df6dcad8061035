"""Turns to spans, for each of ModelZoo's modes that trains on regions of text."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np

from corpusmill._modelzoo.shape.regions import Region, Turn, hook_error
from corpusmill._modelzoo.shape.settings import ModelZooSettings
from corpusmill._shape.chat import ChatTemplate
from corpusmill._shape.chat_templates import BUILT_IN, templates_in, token_names
from corpusmill._shape.context import ShapeContext
from corpusmill._shape.records import BadRecordError, LeftOutError
from corpusmill._tokenize.spans import (
    BREAK,
    CHAT,
    CONTENT,
    FRAME,
    IMAGE,
    TAKES_ONE,
    VERBATIM,
    MarkedDocument,
    Span,
    SpanStyle,
)

_FIXED = SpanStyle()
_SLOT = "\ufdd4"  # stands for an image while a chat is rendered


def _ids(*ids: int) -> np.typing.NDArray[np.uint32]:
    return np.array(ids, np.uint32)


def _closer(style: SpanStyle) -> SpanStyle:
    return style._replace(flags=0 if style.flags & IMAGE else style.flags & ~CONTENT)


class Texts:
    def __init__(self, shape: ModelZooSettings, context: ShapeContext) -> None:
        assert context.tokenizer
        self._shape, self._context, self._markers = shape, context, context.markers
        self._prefix, self._suffix = context.tokenizer.prefix, context.tokenizer.suffix
        placeholder = int(context.markers.ids.get(shape.image_token, _ids(0))[0])
        self._image = np.full(shape.num_patches, placeholder, np.uint32)

    @cached_property
    def _chat(self) -> ChatTemplate:
        config = self._context.config
        source = self._shape.chat_template or templates_in(config).get(
            "default", BUILT_IN["chatml"]
        )
        return ChatTemplate(source, token_names(config), self._markers)

    def _spans(self, region: Region, tags: tuple[str, str]) -> list[Span]:
        inner: Span = (self._image if region.name == "image" else region.text, region.style)
        if not region.has_tags:
            return [inner]
        before, after = (
            self._markers.split(t.format(region.name), _closer(region.style)) for t in tags
        )
        return [*before, inner, *after]

    def pretraining(self, turns: list[Turn]) -> MarkedDocument:
        regions = [region for turn in turns for region in turn.regions]
        if self._shape.chunk_len_to_split:
            return MarkedDocument(list(self._in_chunks("".join(region.text for region in regions))))
        return MarkedDocument(
            [span for r in regions for span in self._spans(r, ("<|{}|>", "<|{}|>"))]
        )

    def _in_chunks(self, text: str) -> Iterator[Span]:
        """Each is tokenized as a text of its own, special tokens included."""
        shape, style, at = self._shape, SpanStyle.of("text", True), 0
        between = _ids(*self._suffix, *self._prefix[shape.remove_bos_in_chunks :])
        while (end := text.find(" ", at + shape.chunk_len_to_split)) >= 0:
            yield from (
                (text[at:end], style),
                (between if len(between) else BREAK, FRAME._replace(weight=1)),
            )
            at = end
        yield text[at:], style

    def _turn_spans(self, turn: Turn) -> list[Span]:
        return [span for region in turn.regions for span in self._spans(region, ("<{}>", "</{}>"))]

    def finetuning(self, turns: list[Turn]) -> MarkedDocument:
        if turns[0].kind not in ("prompt", "completion"):
            return self._conversation(turns)
        eos = [] if self._shape.eos_id is None else [self._shape.eos_id]
        spans: list[Span] = [(_ids(*self._prefix), FRAME)]
        for turn in turns:
            spans += self._turn_spans(turn)
            if turn.kind == "prompt":
                spans += self._markers.split(self._shape.sep_token, _FIXED)
            elif turn.kind == "completion":
                spans.append((_ids(*eos), _closer(spans[-1][1])))
            else:
                raise hook_error(f"a turn of type {turn.kind} among prompts and completions")
        return MarkedDocument(
            [*spans, (_ids(*self._suffix * (self._suffix != eos)), _FIXED)], VERBATIM
        )

    def _rendered(self, turns: list[Turn]) -> tuple[list[str], list[list[Span]]]:
        """The template's own texts, and between them what it kept of each turn."""
        if not all(isinstance(turn.kind, str) for turn in turns):
            raise hook_error("a turn without a type")
        spans = list(map(self._turn_spans, turns))
        texts = [[s if isinstance(s, str) else _SLOT for s, _ in own] for own in spans]
        messages = [
            {"role": t.kind, "content": "".join(own)} for t, own in zip(turns, texts, strict=True)
        ]
        fixed, said = self._chat.apart(messages)
        return fixed, [_shown(spans[n], texts[n], text) for n, text in said]

    def _conversation(self, turns: list[Turn]) -> MarkedDocument:
        fixed, said = self._rendered(turns)
        ending = self._shape.end_of_turn_token
        has_endings = bool(ending) and sum(text.count(ending) for text in fixed) > 1
        spans = self._markers.split(fixed[0], _FIXED)
        for own, after in zip(said, fixed[1:], strict=True):
            spans += own
            if own and has_endings and ending in after:
                end = after.index(ending) + len(ending)
                spans += self._markers.split(after[:end], _closer(own[-1][1]))
                after = after[end:]
            elif own and after:
                closer = _closer(own[-1][1])
                spans.append(("", closer._replace(flags=closer.flags | TAKES_ONE)))
            spans += self._markers.split(after, _FIXED)
        return MarkedDocument(spans, VERBATIM | CHAT)

    def dpo(self, turns: list[Turn]) -> MarkedDocument:
        texts = {turn.kind: "".join(r.text for r in turn.regions).strip() for turn in turns}
        if texts.keys() != {"prompt", "chosen", "rejected"}:
            raise hook_error("other turns than one each of prompt, chosen and rejected")
        if not all(texts.values()):
            raise LeftOutError("empty", "the prompt or an answer is empty")
        spans: list[Span] = []
        for number, side in enumerate(("chosen", "rejected")):
            asked, answer = (
                SpanStyle("prompt", 0, CONTENT, number),
                SpanStyle(side, 1, CONTENT, number, 1),
            )
            chat = zip(("user", "assistant"), (texts["prompt"], texts[side]), strict=True)
            fixed, said = self._chat.apart([{"role": role, "content": text} for role, text in chat])
            spans += self._markers.split(fixed[0], asked)
            for (message, text), after in zip(said, fixed[1:], strict=True):
                style = answer if message else asked
                spans += [(text, style), *self._markers.split(after, style)]
        return MarkedDocument(spans, VERBATIM | CHAT)


def _shown(spans: list[Span], texts: list[str], shown: str) -> list[Span]:
    """The spans of a turn as far as the template kept them."""
    if len(spans) == 1 and isinstance(spans[0][0], str):
        return [(shown, spans[0][1])]
    if (start := "".join(texts).find(shown)) < 0:
        raise BadRecordError(
            "template-failed",
            "the chat template rewrites a turn of several regions, so they cannot be told apart. "
            "Give a chat_template that keeps the text",
        )
    bounds = pairwise((np.cumsum([0, *map(len, texts)]) - start).tolist())
    return [
        (shown[max(a, 0) : max(b, 0)] if isinstance(span, str) else span, style)
        for (span, style), (a, b) in zip(spans, bounds, strict=True)
    ]
