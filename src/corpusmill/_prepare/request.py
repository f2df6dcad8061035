"""What is to be prepared, and what follows from that: the folder, the tokenizer and the keys."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from corpusmill._base.errors import CorpusmillError, DamagedError, UnreachableError
from corpusmill._base.files import cache_folder
from corpusmill._base.hashing import digest
from corpusmill._base.settings import non_defaults
from corpusmill._base.units import KB
from corpusmill._prepare.chunking import Chunker
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._read.slices import Slice
from corpusmill._read.sources import Inputs, absolute, paths_of, query_keys_of, storable
from corpusmill._shape.settings import ShapeSettings
from corpusmill._shape.shaper import RecordShape, Shape, special_tokens_for, with_chat_template
from corpusmill._store.folder import CorpusFolder, read_manifest
from corpusmill._store.manifest import FORMAT, Manifest
from corpusmill._store.migrations import revision_of, unjoined_reading
from corpusmill._tokenize.tokenizer import Tokenizer, load_stored, load_tokenizer


@dataclass(frozen=True, kw_only=True)
class CorpusSpec:
    """A corpus to prepare: from which text, how, and into which folder."""

    inputs: Inputs
    out: str | None  # By default it is a folder in the cache, named after the inputs.
    tokenizer: Tokenizer | str
    shape: ShapeSettings | Shape
    read: ReadSettings
    job: JobSettings  # Its `out` and `ray` are for the caller, who has chosen by them.
    added_tokens: tuple[str, ...] = ()
    parses_special_tokens: bool = False
    engine: Literal["auto", "reference"] = "auto"
    token_limit: int | None = None  # The chunk that reaches it is the last.
    is_temporary: bool = False  # This keeps it out of the list of this machine's corpora.
    slice: Slice | None = None  # Only these records are taken.
    before: Manifest | None = None  # It has the earlier slices, which stay as they are.

    @property
    def slices(self) -> list[Slice]:
        return [*(self.before.slices if self.before else ()), *filter(None, [self.slice])]


class Request:
    """A spec that has been checked, with its tokenizer and with what its folder holds already."""

    def __init__(self, spec: CorpusSpec) -> None:
        self.spec, self.job, self.read = spec, spec.job, spec.read
        self.arguments = [storable(absolute(argument)) for argument in paths_of(spec.inputs)]
        self.chunk_size = self.job.chunk_size
        if min(self.chunk_size, self.read.record_limit) < KB:
            raise CorpusmillError("--chunk-size and --max-record-size must be at least 1kB.")
        self.query_keys = query_keys_of(spec.inputs)
        self.folder = CorpusFolder(spec.out or _default_folder(self.arguments, self.query_keys))
        self.folder.check_usable()
        self.earlier: Manifest | None = None
        if self.folder.manifest.exists():
            with suppress(DamagedError):  # A damaged manifest is rebuilt from the chunks.
                self.earlier = self.folder.read()
        self.has_other_slices = bool(self.earlier and self.earlier.slices != spec.slices)
        if self.has_other_slices:
            self.earlier = self._version_with(spec.slices)
        self.progress = self.folder.read_progress()
        if (made := self.earlier or self.progress) and made.is_unjoined:
            self.read = unjoined_reading(self.read)
        self.is_unjoined = not self.read.joins_long_text

        # `reading` decides which records a file gives, and `shaping` which document a record gives.
        self.reading = non_defaults(self.read) | {"chunk_size": self.chunk_size}
        self.shape: Shape
        self.shape_revision = 0
        if isinstance(settings := spec.shape, ShapeSettings):
            self.shape = RecordShape.of(settings, spec.inputs)
            self.wanted = self.shape.wanted()
            tokenizer = self._load_tokenizer(spec.added_tokens + special_tokens_for(settings))
            self.tokenizer = with_chat_template(tokenizer, settings)
            if settings.text_key:
                self.reading["text_key"] = settings.text_key
            if settings.hook or settings.has_examples:
                self.shape_revision = revision_of(self.read)
        else:
            self.shape, self.wanted = settings, settings.wanted()
            self.tokenizer = self._load_tokenizer(spec.added_tokens)
        self.shaping = self.shape.identity(self.tokenizer)
        if spec.parses_special_tokens:
            self.shaping["special_tokens"] = "parse"
        key = _pipeline_key(self.tokenizer.info.digest, self.shaping, self.shape_revision)
        self.pipeline_key = key
        self.settings_key = digest(key, self.reading, *filter(None, [spec.slice]))
        stops = self.job.on_error == "stop"
        self.chunker = Chunker(self.read, self.wanted, key, self.chunk_size, stops, spec.slice)

    def _version_with(self, slices: list[Slice]) -> Manifest | None:
        """Find a version that has these slices, perhaps as its first ones."""
        for path in (self.folder.manifest, *self.folder.versions()):
            with suppress(DamagedError):
                manifest = read_manifest(path)
                if slices and manifest.slices[: len(slices)] == slices:
                    return manifest.of_slices(0, len(slices))
        return None

    def _load_tokenizer(self, added: tuple[str, ...]) -> Tokenizer:
        """Without a network, the corpus's own copy of the same tokenizer will do."""
        given, added = self.spec.tokenizer, tuple(dict.fromkeys(added))
        if isinstance(given, Tokenizer):
            return given.with_tokens(added) if added else given
        try:
            return load_tokenizer(given, added)
        except UnreachableError:
            stored = self.earlier and self.earlier.tokenizer
            if not stored or (stored.name, stored.added) != (given, list(added)):
                raise
            return load_stored(self.folder.local_tokenizer(stored), stored)

    def is_as_earlier(self) -> bool:
        """Tell whether the earlier manifest read, shaped and tokenized in the same way."""
        old = self.earlier
        return old is not None and (self.pipeline_key, self.reading) == (
            _pipeline_key(old.tokenizer.digest, old.shaping, old.shape_revision),
            old.reading,
        )


def _pipeline_key(tokenizer_digest: str, shaping: dict[str, Any], shape_revision: int) -> str:
    """Hash all that decides the ids of a record. A chunk's key is this and its records."""
    key = digest(FORMAT, tokenizer_digest, shaping)
    return digest(key, shape_revision) if shape_revision else key


def _default_folder(arguments: list[str], query_keys: list[str]) -> os.PathLike[str]:
    """Return the default folder. The same inputs give the same one, so a later call reuses it."""
    name = re.sub(r"[^\w-]+", "-", os.path.basename(arguments[0].rstrip("/"))).strip("-")
    key = digest(arguments + query_keys)
    return cache_folder() / "corpora" / f"{name[:40] or 'corpus'}-{key[:12]}"
