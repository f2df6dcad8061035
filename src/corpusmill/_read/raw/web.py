"""Web pages: the text that a person reads on one, without its menus."""

from collections.abc import Iterator
from itertools import compress

from corpusmill._base.units import plural
from corpusmill._read.blocks import InputFile, RecordBlock
from corpusmill._read.encodings import NAME_THE_ENCODING, codec_name
from corpusmill._read.raw import extraction
from corpusmill._read.raw.extraction import Extracted, NoTextError, Omission, RawHeader
from corpusmill._read.streams import Stream

_LEAST_LOST_PROSE = 500  # A footer of a few sentences may well be longer than a short page's text.


def require_libraries(what: str) -> None:
    extraction.library("selectolax", what)
    extraction.library("webencodings", what)


def read_html(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    require_libraries("web pages")
    builder = extraction.begin(file, "page")
    options: dict[str, object] = {}
    if codec_name(file.settings.encoding):
        options["encoding"] = file.settings.encoding
    if ".xhtml" in (file.member or file.path).lower():
        options["is_xml"] = True
    header = RawHeader("web.main_text", options=options)
    extraction.add(builder, 1, header, stream.read(file.record_limit + 1))
    yield builder.take()


def main_text(
    content: bytes,
    label: str = "",
    encoding: str = "",
    is_xml: bool = False,
    has_menus: bool = True,
) -> Extracted:
    """`label` is the server's name for the encoding, and `encoding` the user's."""
    require_libraries("web pages")
    from corpusmill._read.raw.page_lines import joined, layout_of
    from corpusmill._read.raw.page_menus import own_lines, prose_of
    from corpusmill._read.raw.page_source import parse_page

    page = parse_page(content, label, encoding, is_xml)
    head = page.tree.head
    title = head and head.css_first("title")
    canonical = head and head.css_first("link[rel=canonical]")
    fields = {
        "title": " ".join(title.text().split()) if title else "",
        "url": (canonical and canonical.attributes.get("href")) or "",
    }
    layout = layout_of(page.tree)
    lines = layout.lines
    is_kept = own_lines(layout) if has_menus else [True] * len(lines)
    text = joined(lines, is_kept)
    if lines and not text:
        raise NoTextError("only-menus", "the page has only menus and links", is_fault=False)

    omissions = _undecoded(text, page.is_labelled) if page.has_bad_bytes else []
    # What is hidden among menus is taken for a menu, unless it is most of the page.
    beside = [not lines, *is_kept, not lines]
    hidden = [x for at, x in layout.hidden if beside[at] or beside[at + 1] or len(x) > len(text)]
    if hidden:
        detail = f"text is hidden, such as {hidden[0][:60]!r}"
        omissions.append(Omission("hidden-text", detail, len(hidden)))
    prose = list(map(prose_of, lines))
    kept, total = sum(compress(prose, is_kept)), sum(prose)
    if total - kept > max(kept, _LEAST_LOST_PROSE):
        detail = f"only {kept / total:.0%} of the page's prose is kept; the rest lies among menus"
        omissions.append(Omission("prose-among-menus", detail))
    return Extracted(fields | {"text": text}, omissions)


def _undecoded(text: str, is_labelled: bool) -> list[Omission]:
    """A stray byte or two are counted. More mean that the page is in another encoding."""
    if not (bad := text.count("\ufffd")):
        return []
    good = len(text) - len(text.encode("ascii", "ignore")) - bad
    if 10 * bad > good and (bad > 2 or not is_labelled):
        detail = f"the page is neither UTF-8 nor in an encoding that it names. {NAME_THE_ENCODING}"
        raise NoTextError("invalid-encoding", detail)
    detail = f"U+FFFD stands for {plural(bad, 'character')} that could not be decoded"
    return [Omission("undecodable-character", detail, bad)]
