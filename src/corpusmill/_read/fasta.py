"""FASTA, in which a record is a line ">id description" and the lines of a sequence below it."""

import re
from collections.abc import Iterator
from functools import partial

import msgspec

from corpusmill._read.blocks import JSON, TEXT, BlockBuilder, InputFile, RecordBlock
from corpusmill._read.encodings import NAME_THE_ENCODING
from corpusmill._read.splitting import read_separated
from corpusmill._read.streams import Stream

_BEFORE_HEADER = re.compile(rb"\n(?=>)")


def read_fasta(stream: Stream, file: InputFile) -> Iterator[RecordBlock]:
    """The fields are `id`, `description` and `sequence`, which is also called `text`."""
    wanted = file.wanted
    wants_fields = not (wanted.is_text_alone and {"text", "sequence"}.issuperset(wanted.keys))
    return read_separated(stream, file, _BEFORE_HEADER, partial(_add_sequence, wants_fields))


def _add_sequence(wants_fields: bool, builder: BlockBuilder, record: bytes, line: int) -> None:
    # A line that starts with a semicolon is a comment.
    lines = [text for text in record.splitlines() if text.strip() and not text.startswith(b";")]
    if not lines:
        return
    header, sequence = lines[0], b"".join(b"".join(lines[1:]).split())
    if not header.startswith(b">"):
        builder.add_bad(line, "invalid-fasta", "a FASTA record starts with '>'. Add its header")
        return
    if not wants_fields:
        builder.add(sequence, line, TEXT)
        return
    try:
        name, _, description = header[1:].decode().strip().partition(" ")
        text = sequence.decode()
    except UnicodeDecodeError:
        builder.add_bad(line, "invalid-encoding", f"the record is not UTF-8. {NAME_THE_ENCODING}")
    else:
        fields = {"id": name, "description": description, "sequence": text, "text": text}
        builder.add(msgspec.json.encode(fields), line, JSON)
