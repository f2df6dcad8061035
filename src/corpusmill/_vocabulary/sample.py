"""A seeded sample of all the input, in bounded memory: the excerpts whose hashes are lowest."""

from collections import Counter
from collections.abc import Iterator

import xxhash

from corpusmill._base.console import Console
from corpusmill._base.hashing import seed_of
from corpusmill._read.blocks import KIND, NUMBER, WantedFields
from corpusmill._read.reader import SourceReader
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Source
from corpusmill._shape.records import SKIP_ADVICE, BadRecordError, without_surrogates
from corpusmill._shape.shaper import RecordShaper
from corpusmill._tokenize.spans import texts_of

_EXCERPT = 4096  # bytes: so that one book cannot fill the sample, or the trainer's memory
_OVERHEAD = 160  # bytes that Python adds to each one held


def excerpts(text: bytes) -> Iterator[bytes]:
    at = 0
    while len(text) - at > _EXCERPT:
        end = text.rfind(b" ", at + _EXCERPT // 2, at + _EXCERPT)
        if end < 0:
            end = at + _EXCERPT
            while text[end] & 0xC0 == 0x80:  # inside a character
                end -= 1
        yield text[at:end]
        at = end
    if text[at:].strip():
        yield text[at:]


class Sample:
    def __init__(self, most: int, seed: int) -> None:
        self._most, self._seed = most, seed_of("sample", seed)
        self._held: dict[int, bytes] = {}
        self._size, self._below = 0, 1 << 64
        self.text_bytes = 0
        self.skipped: Counter[str] = Counter()

    def add(self, text: str) -> None:
        try:
            data = text.encode()
        except UnicodeEncodeError:
            data = without_surrogates(text).encode()
        self.text_bytes += len(data)
        for excerpt in excerpts(data):
            rank = xxhash.xxh3_64_intdigest(excerpt, self._seed)
            if rank < self._below and rank not in self._held:
                self._held[rank] = excerpt
                self._size += len(excerpt) + _OVERHEAD
                if self._size > 1.2 * self._most:
                    self._shed()

    def _shed(self) -> None:
        for rank in sorted(self._held, reverse=True):
            if self._size <= self._most:
                break
            self._size -= len(self._held.pop(rank)) + _OVERHEAD
            self._below = rank

    def take(self) -> list[bytes]:
        """In random order, so that any first part is a fair sample too."""
        self._shed()
        return [self._held.pop(rank) for rank in sorted(self._held)]


def draw(
    sample: Sample,
    sources: list[Source],
    how: tuple[ReadSettings, WantedFields, RecordShaper],
    stop_at_bad: bool,
    console: Console,
) -> None:
    settings, wanted, shaper = how
    before = 0
    with console.progress("Sampling", sum(source.size for source in sources) or None) as update:
        for source in sources:
            for block in (reading := SourceReader(source, settings, wanted, [])):
                columns = block.table[:, [NUMBER, KIND]].tolist()
                for record, (number, kind) in zip(block.records(), columns, strict=True):
                    try:
                        document = shaper.shape(record, kind, block.file.key or "")
                    except BadRecordError as bad:
                        if stop_at_bad:
                            raise block.file.error(f"{bad.detail}, {SKIP_ADVICE}", number) from None
                        sample.skipped[bad.reason] += 1
                        continue
                    for text in texts_of(document):
                        sample.add(text)
                update(before + reading.consumed, f"{sample.text_bytes // 10**6:,} MB of text")
            before += source.size
