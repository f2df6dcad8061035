"""Finding which tokens belong to which span, after the spans have been tokenized as one text.

A token can cross the border between two spans. Under GPT-2, a space joins the word after it:

    spans     "Q: "      "why"    " A: "       "because"
    bytes     0-3        3-6      6-10         10-17
    tokens    "Q"  ":"   " why"   " A"  ":"    " because"
    bytes     0-1  1-2   2-6      6-8   8-9    9-17

`Parts.token_ranges` finds the tokens that overlap each span: 0-3, 2-3, 3-6 and 5-6. So tokens 2 and
5 each lie in two spans. `tokens_per_span` gives such a token to the span with the higher priority,
here to "why" and "because", which leaves the spans with 2, 1, 2 and 1 tokens.
"""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._tokenize.canonical import Json, steps_of
from corpusmill._tokenize.engines import Encoded, Reference, TokenOffsets
from corpusmill._tokenize.spans import IMAGE, MARK, TAKES_ONE, Marks, SpanStyle, name_hash
from corpusmill._tokenize.tokenizer import vocabulary

# These pre-tokenizers split a text without dropping any of it.
_LOSSLESS_PRE_TOKENIZERS = {"ByteLevel", "Split", "Digits", "Punctuation"}


class ByteLengths:
    """The number of bytes that each token stands for.

    Under byte-level BPE these add up to the text, so offsets follow from any engine's ids. Under
    other tokenizers every token counts as 1, and the offsets must come from the reference.
    """

    def __init__(self, spec: Json, vocab_size: int) -> None:
        pre_tokenizers = {step["type"] for step in steps_of(spec.get("pre_tokenizer"))}
        normalizers = [step["type"] for step in steps_of(spec.get("normalizer"))]
        self._are_known = (
            "ByteLevel" in pre_tokenizers
            and pre_tokenizers <= _LOSSLESS_PRE_TOKENIZERS
            and normalizers in ([], ["NFC"])
        )
        self.valid_for_all = self._are_known and not normalizers
        self.by_id = np.ones(vocab_size, np.int32)
        if self._are_known:
            ids = vocabulary(spec)  # A byte-level vocabulary spells each byte as one character.
            self.by_id[list(ids.values())] = [len(token) or 1 for token in ids]
            for token in spec["added_tokens"]:
                self.by_id[token["id"]] = len(token["content"].encode())

    def valid_for(self, text: bytes) -> bool:
        """Say whether the lengths describe this text, which they do not if NFC changes it."""
        if not self._are_known:
            return False
        if self.valid_for_all or text.isascii():
            return True
        return unicodedata.is_normalized("NFC", text.decode())


class Parts:
    """Spans grouped into parts. A part is either texts that are tokenized as one, or a span of ids.

    `sizes` has each span's number of bytes or ids, and `first_spans` each part's first span.
    """

    def __init__(
        self, spans: Sequence[Any], is_text: NDArray[np.bool_], sizes: Ints, first_spans: Ints
    ) -> None:
        self._span_sizes = sizes
        self._span_bounds = np.append(first_spans, len(spans))
        self.span_counts = np.diff(self._span_bounds)
        self.is_text = is_text[first_spans]
        self.contents = list(map(spans.__getitem__, first_spans.tolist()))
        to_join = np.flatnonzero(self.span_counts > 1)
        starts, stops = first_spans[to_join].tolist(), self._span_bounds[to_join + 1].tolist()
        for part, start, stop in zip(to_join.tolist(), starts, stops, strict=True):
            self.contents[part] = b"".join(spans[start:stop])

    def token_ranges(
        self,
        encoded: Encoded,
        byte_lengths: ByteLengths,
        known_offsets: dict[int, TokenOffsets],
        reference: Reference,
    ) -> tuple[Ints, Ints]:
        """Return, for each span, the first token that overlaps it and the one after the last.

        `encoded` has the ids of each part, and `known_offsets` the reference's offsets for some.
        """
        sizes, span_bounds, counts = self._span_sizes, self._span_bounds, self.span_counts
        token_bounds = offsets(encoded.lengths)  # Each part's tokens start here.
        token_offsets = offsets(byte_lengths.by_id[encoded.ids])
        span_offsets = offsets(sizes)

        # Place all spans among the tokens' bytes at once. A part's last span ends with the part.
        starts_in_part = span_offsets[:-1] - np.repeat(span_offsets[span_bounds[:-1]], counts)
        starts = np.repeat(token_offsets[token_bounds[:-1]], counts) + starts_in_part
        ends = starts + sizes
        ends[span_bounds[1:] - 1] = token_offsets[token_bounds[1:]]
        firsts, stops = _overlapping_tokens(token_offsets[:-1], token_offsets[1:], starts, ends)

        # The lengths do not add up if the tokenizer put a space in front, or lacks a byte.
        # Redo such parts by the reference's offsets, and also those whose offsets are known.
        adds_up = np.diff(token_offsets[token_bounds]) == np.diff(span_offsets[span_bounds])
        for part in {*np.flatnonzero((counts > 1) & ~adds_up).tolist(), *known_offsets}:
            spans = slice(span_bounds[part], span_bounds[part + 1])
            tokens = known_offsets.get(part) or reference.encode_with_offsets(self.contents[part])
            starts = starts_in_part[spans]
            first, stop = _overlapping_tokens(
                tokens.starts, tokens.ends, starts, starts + sizes[spans]
            )
            firsts[spans], stops[spans] = token_bounds[part] + first, token_bounds[part] + stop
        return np.where(sizes > 0, firsts, stops), stops  # An empty span overlaps no token.


