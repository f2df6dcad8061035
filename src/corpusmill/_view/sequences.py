"""A sequence of tokens as the page draws it."""

from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from corpusmill._base.files import display_path
from corpusmill._rows.dataset import SIDES, RowDataset
from corpusmill._rows.masking import IGNORED
from corpusmill._rows.source import PackedRow
from corpusmill._tokenize.texts import TokenTexts


class Stretch(msgspec.Struct):
    """A document's piece with its source, a field with its name, or an image with its path."""

    start: int
    stop: int
    name: str = ""


class Sequence(msgspec.Struct, kw_only=True):
    title: str = ""
    ids: list[int]
    texts: list[str]
    labels: list[int]
    label_texts: list[str]
    loss: list[int]  # the weight of each label
    attention: list[int]
    positions: list[int]
    special: list[int]  # the special ids among them
    pieces: list[Stretch]
    fields: list[Stretch] = []
    images: list[Stretch] = []
    is_shifted: bool = False  # a label is the next token, not this one
    is_causal: bool = True
    keeps_apart: bool = True
    window: int = 0  # how far attention reaches, if it is local


def texts_in(texts: TokenTexts | None, ids: list[int], pieces: list[Stretch]) -> list[str]:
    """Piece by piece, so that half a character does not spoil the next document's first."""
    if texts is None:
        return [f" {id}" for id in ids]
    borders = sorted({0, len(ids), *(p.start for p in pieces), *(p.stop for p in pieces)})
    return [text for a, b in pairwise(borders) for text in texts.texts(ids[a:b])]


def special_among(texts: TokenTexts | None, *arrays: list[int]) -> list[int]:
    return sorted(texts.special & set().union(*arrays)) if texts else []


def sequences_of(
    rows: RowDataset, laid: list[PackedRow], texts: TokenTexts, *key: object
) -> list[Sequence]:
    titles = SIDES if len(laid) > 1 else [""]
    return [
        _sequence(rows, one, title, texts, key) for one, title in zip(laid, titles, strict=True)
    ]


def _sequence(
    rows: RowDataset, laid: PackedRow, title: str, texts: TokenTexts, key: tuple[object, ...]
) -> Sequence:
    row, documents = rows.label([laid], *key), rows.documents
    pieces = [Stretch(p.start, p.stop, source_of(rows, p.document)) for p in laid.pieces]
    ids, labels = row["input_ids"].tolist(), row["labels"].tolist()
    words = texts_in(texts, ids, pieces)
    originals = texts_in(texts, laid.ids.tolist(), pieces) if rows.masker else words
    return Sequence(
        title=title,
        ids=ids,
        texts=words,
        labels=labels,
        label_texts=originals if rows.masker else [],
        loss=(row["labels"] != IGNORED).astype(int).tolist(),
        attention=row["attention_mask"].tolist(),
        positions=row["position_ids"].tolist(),
        special=special_among(texts, ids, labels),
        pieces=pieces,
        fields=_fields(laid.marked("name"), documents.names) if laid.table else [],
        images=[Stretch(image.start, image.stop, image.path) for image in laid.images],
        is_causal=rows.masker is None,
    )


def source_of(rows: RowDataset, document: int) -> str:
    file, unit, number = rows.documents.source(document)
    return f"{display_path(file)}, {unit} {number:,}"


def _fields(hashes: Any, names: dict[int, str]) -> list[Stretch]:
    borders = [0, *(np.flatnonzero(np.diff(hashes)) + 1).tolist(), len(hashes)]
    runs = ((a, b, names.get(int(hashes[a]))) for a, b in pairwise(borders))
    return [Stretch(a, b, name) for a, b, name in runs if name]
