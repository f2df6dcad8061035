"""A seeded sample of all the input, in bounded memory.

Texts are cut into excerpts, and the sample is the excerpts whose hashes are lowest. So it does not
depend on the order of the input, and an excerpt that occurs twice is in it once.
"""

from collections import Counter
from collections.abc import Iterator

import xxhash

from corpusmill._base.console import Console
from corpusmill._base.hashing import seed_of
from corpusmill._base.units import MB
from corpusmill._read.blocks import KIND, NUMBER, RecordBlock, WantedFields
from corpusmill._read.fields import TextFieldCheck
from corpusmill._read.reader import SourceReader
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Source
from corpusmill._shape.records import SKIP_ADVICE, BadRecordError, without_surrogates
from corpusmill._shape.shaper import Shaper
from corpusmill._tokenize.spans import texts_of

_EXCERPT_SIZE = 4096  # With whole texts, one book could fill the sample or the trainer's memory.
_EXCERPT_OVERHEAD = 160  # Python needs so many more bytes to hold an excerpt.
_SLACK = 1.2  # The sample grows to this multiple of its size before it is sorted and trimmed.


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
        self._max_size, self._seed = max_size, seed_of("sample", seed)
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
            hashed = xxhash.xxh3_64_intdigest(excerpt, self._seed)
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


def fill(
    sample: TextSample,
    sources: list[Source],
    settings: ReadSettings,
    wanted: WantedFields,
    shaper: Shaper,
    stops_at_bad_record: bool,
    console: Console,
) -> None:
    """Read all the sources, and give the sample the text of each document."""
    text_fields = TextFieldCheck()
    earlier_files = 0
    with console.progress("Sampling", sum(source.size for source in sources) or None) as update:
        for source in sources:
            reader = SourceReader(source, settings, wanted, notes=[])
            for block in reader:
                if block.file.text_field:
                    text_fields.see(block.file.text_field)
                _add_block(sample, block, shaper, stops_at_bad_record)
                update(earlier_files + reader.position, f"{sample.text_bytes // MB:,} MB of text")
            earlier_files += source.size


def _add_block(
    sample: TextSample, block: RecordBlock, shaper: Shaper, stops_at_bad_record: bool
) -> None:
    numbers_and_kinds = block.table[:, [NUMBER, KIND]].tolist()
    for record, (number, kind) in zip(block.records(), numbers_and_kinds, strict=True):
        try:
            document = shaper.shape(record, kind, block.file.text_key or "")
        except BadRecordError as bad:
            if stops_at_bad_record and bad.is_fault:
                raise block.file.error(f"{bad.detail}, {SKIP_ADVICE}", number) from None
            sample.skipped[bad.reason] += 1
            continue
        for text in texts_of(document):
            sample.add(text)
