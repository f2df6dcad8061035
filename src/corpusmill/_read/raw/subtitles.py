"""Subtitles in SubRip (.srt) and WebVTT (.vtt). A file is one record: the lines that are shown."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from corpusmill._base.errors import CorpusmillError
from corpusmill._read.blocks import InputFile, RecordBlock
from corpusmill._read.encodings import NAME_THE_ENCODING, as_utf8, codec_name
from corpusmill._read.raw import extraction
from corpusmill._read.raw.extraction import Fields, NoTextError, RawHeader
from corpusmill._read.streams import Stream

_TIME = r"-?\d++(?: ?: ?\d++){1,3}(?:[,.]\d*+)?"
_TIMING = re.compile(rf"\s*+({_TIME})\s*+-+>\s*+({_TIME})")
_READING = re.compile(r"<rt\b[^<>]*+>[^<]*+")  # It stands above its word.
# Only the formats' own tags go, so that "a < b" stays. {\an8} places a line on the screen.
_MARKUP = re.compile(
    r"</?(?:[biucvs]|font|lang|ruby|rt|span|em|strong)(?:[.\s][^<>]*+)?>|<[\d:.]++>"
    r"|\{\\[^{}]*+\}|\{/?[biu]\}",
    re.IGNORECASE,
)
_BREAK = re.compile(r"<br ?/?>|\\N")
_ENTITY = re.compile(r"&#?\w{1,32};")
_MOST_ROLLING = 4
_NOT_UTF8 = f"the subtitles are not UTF-8. {NAME_THE_ENCODING}"


def read_subtitles(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    builder = extraction.begin(file, "document")
    codec_name(file.settings.encoding)  # A wrong name is no fault of this file.
    stream.peek()  # Neither is a failure to read it.
    try:
        stream = as_utf8(stream, file)
    except CorpusmillError:
        raise NoTextError("invalid-encoding", _NOT_UTF8) from None
    content = stream.read(file.record_limit + 1)
    extraction.add(builder, 1, RawHeader("subtitles.shown_text"), content)
    yield builder.take()


@dataclass(slots=True)
class _Cue:
    start: str
    end: str
    lines: list[str] = field(default_factory=list)


def shown_text(content: bytes) -> Fields:
    try:
        source = content.decode()
    except UnicodeDecodeError:
        raise NoTextError("invalid-encoding", _NOT_UTF8) from None
    shown: list[str] = []
    before = None
    for cue in _cues(source):
        text = _MARKUP.sub("", _READING.sub("", _BREAK.sub("\n", "\n".join(cue.lines))))
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
        lines = [" ".join(line.split()) for line in text.split("\n") if line.strip()]
        # In captions that roll up, as automatic ones do, lines stay on for the next cue.
        rolls = before and before.end == cue.start and len(before.lines) + len(cue.lines) > 2
        counts = range(min(len(lines), _MOST_ROLLING) if rolls else 0, 0, -1)
        shown += lines[next((n for n in counts if lines[:n] == shown[-n:]), 0) :]
        before = cue
    if not before and source.strip() and not source.startswith("WEBVTT"):
        detail = "no line has a time, such as 00:00:01,000 --> 00:00:02,000. Give --format txt"
        raise NoTextError("invalid-document", detail)
    return {"text": "\n".join(shown)}


def _cues(source: str) -> Iterator[_Cue]:
    """In WebVTT a cue ends at an empty line, after which notes may follow. SubRip has none."""
    is_vtt, cue, has_ended = source.startswith("WEBVTT"), None, False
    lines = ["", "", "", *re.split(r"\r*+\n|\r++", source)]
    for at, line in enumerate(lines):
        if timing := _TIMING.match(line):
            if cue:
                # A number that ends a cue's text has a blank line after it, and none before.
                is_text = has_ended or (not lines[at - 1] and lines[at - 2] and lines[at - 3])
                if cue.lines and not is_text and cue.lines[-1].strip("\ufeff \t").isdecimal():
                    cue.lines.pop()  # This is the number of the next cue.
                yield cue
            cue, has_ended = _Cue(timing[1], timing[2]), False
        elif not line:
            has_ended = is_vtt
        elif cue and not has_ended:
            cue.lines.append(line)
    if cue:
        yield cue
