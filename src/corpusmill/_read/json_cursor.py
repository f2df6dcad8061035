"""Walking through a JSON file that is too large to load, one value at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from corpusmill._base.errors import CorpusmillError
from corpusmill._read.blocks import BLOCK_SIZE, InputFile
from corpusmill._read.streams import Readable

TOO_DEEP = "the record is nested too deeply (500 levels are always read). Flatten it"
_WHITE_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
# Python refuses to make an `int` of thousands of digits, and no number's value is needed here.
_DECODER = json.JSONDecoder(strict=False, parse_int=float)


class Value(NamedTuple):
    parsed: Any
    written: bytes


class JsonCursor:
    """A position in a stream of JSON. It holds no more than a block or a value in memory.

    The caller steps into the arrays and objects that may be large, and reads the rest as values:

        for name in cursor.items():          # {"a": [1, 2]}
            for _ in cursor.items():         # [1, 2]
                cursor.value().written       # b"1", then b"2"
    """

    def __init__(self, stream: Readable, file: InputFile) -> None:
        self._stream, self._file = stream, file
        # Bytes that are not UTF-8 pass through, so that only their own record is bad.
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._text = ""
        self._position = 0
        self._has_ended = False
        self.line = 1

    def peek(self) -> str:
        """Skip white space, and return the next character. The result is empty at the end."""
        while True:
            if space := _WHITE_SPACE.match(self._text, self._position):
                self._advance_to(space.end())
            if self._position < len(self._text) or self._has_ended:
                return self._text[self._position : self._position + 1]
            self._read_more()

    def skip(self, character: str) -> bool:
        """Step over the next character if it is this one, and tell whether it was."""
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def value(self) -> Value:
        """Read the next value."""
        self.peek()
        while True:
            try:
                parsed, end = _DECODER.raw_decode(self._text, self._position)
                # A number near the end of the buffer may go on after it.
                if end < len(self._text) - 8 or self._has_ended:
                    written = self._text[self._position : end]
                    self._advance_to(end)
                    return Value(parsed, written.encode(errors="surrogateescape"))
            except RecursionError:
                raise self._file.error(f"{TOO_DEEP}.", self.line) from None
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._text) - 16
                # Only the words of `json` tell that a string was still open.
                may_go_on = is_near_end or error.msg.startswith("Unterminated")
                if self._has_ended or not may_go_on:
                    line = self.line + self._text.count("\n", self._position, error.pos)
                    raise self._syntax_error(error.msg.removesuffix(" at"), line) from None
            if len(self._text) - self._position > self._file.record_limit + 8:
                raise self._file.error(f"{self._file.too_large_message}.", self.line)
            self._read_more()

    def items(self) -> Iterator[str]:
        """Stop before each value of the next array or object, which the caller must then read.

        This yields the value's name, which is empty in an array.
        """
        closing = "]" if self.peek() == "[" else "}"
        self._position += 1
        while not self.skip(closing):
            name = ""
            if closing == "}":
                name = self.value().parsed
                if not isinstance(name, str) or not self.skip(":"):
                    raise self._syntax_error("a name and a colon should come here", self.line)
            yield name
            if not self.skip(",") and self.peek() != closing:
                raise self._syntax_error(f"',' or '{closing}' should come here", self.line)

    def _read_more(self) -> None:
        """Within a long value the buffer doubles, so that the value is parsed only a few times."""
        held = len(self._text) - self._position
        room = self._file.record_limit + BLOCK_SIZE - held
        data = self._stream.read(max(BLOCK_SIZE, min(held, room)))
        self._has_ended = not data
        self._text = self._text[self._position :] + self._decoder.decode(data, self._has_ended)
        self._position = 0

    def _advance_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _syntax_error(self, cause: str, line: int) -> CorpusmillError:
        return self._file.error(
            f"the JSON is broken or cut short ({cause}), so the records after it cannot be found. "
            "Mend the file there, or download it again.",
            line,
        )
