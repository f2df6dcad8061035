"""One pass over the sources: take over what is unchanged without reading it, and cut the rest."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import msgspec

from corpusmill._base.files import read_hint
from corpusmill._base.hashing import digest
from corpusmill._prepare.cutting import Draft
from corpusmill._prepare.request import Request
from corpusmill._prepare.stock import Stock
from corpusmill._read import names
from corpusmill._read.blocks import Place
from corpusmill._read.sources import Source
from corpusmill._store.manifest import Input, Stretch

Drafted = tuple[Stretch, list[Draft]]  # a file's, without their records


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
        size = names.text_size(source.path, source.size)
        return size >= self._request.chunk_size or not (source.local_path or source.size)

    def unread_large_files(self) -> list[Source]:
        """Each of these has chunks of its own, so any machine that sees it can draft them."""
        large = (source for source in self._sources if source.open and self._is_large(source))
        return [source for source in large if not self._take_over([source], 0)[0].inputs]

    def events(self, drafted: Callable[[Source], Drafted | None]) -> Iterator[Begun | Draft]:
        """`drafted` gives what another machine has made of a file."""
        # A large file has chunks of its own; small ones in a row share theirs.
        for is_large, group in groupby(self._sources, self._is_large):
            for run in [[source] for source in group] if is_large else [list(group)]:
                at = 0
                while at < len(run):
                    stretch, resume = self._take_over(run, at)
                    spared = resume.offset if resume else sum(i.size for i in stretch.inputs)
                    yield Begun(stretch, spared)
                    if not stretch.inputs and (elsewhere := drafted(run[at])):
                        stretch.inputs, stretch.closed = elsewhere[0].inputs, elsewhere[0].closed
                        yield from elsewhere[1]
                    elif resume or not stretch.inputs:
                        yield from self._request.drafter.drafts(run[at:], stretch, resume, is_large)
                    at += len(stretch.inputs)

    def _take_over(self, run: list[Source], at: int) -> tuple[Stretch, Place | None]:
        for stretch, resume in self._earlier.get(run[at].path, ()):
            end = at + len(stretch.inputs)
            if (
                (end == len(run) or (end < len(run) and stretch.closed))
                and all(map(self._is_unchanged, stretch.inputs, run[at:end]))
                # Every one is looked at, so that all that are lost are counted.
                and False not in [self._stock.holds(entry.chunk) for entry in stretch.entries]
            ):
                return stretch, resume
        return Stretch([], [], closed=False), None

    def _is_unchanged(self, then: Input, now: Source) -> bool:
        if (then.path, then.size) != (now.path, now.size):
            return False
        trusted = self._request.job.trust_sizes and bool(now.open)
        return trusted or (bool(now.stamp) and then.stamp == now.stamp)
