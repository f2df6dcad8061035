"""The shape that `prepare` is given, which takes a record through the read hook to a document."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from corpusmill._integrations.modelzoo.generators import build_generator, run_generator
from corpusmill._integrations.modelzoo.hooks import BUILT_IN_HOOKS, Record, SemanticDataArray
from corpusmill._integrations.modelzoo.regions import (
    DocumentBuilder,
    TurnParser,
    chars_and_bytes,
    hook_error,
)
from corpusmill._integrations.modelzoo.shape_settings import ModelZooSettings
from corpusmill._read import records
from corpusmill._read.blocks import JSON, WantedFields
from corpusmill._read.records import BadRecordError, LeftOutError
from corpusmill._shape import images
from corpusmill._shape.context import ShapeContext
from corpusmill._shape.hook import hook_digest, load_hook
from corpusmill._tokenize.spans import CONTENT, Document, MarkedDocument, Note, SpanStyle
from corpusmill._tokenize.tokenizer import Tokenizer

_FASTA_FIELDS = {"id", "description", "sequence", "text"}
# These arguments of a hook name fields of a message, and not of the record.
_MESSAGE_KEYS = ("multi_turn_role_key", "multi_turn_content_key")
_MAX_TEXTS_TO_EMBED = 255  # A mark stores the number of its sequence in one byte.


class ModelZooShape(NamedTuple):
    """The `Shape` that a configuration describes, which is all that `prepare` learns of it."""

    settings: ModelZooSettings

    @property
    def image_dir(self) -> str | None:
        return self.settings.image_dir or None

    def wanted(self) -> WantedFields:
        return WantedFields(whole=True)

    def identity(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return the shape's part of a chunk's key. A user's code counts by its content."""
        settings = self.settings
        identity: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings))
        identity.pop("image_dir", None)
        identity.pop("tokenizer_folder", None)
        if settings.read_hook not in BUILT_IN_HOOKS:
            identity["hook"] = hook_digest(identity.pop("read_hook"))
        if settings.token_generator:
            identity["token_generator"] = hook_digest(settings.token_generator)
        return identity | {"framing": tokenizer.config}

    def shaper(self, context: ShapeContext) -> "ModelZooShaper":
        return ModelZooShaper(self.settings, context)


class ModelZooShaper:
    """Turns records into documents. Each worker of `prepare` builds one."""

    def __init__(self, settings: ModelZooSettings, context: ShapeContext) -> None:
        self._settings = settings
        self._markers = context.markers
        kwargs = settings.read_hook_kwargs
        self._hook: Callable[[Any], Any]
        if settings.read_hook in BUILT_IN_HOOKS:
            self._hook = partial(BUILT_IN_HOOKS[settings.read_hook], **kwargs)
        else:
            self._hook = load_hook(settings.read_hook, kwargs)
        self._hook_fields = [
            field
            for key, field in ((kwargs.get("data_keys") or {}) | kwargs).items()
            if key.endswith("_key") and key not in _MESSAGE_KEYS and field
        ]
        self._parser = TurnParser(settings)
        self._builder = DocumentBuilder(settings, context)
        self._generator = build_generator(settings) if settings.token_generator else None

    def shape(self, data: bytes, kind: int, key: str) -> Document:
        array = self._hook(self._parse_record(data, kind))
        if not array:
            raise LeftOutError("empty", "the read hook gave no turn")
        if self._generator:
            return run_generator(self._generator, array)
        if not isinstance(array, list) or not all(isinstance(turn, dict) for turn in array):
            raise hook_error("something other than a list of turns")
        if self._settings.mode == "embedding_generation":
            return _embedding_generation_document(array)
        if self._settings.mode == "embedding_training":
            return _embedding_training_document(array)
        turns, sizes = self._parser.parse(array)
        paths = [region.text for turn in turns for region in turn.regions if region.name == "image"]
        self._check_images(paths)
        document = self._builder.build(turns)
        document.note = Note(images=paths, sizes=sizes)
        self._markers.strip_spaces(document.spans)
        return document

    def _parse_record(self, data: bytes, kind: int) -> Record:
        """Return the record as ModelZoo hands it to a hook.

        Each field that the hook names is None if it is missing, and a string if it is a number.
        A line of text or a FASTA sequence goes under the one field that the hook names.
        """
        try:
            record = records.parse_record(data, kind)
        except BadRecordError as error:
            is_undecodable = error.reason in ("invalid-json", "invalid-encoding")
            if is_undecodable and self._settings.skips_bad_json:
                raise LeftOutError(error.reason, error.detail) from None
            raise
        if not isinstance(record, dict):
            raise BadRecordError("not-text", "the record is not a JSON object. Mend the line")
        is_plain_text = kind != JSON or record.keys() == _FASTA_FIELDS
        if is_plain_text and len(self._hook_fields) > 1:
            fields = ", ".join(self._hook_fields)
            raise BadRecordError(
                "missing-field", f"this is plain text, and the hook needs {fields}. Move it away"
            )
        for field in self._hook_fields:
            value = record.get(field, record["text"] if is_plain_text else None)
            record[field] = str(value) if type(value) in (int, float) else value
        return record

    def _check_images(self, paths: list[str]) -> None:
        if paths and not self._settings.max_num_img:
            raise BadRecordError("invalid-image", "it has an image. Set dataset.is_multimodal")
        if len(paths) > self._settings.max_num_img:
            raise LeftOutError("too-many-images", f"it has {len(paths)}, more than max_num_img")
        for path in paths:
            if not images.exists(self._settings.image_dir, path):
                raise images.MissingImageError(path, is_fault=False)


def _contents(array: SemanticDataArray, turn_type: str) -> list[Any]:
    return [turn.get("content") for turn in array if turn.get("type") == turn_type]


def _embedding_generation_document(array: SemanticDataArray) -> MarkedDocument:
    texts, ids = _contents(array, "embedding"), _contents(array, "id")
    has_one_of_each = len(array) == 2 and len(texts) == len(ids) == 1
    if not has_one_of_each or type(ids[0]) is not int or abs(ids[0]) >= 2**31:
        raise hook_error("other than one embedding and one id, which is a 32-bit number")
    return _document_to_embed(texts, ids[0])


def _embedding_training_document(array: SemanticDataArray) -> MarkedDocument:
    questions, positives = _contents(array, "question"), _contents(array, "context_positive")
    negatives = _contents(array, "context_negative")
    texts = questions + positives + negatives
    is_complete = len(questions) == len(positives) == 1 and negatives
    if not is_complete or len(texts) != len(array) or len(texts) > _MAX_TEXTS_TO_EMBED:
        raise hook_error("other than a question, a context_positive and some context_negative")
    return _document_to_embed(texts, None)


def _document_to_embed(contents: list[Any], id: int | None) -> MarkedDocument:
    """Make each text a sequence of its own. ModelZoo does not clean texts to embed."""
    texts = [records.as_text(content, "content") for content in contents]
    if not all(text.strip() for text in texts):
        raise LeftOutError("empty", "a text to embed is empty")
    sizes = chars_and_bytes("".join(texts))
    return MarkedDocument(
        [(text, SpanStyle("", 1, CONTENT, sequence)) for sequence, text in enumerate(texts)],
        note=Note(sizes=[*sizes, *sizes], id=id),
    )
