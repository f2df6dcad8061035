"""How many bytes of text stored ids stand for, which turns a loss into bits per byte."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._store.documents import Documents
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._tokenize.tokenizer import Tokenizer


class TokenSizes:
    """Gives each token the bytes that it spells, and a special token none.

    WordPiece drops the spaces, so what its tokens spell is not the text. There every token gets
    the mean size, which the corpora know.
    """

    def __init__(self, tokenizer: Tokenizer, corpora: Sequence[Documents]) -> None:
        info, texts = tokenizer.info, TokenTexts(tokenizer)
        text_bytes = sum(corpus.text_bytes for corpus in corpora)
        if texts.keeps_spaces or not text_bytes:
            self._by_id = np.array(
                [len(texts.bytes_of(id)) for id in range(info.vocab_size)], float
            )
        else:
            tokens = sum(corpus.tokens - corpus.holds["markers"] for corpus in corpora)
            self._by_id = np.full(info.vocab_size, text_bytes / max(1, tokens))
        self._by_id[info.markers] = 0

    def of(self, ids: NDArray[Any]) -> NDArray[np.float64]:
        return self._by_id.take(ids)
