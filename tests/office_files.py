"""Small PDF, Word and Excel files, each with a text that the caller chooses."""

import io
import zipfile
import zlib

import docx
import openpyxl


def word(paragraphs, table=()):
    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    for cell, text in zip(document.add_table(1, len(table)).rows[0].cells, table, strict=True):
        cell.text = text
    document.core_properties.title = "Notes"
    document.save(data := io.BytesIO())
    return data.getvalue()


def word_of(body, parts=(), is_strict=False):
    """A Word file with this XML in its body. `parts` has a kind, a name and a content for each."""
    base = "purl.oclc.org/ooxml" if is_strict else "schemas.openxmlformats.org"
    year = "" if is_strict else "/2006"
    links = f"http://{base}/officeDocument{year}/relationships"
    spaces = (
        f'xmlns:w="http://{base}/wordprocessingml{year}/main" xmlns:r="{links}" '
        f'xmlns:m="http://{base}/officeDocument{year}/math" xmlns:x="urn:other"'
    )

    def relations(*listed):
        each = (f'<Relationship Id="{x}" Type="{links}/{x}" Target="{y}"/>' for x, y, *_ in listed)
        return f"<Relationships>{''.join(each)}</Relationships>"

    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("_rels/.rels", relations(("officeDocument", "/word/main.xml")))
        archive.writestr("word/_rels/main.xml.rels", relations(*parts))
        archive.writestr(
            "word/main.xml", f"<w:document {spaces}><w:body>{body}</w:body></w:document>"
        )
        for kind, name, content in parts:
            if name.endswith(".xml"):
                content = f"<w:{kind} {spaces}>{content}</w:{kind}>"
            if content:
                archive.writestr(f"word/{name}", content)
    return data.getvalue()


def edited(content, edit):
    """Return a Word or Excel file after `edit` has changed the text of each of its parts."""
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(data := io.BytesIO(), "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, edit(old.read(name).decode()), zipfile.ZIP_DEFLATED)
    return data.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def pdf(pages, title="", rotate=0, characters=()):
    """A page is a text, or a list of things to draw. An empty text gives a drawing without words.

    The font is Courier, whose letters are 0.6 of its size wide. `characters` says what some of them
    stand for. The font /G has codes that stand for nothing, and /S is Symbol.
    """
    pairs = [f"<{ord(x):02x}> <{_hex(y)}>" for x, y in dict(characters).items()]
    courier = "/Subtype /Type1 /BaseFont /Courier /Encoding /WinAnsiEncoding"
    glyphs = "/Subtype /CIDFontType2 /BaseFont /Odd /DW 600"
    fonts = {
        "F": courier + " /ToUnicode 5 0 R" * bool(pairs),
        "S": "/Subtype /Type1 /BaseFont /Symbol /ToUnicode 5 0 R",
        "G": f"/Subtype /Type0 /Encoding /Identity-H /DescendantFonts [<<{glyphs}>>]",
    }
    listed = "".join(f"/{name} <</Type /Font {font}>>" for name, font in fonts.items())
    kids = " ".join(f"{6 + 2 * index} 0 R" for index in range(len(pages)))
    image = "/Subtype /Image /Width 1 /Height 1 /ColorSpace /DeviceGray /BitsPerComponent 8"
    objects = [
        "<</Type /Catalog /Pages 2 0 R>>",
        f"<</Type /Pages /Kids [{kids}] /Count {len(pages)}>>",
        f"<</Title <feff{_hex(title)}>>>",
        _stream("x", image),
        _stream(f"begincmap {len(pairs)} beginbfchar {' '.join(pairs)} endbfchar endcmap"),
    ]
    for page in pages:
        if isinstance(page, str):
            page = [typed(page, size=4) if page else "0 0 99 99 re f"]
        place = f"/Parent 2 0 R /MediaBox [0 0 595 842] /Rotate {rotate}"
        resources = f"/Resources <</Font <<{listed}>> /XObject <</I 4 0 R>> >>"
        objects.append(f"<</Type /Page {place} {resources} /Contents {len(objects) + 2} 0 R>>")
        objects.append(_stream("\n".join(page)))
    body, index = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, start=1):
        index += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    trailer = f"trailer <</Size {len(objects) + 1} /Root 1 0 R /Info 3 0 R>>"
    return f"{body}{index}{trailer}\nstartxref\n{len(body)}\n%%EOF\n".encode("latin-1")


def _hex(text):
    return text.encode("utf-16-be", "surrogatepass").hex()


def _stream(content, more=""):
    packed = zlib.compress(content.encode()).decode("latin-1")
    return f"<<{more} /Filter /FlateDecode /Length {len(packed)}>>\nstream\n{packed}\nendstream"


def typed(text, x=50, y=700, size=10, font="F", mode=0):
    """Draw lines of text on a page of `pdf`. The mode 3 is invisible."""
    encoding = "utf-16-be" if font == "G" else "cp1252"
    lines = " T* ".join(f"<{line.encode(encoding).hex()}> Tj" for line in text.split("\n"))
    return f"BT /{font} {size} Tf {mode} Tr {1.2 * size} TL {x} {y} Td {lines} ET"


def picture(width=595, height=842):
    return f"q {width} 0 0 {height} 0 0 cm /I Do Q"
