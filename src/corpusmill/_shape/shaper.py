"""A record's bytes to a document."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import digest
from corpusmill._base.settings import changed, non_defaults
from corpusmill._base.urls import is_url
from corpusmill._read.blocks import JSON, WantedFields
from corpusmill._read.examples import ExamplesFoundError
from corpusmill._read.sources import Inputs, absolute, paths_of
from corpusmill._shape import records, template
from corpusmill._shape.chat_templates import MARKERS_OF, given_template
from corpusmill._shape.cleaning import cleaner
from corpusmill._shape.context import ShapeContext
from corpusmill._shape.examples import Examples
from corpusmill._shape.hook import hook_digest, load_hook
from corpusmill._shape.hook_results import HookResults
from corpusmill._shape.images import Images
from corpusmill._shape.pretokenized import bare_ids
from corpusmill._shape.settings import ShapeSettings
from corpusmill._tokenize.spans import Document
from corpusmill._tokenize.tokenizer import Tokenizer

T = TypeVar("T")


class Shaper(Protocol):
    """Turns records into documents, in a worker."""

    def shape(self, data: bytes, kind: int, key: str) -> Document:
        """`kind` is one of those in `_read.blocks`, and `key` is the field that holds the text."""


class Shape(Protocol):
    """A way to turn records into documents, as `prepare` is handed it. Workers get it pickled."""

    @property
    def image_dir(self) -> str | None:
        """The folder in which the paths of images start, if documents have images."""

    def wanted(self) -> WantedFields:
        """Say which fields of a record the readers must keep."""

    def identity(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return all that decides a document, as JSON values. It is part of every chunk's key."""

    def shaper(self, context: ShapeContext) -> Shaper:
        """Set up the work, which may load a user's hook."""


class RecordShape(NamedTuple):
    """The shape that the options of `prepare` describe."""

    settings: ShapeSettings
    image_dir: str | None

    @classmethod
    def of(cls, settings: ShapeSettings, inputs: Inputs) -> "RecordShape":
        return cls(settings, _image_dir(settings, inputs))

    def wanted(self) -> WantedFields:
        return _wanted(self.settings)

    def identity(self, tokenizer: Tokenizer) -> dict[str, Any]:
        return _identity(self.settings, tokenizer)

    def shaper(self, context: ShapeContext) -> Shaper:
        return RecordShaper(self.settings, context)


def as_found(settings: ShapeSettings, work: Callable[[ShapeSettings], T]) -> T:
    """Do the work, and again with the options for examples if that is what the records are."""
    try:
        return work(settings)
    except ExamplesFoundError as found:
        return work(changed(settings, **found.options))


def _wanted(settings: ShapeSettings) -> WantedFields:
    if settings.template:
        template.check_train_on(settings.template, settings.train_on)
        return WantedFields(True, tuple(dict.fromkeys(template.parse(settings.template)[1])))
    if settings.ids_key:
        return WantedFields(True, (settings.ids_key,))
    if settings.hook or settings.has_examples:
        return WantedFields(True)
    return WantedFields(False, (settings.text_key,) if settings.text_key else ())


def tokens_for(settings: ShapeSettings) -> tuple[str, ...]:
    """The special tokens that this shape adds to the tokenizer."""
    return (
        MARKERS_OF.get(settings.chat_template or "", ())
        + (settings.image_token,) * settings.has_images
    )


def _image_dir(settings: ShapeSettings, inputs: Inputs) -> str | None:
    if not settings.has_images:
        return None
    first = paths_of(inputs)[0]
    beside = first if os.path.isdir(first) else os.path.dirname(re.split(r"[*?]", first)[0])
    folder = absolute(settings.image_dir or ("." if is_url(first) else beside))
    if not os.path.isdir(folder):
        raise CorpusmillError(f"--image-dir {folder} is not a folder here. Check the path.")
    return folder


def with_chat_template(tokenizer: Tokenizer, settings: ShapeSettings) -> Tokenizer:
    given = settings.chat_template
    return tokenizer.with_chat_template(given_template(given)) if given else tokenizer


def _identity(settings: ShapeSettings, tokenizer: Tokenizer) -> dict[str, Any]:
    """What of the settings decides a document."""
    deciding, info = non_defaults(settings), tokenizer.info
    deciding.pop("text_key", None)  # the field that was used, given or found, is part of the input
    if deciding.pop("image_dir", None):
        deciding["images"] = True
    if settings.hook:
        deciding["hook"] = hook_digest(settings.hook)
    if settings.template:
        deciding["marks"] = [info.eos]
    if settings.ids_key or settings.hook or settings.has_examples:
        deciding["framing"] = [info.identity, info.roles.get("bos")]
    if settings.hook or settings.has_examples:
        deciding["chat_template"] = digest(tokenizer.config)
    return {name: list(v) if isinstance(v, tuple) else v for name, v in deciding.items()}


class RecordShaper:
    def __init__(self, settings: ShapeSettings, context: ShapeContext) -> None:
        self._clean = clean = cleaner(settings)
        images = None
        if settings.has_images:
            placeholder = int(context.markers.ids[settings.image_token][0])
            images = Images(context.image_dir, placeholder, settings.image_positions)
        examples = Examples(settings, context, images, clean)
        self._shape: Callable[[Any], Document] | None = None
        if settings.template:
            fixed = template.Template(settings.template, settings.train_on, context)
            self._shape = partial(fixed.render, clean=clean)
        elif settings.hook:
            hook = load_hook(settings.hook, settings.hook_arguments)
            results = HookResults(context.markers, images, examples, clean)
            self._shape = lambda record: results.document(hook(record))
        elif settings.ids_key:
            assert context.tokenizer
            self._shape = partial(bare_ids, key=settings.ids_key, tokenizer=context.tokenizer)
        elif settings.has_examples:
            self._shape = examples.document

    def shape(self, data: bytes, kind: int, key: str) -> Document:
        if self._shape:
            return self._shape(records.whole(data, kind))
        return self._clean(
            records.text_of(data, key) if kind == JSON else records.plain_text(data, kind)
        )
