"""Which tokens belong to which span, once the spans have been encoded together."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints, offsets
from corpusmill._tokenize.batches import Encoded
from corpusmill._tokenize.canonical import Json, steps_of
from corpusmill._tokenize.engines import Located, Reference
from corpusmill._tokenize.spans import IMAGE, MARK, TAKES_ONE, Marks, SpanStyle, name_hash
from corpusmill._tokenize.tokenizer import vocabulary

_SPLITS_ONLY = {"ByteLevel", "Split", "Digits", "Punctuation"}


class ByteLengths:
    """Under byte-level BPE the tokens' lengths add up to the text, so no engine needs offsets."""

    def __init__(self, spec: Json, vocab_size: int) -> None:
        splitters = {step["type"] for step in steps_of(spec.get("pre_tokenizer"))}
        normalizers = [step["type"] for step in steps_of(spec.get("normalizer"))]
        self._is_normalized = bool(normalizers)
        self.apply = "ByteLevel" in splitters and splitters <= _SPLITS_ONLY
        self.apply &= normalizers in ([], ["NFC"])
        self.always_suit = self.apply and not normalizers
        self.of_id = np.ones(vocab_size, np.int32)
        if self.apply:
            pieces = vocabulary(spec)
            self.of_id[list(pieces.values())] = [len(piece) or 1 for piece in pieces]
            for token in spec["added_tokens"]:
                self.of_id[token["id"]] = len(token["content"].encode())

    def suit(self, text: bytes) -> bool:
        if not self._is_normalized or text.isascii():
            return self.apply
        return self.apply and unicodedata.is_normalized("NFC", text.decode())


class Parts:
    """Spans joined into what is encoded at once. `firsts` are the spans that begin a part."""

    def __init__(
        self, spans: Sequence[Any], is_text: NDArray[np.bool_], sizes: Ints, firsts: Ints
    ) -> None:
        self._sizes, self._spans = sizes, np.append(firsts, len(spans))
        self.counts, self.is_text = np.diff(self._spans), is_text[firsts]
        self.data = list(map(spans.__getitem__, firsts.tolist()))
        joined = np.flatnonzero(self.counts > 1)
        for number, a, b in zip(
            joined.tolist(), firsts[joined].tolist(), self._spans[joined + 1].tolist(), strict=True
        ):
            self.data[number] = b"".join(spans[a:b])

    def overlaps(
        self,
        encoded: Encoded,
        lengths: ByteLengths,
        located: dict[int, Located],
        reference: Reference,
    ) -> tuple[Ints, Ints]:
        """For each span, its first token and the one after its last."""
        sizes, spans, counts = self._sizes, self._spans, self.counts
        edges, tokens = offsets(lengths.of_id[encoded.ids]), offsets(encoded.lengths)
        before = offsets(sizes)
        within = before[:-1] - np.repeat(before[spans[:-1]], counts)
        starts = np.repeat(edges[tokens[:-1]], counts) + within
        ends = starts + sizes
        ends[spans[1:] - 1] = edges[tokens[1:]]
        firsts, stops = _overlapped(edges[:-1], edges[1:], starts, ends)
        # A space put in front, a byte that the vocabulary lacks: the lengths do not add up.
        is_off = (counts > 1) & (np.diff(edges[tokens]) != np.diff(before[spans]))
        for number in {*np.flatnonzero(is_off).tolist(), *located}:
            its = slice(spans[number], spans[number + 1])
            found = located.get(number) or reference.locate(self.data[number])
            inside = _overlapped(found.starts, found.ends, within[its], within[its] + sizes[its])
            firsts[its], stops[its] = (tokens[number] + side for side in inside)
        return np.where(sizes > 0, firsts, stops), stops


def _overlapped(
    token_starts: NDArray[Any], token_ends: NDArray[Any], starts: Ints, ends: Ints
) -> tuple[Ints, Ints]:
    return np.searchsorted(token_ends, starts, "right"), np.searchsorted(token_starts, ends, "left")


def share_out(firsts: Ints, stops: Ints, claims: Ints) -> Ints:
    """How many tokens each span gets, when a token that lies in several goes to one of them."""
    count = len(firsts)
    numbers = np.flatnonzero(stops > firsts)
    best = np.zeros(int(stops[-1]) + 1, np.int64)
    bids = claims[numbers] * count + (count - 1 - numbers)
    for token in (firsts[numbers], stops[numbers] - 1):
        np.maximum.at(best, token, bids)
    goes_later = count - 1 - best[stops[numbers] - 1] % count > numbers
    ends = np.zeros(count, np.int64)
    ends[numbers] = stops[numbers] - goes_later
    return np.diff(np.maximum.accumulate(ends), prepend=0)


def marks_of(
    lengths: Ints, styles: Ints, documents: Ints, table: list[SpanStyle], flags: list[int]
) -> Marks:
    """From spans, by their numbers in `table`, and with `flags` for each document."""
    kinds = np.array([(0, name_hash(s.name), s.weight, s.flags, s.sequence) for s in table], MARK)
    if (kinds["flags"] & TAKES_ONE).any():
        _hand_over(lengths, np.flatnonzero(kinds["flags"][styles] & TAKES_ONE), documents)
    kept = lengths > 0
    items, documents, lengths = kinds[styles[kept]], documents[kept], lengths[kept]
    begins = np.ones(len(items), bool)
    begins[1:] = (items[1:] != items[:-1]) | (documents[1:] != documents[:-1])
    begins |= items["flags"] & IMAGE > 0
    items, documents = items[begins], documents[begins]
    if len(items):
        items["length"] = np.add.reduceat(lengths, np.flatnonzero(begins))
        items["flags"] |= np.array(flags, np.uint8)[documents]
    return Marks(np.bincount(documents, minlength=len(flags)), items)


def _hand_over(lengths: Ints, takers: Ints, documents: Ints) -> None:
    full = np.flatnonzero(lengths)
    for taker, next_full in zip(
        takers.tolist(), np.searchsorted(full, takers).tolist(), strict=True
    ):
        if (
            next_full < len(full)
            and documents[giver := full[next_full]] == documents[taker]
            and lengths[giver]
        ):
            lengths[taker], lengths[giver] = 1, lengths[giver] - 1
