"""Putting chunks into the manifest's order as they finish, and noting how far that has got."""

import time
from collections import deque
from dataclasses import dataclass

from msgspec.structs import replace

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import shown, write_json
from corpusmill._prepare.cutting import Draft
from corpusmill._prepare.request import Request
from corpusmill._prepare.scan import Progress
from corpusmill._prepare.stock import Stock
from corpusmill._read.blocks import Place
from corpusmill._shape.records import SKIP_ADVICE
from corpusmill._store.chunk import Chunk
from corpusmill._store.manifest import Entry, Segment, Stretch

_NOTE_COST = 50  # noting progress takes at most one part in so many of the time


@dataclass
class _Slot:
    stretch: int
    segments: list[Segment]
    key: str
    resume: Place | None


def first_bad_record(stretch: Stretch, entry: Entry) -> str | None:
    if (skip := entry.chunk.info.first_bad) is None:
        return None
    _, (file, unit, number) = next(stretch.places(entry.segments, [skip]))
    return f"{shown(file)}, {unit} {number}: {skip.detail}"


class Assembly:
    def __init__(self, request: Request, stock: Stock) -> None:
        self._request, self._stock = request, stock
        self.stretches: list[Stretch] = []
        self.chunks: dict[str, Chunk | None] = {}  # by key; None while it is being made
        self._waiting: deque[_Slot] = deque()
        self._last: _Slot | None = None
        self._next_note = 0.0
        self._enough = request.translated and request.translated.enough
        self._tokens = 0

    @property
    def has_enough(self) -> bool:
        return bool(self._enough and self._tokens >= self._enough)

    def trim(self) -> None:
        """End with the chunk that gives enough, however many more the workers had in hand."""
        tokens = 0
        for number, stretch in enumerate(self.stretches if self.has_enough else ()):
            for count, entry in enumerate(stretch.entries, start=1):
                if (tokens := tokens + entry.chunk.info.tokens) >= (self._enough or 0):
                    # With no stamp, no later call takes these files for finished.
                    inputs = [replace(input, stamp="") for input in stretch.inputs]
                    self.stretches[number:] = [Stretch(inputs, stretch.entries[:count], False)]
                    return

    def begin(self, stretch: Stretch) -> None:
        self.stretches.append(stretch)
        for entry in stretch.entries:
            self._check(stretch, entry)

    def expect(self, draft: Draft) -> None:
        self._waiting.append(
            _Slot(len(self.stretches) - 1, draft.segments, draft.key, draft.resume)
        )

    def settle(self) -> None:
        while self._waiting and (chunk := self.chunks.get(self._waiting[0].key)):
            self._last = slot = self._waiting.popleft()
            stretch = self.stretches[slot.stretch]
            stretch.entries.append(Entry(slot.segments, chunk))
            self._check(stretch, stretch.entries[-1])

    def _check(self, stretch: Stretch, entry: Entry) -> None:
        if self.has_enough:
            return
        self._tokens += entry.chunk.info.tokens
        if self._request.job.on_error == "stop" and (bad := first_bad_record(stretch, entry)):
            self._waiting.clear()
            raise CorpusmillError(f"{bad}, {SKIP_ADVICE}")

    def note_progress(self) -> None:
        if self._last is None or (began := time.monotonic()) < self._next_note:
            return
        last = self._last
        # The stretch of the last entry is whole once a later one has begun.
        is_whole = last.stretch < (
            self._waiting[0].stretch if self._waiting else len(self.stretches) - 1
        )
        resume = None if is_whole else last.resume
        stretches = self.stretches[: last.stretch + bool(is_whole or resume)]
        self._stock.save()
        progress = Progress(Progress.settings_of(self._request), stretches, resume)
        write_json(self._request.folder.progress, progress)
        self._next_note = began + _NOTE_COST * (time.monotonic() - began)
