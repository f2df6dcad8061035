"""Documents to ids and marks, on the fastest engine that is exact for the tokenizer."""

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
from corpusmill._tokenize import borders, pieces
from corpusmill._tokenize.batches import Encoded
from corpusmill._tokenize.borders import Parts
from corpusmill._tokenize.canonical import Json
from corpusmill._tokenize.checked import CheckedEngine, fast_engine_for
from corpusmill._tokenize.engines import REFERENCE, Located, Reference, UnfitError
from corpusmill._tokenize.spans import (
    FRAME,
    Document,
    Ids,
    MarkedDocument,
    Marks,
    SpanStyle,
    texts_of,
)
from corpusmill._tokenize.tokenizer import TokenizerInfo

SPECIAL_TEXT = "special-token-text"
_PLAIN = SpanStyle("\0")
_CONTENT, _STYLE = itemgetter(0), itemgetter(1)  # of a span
_FIRST_ONLY = b'"prepend_scheme":"first"'


class SplitDocument(NamedTuple):
    """A document in UTF-8, with a break (no ids) wherever a long text is cut."""

    spans: Sequence[bytes | Ids]
    styles: Sequence[SpanStyle] = ()  # none for a plain document, whose spans are encoded apart
    flags: int = 0


class Batch(NamedTuple):
    """Encoded documents."""

    ids: Ids
    lengths: Ints
    marks: Marks | None
    names: set[str]  # of the marks
    text_bytes: int
    markers: int  # ids that stand for no text


