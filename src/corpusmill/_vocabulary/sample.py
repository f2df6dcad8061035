"""A seeded sample of all the input, in bounded memory.

Texts are cut into excerpts, and the sample is the excerpts whose hashes are lowest. So it does not
depend on the order of the input, and an excerpt that occurs twice is in it once.

Decoding tens of gigabytes would take minutes, so of a huge input only some records are looked at.
Reading it still takes long, so the sample is saved on the way, with how far each file has come.

The bad records among those that are not looked at are found only by `prepare`.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from corpusmill._base.arrays import offsets
from corpusmill._base.console import Console
from corpusmill._base.errors import DamagedError
from corpusmill._base.files import atomic_write
from corpusmill._base.hashing import seed_of
from corpusmill._base.prefetch import side_by_side
from corpusmill._base.units import GB, MB
from corpusmill._read.blocks import KIND, NUMBER, RecordBlock, ResumePoint, WantedFields
from corpusmill._read.formats import text_size
from corpusmill._read.reader import SourceReader
from corpusmill._read.records import SKIP_ADVICE, BadRecordError, without_surrogates
from corpusmill._read.settings import ReadSettings
from corpusmill._read.slices import Slice
from corpusmill._read.sources import Source
from corpusmill._read.text_field import TextFieldCheck
from corpusmill._shape.shaper import Shaper
from corpusmill._store.container import Container, ContainerWriter
from corpusmill._tokenize.spans import texts_of

_EXCERPT_SIZE = 4096  # With whole texts, one book could fill the sample or the trainer's memory.
_EXCERPT_OVERHEAD = 160  # Python needs so many more bytes to hold an excerpt.
_SLACK = 1.2  # The sample grows to this multiple of its size before it is sorted and trimmed.
_HUGE_INPUT, _LEAST_LOOKED_AT = 4 * GB, 1 * GB
_EXCERPTS_PER_WRITE = 1024
# A mounted drive uploads every save, so they come only after so many seconds. The whole sample is
# saved before the training if a few seconds of reading would be lost.
_SAVE_EVERY, _WORTH_SAVING = 120.0, 10.0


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
            self._offer(excerpt)

    def _offer(self, excerpt: bytes) -> None:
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

    def save(self, out: ContainerWriter) -> None:
        self._trim()
        excerpts = list(self._by_hash.values())
        for first in range(0, len(excerpts), _EXCERPTS_PER_WRITE):
            text = b"".join(excerpts[first : first + _EXCERPTS_PER_WRITE])
            out.append("text", np.frombuffer(text, np.uint8))
        out.append("lengths", np.fromiter(map(len, self._by_hash.values()), np.int64))
        out.append("lowest_dropped", np.array([self._lowest_dropped - 1], np.uint64))

    def load(self, saved: Container) -> None:
        """Take over what was saved. The counts are the caller's to set."""
        self._lowest_dropped = int(saved.read("lowest_dropped")[0]) + 1
        borders = offsets(saved.read("lengths")).tolist()
        for first in range(0, len(borders) - 1, _EXCERPTS_PER_WRITE):
            part = borders[first : first + _EXCERPTS_PER_WRITE + 1]
            text = saved.read("text", part[0], part[-1], cache_long=False).tobytes()
            for start, stop in pairwise(part):
                self._offer(text[start - part[0] : stop - part[0]])

    def take(self) -> list[bytes]:
        """Hand over the excerpts in random order, so that any first part is a fair sample too."""
        self._trim()
        return [self._by_hash.pop(hashed) for hashed in sorted(self._by_hash)]


def share_to_look_at(sources: list[Source], sample_size: int) -> float:
    """Return the chance of each record. It leaves several times the text that the sample holds."""
    size = sum(text_size(source.path, source.size) for source in sources)
    return min(1, max(_LEAST_LOOKED_AT, 4 * sample_size) / size) if size > _HUGE_INPUT else 1


