"""Turning a read hook's regions into the spans of a document.

`TurnParser` checks what the hook gave, cleans each region's text, and settles its loss weight and
attention. `DocumentBuilder` then joins the regions as the mode asks, with the separators or the
chat template's text between them.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from corpusmill._integrations.modelzoo.hooks import SemanticDataArray
from corpusmill._integrations.modelzoo.shape_settings import ModelZooSettings
from corpusmill._read.records import BadRecordError, LeftOutError, as_text
from corpusmill._shape.chat import ChatTemplate
from corpusmill._shape.chat_templates import BUILT_IN, templates_in, token_names
from corpusmill._shape.cleaning import fix_text
from corpusmill._shape.context import ShapeContext
from corpusmill._shape.hook import HOOK_FAILED
from corpusmill._tokenize.spans import (
    BREAK,
    CHAT,
    CONTENT,
    FRAME,
    IMAGE,
    TAKES_ONE,
    UNATTENDED,
    VERBATIM,
    Ids,
    MarkedDocument,
    Span,
    SpanStyle,
)

_TRAINED_TURN_TYPES = (None, "assistant", "completion", "chosen", "rejected")
_PER_REGION_KEYS = ("semantic_loss_weight", "semantic_drop_mask", "semantic_attention_mask")
_TEMPLATE_STYLE = SpanStyle()  # A separator or a template's own text is not trained on.
_IMAGE_PLACEHOLDER = "\ufdd4"  # This noncharacter stands for an image while a chat is rendered.

# These are ModelZoo's rules for WikiText, in its order: some replacements, trimming inside pairs of
# brackets or quotes, and more replacements. They leave more spaces than --wikitext-detokenize does.
_WIKITEXT_FIRST = [
    ("s '", "s'"),
    *((f" @{sign}@ ", sign) for sign in "-,."),
    *((f" {sign} ", f"{sign} ") for sign in ":;.!?,"),
]
_WIKITEXT_PAIRS = {
    closer: re.compile(f"{re.escape(opener)}([^{re.escape(closer)}]*+){re.escape(closer)}")
    for opener, closer in ("()", "[]", "{}", '""', "''")
}
_WIKITEXT_LAST = [
    ("= = = =", "===="),
    ("= = =", "==="),
    ("= =", "=="),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
]


def _detokenize_wikitext(text: str) -> str:
    for old, new in _WIKITEXT_FIRST:
        text = text.replace(old, new)
    for closer, pair in _WIKITEXT_PAIRS.items():
        # Past the last closer, every opener would be searched to the end, in quadratic time.
        end = text.rfind(closer) + 1
        text = pair.sub(lambda m: m[0][0] + m[1].strip() + m[0][-1], text[:end]) + text[end:]
    for old, new in _WIKITEXT_LAST:
        text = text.replace(old, new)
    return text


def chars_and_bytes(text: str) -> tuple[int, int]:
    """Return the text's length in characters and in UTF-8 bytes."""
    return len(text), len(text if text.isascii() else text.encode(errors="surrogatepass"))


def hook_error(what: str) -> BadRecordError:
    return BadRecordError(HOOK_FAILED, f"the read hook gave {what}. Mend the hook")


class Region(NamedTuple):
    """A cleaned text or an image, with its loss weight and attention in `style`."""

    name: str
    text: str  # For an image, this is its path.
    style: SpanStyle
    include_tags: bool


class Turn(NamedTuple):
    type: str | None
    regions: list[Region]


