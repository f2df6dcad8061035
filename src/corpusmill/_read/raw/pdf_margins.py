"""Telling a PDF's running headers, footers and page numbers from its text.

They stand in the outermost rows, set off from the rest, and they repeat or count up from page to
page at one height. A heading is told from them by its larger font.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import islice, pairwise
from statistics import median
from typing import NamedTuple

from corpusmill._read.raw.pdf_lines import Line, PageText

_MOST_ROWS = 3  # So many rows at each edge are looked at.
_LONGEST_ROW = 250
_MARGIN, _OUTER_PART = 0.08, 0.25  # These are shares of the page's height.
_SET_OFF = 1.6  # The next row is at least so many times the font's size away.
_ENOUGH_GAPS = 8
_NUMBER = re.compile(r"\d{1,5}|\b(?:[ivxlc]{1,7}|[IVXLC]{1,7})\b")
_PAGE_NUMBER = re.compile(r"[-–—(\[ ]*(\d{1,3}|x{0,3}(i[xv]|v?i{1,3}|[vx]))( ?/ ?\d+)?[-–—)\] ]*")
_ROMAN = {"i": 1, "v": 5, "x": 10, "l": 50, "c": 100}


class _Row(NamedTuple):
    """The lines at one height."""

    height: float
    size: float
    lines: list[Line]


class _Sign(NamedTuple):
    """What a line has in common with its like on other pages."""

    size: int
    text: str  # It lacks the number that counts up.
    offset: int | None  # That number is so much above the page's index.


def without_running_lines(pages: list[PageText]) -> list[list[Line]]:
    """Return each page's other lines."""
    sizes: Counter[float] = Counter()
    for line in (line for page in pages for line in page.lines):
        sizes[round(line.size, 1)] += len(line.text)
    largest = 1.15 * max(sizes, key=sizes.__getitem__, default=0)
    running = {
        id(line) for is_top in (True, False) for line in _Edge(pages, is_top, largest).running()
    }
    bodies = [[line for line in page.lines if id(line) not in running] for page in pages]
    # What is on every page is the text, if there is no other.
    inner = [[line for line in page.lines if not is_in_margin(line, page)] for page in pages]
    return next(filter(any, (bodies, inner)), [page.lines for page in pages])


def is_in_margin(line: Line, page: PageText) -> bool:
    return line.height is not None and _depth(line.height, page) < _MARGIN


def _depth(height: float, page: PageText) -> float:
    return min(height - page.bottom, page.top - height) / (page.top - page.bottom or 1)


class _Edge:
    """The top or the bottom of all the pages."""

    def __init__(self, pages: list[PageText], is_top: bool, largest: float) -> None:
        self._pages, self._largest = pages, largest
        self._rows = [_outer_rows(page, is_top) for page in pages]
        self._is_top = is_top
        self._seen: dict[Hashable, set[int]] = defaultdict(set)
        for index, rows in enumerate(self._rows):
            for row in rows:
                for sign in (sign for line in row.lines for sign in _signs(line, index)):
                    self._seen[sign, self._level(row, index)].add(index)

    def _level(self, row: _Row, index: int) -> int:
        page = self._pages[index]
        return round((page.top - row.height if self._is_top else row.height - page.bottom) / 4)

    def running(self) -> Iterator[Line]:
        usual = Counter(
            self._slot(row, index)
            for index, rows in enumerate(self._rows)
            for row in rows
            if self._counts_up(row, index) or self._repeats(row, index)
        )
        pages = len(self._pages)
        for index, rows in enumerate(self._rows):
            for row in rows:
                # A heading such as "Example" may begin a few pages that are near each other.
                count = usual[self._slot(row, index)]
                is_header = count > pages / 3 and self._repeats(row, index)
                # A short chapter's header comes only once, but stands where the others do.
                is_in_place = row is rows[0] and count > max(2, pages / 2)
                if not (is_header or is_in_place or self._counts_up(row, index)):
                    break
                yield from row.lines

    def _slot(self, row: _Row, index: int) -> tuple[int, int]:
        return self._level(row, index), round(row.size)

    def _repeats(self, row: _Row, index: int) -> bool:
        return any(self._recurs(_Sign(round(x.size), x.text, None), row, index) for x in row.lines)

    def _counts_up(self, row: _Row, index: int) -> bool:
        signs = (x for line in row.lines for x in _signs(line, index) if x.offset is not None)
        return self._is_page_number(row) or any(self._recurs(x, row, index) for x in signs)

    def _is_page_number(self, row: _Row) -> bool:
        is_alone = len(row.lines) == 1 and row.size <= self._largest
        return is_alone and bool(_PAGE_NUMBER.fullmatch(row.lines[0].text))

    def _recurs(self, sign: _Sign, row: _Row, index: int) -> bool:
        level = self._level(row, index)
        found = [self._seen.get((sign, level + step), set()) for step in (-1, 0, 1)]
        count, pages = sum(map(len, found)), len(self._pages)
        if row.size > self._largest:
            return sign.offset is None and count > max(2, 0.8 * pages)
        # Left and right pages take turns, and the first often has no header.
        is_near = any(index + step in seen for seen in found for step in (-2, -1, 1, 2))
        return is_near and count >= (3 if pages > 5 else 2)


def _outer_rows(page: PageText, is_top: bool) -> list[_Row]:
    """Return the rows at an edge, from the outside in, up to the last one that is set off."""
    rows: list[_Row] = []
    placed = [(x.height, x) for x in page.lines if x.height is not None]
    for height, line in sorted(placed, key=lambda pair: pair[0], reverse=is_top):
        if rows and abs(rows[-1].height - height) < rows[-1].size / 2:
            rows[-1].lines.append(line)
        elif len(rows) > _MOST_ROWS:
            break
        else:
            rows.append(_Row(height, line.size, [line]))
    middle, count = (page.top + page.bottom) / 2, 0
    for place, row in enumerate(rows[:_MOST_ROWS], start=1):
        depth = _depth(row.height, page)
        is_long = sum(len(line.text) for line in row.lines) > _LONGEST_ROW
        if is_long or (row.height > middle) != is_top or not 0 <= depth < _OUTER_PART:
            break
        gap = abs(rows[place].height - row.height) if rows[place:] else page.top - page.bottom
        # In widely spaced text every line is set off, so there only a wider gap counts.
        if gap > _SET_OFF * row.size and (depth < _MARGIN or gap > 1.15 * _usual_gap(page)):
            count = place
    return rows[:count]


def _usual_gap(page: PageText) -> float:
    heights = sorted({round(line.height) for line in page.lines if line.height is not None})
    gaps = [upper - lower for lower, upper in pairwise(heights)]
    return median(gaps) if len(gaps) >= _ENOUGH_GAPS else 0


def _signs(line: Line, index: int) -> Iterator[_Sign]:
    size = round(line.size)
    yield _Sign(size, line.text, None)
    if line.outer_number:
        yield _Sign(size, "", _value(line.outer_number) - index)
    for found in islice(_NUMBER.finditer(line.text), 8):
        rest = line.text[: found.start()] + line.text[found.end() :]
        yield _Sign(size, rest, _value(found[0]) - index)


def _value(number: str) -> int:
    if number.isdecimal():
        return int(number)
    digits = [_ROMAN[letter] for letter in number.lower()]
    return sum(-x if x < after else x for x, after in zip(digits, [*digits[1:], 0], strict=True))