class _Place(msgspec.Struct, frozen=True):
    """How far a source has been read: so many records beyond a point, or beyond its start."""

    point: ResumePoint | None = None
    records: int = 0
    is_end: bool = False

    def after(self, block: RecordBlock) -> "_Place":
        if block.start and not block.file.member:
            return _Place(replace(block.start, text_key=block.file.text_key), len(block))
        return _Place(self.point, self.records + len(block))


class _Saved(msgspec.Struct):
    key: str
    places: list[_Place]
    text_bytes: int
    skipped: dict[str, int]


class SampleFile(NamedTuple):
    """Where an unfinished call keeps its sample."""

    path: Path
    key: str  # It covers all that decides the sample.
    claim_folder: Callable[[], None]


class _Read(NamedTuple):
    source: int
    place: _Place  # The source has come so far with this block.
    block: RecordBlock | None
    file_bytes: int


@dataclass
class Sampler:
    """Reads sources, and gives the sample the text of their documents."""

    sample: TextSample
    settings: ReadSettings
    wanted: WantedFields
    shaper: Shaper
    stops_at_bad_record: bool
    share: float  # Each record is looked at with this chance.

    def fill(
        self, sources: list[Source], threads: int, file: SampleFile | None, console: Console
    ) -> None:
        """Threads help where most of the time goes to unpacking and to waiting for a drive."""
        places = (file and self._load(file)) or [_Place()] * len(sources)
        text_fields, done = TextFieldCheck(), 0
        saved_at = time.monotonic()
        readers = map(self._read, range(len(sources)), sources, list(places))
        with (
            console.progress("Sampling", sum(source.size for source in sources) or None) as update,
            closing(side_by_side(readers, threads)) as reads,
        ):
            for source, place, block, file_bytes in reads:
                if block is not None:
                    if block.file.text_field:
                        text_fields.see(block.file.text_field)
                    self._add(block)
                places[source], done = place, done + file_bytes
                update(done, f"{self.text_bytes // MB:,} MB of text")
                if file and time.monotonic() - saved_at >= _SAVE_EVERY:
                    self._save(file, places)
                    saved_at = time.monotonic()
        if file and time.monotonic() - saved_at >= _WORTH_SAVING:
            self._save(file, places)

    def _save(self, file: SampleFile, places: list[_Place]) -> None:
        file.claim_folder()
        with atomic_write(file.path) as pending:
            out = ContainerWriter(pending.file)
            self.sample.save(out)
            out.finish(_Saved(file.key, places, self.sample.text_bytes, self.sample.skipped))

    def _load(self, file: SampleFile) -> list[_Place] | None:
        try:
            container = Container(file.path)
            saved = msgspec.json.decode(container.about, type=_Saved)
            container.verify()
        except DamagedError:  # It is missing, or a drive has lost a part.
            return None
        if saved.key != file.key:
            return None
        self.sample.load(container)
        self.sample.text_bytes, self.sample.skipped = saved.text_bytes, Counter(saved.skipped)
        return saved.places

    @property
    def text_bytes(self) -> int:
        """The text of the sources. It is an estimate if only some records were looked at."""
        return round(self.sample.text_bytes / self.share)

    def _read(self, index: int, source: Source, place: _Place) -> Iterator[_Read]:
        """Go on from a place. A compressed file has no point to start at, and is read up to it."""
        position, to_skip = 0, place.records
        if not place.is_end:
            reader = SourceReader(source, self.settings, self.wanted, [], place.point)
            for block in reader:
                if to_skip:
                    skipped, block = block.split(min(to_skip, len(block)))
                    to_skip -= len(skipped)
                place = place.after(block) if len(block) else place
                yield _Read(index, place, self._thinned(block), reader.position - position)
                position = reader.position
        yield _Read(index, _Place(is_end=True), None, source.size - position)

    def _thinned(self, block: RecordBlock) -> RecordBlock:
        """A record's content decides, so neither a file's name nor the threads have a say."""
        return block if self.share == 1 else Slice(self.sample.seed, 0, self.share).of(block).block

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
