"""Turning documents into ids and marks, on the fastest engine that is exact for the tokenizer.

A worker passes each document through `Encoder.split`, and then a batch of them to `Encoder.encode`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, compress, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._tokenize.borders import ByteLengths, Parts, build_marks, tokens_per_span
from corpusmill._tokenize.canonical import Json
from corpusmill._tokenize.checks import CheckedEngine, fast_engine_for
from corpusmill._tokenize.engines import (
    REFERENCE,
    Encoded,
    Reference,
    TokenOffsets,
    UnsupportedTokenizerError,
)
from corpusmill._tokenize.spans import (
    FRAME,
    Document,
    Ids,
    MarkedDocument,
    Marks,
    SpanStyle,
    texts_of,
)
from corpusmill._tokenize.splitting import SPLIT_ABOVE, split_spans, split_text
from corpusmill._tokenize.tokenizer import TokenizerInfo

SPECIAL_TEXT = "special-token-text"  # This notice counts documents with a special token as text.
_PLAIN = SpanStyle("\0")  # A plain document's spans get this style in a batch with marked ones.
_content_of, _style_of = itemgetter(0), itemgetter(1)
# With this setting, a tokenizer puts a space in front of a text, but not after a special token.
_PREPEND_FIRST = b'"prepend_scheme":"first"'
_PREPEND_NEVER = b'"prepend_scheme":"never"'


class SplitDocument(NamedTuple):
    """A document that is ready to encode: its texts are UTF-8, and long ones are in sections.

    A plain document has no styles, and each of its spans is encoded separately. A marked document
    has a style for each span, and a `BREAK` between two sections.
    """

    spans: Sequence[bytes | Ids]
    styles: Sequence[SpanStyle] = ()
    flags: int = 0


class EncodedDocuments(NamedTuple):
    """The ids of consecutive documents in one array, with their marks and some totals."""

    ids: Ids
    lengths: Ints
    marks: Marks | None  # This is None if all documents are plain.
    mark_names: set[str]
    text_bytes: int
    marker_count: int  # In a batch with marks, this many ids stand for no text.


class _Spans(NamedTuple):
    """The spans of a batch of documents, in one list."""

    contents: list[Any]  # Each is a text in UTF-8 or an array of ids.
    is_text: NDArray[np.bool_]
    sizes: Ints  # Each span has this many bytes or ids.
    per_document: Ints

    @classmethod
    def of(cls, documents: Sequence[SplitDocument]) -> "_Spans":
        contents = list(chain.from_iterable([document.spans for document in documents]))
        return cls(
            contents,
            is_text=np.fromiter(map(isinstance, contents, repeat(bytes)), bool, len(contents)),
            sizes=np.fromiter(map(len, contents), np.int64, len(contents)),
            per_document=np.array([len(document.spans) for document in documents], np.int64),
        )

    @property
    def text_bytes(self) -> int:
        return int(self.sizes[self.is_text].sum())

    def sum_by_document(self, values: Ints) -> Ints:
        return np.diff(offsets(values)[offsets(self.per_document)])


class Encoder:
    """Encodes documents with one tokenizer. With `fast` off, it uses only the reference."""

    def __init__(self, info: TokenizerInfo, json: bytes, parse_special: bool, fast: bool) -> None:
        spec = msgspec.json.decode(json, type=Json)
        self._info, self._json, self._parse_special = info, json, parse_special
        self.added_tokens: list[Json] = spec["added_tokens"]
        self.reference = Reference(spec, json, parse_special)
        self.fast: CheckedEngine | None = None
        self.warning = ""  # If the fast engine cannot be used, this tells the user why.
        engine_type = fast_engine_for(info.kind) if fast else None
        if engine_type:
            try:
                self.fast = CheckedEngine(
                    engine_type, self.reference, spec, info.digest, parse_special
                )
            except UnsupportedTokenizerError as error:
                self.warning = (
                    f"{engine_type.name} is not used for this tokenizer, because {error}. "
                    "The reference engine gives the right ids, more slowly."
                )
        self.engine = self.fast.name if self.fast else REFERENCE
        self._prepends_first_only = _PREPEND_FIRST in msgspec.json.encode(spec.get("pre_tokenizer"))
        self._special_patterns = [] if parse_special else _special_patterns(self.added_tokens)

    @cached_property
    def _byte_lengths(self) -> ByteLengths:
        return ByteLengths(msgspec.json.decode(self._json), self._info.vocab_size)

    @cached_property
    def _reference_after_marker(self) -> Reference:
        """A reference that puts no space before a text, as Llama 2 puts none after a marker."""
        json = self._json.replace(_PREPEND_FIRST, _PREPEND_NEVER)
        return Reference(msgspec.json.decode(json), json, self._parse_special)

    def holds_special_text(self, document: Document) -> bool:
        """Say whether the document's text spells a special token that will stay ordinary text."""
        text = document if isinstance(document, str) else "\n".join(texts_of(document))
        return any(
            first in text and pattern.search(text) for first, pattern in self._special_patterns
        )

    def split(self, document: Document, max_length: int) -> SplitDocument:
        """Convert a document to UTF-8, in sections of at most `max_length` characters.

        Raise `NoBreakError` if it cannot be split so, and `UnicodeEncodeError` for a surrogate.
        """
        if isinstance(document, MarkedDocument):
            spans = document.spans
            if sum(map(len, map(_content_of, spans))) > SPLIT_ABOVE:
                spans = list(split_spans(spans, self.reference, max_length))
            contents = [span.encode() if isinstance(span, str) else span for span, _ in spans]
            return SplitDocument(contents, list(map(_style_of, spans)), document.flags)
        if not isinstance(document, str):
            return SplitDocument([document])
        if len(document) <= SPLIT_ABOVE:
            return SplitDocument([document.encode()])
        sections = split_text(document, self.reference, max_length)
        return SplitDocument([document[start:stop].encode() for start, stop in sections])

    def encode(self, documents: Sequence[SplitDocument]) -> EncodedDocuments:
        spans = _Spans.of(documents)
        if any(document.styles for document in documents):
            return self._encode_marked(documents, spans)
        encoded = self._encode_texts(list(compress(spans.contents, spans.is_text)))
        ids, lengths = _interleave(encoded, spans.contents, spans.is_text)
        return EncodedDocuments(
            ids,
            spans.sum_by_document(lengths),
            marks=None,
            mark_names=set(),
            text_bytes=spans.text_bytes,
            marker_count=0,
        )

    def _encode_marked(self, documents: Sequence[SplitDocument], spans: _Spans) -> EncodedDocuments:
        """Encode documents with spans. Each step handles all spans of the batch at once.

        Take the template "Q: {q} A: {a}<|endoftext|>" under GPT-2, with the loss on `a`:

            spans         "Q: "     "why"    " A: "     "because"     [50256]
            1. parts      "Q: why A: because"                         [50256]
            2. ids        48 25     1521     317 25     780           50256
            3. lengths    2         1        2          1             1
            4. marks      -         q        -          a, trained    trained

        The four texts are one part, because apart they would give other ids: "Q: " would end with a
        token for the space. `borders` shows how the third step shares out the tokens.
        """
        span_styles = list(
            chain.from_iterable([each.styles or [_PLAIN] * len(each.spans) for each in documents])
        )
        styles, style_indices = _distinct(span_styles)
        priorities = np.array([style.priority for style in styles])[style_indices]
        sequences = np.array([style.sequence for style in styles])[style_indices]
        is_plain = np.array([style is _PLAIN for style in styles])[style_indices]
        document_of = np.repeat(np.arange(len(documents)), spans.per_document)

        # 1. Join neighbouring texts into parts, but never across documents or sequences.
        starts_sequence = np.ones(len(span_styles), bool)
        starts_sequence[1:] = (np.diff(document_of) != 0) | (np.diff(sequences) != 0)
        follows_text = np.roll(spans.is_text, 1)
        first_spans = np.flatnonzero(starts_sequence | ~spans.is_text | ~follows_text | is_plain)
        parts = Parts(spans.contents, spans.is_text, spans.sizes, first_spans)

        # 2. Encode the parts. A marker is a span of ids that is neither a break nor a frame.
        is_marker = ~spans.is_text & (spans.sizes > 0) & (priorities != FRAME.priority)
        omits_space = np.roll(is_marker, 1) & ~starts_sequence & self._prepends_first_only
        known_offsets = self._reference_offsets(parts, omits_space[first_spans])
        encoded = self._encode_parts(parts, known_offsets)

        # 3. Count the tokens of each span.
        firsts, stops = parts.token_ranges(
            encoded, self._byte_lengths, known_offsets, self.reference
        )
        lengths = tokens_per_span(firsts, stops, np.maximum(priorities, 0))

        # 4. Turn the spans into marks. Plain documents get none.
        flags = [document.flags for document in documents]
        marked_lengths = np.where(is_plain, 0, lengths)
        return EncodedDocuments(
            encoded.ids,
            spans.sum_by_document(lengths),
            marks=build_marks(marked_lengths, style_indices, document_of, styles, flags),
            mark_names={style.name for style in styles if style is not _PLAIN},
            text_bytes=spans.text_bytes,
            marker_count=int(spans.sizes[~spans.is_text].sum()),
        )

    def _reference_offsets(
        self, parts: Parts, omits_space: NDArray[np.bool_]
    ) -> dict[int, TokenOffsets]:
        """Encode the parts that only the reference can, and return their tokens by part.

        These are the parts whose borders do not follow from byte lengths, and those that must not
        get the space that the tokenizer puts in front of a text.
        """
        known = {}
        may_need_offsets = (parts.span_counts > 1) & (not self._byte_lengths.valid_for_all)
        for part in np.flatnonzero(parts.is_text & (omits_space | may_need_offsets)).tolist():
            text = parts.contents[part]
            if not text:
                continue
            if omits_space[part]:
                known[part] = self._reference_after_marker.encode_with_offsets(text)
            elif not self._byte_lengths.valid_for(text):
                known[part] = self.reference.encode_with_offsets(text)
        return known

    def _encode_parts(self, parts: Parts, known_offsets: dict[int, TokenOffsets]) -> Encoded:
        """Return the ids of every part, encoding the texts that the reference has not done yet."""
        contents = list(parts.contents)
        for part, tokens in known_offsets.items():
            contents[part] = tokens.ids
        is_text = parts.is_text.copy()
        is_text[list(known_offsets)] = False
        encoded = self._encode_distinct(list(compress(contents, is_text.tolist())))
        return _interleave(encoded, contents, is_text)

    def _encode_distinct(self, texts: list[bytes]) -> Encoded:
        """Encode each distinct text once, since a template's text comes again in every document."""
        distinct, indices = _distinct(texts)
        encoded = self._encode_texts(distinct)
        return encoded if len(distinct) == len(texts) else encoded.take(indices)

    def _encode_texts(self, texts: Sequence[bytes]) -> Encoded:
        return (self.fast or self.reference).encode(texts)


