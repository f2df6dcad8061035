"""What a document is before it is tokenized, and the marks that its spans leave on its tokens.

A plain document is a string, or an array of ids. A marked document is a list of spans, each a text
or some ids with a style. Once it is tokenized, neighbouring tokens of one style form a mark.
"""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

Ids = NDArray[np.uint32]

# Marks are stored in this form. The name is a hash, so that it reads the same in every chunk.
MARK = np.dtype(
    [("length", "<u4"), ("name", "<u4"), ("weight", "<i2"), ("flags", "u1"), ("sequence", "u1")]
)

# These are the flags of spans and marks. Their values are stored and enter fingerprints.
CONTENT = 1  # The text is the record's, not a template's, so it may be truncated.
IMAGE = 2  # The tokens are the placeholders of one image.
UNATTENDED = 4  # An export whose format allows it hides these tokens from attention.
VERBATIM = 8  # The document has all its special tokens already, so rows add no frame.
CHAT = 16  # A chat template wrote the document.
TAKES_ONE = 32  # The span is empty, and gives its style to the one token that follows it.
ENDED = 64  # The document has its EOS already, though not as its last token.


def name_hash(name: str) -> int:
    """Return the number under which a mark stores a field's or role's name."""
    return xxhash.xxh32_intdigest(name.encode(errors="replace")) if name else 0


class SpanStyle(NamedTuple):
    """How a span's tokens are named and trained on."""

    name: str = ""  # This is the field or role that the span came from.
    weight: int = 0  # The loss is weighted by this, so 0 means that the span is not trained on.
    flags: int = 0
    sequence: int = 0  # A document may hold several, as a preference pair holds 0 and then 1.
    # A token that lies in two spans goes to the one with the higher value, or else to the earlier.
    priority: int = 0

    @classmethod
    def of(cls, name: str, is_trained: bool, flags: int = CONTENT) -> "SpanStyle":
        """Make the usual style: shared tokens go to trained spans first, and to content second."""
        priority = (2 if is_trained else 0) + (1 if flags & CONTENT else 0)
        return cls(name, int(is_trained), flags, 0, priority)


# Ids of this style frame a text, as BOS does, so what follows them is still the start of a text.
FRAME = SpanStyle(priority=-1)

# This span adds no token, but the texts on its two sides are tokenized separately.
BREAK = np.empty(0, np.uint32)

Span = tuple[str | Ids, SpanStyle]


class Note(msgspec.Struct, omit_defaults=True, array_like=True):
    """What is stored beside a document's ids.

    The built-in shapes fill only `images`. The other fields are for a custom shape, which decides
    what they mean; the core stores them unread. All five are written, in this order, and enter the
    corpus's fingerprint, so none may be added, removed or moved.
    """

    images: list[str] = []  # These are the paths of the document's images, in order.
    sizes: list[int] = []  # A shape may measure the record, such as before and after cleaning.
    id: int | None = None  # A shape may keep the number that identifies the record.
    arrays: bytes = b""  # A shape may keep arrays that it computed, in any serialized form.
    counts: dict[str, int] = {}  # A shape may keep counters by name.

    def to_bytes(self) -> bytes:
        """Return the bytes that a chunk stores."""
        return msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Note":
        """Read a stored note. No bytes stand for an empty note."""
        return msgspec.msgpack.decode(data, type=cls) if data else cls()


@dataclass(slots=True)
class MarkedDocument:
    """A document of spans. Neighbouring texts are tokenized as one, so that the ids stay exact."""

    spans: list[Span]
    flags: int = 0  # These are added to every mark of the document.
    note: Note | None = None
    notices: tuple[str, ...] = ()  # The summary of `prepare` counts the documents with each notice.


Document = str | Ids | MarkedDocument


def texts_of(document: Document) -> list[str]:
    """Return the document's texts, leaving out whatever is ids already."""
    if isinstance(document, MarkedDocument):
        return [content for content, _ in document.spans if isinstance(content, str)]
    return [document] if isinstance(document, str) else []


class Marks(NamedTuple):
    """The marks of consecutive documents."""

    counts: NDArray[np.int64]  # Each document has this many marks, and a plain one has none.
    items: NDArray[np.void]  # The marks of all documents lie in one array of type `MARK`.
