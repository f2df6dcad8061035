"""Files with a word on each line, as CoNLL's are: from lines or rows to sentences of cells."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple, TypeVar

from corpusmill._base.settings import changed
from corpusmill._read.blocks import InputFile
from corpusmill._read.settings import ReadSettings
from corpusmill._read.tables import Record

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
# 3-4 spans two words, and 8.1 is an empty node.
WORD_NUMBER = re.compile(r"[0-9]{1,30}([-.][0-9]{1,9})?")

T = TypeVar("T")

_COMMENT = re.compile(r"#\s*((newdoc|newpar)(?= |$)|(?P<name>[^\t=]+) =( |$))")
_QUOTED = re.compile(r'"(?:[^"]|"")+"')


class Line(NamedTuple):
    cells: list[str]
    file: InputFile
    number: int


@dataclass
class Sentence:
    lines: list[Line] = field(default_factory=list)
    # Comments such as `# text = Hello.` give these, by their names.
    comments: dict[str, str] = field(default_factory=dict)


def by_lines(settings: ReadSettings) -> ReadSettings:
    return changed(settings, format="txt", document_per="line")


def sentences_of_lines(records: list[Record]) -> list[Sentence]:
    """The records are those that `by_lines` gives."""
    sentences = []
    texts = [(record, record.text("text").strip(" \r\ufeff")) for record in records]
    for group in _between_blank_lines([pair for pair in texts if pair[1].strip()]):
        sentences.append(sentence := Sentence())
        for record, text in group:
            if comment := _COMMENT.match(text):
                sentence.comments[comment["name"] or ""] = text[comment.end() :]
            elif not text.startswith("-DOCSTART-"):
                sentence.lines.append(Line(_cells_of(text), record.file, record.number))
    _unquote([line.cells for sentence in sentences for line in sentence.lines])
    return sentences


def sentences_of_rows(records: list[Record]) -> list[Sentence]:
    """The records are the rows of a CSV or a sheet, with any header among them."""
    rows = [(record, [cell.strip() for cell in record.as_shown.values()]) for record in records]
    width = max(
        index + 1 for _, cells in rows for index, cell in enumerate(cells) if cell or not index
    )
    return [
        Sentence([Line(cells[:width], record.file, record.number) for record, cells in group])
        for group in _between_blank_lines([row for row in rows if row[1][0] != "-DOCSTART-"])
    ]


def _between_blank_lines(items: list[tuple[Record, T]]) -> Iterator[list[tuple[Record, T]]]:
    """Records have the numbers of their lines, so a gap between those is a blank line.

    Python's `csv` on Windows leaves one after every line, and then only a wider gap counts.
    """
    for _, of_file in groupby(items, lambda item: item[0].file):
        first, *others = of_file
        gaps = [b[0].number - a[0].number for a, b in pairwise([first, *others])]
        step = min(gaps) if len(set(gaps)) > 1 else 1
        group = [first]
        for item, gap in zip(others, gaps, strict=True):
            if gap > step:
                yield group
                group = []
            group.append(item)
        yield group


def _cells_of(text: str) -> list[str]:
    """A word may hold a space, such as 10 000, but only where tabs part the columns."""
    if "\t" not in text:
        return re.split(" +", text)
    cells = [cell.strip() for cell in text.rstrip("\t").split("\t")]
    if " " in cells[0]:  # It may be CoNLL-U that is aligned with spaces, but for a stray tab.
        spaced = text.split()
        if len(spaced) == len(CONLLU_COLUMNS) and WORD_NUMBER.fullmatch(spaced[0]):
            return spaced
    return cells


def _unquote(lines: list[list[str]]) -> None:
    """Undo a spreadsheet's quoting, if no quote stands bare and some are plainly not a word's."""
    quoted = [(cells, i) for cells in lines for i, cell in enumerate(cells) if '"' in cell]
    if not all(_QUOTED.fullmatch(cells[i]) for cells, i in quoted):
        return
    if any(re.search('[",;]', cells[i][1:-1]) or i == len(cells) - 1 for cells, i in quoted):
        for cells, i in quoted:
            cells[i] = cells[i][1:-1].replace('""', '"')
