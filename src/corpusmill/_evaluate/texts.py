"""The text that a model is scored on, as stored ids: a file's, or a run's validation documents."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.hashing import digest
from corpusmill._base.settings import changed
from corpusmill._base.units import MB, first_few
from corpusmill._corpus import open_documents
from corpusmill._evaluate.settings import EvalOptions
from corpusmill._prepare.command import prepare
from corpusmill._prepare.pool import LocalPool
from corpusmill._prepare.settings import PrepareOptions
from corpusmill._read.sources import inputs_of
from corpusmill._rows.account import Account
from corpusmill._rows.subset import Share, Subset
from corpusmill._store import inventory
from corpusmill._store.chunk import EMPTY
from corpusmill._store.documents import Documents
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.table import Bools, DocumentTable
from corpusmill._store.token_sizes import TokenSizes
from corpusmill._tokenize.settings import TokenizeSettings
from corpusmill._tokenize.spans import VERBATIM
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train.pretrained import RunModel

VALIDATION = "validation documents"
_TABLE_SIZE = 4096
_CHUNK_SIZE = 1 * MB  # A chunk is held in memory while it is made.
_VALIDATION_TOKENS = 1 << 18  # More would take long, and hardly lessen the standard error.


class Document(NamedTuple):
    """A document's ids, and which of them are scored."""

    ids: NDArray[Any]
    is_target: Bools  # A prompt is not scored, and neither is a special token.
    has_frame: bool  # A chat has all its special tokens already.


@dataclass
class Text:
    """Documents that can be read again and again, without being held in memory."""

    name: str
    key: str  # Models whose texts have the same key were scored on the same text.
    tokenizer: Tokenizer
    corpora: list[Documents]
    picked: list[tuple[Documents, DocumentTable, int]] | None = None  # None means all documents.
    text_bytes: int | None = None  # Without this, the bytes are worked out from the ids.

    def __iter__(self) -> Iterator[Document]:
        is_text = np.ones(self.tokenizer.info.vocab_size, bool)
        is_text[self.tokenizer.info.markers] = False
        for corpus, table, index in self._all() if self.picked is None else self.picked:
            ids, marks = corpus.document(int(table.numbers[index])), table.marks_of(index)
            is_target = np.repeat(marks["weight"] != 0, marks["length"]) & is_text[ids]
            stop = None if self.picked is None else _VALIDATION_TOKENS
            yield Document(ids[:stop], is_target[:stop], bool((marks["flags"] & VERBATIM).any()))

    def _all(self) -> Iterator[tuple[Documents, DocumentTable, int]]:
        for corpus in self.corpora:
            for table in corpus.tables(_TABLE_SIZE):
                yield from ((corpus, table, index) for index in range(len(table)))


class TextReader:
    """Tokenizes files as `prepare` does, into a folder that lasts as long as the call."""

    def __init__(self, folder: Path, options: EvalOptions, console: Console) -> None:
        self._folder = folder
        self._options = options
        self._console = console
        self._reported: set[str] = set()

    def read(self, argument: str, tokenizer: Tokenizer) -> Text:
        corpus = self._prepare(argument, argument, tokenizer)
        for kind, what in (("pairs", "preference pairs"), ("images", "images")):
            if corpus.holds[kind]:
                raise CorpusmillError(
                    f"{argument} holds {what}, and --text scores text. Give --text-key FIELD."
                )
        is_plain = not corpus.holds["marked"]
        text_bytes = corpus.manifest.text_bytes if is_plain else None
        return Text(argument, argument, tokenizer, [corpus], text_bytes=text_bytes or None)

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
        corpus = self._prepare(records, text.name, tokenizer)
        # Decoding may change the spaces, so the bytes stay those of the run's own ids.
        return Text(text.name, text.key, tokenizer, [corpus], text_bytes=count_bytes(text))

    def _prepare(self, inputs: object, name: str, tokenizer: Tokenizer) -> Documents:
        options, folder = self._options, self._folder / digest(tokenizer.info, tokenizer.config)
        tokenizer.save(folder / "tokenizer")
        out = CorpusFolder(folder / digest(name))
        prepare_options = PrepareOptions(
            tokenize=TokenizeSettings(tokenizer=str(folder / "tokenizer")),
            # Any model is far slower than one worker.
            job=changed(options.job, out=str(out.path), workers=1, chunk_size=_CHUNK_SIZE),
            shape=options.shape,
            read=options.read,
        )
        try:
            _, manifest, summary = prepare(
                inputs_of(inputs), prepare_options, Console(True), LocalPool
            )
        finally:
            inventory.forget(out)
        if manifest.tokenizer.vocab_size > tokenizer.info.vocab_size:
            raise CorpusmillError(
                f"--chat-template {options.shape.chat_template} needs special tokens that the "
                f"tokenizer {tokenizer.info.name} lacks. Leave it out, or give plain."
            )
        if name not in self._reported:
            self._reported.add(name)
            self._report(name, summary)
        return Documents(out, manifest)

    def _report(self, name: str, summary: dict[str, Any]) -> None:
        for note in summary["notes"]:
            self._console.say(f"{note}.")
        if summary["passed_over"]:
            self._console.say(f"{name}: {first_few(list(summary['passed_over']))} not read.")
        if skipped := [f"{n:,} {why}" for why, n in summary["skipped"].items() if why != EMPTY]:
            self._console.warn(f"records of {name} are left out: {', '.join(skipped)}.")


def count_bytes(text: Text) -> int:
    """Count the bytes that a text's targets stand for."""
    if text.text_bytes:
        return text.text_bytes
    sizes = TokenSizes(text.tokenizer, text.corpora)
    return round(sum(sizes.of(document.ids[document.is_target]).sum() for document in text))


def validation_text(model: RunModel) -> Text:
    """Pick a run's validation documents. If there are many, those with the lowest hashes."""
    recipe = model.recipe
    if recipe.preference:
        raise CorpusmillError(
            f"The run {model.run} held out preference pairs, whose scores are in its metrics. "
            "Give --text FILE or --pairs FILE."
        )
    by_prompt = recipe.document_settings.split_by == "prompt"
    subset = Subset((Share(0, recipe.validation_fraction),), by_prompt=by_prompt)
    corpora = _corpora_of(model)
    held_out = [
        (corpus, table, index)
        for corpus in corpora
        for table in subset.groups(corpus, _TABLE_SIZE, Account())
        for index in range(len(table))
    ]
    if not held_out:
        raise CorpusmillError(f"The run {model.run} held out no document. Give --text FILE.")
    held_out.sort(key=lambda place: place[1].digests[place[2]])
    lengths = np.array([table.lengths[index] for _, table, index in held_out])
    count = int(np.searchsorted(np.cumsum(lengths), _VALIDATION_TOKENS)) + 1
    picked = held_out[:count]
    key = digest([int(table.digests[index]) for _, table, index in picked])
    return Text(VALIDATION, key, model.tokenizer, corpora, picked)


def _corpora_of(model: RunModel) -> list[Documents]:
    """Open the versions that a run began on."""
    corpora = []
    for path, entry in zip(model.corpus.paths, model.recipe.corpora, strict=True):
        folder = model.run.corpus_folder(path, entry.fingerprint)
        try:
            corpora.append(open_documents(folder, entry.fingerprint))
        except CorpusmillError as error:
            raise CorpusmillError(
                f"The {VALIDATION} of {model.run} are in its corpus, which does not open. {error} "
                "Or give --text FILE."
            ) from None
    return corpora
