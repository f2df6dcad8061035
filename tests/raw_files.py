"""Small files of the raw formats, each with a text that the caller chooses."""

import io
import zipfile
from xml.sax.saxutils import escape

from warcio import StatusAndHeaders, WARCWriter


def page(text, title="A page", head=""):
    return (
        f"<!DOCTYPE html><html><head>{head}<title>{title}</title><script>var a = 1;</script></head>"
        '<body><nav><a href="/">Home</a> <a href="/shop">Shop</a></nav>'
        f"<main><p>{escape(text)}</p><div class=navfooter><table><tr><td>Next</table></div></main>"
        "<footer>All rights reserved</footer></body></html>"
    )


def crawl(responses, gzip=False):
    """Each response is a page's text, or a status, a content type, bytes and any other headers."""
    writer = WARCWriter(data := io.BytesIO(), gzip=gzip)
    writer.write_record(writer.create_warcinfo_record("a.warc", {"software": "test"}))
    for number, response in enumerate(responses):
        if isinstance(response, str):
            response = ("200 OK", "text/html", page(response).encode())
        status, kind, body, *more = response
        headers = StatusAndHeaders(status, [("Content-Type", kind), *more], protocol="HTTP/1.1")
        url = f"https://example.org/{number}"
        record = writer.create_warc_record(url, "response", io.BytesIO(body), http_headers=headers)
        writer.write_record(record)
    return data.getvalue()


def wet(texts):
    writer = WARCWriter(data := io.BytesIO(), gzip=False)
    for text in texts:
        body = io.BytesIO(text.encode())
        writer.write_record(writer.create_warc_record("https://example.org/", "conversion", body))
    return data.getvalue()


def wiki_page(text, title="Tide", namespace=0, more=""):
    revision = f'<revision><text xml:space="preserve">{escape(text)}</text></revision>'
    return f"<page><title>{title}</title><ns>{namespace}</ns>{more}{revision}</page>\n"


def dump(pages):
    site = (
        "<siteinfo><base>https://tr.example.org/wiki/Anasayfa</base><namespaces>"
        '<namespace key="14">Kategori</namespace></namespaces></siteinfo>'
    )
    return f'<mediawiki xml:lang="tr">\n{site}\n{"".join(pages)}</mediawiki>\n'.encode()


def extracted(texts):
    opening = '<doc id="1" url="https://example.org/?curid=1" title="Tide">'
    return "".join(f"{opening}\n{text}\n\n</doc>\n" for text in texts).encode()


def book(chapters, more=(), spine=None):
    """The chapters are stored against the spine's order. `more` has further names and contents."""
    items = "".join(
        f'<item id="c{at}" href="text/part%20{9 - at}.xhtml" media-type="application/xhtml+xml"/>'
        for at in range(len(chapters))
    )
    order = "".join(f'<itemref idref="c{at}"/>' for at in spine or range(len(chapters)))
    package = (
        '<package xmlns="http://www.idpf.org/2007/opf"><metadata><title xmlns="urn:dc">A book'
        f"</title></metadata><manifest>{items}</manifest><spine>{order}</spine></package>"
    )
    container = '<container><rootfiles><rootfile full-path="in/a.opf"/></rootfiles></container>'
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("mimetype", "application/epub+zip", zipfile.ZIP_STORED)
        for name, content in [("META-INF/container.xml", container), ("in/a.opf", package), *more]:
            archive.writestr(name, content)
        for at, body in reversed(list(enumerate(chapters))):
            if body is not None:
                chapter = f"<html><head><title/></head><body>{body}</body></html>"
                archive.writestr(f"in/text/part {9 - at}.xhtml", chapter)
    return data.getvalue()
