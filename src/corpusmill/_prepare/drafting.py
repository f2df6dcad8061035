"""Reading one stretch of sources into drafts, in the caller's process or on a cluster's node."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from corpusmill._prepare.cutting import Cutter, Draft
from corpusmill._read.blocks import BAD, KIND, NUMBER, Block, Place, Wanted
from corpusmill._read.reader import Reading
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Source
from corpusmill._shape.records import SKIP_ADVICE
from corpusmill._store.manifest import Input, Stretch


class Drafter(NamedTuple):
    settings: ReadSettings
    wanted: Wanted
    recipe: str
    chunk_size: int
    stops_at_bad_record: bool

    def drafts(
        self, run: list[Source], stretch: Stretch, start: Place | None, is_large: bool
    ) -> Iterator[Draft]:
        """The sources that are read are added to the stretch, until a cut closes it."""
        cutter = Cutter(self.chunk_size, self.recipe)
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
            reading = Reading(source, self.settings, self.wanted, stretch.inputs[-1].notes, start)
            for block in reading:
                if self.stops_at_bad_record:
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
        if cutter:
            draft = take()
            draft.ends = source.path
            yield draft


def _stop_at_bad_record(block: Block) -> None:
    """At once, where the reader has seen it: the rest of the record may be a bomb's gigabytes."""
    if BAD in block.kinds:
        at = int(np.argmax(block.table[:, KIND] == BAD))
        detail = block.records()[at].decode().partition("\t")[2]
        raise block.file.error(f"{detail}, {SKIP_ADVICE}", int(block.table[at, NUMBER]))
