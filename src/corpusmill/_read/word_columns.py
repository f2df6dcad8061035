"""CoNLL and CoNLL-U files, which have a word a line and a blank line after each sentence.

The word is in the first column, or in the second if the first counts the words.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from corpusmill._base.settings import changed
from corpusmill._read.blocks import InputFile
from corpusmill._read.settings import ReadSettings
from corpusmill._read.tables import Record

SUFFIX = re.compile(r"\.(conll\w*|iob2?|bio)(\.\w+)?$", re.IGNORECASE)

_COMMENT = re.compile(r"#\s*(newdoc|newpar|(?P<name>[^\t=]+) =( |$))")
_WORD_NUMBER = re.compile(r"[0-9]+([-.][0-9]+)?")  # 3-4 spans two words, and 8.1 is an empty node.


class Line(NamedTuple):
    cells: list[str]
    file: InputFile
    number: int


@dataclass
class Sentence:
    lines: list[Line] = field(default_factory=list)
    text: str = ""  # A comment may give the sentence as it was written.


def by_lines(settings: ReadSettings) -> ReadSettings:
    return changed(settings, format="txt", document_per="line")


def sentences_of(records: list[Record]) -> list[Sentence]:
    """The records are lines with their numbers, so a gap between those is a blank line."""
    sentences: list[Sentence] = []
    previous = None
    for record in records:
        text = record.text("text").strip(" \r\ufeff")
        if not text.strip():
            continue
        if previous != (record.file, record.number - 1):
            sentences.append(Sentence())
        previous = record.file, record.number
        if comment := _COMMENT.match(text):
            if comment["name"] == "text":
                sentences[-1].text = text[comment.end() :]
        elif not text.startswith("-DOCSTART-"):
            # A word may hold a space, such as 10 000, but only where tabs part the columns.
            cells = text.rstrip("\t").split("\t") if "\t" in text else re.split(" +", text)
            line = Line([cell.strip() for cell in cells], record.file, record.number)
            sentences[-1].lines.append(line)
    return sentences


def usual_width(sentences: list[Sentence]) -> int:
    widths = Counter(len(line.cells) for sentence in sentences for line in sentence.lines)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def are_numbered(lines: list[Line], width: int) -> bool:
    return width > 2 and all(_WORD_NUMBER.fullmatch(line.cells[0]) for line in lines)


def look_like_columns(sentences: list[Sentence]) -> bool:
    """Tell whether nearly all lines have as many cells, and no space in any."""
    width = usual_width(sentences)
    lines = [line.cells for sentence in sentences for line in sentence.lines]
    regular = sum(len(cells) == width and " " not in "".join(cells) for cells in lines)
    return width > 1 and regular > 0.9 * len(lines)


def running_texts(sentences: list[Sentence]) -> Iterator[tuple[str, Line]]:
    """Yield each sentence as it was probably written, with its first word's line."""
    width = usual_width(sentences)
    regular = [[line for line in s.lines if len(line.cells) == width] for s in sentences]
    is_numbered = are_numbered([line for lines in regular for line in lines], width)
    for sentence, lines in zip(sentences, regular, strict=True):
        words, covered = [], 0.0
        for first, *others in (line.cells for line in lines):
            if not is_numbered:
                words.append(first)
            elif "." not in first and int(first.partition("-")[0]) > covered:
                words.append(others[0])
                covered = int(first.rpartition("-")[2])
        if lines:
            yield sentence.text or " ".join(words), lines[0]
