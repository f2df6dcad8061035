"""BERT's masking: of the chosen tokens, 80% become the mask, 10% a random token and 10% stay."""

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.hashing import draws
from corpusmill._rows.settings import RowSettings
from corpusmill._store.documents import Documents
from corpusmill._tokenize.words import WordBoundaries

IGNORED = -100


class Masker:
    def __init__(self, documents: Documents, settings: RowSettings) -> None:
        tokenizer = documents.tokenizer
        self._mask, self._probability = tokenizer.roles["mask"], settings.mask_probability
        self._is_target = np.ones(tokenizer.vocab_size, bool)
        self._is_target[tokenizer.special] = False
        self._ordinary = np.flatnonzero(self._is_target)
        if "unk" in tokenizer.roles:  # it stands for text, and may be all that a row holds
            self._is_target[tokenizer.roles["unk"]] = True
        self._words = None
        if settings.whole_word:
            self._words = WordBoundaries(documents.load_tokenizer())

    def mask(
        self, ids: NDArray[np.int64], is_text: NDArray[np.bool_], *key: object
    ) -> NDArray[np.int64]:
        """Mask `ids` in place and return the labels. A row with text always gets a target."""
        labels = np.full(len(ids), IGNORED, np.int64)
        places = np.flatnonzero(is_text & self._is_target[ids])
        if not len(places):
            return labels
        word_of = self._words.number(ids, places) if self._words else np.arange(len(places))
        rank, action, other = draws(3 * len(places), *key).reshape(3, -1)
        # Words are taken in random order, for as long as that brings the count nearer its aim.
        order = np.argsort(rank[: word_of[-1] + 1], kind="stable")
        sizes = np.bincount(word_of)[order]
        count = np.sum(np.cumsum(sizes) - sizes / 2 <= len(places) * self._probability)
        is_chosen = np.isin(word_of, order[: max(1, int(count))])
        chosen, tenth = places[is_chosen], action[word_of[is_chosen]] % 10
        labels[chosen] = ids[chosen]
        random = self._ordinary[other[is_chosen] % np.uint64(len(self._ordinary))]
        ids[chosen] = np.select([tenth < 8, tenth == 8], [self._mask, random], ids[chosen])
        return labels
