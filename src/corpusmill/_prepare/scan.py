"""One pass over the sources: take over what is unchanged without reading it, and cut the rest."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import msgspec

from corpusmill._base.files import read_hint
from corpusmill._base.hashing import digest
from corpusmill._prepare.cutting import Cutter, Draft
from corpusmill._prepare.request import Request
from corpusmill._prepare.stock import Stock
from corpusmill._read import names
from corpusmill._read.blocks import BAD, KIND, NUMBER, Block, Place
from corpusmill._read.reader import Reading
from corpusmill._read.sources import Source
from corpusmill._shape.records import SKIP_ADVICE
from corpusmill._store.manifest import Input, Stretch


class Progress(msgspec.Struct):
    """What an unfinished call got done. It only saves reading: chunks are found by content."""

    settings: str
    stretches: list[Stretch]
    resume: Place | None = None  # if set, the last stretch is finished only up to here

    @staticmethod
    def settings_of(request: Request) -> str:
        return digest(request.recipe, request.reading)


@dataclass
class Begun:
    """A stretch begins. Its entries so far stand, and its drafts follow."""

    stretch: Stretch
    spared: int  # bytes that need not be read


class Scan:
    def __init__(self, request: Request, sources: list[Source], stock: Stock) -> None:
        self._request, self._sources, self._stock = request, sources, stock
        self._earlier: dict[str, list[tuple[Stretch, Place | None]]] = {}
        self.is_over = False  # nothing follows the draft given last
        if request.earlier and request.is_as_earlier():
            self._offer(request.earlier.stretches, None)
        progress = read_hint(request.folder.progress, Progress)
        if progress and progress.settings == Progress.settings_of(request):
            self._offer(progress.stretches, progress.resume)

    def _offer(self, stretches: list[Stretch], resume: Place | None) -> None:
        for stretch in stretches:
            place = resume if stretch is stretches[-1] else None
            self._earlier.setdefault(stretch.inputs[0].path, []).append((stretch, place))

    def _is_large(self, source: Source) -> bool:
        size = source.size * (4 if names.is_compressed(source.path) else 1)
        return size >= self._request.chunk_size or not (source.local_path or source.size)

    def __iter__(self) -> Iterator[Begun | Draft]:
        # A large file has chunks of its own; small ones in a row share theirs.
        for is_large, group in groupby(self._sources, self._is_large):
            for run in [[source] for source in group] if is_large else [list(group)]:
                at = 0
                while at < len(run):
                    stretch, resume = self._take_over(run, at)
                    spared = resume.offset if resume else sum(i.size for i in stretch.inputs)
                    yield Begun(stretch, spared)
                    if resume or not stretch.inputs:
                        yield from self._cut(run[at:], stretch, resume, is_large)
                    at += len(stretch.inputs)

    def _take_over(self, run: list[Source], at: int) -> tuple[Stretch, Place | None]:
        for stretch, resume in self._earlier.get(run[at].path, ()):
            end = at + len(stretch.inputs)
            if (
                (end == len(run) or (end < len(run) and stretch.closed))
                and all(map(self._is_unchanged, stretch.inputs, run[at:end]))
                and all(self._stock.holds(entry.chunk) for entry in stretch.entries)
            ):
                return stretch, resume
        return Stretch([], [], closed=False), None

    def _is_unchanged(self, then: Input, now: Source) -> bool:
        if (then.path, then.size) != (now.path, now.size):
            return False
        trusted = self._request.job.trust_sizes and bool(now.open)
        return trusted or (bool(now.stamp) and then.stamp == now.stamp)

    def _cut(
        self, run: list[Source], stretch: Stretch, start: Place | None, is_large: bool
    ) -> Iterator[Draft]:
        request = self._request
        cutter = Cutter(request.chunk_size, request.recipe)
        read = weighed = start.offset if start else 0
        before = 0

        def take() -> Draft:
            nonlocal weighed
            draft = cutter.take()
            draft.weight, weighed = read - weighed, read
            return draft

        for index, source in enumerate(run):
            if not start:
                stretch.inputs.append(Input(source.path, source.size, source.stamp))
            reading = Reading(source, request.read, request.wanted, stretch.inputs[-1].notes, start)
            for block in reading:
                if request.job.on_error == "stop":
                    _stop_at_bad_record(block)
                read = before + reading.consumed
                rest: Block | None = block
                while rest and (rest := cutter.add(rest, index, is_large)) is not None:
                    draft = take()
                    if is_large and rest.start and not rest.file.member:
                        draft.resume = msgspec.structs.replace(rest.start, key=rest.file.key)
                    yield draft
            read = before = before + source.size
            stretch.inputs[-1].passed_over = reading.passed_over
            if not source.stamp:
                stretch.inputs[-1].stamp = ""
            if cutter.is_due:
                stretch.closed = True
                break
        self.is_over = source is self._sources[-1]
        if cutter:
            yield take()


def _stop_at_bad_record(block: Block) -> None:
    """At once, where the reader has seen it: the rest of the record may be a bomb's gigabytes."""
    if (is_bad := block.table[:, KIND] == BAD).any():
        at = int(is_bad.argmax())
        detail = block.records()[at].decode().partition("\t")[2]
        raise block.file.error(f"{detail}, {SKIP_ADVICE}", int(block.table[at, NUMBER]))
