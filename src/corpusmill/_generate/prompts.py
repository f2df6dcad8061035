"""Prompts in the form that a model was trained on: plain text, a chat, or a template's fields.

A field is taken as it is typed: cleaning such as --ftfy is not applied to it.
"""

from collections.abc import Mapping
from functools import cache, cached_property, partial
from typing import NamedTuple

import tokenizers

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.settings import suggestion
from corpusmill._read import fields
from corpusmill._run.folder import PromptTemplate
from corpusmill._run.saved_tokenizer import chat_stop_ids
from corpusmill._shape.chat import ChatTemplate
from corpusmill._shape.chat_templates import Message
from corpusmill._shape.context import Markers
from corpusmill._shape.rendering import TemplateFailedError
from corpusmill._shape.template import parse
from corpusmill._tokenize.encoder import Encoder
from corpusmill._tokenize.spans import MarkedDocument, Span, SpanStyle
from corpusmill._tokenize.tokenizer import Tokenizer

USUAL_TOKENS, MOST_TOKENS = 100, 1000
_FIXED, _TEXT = SpanStyle.of("", False, flags=0), SpanStyle.of("text", False)


class Prompt(NamedTuple):
    """What a model reads, and where it is to stop writing."""

    ids: list[int]
    stop_ids: list[int]
    limit: int
    stop_text: str = ""
    lead: tuple[int, ...] = ()  # The result starts with these of the prompt's ids.
    cut: str = ""  # If the prompt was shortened to fit, this says how.


def written_field(template: PromptTemplate, given: list[str]) -> str:
    """Return the field that the model writes: the first that is not given, or else the last."""
    keys = parse(template.text)[1]
    trained = [key for key in keys if fields.match(template.train_on, key)] or keys
    written = next((key for key in keys if key not in given), trained[-1])
    if written not in trained:
        needed = dict.fromkeys(keys[: keys.index(trained[0])])
        raise CorpusmillError(
            f"The model writes {trained[0]} from {', '.join(needed) or 'nothing'}, and there is no "
            f"{written}. Give it with --field {written}=TEXT, or as a column of --input."
        )
    return written


def template_fields(template: PromptTemplate, given: tuple[str, ...]) -> dict[str, str]:
    """Parse the values of --field, under the names that the template has for them."""
    keys, values = list(dict.fromkeys(parse(template.text)[1])), {}
    for name, _, text in (item.partition("=") for item in given):
        if (key := fields.match(keys, name.strip())) is None:
            raise CorpusmillError(
                f"--field {name} is not in the model's template, which has {', '.join(keys)}."
                f"{suggestion(name, keys) or ' Name one of those.'}"
            )
        values[key] = text
    return values