class TurnParser:
    """Checks and cleans the turns that a read hook gives."""

    def __init__(self, settings: ModelZooSettings) -> None:
        self._settings = settings

    def parse(self, array: SemanticDataArray) -> tuple[list[Turn], list[int]]:
        """Return the turns, and their text's characters and bytes before and after cleaning."""
        sizes = [0, 0, 0, 0]
        return [self._parse_turn(turn, sizes) for turn in array], sizes

    def _parse_turn(self, turn: dict[str, Any], sizes: list[int]) -> Turn:
        turn_type, content = turn.get("type"), turn.get("content")
        if not isinstance(content, list) or not all(isinstance(region, dict) for region in content):
            raise hook_error("a turn whose content is not a list of regions such as {'text': ...}")
        for key in _PER_REGION_KEYS:
            values = turn.get(key)
            if values and (not isinstance(values, list) or len(values) != len(content)):
                raise hook_error(f"a {key} that is not a list with one entry for each region")

        regions = []
        for index, region in enumerate(content):
            names = [name for name in region if name != "include_tags"]
            if len(names) != 1:
                raise hook_error(f"a region with {len(names)} names")
            name = names[0]
            if self._look_up("semantic_drop_mask", turn, index, name, default=False):
                continue
            text = as_text(region[name], name)
            if not text:
                if self._settings.mode == "pretraining":
                    continue
                raise LeftOutError("empty", f"the region {name} of a {turn_type} turn is empty")
            style = self._style(turn, index, name)
            if name != "image":
                text = self._clean(text, sizes)
            regions.append(Region(name, text, style, bool(region.get("include_tags"))))
        return Turn(turn_type, regions)

    def _look_up(self, key: str, turn: dict[str, Any], index: int, name: str, default: bool) -> Any:
        """Return a region's value from the turn's list, or else from the configuration's map."""
        if turn.get(key):
            return turn[key][index]
        return getattr(self._settings, key).get(name, default)

    def _style(self, turn: dict[str, Any], index: int, name: str) -> SpanStyle:
        is_pretraining = self._settings.mode == "pretraining"
        is_trained = is_pretraining or turn.get("type") in _TRAINED_TURN_TYPES
        weight = self._look_up("semantic_loss_weight", turn, index, name, default=is_trained)
        is_number = isinstance(weight, int | float | np.number | np.bool_)
        if not is_number or float(weight) % 1 or abs(float(weight)) >= 2**15:
            raise hook_error(f"the loss weight {weight!r}, and the files hold whole numbers")
        if name == "image":
            weight, flags = 0, IMAGE
        else:
            weight, flags = (1 if self._settings.ignores_weights else int(weight)), CONTENT
        if not self._look_up("semantic_attention_mask", turn, index, name, default=True):
            flags |= UNATTENDED
        # All regions have the same claim, so a token on a border goes to the earlier one.
        return SpanStyle(
            name if is_pretraining else str(turn.get("type")), weight, flags, priority=1
        )

    def _clean(self, text: str, sizes: list[int]) -> str:
        """Return the cleaned text, and add its sizes before and after to `sizes`."""
        cleaned = text
        if self._settings.ftfy_normalizer:
            cleaned = fix_text(cleaned, normalization=self._settings.ftfy_normalizer)
        if self._settings.wikitext_detokenize:
            cleaned = _detokenize_wikitext(cleaned)
        before = chars_and_bytes(text)
        after = before if cleaned is text else chars_and_bytes(cleaned)
        for index, size in enumerate((*before, *after)):
            sizes[index] += size
        return cleaned


def _ids(*ids: int) -> Ids:
    return np.array(ids, np.uint32)


def _marker_style(style: SpanStyle) -> SpanStyle:
    """Return the style of a tag or closing token that belongs to a region of this style.

    It shares the region's loss weight. It is not content, so truncation leaves it in place.
    """
    return style._replace(flags=0 if style.flags & IMAGE else style.flags & ~CONTENT)


