"""A record's bytes to a document, by way of a read hook."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from corpusmill._modelzoo.shape.generators import generated, make_generator
from corpusmill._modelzoo.shape.hooks import BUILT_IN
from corpusmill._modelzoo.shape.regions import Regions, hook_error, measure
from corpusmill._modelzoo.shape.settings import ModelZooSettings
from corpusmill._modelzoo.shape.texts import Texts
from corpusmill._read.blocks import JSON, WantedFields
from corpusmill._shape import images, records
from corpusmill._shape.context import ShapeContext
from corpusmill._shape.hook import hook_digest, load_hook
from corpusmill._shape.records import BadRecordError, LeftOutError
from corpusmill._tokenize.spans import CONTENT, Document, MarkedDocument, Note, SpanStyle
from corpusmill._tokenize.tokenizer import Tokenizer

_FASTA = {"id", "description", "sequence", "text"}
_MOST_CONTEXTS = 255


class ModelZooShape(NamedTuple):
    """The `Shape` that a configuration describes, which is all that `prepare` learns of it."""

    settings: ModelZooSettings

    @property
    def image_dir(self) -> str | None:
        return self.settings.image_dir or None

    def wanted(self) -> WantedFields:
        return WantedFields(whole=True)

    def identity(self, tokenizer: Tokenizer) -> dict[str, Any]:
        settings = self.settings
        deciding: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings))
        for place in ("image_dir", "tokenizer_folder"):
            deciding.pop(place, None)
        if settings.read_hook not in BUILT_IN:
            deciding["hook"] = hook_digest(deciding.pop("read_hook"))
        if settings.token_generator:
            deciding["token_generator"] = hook_digest(settings.token_generator)
        return deciding | {"framing": tokenizer.config}

    def shaper(self, context: ShapeContext) -> "ModelZooShaper":
        return ModelZooShaper(self.settings, context)


class ModelZooShaper:
    def __init__(self, shape: ModelZooSettings, context: ShapeContext) -> None:
        self._shape, self._markers, arguments = shape, context.markers, shape.read_hook_kwargs
        self._hook: Callable[[Any], Any]
        if shape.read_hook in BUILT_IN:
            self._hook = partial(BUILT_IN[shape.read_hook], **arguments)
        else:
            self._hook = load_hook(shape.read_hook, arguments)
        named = (arguments.get("data_keys") or {}) | arguments
        inner = ("multi_turn_role_key", "multi_turn_content_key")
        self._keys = [v for k, v in named.items() if k.endswith("_key") and k not in inner and v]
        self._regions, self._texts = Regions(shape), Texts(shape, context)
        self._generator = None
        if shape.token_generator:
            self._generator = make_generator(
                shape.token_generator, shape.params, shape.tokenizer_folder
            )

    def shape(self, data: bytes, kind: int, key: str) -> Document:
        given = self._hook(self._record(data, kind))
        if not given:
            raise LeftOutError("empty", "the read hook gave no turn")
        if self._generator:
            return generated(self._generator, given)
        if not isinstance(given, list) or not all(isinstance(turn, dict) for turn in given):
            raise hook_error("something other than a list of turns")
        if self._shape.mode.startswith("embedding"):
            return self._to_embed(given)
        turns, sizes = self._regions.turns(given)
        paths = [r.text for turn in turns for r in turn.regions if r.name == "image"]
        self._check(paths)
        document: MarkedDocument = getattr(self._texts, self._shape.mode)(turns)
        document.note = Note(images=paths, sizes=sizes)
        self._markers.tidy(document.spans)
        return document

    def _record(self, data: bytes, kind: int) -> dict[str, Any]:
        try:
            record = records.whole(data, kind)
        except BadRecordError as bad:
            if self._shape.skips_bad_json and bad.reason in ("invalid-json", "invalid-encoding"):
                raise LeftOutError(bad.reason, bad.detail) from None
            raise
        if not isinstance(record, dict):
            raise BadRecordError("not-text", "the record is not a JSON object. Mend the line")
        is_bare = kind != JSON or record.keys() == _FASTA
        if is_bare and len(self._keys) > 1:
            raise BadRecordError(
                "missing-field",
                f"this is plain text, and the hook needs {', '.join(self._keys)}. Move it away",
            )
        for key in self._keys:
            value = record.get(key, record["text"] if is_bare else None)
            record[key] = str(value) if type(value) in (int, float) else value
        return record

    def _check(self, paths: list[str]) -> None:
        if paths and not self._shape.max_num_img:
            raise BadRecordError("invalid-image", "it has an image. Set dataset.is_multimodal")
        if len(paths) > self._shape.max_num_img:
            raise LeftOutError("too-many-images", f"it has {len(paths)}, more than max_num_img")
        for path in paths:
            if not images.exists(self._shape.image_dir, path):
                raise images.MissingImageError(path, is_fault=False)

    def _to_embed(self, given: list[dict[str, Any]]) -> MarkedDocument:
        def contents(kind: str) -> list[Any]:
            return [turn.get("content") for turn in given if turn.get("type") == kind]

        note = Note()
        if self._shape.mode == "embedding_generation":
            texts, ids = contents("embedding"), contents("id")
            if (len(given), len(texts)) != (2, 1) or not all(
                type(id) is int and abs(id) < 2**31 for id in ids or [""]
            ):
                raise hook_error("other than one embedding and one id, which is a 32-bit number")
            note.id = ids[0]
        else:
            groups = list(map(contents, ("question", "context_positive", "context_negative")))
            texts = [text for group in groups for text in group]
            if (
                list(map(len, groups[:2])) != [1, 1]
                or not 2 < len(texts) == len(given) <= _MOST_CONTEXTS
            ):
                raise hook_error(
                    "other than a question, a context_positive and some context_negative"
                )
        texts = [records.as_text(text, "content") for text in texts]
        if not all(text.strip() for text in texts):
            raise LeftOutError("empty", "a text to embed is empty")
        note.sizes = list(measure("".join(texts))) * 2
        return MarkedDocument(
            [(text, SpanStyle("", 1, CONTENT, n)) for n, text in enumerate(texts)], note=note
        )
