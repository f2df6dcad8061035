"""BERT's masking: of the chosen tokens, 80% become the mask, 10% a random token and 10% stay."""

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.hashing import draws
from corpusmill._encode.tokenizer import TokenizerInfo

IGNORED = -100


class Masker:
    def __init__(self, tokenizer: TokenizerInfo, probability: float) -> None:
        self._mask, self._probability = tokenizer.roles["mask"], probability
        self._is_target = np.ones(tokenizer.vocab_size, bool)
        self._is_target[tokenizer.special] = False
        self._ordinary = np.flatnonzero(self._is_target)
        if "unk" in tokenizer.roles:  # it stands for text, and may be all that a row holds
            self._is_target[tokenizer.roles["unk"]] = True

    def mask(
        self, ids: NDArray[np.int64], is_text: NDArray[np.bool_], *key: object
    ) -> NDArray[np.int64]:
        """Mask `ids` in place and return the labels. The count is fixed, and never zero."""
        candidates = np.flatnonzero(is_text & self._is_target[ids])
        count = min(len(candidates), max(1, round(len(candidates) * self._probability)))
        random = draws(len(candidates) + 2 * count, *key)
        chosen = candidates[np.argsort(random[: len(candidates)], kind="stable")[:count]]
        action, word = random[len(candidates) :].reshape(2, count)
        labels = np.full(len(ids), IGNORED, np.int64)
        labels[chosen] = ids[chosen]
        other = self._ordinary[word % np.uint64(len(self._ordinary))]
        ids[chosen] = np.where(
            action % 10 < 8, self._mask, np.where(action % 10 == 8, other, ids[chosen])
        )
        return labels
