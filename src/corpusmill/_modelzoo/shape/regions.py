"""A hook's turns, checked, cleaned, and with each region's loss and attention settled."""

import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from corpusmill._modelzoo.shape.settings import ModelZooSettings
from corpusmill._shape.hook import HOOK_FAILED
from corpusmill._shape.mending import mend
from corpusmill._shape.records import BadRecordError, LeftOutError, as_text
from corpusmill._tokenize.spans import CONTENT, IMAGE, UNATTENDED, SpanStyle

_TRAINED = (None, "assistant", "completion", "chosen", "rejected")
_LISTS = ("semantic_loss_weight", "semantic_drop_mask", "semantic_attention_mask")
# ModelZoo's rules, in its order. They leave more spaces than --wikitext-detokenize does.
_BEFORE = [
    ("s '", "s'"),
    *((f" @{c}@ ", c) for c in "-,."),
    *((f" {c} ", f"{c} ") for c in ":;.!?,"),
]
_PAIRS = [
    re.compile(f"{re.escape(a)}([^{re.escape(b)}]*+){re.escape(b)}")
    for a, b in ("()", "[]", "{}", '""', "''")
]
_AFTER = [(" ".join("=" * n), "=" * n) for n in (4, 3, 2)]
_AFTER += [(" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")]


def detokenize(text: str) -> str:
    for old, new in _BEFORE:
        text = text.replace(old, new)
    for pair, closer in zip(_PAIRS, ")]}\"'", strict=True):
        # Past the last closer the search would start again at every opener.
        end = text.rfind(closer) + 1
        text = pair.sub(lambda m: m[0][0] + m[1].strip() + m[0][-1], text[:end]) + text[end:]
    for old, new in _AFTER:
        text = text.replace(old, new)
    return text


class Region(NamedTuple):
    name: str
    text: str  # an image's path
    style: SpanStyle
    has_tags: bool


class Turn(NamedTuple):
    kind: str | None
    regions: list[Region]


def hook_error(what: str) -> BadRecordError:
    return BadRecordError(HOOK_FAILED, f"the read hook gave {what}. Mend the hook")


class Regions:
    def __init__(self, shape: ModelZooSettings) -> None:
        self._shape = shape
        self._steps = [partial(mend, normalization=shape.ftfy_normalizer)] * bool(
            shape.ftfy_normalizer
        )
        self._steps += [partial(detokenize)] * shape.wikitext_detokenize

    def turns(self, given: list[dict[str, Any]]) -> tuple[list[Turn], list[int]]:
        """And the text's characters and bytes, before and after cleaning."""
        sizes = [0, 0, 0, 0]
        return [self._turn(turn, sizes) for turn in given], sizes

    def _turn(self, turn: dict[str, Any], sizes: list[int]) -> Turn:
        shape, kind, content = self._shape, turn.get("type"), turn.get("content")
        if not isinstance(content, list) or not all(isinstance(region, dict) for region in content):
            raise hook_error("a turn whose content is not a list of regions such as {'text': ...}")
        for key in _LISTS:
            if turn.get(key) and (
                not isinstance(turn[key], list) or len(turn[key]) != len(content)
            ):
                raise hook_error(f"a {key} that is not a list with one entry for each region")
        regions = []
        for number, region in enumerate(content):
            names = [name for name in region if name != "include_tags"]
            if len(names) != 1:
                raise hook_error(f"a region with {len(names)} names")
            name, is_image = names[0], names[0] == "image"
            usual = (shape.mode == "pretraining" or kind in _TRAINED, False, True)
            weight, is_dropped, is_attended = (
                turn[key][number] if turn.get(key) else getattr(shape, key).get(name, default)
                for key, default in zip(_LISTS, usual, strict=True)
            )
            if is_dropped:
                continue
            if not (text := as_text(region[name], name)):
                if shape.mode == "pretraining":
                    continue
                raise LeftOutError("empty", f"the region {name} of a {kind} turn is empty")
            if (
                not isinstance(weight, int | float | np.number | np.bool_)
                or float(weight) % 1
                or abs(float(weight)) >= 2**15
            ):
                raise hook_error(f"the loss weight {weight!r}, and the files hold whole numbers")
            weight = 0 if is_image else 1 if shape.ignores_weights else int(weight)
            flags = (IMAGE if is_image else CONTENT) | UNATTENDED * (not is_attended)
            # A token on the border of two regions goes to the earlier.
            style = SpanStyle(
                name if shape.mode == "pretraining" else str(kind), weight, flags, 0, 1
            )
            text = text if is_image else self._cleaned(text, sizes)
            regions.append(Region(name, text, style, bool(region.get("include_tags"))))
        return Turn(kind, regions)

    def _cleaned(self, text: str, sizes: list[int]) -> str:
        cleaned = text
        for step in self._steps:
            cleaned = step(cleaned)
        raw = measure(text)
        for i, size in enumerate((*raw, *(raw if cleaned is text else measure(cleaned)))):
            sizes[i] += size
        return cleaned


def measure(text: str) -> tuple[int, int]:
    return len(text), len(text if text.isascii() else text.encode(errors="surrogatepass"))
