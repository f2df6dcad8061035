"""The lines of a PDF's page, each with its text, its height on the page and its font's size."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from ctypes import c_double, create_string_buffer
from dataclasses import dataclass
from typing import Any, NamedTuple

from pypdfium2 import raw as pdfium

from corpusmill._read.raw import symbols
from corpusmill._read.raw.pdf_glyphs import (
    ACCENT,
    RIGHT_TO_LEFT,
    Glyph,
    in_reading_order,
)

_HYPHEN = "\x02"  # PDFium puts this in place of a hyphen and the line break after it.
_PIECE = re.compile(rf"[^\r\n{_HYPHEN}]+{_HYPHEN}?")
_LETTER = re.compile(r"[^\W_]")
_NO_CHARACTER = re.compile(r"[\x00\x01\x03-\x08\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd-\uffff]")
_GONE = "\x00"
_MAYBE_RAISED = re.compile(r"(?<=\S)[-−–+]?[0-9]")
_MARK = re.compile(r"[0-9]{1,3}(?=[^\W\d])")  # A footnote may begin so.
_OUTER_NUMBER = re.compile(r"^(?:\d{1,4}|[ivxlc]+)(?= )|(?<= )(?:\d{1,4}|[ivxlc]+)$")
_DIRECTIONS = ((1, 0), (0, 1), (-1, 0), (0, -1))


class Line(NamedTuple):
    text: str
    height: float | None  # It is None for a line that does not run as most on its page do.
    size: float
    outer_number: str = ""  # It stands far off at the line's start or end, as a page's number does.


class PageText(NamedTuple):
    lines: list[Line]
    bottom: float
    top: float
    unreadable: int  # For so many glyphs, the file does not say which characters they are.


class _Place(NamedTuple):
    """Where a character stands. `along` is measured in the direction of its text."""

    along: float
    height: float
    size: float
    direction: tuple[int, int]


@dataclass(slots=True)
class _Span:
    """The characters of one line."""

    start: int
    end: int
    place: _Place  # This is that of its first letter.


def read_page(page: Any, layer: Any) -> PageText:
    reader = _Layer(layer.raw)
    spans = reader.spans()
    lengths: Counter[tuple[int, int]] = Counter()
    for span in spans:
        lengths[span.place.direction] += span.end - span.start
    x, y = max(_DIRECTIONS, key=lengths.__getitem__)
    left, bottom, right, top = page.get_bbox()
    edges = sorted((bottom * x - left * y, top * x - right * y))
    lines = [line for span in spans if (line := reader.line(span, (x, y))).text]
    return PageText(lines, edges[0], edges[1], reader.unreadable)


class _Layer:
    """A page's characters, each under the index by which PDFium tells more about it."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._point = c_double(), c_double()
        self._matrix, self._box = pdfium.FS_MATRIX(), pdfium.FS_RECTF()
        indices = range(pdfium.FPDFText_CountChars(handle))
        codes = (pdfium.FPDFText_GetUnicode(handle, index) for index in indices)
        characters = [chr(code) if code <= 0x10FFFF else _GONE for code in codes]
        # For a glyph without a character PDFium gives its code, which in TeX's old fonts is right.
        unmapped = [x for x in indices if pdfium.FPDFText_HasUnicodeMapError(handle, x) > 0]
        are_letters = 2 * sum("a" <= characters[x] <= "z" for x in unmapped) > len(unmapped)
        for index in unmapped:
            if not are_letters or characters[index] < " ":
                characters[index] = _GONE
        for found in _NO_CHARACTER.finditer("".join(characters)):
            characters[found.start()] = self._symbol(found.start(), ord(found[0])) or _GONE
        for found in re.finditer("\xad", "".join(characters)):  # Some fonts name their hyphen so.
            start, end = self._extent(found.start(), self._place(found.start()).direction)
            characters[found.start()] = "-" if end > start else found[0]
        self._text = "".join(characters)
        self.unreadable = self._text.count(_GONE)
        leftward = len(RIGHT_TO_LEFT.findall(self._text))
        self._is_leftward = bool(leftward) and 2 * leftward > sum(map(str.isalpha, self._text))

    def _symbol(self, index: int, code: int) -> str:
        if code >> 8 != 0xF0:
            return ""
        name = create_string_buffer(128)
        pdfium.FPDFText_GetFontInfo(self._handle, index, name, len(name), None)
        return symbols.symbol(name.value.decode("latin-1"), code)

    def _place(self, index: int) -> _Place:
        (x, y), matrix = self._point, self._matrix
        pdfium.FPDFText_GetCharOrigin(self._handle, index, x, y)
        pdfium.FPDFText_GetMatrix(self._handle, index, matrix)
        size = pdfium.FPDFText_GetFontSize(self._handle, index)
        a, b = (matrix.a, matrix.b) if size >= 0 else (-matrix.a, -matrix.b)
        dx, dy = (1 if a >= 0 else -1, 0) if abs(a) >= abs(b) else (0, 1 if b >= 0 else -1)
        size = abs(size) * math.hypot(matrix.c, matrix.d)
        return _Place(x.value * dx + y.value * dy, y.value * dx - x.value * dy, size, (dx, dy))

    def _extent(self, index: int, direction: tuple[int, int]) -> list[float]:
        """Return where the room that a character takes starts and ends."""
        box, (dx, dy) = self._box, direction
        pdfium.FPDFText_GetLooseCharBox(self._handle, index, box)
        return sorted((box.left * dx + box.bottom * dy, box.right * dx + box.top * dy))

    def _gap(self, before: int, after: int, direction: tuple[int, int]) -> float:
        return self._extent(after, direction)[0] - self._extent(before, direction)[1]

    def spans(self) -> list[_Span]:
        """PDFium also breaks a line after a raised digit or at a vowel. Such pieces are joined."""
        spans: list[_Span] = []
        for piece in _PIECE.finditer(self._text):
            start = piece.end() - len(piece[0].lstrip())
            if not (length := len(piece[0].strip())):
                continue
            letter = _LETTER.search(self._text, start, start + length)
            span = _Span(start, start + length, self._place(letter.start() if letter else start))
            if spans and self._goes_on(spans[-1], span):
                spans[-1].end = span.end
                if letter and span.place.size >= spans[-1].place.size:
                    spans[-1].place = span.place
            else:
                spans.append(span)
        return spans

    def _goes_on(self, last: _Span, span: _Span) -> bool:
        first, second = last.place, span.place
        size = max(first.size, second.size)
        if first.direction != second.direction or abs(first.height - second.height) > 0.6 * size:
            return False
        if self._text[last.end - 1] == _HYPHEN:
            return False
        if RIGHT_TO_LEFT.search(self._text, max(last.start, last.end - 9), span.end):
            return True
        is_level = abs(self._place(last.end - 1).height - second.height) < size
        return is_level and abs(self._gap(last.end - 1, span.start, first.direction)) < size

    def line(self, span: _Span, direction: tuple[int, int]) -> Line:
        place, text = span.place, self._text[span.start : span.end]
        number = self._outer_number(span, text)
        characters = self._with_raised_numbers(span, text)
        if "\n" in text or RIGHT_TO_LEFT.search(text) or ACCENT.search(text):
            text = in_reading_order(list(self._glyphs(span, characters)), self._is_leftward)
        else:
            text = "".join(characters)
        # PDFium gives a character beyond the basic plane as two.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "ignore")
        text = " ".join(text.replace(_GONE, "").replace(_HYPHEN, "-").split())
        is_level = abs(self._place(span.end - 1).height - place.height) < place.size
        height = place.height if is_level and place.direction == direction else None
        is_measured = math.isfinite(place.height + place.size)
        return Line(text, height, place.size, number) if is_measured else Line(text, None, 0)

    def _outer_number(self, span: _Span, text: str) -> str:
        for found in _OUTER_NUMBER.finditer(text):
            space = span.start + (found.start() - 1 if found.start() else found.end())
            before, after = (self._extent(x, span.place.direction) for x in (space - 1, space + 1))
            if max(after[0] - before[1], before[0] - after[1]) > 1.5 * span.place.size:
                return found[0]
        return ""

    def _with_raised_numbers(self, span: _Span, text: str) -> list[str]:
        """A power or a footnote's mark would otherwise join the number before it."""
        characters, end = list(text), 0
        if (mark := _MARK.match(text)) and _is_above(
            self._place(span.start), self._place(span.start + mark.end())
        ):
            characters[: mark.end()] = symbols.raised(mark[0]) or mark[0]
        for found in _MAYBE_RAISED.finditer(text):
            if found.start() < end:
                continue
            start = end = found.start()
            base = self._place(span.start + start - 1)
            while text[end : end + 1].strip() and _is_above(self._place(span.start + end), base):
                end += 1
            characters[start:end] = symbols.raised(text[start:end]) or text[start:end]
        return characters

    def _glyphs(self, span: _Span, characters: list[str]) -> Iterator[Glyph]:
        dx, dy = span.place.direction
        left, right, bottom, top = (c_double() for _ in range(4))
        for index, character in enumerate(characters, start=span.start):
            pdfium.FPDFText_GetCharBox(self._handle, index, left, right, bottom, top)
            if not character.isspace() or left.value != right.value:  # A made-up one has no box.
                middle = ((left.value + right.value) * dx + (bottom.value + top.value) * dy) / 2
                place, (start, end) = self._place(index), self._extent(index, (dx, dy))
                yield Glyph(character, index, place.along, start, end, middle, place.size)


def _is_above(place: _Place, base: _Place) -> bool:
    return place.size < 0.9 * base.size and 0.2 < (place.height - base.height) / base.size < 0.8
