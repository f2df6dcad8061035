"""Why each document was dropped, and dropped.jsonl, which says so for all of them."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._base.files import Location, atomic_write
from corpusmill._curate import conditions
from corpusmill._curate.attributes import Attributes
from corpusmill._curate.choices import Choices
from corpusmill._curate.clusters import slices
from corpusmill._curate.filters import (
    FUNCTION,
    LANGUAGE,
    NEAR_DUPLICATE,
    OVERLAP,
    UNLIKE,
    WHERE,
    Objection,
)
from corpusmill._curate.judge import Values
from corpusmill._store.documents import open_chunk

_LINES_AT_ONCE = 1 << 15


class Drops:
    """For each document, the first objection to it: the reason, the value and the detail."""

    def __init__(self, count: int) -> None:
        self.reasons = [""]  # `codes` index this list, so 0 means that a document is kept.
        # Zeros take no memory until they are written, so none while the clusters are found.
        self.codes = np.zeros(count, np.uint8)
        self.values = np.zeros(count, np.float32)
        self.details = np.zeros(count, np.int32)
        # This counts what each choice objects to, even if an earlier one has dropped it.
        self.objections: Counter[str] = Counter()

    def code_of(self, reason: str) -> int:
        if reason not in self.reasons:
            self.reasons.append(reason)
        return self.reasons.index(reason)

    def record(self, objection: Objection) -> None:
        reason, documents, is_bad, values, details = objection
        self.objections[reason] += int(np.count_nonzero(is_bad))
        new = np.flatnonzero(is_bad & (self.codes[documents] == 0))
        numbers = documents.start + new if isinstance(documents, slice) else documents[new]
        self.codes[numbers] = self.code_of(reason)
        self.values[numbers] = values[new] if np.ndim(values) else values
        self.details[numbers] = details[new] if np.ndim(details) else details

    def blame_scores_for_orphans(self, scores: Values) -> None:
        """The copies of a document that --like drops score no higher, and have no kept one."""
        if NEAR_DUPLICATE in self.reasons:
            copy, unlike = map(self.code_of, (NEAR_DUPLICATE, UNLIKE))
            for part in slices(len(scores)):
                copies = part.start + np.flatnonzero(self.codes[part] == copy)
                orphans = copies[self.codes[self.details[copies]] != 0]
                self.codes[orphans], self.values[orphans] = unlike, scores[orphans]

    def count(self, lengths: NDArray[np.int32]) -> tuple[list[int], list[int]]:
        """Return the documents and the tokens under each code."""
        codes, size = self.codes, len(self.reasons)
        documents, tokens = np.zeros((2, size), np.int64)
        for part in slices(len(codes)):
            documents += np.bincount(codes[part], minlength=size)
            tokens += np.bincount(codes[part], lengths[part], size).astype(np.int64)
        return documents.tolist(), tokens.tolist()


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

    def __init__(self, attributes: Attributes, choices: Choices, drops: Drops) -> None:
        self.attributes, self._choices, self.drops = attributes, choices, drops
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
        drops = self.drops
        codes, values = drops.codes[numbers], drops.values[numbers].astype(float).round(4)
        reasons = np.array(drops.reasons, object)[codes].tolist()
        known: Any = np.where(np.isnan(values), np.array(None), values)
        entries = list(
            map(Entry, numbers.tolist(), reasons, *self._places(numbers), known.tolist())
        )
        for code in np.flatnonzero(np.bincount(codes)).tolist():
            places = np.flatnonzero(codes == code)
            details = drops.details[numbers[places]].astype(np.int64)
            for name, column in self._details(drops.reasons[code], details):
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
        codes, encode = self.drops.codes, msgspec.json.Encoder().encode_lines
        with atomic_write(path) as pending:
            for first in range(0, len(codes), _LINES_AT_ONCE):
                numbers = first + np.flatnonzero(codes[first : first + _LINES_AT_ONCE])
                pending.file.write(encode(self.of(numbers)))
