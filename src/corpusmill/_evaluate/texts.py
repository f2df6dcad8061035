"""The text that a model is scored on, as stored ids: a file's, or a run's validation documents."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.executor import LocalExecutor
from corpusmill._base.hashing import digest
from corpusmill._base.redaction import redacted_url
from corpusmill._base.settings import changed
from corpusmill._base.units import MB
from corpusmill._curate.measures.overlap import TestSet
from corpusmill._curate.samples import read_texts
from corpusmill._evaluate import caveats
from corpusmill._prepare.command import ensure_corpus
from corpusmill._prepare.report import remarks
from corpusmill._prepare.request import CorpusSpec
from corpusmill._prepare.settings import JobSettings
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import inputs_of
from corpusmill._run.reading import Reading
from corpusmill._shape.chat_templates import templates_in
from corpusmill._shape.settings import ShapeSettings
from corpusmill._store.chunk import EMPTY
from corpusmill._store.documents import Documents
from corpusmill._store.table import Bools, DocumentTable
from corpusmill._store.token_statistics import TokenSizes
from corpusmill._tokenize.spans import VERBATIM
from corpusmill._tokenize.tokenizer import Tokenizer

VALIDATION = "validation documents"
_TABLE_SIZE = 4096
_CHUNK_SIZE = 1 * MB  # A chunk is held in memory while it is made.
VALIDATION_TOKENS = 1 << 18  # More would take long, and hardly lessen the standard error.


class Document(NamedTuple):
    """A document's ids, and which of them are scored."""

    ids: NDArray[Any]
    is_target: Bools  # A prompt is not scored, and neither is a special token.
    has_frame: bool  # A chat has all its special tokens already.


class Place(NamedTuple):
    """Where a document is."""

    corpus: Documents
    table: DocumentTable
    row: int

    @property
    def digest(self) -> int:
        return int(self.table.digests[self.row])


@dataclass
class Text:
    """Documents that can be read again and again, without being held in memory."""

    name: str
    key: str  # Models whose texts have the same key were scored on the same text.
    tokenizer: Tokenizer
    corpora: list[Documents]
    picked: list[Place] | None = None  # None means all documents.
    text_bytes: int | None = None  # Without this, the bytes are worked out from the ids.
    caveats: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[Document]:
        is_text = np.ones(self.tokenizer.info.vocab_size, bool)
        is_text[self.tokenizer.info.markers] = False
        for corpus, table, index in self._all() if self.picked is None else self.picked:
            ids, marks = corpus.document(int(table.numbers[index])), table.marks_of(index)
            is_target = np.repeat(marks["weight"] != 0, marks["length"]) & is_text[ids]
            stop = None if self.picked is None else VALIDATION_TOKENS
            yield Document(ids[:stop], is_target[:stop], bool((marks["flags"] & VERBATIM).any()))

    def _all(self) -> Iterator[Place]:
        for corpus in self.corpora:
            for table in corpus.tables(_TABLE_SIZE):
                yield from (Place(corpus, table, index) for index in range(len(table)))


class TextReader:
    """Tokenizes files as `prepare` does, into a folder that lasts as long as the call."""

    def __init__(self, folder: Path, job: JobSettings, console: Console) -> None:
        self._folder = folder
        self._job = job
        self._console = console
        self._reported: set[str] = set()

    def read(self, argument: str, tokenizer: Tokenizer, reading: Reading) -> Text:
        name, shape = redacted_url(argument), reading.shape
        if shape.chat and not shape.chat_template and not templates_in(tokenizer.config):
            reading = reading._replace(shape=changed(shape, chat_template="plain"))
        corpus = self._prepare(argument, name, tokenizer, reading)
        for kind, what in (("pairs", "preference pairs"), ("images", "images")):
            if corpus.holds[kind]:
                raise CorpusmillError(
                    f"{name} holds {what}, and --text scores text. Give --text-key FIELD."
                )
        is_plain = not corpus.holds["marked"]
        text_bytes = corpus.manifest.text_bytes if is_plain else None
        skipped = {why: n for why, n in corpus.manifest.counted("skipped").items() if why != EMPTY}
        found = [caveats.left_out(skipped)] if skipped else []
        key = digest(argument, reading.scored_part)
        return Text(name, key, tokenizer, [corpus], None, text_bytes or None, found)

    def retokenize(self, text: Text, tokenizer: Tokenizer, model: str) -> Text:
        """Give another model a run's validation documents, as its tokenizer spells them out."""
        if tokenizer.info.digest == text.tokenizer.info.digest:
            return Text(text.name, text.key, tokenizer, text.corpora, text.picked)
        if any(corpus.holds["untrained_tokens"] for corpus in text.corpora):
            raise CorpusmillError(
                f"The {VALIDATION} have prompts, and {model} has another tokenizer. Give --text."
            )
        decode = tokenizers.Tokenizer.from_buffer(text.tokenizer.json).decode
        records = [{"text": decode(document.ids.tolist())} for document in text]
        plain = Reading(ShapeSettings(), ReadSettings())
        corpus = self._prepare(records, text.name, tokenizer, plain)
        # Decoding may change the spaces, so the bytes stay those of the run's own ids.
        return Text(text.name, text.key, tokenizer, [corpus], text_bytes=count_bytes(text))

    def _prepare(
        self, inputs: object, name: str, tokenizer: Tokenizer, reading: Reading
    ) -> Documents:
        spec = CorpusSpec(
            inputs=inputs_of(inputs),
            out=str(self._folder / digest(tokenizer.info, tokenizer.config, name, reading)),
            tokenizer=tokenizer,
            shape=reading.shape,
            read=reading.read,
            # Any model is far slower than one worker.
            job=changed(self._job, workers=1, chunk_size=_CHUNK_SIZE),
            is_temporary=True,
        )
        out, manifest, summary = ensure_corpus(spec, LocalExecutor(), SilentConsole())
        if manifest.tokenizer.vocab_size > tokenizer.info.vocab_size:
            raise CorpusmillError(
                f"--chat-template {reading.shape.chat_template} needs special tokens that the "
                f"tokenizer {tokenizer.info.name} lacks. Leave it out, or give plain."
            )
        if name not in self._reported:
            self._reported.add(name)
            for remark in remarks(name, summary):
                self._console.say(remark)
        return Documents(out, manifest)


def text_test_set(text: Text, argument: str, reading: Reading) -> TestSet:
    """Return what must not be trained on, if the score of a file's text is to be true."""
    texts = [] if reading.shape.ids_key else read_texts(argument, reading.read, SilentConsole())
    return TestSet(texts, text.corpora[0], may_be_running_text=True)


def count_bytes(text: Text) -> int:
    """Count the bytes that a text's targets stand for."""
    if text.text_bytes:
        return text.text_bytes
    sizes = TokenSizes(text.tokenizer, text.corpora)
    return round(sum(sizes.of(document.ids[document.is_target]).sum() for document in text))
