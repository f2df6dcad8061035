"""The texts of any input, by their numbers.

An input is prepared into the cache, with a tokenizer whose ids are bytes. So it is read as by
`prepare`, only once, and each text comes back exactly. A corpus is decoded by its own tokenizer,
which may have lost case, accents and line breaks.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
import tokenizers
from numpy.typing import NDArray

from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.executor import LocalExecutor
from corpusmill._base.files import cache_folder
from corpusmill._base.hashing import digest
from corpusmill._base.redaction import redacted_url
from corpusmill._base.units import GB, format_size, plural
from corpusmill._corpus import open_documents
from corpusmill._prepare.command import ensure_corpus
from corpusmill._prepare.report import remarks
from corpusmill._prepare.request import CorpusSpec
from corpusmill._prepare.settings import JobSettings
from corpusmill._read import fields, formats
from corpusmill._read.blocks import WantedFields
from corpusmill._read.questions import strings_in, words_of
from corpusmill._read.records import parse_record, without_surrogates
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Source, absolute, find_sources, inputs_of, storable
from corpusmill._read.tables import SAMPLE_RECORDS, Table, first_records, read_records
from corpusmill._read.text_field import UnclearTextError
from corpusmill._search.pairs import prose_columns
from corpusmill._shape.chat_templates import given_template
from corpusmill._shape.settings import ShapeSettings
from corpusmill._shape.shaper import Shape
from corpusmill._store.documents import Documents
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.table import DocumentTable
from corpusmill._tokenize.tokenizer import Tokenizer, tokenizer_from

MOST_TEXT = 1 * GB
_END = "<|end|>"
_URL = re.compile(r"\s*https?://\S*\s*")
_TABLE_SIZE = 1 << 16
# Pages, PDF and Word have far less text than bytes.
_BYTES_PER_RAW_TEXT = 20


class TooMuchTextError(CorpusmillError):
    """The caller knows what to do instead."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__(
            f"{name} has about {format_size(size)} of text, and the limit is "
            f"{format_size(MOST_TEXT)}."
        )


class Records:
    def __init__(self, documents: Documents, decode: Callable[[NDArray[Any]], str]) -> None:
        self.documents, self.decode = documents, decode

    def tables(self) -> Iterator[DocumentTable]:
        return self.documents.tables(_TABLE_SIZE)

    def text(self, number: int) -> str:
        return self.decode(self.documents.document(number))


class _AllText:
    """A `Shape` and its `Shaper`: a line for each field that has words, but for ids and URLs."""

    image_dir = None

    def wanted(self) -> WantedFields:
        return WantedFields(whole=True, is_table=True)

    def identity(self, tokenizer: Tokenizer) -> dict[str, Any]:
        return {"all_text": True}

    def shaper(self, context: object) -> "_AllText":
        return self

    def shape(self, data: bytes, kind: int, key: str) -> str:
        leaves = fields.leaves(parse_record(data, kind))
        texts = strings_in([value for name, value in leaves if words_of(name)[-1:] != ["id"]])
        texts = [x.strip() for x in texts if any(map(str.isalpha, x)) and not _URL.fullmatch(x)]
        return without_surrogates("\n".join(texts))


def is_corpus(argument: str) -> bool:
    with suppress(CorpusmillError, OSError):
        folder = CorpusFolder(argument)
        return folder.marker.exists() or folder.is_selection
    return False


def first_table(argument: str, read: ReadSettings) -> Table | None:
    """Return the start of the input's first table, if most of its files are tables."""
    sources = find_sources(inputs_of(argument), read).sources
    tables = [source for source in sources if _has_columns(source, read)]
    if 2 * len(tables) < len(sources) or not tables:
        return None
    records = first_records(tables[0], read, SAMPLE_RECORDS)
    # If nothing could be read, the file is empty or this raises its fault.
    records = records or read_records(tables[:1], read, argument, SilentConsole())
    return Table(records, SAMPLE_RECORDS) if records else None


def _has_columns(source: Source, read: ReadSettings) -> bool:
    format = formats.expected_format(source.path, read.format)
    return not format or format.has_user_fields


def open_records(
    argument: str, shape: ShapeSettings, read: ReadSettings, job: JobSettings, console: Console
) -> Records:
    if is_corpus(argument):
        if shape != ShapeSettings():
            raise CorpusmillError(
                f"{argument} is a corpus, and has no fields. Leave out --text-key and --template."
            )
        documents = open_documents(CorpusFolder(argument))
        backend = tokenizers.Tokenizer.from_buffer(documents.load_tokenizer().json)
        return Records(documents, lambda ids: str(backend.decode(ids.tolist())))
    name = redacted_url(argument)
    sources = find_sources(inputs_of(argument), read).sources
    if (size := sum(map(_likely_text, sources))) > MOST_TEXT:
        raise TooMuchTextError(name, size)
    try:
        documents, summary = _prepare(argument, shape, read, job)
    except CorpusmillError as error:
        # Training must know what a field is for. Here it is enough that it has text.
        # A list of all the input's problems may wrap the first.
        is_doubt = any(isinstance(x, UnclearTextError) for x in (error, error.__context__))
        if not is_doubt or shape != ShapeSettings():
            raise
        table = None if read.no_header else first_table(argument, read)
        if table and table.lacks_header(prose_columns(table)):
            raise table.file.error(
                "the first row looks like a record, not like a header. If it is one, add "
                "--no-header; if it is the header, name the text with --text-key."
            ) from None
        documents, summary = _prepare(argument, _AllText(), read, job)
        console.say(f"{name}: a record is all its fields of text. --text-key names just one.")
    for remark in remarks(name, summary):
        console.say(remark)
    for reason, count in summary["skipped"].items():
        console.say(f"{name}: {plural(count, 'record')} left out ({reason}).")
    for reason, count in summary["omitted"].items():
        console.say(f"{name}: {plural(count, 'part')} of records left out ({reason}).")
    return Records(
        documents, lambda ids: bytes(ids[ids < 256].astype("u1")).decode(errors="ignore")
    )


def _likely_text(source: Source) -> int:
    if formats.is_raw(source.path):
        return source.size // _BYTES_PER_RAW_TEXT
    return formats.text_size(source.path, source.size)


def _prepare(
    argument: str, shape: ShapeSettings | Shape, read: ReadSettings, job: JobSettings
) -> tuple[Documents, dict[str, Any]]:
    # `prepare` has another folder for the same input, whose current version must stay its own.
    name = re.sub(r"[^\w-]+", "-", os.path.basename(redacted_url(argument).rstrip("/")))[:40]
    key = digest(storable(absolute(argument)))[:12]
    spec = CorpusSpec(
        inputs=inputs_of(argument),
        out=str(cache_folder() / "corpora" / f"search-{name}-{key}"),
        tokenizer=_byte_tokenizer(),
        shape=shape,
        read=read,
        job=job,
    )
    folder, manifest, summary = ensure_corpus(spec, LocalExecutor(), SilentConsole())
    return Documents(folder, manifest), summary


@cache
def _byte_tokenizer() -> Tokenizer:
    """Byte-level BPE writes each byte that is no visible Latin-1 letter as one from U+0100 on."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    others = (letter for letter in letters if ord(letter) > 255)
    ids = {chr(byte) if chr(byte) in letters else next(others): byte for byte in range(256)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([_END])
    config = {"eos_token": _END, "chat_template": given_template("plain")}
    return tokenizer_from("bytes, for search", msgspec.json.decode(backend.to_str()), config)
