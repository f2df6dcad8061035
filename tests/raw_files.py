"""Small files of the raw formats, each with a text that the caller chooses."""

import io
from xml.sax.saxutils import escape

import docx
import openpyxl
from warcio import StatusAndHeaders, WARCWriter


def page(text, title="A page", head=""):
    return (
        f"<!DOCTYPE html><html><head>{head}<title>{title}</title><script>var a = 1;</script></head>"
        '<body><nav><a href="/">Home</a> <a href="/shop">Shop</a></nav>'
        f"<main><p>{escape(text)}</p><div class=navfooter><table><tr><td>Next</table></div></main>"
        "<footer>All rights reserved</footer></body></html>"
    )


def crawl(responses, gzip=False):
    """Each response is a page's text, or a status, a content type and bytes."""
    writer = WARCWriter(data := io.BytesIO(), gzip=gzip)
    writer.write_record(writer.create_warcinfo_record("a.warc", {"software": "test"}))
    for number, response in enumerate(responses):
        if isinstance(response, str):
            response = ("200 OK", "text/html", page(response).encode())
        status, kind, body = response
        headers = StatusAndHeaders(status, [("Content-Type", kind)], protocol="HTTP/1.1")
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


def word(paragraphs, table=()):
    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    for cell, text in zip(document.add_table(1, len(table)).rows[0].cells, table, strict=True):
        cell.text = text
    document.core_properties.title = "Notes"
    document.save(data := io.BytesIO())
    return data.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def pdf(pages):
    """A page without a text has only a rectangle on it, as a scan has only a picture."""
    font = "<</Font <</F <</Type /Font /Subtype /Type1 /BaseFont /Helvetica>> >> >>"
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<</Type /Catalog /Pages 2 0 R>>"]
    objects.append(f"<</Type /Pages /Kids [{kids}] /Count {len(pages)}>>")
    for text in pages:
        drawn = f"BT /F 4 Tf 20 700 Td ({text}) Tj ET" if text else "0 0 99 99 re f"
        place = f"/Parent 2 0 R /MediaBox [0 0 595 842] /Resources {font}"
        objects.append(f"<</Type /Page {place} /Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(drawn)}>>\nstream\n{drawn}\nendstream")
    body, index = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, start=1):
        index += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    trailer = f"trailer <</Size {len(objects) + 1} /Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + index + trailer).encode()
