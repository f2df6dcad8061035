"""Wikipedia and other MediaWiki sites: their XML dumps, and what wikiextractor makes of those."""

import html
import re
from collections.abc import Iterator
from xml.parsers import expat

import msgspec

from corpusmill._read.blocks import JSON, BlockBuilder, InputFile, RecordBlock
from corpusmill._read.raw import extraction
from corpusmill._read.raw.extraction import NoTextError, RawHeader
from corpusmill._read.splitting import read_separated
from corpusmill._read.streams import Stream

_ARTICLES = "0"
_NOT_TEXT = ("-2", "6", "14")  # These are the namespaces of media, files and categories.
_DOC = re.compile(r'\s*<doc id="[^"]*"(?: revid="[^"]*")? url="([^"]*)" title="(.*)"> *\n')


def read_dump(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    pages = _Pages(extraction.begin(file, "line"), file)
    try:
        while data := stream.read():
            pages.feed(data)
            yield pages.builder.take()
        pages.feed(b"")
    except Exception:
        yield pages.builder.take()  # The pages before the damage are whole.
        raise
    yield pages.builder.take()


class _Pages:
    """Makes a record of each page as the XML goes by. Of its revisions, the last one counts."""

    def __init__(self, builder: BlockBuilder, file: InputFile) -> None:
        self.builder, self._file = builder, file
        self._parser = parser = expat.ParserCreate()
        parser.buffer_text, parser.buffer_size = True, 1 << 16
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._add_text
        parser.StartDoctypeDeclHandler = lambda *_: self._refuse()
        self._values: dict[str, str] = {}
        self._parts: list[str] = []
        self._size = self._line = 0
        self._namespace = ""
        self._site = ""
        self._not_text = ["media", "file", "image", "category"]  # Every language knows these.
        self._has_begun = False

    def feed(self, data: bytes) -> None:
        try:
            self._parser.Parse(data, not data)
        except expat.ExpatError as error:
            raise EOFError(str(error)) from None

    def _refuse(self) -> None:
        detail = "this XML is no MediaWiki dump. Turn it into JSON Lines first"
        raise NoTextError("invalid-document", detail)

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        if not self._has_begun and name != "mediawiki":
            self._refuse()
        self._has_begun, self._parts, self._size = True, [], 0
        if name == "page":
            self._values, self._line = {}, self._parser.CurrentLineNumber
        elif name == "namespace":
            self._namespace = attributes.get("key", "")

    def _add_text(self, text: str) -> None:
        if self._size <= self._file.record_limit:  # What is kept is then enough to be refused.
            self._parts.append(text)
            self._size += len(text)

    def _end(self, name: str) -> None:
        if name in ("title", "ns", "redirect", "text"):
            self._values[name] = "".join(self._parts)
        elif name == "base":
            self._site = "".join(self._parts).rpartition("/")[0]
        elif name == "namespace" and self._namespace in _NOT_TEXT:
            self._not_text.append("".join(self._parts).lower())
        elif name == "page":
            self._add_page()

    def _add_page(self) -> None:
        values = self._values
        title = values.get("title", "")
        if values.get("ns", _ARTICLES) != _ARTICLES or "redirect" in values:
            reason = "redirect" if "redirect" in values else "not-an-article"
            extraction.add(
                self.builder, self._line, RawHeader("", {"title": title}, left_out=reason)
            )
            return
        url = self._site and f"{self._site}/{title.replace(' ', '_')}"
        options = {"not_text": self._not_text}
        header = RawHeader("wikitext.article_text", {"title": title, "url": url}, options)
        extraction.add(self.builder, self._line, header, values.get("text", "").encode())


def read_extracted(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    """Read wikiextractor's files, which have <doc> elements or, with its --json, JSON Lines."""
    if stream.peek(1) == b"{":
        from corpusmill._read.json_files import read_json_lines

        return read_json_lines(stream, file)
    extraction.begin(file, "line")
    return read_separated(stream, file, re.compile(rb"\n</doc>"), _add_doc)


def _add_doc(builder: BlockBuilder, record: bytes, line: int) -> None:
    try:
        text = record.decode().replace("\r\n", "\n")
    except UnicodeDecodeError:
        builder.add_bad(line, "invalid-encoding", "the article is not UTF-8. Extract it again")
        return
    if not (doc := _DOC.match(text)):
        builder.add_bad(line, "invalid-record", "the article has no <doc> line. Extract it again")
        return
    fields = {"url": doc[1], "title": html.unescape(doc[2]), "text": text[doc.end() :].strip()}
    builder.add(msgspec.json.encode(fields), line, JSON)
