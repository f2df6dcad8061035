"""BERT's masking: of the chosen tokens, 80% become the mask, 10% a random token and 10% stay."""

import math

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._base.hashing import draws
from corpusmill._rows.settings import RowSettings
from corpusmill._store.documents import Documents
from corpusmill._store.table import Bools
from corpusmill._tokenize.texts import WordBoundaries

IGNORED = -100  # A token with this label has no loss.


class Masker:
    """Chooses and hides the tokens that a masked model must predict."""

    def __init__(self, documents: Documents, settings: RowSettings) -> None:
        tokenizer = documents.tokenizer
        self._mask_id = tokenizer.roles["mask"]
        self._probability = settings.mask_probability
        self._is_maskable = np.ones(tokenizer.vocab_size, bool)
        self._is_maskable[tokenizer.special] = False
        self._ordinary_ids = np.flatnonzero(self._is_maskable)
        if "unk" in tokenizer.roles:  # It stands for text, and may be all that a row holds.
            self._is_maskable[tokenizer.roles["unk"]] = True
        self._words = WordBoundaries(documents.load_tokenizer()) if settings.whole_word else None

    def mask(self, ids: Ints, is_text: Bools, *key: object) -> Ints:
        """Mask `ids` in place and return the labels. `key` decides every random choice.

        A row with text always gets at least one target.
        """
        labels = np.full(len(ids), IGNORED, np.int64)
        candidates = np.flatnonzero(is_text & self._is_maskable[ids])
        if not len(candidates):
            return labels
        order_draws, action_draws, id_draws = draws(3 * len(candidates), *key).reshape(3, -1)
        picks, words = self._choose(ids, candidates, order_draws)
        chosen = candidates[picks]
        labels[chosen] = ids[chosen]

        # Each word draws a digit: 0 to 7 mask its tokens, 8 replaces them, and 9 leaves them.
        digits = action_draws[words] % 10
        ids[chosen[digits < 8]] = self._mask_id
        replaced = picks[digits == 8]
        ids[candidates[replaced]] = self._ordinary_ids[id_draws[replaced] % len(self._ordinary_ids)]
        return labels

    def _choose(self, ids: Ints, candidates: Ints, order: NDArray[np.uint64]) -> tuple[Ints, Ints]:
        """Take words in random order, for as long as that brings the count nearer its aim.

        Return the indices of the chosen candidates, and the number of each one's word.
        """
        aim = len(candidates) * self._probability
        if not self._words:  # Each token counts as a word, so nothing has to be sorted or summed.
            count = max(1, math.floor(aim - 0.5) + 1)
            picks = order.argpartition(count - 1)[:count]
            return picks, picks
        word_of = self._words.word_numbers(ids, candidates)
        words = np.argsort(order[: word_of[-1] + 1], kind="stable")
        sizes = np.bincount(word_of)[words]
        is_chosen = np.zeros(len(words), bool)
        is_chosen[words[: max(1, np.count_nonzero(np.cumsum(sizes) - sizes / 2 <= aim))]] = True
        picks = np.flatnonzero(is_chosen[word_of])
        return picks, word_of[picks]
