"""The commonest rows, a batch at a time: causal ones, of documents without marks.

They equal what laying them out gives, which takes five times as long.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from corpusmill._rows.block import Block
from corpusmill._rows.collating import Together
from corpusmill._rows.layout import Layout
from corpusmill._rows.masking import IGNORED
from corpusmill._rows.planning import JOINED


def plain_rows(rows: Sequence[tuple[Block, int]], layout: Layout, pad: int) -> Together:
    head, tail, size = layout.framing.head, layout.framing.tail, layout.seq_len
    # End to end, since NumPy is quickest with one dimension.
    ids, positions = np.empty(len(rows) * size, np.int64), np.empty(len(rows) * size, np.int64)
    counting, starts, blanks, at = np.arange(size), [], [], 0
    for block, row in rows:
        tokens, end = block.tokens, at + size
        for first, _, source, length, head_from, head_to, tail_from, tail_to in block.pieces(row):
            if not source & JOINED:
                if layout.gap and at > end - size:
                    blanks.append(slice(at, at := at + layout.gap))
                starts.append(begins := at)
            for token in head[head_from:head_to]:
                ids[at], at = token, at + 1
            ids[at : at + length], at = tokens[first : first + length], at + length
            for token in tail[tail_from:tail_to]:
                ids[at], at = token, at + 1
            positions[begins:at] = counting[: at - begins]
        if at < end:
            blanks.append(slice(at, at := end))
    labels, attention = ids.copy(), np.ones(len(ids), np.int64)
    labels[starts] = IGNORED
    for blank in blanks:
        ids[blank], labels[blank], positions[blank], attention[blank] = pad, IGNORED, 0, 0
    arrays: dict[str, Any] = {
        "input_ids": ids,
        "labels": labels,
        "position_ids": positions,
        "attention_mask": attention,
    }
    return Together({name: array.reshape(-1, size) for name, array in arrays.items()})