class DocumentBuilder:
    """Joins turns into a document for pretraining, fine-tuning or DPO."""

    def __init__(self, settings: ModelZooSettings, context: ShapeContext) -> None:
        assert context.tokenizer
        self._settings = settings
        self._context = context
        self._markers = context.markers
        self._prefix, self._suffix = context.tokenizer.prefix, context.tokenizer.suffix
        image_id = int(context.markers.ids.get(settings.image_token, _ids(0))[0])
        self._image_ids = np.full(settings.num_patches, image_id, np.uint32)

    def build(self, turns: list[Turn]) -> MarkedDocument:
        if self._settings.mode == "pretraining":
            return self._pretraining(turns)
        if self._settings.mode == "dpo":
            return self._preference_pair(turns)
        if turns[0].type in ("prompt", "completion"):
            return self._prompt_completion(turns)
        return self._chat(turns)

    @cached_property
    def _template(self) -> ChatTemplate:
        config = self._context.config
        source = self._settings.chat_template
        source = source or templates_in(config).get("default", BUILT_IN["chatml"])
        return ChatTemplate(source, token_names(config), self._markers)

    def _region_spans(self, region: Region, opening_tag: str, closing_tag: str) -> list[Span]:
        """Return a region's span, between its tags if it asks for them. `{}` is its name."""
        span: Span = (self._image_ids if region.name == "image" else region.text, region.style)
        if not region.include_tags:
            return [span]
        style = _marker_style(region.style)
        opening = self._markers.split(opening_tag.format(region.name), style)
        closing = self._markers.split(closing_tag.format(region.name), style)
        return [*opening, span, *closing]

    def _turn_spans(self, turn: Turn) -> list[Span]:
        return [span for r in turn.regions for span in self._region_spans(r, "<{}>", "</{}>")]

    def _pretraining(self, turns: list[Turn]) -> MarkedDocument:
        regions = [region for turn in turns for region in turn.regions]
        if self._settings.chunk_len_to_split:
            spans = list(self._split_text("".join(region.text for region in regions)))
        else:
            spans = [span for r in regions for span in self._region_spans(r, "<|{}|>", "<|{}|>")]
        return MarkedDocument(spans)

    def _split_text(self, text: str) -> Iterator[Span]:
        """Split at the first space after every `chunk_len_to_split` characters.

        ModelZoo tokenizes each part as a text of its own, so the tokenizer's special tokens go
        between the parts.
        """
        style = SpanStyle.of("text", True)
        prefix = self._prefix[1:] if self._settings.remove_bos_in_chunks else self._prefix
        between = _ids(*self._suffix, *prefix) if self._suffix or prefix else BREAK
        start = 0
        while (end := text.find(" ", start + self._settings.chunk_len_to_split)) >= 0:
            yield text[start:end], style
            yield between, FRAME._replace(weight=1)
            start = end
        yield text[start:], style

    def _prompt_completion(self, turns: list[Turn]) -> MarkedDocument:
        """Follow each prompt with the separator, and each completion with EOS."""
        eos = [] if self._settings.eos_id is None else [self._settings.eos_id]
        spans: list[Span] = [(_ids(*self._prefix), FRAME)]
        for turn in turns:
            spans += self._turn_spans(turn)
            if turn.type == "prompt":
                spans += self._markers.split(self._settings.sep_token, _TEMPLATE_STYLE)
            elif turn.type == "completion":
                spans.append((_ids(*eos), _marker_style(spans[-1][1])))
            else:
                raise hook_error(f"a turn of type {turn.type} among prompts and completions")
        suffix = [] if self._suffix == eos else self._suffix  # The EOS is not doubled.
        spans.append((_ids(*suffix), _TEMPLATE_STYLE))
        return MarkedDocument(spans, VERBATIM)

    def _chat(self, turns: list[Turn]) -> MarkedDocument:
        """Render the turns with the chat template, and give each the text that closes it.

        As in ModelZoo, a turn extends through the next `end_of_turn_token`. If the template does
        not write that more than once, a turn extends by one token instead.
        """
        template_texts, rendered_turns = self._render(turns)
        ending = self._settings.end_of_turn_token
        has_endings = bool(ending) and sum(text.count(ending) for text in template_texts) > 1
        spans = self._markers.split(template_texts[0], _TEMPLATE_STYLE)
        for turn_spans, following in zip(rendered_turns, template_texts[1:], strict=True):
            spans += turn_spans
            if turn_spans and following:
                style = _marker_style(turn_spans[-1][1])
                if has_endings and ending in following:
                    end = following.index(ending) + len(ending)
                    spans += self._markers.split(following[:end], style)
                    following = following[end:]
                else:
                    spans.append(("", style._replace(flags=style.flags | TAKES_ONE)))
            spans += self._markers.split(following, _TEMPLATE_STYLE)
        return MarkedDocument(spans, VERBATIM | CHAT)

    def _render(self, turns: list[Turn]) -> tuple[list[str], list[list[Span]]]:
        """Return the template's own texts, and the spans of the turns that lie between them."""
        if not all(isinstance(turn.type, str) for turn in turns):
            raise hook_error("a turn without a type")
        spans = [self._turn_spans(turn) for turn in turns]
        messages = [
            {"role": turn.type, "content": "".join(_span_texts(turn_spans))}
            for turn, turn_spans in zip(turns, spans, strict=True)
        ]
        template_texts, contents = self._template.split(messages)
        return template_texts, [_trim_spans(spans[index], text) for index, text in contents]

    def _preference_pair(self, turns: list[Turn]) -> MarkedDocument:
        """Render the prompt with each answer, as two sequences. An answer includes what follows."""
        texts = {turn.type: "".join(r.text for r in turn.regions).strip() for turn in turns}
        if texts.keys() != {"prompt", "chosen", "rejected"}:
            raise hook_error("other turns than one each of prompt, chosen and rejected")
        if not all(texts.values()):
            raise LeftOutError("empty", "the prompt or an answer is empty")
        spans: list[Span] = []
        for sequence, side in enumerate(("chosen", "rejected")):
            prompt_style = SpanStyle("prompt", 0, CONTENT, sequence)
            answer_style = SpanStyle(side, 1, CONTENT, sequence, priority=1)
            messages = [
                {"role": "user", "content": texts["prompt"]},
                {"role": "assistant", "content": texts[side]},
            ]
            template_texts, contents = self._template.split(messages)
            spans += self._markers.split(template_texts[0], prompt_style)
            for (index, text), following in zip(contents, template_texts[1:], strict=True):
                style = answer_style if index else prompt_style
                spans += [(text, style), *self._markers.split(following, style)]
        return MarkedDocument(spans, VERBATIM | CHAT)


def _span_texts(spans: list[Span]) -> list[str]:
    return [value if isinstance(value, str) else _IMAGE_PLACEHOLDER for value, _ in spans]


def _trim_spans(spans: list[Span], rendered: str) -> list[Span]:
    """Trim a turn's spans to the part of its text that the chat template rendered.

    If a template strips the spans " Look" and " here ", they become "Look" and " here".
    """
    if len(spans) == 1 and isinstance(spans[0][0], str):
        return [(rendered, spans[0][1])]
    texts = _span_texts(spans)
    offset = "".join(texts).find(rendered)
    if offset < 0:
        raise BadRecordError(
            "template-failed",
            "the chat template rewrites a turn of several regions, so they cannot be told apart. "
            "Give a chat_template that keeps the text",
        )
    bounds = np.maximum(np.cumsum([0, *map(len, texts)]) - offset, 0).tolist()
    return [
        (rendered[start:stop] if isinstance(value, str) else value, style)
        for (value, style), (start, stop) in zip(spans, pairwise(bounds), strict=True)
    ]
