"""The text of a PDF, by PDFium. Each page is judged by itself: it has text, or is counted.

Of six libraries, PDFium kept the most of `pdftotext`'s words, and in the least time. pypdf and
docling-parse kept nearly as many, in 6 and 36 times as long.
"""

import math
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from ctypes import c_float
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw as pdfium

from corpusmill._base.errors import first_line
from corpusmill._base.units import first_few
from corpusmill._read.raw.documents import too_large
from corpusmill._read.raw.extraction import Extracted, NoTextError, Omission
from corpusmill._read.raw.pdf_joining import joined
from corpusmill._read.raw.pdf_lines import Line, PageText, read_page
from corpusmill._read.raw.pdf_margins import is_in_margin, without_running_lines

_PAGE_SHARE = 16  # A page may have a character for so many bytes of the record limit.
# A piece of text, a line and a page count as so many more characters, for the memory they take.
_PIECE_OVERHEAD, _LINE_OVERHEAD, _PAGE_OVERHEAD = 5, 10, 100
_STREAM = re.compile(rb"(?<!end)stream\r?\n")
_NOT_DRAWN = re.compile(rb"/(Image|Length1|EmbeddedFile|Type1C|CIDFontType0C|OpenType)\b")
_LONGEST_STAMP = 20  # A picture of a page with fewer bytes of text on it is a scan.
_MOST_UNREADABLE = 0.25
_ARABIC_WORD = re.compile(r"[\u0621-\u063f\u0641-\u064a]+")
_TRIPLED = re.compile(r"(.)\1\1")

_SCAN, _UNREADABLE = "scanned-page", "unreadable-page"
_WHY = {
    _SCAN: "OCR is needed, as there is no text layer",
    _UNREADABLE: "OCR is needed, as the fonts do not say rightly what their letters are",
}


class _Drawing(NamedTuple):
    """What a page draws."""

    objects: int
    characters: float  # This is an estimate.
    pictured: float  # Pictures cover this share of the page.
    has_graphics: bool
    is_recognised: bool  # It has invisible text, which OCR lays over a scan.


def pdf_text(content: bytes, limit: int) -> Extracted:
    _check_streams(content, limit)
    try:
        with closing(pypdfium2.PdfDocument(content)) as document:
            title, (pages, drawings) = _title(document), _read_pages(document, limit)
    except pypdfium2.PdfiumError as error:
        if "password" in str(error):  # The error has a code only from pypdfium2 5 on.
            raise NoTextError("password", "the PDF has a password. Save it without") from None
        detail = f"the PDF is damaged ({first_line(error)}). Download or save it again"
        raise NoTextError("invalid-document", detail) from None
    bodies = without_running_lines(pages)
    lost = _lost_pages(pages, bodies, drawings)
    kept = [index for index in range(len(pages)) if index not in lost]
    # An empty page stands for each lost one, so that no sentence is joined across it.
    text = joined([[] if x in lost else [y.text for y in body] for x, body in enumerate(bodies)])
    if not text and lost:
        kind = _UNREADABLE if _UNREADABLE in lost.values() else _SCAN
        raise NoTextError(kind.replace("page", "pdf"), _WHY[kind], is_fault=False)
    omissions = []
    for kind, why in _WHY.items():
        if numbers := [str(index + 1) for index in lost if lost[index] == kind]:
            which = f"{'pages' if numbers[1:] else 'page'} {first_few(numbers)}"
            omissions.append(Omission(kind, f"on {which}, {why}", len(numbers)))
    if count := sum(pages[index].unreadable for index in kept):
        number = next(index + 1 for index in kept if pages[index].unreadable)
        detail = f"a font does not say what some of its signs are, as on page {number}"
        omissions.append(Omission("unreadable-character", detail, count))
    if count := sum(len(pages[index].lines) - len(bodies[index]) for index in kept):
        index = next(index for index in kept if pages[index].lines != bodies[index])
        first = min(line.text for line in set(pages[index].lines) - set(bodies[index]))
        detail = f"headers, footers and page numbers are not read, such as {first[:60]!r}"
        omissions.append(Omission("running-line", detail, count))
    return Extracted({"text": text, "title": title}, omissions)


def _check_streams(content: bytes, limit: int) -> None:
    """PDFium unpacks and keeps all that a page draws, before anything can be asked about it."""
    position, most = 0, limit // 2
    while stream := _STREAM.search(content, position):
        dictionary = content[position : stream.start()].rpartition(b" obj")[2]
        if (position := content.find(b"endstream", stream.end())) < 0:
            position = len(content)
        if not _NOT_DRAWN.search(dictionary):
            with suppress(zlib.error):
                packed = memoryview(content)[stream.end() : position]
                if len(zlib.decompressobj().decompress(packed, most + 1)) > most:
                    raise too_large(limit)


def _title(document: Any) -> str:
    try:
        return str(document.get_metadata_value("Title"))
    except UnicodeDecodeError:
        return ""