def _special_patterns(added_tokens: list[Json]) -> list[tuple[str, re.Pattern[str]]]:
    """Return each character that starts a special token, with a pattern for those tokens.

    Most texts lack the character, and `in` finds that out far faster than a pattern does.
    """
    by_first = defaultdict(list)
    for token in added_tokens:
        if token.get("special"):
            by_first[token["content"][0]].append(re.escape(token["content"]))
    return [(first, re.compile("|".join(patterns))) for first, patterns in by_first.items()]


def _distinct(items: list[Any]) -> tuple[list[Any], Ints]:
    """Return the distinct items in order of appearance, and each item's index among them."""
    index_of = {item: index for index, item in enumerate(dict.fromkeys(items))}
    return list(index_of), np.fromiter(map(index_of.__getitem__, items), np.int64, len(items))


def _interleave(encoded: Encoded, contents: Sequence[Any], is_text: NDArray[np.bool_]) -> Encoded:
    """Return the ids of all `contents`: those of the texts from `encoded`, the rest as they are."""
    if is_text.all():
        return encoded
    given = Encoded.from_arrays(list(compress(contents, (~is_text).tolist())))
    lengths = np.empty(len(contents), np.int64)
    lengths[is_text], lengths[~is_text] = encoded.lengths, given.lengths
    ids = np.empty(lengths.sum(), np.uint32)
    is_from_text = np.repeat(is_text, lengths)
    ids[is_from_text], ids[~is_from_text] = encoded.ids, given.ids
    return Encoded(ids, lengths)
