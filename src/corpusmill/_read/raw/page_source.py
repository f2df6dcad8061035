"""From a page's bytes to its tree, as a browser makes it, unless that would take too long.

The encoding is that of a byte-order mark, or else UTF-8 if the text plainly is that, or else the
server's label or --encoding, and lastly the page's own label. A label means what it does to a
browser: Shift_JIS is cp932, and iso-8859-1 is windows-1252.
"""

import codecs
import re
from collections import Counter, defaultdict
from html import escape
from typing import NamedTuple

import webencodings
from selectolax.lexbor import LexborDocumentOptions, LexborHTMLParser

from corpusmill._read.encodings import codec_name
from corpusmill._read.raw.extraction import NoTextError

_MOST_TAGS = 500_000  # The parser takes several hundred bytes for each tag, however short it is.
_MOST_STEPS = 500_000_000  # These take the parser a few seconds.
_STEPS_OF_A_COPY = 1000  # So the elements that it copies stay below the limit on tags.
_FEW_TAGS, _FEW_BYTES = 1000, 50_000  # A page below both cannot take that long.

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# The standard reads this as a wider set than Python's codec of the same name, which lacks 𠮷.
_WIDER = {"gbk": "gb18030"}
_CHARSET = re.compile(r"""charset\s*=\s*["']?([^\s"';]+)""", re.IGNORECASE)
_XML_ENCODING = re.compile(rb"""\s*<\?xml[^>]{0,99}encoding=["']([\w-]+)""")
_CONTROL = re.compile("[\0-\x08\x0e-\x1a\x1c-\x1f]")

_ATTRIBUTES = rb"""(?:[^>=]++|=\s*+"[^"]*+"|=\s*+'[^']*+'|=)*+"""
_TAG = re.compile(
    rb"<(?:!--.*?(?:-->|\Z)|script\b.*?(?:</script|\Z)|(/?[a-z][^\s/>]*+)(%s))" % _ATTRIBUTES,
    re.DOTALL,
)
_QUOTED = re.compile(rb'"[^"]*"')
_EMPTY_IN_XML = re.compile(r"<([a-zA-Z][\w:-]*+)(\s[^<>]*?)?/>")
_CDATA = re.compile(r"<!\[CDATA\[(.*?)(?:\]\]>|\Z)", re.DOTALL)
_VOID = "area base br col embed hr img input link meta param source track wbr"
_NEVER_NESTED = {b"", *f"{_VOID} a p li dt dd tr td th option".encode().split()}
_FORMATTING = set(b"b big code em font i s small strike strong tt u".split())


_AS_BROWSERS = "corpusmill-as-browsers"
_EUROS = {"gb18030": b"\x80", "big5hkscs": b"\xa3\xe1"}


def _read_addition(error: UnicodeError) -> tuple[str, int]:
    """Decode what the standard has from Windows, and Python's codecs lack: €, ① and 髙."""
    assert isinstance(error, UnicodeDecodeError)
    pair = error.object[error.start : error.start + 2]
    if (euro := _EUROS.get(error.encoding)) and pair.startswith(euro):
        return "€", error.start + len(euro)
    if error.encoding == "euc_jp" and len(pair) == 2 and min(pair) > 0xA0:
        # EUC-JP and Shift_JIS number the same table, in rows of 94 and of 188.
        row, cell = divmod((pair[0] - 0xA1) * 94 + pair[1] - 0xA1, 188)
        same = row + (0x81 if row < 0x1F else 0xC1), cell + (0x40 if cell < 0x3F else 0x41)
        return bytes(same).decode("cp932"), error.start + 2
    raise error


codecs.register_error(_AS_BROWSERS, _read_addition)


class Page(NamedTuple):
    tree: LexborHTMLParser
    is_labelled: bool  # Its encoding is named.
    has_bad_bytes: bool  # They have become U+FFFD.


def parse_page(content: bytes, label: str, encoding: str, is_xml: bool) -> Page:
    """A server's `label` or the user's `encoding` comes before the page's own label."""
    given = _codec_named(label or encoding) or codec_name(encoding or None)
    codec = _codec_of(content, given or "")
    try:
        # A crawler may have cut the page off within its last character.
        source = codecs.getincrementaldecoder(codec or "utf-8")(_AS_BROWSERS).decode(content)
        has_bad_bytes = False
    except UnicodeError:
        source, has_bad_bytes = content.decode(codec or "utf-8", "replace"), True
    if len(_CONTROL.findall(source, 0, 1000)) > 1 + min(len(source), 1000) // 50:
        raise NoTextError("not-a-page", "it holds binary data, and no HTML. Download it again")
    if is_xml or source.startswith("<?xml"):
        source = _as_html(source)
    return Page(_tree_of(source.encode(errors="replace")), bool(codec), has_bad_bytes)


