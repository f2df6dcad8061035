"""Telling from ids alone which tokens make up one word."""

import unicodedata

import numpy as np
from numpy.typing import NDArray

from corpusmill._tokenize.texts import TokenTexts
from corpusmill._tokenize.tokenizer import Tokenizer

_LONGEST = 16  # tokens: a script without spaces must not turn a whole sentence into one word


def _is_in_word(character: str) -> bool:
    """U+FFFD is what a token that holds only part of a character decodes to."""
    return character == "\ufffd" or unicodedata.category(character)[0] in "LNM"


class WordBoundaries:
    def __init__(self, tokenizer: Tokenizer) -> None:
        texts = TokenTexts(tokenizer)
        self._joins_left = np.zeros(tokenizer.info.vocab_size, bool)
        self._joins_right = np.zeros(tokenizer.info.vocab_size, bool)
        for id in texts.pieces:
            text = texts.bytes_of(id).decode(errors="replace") or " "
            self._joins_left[id] = _is_in_word(text[0])
            self._joins_right[id] = _is_in_word(text[-1]) or text == " "

    def number(self, ids: NDArray[np.int64], places: NDArray[np.int64]) -> NDArray[np.int64]:
        """For the tokens at `places`, the number of the word that each belongs to."""
        tokens = ids[places]
        joined = self._joins_right[tokens[:-1]] & self._joins_left[tokens[1:]]
        begins = np.concatenate([[True], ~joined | (np.diff(places) > 1)])
        steps = np.arange(len(places))
        within = steps - np.maximum.accumulate(np.where(begins, steps, 0))
        return np.asarray(np.cumsum(within % _LONGEST == 0) - 1)
