"""A call of `prepare` or `explain`, checked and resolved."""

import os
import re
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from corpusmill._base.errors import CorpusmillError, DamagedError, UnreachableError
from corpusmill._base.files import cache_folder, read_optional_json
from corpusmill._base.hashing import digest
from corpusmill._base.settings import non_defaults
from corpusmill._base.units import KB
from corpusmill._prepare.chunking import Chunker
from corpusmill._prepare.settings import PrepareOptions
from corpusmill._read.formats import FORMATS, archive_by_name, format_by_name
from corpusmill._read.settings import FirstReading, UnjoinedReading
from corpusmill._read.sources import Inputs, absolute, paths_of, query_keys_of, storable
from corpusmill._read.text import UNJOINED_NOTES
from corpusmill._read.text_field import is_note_of_a_guess
from corpusmill._shape.corrections import SECOND, corrected_records
from corpusmill._shape.settings import ShapeSettings
from corpusmill._shape.shaper import RecordShape, Shape, special_tokens_for, with_chat_template
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.manifest import FORMAT, REVISION, FileGroup, InputStamp, Manifest
from corpusmill._tokenize.tokenizer import Tokenizer, load_stored, load_tokenizer


class CustomShape(NamedTuple):
    """A caller's own way from records to ids, in place of what the options would give."""

    shape: Shape
    tokenizer: Tokenizer
    token_limit: int | None  # The chunk that reaches it is the last.


class _Unfinished(msgspec.Struct):
    """The part of a killed call's progress that tells how it read the files."""

    file_groups: list[FileGroup] = msgspec.field(name="stretches")


class Request:
    def __init__(
        self, inputs: Inputs, options: PrepareOptions, custom: CustomShape | None = None
    ) -> None:
        self.job, self.read, self.tokenize = options.job, options.read, options.tokenize
        if not custom and self.tokenize.tokenizer is None:
            raise CorpusmillError("--tokenizer is needed.")
        self.inputs = inputs
        self.arguments = [storable(absolute(argument)) for argument in paths_of(inputs)]
        self.chunk_size = self.job.chunk_size
        if min(self.chunk_size, self.read.record_limit) < KB:
            raise CorpusmillError("--chunk-size and --max-record-size must be at least 1kB.")
        self.query_keys = query_keys_of(inputs)
        self.folder = CorpusFolder(self.job.out or _default_folder(self.arguments, self.query_keys))
        self.folder.check_usable()
        self.earlier: Manifest | None = None
        if self.folder.manifest.exists():
            with suppress(DamagedError):  # A damaged manifest is rebuilt from the chunks.
                self.earlier = self.folder.read()
        if not isinstance(self.read, UnjoinedReading) and self._is_unjoined():
            self.read = UnjoinedReading(**msgspec.structs.asdict(self.read))
        self.shape = custom.shape if custom else RecordShape.of(options.shape, inputs)
        self.wanted = self.shape.wanted()
        self.tokenizer = custom.tokenizer if custom else self._load_tokenizer(options.shape)
        self.token_limit = custom.token_limit if custom else None
        # `reading` decides which records a file gives, and `shaping` which document a record gives.
        self.reading = non_defaults(self.read) | {"chunk_size": self.chunk_size}
        # This former option decided only which files were read, and their list shows that.
        for reading in (self.reading, self.earlier.reading if self.earlier else {}):
            reading.pop("raw_formats", None)
        if options.shape.text_key:
            self.reading["text_key"] = options.shape.text_key
        self.shaping = self.shape.identity(self.tokenizer)
        if self.tokenize.special_tokens != "text":
            self.shaping["special_tokens"] = self.tokenize.special_tokens
        self.pipeline_key = _pipeline_key(self.tokenizer.info.digest, self.shaping)
        self._corrected_shape = None if custom else options.shape

    def _is_unjoined(self) -> bool:
        """A corpus that has each paragraph or line of a long text as a document stays so."""
        made = self.earlier or read_optional_json(self.folder.progress, _Unfinished)
        inputs = (input for group in (made.file_groups if made else ()) for input in group.inputs)
        return any(note in UNJOINED_NOTES.values() for input in inputs for note in input.notes)

    @cached_property
    def chunker(self) -> Chunker:
        """A corpus that is up to date needs none, which spares it compiling a chat template."""
        shape, stops = self._corrected_shape, self.job.on_error == "stop"
        corrected = corrected_records(shape, self.tokenizer) if shape else {}
        if isinstance(self.read, FirstReading):
            corrected.pop(SECOND, None)
        return Chunker(self.read, self.wanted, self.pipeline_key, self.chunk_size, stops, corrected)

    def was_read_as_now(self, stamp: InputStamp) -> bool:
        """Tell whether no correction since that reading can have changed the file's documents."""
        if stamp.revision == REVISION:
            return True
        format = FORMATS.get(self.read.format) or format_by_name(stamp.path)
        name, has_examples = format and format.name, self.wanted.whole and not self.wanted.keys
        if name in ("txt", "fasta"):
            return True
        if has_examples or any(map(is_note_of_a_guess, stamp.notes)):
            return False
        if stamp.revision == 1:  # It passed over the pages and documents in an archive.
            return not archive_by_name(stamp.path) and not stamp.passed_over
        return name in ("jsonl", "parquet", "arrow")

    def _load_tokenizer(self, shape: ShapeSettings) -> Tokenizer:
        """Without a network, the corpus's own copy of the same tokenizer will do."""
        name = self.tokenize.tokenizer or ""
        added = tuple(dict.fromkeys(self.tokenize.add_token + special_tokens_for(shape)))
        try:
            tokenizer = load_tokenizer(name, added)
        except UnreachableError:
            stored = self.earlier and self.earlier.tokenizer
            if not stored or (stored.name, stored.added) != (name, list(added)):
                raise
            tokenizer = load_stored(self.folder.local_tokenizer(stored), stored)
        return with_chat_template(tokenizer, shape)

    def is_as_earlier(self) -> bool:
        """Tell whether the earlier manifest read, shaped and tokenized in the same way."""
        old = self.earlier
        return old is not None and (self.pipeline_key, self.reading) == (
            _pipeline_key(old.tokenizer.digest, old.shaping),
            old.reading,
        )


def _pipeline_key(tokenizer_digest: str, shaping: dict[str, Any]) -> str:
    """Hash all that decides the ids of a record. A chunk's key is this and its records."""
    return digest(FORMAT, tokenizer_digest, shaping)


def _default_folder(arguments: list[str], query_keys: list[str]) -> os.PathLike[str]:
    """Return the default folder. The same inputs give the same one, so a later call reuses it."""
    name = re.sub(r"[^\w-]+", "-", os.path.basename(arguments[0].rstrip("/"))).strip("-")
    key = digest(arguments + query_keys)
    return cache_folder() / "corpora" / f"{name[:40] or 'corpus'}-{key[:12]}"
