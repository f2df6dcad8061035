"""Crawls: the pages in WARC files, and the texts in WET files."""

import io
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

from corpusmill._read.blocks import JSON, BlockBuilder, InputFile, RecordBlock
from corpusmill._read.raw import extraction, web
from corpusmill._read.raw.extraction import Extracted, NoTextError, Omission, RawHeader
from corpusmill._read.streams import Stream

_XHTML = "application/xhtml+xml"
_PAGE_TYPES = ("text/html", _XHTML)
_AGAIN = "Download or copy it again"


def read_crawl(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    """Read WARC's responses and WET's texts. Requests and the crawler's notes are no records.

    FastWARC is quicker, but fails on a page whose headers name an encoding or chunks that its body
    lacks, and keeps the brackets of a <URL>. warcio reads such pages.
    """
    web.require_libraries("crawls")
    extraction.library("brotli", "crawls")
    warcio = extraction.library("warcio", "crawls")
    builder = extraction.begin(file, "record")
    records, number = warcio.ArchiveIterator(_Tellable(stream)), 0
    records.INC_RECORD = ""  # warcio would print the rest of a record whose length is wrong.
    try:
        for number, record in enumerate(records, start=1):
            is_wanted = record.rec_type in ("response", "resource", "conversion")
            body = record.raw_stream.read(file.record_limit + 1) if is_wanted else b""
            while record.raw_stream.read(1 << 20):
                pass
            if record.length is None or record.raw_stream.limit:
                builder.add_bad(number, "damaged-file", f"the file ends here. {_AGAIN}")
                break
            if is_wanted:
                _add(builder, number, record, body, file)
                faults = records.err_count
                records.read_to_end()
                if records.err_count > faults:
                    file.omit("wrong-length", number, "a record goes on beyond its Content-Length")
            if builder.is_full:
                yield builder.take()
    except warcio.exceptions.ArchiveLoadFailed:
        builder.add_bad(number + 1, "damaged-file", f"from here on it is no WARC. {_AGAIN}")
    except Exception:
        yield builder.take()  # The records before the damage are whole.
        raise
    yield builder.take()


class _Tellable:
    """What warcio needs of a file."""

    def __init__(self, stream: Stream) -> None:
        self.read = stream.read
        self.tell = lambda: stream.offset


def _add(builder: BlockBuilder, number: int, record: Any, body: bytes, file: InputFile) -> None:
    fields = {"url": record.rec_headers.get_header("WARC-Target-URI") or ""}
    http, limit = record.http_headers, file.record_limit
    content_type = (http or record.rec_headers).get_header("Content-Type", "")
    kind = content_type.partition(";")[0].strip().lower()
    left_out = "" if kind in _PAGE_TYPES or record.rec_type == "conversion" else "not-a-page"
    if http and http.get_statuscode() != "200":
        left_out = "http-error"
    is_whole = not record.rec_headers.get_header("WARC-Truncated")
    if http and not left_out and len(body) <= limit:
        if (unpacked := _as_sent(body, http, limit)) is None:
            left_out = "unreadable-compression"
        else:
            body, is_whole = unpacked[0], is_whole and unpacked[1]

    if left_out:
        extraction.add(builder, number, RawHeader("", fields, left_out=left_out))
    elif len(body) > limit:
        builder.add_too_large(number)
    elif record.rec_type == "conversion":
        text = body.decode(errors="replace").rstrip("\r\n")
        builder.add(msgspec.json.encode(fields | {"title": "", "text": text}), number, JSON)
    else:
        options = {"content_type": content_type, "is_whole": is_whole}
        extraction.add(builder, number, RawHeader("crawls.page_text", fields, options), body)


def _as_sent(body: bytes, http: Any, limit: int) -> tuple[bytes, bool] | None:
    """Undo HTTP's chunks and compression, and tell whether the page is whole.

    warcio would pass on the compressed bytes where it cannot unpack them.
    """
    from warcio.bufferedreaders import ChunkedDataReader

    if "chunked" in http.get_header("Transfer-Encoding", "").lower():
        body = ChunkedDataReader(io.BytesIO(body)).read()
    is_whole = True
    for method in reversed(http.get_header("Content-Encoding", "").lower().split(",")[:4]):
        # Some crawlers store the page unpacked, and leave its header as it was.
        looks_unpacked = body[:1000].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<")
        if method.strip() in ("", "identity") or not body or len(body) > limit:
            continue
        try:
            unpacked, has_ended = _unpack(body, method.strip(), limit + 1)
        except Exception:  # Each library has an error of its own.
            unpacked, has_ended = b"", False
        if has_ended or (unpacked and not looks_unpacked):
            body, is_whole = unpacked, is_whole and has_ended
        elif not looks_unpacked:
            return None
    return body, is_whole


def _unpack(body: bytes, method: str, most: int) -> tuple[bytes, bool]:
    unpacker: Any
    if method == "br":
        unpacker = extraction.library("brotli", "crawls").Decompressor()
        return unpacker.process(body, output_buffer_limit=most), unpacker.is_finished()
    if method == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        unpacker = zstd.ZstdDecompressor()
    elif method in ("gzip", "x-gzip", "deflate"):
        # Servers send "deflate" with zlib's header or without it.
        has_header = body.startswith((b"\x1f\x8b", b"\x78")) or method != "deflate"
        unpacker = zlib.decompressobj(zlib.MAX_WBITS + 32 if has_header else -zlib.MAX_WBITS)
    else:
        return b"", False
    return unpacker.decompress(body, most), unpacker.eof


def page_text(content: bytes, content_type: str, is_whole: bool) -> Extracted:
    """A crawl is bound to have bad pages, so they are counted and stop no job."""
    web.require_libraries("crawls")
    from corpusmill._read.raw.page_source import charset_in

    try:
        page = web.main_text(content, charset_in(content_type), is_xml=_XHTML in content_type)
    except NoTextError as error:
        raise NoTextError(error.reason, error.detail, is_fault=False) from None
    cut = [] if is_whole else [Omission("cut-page", "the crawler did not store the page's end")]
    return Extracted(page.fields, [*page.omissions, *cut])
