"""Pairs from text that has none: a passage of a document, and a few words of it as the query."""

import math
import random
import re

import numpy as np

from corpusmill._base.hashing import seed_of
from corpusmill._search.pairs import UNSPACED, plain
from corpusmill._search.records import Records
from corpusmill._tasks.examples import Example

_PASSAGE_BYTES = 600
_MOST_PASSAGES = 50_000
_ENOUGH_PAIRS, _MOST_QUERIES = 4096, 8  # In a small text, each passage gets several queries.
_QUERY_WORDS = (5, 20)
# A script without spaces has a word every few characters.
_WORD = re.compile(rf"[{UNSPACED}]{{1,3}}|[^\s{UNSPACED}]+")


def pairs_of_pieces(records: Records, seed: int) -> list[Example]:
    passages = list({plain(text): text for text in _even_sample(records)}.values())
    count = min(_MOST_QUERIES, math.ceil(_ENOUGH_PAIRS / max(1, len(passages))))
    pairs = []
    for passage in passages:
        words = [word.span() for word in _WORD.finditer(passage)]
        draw = random.Random(seed_of("pieces", seed, passage)).random
        for _ in range(count if len(words) > 1 else 0):
            least, most = _QUERY_WORDS
            size = min(least + int(draw() * (most + 1 - least)), len(words) // 2)
            first = int(draw() * (len(words) + 1 - size))
            query = passage[words[first][0] : words[first + size - 1][1]]
            pairs.append(Example((query,), (passage,)))
    return list(dict.fromkeys(pairs))


def _even_sample(records: Records) -> list[str]:
    """Cut each document into equal passages, and read every so many of them."""
    documents = records.documents
    size = max(1, round(_PASSAGE_BYTES * documents.tokens / max(1, documents.text_bytes)))
    total = sum(int((-(-table.lengths // size)).sum()) for table in records.tables())
    stride, passed, texts = max(1, math.ceil(total / _MOST_PASSAGES)), 0, []
    for table in records.tables():
        counts = -(-table.lengths // size)
        ends = np.cumsum(counts)
        taken = np.arange(-passed % stride, counts.sum(), stride)
        passed += int(counts.sum())
        if not len(taken):
            continue
        rows = np.searchsorted(ends, taken, "right")
        lengths, parts = table.lengths[rows], counts[rows]
        part = taken - (ends[rows] - parts)
        starts, stops = lengths * part // parts, lengths * (part + 1) // parts
        found = documents.gather(table.starts[rows] + starts, stops - starts)
        for ids, is_first, is_last in zip(found, starts == 0, stops == lengths, strict=True):
            text = records.decode(ids)
            # A cut falls inside a word, which goes.
            text = text if is_first else re.sub(r"^\S{1,30}\s", "", text)
            texts.append((text if is_last else re.sub(r"\s\S{1,30}$", "", text)).strip())
    return texts