class Encoder:
    def __init__(self, info: TokenizerInfo, json: bytes, parse_special: bool, fast: bool) -> None:
        spec = msgspec.json.decode(json, type=Json)
        self._info, self._json, self._parse_special = info, json, parse_special
        self.added_tokens: list[Json] = spec["added_tokens"]
        self.reference = Reference(spec, json, parse_special)
        self.fast: CheckedEngine | None = None
        self.note = ""
        if fast and (kind := fast_engine_for(info.kind)):
            try:
                self.fast = CheckedEngine(kind, self.reference, spec, info.digest, parse_special)
            except UnfitError as error:
                self.note = (
                    f"{kind.name} is not used for this tokenizer, because {error}. "
                    "The reference engine gives the right ids, more slowly."
                )
        self.engine = self.fast.name if self.fast else REFERENCE
        self._knows_start = _FIRST_ONLY in msgspec.json.encode(spec.get("pre_tokenizer"))
        # Grouped by first character, which `in` finds far faster than a pattern does.
        groups = defaultdict(list)
        for token in self.added_tokens:
            if token.get("special") and not parse_special:
                groups[token["content"][0]].append(re.escape(token["content"]))
        self._special = [(first, re.compile("|".join(all_))) for first, all_ in groups.items()]

    @cached_property
    def _bytes(self) -> borders.ByteLengths:
        return borders.ByteLengths(msgspec.json.decode(self._json), self._info.vocab_size)

    @cached_property
    def _after_marker(self) -> Reference:
        """Llama 2's tokenizer and its like put a space before a text, but not after a marker."""
        json = self._json.replace(_FIRST_ONLY, b'"prepend_scheme":"never"')
        return Reference(msgspec.json.decode(json), json, self._parse_special)

    def holds_special_text(self, document: Document) -> bool:
        text = document if isinstance(document, str) else "\n".join(texts_of(document))
        return any(first in text and pattern.search(text) for first, pattern in self._special)

    def cut(self, document: Document, longest: int) -> SplitDocument:
        if isinstance(document, MarkedDocument):
            spans = document.spans
            if sum(map(len, map(_CONTENT, spans))) > 2 * pieces.PIECE:
                spans = list(pieces.with_breaks(spans, self.reference, longest))
            data = [span.encode() if isinstance(span, str) else span for span, _ in spans]
            return SplitDocument(data, list(map(_STYLE, spans)), document.flags)
        if not isinstance(document, str):
            return SplitDocument([document])
        if len(document) <= 2 * pieces.PIECE:
            return SplitDocument([document.encode()])
        ranges = pieces.cut(document, self.reference, longest)
        return SplitDocument([document[start:stop].encode() for start, stop in ranges])

    def encode(self, cuts: Sequence[SplitDocument]) -> Batch:
        spans = list(chain.from_iterable([cut.spans for cut in cuts]))
        counts = np.array([len(cut.spans) for cut in cuts], np.int64)
        is_text = np.fromiter(map(isinstance, spans, repeat(bytes)), bool, len(spans))
        sizes = np.fromiter(map(len, spans), np.int64, len(spans))
        if any(cut.styles for cut in cuts):
            return self._encode_marked(cuts, spans, counts, is_text, sizes)
        ids, lengths = self._with_given(
            self._encode(list(compress(spans, is_text))), spans, is_text
        )
        return Batch(ids, _sums(lengths, counts), None, set(), int(sizes[is_text].sum()), 0)

    def _encode_marked(
        self,
        cuts: Sequence[SplitDocument],
        spans: list[Any],
        counts: Ints,
        is_text: NDArray[np.bool_],
        sizes: Ints,
    ) -> Batch:
        styles = list(
            chain.from_iterable([cut.styles or [_PLAIN] * len(cut.spans) for cut in cuts])
        )
        table = {style: number for number, style in enumerate(dict.fromkeys(styles))}
        numbers = np.fromiter(map(table.__getitem__, styles), np.int64, len(styles))
        documents = np.repeat(np.arange(len(cuts)), counts)
        claims, sequences, is_plain = np.array(
            [(style.claim, style.sequence, style is _PLAIN) for style in table]
        )[numbers].T
        # A part is what is encoded at once: a run of text, or the ids of one span.
        is_first = np.ones(len(spans), bool)
        is_first[1:] = (documents[1:] != documents[:-1]) | (sequences[1:] != sequences[:-1])
        is_marker = ~is_text & (sizes > 0) & (claims != FRAME.claim)
        is_later = np.roll(is_marker, 1) & ~is_first & self._knows_start
        firsts = np.flatnonzero(is_first | ~is_text | ~np.roll(is_text, 1) | (is_plain > 0))
        parts = Parts(spans, is_text, sizes, firsts)
        located = self._locate(parts, is_later[firsts])
        known = list(parts.data)
        for number, found in located.items():
            known[number] = found.ids
        to_encode = parts.is_text.copy()
        to_encode[list(located)] = False
        encoded = self._with_given(
            self._encode_once(list(compress(known, to_encode.tolist()))), known, to_encode
        )
        overlaps = parts.overlaps(encoded, self._bytes, located, self.reference)
        lengths = borders.share_out(*overlaps, np.maximum(claims, 0))
        flags = [cut.flags for cut in cuts]
        marks = borders.marks_of(lengths * (is_plain == 0), numbers, documents, list(table), flags)
        names = {style.name for style in table if style is not _PLAIN}
        text_bytes, given = int(sizes[is_text].sum()), int(sizes[~is_text].sum())
        return Batch(encoded.ids, _sums(lengths, counts), marks, names, text_bytes, given)

    def _encode(self, texts: Sequence[Any]) -> Encoded:
        return (self.fast or self.reference).encode(texts)

    def _encode_once(self, texts: list[Any]) -> Encoded:
        """Much of a template's text comes again in every document."""
        numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        encoded = self._encode(list(numbers))
        if len(numbers) == len(texts):
            return encoded
        return encoded.take(np.fromiter(map(numbers.__getitem__, texts), np.int64, len(texts)))

    def _locate(self, parts: Parts, is_later: NDArray[np.bool_]) -> dict[int, Located]:
        """The parts whose borders only the reference can find."""
        found = {}
        is_doubtful = (parts.counts > 1) & (not self._bytes.always_suit)
        for number in np.flatnonzero(parts.is_text & (is_later | is_doubtful)).tolist():
            text = parts.data[number]
            if text and (is_later[number] or not self._bytes.suit(text)):
                reference = self._after_marker if is_later[number] else self.reference
                found[number] = reference.locate(text)
        return found

    def _with_given(
        self, encoded: Encoded, parts: Sequence[Any], is_text: NDArray[np.bool_]
    ) -> Encoded:
        if is_text.all():
            return encoded
        given = Encoded.of(list(compress(parts, (~is_text).tolist())))
        lengths = np.empty(len(parts), np.int64)
        lengths[is_text], lengths[~is_text] = encoded.lengths, given.lengths
        ids, is_encoded = np.empty(lengths.sum(), np.uint32), np.repeat(is_text, lengths)
        ids[is_encoded], ids[~is_encoded] = encoded.ids, given.ids
        return Encoded(ids, lengths)


def _sums(values: Ints, counts: Ints) -> Ints:
    """Of consecutive groups."""
    return np.diff(offsets(values)[offsets(counts)])
