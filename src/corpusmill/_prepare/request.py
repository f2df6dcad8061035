"""A call of `prepare` or `explain`, checked and resolved."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from corpusmill._base.errors import CorpusmillError, DamagedError, UnreachableError
from corpusmill._base.files import cache_folder
from corpusmill._base.hashing import digest
from corpusmill._base.settings import build, chosen, refuse_unknown
from corpusmill._base.units import KB, parse_size
from corpusmill._encode.settings import EncodeSettings
from corpusmill._encode.tokenizer import Tokenizer, load_stored, load_tokenizer
from corpusmill._prepare.drafting import Drafter
from corpusmill._prepare.settings import PREPARE_SETTINGS, JobSettings
from corpusmill._read.blocks import Wanted
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Inputs, absolute, paths_of, storable
from corpusmill._shape.cerebras.settings import CerebrasShape
from corpusmill._shape.settings import ShapeSettings
from corpusmill._shape.shaper import fitted, image_dir, shaping, tokens_for, wanted
from corpusmill._store.folder import Folder
from corpusmill._store.manifest import FORMAT, Manifest


class Translated(NamedTuple):
    """What a ModelZoo configuration asks for that no option can."""

    shape: CerebrasShape
    tokenizer: Tokenizer
    enough: int | None  # tokens: the chunk that reaches them is the last


class Request:
    def __init__(
        self, inputs: Inputs, options: Mapping[str, Any], translated: Translated | None = None
    ) -> None:
        self.translated = translated
        refuse_unknown(options, *PREPARE_SETTINGS)
        self.job = build(JobSettings, options)
        self.read = build(ReadSettings, options)
        self.shape = build(ShapeSettings, options)
        self.encode = build(EncodeSettings, options)
        self.inputs = inputs
        self.arguments = [storable(absolute(argument)) for argument in paths_of(inputs)]
        self.chunk_size = parse_size(self.job.chunk_size, "--chunk-size")
        if min(self.chunk_size, self.read.limit) < KB:
            raise CorpusmillError("--chunk-size and --max-record-size must be at least 1kB.")
        if self.job.ray:
            from corpusmill._prepare.cluster.connection import check_address

            check_address(self.job.ray)
        self.folder = Folder(self.job.out or _cached_place(self.arguments))
        self.folder.check_usable()
        self.earlier: Manifest | None = None
        if self.folder.manifest.exists():
            with suppress(DamagedError):  # it is rebuilt from the chunks
                self.earlier = self.folder.read()
        if translated:
            from corpusmill._shape.cerebras.shaper import cerebras_shaping

            self.wanted, self.tokenizer = Wanted(whole=True), translated.tokenizer
            self.image_dir = translated.shape.image_dir or None
            self.shaping = cerebras_shaping(translated.shape, self.tokenizer.config)
        else:
            self.wanted, self.image_dir = wanted(self.shape), image_dir(self.shape, inputs)
            self.tokenizer = fitted(self._load_tokenizer(), self.shape)
            self.shaping = shaping(self.shape, self.tokenizer)
        # `reading` decides which records a file gives, `recipe` which ids a record gives.
        self.reading = chosen(self.read) | {"chunk_size": self.chunk_size}
        if self.shape.text_key:
            self.reading["text_key"] = self.shape.text_key
        if self.encode.special_tokens != "text":
            self.shaping["special_tokens"] = self.encode.special_tokens
        self.recipe = recipe_of(self.tokenizer.info.digest, self.shaping)
        self.drafter = Drafter(
            self.read, self.wanted, self.recipe, self.chunk_size, self.job.on_error == "stop"
        )

    def _load_tokenizer(self) -> Tokenizer:
        name = self.encode.tokenizer
        added = tuple(dict.fromkeys(self.encode.add_token + tokens_for(self.shape)))
        try:
            return load_tokenizer(name, added)
        except UnreachableError:
            stored = self.earlier and self.earlier.tokenizer
            if not stored or (stored.name, stored.added) != (name, list(added)):
                raise
            return load_stored(self.folder.local_tokenizer(stored), stored)

    def is_as_earlier(self) -> bool:
        """Whether the earlier manifest read, shaped and encoded in the same way."""
        old = self.earlier
        return old is not None and (self.recipe, self.reading) == (
            recipe_of(old.tokenizer.digest, old.shaping),
            old.reading,
        )


def recipe_of(tokenizer_digest: str, shaping: dict[str, Any]) -> str:
    return digest(FORMAT, tokenizer_digest, shaping)


def _cached_place(arguments: list[str]) -> os.PathLike[str]:
    """The same inputs lead to the same folder, where the last call can be compared with this."""
    name = re.sub(r"[^\w-]+", "-", os.path.basename(arguments[0].rstrip("/"))).strip("-")
    return cache_folder() / "corpora" / f"{name[:40] or 'corpus'}-{digest(arguments)[:12]}"
