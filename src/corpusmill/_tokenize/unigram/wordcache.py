"""Texts to words, each distinct word to ids once, and the ids gathered."""

import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._base.units import MB
from corpusmill._tokenize.adapting import hide_special_pieces, is_greedy, matched_tokens
from corpusmill._tokenize.batches import Encoded, gathered, in_batches
from corpusmill._tokenize.canonical import Json
from corpusmill._tokenize.engines import Reference, UnfitError
from corpusmill._tokenize.hard_strings import probe
from corpusmill._tokenize.unigram.rules import START, Rules
from corpusmill._tokenize.unigram.viterbi import SEPARATOR, Viterbi

_FULL = 50 * MB  # of words and their ids
_ENTRY = 130  # bytes that Python adds to each
_TEXT_AT_ONCE, _WORDS_AT_ONCE = 1 << 18, 1 << 17  # bytes, of which the arrays take a multiple
_LONGEST = 1 << 11  # bytes: the search takes a step for each character of its longest word
_SLOT_BITS = 18
_LOW_BYTES = np.array([(1 << 8 * n) - 1 for n in range(9)], np.uint64)
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


class WordCache:
    name = "wordcache"
    library = "tokenizers"
    memory = 90 * MB

    def __init__(self, spec: Json, parse_special: bool, reference: Reference) -> None:
        if spec["model"].get("unk_id") is None:
            raise UnfitError("the tokenizer has no unknown token to be checked with")
        tokens = matched_tokens(spec, parse_special)
        self._reference, self._rules = reference, Rules(spec, tokens, reference.normalize)
        self.avoids = [token["content"].encode() for token in tokens if is_greedy(token)]
        marks = START, SEPARATOR.encode(), *(token["content"].encode() for token in tokens)
        self._is_unusual = re.compile(b"|".join(map(re.escape, marks))).search
        self._viterbi = None
        if self._rules.are_complete:
            model = (spec if parse_special else hide_special_pieces(spec))["model"]
            self._viterbi = Viterbi(model, self._rules, reference.normalize)

    @staticmethod
    def probe(code_point: int) -> bytes:
        """Also before each kind of cut, since a normalizer may drop it or join it to a space."""
        c = chr(code_point)
        return f"{c}\nx {c} ".encode() + probe(code_point)

    def renew(self) -> None:
        self._numbers: dict[bytes, int] = defaultdict(count().__next__)
        self._ids, self._edges = array("I"), array("q", [0])
        self._recent = np.zeros((1 << _SLOT_BITS, 3), np.uint64)
        self._size = 0

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        return Encoded.joined(map(self._encode, in_batches(texts, _TEXT_AT_ONCE)))

    def _encode(self, texts: Sequence[bytes]) -> Encoded:
        if self._size > _FULL:
            self.renew()
        data = START.join([b"", *texts]) + bytes(16)
        octets, known = np.frombuffer(data, np.uint8)[:-16], len(self._numbers)
        starts = self._rules.starts(octets)
        numbers = self._number(data, starts, np.diff(starts, append=len(octets)))
        new = list(islice(reversed(self._numbers), len(self._numbers) - known))[::-1]
        for words in in_batches(new, _WORDS_AT_ONCE):
            ids, lengths = self._learn(words)
            self._edges.frombytes((len(self._ids) + np.cumsum(lengths)).tobytes())
            self._ids.frombytes(ids.tobytes())
            self._size += ids.nbytes + sum(map(len, words)) + _ENTRY * len(words)
        edges = np.frombuffer(self._edges, np.int64)
        lengths = edges[numbers + 1] - (firsts := edges[numbers])
        ids = gathered(np.frombuffer(self._ids, np.uint32), firsts, lengths)
        return Encoded(ids, np.add.reduceat(lengths, np.flatnonzero(octets[starts] == START[0])))

    def _number(self, data: bytes, starts: Ints, sizes: Ints) -> Ints:
        """Most words are short and recent: a table finds those with no Python object for each.

        Its rows hold 15 bytes of a word, the word's size and its number.
        """
        eights: NDArray[np.uint64] = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
        low = eights[starts] & _LOW_BYTES.take(sizes, mode="clip")
        high = eights[starts + 8] & _LOW_BYTES[:8].take(sizes - 8, mode="clip")
        high |= (np.minimum(sizes, 16) << 56).view(np.uint64)
        slots = ((low * _SCATTER + high) * _SCATTER >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
        rows = self._recent.take(slots, axis=0)
        numbers: Ints = rows[:, 2].astype(np.int64)
        missed = np.flatnonzero((rows[:, 0] != low) | (rows[:, 1] != high))
        spans = zip(starts[missed].tolist(), (starts + sizes)[missed].tolist(), strict=True)
        number_of = self._numbers
        numbers[missed] = [number_of[data[start:stop]] for start, stop in spans]
        short = missed[sizes[missed] < 16]
        found = low[short], high[short], numbers[short].view(np.uint64)
        self._recent[slots[short]] = np.column_stack(found)
        return numbers

    def _learn(self, words: Sequence[bytes]) -> Encoded:
        if not self._viterbi:
            return self._ask_reference(words)
        usual = [b"" if len(w) > _LONGEST or self._is_unusual(w) else w for w in words]
        ours, is_unsure = self._viterbi.encode(usual)
        is_unsure |= ~np.fromiter(map(bool, usual), bool, len(usual))
        others = np.flatnonzero(is_unsure).tolist()
        return ours.replaced(others, self._ask_reference([words[i] for i in others]))

    def _ask_reference(self, words: Sequence[bytes]) -> Encoded:
        """A word from inside a text is put after another, whose ids are then dropped."""
        texts = [word[1:] if word.startswith(START) else b"x" + word for word in words]
        ids, lengths = self._reference.encode([b"x", *texts])
        kept = lengths[1:] - [0 if word.startswith(START) else lengths[0] for word in words]
        kept = kept.astype(np.int64)
        return Encoded(gathered(ids, np.cumsum(lengths)[1:] - kept, kept), kept)
