"""What a hook may return: a text, spans, or a record in one of the usual layouts."""

from collections.abc import Callable
from typing import Any

import msgspec

from corpusmill._shape.context import Markers
from corpusmill._shape.examples import Examples
from corpusmill._shape.hook import HOOK_FAILED
from corpusmill._shape.images import Images
from corpusmill._shape.records import BadRecordError
from corpusmill._tokenize.spans import Document, MarkedDocument, Note, Span, SpanStyle


class _Span(msgspec.Struct, forbid_unknown_fields=True):
    text: str = ""
    marker: str = ""
    image: str = ""
    train: bool = True
    name: str = ""


def _refusal(what: str, step: str) -> BadRecordError:
    return BadRecordError(HOOK_FAILED, f"the hook gave {what}. {step}")


def _span(item: Any) -> _Span:
    if isinstance(item, str):
        return _Span(item)
    if isinstance(item, tuple | list) and len(item) == 2:
        item = {"text": item[0], "train": item[1]}
    try:
        return msgspec.convert(item, _Span, strict=False)
    except msgspec.ValidationError as error:
        raise _refusal(
            f"the span {item!r:.80} ({error})".replace("`", ""),
            "A span is a string, a pair (text, train), or a dict with text, marker or image, and "
            "optionally train and name",
        ) from None


class HookResults:
    def __init__(
        self,
        markers: Markers,
        images: Images | None,
        examples: Examples,
        clean: Callable[[str], str],
    ) -> None:
        self._markers, self._images, self._examples, self._clean = markers, images, examples, clean

    def document(self, result: Any) -> Document:
        if result is None or isinstance(result, str):
            return self._clean(result or "")
        if isinstance(result, dict):
            is_span = result.keys() <= set(_Span.__struct_fields__)
            return self.document([result]) if is_span else self._examples.document(result)
        if not isinstance(result, list | tuple):
            raise _refusal(
                type(result).__name__, "Return a string, a list of spans, a dict or None"
            )
        spans: list[Span] = []
        paths = []
        for given in map(_span, result):
            if given.image:
                if self._images is None:
                    raise _refusal("an image", "Name the folder of the images with --image-dir")
                paths.append(given.image)
                self._images.check([given.image])
                spans.append(self._images.span)
            if given.marker:
                if given.marker not in self._markers.ids:
                    raise _refusal(f"the marker {given.marker}", "Add it with --add-token")
                spans.append(
                    (self._markers.ids[given.marker], SpanStyle.of(given.name, given.train, 0))
                )
            spans.append((self._clean(given.text), SpanStyle.of(given.name, given.train)))
        return MarkedDocument(self._markers.tidy(spans), note=Note(images=paths) if paths else None)
