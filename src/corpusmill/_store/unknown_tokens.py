"""How much of a corpus its tokenizer could not write."""

from itertools import pairwise

import numpy as np

from corpusmill._store.documents import Documents
from corpusmill._store.table import Bools, DocumentTable
from corpusmill._tokenize.texts import TokenTexts

# Neighbouring documents are read together, since each stretch costs a remote corpus requests.
_STRETCHES, _DOCUMENTS_PER_STRETCH = 32, 32
_SAMPLED_TOKENS = 200_000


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
    is_counted = _counted_tokens(documents)[ids] | (ids == unknown)
    return float(weights[ids == unknown].sum() / weights[is_counted].sum())


def _even_sample(documents: Documents) -> DocumentTable:
    borders = np.unique(np.arange(_STRETCHES + 1) * len(documents) // _STRETCHES).tolist()
    return DocumentTable.joined(
        [documents.table(a, min(b, a + _DOCUMENTS_PER_STRETCH)) for a, b in pairwise(borders)]
    )


def _counted_tokens(documents: Documents) -> Bools:
    info, texts = documents.tokenizer, TokenTexts(documents.load_tokenizer())
    spellings = map(texts.bytes_of, range(info.vocab_size))
    if info.kind == "WordPiece":
        is_counted = np.array([spelling.startswith(b" ") for spelling in spellings])
    else:
        is_counted = np.array([not spelling.isspace() for spelling in spellings])
    is_counted[info.markers] = False
    return is_counted
