"""What a document is before encoding, and the marks that its spans leave on the ids."""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

Ids = NDArray[np.uint32]

# A mark is a run of tokens. Its name is a hash, so that it reads the same in every chunk.
MARK = np.dtype(
    [("length", "<u4"), ("name", "<u4"), ("weight", "<i2"), ("flags", "u1"), ("sequence", "u1")]
)
CONTENT = 1  # the record's own text, which may be cut, as against a template's
IMAGE = 2
UNATTENDED = 4
VERBATIM = 8  # the document has all its special tokens, and rows add none
CHAT = 16
TAKES_ONE = 32  # an empty span that takes the next token
ENDED = 64  # the document has its EOS, though not as its last token


def name_hash(name: str) -> int:
    return xxhash.xxh32_intdigest(name.encode(errors="replace")) if name else 0


class SpanStyle(NamedTuple):
    name: str = ""  # the field or role
    weight: int = 0  # of the loss
    flags: int = 0
    sequence: int = 0  # a preference pair holds two, one after the other
    claim: int = 0  # a token on a border goes to the highest, and then to the earlier

    @classmethod
    def of(cls, name: str, is_trained: bool, flags: int = CONTENT) -> "SpanStyle":
        return cls(name, int(is_trained), flags, 0, 2 * is_trained + bool(flags & CONTENT))


FRAME = SpanStyle(claim=-1)  # put around a text, which therefore starts after it

BREAK = np.empty(0, np.uint32)  # the texts on its two sides are encoded apart

Span = tuple[str | Ids, SpanStyle]


class Note(msgspec.Struct, omit_defaults=True, array_like=True):
    """What a document keeps beside its ids."""

    images: list[str] = []
    # The rest is for ModelZoo's modes.
    sizes: list[int] = []  # characters and bytes, before and after cleaning
    id: int | None = None  # of a text to embed
    arrays: bytes = b""  # from a token generator, with its counters
    counts: dict[str, int] = {}

    def packed(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def of(cls, data: bytes) -> "Note":
        return msgspec.msgpack.decode(data, type=cls) if data else cls()


@dataclass(slots=True)
class MarkedDocument:
    """Neighbouring spans of text are encoded as one text, since apart they would give other ids."""

    spans: list[Span]
    flags: int = 0  # for every mark
    note: Note | None = None
    notices: tuple[str, ...] = ()  # counted, and told in the summary


Document = str | Ids | MarkedDocument


def texts_of(document: Document) -> list[str]:
    if isinstance(document, MarkedDocument):
        return [span for span, _ in document.spans if isinstance(span, str)]
    return [document] if isinstance(document, str) else []


class Marks(NamedTuple):
    """Those of consecutive documents. A plain one has none."""

    counts: NDArray[np.int64]
    items: NDArray[np.void]