class Prompter:
    """In a chat or a field, the name of a special token stays text, as it does in `prepare`."""

    def __init__(self, tokenizer: Tokenizer, seq_len: int, tokens: int | None) -> None:
        """`tokens` is the most that the model may write, if the user has said."""
        self._tokenizer, self._info, self._tokens = tokenizer, tokenizer.info, tokens
        self._seq_len = seq_len
        self._room = seq_len - min(tokens or USUAL_TOKENS, seq_len // 2)
        self._backend = tokenizers.Tokenizer.from_buffer(tokenizer.json)
        # Finding these parses the whole tokenizer, which is too slow to do for every prompt.
        self._chat_stop_ids = cache(partial(chat_stop_ids, tokenizer=tokenizer))

    def continuing(self, text: str) -> Prompt:
        info, ids = self._info, self._encode(text)
        if ids[: len(info.prefix)] == info.prefix:  # The user may have typed the BOS.
            ids = ids[len(info.prefix) :]
        stop_ids = [info.eos or 0]
        # A model without a BOS has only ever seen a row begin with text.
        context = (info.prefix + ids) or self._encode("\n") or stop_ids
        limit, cut = self._tokens or USUAL_TOKENS, self._cut_note(context)
        return Prompt(context, stop_ids, limit, lead=tuple(ids), cut=cut)

    def answering(self, chat: ChatTemplate, messages: list[Message], usual_limit: int) -> Prompt:
        """The oldest exchanges are left out until the chat fits. A system message stays."""
        first = int(messages[0]["role"] == "system")
        for start in range(first, len(messages), 2):
            try:
                ids = self._encode_spans(chat.prompt(messages[:first] + messages[start:], _TEXT))
            except TemplateFailedError as error:
                message = f"No prompt can be made: {error.cause}. Try --no-chat."
                raise CorpusmillError(message) from None
            if len(ids) <= self._room:
                break
        cut = self._cut_note(ids)
        if start > first and not cut:
            cut = f"the chat outgrows the model's {self._seq_len:,} tokens, so its start is cut."
        return Prompt(ids, self._chat_stop_ids(chat), self._tokens or usual_limit, cut=cut)

    def filling(self, template: PromptTemplate, values: Mapping[str, str], written: str) -> Prompt:
        """Prompt for one field. If `values` has that too, the model goes on from there."""
        texts, keys = parse(template.text)
        count = keys.index(written)
        kept = {key: values.get(key, "") for key in keys[:count]}
        ids = self._fill(template, kept, count)
        whole, cut_keys = len(ids), []
        while len(ids) > self._room and any(kept.values()):
            named = [k for k in kept if kept[k] and fields.match(template.cut_field, k)]
            key = max(named or kept, key=lambda key: len(kept[key]))
            text = kept[key]
            lost = max(1, (len(ids) - self._room) * len(text) // max(1, len(self._encode(text))))
            kept[key] = text[lost:] if template.cut_side == "start" else text[:-lost]
            cut_keys.append(key)
            ids = self._fill(template, kept, count)
        lead: list[int] = []
        if start := values.get(written):
            begun = self._fill(template, kept, count, start)
            ids, lead = begun, begun[len(ids) :]
        cut = self._cut_note(ids)
        if cut_keys and not cut:
            cut = (
                f"the prompt has {whole:,} tokens and there is room for {self._room:,}, so "
                f"{' and '.join(dict.fromkeys(cut_keys))} is cut at its {template.cut_side}."
            )
        # White space after the last field does not end it, since a field may have several lines.
        after = self._markers.pattern.split(texts[count + 1])[0]
        stop_text = after if after.strip() or count + 1 < len(keys) else ""
        stop_ids = [self._info.eos or 0, *self._info.markers]
        return Prompt(ids, stop_ids, self._tokens or MOST_TOKENS, stop_text, tuple(lead), cut)

    def _fill(
        self, template: PromptTemplate, values: Mapping[str, str], count: int, start: str = ""
    ) -> list[int]:
        """Encode a template up to the field that has `count` others before it, and its `start`."""
        texts, keys = parse(template.text)
        # In training, a space before the field was mostly part of its first token.
        if not start and not template.has_lone_space:
            texts[count] = texts[count].removesuffix(" ")
        spans = self._markers.split(texts[0], _FIXED)
        for key, after in zip(keys[:count], texts[1:], strict=False):
            spans += [(values[key], _TEXT), *self._markers.split(after, _FIXED)]
        # Line breaks are split otherwise at the end of a text, so a digit stands in for the field.
        has_stand_in = not start and texts[count].endswith("\n")
        ids = self._encode_spans([*spans, ("1" if has_stand_in else start, _TEXT)])
        ids, prefix = ids[: len(ids) - has_stand_in], self._info.prefix
        return (ids if ids[: len(prefix)] == prefix else prefix + ids) or self._encode("\n")

    def _cut_note(self, ids: list[int]) -> str:
        if len(ids) < self._seq_len:
            return ""
        return (
            f"the prompt has {len(ids):,} tokens and the model's rows {self._seq_len:,}, so it is "
            f"cut: the model reads only the last {self._seq_len // 2:,}. Shorten the prompt."
        )

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._info, self._tokenizer.json, parse_special=False, fast=False)

    @cached_property
    def _markers(self) -> Markers:
        return Markers(self._encoder.added_tokens)

    def _encode_spans(self, spans: list[Span]) -> list[int]:
        document = MarkedDocument(self._markers.strip_spaces(spans))
        longest = sum(len(content) for content, _ in spans)
        return list(self._encoder.encode([self._encoder.split(document, longest)]).ids.tolist())

    def _encode(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)