def _overlapping_tokens(
    token_starts: NDArray[Any], token_ends: NDArray[Any], starts: Ints, ends: Ints
) -> tuple[Ints, Ints]:
    return np.searchsorted(token_ends, starts, "right"), np.searchsorted(token_starts, ends, "left")


def tokens_per_span(firsts: Ints, stops: Ints, priorities: Ints) -> Ints:
    """Count each span's tokens, given the ranges that overlap it.

    A token that lies in several spans goes to the highest priority, and then to the earliest span.
    """
    count = len(firsts)
    spans = np.flatnonzero(stops > firsts)
    last_tokens = stops[spans] - 1
    # A score holds a span's priority and its index, so that one maximum settles both rules.
    scores = priorities[spans] * count + (count - 1 - spans)
    best_scores = np.zeros(int(stops[-1]) + 1, np.int64)
    for tokens in (firsts[spans], last_tokens):  # Only these two can be shared.
        np.maximum.at(best_scores, tokens, scores)
    winners = count - 1 - best_scores[last_tokens] % count
    # A span ends one token early if a later span wins that token. It starts where the last ended.
    ends = np.zeros(count, np.int64)
    ends[spans] = np.where(winners > spans, last_tokens, last_tokens + 1)
    return np.diff(np.maximum.accumulate(ends), prepend=0)


def build_marks(
    lengths: Ints,
    style_indices: Ints,
    documents: Ints,
    styles: list[SpanStyle],
    document_flags: list[int],
) -> Marks:
    """Turn spans into marks: drop those without tokens, and merge neighbours of the same style.

    The three arrays give each span's number of tokens, its index in `styles` and its document.
    """
    by_style = np.array(
        [(0, name_hash(s.name), s.weight, s.flags, s.sequence) for s in styles], MARK
    )
    takes_one = by_style["flags"] & TAKES_ONE
    if takes_one.any():
        _take_next_tokens(lengths, np.flatnonzero(takes_one[style_indices]), documents)
    has_tokens = lengths > 0
    marks = by_style[style_indices[has_tokens]]
    documents, lengths = documents[has_tokens], lengths[has_tokens]
    starts_mark = np.ones(len(marks), bool)
    starts_mark[1:] = (marks[1:] != marks[:-1]) | (documents[1:] != documents[:-1])
    starts_mark |= marks["flags"] & IMAGE > 0  # Two images in a row remain two marks.
    marks, documents = marks[starts_mark], documents[starts_mark]
    if len(marks):
        marks["length"] = np.add.reduceat(lengths, np.flatnonzero(starts_mark))
        marks["flags"] |= np.array(document_flags, np.uint8)[documents]
    return Marks(np.bincount(documents, minlength=len(document_flags)), marks)


def _take_next_tokens(lengths: Ints, takers: Ints, documents: Ints) -> None:
    """Give each of the spans `takers` the next token of its document, by changing `lengths`."""
    non_empty = np.flatnonzero(lengths)
    following = np.searchsorted(non_empty, takers)
    for taker, index in zip(takers.tolist(), following.tolist(), strict=True):
        if index == len(non_empty):
            break
        giver = non_empty[index]
        if documents[giver] == documents[taker] and lengths[giver]:
            lengths[taker], lengths[giver] = 1, lengths[giver] - 1
