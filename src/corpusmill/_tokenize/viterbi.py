"""Unigram's search for the best tokens, done in NumPy for thousands of words at once.

It is several times as fast as the reference. Each token has a score, its log probability, and a
word gets the tokens whose scores have the highest sum. Take the word " ab", which is written "▁ab",
and the tokens ▁ (-2), ▁a (-4), a (-3), ab (-2.5) and b (-3). A trie finds every token at every
position. The search then moves from left to right, and keeps the best sum up to each character:

    tokens that start at          best sum up to    ▁       a       b
    ▁    ▁ and ▁a                                   -2      -4
    a    a (-2 - 3) and ab (-2 - 2.5)               -2      -4      -4.5
    b    b (-4 - 3)                                 -2      -4      -4.5

Walking back from the last character gives ab, and before it ▁. Each line of the table is one step
of NumPy for all words together, so there are as many steps as the longest word has characters.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._tokenize.canonical import WHITE_SPACE, Json
from corpusmill._tokenize.engines import Encoded

Bools = NDArray[np.bool_]

SEPARATOR = "\ue000"  # It goes between words. Normalizers leave such a private-use character alone.
_UNKNOWN_PENALTY = 10.0  # As in SentencePiece, an unknown character scores this below the lowest.
# Sums that are closer than this are left to the reference, whose choice depends on its rounding.
_TIE_MARGIN = 1e-6
_HASH_MULTIPLIER = np.int64(0x1E3779B97F4A7C15)
_CODE_POINT_BITS = 21


def code_points(text: str) -> Ints:
    return np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.int64)


# The last entry is False, and stands for all higher code points too.
_IS_WHITE_SPACE = np.bincount(code_points(WHITE_SPACE), minlength=ord(WHITE_SPACE[-1]) + 2) > 0


class Trie:
    """Finds a vocabulary's tokens at every position of a text at once.

    The edges lie in a hash table with linear probing. A key is a pair (node, character), and the
    slot in which it lies is also the number of the node that it leads to. For a, ab and b:

        key             slot    token that ends there
        (root, "a")     s1      a
        (root, "b")     s2      b
        (s1, "b")       s3      ab

    In the text "abb", the first step looks up all three characters from the root, and finds a, b
    and b. The second looks up (s1, "b") and (s2, "b"), and finds ab at position 0.
    """

    def __init__(self, tokens: list[str]) -> None:
        codes = code_points("".join(tokens))
        lengths = np.fromiter(map(len, tokens), np.int64, len(tokens))
        self._bits = (len(codes) * 5 // 4 + 1024).bit_length()
        self._keys = np.full(1 << self._bits, -1, np.int64)  # A free slot holds -1.
        self._ids = np.full(1 << self._bits, -1, np.int32)
        self._root = 1 << self._bits  # No slot has this number.
        # Insert the first character of every token, then the second of those with one, and so on.
        ids, ends = np.flatnonzero(lengths), np.cumsum(lengths)
        positions, nodes = (ends - lengths)[ids], np.full(len(ids), self._root)
        while len(ids):
            nodes, _ = self._find_slots(nodes, codes[positions], insert=True)
            positions += 1
            continues = positions < ends[ids]
            self._ids[nodes[~continues]] = ids[~continues]
            ids, positions, nodes = ids[continues], positions[continues], nodes[continues]

    def matches(self, codes: Ints, is_last: Bools) -> Iterator[tuple[Ints, Ints]]:
        """Yield the starts and ids of the tokens of one character, then of two, and so on.

        No token runs past a character that `is_last`.
        """
        positions, nodes = np.arange(len(codes)), np.full(len(codes), self._root)
        depth = 0
        while len(positions):
            nodes, exists = self._find_slots(nodes, codes[positions], insert=False)
            ids = self._ids[nodes]
            complete = np.flatnonzero(ids >= 0)
            yield positions[complete] - depth, ids[complete].astype(np.int64)
            continuing = np.flatnonzero(exists & ~is_last[positions])
            positions, nodes = positions[continuing] + 1, nodes[continuing]
            depth += 1

    def _find_slots(self, nodes: Ints, codes: Ints, insert: bool) -> tuple[Ints, Bools]:
        """Return the slot in which each key lies or would lie, and whether it lies there."""
        keys = nodes << _CODE_POINT_BITS | codes
        slot_mask = len(self._keys) - 1
        slots = (keys * _HASH_MULTIPLIER >> (64 - self._bits)) & slot_mask
        stored = np.empty(len(keys), np.int64)
        pending: slice | Ints = slice(None)  # The first round takes all keys, and copies none.
        while True:
            tried = slots[pending]
            if not len(tried):
                return slots, stored >= 0
            if insert:
                is_free = self._keys[tried] < 0
                self._keys[tried[is_free]] = keys[pending][is_free]
            stored[pending] = occupants = self._keys[tried]
            collided = np.flatnonzero((occupants != keys[pending]) & (occupants >= 0))
            pending = collided if isinstance(pending, slice) else pending[collided]
            slots[pending] = (slots[pending] + 1) & slot_mask


class PreTokenizer(NamedTuple):
    """The steps of a pre-tokenizer that `Viterbi` can do itself."""

    space: str  # Metaspace writes a space as this character, usually ▁.
    drops_white_space: bool  # WhitespaceSplit comes first, so any white space counts as one space.
    isolates_newlines: bool  # Each newline is split from what is around it.


class _Candidates(NamedTuple):
    """Every token that fits somewhere, with the positions of its first and last character."""

    firsts: Ints
    lasts: Ints
    ids: Ints
    scores: NDArray[np.float64]


class Viterbi:
    """Normalizes, pre-tokenizes and encodes words under a Unigram model."""

    def __init__(
        self, model: Json, pre_tokenizer: PreTokenizer, normalize: Callable[[str], str]
    ) -> None:
        self._pre_tokenizer, self._normalize = pre_tokenizer, normalize
        self._trie = Trie([token for token, _ in model["vocab"]])
        self._scores = np.array([score for _, score in model["vocab"]], np.float64)
        self._unknown_id = model["unk_id"]
        self._has_byte_fallback = model.get("byte_fallback")

    def encode(self, words: list[bytes]) -> tuple[Encoded, Bools]:
        """Return the words' ids, and which words the reference must encode instead.

        No word may start a text, or hold an added token or `SEPARATOR`.
        """
        joined = SEPARATOR.encode().join([b"", *words, b""])
        codes = code_points(self._normalize(joined.decode()))
        is_separator = codes == ord(SEPARATOR)
        if np.count_nonzero(is_separator) != len(words) + 1:  # The normalizer changed a separator.
            nothing = Encoded(np.empty(0, np.uint32), np.zeros(len(words), np.int64))
            return nothing, np.ones(len(words), bool)
        codes, word_of, is_first = self._pre_tokenize(codes, is_separator)
        lasts, ids, is_tied = self._search(codes, is_first)

        is_unknown = ids == self._unknown_id
        needs_reference = np.zeros(len(words), bool)
        needs_reference[word_of[is_tied]] = True
        if self._has_byte_fallback:
            needs_reference[word_of[lasts[is_unknown]]] = True
        # Consecutive unknown characters of one pre-token make one token.
        pre_token = np.cumsum(is_first)[lasts]
        is_kept = np.ones(len(ids), bool)
        is_kept[1:] = ~(is_unknown[1:] & is_unknown[:-1] & (pre_token[1:] == pre_token[:-1]))
        lengths = np.bincount(word_of[lasts[is_kept]], minlength=len(words))
        return Encoded(ids[is_kept].astype(np.uint32), lengths), needs_reference

    def _pre_tokenize(self, codes: Ints, is_separator: Bools) -> tuple[Ints, Ints, Bools]:
        """Return the characters to search, the word of each, and whether it starts a pre-token.

        A word may have several pre-tokens, since normalizing can add spaces. No token spans two.
        """
        space = ord(self._pre_tokenizer.space)
        is_kept = ~is_separator
        is_space = codes == ord(" ")
        if self._pre_tokenizer.drops_white_space:
            is_space = _IS_WHITE_SPACE.take(codes, mode="clip")
            # White space remains only where an ordinary character follows it.
            is_kept &= ~(is_space & np.roll(is_space | is_separator | (codes == space), -1))
        word_of = (np.cumsum(is_separator) - 1)[is_kept]
        codes = np.where(is_space, space, codes)[is_kept]
        is_first = (codes == space) | (np.diff(word_of, prepend=-1) > 0)
        if self._pre_tokenizer.isolates_newlines:
            is_newline = codes == ord("\n")
            is_first |= is_newline | np.roll(is_newline, 1)
        return codes, word_of, is_first

    def _search(self, codes: Ints, is_first: Bools) -> tuple[Ints, Ints, Bools]:
        """Return each chosen token's last position and id, and which characters had a tie."""
        size = len(codes)
        is_last = np.roll(is_first, -1)
        firsts, lasts, ids, scores = self._candidates(codes, is_last)

        # A candidate's depth is how far into its pre-token it starts. Candidates of equal depth all
        # end on different characters, so one step can handle them together.
        positions = np.arange(size)
        pre_token_starts = np.maximum.accumulate(positions * is_first)
        depths = (positions - pre_token_starts)[firsts].astype(np.uint16)
        order = np.argsort(depths, kind="stable")
        # The extra position `size` stands before every pre-token, and its sum is 0.
        previous = np.where(depths > 0, firsts - 1, size)[order]
        lasts, scores = lasts[order], scores[order]

        best_sums = np.append(np.full(size, -np.inf), 0.0)
        best_candidates = np.zeros(size, np.int64)
        is_tied = np.zeros(size, bool)
        for start, stop in pairwise([0, *np.cumsum(np.bincount(depths)).tolist()]):
            sums = best_sums[previous[start:stop]] + scores[start:stop]
            ends = lasts[start:stop]
            gains = sums - best_sums[ends]
            is_tied[ends[np.abs(gains) < _TIE_MARGIN]] = True
            better = np.flatnonzero(gains > 0)
            best_sums[ends[better]] = sums[better]
            best_candidates[ends[better]] = start + better

        # Walk back from the end of every pre-token at once.
        ends_token = np.zeros(size, bool)
        ends = np.flatnonzero(is_last)
        while len(ends):
            ends_token[ends] = True
            ends = previous[best_candidates[ends]]
            ends = ends[ends < size]
        return np.flatnonzero(ends_token), ids[order[best_candidates[ends_token]]], is_tied

    def _candidates(self, codes: Ints, is_last: Bools) -> _Candidates:
        """Find all tokens that fit. A character that is no token by itself gets the unknown one."""
        by_length = list(self._trie.matches(codes, is_last))
        is_unknown = np.ones(len(codes), bool)
        if by_length:
            single_characters, _ = by_length[0]
            is_unknown[single_characters] = False
        unknown = np.flatnonzero(is_unknown)
        firsts = np.concatenate([unknown, *(starts for starts, _ in by_length)])
        lasts = np.concatenate([unknown, *(starts + n for n, (starts, _) in enumerate(by_length))])
        unknown_ids = np.full(len(unknown), self._unknown_id)
        ids = np.concatenate([unknown_ids, *(ids for _, ids in by_length)])
        scores = self._scores[ids]
        scores[: len(unknown)] = self._scores.min() - _UNKNOWN_PENALTY
        return _Candidates(firsts, lasts, ids, scores)
