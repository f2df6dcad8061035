"""The best pieces for thousands of words at once, several times as fast as the reference."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._tokenize.batches import Encoded
from corpusmill._tokenize.canonical import WHITE_SPACE, Json
from corpusmill._tokenize.unigram.rules import Rules
from corpusmill._tokenize.unigram.trie import Trie, codes_of

Flags = NDArray[np.bool_]

SEPARATOR = "\ue000"  # for private use, so normalizers leave it alone
_UNKNOWN_PENALTY = 10.0  # as in SentencePiece
# Closer scores are left to the reference, whose choice hangs on how it parses and rounds them.
_TIE = 1e-6
_IS_BLANK = np.bincount(codes_of(WHITE_SPACE), minlength=ord(WHITE_SPACE[-1]) + 2) > 0


class Viterbi:
    def __init__(self, model: Json, rules: Rules, normalize: Callable[[str], str]) -> None:
        self._rules, self._normalize = rules, normalize
        self._trie = Trie([piece for piece, _ in model["vocab"]])
        self._scores = np.array([score for _, score in model["vocab"]], np.float64)
        self._unknown, self._spells_bytes = model["unk_id"], model.get("byte_fallback")

    def encode(self, words: list[bytes]) -> tuple[Encoded, Flags]:
        """Words from inside a text, with no added token or `SEPARATOR`. Also tells which failed."""
        joined = SEPARATOR.encode().join([b"", *words, b""])
        codes = codes_of(self._normalize(joined.decode()))
        is_separator = codes == ord(SEPARATOR)
        lengths, is_unsure = np.zeros(len(words), np.int64), np.ones(len(words), bool)
        if np.count_nonzero(is_separator) != len(words) + 1:
            return Encoded(np.empty(0, np.uint32), lengths), is_unsure
        codes, word, is_first = self._pre_tokenized(codes, is_separator)
        lasts, ids, is_tied = self._best(codes, is_first)
        is_unknown = ids == self._unknown
        is_unsure[:] = False
        is_unsure[word[is_tied]] = True
        if self._spells_bytes:
            is_unsure[word[lasts[is_unknown]]] = True
        # Unknown characters in a row make one token.
        part = np.cumsum(is_first)[lasts]
        is_kept = np.ones(len(ids), bool)
        is_kept[1:] = ~(is_unknown[1:] & is_unknown[:-1] & (part[1:] == part[:-1]))
        lengths = np.bincount(word[lasts[is_kept]], minlength=len(words))
        return Encoded(ids[is_kept].astype(np.uint32), lengths), is_unsure

    def _pre_tokenized(self, codes: Ints, is_separator: Flags) -> tuple[Ints, Ints, Flags]:
        """The characters, the word of each, and those that no piece may reach back from."""
        space, is_kept = ord(self._rules.space), ~is_separator
        is_blank = codes == 32
        if self._rules.drops_spaces:
            is_blank = _IS_BLANK.take(codes, mode="clip")
            is_kept &= ~(is_blank & np.roll(is_blank | is_separator | (codes == space), -1))
        word = (np.cumsum(is_separator) - 1)[is_kept]
        codes = np.where(is_blank, space, codes)[is_kept]
        is_first = (codes == space) | (np.diff(word, prepend=-1) > 0)
        if self._rules.isolates_lines:
            is_first |= (codes == 10) | np.roll(codes == 10, 1)
        return codes, word, is_first

    def _best(self, codes: Ints, is_first: Flags) -> tuple[Ints, Ints, Flags]:
        """The last character and the id of each chosen piece, and the characters with a tie."""
        size, is_last = len(codes), np.roll(is_first, -1)
        starts, lasts, ids, scores = self._candidates(codes, is_last)
        # The pieces that start equally far into their words all end apart, so they go together.
        places = np.arange(size)
        depths = (places - np.maximum.accumulate(places * is_first))[starts].astype(np.uint16)
        order = np.argsort(depths, kind="stable")
        befores = np.where(depths > 0, starts - 1, size)[order]
        lasts, scores = lasts[order], scores[order]
        best = np.append(np.full(size, -np.inf), 0.0)
        chosen, is_tied = np.zeros(size, np.int64), np.zeros(size, bool)
        for a, b in pairwise([0, *np.cumsum(np.bincount(depths)).tolist()]):
            totals, ends = best[befores[a:b]] + scores[a:b], lasts[a:b]
            gains = totals - best[ends]
            is_tied[ends[np.abs(gains) < _TIE]] = True
            better = np.flatnonzero(gains > 0)
            best[ends[better]], chosen[ends[better]] = totals[better], a + better
        is_on_path, at = np.zeros(size, bool), np.flatnonzero(is_last)
        while len(at := at[at < size]):
            is_on_path[at] = True
            at = befores[chosen[at]]
        return np.flatnonzero(is_on_path), ids[order[chosen[is_on_path]]], is_tied

    def _candidates(
        self, codes: Ints, is_last: Flags
    ) -> tuple[Ints, Ints, Ints, NDArray[np.float64]]:
        """The first and last character, the id and the score of every piece that fits."""
        found = list(self._trie.matches(codes, is_last))
        is_unknown = np.ones(len(codes), bool)
        if found:
            is_unknown[found[0][0]] = False
        unknown = np.flatnonzero(is_unknown)
        starts = np.concatenate([unknown, *(at for at, _ in found)])
        lasts = np.concatenate([unknown, *(at + more for more, (at, _) in enumerate(found))])
        ids = np.concatenate([np.full(len(unknown), self._unknown), *(ids for _, ids in found)])
        scores = self._scores[ids]
        scores[: len(unknown)] = self._scores.min() - _UNKNOWN_PENALTY
        return starts, lasts, ids, scores
