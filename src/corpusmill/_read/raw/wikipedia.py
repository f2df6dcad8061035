"""Wikipedia and other MediaWiki sites: their XML dumps, and what wikiextractor makes of those."""

import html
import re
from collections.abc import Iterator
from typing import Any
from xml.parsers import expat

import msgspec

from corpusmill._read.blocks import JSON, BlockBuilder, InputFile, RecordBlock
from corpusmill._read.raw import extraction
from corpusmill._read.raw.extraction import Fields, RawHeader
from corpusmill._read.splitting import read_separated
from corpusmill._read.streams import Stream

_ARTICLES = "0"
_NOT_TEXT = ("-2", "6", "14")  # These are the namespaces of media, files and categories.
_DOC = re.compile(r'\s*<doc id="[^"]*"(?: revid="[^"]*")? url="([^"]*)" title="(.*)"> *\n')

_UNSEEN_TAGS = "ref|references|gallery|imagemap|timeline|score|graph|mapframe|table|templatestyles"
_COMMENT = re.compile(r"<!--(?:[^-]++|-(?!->))*+(?:-->)?")
_EMPTY_UNSEEN_TAG = re.compile(rf"<(?:{_UNSEEN_TAGS})\b[^<>]*?/>", re.IGNORECASE)
_BRACES = re.compile(r"(?m:^[:\s]?\{\||^ ?\|\}(?!\}))|\{\{|\}\}")
_UNSEEN_TAG = re.compile(rf"<(/?)({_UNSEEN_TAGS})\b[^<>]*>", re.IGNORECASE)
_MEDIA_FILE = re.compile(
    r"\.(jpe?g|png|gif|svg|tiff?|webp|og[gva]|webm|wav|pdf)\s*$", re.IGNORECASE
)
_LANGUAGE = re.compile(r"[a-z]{2,3}(-[a-z]+)*")
# Dropping templates leaves these behind, as in "Paris (; ) is".
_LITTER = re.compile(r"__[A-Z]+__|'{2,}| ?\([ ,;]*\)|(?<=\()[ ,;]+")
_HEADING = "\ufdd0"  # This noncharacter marks a heading's line.


def read_dump(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    extraction.library("mwparserfromhell", "Wikipedia")
    pages = _Pages(extraction.begin(file, "line"), file)
    while data := stream.read():
        pages.feed(data)
        yield pages.builder.take()
    pages.feed(b"")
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
        raise self._file.error("this XML is no MediaWiki dump. Turn it into JSON Lines first.")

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
        header = RawHeader("wikipedia.article_text", {"title": title, "url": url}, options)
        extraction.add(self.builder, self._line, header, values.get("text", "").encode())


def article_text(content: bytes, not_text: list[str]) -> Fields:
    """Drop templates, tables, footnotes, pictures and categories, and the markup of the rest."""
    parser = extraction.library("mwparserfromhell", "Wikipedia")
    # Most of an article's markup is in parts that are dropped whole, and the parser is slow.
    source = _without_braces(_without_unseen_tags(_COMMENT.sub("", content.decode())))
    text = _LITTER.sub("", _plain(parser.parse(source, skip_style_tags=True), not_text))
    kept: list[str] = []
    for line in reversed(text.splitlines()):
        line = " ".join(line.split())
        is_heading = line.startswith(_HEADING)
        is_empty_section = is_heading and (not kept or kept[-1].startswith(_HEADING + line[1]))
        if any(map(str.isalnum, line)) and not is_empty_section:
            kept.append(line)
    lines = (f"\n{line[2:]}" if line.startswith(_HEADING) else line for line in reversed(kept))
    return {"text": "\n".join(lines).strip()}


def _plain(code: Any, not_text: list[str]) -> str:
    parts = []
    for node in code.nodes:
        kind = type(node).__name__
        if kind == "Wikilink":
            prefix, colon, _ = str(node.title).partition(":")
            is_other_language = _LANGUAGE.fullmatch(prefix) and node.text is None
            is_picture = _MEDIA_FILE.search(str(node.title))
            if not (
                colon and (prefix.strip().lower() in not_text or is_other_language or is_picture)
            ):
                parts.append(_plain(node.text or node.title, not_text).lstrip(":"))
        elif kind == "Heading":
            parts.append(f"{_HEADING}{node.level}{_plain(node.title, not_text).strip()}")
        elif kind == "Tag" and node.contents:
            parts.append(_plain(node.contents, not_text))
        elif kind == "Tag" and str(node.tag).lower() == "br":
            parts.append("\n")
        else:
            parts.append(str(node.__strip__(normalize=True) or ""))
    return "".join(parts)


def _without_unseen_tags(source: str) -> str:
    source, kept, position, opened = _EMPTY_UNSEEN_TAG.sub("", source), [], 0, None
    for tag in _UNSEEN_TAG.finditer(source):
        if not tag[1] and not opened:
            opened = tag
        elif tag[1] and opened and tag[2].lower() == opened[2].lower():
            kept.append(source[position : opened.start()])
            position, opened = tag.end(), None
    return "".join([*kept, source[position:]])


def _without_braces(source: str) -> str:
    """Drop {{templates}} and {| tables |}, which nest. One that is never closed stays."""
    opened: list[re.Match[str]] = []
    dropped: list[tuple[int, int]] = []
    for brace in _BRACES.finditer(source):
        if "{" in brace[0]:
            opened.append(brace)
        elif opened and ("|" in brace[0]) == ("|" in opened[-1][0]):
            start = opened.pop().start()
            while dropped and dropped[-1][0] > start:
                dropped.pop()
            dropped.append((start, brace.end()))
    borders = [0, *(border for span in dropped for border in span), len(source)]
    return "".join(source[a:b] for a, b in zip(borders[::2], borders[1::2], strict=True))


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
