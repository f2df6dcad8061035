"""The entries that say why each document was dropped, and dropped.jsonl, which lists them all."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from corpusmill._base.arrays import Ints, offsets
from corpusmill._base.files import Location, atomic_write
from corpusmill._curate import conditions
from corpusmill._curate.attributes import Attributes
from corpusmill._curate.verdicts import (
    FUNCTION,
    LANGUAGE,
    NEAR_DUPLICATE,
    OVERLAP,
    WHERE,
    Choices,
    Verdicts,
)
from corpusmill._store.documents import open_chunk

_LINES_AT_ONCE = 1 << 15


class Entry(msgspec.Struct, omit_defaults=True, gc=False):
    """One line of dropped.jsonl."""

    document: int
    reason: str
    file: str
    line: int
    value: float | None = None  # This is the signal, the share of the language or the score.
    kept: int | None = None  # A near-duplicate names the document that was kept, and its place.
    kept_file: str | None = None
    kept_line: int | None = None
    test_file: str | None = None
    test_line: int | None = None
    language: str | None = None
    condition: str | None = None


class Entries:
    """Makes the entries of any dropped documents. It holds every document's line in memory."""

    def __init__(self, attributes: Attributes, choices: Choices, verdicts: Verdicts) -> None:
        self._choices, self._verdicts = choices, verdicts
        self._lines = np.empty(len(attributes.corpus), np.uint32)  # They count within a segment.
        files: list[str] = []
        first_lines, first_documents = [], []
        for span in attributes.spans:
            chunk, segments = open_chunk(attributes.corpus.folder, span.chunk), span.entry.segments
            self._lines[span.documents] = chunk.read("lines")
            first_records = offsets(np.array([segment.records for segment in segments]))[:-1]
            within = np.searchsorted(chunk.read("records"), first_records)
            first_documents.append(span.documents.start + within)
            files += map(span.group.file_of, segments)
            first_lines += [segment.first_line for segment in segments]
        self._files, self._first_lines = np.array(files, "O"), np.array(first_lines)
        self._first_documents = np.concatenate(first_documents)

    def _places(self, numbers: Ints) -> tuple[list[str], list[int]]:
        segments = np.searchsorted(self._first_documents, numbers, "right") - 1
        lines = self._first_lines[segments] + self._lines[numbers]
        return self._files[segments].tolist(), lines.tolist()

    def of(self, numbers: Ints) -> list[Entry]:
        verdicts = self._verdicts
        codes, values = verdicts.codes[numbers], verdicts.values[numbers].astype(float).round(4)
        reasons = np.array(verdicts.reasons, object)[codes].tolist()
        known: Any = np.where(np.isnan(values), np.array(None), values)
        entries = list(
            map(Entry, numbers.tolist(), reasons, *self._places(numbers), known.tolist())
        )
        for code in np.flatnonzero(np.bincount(codes)).tolist():
            places = np.flatnonzero(codes == code)
            details = verdicts.details[numbers[places]].astype(np.int64)
            for name, column in self._details(verdicts.reasons[code], details):
                for place, value in zip(places.tolist(), column, strict=True):
                    setattr(entries[place], name, value)
        return entries

    def _details(self, reason: str, details: Ints) -> Iterator[tuple[str, list[Any]]]:
        choices = self._choices
        if reason == NEAR_DUPLICATE:
            yield "kept", details.tolist()
            yield from zip(("kept_file", "kept_line"), self._places(details), strict=True)
        elif reason == OVERLAP and choices.overlaps:
            places = list(map(choices.overlaps.place_of, details.tolist()))
            yield "test_file", [file for file, _ in places]
            yield "test_line", [line for _, line in places]
        elif reason == LANGUAGE and choices.languages:
            yield "language", np.array(choices.languages.codes, object)[details].tolist()
        elif reason == WHERE:
            yield "condition", np.array(list(map(str, choices.conditions)))[details].tolist()
        elif reason == FUNCTION:
            names = list(map(conditions.name_of, choices.functions))
            yield "condition", np.array(names)[details].tolist()

    def write_all(self, path: Location) -> None:
        codes, encode = self._verdicts.codes, msgspec.json.Encoder().encode_lines
        with atomic_write(path) as pending:
            for first in range(0, len(codes), _LINES_AT_ONCE):
                numbers = first + np.flatnonzero(codes[first : first + _LINES_AT_ONCE])
                pending.file.write(encode(self.of(numbers)))
