"""Word and PDF. A file is one record."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from corpusmill._base.errors import first_line
from corpusmill._base.units import format_size
from corpusmill._read.blocks import InputFile, RecordBlock
from corpusmill._read.raw import extraction
from corpusmill._read.raw.extraction import Fields, NoTextError, RawHeader
from corpusmill._read.streams import Stream

_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_CHARACTERS = {f"{_WORD}tab": "\t", f"{_WORD}br": "\n", f"{_WORD}cr": "\n"}
_CHARACTERS[f"{_WORD}noBreakHyphen"] = "-"
# A text box is stored twice, for newer and older programs, and moved text at both its places.
_NOT_SHOWN = ("Fallback", "moveFrom", "}del", "}pPr")
_MOST_UNPACKED = 8  # With its pictures, a document may unpack to so many times the record limit.


def read_word(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    extraction.library("docx", "Word files")
    return _read_whole(stream, file, "documents.word_text")


def read_pdf(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    extraction.library("pypdfium2", "PDF files")
    return _read_whole(stream, file, "documents.pdf_text")


def _read_whole(stream: Stream, file: InputFile, extractor: str) -> Iterator[RecordBlock]:
    builder = extraction.begin(file, "document")
    header = RawHeader(extractor, options={"limit": file.record_limit})
    extraction.add(builder, 1, header, stream.read(file.record_limit + 1))
    yield builder.take()


def _too_large(limit: int) -> NoTextError:
    detail = f"it unpacks to more than the limit of {format_size(limit)} allows"
    return NoTextError("too-large", f"{detail}. Raise the limit with --max-record-size")


def word_text(content: bytes, limit: int) -> Fields:
    """Return the body as it reads with all changes accepted, a line for each paragraph."""
    docx = extraction.library("docx", "Word files")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            sizes = {part.filename: part.file_size for part in archive.infolist()}
        in_xml = sum(size for name, size in sizes.items() if name.endswith((".xml", ".rels")))
        if in_xml > limit or sum(sizes.values()) > _MOST_UNPACKED * limit:
            raise _too_large(limit)
        document = docx.Document(io.BytesIO(content))
        lines = "".join(_word_texts(document.element.body)).splitlines()
        title = document.core_properties.title or ""
    except NoTextError:
        raise
    except Exception as error:  # The zip, its XML and the library each have errors of their own.
        detail = f"it is damaged, has a password, or is no Word file ({first_line(error)})"
        raise NoTextError("invalid-document", f"{detail}. Save it again as .docx") from None
    return {"text": "\n".join(line.rstrip() for line in lines if line.strip()), "title": title}


def _word_texts(element: Any) -> Iterator[str]:
    """The library's own `text` leaves out tracked insertions, content controls and text boxes."""
    for child in element.iterchildren("*"):
        if child.tag == f"{_WORD}t":
            yield child.text or ""
        elif child.tag in _CHARACTERS:
            yield _CHARACTERS[child.tag]
        elif child.tag == f"{_WORD}tr":
            cells = ("".join(_word_texts(cell)) for cell in child.iterchildren("*"))
            yield "\t".join(" ".join(cell.split()) for cell in cells).strip() + "\n"
        elif not child.tag.endswith(_NOT_SHOWN):
            yield from _word_texts(child)
            yield "\n" if child.tag == f"{_WORD}p" else ""


def pdf_text(content: bytes, limit: int) -> Fields:
    """Return the text layer, with a blank line between pages."""
    pdfium = extraction.library("pypdfium2", "PDF files")
    pages, size = [], 0
    try:
        with closing(pdfium.PdfDocument(content)) as document:
            title = document.get_metadata_value("Title")
            for page in document:
                with closing(page), closing(page.get_textpage()) as layer:
                    pages.append(layer.get_text_range().strip())
                if (size := size + len(pages[-1])) > limit:
                    raise _too_large(limit)
    except pdfium.PdfiumError as error:
        if "password" in str(error):  # The error has a code only from pypdfium2 5 on.
            raise NoTextError("password", "the PDF has a password. Save it without") from None
        detail = f"the PDF is damaged ({first_line(error)}). Download or save it again"
        raise NoTextError("invalid-document", detail) from None
    if not size:
        raise NoTextError("scanned-pdf", "it has no text layer, and needs OCR", is_fault=False)
    # PDFium joins a word that was hyphenated at a line's end, and leaves this mark in it.
    text = "\n\n".join(filter(None, pages)).replace("\r\n", "\n").replace("\ufffe", "")
    return {"text": text, "title": title}