def _read_pages(document: Any, limit: int) -> tuple[list[PageText], list[_Drawing]]:
    pages, drawings, size, objects, most = [], [], 0, 0, limit // _PAGE_SHARE
    for number, page in enumerate(document, start=1):
        with closing(page):
            drawings.append(_drawing(page))
            # The text layer takes some 200 bytes for a character, so it is not made to count them.
            if drawings[-1].characters > most:
                detail = f"page {number} has over {most:,} characters"
                raise NoTextError("too-large", f"{detail}. Raise the limit with --max-record-size")
            with closing(page.get_textpage()) as layer:
                pages.append(read_page(page, layer))
        size += _PAGE_OVERHEAD + sum(len(x.text) + _LINE_OVERHEAD for x in pages[-1].lines)
        objects += drawings[-1].objects
        if max(size, objects) > limit:
            raise too_large(limit)
    return pages, drawings


def _objects(holder: Any, is_form: bool = False, scale: float = 1) -> Iterator[tuple[Any, float]]:
    """Yield what a page draws, also within forms, each with the factor by which its area grows."""
    count = pdfium.FPDFFormObj_CountObjects if is_form else pdfium.FPDFPage_CountObjects
    get = pdfium.FPDFFormObj_GetObject if is_form else pdfium.FPDFPage_GetObject
    matrix = pdfium.FS_MATRIX()
    for drawn in (get(holder, index) for index in range(count(holder))):
        if pdfium.FPDFPageObj_GetType(drawn) == pdfium.FPDF_PAGEOBJ_FORM:
            pdfium.FPDFPageObj_GetMatrix(drawn, matrix)
            yield from _objects(drawn, True, scale * abs(matrix.a * matrix.d - matrix.b * matrix.c))
        else:
            yield drawn, scale


def _drawing(page: Any) -> _Drawing:
    objects, characters, pictured, has_graphics, is_recognised = 0, 0.0, 0.0, False, False
    left, bottom, right, top, size = (c_float() for _ in range(5))
    matrix = pdfium.FS_MATRIX()
    for drawn, scale in _objects(page.raw):
        objects += 1
        kind = pdfium.FPDFPageObj_GetType(drawn)
        has_graphics |= kind != pdfium.FPDF_PAGEOBJ_TEXT
        if kind in (pdfium.FPDF_PAGEOBJ_TEXT, pdfium.FPDF_PAGEOBJ_IMAGE):
            pdfium.FPDFPageObj_GetBounds(drawn, left, bottom, right, top)
            width, height = right.value - left.value, top.value - bottom.value
        if kind == pdfium.FPDF_PAGEOBJ_IMAGE:
            pictured += width * height * scale
        elif kind == pdfium.FPDF_PAGEOBJ_TEXT:
            pdfium.FPDFTextObj_GetFontSize(drawn, size)
            pdfium.FPDFPageObj_GetMatrix(drawn, matrix)
            letter = abs(size.value) * math.hypot(matrix.a, matrix.b) / 2
            characters += _PIECE_OVERHEAD + (max(width, height) / letter if letter else 0)
            mode = pdfium.FPDFTextObj_GetTextRenderMode(drawn)
            is_recognised |= mode == pdfium.FPDF_TEXTRENDERMODE_INVISIBLE
    pictured /= math.prod(page.get_size()) or 1
    return _Drawing(objects, characters, pictured, has_graphics, is_recognised)


def _lost_pages(
    pages: list[PageText], bodies: list[list[Line]], drawings: list[_Drawing]
) -> dict[int, str]:
    """Return the pages whose text cannot be read, by their index, each with the reason."""
    pictures = {i for i, x in enumerate(drawings) if x.pictured > 0.5 and not x.is_recognised}
    stamps = Counter(x for index in pictures for x in {_masked(line) for line in bodies[index]})
    lost = {}
    for index, (page, body, drawing) in enumerate(zip(pages, bodies, drawings, strict=True)):
        if _is_nonsense(page):
            lost[index] = _UNREADABLE
        elif index in pictures:
            own = [x for x in body if stamps[_masked(x)] <= max(1, len(pictures) / 2)]
            if sum(len(x.text.encode()) for x in own if not is_in_margin(x, page)) < _LONGEST_STAMP:
                lost[index] = _SCAN
        elif not body and (drawing.pictured > 0.1 or (drawing.has_graphics and not page.lines)):
            lost[index] = _SCAN
    return lost


def _masked(line: Line) -> str:
    return re.sub(r"\d+", "0", line.text)


def _is_nonsense(page: PageText) -> bool:
    text = " ".join(line.text for line in page.lines)
    if page.unreadable > _MOST_UNREADABLE * (page.unreadable + len(text)):
        return True
    # Where Word has stretched Arabic to fill the lines, it stores the strokes as wrong letters.
    words = _ARABIC_WORD.findall(text)
    return sum(bool(_TRIPLED.search(word)) for word in words) > max(4, len(words) / 20)
