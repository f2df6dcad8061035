"""BERT's masking: of the chosen tokens, 80% become the mask, 10% a random token and 10% stay."""

import numpy as np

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
        # Unless whole words are masked, each token counts as a word.
        word_of = (
            self._words.word_numbers(ids, candidates) if self._words else np.arange(len(candidates))
        )
        order_draws, action_draws, id_draws = draws(3 * len(candidates), *key).reshape(3, -1)

        # Words are taken in random order, for as long as that brings the count nearer its aim.
        words = np.argsort(order_draws[: word_of[-1] + 1], kind="stable")
        sizes = np.bincount(word_of)[words]
        aim = len(candidates) * self._probability
        word_count = max(1, int(np.sum(np.cumsum(sizes) - sizes / 2 <= aim)))
        is_chosen = np.isin(word_of, words[:word_count])
        chosen = candidates[is_chosen]
        labels[chosen] = ids[chosen]

        # Each word draws a digit: 0 to 7 mask its tokens, 8 replaces them, and 9 leaves them.
        digits = action_draws[word_of[is_chosen]] % 10
        random_ids = self._ordinary_ids[id_draws[is_chosen] % np.uint64(len(self._ordinary_ids))]
        ids[chosen] = np.select([digits < 8, digits == 8], [self._mask_id, random_ids], ids[chosen])
        return labels
