"""Which tokens belong to which span, once the spans have been encoded together."""

import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._encode.canonical import Json, steps_of
from corpusmill._encode.spans import IMAGE, MARK, Marks, Style, name_hash
from corpusmill._encode.tokenizer import vocabulary

Ints = NDArray[np.int64]
_SPLITS_ONLY = {"ByteLevel", "Split", "Digits", "Punctuation"}


class ByteLengths:
    """Under byte-level BPE the tokens' lengths add up to the text, so no engine needs offsets."""

    def __init__(self, spec: Json, vocab_size: int) -> None:
        splitters = {step["type"] for step in steps_of(spec.get("pre_tokenizer"))}
        normalizers = [step["type"] for step in steps_of(spec.get("normalizer"))]
        self._is_normalized = bool(normalizers)
        self.apply = "ByteLevel" in splitters and splitters <= _SPLITS_ONLY
        self.apply &= normalizers in ([], ["NFC"])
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


def overlapped(
    token_starts: NDArray[Any], token_ends: NDArray[Any], starts: Ints, ends: Ints
) -> tuple[Ints, Ints]:
    """For each span, its first token and the one after its last."""
    return np.searchsorted(token_ends, starts, "right"), np.searchsorted(token_starts, ends, "left")


def share_out(firsts: Ints, stops: Ints, claims: Ints) -> Ints:
    """How many tokens each span gets, when a token that lies in several goes to one of them."""
    count = len(firsts)
    numbers = np.flatnonzero(stops > firsts)
    best = np.zeros(int(stops[-1]) + 1, np.int64)
    bids = claims[numbers] * count + (count - 1 - numbers)
    for token in (firsts[numbers], stops[numbers] - 1):
        np.maximum.at(best, token, bids)
    goes_later = np.zeros(count, bool)
    goes_later[numbers] = count - 1 - best[stops[numbers] - 1] % count > numbers
    return np.diff(np.maximum.accumulate(stops - goes_later), prepend=0)


def marks_of(
    lengths: Ints, styles: Ints, documents: Ints, table: list[Style], flags: list[int]
) -> Marks:
    """From spans, by their numbers in `table`, and with `flags` for each document."""
    kinds = np.array([(0, name_hash(s.name), s.weight, s.flags, s.sequence) for s in table], MARK)
    kept = (lengths > 0) & (styles >= 0)
    items, documents, lengths = kinds[styles[kept]], documents[kept], lengths[kept]
    begins = np.ones(len(items), bool)
    begins[1:] = (items[1:] != items[:-1]) | (documents[1:] != documents[:-1])
    begins |= items["flags"] & IMAGE > 0
    items, documents = items[begins], documents[begins]
    if len(items):
        items["length"] = np.add.reduceat(lengths, np.flatnonzero(begins))
        items["flags"] |= np.array(flags, np.uint8)[documents]
    return Marks(np.bincount(documents, minlength=len(flags)), items)
