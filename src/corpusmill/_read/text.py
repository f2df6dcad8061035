"""Plain text and FASTA."""

import re
from collections.abc import Iterator

import msgspec

from corpusmill._base.units import MB
from corpusmill._read import splitting
from corpusmill._read.blocks import JSON, LINE, TEXT, BlockBuilder, InputFile, RecordBlock
from corpusmill._read.encodings import NAME_THE_ENCODING
from corpusmill._read.streams import Stream

_BLANK_LINES = re.compile(rb"\n(?:[ \t\r]*+\n)++")
_LEADING_BLANK_LINES = re.compile(rb"(?:[ \t\r]*+\n)++")
_NEXT_SEQUENCE = re.compile(rb"\n(?=>)")


def read_text(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    if file.key not in (None, "text"):
        file.note("plain text has no fields, so --text-key does not apply")
    if separator := file.settings.separator:
        pattern = rb"\r?\n".join(re.escape(p.encode()) for p in re.split(r"\\n|\n", separator))
        return splitting.separated(stream, file, re.compile(pattern), _add_text)
    unit = file.settings.document_per
    if unit == "auto":
        head = stream.peek()
        # A few stray blank lines do not make paragraphs of a file of lines.
        has_paragraphs = len(head) > MB and len(_BLANK_LINES.findall(head)) >= 4
        unit = "file" if len(head) <= MB else "paragraph" if has_paragraphs else "line"
        file.note(f"each {unit} is a document (see --document-per and --separator)")
    if unit == "line":
        return splitting.lines(stream, file, LINE)
    if unit == "paragraph":
        return splitting.separated(stream, file, _BLANK_LINES, _add_text)
    return _whole(stream, file)


def _whole(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    gatherer = BlockBuilder(file)
    if len(data := stream.read(file.limit + 1)) > file.limit:
        gatherer.bad(1, "too-large", f"{file.too_large}, or use --document-per paragraph")
    else:
        _add_text(gatherer, b"" if data.isspace() else data, 1)
    yield gatherer.take()


def _add_text(gatherer: BlockBuilder, text: bytes, line: int) -> None:
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n")
    if blank := _LEADING_BLANK_LINES.match(text):
        text = text[blank.end() :]
    end = text.find(b"\n", len(text.rstrip()))  # of its last line that is not blank
    gatherer.add((text if end < 0 else text[:end]).rstrip(b"\r"), line, TEXT)


def read_fasta(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    """The text is the sequence. The other fields are `id` and `description`."""
    wants_fields = file.wanted.whole or bool(set(file.wanted.keys) - {"text", "sequence"})

    def add(gatherer: BlockBuilder, record: bytes, line: int) -> None:
        rows = [row for row in record.splitlines() if row.strip() and not row.startswith(b";")]
        if not rows:
            return
        if not rows[0].startswith(b">"):
            gatherer.bad(line, "invalid-fasta", "a FASTA record starts with '>'. Add its header")
            return
        sequence = b"".join(b"".join(rows[1:]).split())
        if not wants_fields:
            gatherer.add(sequence, line, TEXT)
            return
        try:
            name, _, description = rows[0][1:].decode().strip().partition(" ")
            fields = {"id": name, "description": description, "sequence": sequence.decode()}
        except UnicodeDecodeError:
            gatherer.bad(line, "invalid-encoding", f"the record is not UTF-8. {NAME_THE_ENCODING}")
        else:
            gatherer.add(msgspec.json.encode(fields | {"text": fields["sequence"]}), line, JSON)

    return splitting.separated(stream, file, _NEXT_SEQUENCE, add)
