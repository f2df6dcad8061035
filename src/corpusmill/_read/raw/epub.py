"""EPUB. A book is one record, which holds its chapters in the spine's order and no pictures."""

import posixpath
import zipfile
from collections import Counter
from collections.abc import Iterator
from urllib.parse import unquote
from xml.etree import ElementTree

import msgspec

from corpusmill._base.units import first_few
from corpusmill._read.blocks import InputFile, RecordBlock
from corpusmill._read.raw import extraction, web
from corpusmill._read.raw.extraction import Extracted, NoTextError, Omission, RawHeader
from corpusmill._read.streams import Stream, random_access

_ENCRYPTION = "META-INF/encryption.xml"
_Chapters = list[tuple[str, bytes | None]]  # Each has its name, and no content if it is missing.


def read_epub(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    web.require_libraries("EPUB")
    builder = extraction.begin(file, "document")
    with random_access(stream) as seekable, zipfile.ZipFile(seekable) as archive:
        title, chapters = _Book(archive, file).read()
    header = RawHeader("epub.book_text", {"title": title})
    extraction.add(builder, 1, header, msgspec.msgpack.encode(chapters))
    yield builder.take()


class _Book:
    """Unpacks only the parts that hold text, and no more of them than one record may have."""

    def __init__(self, archive: zipfile.ZipFile, file: InputFile) -> None:
        self._archive, self._file, self._left = archive, file, file.record_limit
        self._parts = {part.filename: part for part in archive.infolist()}

    def read(self) -> tuple[str, _Chapters]:
        root = self._xml("META-INF/container.xml").find(".//{*}rootfile")
        package = self._xml(path := "" if root is None else root.get("full-path", ""))
        items = {item.get("id"): item for item in package.iterfind("{*}manifest/{*}item")}
        names: dict[str, None] = {}
        for reference in package.iterfind("{*}spine/{*}itemref"):
            item = items.get(name := reference.get("idref", ""))
            if item is not None:
                if "nav" in item.get("properties", "").split():  # This is the table of contents.
                    continue
                href = unquote(item.get("href", "").partition("#")[0])
                name = posixpath.normpath(posixpath.join(posixpath.dirname(path), href))
            names[name] = None
        # Fonts are often scrambled too, in books that anyone may read.
        if _ENCRYPTION in self._parts and any(
            unquote(x.get("URI", "")) in names
            for x in self._xml(_ENCRYPTION).iterfind(".//{*}CipherReference")
        ):
            raise NoTextError("password", "the book is locked by DRM. Use a copy without it")
        title = " ".join(package.findtext(".//{*}title", "").split())
        return title, [(name, self._content(name)) for name in names]

    def _content(self, name: str) -> bytes | None:
        if not (part := self._parts.get(name)):
            return None
        self._left -= part.file_size
        if self._left < 0:
            raise NoTextError("too-large", self._file.too_large_message)
        with self._archive.open(part) as content:
            return content.read(part.file_size)  # Without a size, a bomb is unpacked whole.

    def _xml(self, name: str) -> ElementTree.Element:
        if (content := self._content(name)) is None:
            detail = f"it is no EPUB, as it lacks {name or 'a package file'}. Download it again"
            raise NoTextError("invalid-document", detail)
        return ElementTree.fromstring(content.lstrip())


def book_text(content: bytes) -> Extracted:
    texts, unread = [], []
    counts: Counter[str] = Counter()
    details: dict[str, str] = {}
    for name, chapter in msgspec.msgpack.decode(content, type=_Chapters):
        try:
            if chapter is None:
                raise NoTextError("invalid-document", "the book lacks it")
            fields, omissions = web.main_text(chapter, is_xml=True, has_menus=False)
        except NoTextError as error:
            unread.append(f"{name} ({error.detail.partition('. ')[0]})")
            continue
        texts.append(fields["text"])
        for omission in omissions:
            counts[omission.reason] += omission.parts
            details.setdefault(omission.reason, f"in {name}, {omission.detail}")
    found = [Omission(reason, details[reason], parts) for reason, parts in counts.items()]
    if unread:
        detail = f"{first_few(unread)} cannot be read"
        if not any(texts):
            raise NoTextError("invalid-document", f"{detail}. Download the book again")
        found.append(Omission("unread-chapter", detail, len(unread)))
    return Extracted({"text": "\n\n".join(filter(None, texts))}, found)
