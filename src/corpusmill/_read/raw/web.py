"""Web pages, alone or in a crawl. Their main text is found by Resiliparse."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from corpusmill._read.blocks import JSON, BlockBuilder, InputFile, RecordBlock
from corpusmill._read.encodings import NAME_THE_ENCODING, codec_name
from corpusmill._read.raw import extraction
from corpusmill._read.raw.extraction import Fields, NoTextError, RawHeader
from corpusmill._read.streams import Stream

_PAGE_TYPES = ("text/html", "application/xhtml+xml")
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# The parser takes several hundred bytes for each tag, however short it is.
_MOST_TAGS = 500_000
_MORE_MENUS = [".navheader", ".navfooter"]  # Resiliparse misses those of DocBook's manuals.


def read_html(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    extraction.library("resiliparse", "web pages")
    builder = extraction.begin(file, "page")
    given = codec_name(file.settings.encoding)
    header = RawHeader("web.main_text", options={"encoding": given} if given else {})
    extraction.add(builder, 1, header, stream.read(file.record_limit + 1))
    yield builder.take()


def read_crawl(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    """Read WARC's responses and WET's texts. Requests and the crawler's notes are no records.

    Resiliparse brings FastWARC, but that fails on a page whose headers name an encoding or chunks
    that its body lacks, and keeps the brackets of a <URL>. warcio reads such pages.
    """
    extraction.library("resiliparse", "crawls")
    warcio = extraction.library("warcio", "crawls")
    builder = extraction.begin(file, "record")
    number = 0
    try:
        for number, record in enumerate(warcio.ArchiveIterator(_Tellable(stream)), start=1):
            if record.rec_type in ("response", "resource", "conversion"):
                _add_from_crawl(builder, number, record, file)
            while record.raw_stream.read(1 << 20):
                pass
            if record.length is None or record.raw_stream.limit:
                raise EOFError(f"it ends within record {number:,}")
            if builder.is_full:
                yield builder.take()
    except warcio.exceptions.ArchiveLoadFailed:
        raise EOFError(f"record {number + 1:,} is not in WARC's format") from None
    yield builder.take()


class _Tellable:
    """What warcio needs of a file."""

    def __init__(self, stream: Stream) -> None:
        self.read = stream.read
        self.tell = lambda: stream.offset


def _add_from_crawl(builder: BlockBuilder, number: int, record: Any, file: InputFile) -> None:
    fields = {"url": record.rec_headers.get_header("WARC-Target-URI") or ""}
    http = record.http_headers
    kind, _, parameters = (http or record.rec_headers).get_header("Content-Type", "").partition(";")
    left_out = "" if kind.strip().lower() in _PAGE_TYPES else "not-a-page"
    if record.rec_type == "conversion":
        left_out = ""
    elif http and http.get_statuscode() != "200":
        left_out = "http-error"
    if left_out:
        extraction.add(builder, number, RawHeader("", fields, left_out=left_out))
        return

    content = record.content_stream().read(file.record_limit + 1)
    if len(content) > file.record_limit:
        builder.add_too_large(number)
    elif record.rec_type == "conversion":
        text = content.decode(errors="replace").rstrip("\r\n")
        builder.add(msgspec.json.encode(fields | {"title": "", "text": text}), number, JSON)
    else:
        charset = parameters.lower().partition("charset=")[2].split(";")[0].strip("\"' ")
        options = {"is_crawled": True, "label": charset}
        extraction.add(builder, number, RawHeader("web.main_text", fields, options), content)


def main_text(
    content: bytes, encoding: str = "", label: str = "", is_crawled: bool = False
) -> Fields:
    """`encoding` is the user's, and `label` the server's. A crawl's bad pages stop no job."""
    html = extraction.library("resiliparse.parse.html", "web pages")
    html2text = extraction.library("resiliparse.extract.html2text", "web pages")
    if content.count(b"<") > _MOST_TAGS:
        detail = f"the page has over {_MOST_TAGS:,} tags. Split it"
        raise NoTextError("too-large", detail, not is_crawled)
    try:
        page = _decode(content, encoding, label)
    except UnicodeDecodeError:
        detail = f"the page is neither UTF-8 nor in an encoding that it names. {NAME_THE_ENCODING}"
        raise NoTextError("invalid-encoding", detail, not is_crawled) from None
    tree = html.HTMLTree.parse(page)
    text = html2text.extract_plain_text(
        tree, main_content=True, alt_texts=False, links=False, skip_elements=_MORE_MENUS
    )
    canonical = tree.document.query_selector("link[rel=canonical]")
    url = canonical.getattr("href", "") if canonical else ""
    return {"text": text.strip(), "title": " ".join((tree.title or "").split()), "url": url}


def _decode(content: bytes, encoding: str, label: str) -> str:
    """Nothing is guessed. A crawler may have cut the page off within its last character."""
    if mark := next(filter(content.startswith, _MARKS), None):
        return content.decode(_MARKS[mark])
    with suppress(UnicodeDecodeError):
        return codecs.getincrementaldecoder("utf-8")().decode(content)
    from resiliparse.parse.encoding import map_encoding_to_html5

    label = label or _label_in(content)
    named = encoding or (label and map_encoding_to_html5(label, fallback_utf8=False))
    return codecs.getincrementaldecoder(named or "utf-8")().decode(content)


def _label_in(content: bytes) -> str:
    found = re.search(
        rb"""<(?:meta[^>]+charset|\?xml[^>]+encoding)=["' ]*([\w-]+)""", content, re.I
    )
    return found[1].decode() if found else ""