def charset_in(content_type: str) -> str:
    return found[1] if (found := _CHARSET.search(content_type)) else ""


def _codec_of(content: bytes, given: str) -> str:
    """Nothing is guessed, but what is plainly UTF-8 is read so, whatever its label."""
    if mark := next(filter(content.startswith, _MARKS), None):
        return _MARKS[mark]
    if given.startswith(("utf-16", "utf-32")) and b"\0" in content:
        return given
    if not content.isascii():
        text = content.decode(errors="ignore")
        bad_bytes = len(content) - len(text.encode())
        if not bad_bytes or len(text) - len(text.encode("ascii", "ignore")) > 10 * bad_bytes:
            return "utf-8"
    elif b"\x1b" not in content:  # ISO-2022-JP writes Japanese in ASCII's bytes.
        return "utf-8"
    codec = given or next(filter(None, map(_codec_named, _labels_in(content))), "")
    return "utf-8" if codec.startswith(("utf-16", "utf-32")) else codec


def _codec_named(label: str) -> str:
    """Return Python's codec for a label of the Encoding Standard, or nothing for another label."""
    encoding = webencodings.lookup(label)
    if not encoding or encoding.name in ("replacement", "x-user-defined"):
        return ""
    return _WIDER.get(encoding.name) or str(encoding.codec_info.name)


def _labels_in(content: bytes) -> list[str]:
    labels = []
    for meta in _tree_of(content).css("meta[charset], meta[http-equiv][content]"):
        values = meta.attributes
        labels.append(values.get("charset") or charset_in(values.get("content") or ""))
    return labels + [found[1].decode() for found in [_XML_ENCODING.match(content)] if found]


def _as_html(source: str) -> str:
    """In HTML, all that follows <title/> would be the title, and CDATA would be a comment."""
    source = _CDATA.sub(lambda found: escape(found[1], quote=False), source)
    return _EMPTY_IN_XML.sub(
        lambda tag: tag[0] if tag[1].lower() in _VOID.split() else f"{tag[0][:-2]}></{tag[1]}>",
        source,
    )


def _tree_of(source: bytes) -> LexborHTMLParser:
    tags = source.count(b"<")
    if tags > _MOST_TAGS:
        raise NoTextError("too-large", f"the page has over {_MOST_TAGS:,} tags. Split it")
    if (tags > _FEW_TAGS or len(source) > _FEW_BYTES) and _is_tangled(source.lower()):
        detail = "the page has so many unclosed tags that it would take too long to read. Mend it"
        raise NoTextError("too-deep", detail)
    # With events, each <option> would have all those before it looked at.
    return LexborHTMLParser(source, options=LexborDocumentOptions.WO_EVENTS, scripting=True)


def _is_tangled(source: bytes) -> bool:
    """Estimate the work of the standard's parser, which grows with the square of three things.

    It looks through the open elements at each tag, opens each unclosed <b> or <font> again in each
    paragraph, and compares each attribute of a tag with the others.
    """
    steps = depth = 0
    item = b""  # An open <li> is closed by the next, but not by a <dd>.
    opened: defaultdict[bytes, list[bytes]] = defaultdict(list)
    formatting: Counter[tuple[bytes, bytes]] = Counter()  # Those that are alike count as one.
    for name, attributes in _TAG.findall(source):
        steps += depth
        if len(attributes) > 1000:
            steps += len(re.split(rb"[\s/]+", _QUOTED.sub(b" ", attributes))) ** 2
        if name in _NEVER_NESTED:
            if formatting and name in (b"p", b"li", b"dt", b"dd"):
                steps += _STEPS_OF_A_COPY * len(formatting)
            if name in (b"li", b"dt", b"dd"):
                depth += item not in (b"", name[:1])
                item = name[:1]
        elif name in (b"/li", b"/dt", b"/dd"):
            item = b""
        elif name[0] != 47:  # This is "/".
            depth += 1
            opened[name].append(attributes)
            if name in _FORMATTING:
                formatting[name, attributes] += 1
        elif namesakes := opened[name := name[1:]]:
            depth -= 1
            key = name, namesakes.pop()
            if name not in _FORMATTING:
                steps += _STEPS_OF_A_COPY * len(formatting) if name != b"span" else 0
            elif (left := formatting.pop(key) - 1) > 0:
                formatting[key] = left
    return steps > _MOST_STEPS
