"""One call of `search`: embed the records that have no vectors yet, and give the best."""

import textwrap
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from corpusmill._base.arrays import Ints
from corpusmill._base.console import Console, printable
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.estimates import Floats
from corpusmill._base.files import display_path
from corpusmill._base.redaction import redacted_url
from corpusmill._device.devices import choose_eager_device, keeping_generators
from corpusmill._model.building import silence_transformers
from corpusmill._read.formats import FORMATS, expected_format
from corpusmill._read.records import without_surrogates
from corpusmill._run.pretrained import open_pretrained
from corpusmill._run.serving import explain_full_device
from corpusmill._search.bm25 import Bm25, Terms
from corpusmill._search.hybrid import Hybrid
from corpusmill._search.records import MOST_TEXT, Records, TooMuchTextError, is_corpus, open_records
from corpusmill._search.settings import SearchOptions
from corpusmill._search.vectors import VectorStore
from corpusmill._tasks.embedder import Embedder
from corpusmill._tasks.rows import refuse_unknown_text

_MOST_RECORDS = 1_000_000
_BEYOND = "For more, hand the vectors to a vector database, as the manual's page on search shows."
_WIDTH = 100
_SAMPLE = 20
_MOST_UNKNOWN = 0.8  # An emoji or a sign beside some words does no harm.


def search(
    model: str, file: str, query: str, options: SearchOptions, console: Console
) -> tuple[dict[str, Any], str]:
    """Return what `--json` prints, and the same for people."""
    if not (query := without_surrogates(query).strip()):
        raise CorpusmillError("The query is empty. Give the words to search for.")
    device = choose_eager_device(options.search.device, "search")
    with (
        explain_os_errors("search"),
        explain_full_device(model, device, "Give --device cpu, or use a smaller model"),
        silence_transformers(),
        keeping_generators(),
    ):
        source, began = open_pretrained(model), time.monotonic()
        records = _open(file, options, console)
        opened = time.monotonic()
        embedder = Embedder.load(source, device, console)
        if not embedder.is_trained:
            console.warn(
                f"{model} was not trained for search, so mostly the query's own words are "
                "found. `corpusmill finetune --task embed` trains it."
            )
        loaded = time.monotonic()
        store = VectorStore(records, embedder)
        some = map(records.text, store.numbers[:: -(-len(store.numbers) // _SAMPLE)].tolist())
        refuse_unknown_text(embedder.splitter.unknown_share(list(some)), model, redacted_url(file))
        if embedder.splitter.unknown_share([query]) > _MOST_UNKNOWN:
            raise CorpusmillError(
                f"The tokenizer of {model} cannot write the query. Use other words, or a model "
                "that knows their script."
            )
        ranked = _rank(store, query, embedder, console)
        is_text = not is_corpus(file)  # Decoding may have lost the line breaks.
        results = [
            {"score": round(score, 6), "cosine": round(cosine, 6)}
            | _describe(records, number, slice(*span), is_text, options)
            for number, score, cosine, span in ranked.first(options.search.top)
        ]
    seconds = round(time.monotonic() - loaded + opened - began, 3)
    facts = {"records": len(store.numbers), "embedded": store.embedded, "seconds": seconds}
    return {"results": results} | facts, printable("\n\n".join(map(_shown, results)))


def _open(file: str, options: SearchOptions, console: Console) -> Records:
    name = redacted_url(file)
    try:
        records = open_records(file, options.shape, options.read, options.job, console)
        if (size := records.documents.text_bytes) > MOST_TEXT:
            raise TooMuchTextError(name, size)
    except TooMuchTextError as error:
        raise CorpusmillError(f"{error} {_BEYOND}") from None
    if (count := len(records.documents)) > _MOST_RECORDS:
        raise CorpusmillError(
            f"{name} has {count:,} records, and the limit is {_MOST_RECORDS:,}. {_BEYOND}"
        )
    return records


class _Ranked(NamedTuple):
    """Records by their numbers, each with what its best window has."""

    numbers: Ints
    scores: Floats
    cosines: Floats
    spans: Ints

    def first(self, count: int) -> Iterator[tuple[Any, ...]]:
        order = np.argsort(-self.scores, kind="stable")[:count]
        return zip(*(column[order].tolist() for column in self), strict=True)


def _rank(store: VectorStore, query: str, embedder: Embedder, console: Console) -> _Ranked:
    """An only record gives each of its windows."""
    vector, words = embedder.queries([query])[0], Terms.of([query])
    bm25, parts, counts = Bm25(words), [], []
    for texts, found, terms in store.stream(console):
        owners = np.repeat(texts, found.counts)
        parts.append((owners, found.cosines(vector), found.spans, terms.counts))
        counts.append(bm25.count(terms))
    # Windows are put in their texts' order, so that no sum depends on which files hold them.
    columns = list(map(np.concatenate, zip(*parts, strict=True)))
    order = np.argsort(columns[0], kind="stable")[(columns[0] < 0).sum() :]
    owners, cosines, spans, lengths = (column[order] for column in columns)
    counted = sparse.vstack(counts, "csr")[order]
    hybrid = Hybrid(words, counted, lengths, owners, embedder.is_trained)
    scores = hybrid.scores(cosines[None], slice(1))[0]
    if len(store.numbers) == 1:
        return _Ranked(store.numbers.repeat(len(scores)), scores, cosines, spans)
    best = np.lexsort((-scores, owners))[np.searchsorted(owners, store.text_of)]
    return _Ranked(store.numbers, scores[best], cosines[best], spans[best])


def _describe(
    records: Records, number: int, span: slice, is_text: bool, options: SearchOptions
) -> dict[str, Any]:
    text, origin = records.text(number), records.documents.origin(number)
    passage, line = text[span].lstrip(), origin.number
    # In a long text file, the place that matters is the passage's.
    if is_text and expected_format(origin.file, options.read.format) is FORMATS["txt"]:
        line += text.count("\n", 0, span.stop - len(passage))
    place = {"file": display_path(origin.file), "unit": origin.unit, "line": line}
    return place | {"text": text, "passage": passage.rstrip()}


def _shown(result: dict[str, Any]) -> str:
    passage, text = result["passage"], result["text"].strip()
    words = [
        *["…"] * (not text.startswith(passage)),
        *passage.split(),
        *["…"] * (not text.endswith(passage)),
    ]
    place = "{score:.3f}  {file}, {unit} {line}".format(**result)
    return f"{place}\n{textwrap.indent(textwrap.fill(' '.join(words), _WIDTH - 2), '  ')}"
