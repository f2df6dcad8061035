"""A sequence of tokens as the page draws it, and making one from a packed row."""

from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from corpusmill._base.files import display_path
from corpusmill._rows.dataset import SIDES, RowDataset
from corpusmill._rows.masking import IGNORED
from corpusmill._rows.source import PackedRow
from corpusmill._store.documents import Documents
from corpusmill._store.lines import sources_of
from corpusmill._tokenize.texts import TokenTexts


class NamedRange(msgspec.Struct):
    """Some positions: a piece with its source, a field with its name, or an image with its path."""

    start: int
    stop: int
    name: str = ""


class TokenSequence(msgspec.Struct, kw_only=True):
    """A row, or one side of a pair. The page's scripts read these fields by their names."""

    title: str = ""
    note: str = ""  # Where training draws at random, this says whose draws these are.
    ids: list[int]
    texts: list[str]
    labels: list[int]
    label_texts: list[str]  # It is empty if each label has its input's text.
    loss: list[int]  # This is the weight of each label.
    attention: list[int]
    positions: list[int]
    special: list[int]  # These are the special ids that occur among the inputs and labels.
    pieces: list[NamedRange]
    piece_losses: list[float | None] = []  # A run has measured these, if the row is in a spike.
    fields: list[NamedRange] = []
    images: list[NamedRange] = []
    sources: list[NamedRange] = []  # A piece of a text file has one for each line.
    is_shifted: bool = False  # Each label is the next token, and not the one at its position.
    is_causal: bool = True
    keeps_apart: bool = True  # Attention stays within a piece.
    window: int = 0  # Local attention reaches this far. It is 0 where attention is not local.


def decode_tokens(texts: TokenTexts | None, ids: list[int], pieces: list[NamedRange]) -> list[str]:
    """Return each token's text, or its id if there is no tokenizer.

    Each piece is decoded alone, so that half a character at its end does not spoil the next piece.
    """
    if texts is None:
        return [f" {id}" for id in ids]
    borders = sorted({0, len(ids), *(p.start for p in pieces), *(p.stop for p in pieces)})
    return [text for start, stop in pairwise(borders) for text in texts.texts(ids[start:stop])]


def special_ids_in(texts: TokenTexts | None, ids: list[int], labels: list[int]) -> list[int]:
    return sorted(texts.special & {*ids, *labels}) if texts else []


def sequences_of(
    rows: RowDataset, packed: list[PackedRow], texts: TokenTexts, *key: object
) -> list[TokenSequence]:
    """Label a packed row, or the two of a pair, with the masks that `key` decides."""
    titles = SIDES if len(packed) > 1 else [""]
    return [
        _sequence(rows, row, title, texts, key) for row, title in zip(packed, titles, strict=True)
    ]


def _sequence(
    rows: RowDataset, packed: PackedRow, title: str, texts: TokenTexts, key: tuple[object, ...]
) -> TokenSequence:
    row = rows.label([packed], *key)
    pieces, sources = [], []
    for document, start, stop, _ in packed.pieces:
        runs = sources_of(rows.documents, texts, document, packed.places[start:stop], start)
        sources += [NamedRange(*run) for run in runs]
        pieces.append(NamedRange(start, stop, runs[0].name))
    ids, labels = row["input_ids"].tolist(), row["labels"].tolist()
    return TokenSequence(
        title=title,
        note=_note_on_example(rows) if key[0] == "row" else "",
        ids=ids,
        texts=decode_tokens(texts, ids, pieces),
        labels=labels,
        label_texts=decode_tokens(texts, packed.ids.tolist(), pieces) if rows.masker else [],
        loss=(row["labels"] != IGNORED).astype(int).tolist(),
        attention=row["attention_mask"].tolist(),
        positions=row["position_ids"].tolist(),
        special=special_ids_in(texts, ids, labels),
        pieces=pieces,
        fields=_fields(packed.mark_column("name"), rows.documents.names) if packed.table else [],
        images=[NamedRange(image.start, image.stop, image.path) for image in packed.images],
        sources=sources,
        is_causal=rows.masker is None,
    )


def _note_on_example(rows: RowDataset) -> str:
    """In corpus order, a row has random draws that no step has."""
    if rows.masker:
        return "example masks: each step draws its own"
    return "example middles: each step draws its own" if rows.source.layout.fim else ""


def source_of(documents: Documents, document: int) -> str:
    """Say where a document came from, as in "data/a.jsonl, line 7"."""
    file, unit, number = documents.origin(document)
    return f"{display_path(file)}, {unit} {number:,}"


def _fields(name_hashes: Any, names: dict[int, str]) -> list[NamedRange]:
    """Return the runs of tokens that belong to one named field, given each token's name hash."""
    borders = [0, *(np.flatnonzero(np.diff(name_hashes)) + 1).tolist(), len(name_hashes)]
    fields = []
    for start, stop in pairwise(borders):
        if name := names.get(int(name_hashes[start])):
            fields.append(NamedRange(start, stop, name))
    return fields
