"""How well stored ids stand for their text: the bytes of each, and the share that is unknown."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._store.documents import Documents
from corpusmill._store.table import Bools, DocumentTable
from corpusmill._tokenize.texts import TokenTexts
from corpusmill._tokenize.tokenizer import Tokenizer

# Neighbouring documents are read together, since each stretch costs a remote corpus requests.
_STRETCHES, _DOCUMENTS_PER_STRETCH = 32, 32
_SAMPLED_TOKENS = 200_000


class TokenSizes:
    """Gives each token the bytes that it spells, and a special token none, for bits per byte.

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


def unknown_share(documents: Documents) -> float:
    """Return the share of unknown tokens, from 0 to 1, in an even sample of the documents.

    One unknown token can stand for a whole word, so the tokens that only continue a word under
    WordPiece are not counted, and neither are bare spaces and markers.
    """
    info = documents.tokenizer
    unknown = info.roles.get("unk")
    # A byte-level tokenizer can write anything, and may give its EOS this role too.
    if unknown is None or unknown in (info.eos, info.roles.get("bos")) or not len(documents):
        return 0.0
    table = _even_sample(documents)
    lengths = np.minimum(table.lengths, _SAMPLED_TOKENS // len(table))
    ids = np.concatenate(documents.gather(table.starts + (table.lengths - lengths) // 2, lengths))
    if unknown not in ids:
        return 0.0
    # The middle of a long document stands for all of it.
    weights = np.repeat(table.lengths / np.maximum(lengths, 1), lengths)
    is_counted = _are_counted(ids, documents) | (ids == unknown)
    return float(weights[ids == unknown].sum() / weights[is_counted].sum())


def _even_sample(documents: Documents) -> DocumentTable:
    borders = sorted({index * len(documents) // _STRETCHES for index in range(_STRETCHES + 1)})
    return DocumentTable.joined(
        [documents.table(a, min(b, a + _DOCUMENTS_PER_STRETCH)) for a, b in pairwise(borders)]
    )


def _are_counted(ids: NDArray[Any], documents: Documents) -> Bools:
    info, texts = documents.tokenizer, TokenTexts(documents.load_tokenizer())
    is_counted, is_wordpiece = np.zeros(info.vocab_size, bool), info.kind == "WordPiece"
    for id in np.flatnonzero(np.bincount(ids)).tolist():
        spelling = texts.bytes_of(id)
        is_counted[id] = spelling.startswith(b" ") if is_wordpiece else not spelling.isspace()
    is_counted[info.markers] = False
    return is_counted.take(ids)
