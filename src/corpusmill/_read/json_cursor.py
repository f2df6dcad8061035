"""Walking a JSON file that is too large to load, one value at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from corpusmill._base.errors import CorpusmillError
from corpusmill._read.blocks import BLOCK, InputFile
from corpusmill._read.streams import Readable

TOO_DEEP = "the record is nested too deeply (500 levels are always read). Flatten it"
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_DECODER = json.JSONDecoder(strict=False, parse_int=float)


class Cursor:
    def __init__(self, stream: Readable, file: InputFile) -> None:
        self._stream, self._file = stream, file
        # Bytes that are not UTF-8 pass through, to spoil only their own record.
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._text, self._at, self._ended = "", 0, False
        self.line = 1

    def _more(self) -> bool:
        if not self._ended:
            held = len(self._text) - self._at
            data = self._stream.read(max(BLOCK, min(held, self._file.limit + BLOCK - held)))
            self._ended = not data
            self._text = self._text[self._at :] + self._decoder.decode(data, self._ended)
            self._at = 0
            return True
        return False

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not white space; none at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._advance(space.end())
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def broken(self, cause: str, line: int | None = None) -> CorpusmillError:
        return self._file.error(
            f"the JSON is broken or cut short ({cause}), so the records after it cannot be found. "
            "Mend the file there, or download it again.",
            line or self.line,
        )

    def value(self) -> tuple[Any, bytes]:
        """The next value, parsed and as written."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if end < len(self._text) - 8 or self._ended:  # a number may go on
                    written = self._text[self._at : end]
                    self._advance(end)
                    return value, written.encode(errors="surrogateescape")
            except RecursionError:
                raise self._file.error(f"{TOO_DEEP}.", self.line) from None
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if self._ended or not is_cut:
                    line = self.line + self._text.count("\n", self._at, error.pos)
                    raise self.broken(error.msg.removesuffix(" at"), line) from None
            if len(self._text) - self._at > self._file.limit + 8:
                raise self._file.error(f"{self._file.too_large}.", self.line)
            self._more()

    def items(self) -> Iterator[str]:
        """Step through the array or object that comes next. The caller reads each value."""
        close = "]" if self.peek() == "[" else "}"
        self._at += 1
        while not self.take(close):
            name = ""
            if close == "}":
                name = self.value()[0]
                if not isinstance(name, str) or not self.take(":"):
                    raise self.broken("a name and a colon should come here")
            yield name
            if not self.take(",") and self.peek() != close:
                raise self.broken(f"',' or '{close}' should come here")
