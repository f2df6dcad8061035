"""Where a token came from. In a text file that is its own line, counted from the document's ids."""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from corpusmill._base.arrays import Ints, offsets
from corpusmill._base.files import display_path
from corpusmill._read.formats import expected_format
from corpusmill._store.documents import Documents
from corpusmill._tokenize.texts import TokenTexts

# With any of these, a document's line breaks need not be those of its file.
_REWRITING = {"template", "hook", "ids_key", "ftfy"}
_PROBE = "a\nb \n\n\n c\t\n\td"


class Source(NamedTuple):
    """Some consecutive tokens, and where they came from, as in "a.txt, line 300"."""

    start: int
    stop: int
    name: str


def sources_of(
    documents: Documents, texts: TokenTexts, document: int, places: Ints, first: int = 0
) -> list[Source]:
    """Divide some tokens of a document by their sources.

    `places` are the tokens' places in the stream, and the sources count them from `first`.
    A negative place is of a token that a row has added, which goes with its neighbour.
    """
    file, unit, number = documents.origin(document)
    name, stop, manifest = display_path(file), first + len(places), documents.manifest
    format = expected_format(file, manifest.reading.get("format", ""))
    is_text = format is not None and format.name == "txt"
    is_line = format is not None and format.name == "jsonl"
    if is_text and not manifest.reading.get("separator"):
        is_line = manifest.reading.get("document_per") == "line"
    if unit != "line" or is_line:
        return [Source(first, stop, f"{name}, {unit} {number:,}")]

    stored = np.flatnonzero(places >= 0)
    breaks = _line_breaks(texts) if is_text and not _REWRITING & manifest.shaping.keys() else None
    if breaks is None or not len(stored):
        return [Source(first, stop, f"{name}, the document from line {number:,}")]
    start = documents.table(document, document + 1).starts
    indices = places[stored] - start
    (ids,) = documents.gather(start, indices.max(keepdims=True) + 1)
    lines = number + offsets(breaks[0].take(ids))[indices] + breaks[1].take(ids[indices])
    changes = np.flatnonzero(np.diff(lines, prepend=-1))
    borders = pairwise([first, *(first + stored[changes[1:]]).tolist(), stop])
    runs = zip(borders, lines[changes].tolist(), strict=True)
    return [Source(*ends, f"{name}, line {line:,}") for ends, line in runs]


@lru_cache(2)
def _line_breaks(texts: TokenTexts) -> tuple[Ints, Ints] | None:
    """Count each token's line breaks, and those before its text, unless the tokenizer loses any."""
    ids = texts.reference.encode(_PROBE, add_special_tokens=False).ids
    if "".join(texts.texts(ids)).count("\n") != _PROBE.count("\n"):
        return None
    counts, leading = np.zeros((2, texts.info.vocab_size), np.int64)
    for id in texts.tokens:
        if b"\n" in (token := texts.bytes_of(id)):
            counts[id] = token.count(b"\n")
            leading[id] = 0 if token.isspace() else counts[id] - token.lstrip().count(b"\n")
    return counts, leading
