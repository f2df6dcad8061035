"""A seeded sample of all the input, in bounded memory.

Texts are cut into excerpts, and the sample is the excerpts whose hashes are lowest. So it does not
depend on the order of the input, and an excerpt that occurs twice is in it once.

Decoding tens of gigabytes would take minutes, so of a huge input only some records are looked at.
"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import xxhash

from corpusmill._base.arrays import offsets
from corpusmill._base.console import Console
from corpusmill._base.hashing import scrambled, seed_of
from corpusmill._base.prefetch import side_by_side
from corpusmill._base.units import GB, MB
from corpusmill._read.blocks import KIND, LENGTH, NUMBER, RecordBlock, WantedFields
from corpusmill._read.formats import text_size
from corpusmill._read.reader import SourceReader
from corpusmill._read.records import SKIP_ADVICE, BadRecordError, without_surrogates
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Source, storable
from corpusmill._read.text_field import TextFieldCheck
from corpusmill._rows.subset import with_chance
from corpusmill._shape.shaper import Shaper
from corpusmill._tokenize.spans import texts_of

_EXCERPT_SIZE = 4096  # With whole texts, one book could fill the sample or the trainer's memory.
_EXCERPT_OVERHEAD = 160  # Python needs so many more bytes to hold an excerpt.
_SLACK = 1.2  # The sample grows to this multiple of its size before it is sorted and trimmed.
_HUGE_INPUT, _LEAST_LOOKED_AT = 4 * GB, 1 * GB


def _excerpts(text: bytes) -> Iterator[bytes]:
    """Cut UTF-8 text before a space or, where there is none near, between two characters."""
    start = 0
    while len(text) - start > _EXCERPT_SIZE:
        end = text.rfind(b" ", start + _EXCERPT_SIZE // 2, start + _EXCERPT_SIZE)
        if end < 0:
            end = start + _EXCERPT_SIZE
            while text[end] & 0xC0 == 0x80:  # This byte continues a character.
                end -= 1
        yield text[start:end]
        start = end
    if text[start:].strip():
        yield text[start:]


class TextSample:
    """Keeps up to `max_size` bytes of the texts that it is given."""

    def __init__(self, max_size: int, seed: int) -> None:
        self._max_size, self.seed = max_size, seed_of("sample", seed)
        self._by_hash: dict[int, bytes] = {}
        self._size = 0
        self._lowest_dropped = 1 << 64
        self.text_bytes = 0  # This counts all the text that was given, kept or not.
        self.skipped: Counter[str] = Counter()  # This counts the bad records by reason.

    def add(self, text: str) -> None:
        try:
            data = text.encode()
        except UnicodeEncodeError:
            data = without_surrogates(text).encode()
        self.text_bytes += len(data)
        for excerpt in _excerpts(data):
            hashed = xxhash.xxh3_64_intdigest(excerpt, self.seed)
            if hashed < self._lowest_dropped and hashed not in self._by_hash:
                self._by_hash[hashed] = excerpt
                self._size += len(excerpt) + _EXCERPT_OVERHEAD
                if self._size > _SLACK * self._max_size:
                    self._trim()

    def _trim(self) -> None:
        for hashed in sorted(self._by_hash, reverse=True):
            if self._size <= self._max_size:
                break
            self._size -= len(self._by_hash.pop(hashed)) + _EXCERPT_OVERHEAD
            self._lowest_dropped = hashed

    def take(self) -> list[bytes]:
        """Hand over the excerpts in random order, so that any first part is a fair sample too."""
        self._trim()
        return [self._by_hash.pop(hashed) for hashed in sorted(self._by_hash)]


def share_to_look_at(sources: list[Source], sample_size: int) -> float:
    """Return the chance of each record. It leaves several times the text that the sample holds."""
    size = sum(text_size(source.path, source.size) for source in sources)
    return min(1, max(_LEAST_LOOKED_AT, 4 * sample_size) / size) if size > _HUGE_INPUT else 1


@dataclass
class Sampler:
    """Reads sources, and gives the sample the text of their documents."""

    sample: TextSample
    settings: ReadSettings
    wanted: WantedFields
    shaper: Shaper
    stops_at_bad_record: bool
    share: float  # Each record is looked at with this chance.

    def fill(self, sources: list[Source], threads: int, console: Console) -> None:
        """Threads help where most of the time goes to unpacking and to waiting for a drive."""
        text_fields, done = TextFieldCheck(), 0
        with (
            console.progress("Sampling", sum(source.size for source in sources) or None) as update,
            closing(side_by_side(map(self._read, sources), threads)) as blocks,
        ):
            for block, file_bytes in blocks:
                if block.file.text_field:
                    text_fields.see(block.file.text_field)
                self._add(block)
                done += file_bytes
                update(done, f"{self.text_bytes // MB:,} MB of text")

    @property
    def text_bytes(self) -> int:
        """The text of the sources. It is an estimate if only some records were looked at."""
        return round(self.sample.text_bytes / self.share)

    def _read(self, source: Source) -> Iterator[tuple[RecordBlock, int]]:
        """Yield each block, with the bytes of the file that it took."""
        reader, position = SourceReader(source, self.settings, self.wanted, notes=[]), 0
        for block in reader:
            yield self._thinned(block, source), reader.position - position
            position = reader.position

    def _thinned(self, block: RecordBlock, source: Source) -> RecordBlock:
        """A record's place decides, so neither a file's folder nor the threads have a say."""
        if self.share == 1:
            return block
        name = storable(os.path.basename(source.path))
        seed = seed_of("record", self.sample.seed, name, source.size, block.file.member)
        is_taken = with_chance(
            scrambled(block.table[:, NUMBER].astype(np.uint64), seed), self.share
        )
        borders = offsets(block.table[:, LENGTH])
        ranges = zip(borders[:-1][is_taken].tolist(), borders[1:][is_taken].tolist(), strict=True)
        data = b"".join(block.data[start:stop] for start, stop in ranges)
        return RecordBlock(block.file, data, block.table[is_taken])

    def _add(self, block: RecordBlock) -> None:
        numbers_and_kinds = block.table[:, [NUMBER, KIND]].tolist()
        for record, (number, kind) in zip(block.records(), numbers_and_kinds, strict=True):
            try:
                document = self.shaper.shape(record, kind, block.file.text_key or "")
            except BadRecordError as bad:
                if self.stops_at_bad_record and bad.is_fault:
                    raise block.file.error(f"{bad.detail}, {SKIP_ADVICE}", number) from None
                self.sample.skipped[bad.reason] += 1
                continue
            for text in texts_of(document):
                self.sample.add(text)
