"""How much text --like and --exclude have, and what memory it takes, known before it is held."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from corpusmill._base.console import SilentConsole
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.units import MB, format_size
from corpusmill._curate.measures.overlap import MAX_CHARACTERS, TestSet
from corpusmill._curate.samples import Text, no_text_error, sources_of, texts_in
from corpusmill._curate.settings import CurateSettings
from corpusmill._read.reader import reader_memory
from corpusmill._read.settings import ReadSettings
from corpusmill._read.sources import Source
from corpusmill._read.tables import Record, record_blocks

# These are bytes. `benchmarks/corpora/curation.py memory` checks them.
_PER_RECORD = 300
_PER_LINE = 250
_PER_PHRASE_BUILT, _PER_PHRASE_HELD = 50, 50
_COPIES_OF_TEXT = 2
_LEARNING = 120 * MB
_IS_LETTER = np.array([chr(code).isalnum() for code in range(128)] + [True])


@dataclass
class Size:
    """This is added up block by block."""

    records: int = 0  # The records take so many bytes as Python's objects.
    text: int = 0  # And their texts so many.
    characters: int = 0
    lines: int = 0
    words: int = 0

    def add(self, texts: list[Text]) -> None:
        self.characters += sum(len(text.text) for text in texts)
        for part in _joined(text.text for text in texts):
            self.text += len(part.encode())
            self.lines += part.count("\n") + 1
            self.words += _count_words(part)

    def read(self, argument: str, settings: ReadSettings, is_test_set: bool) -> None:
        def blocks(source: Source, own: ReadSettings) -> Iterator[list[Record]]:
            copies = 1 if own is settings else 2  # Tagged words are split into cells as well.
            for records in record_blocks([source], own, argument, SilentConsole()):
                self.records += copies * sum(_PER_RECORD + _size_of(r.values) for r in records)
                yield records
                if is_test_set:
                    _refuse_too_much(self.characters)

        sources, _ = sources_of(argument, settings)
        self.records += reader_memory(sources, settings) - 4 * settings.record_limit
        has_text = False
        for source in sources:
            for texts in texts_in(source, settings, blocks):
                self.add(texts)
                has_text |= any(text.text.strip() for text in texts)
        if not has_text:
            raise no_text_error(argument)


@dataclass
class SampleMemory:
    """The bytes that the files take."""

    in_caller: int = 0
    in_worker: int = 0

    @classmethod
    def of(
        cls, settings: CurateSettings, read: ReadSettings, scored: Mapping[str, TestSet]
    ) -> "SampleMemory":
        """Go through the files, but not those that `scored` holds already. Stop at a limit."""
        tests, sample = Size(), Size()
        for name in settings.exclude:
            if name not in scored:
                tests.read(name, read, is_test_set=True)
        for test in scored.values():
            tests.add(test.texts)
        for name in settings.like:
            sample.read(name, read, is_test_set=False)
        phrases = tests.words // max(1, -(-tests.characters // MAX_CHARACTERS))
        held = tests.records + _COPIES_OF_TEXT * tests.text + _PER_LINE * tests.lines
        held += sample.records + (_LEARNING if settings.like else 0)
        return cls(held + _PER_PHRASE_BUILT * phrases, _PER_PHRASE_HELD * phrases)


def _refuse_too_much(characters: int) -> None:
    """Refuse more text than can have every one of its phrases looked for."""
    if characters > MAX_CHARACTERS:
        raise CorpusmillError(
            f"--exclude has over {format_size(MAX_CHARACTERS)} of text, and every worker "
            "holds its phrases in memory. Give only the test sets, without their training sets."
        )


def _joined(texts: Iterable[str]) -> Iterator[str]:
    """Yield the texts as lines, about a megabyte at a time."""
    parts, size = [], 0
    for text in texts:
        parts.append(text)
        if (size := size + len(text)) > MB:
            yield "\n".join(parts)
            parts, size = [], 0
    if parts:
        yield "\n".join(parts)


def _count_words(text: str) -> int:
    """Count roughly as `Words` does, where each letter of a script without spaces is a word."""
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    is_letter = _IS_LETTER.take(codes, mode="clip")
    is_unspaced = ((codes >= 0xE00) & (codes < 0x1800)) | ((codes >= 0x3000) & (codes < 0xA000))
    return int(np.count_nonzero(is_letter[1:] & ~is_letter[:-1] | is_unspaced[1:])) + 1


def _size_of(value: Any) -> int:
    items: Sequence[Any] = value if isinstance(value, list) else ()
    if isinstance(value, dict):
        items = list(value.values())
    return sys.getsizeof(value) + sum(map(_size_of, items))
