"""Whatever a text file was saved as, its readers see UTF-8 with no byte-order mark."""

import codecs
import re
from contextlib import suppress

from corpusmill._base.errors import CorpusmillError
from corpusmill._read.blocks import BLOCK, InputFile
from corpusmill._read.streams import Stream

NAME_THE_ENCODING = (
    "Name the file's encoding with --encoding: windows-1254 for Turkish, windows-1252 for "
    "Western European, windows-1251 for Cyrillic, gb18030, shift_jis and so on"
)

_MARKS = {  # UTF-32's begins like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


def _spoil(error: UnicodeError) -> tuple[str, int]:
    """Undecodable bytes become a byte that UTF-8 forbids, so that only their record is bad."""
    assert isinstance(error, UnicodeDecodeError)
    is_utf16 = error.encoding.startswith("utf-16")
    is_half_pair = is_utf16 and error.reason.startswith("illegal")
    return chr(0xD800 if is_half_pair else 0xDFFF), error.end


codecs.register_error("corpusmill", _spoil)


class _Transcoded:
    def __init__(self, stream: Stream, encoding: str) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder(encoding)("corpusmill")
        self._is_open = not encoding.startswith("utf")  # while all is ASCII, it may yet be UTF-8

    def read(self, size: int) -> bytes:
        while True:
            data = self._stream.read()
            if self._is_open and not data.isascii():
                self._is_open = False
                with suppress(UnicodeDecodeError):
                    codecs.utf_8_decode(data + self._stream.peek(), "strict", len(data) < BLOCK)
                    self._decoder = codecs.getincrementaldecoder("utf-8")("corpusmill")
            if (text := self._decoder.decode(data, final=not data)) or not data:
                return text.encode(errors="surrogatepass").replace(b"\xed\xbf\xbf", b"\xff")


class _ClassicMacLines:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def read(self, size: int) -> bytes:
        return self._stream.read(size).replace(b"\r", b"\n")


def as_utf8(stream: Stream, file: InputFile) -> Stream:
    head = stream.peek()
    mark = next(filter(head.startswith, _MARKS), b"")
    encoding = _MARKS.get(mark) or _unmarked(head, file)
    stream.read(len(mark))
    if encoding != "utf-8":
        file.note(f"read as {encoding}")
        stream = Stream(_Transcoded(stream, encoding))
    head = stream.peek()
    if b"\r" not in head:
        return stream
    feeds, returns = head.count(b"\n"), head.count(b"\r", 0, -1) - head.count(b"\r\n", 0, -1)
    if returns > feeds and b"\n" not in head[: head.index(b"\r") + 2]:
        stream = Stream(_ClassicMacLines(stream))
    return stream


def _unmarked(head: bytes, file: InputFile) -> str:
    given = _checked(file.settings.encoding)
    if given and given.startswith(("utf-16-", "utf-32-")):
        return given
    # Spaces, digits and line ends put a zero in every other byte of UTF-16 in any language.
    start = head[:4096] if head.find(0, 0, 4096) >= 0 else b""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd) + 1, min(len(head), 4096) // 40):
        return "utf-16-le" if odd > even else "utf-16-be"
    if given in ("utf-16", "utf-32"):
        return f"{given}-le"
    if b"\x1b$B" in head and not given:
        raise file.error("the file is not UTF-8. Give --encoding iso-2022-jp.")
    if head.isascii():
        return given or "utf-8"
    try:
        codecs.utf_8_decode(head, "strict", False)
    except UnicodeDecodeError as error:
        line = head.count(b"\n", 0, error.start) + 1
    else:
        return "utf-8"  # legacy text is as good as never valid UTF-8, so folders may be mixed
    text = head.decode(errors="surrogateescape")
    invalid = len(_UNDECODED.findall(text))
    valid = len(text) - invalid - len(text.encode("ascii", "ignore"))
    spoilt = sum(bool(_UNDECODED.search(line)) for line in text.split("\n"))
    if given:
        return given if invalid > valid // 10 else "utf-8"
    # A few bad bytes are bad records. More would let --on-error skip drop all accented text.
    if invalid > valid and spoilt > 2:
        what = "this is not a text file, or not" if b"\0" in head else "the file is not"
        raise file.error(f"{what} UTF-8. {NAME_THE_ENCODING}.", line)
    return "utf-8"


def _checked(encoding: str | None) -> str | None:
    if encoding is None:
        return None
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise CorpusmillError(f"There is no encoding {encoding}. {NAME_THE_ENCODING}.") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")
