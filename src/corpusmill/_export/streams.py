"""The formats that are one stream of whole documents: Megatron-LM's, nanoGPT's and llm.c's."""

import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._export.outputs import GrowingFile, Output, WholeFile, shards, slices
from corpusmill._rows.layout import Framing, Layout
from corpusmill._rows.order import Order, block_rows
from corpusmill._rows.packing import BinPacker
from corpusmill._rows.plan import RowPlan
from corpusmill._rows.selection import Selection
from corpusmill._store.documents import Documents

_LONGEST = 2**31 - 1
_BLOCK_TOKENS = 1 << 22
_MEGATRON_UINT16_BELOW = 65500
_LLMC_HEADS = {2: (20240520, 1), 4: (20240801, 7)}  # by the bytes of an id


class Stream:
    """Framed documents by their position, in corpus order or shuffled."""

    def __init__(
        self, documents: Documents, framing: Framing, selection: Selection, seed: int | None
    ) -> None:
        self._documents, self._framing = documents, framing
        self.plan = RowPlan(documents, Layout(_LONGEST, framing, BinPacker, selection=selection))
        self.mean = max(1, self.plan.account.filled // max(len(self.plan), 1))
        self._block = block_rows(self.mean)
        self._order = None if seed is None else Order(len(self.plan), self._block, seed)
        self.batches = list(slices(range(len(self.plan)), _BLOCK_TOKENS // self.mean))

    def _pieces(self, positions: range) -> NDArray[Any]:
        if self._order is None:
            return self.plan.pieces(positions.start, positions.stop)[0]
        rows, size = self._order.rows_at(positions), self._block
        blocks, which = np.unique(rows // size, return_inverse=True)
        found = [
            self.plan.pieces(b * size, min(b * size + size, len(self.plan)))[0]
            for b in blocks.tolist()
        ]
        return np.asarray(np.concatenate(found)[which * size + rows % size])

    def lengths(self, positions: range) -> NDArray[np.int64]:
        pieces = self._pieces(positions)
        return np.asarray(
            pieces["length"] + (pieces["head"][:, 1] + pieces["tail"][:, 1]).astype(np.int64)
        )

    def ids(self, positions: range, dtype: str) -> NDArray[Any]:
        pieces = self._pieces(positions)
        head, tail = (np.array(ids, dtype) for ids in self._framing[:2])
        bodies = self._documents.gather(pieces["start"], pieces["length"])
        frames = zip(
            pieces["head"][:, 1].tolist(), bodies, pieces["tail"][:, 1].tolist(), strict=True
        )
        arrays = [part for a, body, b in frames for part in (head[:a], body, tail[:b])]
        return np.concatenate(arrays, dtype=dtype, casting="unsafe")

    def blocks(self, dtype: str, first: int) -> Iterator[bytes]:
        return (self.ids(batch, dtype).tobytes() for batch in self.batches[first:])


def megatron(stream: Stream, split: str, vocab_size: int) -> list[Output]:
    dtype = "<u2" if vocab_size < _MEGATRON_UINT16_BELOW else "<i4"
    return [
        GrowingFile(f"{split}.bin", partial(stream.blocks, dtype)),
        WholeFile(f"{split}.idx", partial(write_megatron_index, stream, np.dtype(dtype).itemsize)),
    ]


def write_megatron_index(stream: Stream, width: int, path: Path) -> None:
    count, before = len(stream.plan), 0
    with path.open("wb") as file:
        file.write(
            struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8 if width == 2 else 4, count, count + 1)
        )
        for batch in stream.batches:
            file.write(stream.lengths(batch).astype("<i4").tobytes())
        for batch in stream.batches:
            sizes = stream.lengths(batch) * width
            file.write((before + np.cumsum(sizes) - sizes).astype("<i8").tobytes())
            before += int(sizes.sum())
        for numbers in slices(range(count + 1), _BLOCK_TOKENS):
            file.write(np.arange(numbers.start, numbers.stop, dtype="<i8").tobytes())


def nanogpt(stream: Stream, split: str) -> list[Output]:
    return [GrowingFile(f"{split}.bin", partial(stream.blocks, "<u2"))]


def llmc(stream: Stream, split: str, vocab_size: int, shard_tokens: int) -> list[Output]:
    write = partial(_write_llmc, stream, "<u2" if vocab_size <= 1 << 16 else "<u4")
    ranges = enumerate(shards(len(stream.plan), shard_tokens // stream.mean))
    return [WholeFile(f"{split}_{n:06}.bin", partial(write, positions)) for n, positions in ranges]


def _write_llmc(stream: Stream, dtype: str, positions: range, path: Path) -> None:
    batches = list(slices(positions, len(stream.batches[0])))
    count = sum(int(stream.lengths(batch).sum()) for batch in batches)
    if count > _LONGEST:
        raise CorpusmillError(
            f"A file would hold {count:,} tokens, and llm.c reads fewer than 2^31. "
            "Lower --shard-tokens."
        )
    head = np.zeros(256, "<i4")
    head[:3] = *_LLMC_HEADS[np.dtype(dtype).itemsize], count
    with path.open("wb") as file:
        file.write(head.tobytes())
        for batch in batches:  # each document's end token moves in front of it
            file.write(np.roll(stream.ids(batch, dtype), 1).tobytes())
