"""The formats that are one stream of whole documents: Megatron-LM's, nanoGPT's and llm.c's."""

import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import CorpusmillError
from corpusmill._export.outputs import (
    GrowingFile,
    Output,
    SplitOutputs,
    SplitRequest,
    WholeFile,
    even_shards,
    slices,
)
from corpusmill._rows.layout import Framing, Layout, subset_of
from corpusmill._rows.order import Order, block_rows
from corpusmill._rows.packing import BinPacker
from corpusmill._rows.plan import RowPlan

_INT32_MAX = 2**31 - 1
_BLOCK_TOKENS = 1 << 22  # About this many tokens are read and written at a time.
_MEGATRON_UINT16_BELOW = 65500  # Megatron-LM stores the ids of larger vocabularies as int32.
_MEGATRON_DTYPE_CODES = {"<u2": 8, "<i4": 4}
_LLMC_MAGIC_AND_VERSION = {"<u2": (20240520, 1), "<u4": (20240801, 7)}


class DocumentStream:
    """A split's documents, each with its frame, in corpus order or shuffled.

    A position counts documents in that order. The stream uses a plan whose rows are so long that
    each holds one whole document, and so it filters, frames and shuffles just as training does.
    """

    def __init__(self, request: SplitRequest, framing: Framing) -> None:
        self._documents = request.documents
        self._framing = framing
        subset = subset_of(request.rows, request.per_document)
        layout = Layout(_INT32_MAX, framing, BinPacker, subset=subset)
        self.plan = RowPlan(request.documents, layout)
        self.mean_length = max(1, self.plan.account.filled // max(len(self), 1))
        self._shuffle_block = block_rows(self.mean_length)
        self._order = None
        if request.shuffle:
            self._order = Order(len(self), self._shuffle_block, request.rows.seed)
        self.block_positions = list(slices(range(len(self)), _BLOCK_TOKENS // self.mean_length))

    def __len__(self) -> int:
        return len(self.plan)

    def _pieces(self, positions: range) -> NDArray[Any]:
        """Return the plan's entry for each position. Each row block is read from it once."""
        if self._order is None:
            return self.plan.pieces(positions.start, positions.stop)[0]
        rows, size = self._order.rows_at(positions), self._shuffle_block
        blocks, block_of_row = np.unique(rows // size, return_inverse=True)
        pieces = [
            self.plan.pieces(first, min(first + size, len(self)))[0]
            for first in (blocks * size).tolist()
        ]
        return np.asarray(np.concatenate(pieces)[block_of_row * size + rows % size])

    def lengths(self, positions: range) -> NDArray[np.int64]:
        """Return the length of each document, with its frame."""
        pieces = self._pieces(positions)
        frames = (pieces["head"][:, 1] + pieces["tail"][:, 1]).astype(np.int64)
        return np.asarray(pieces["length"] + frames)

    def ids(self, positions: range, dtype: str) -> NDArray[Any]:
        """Return the framed documents, end to end."""
        pieces = self._pieces(positions)
        head, tail = np.array(self._framing.head, dtype), np.array(self._framing.tail, dtype)
        bodies = self._documents.gather(pieces["start"], pieces["length"])
        head_stops, tail_stops = pieces["head"][:, 1].tolist(), pieces["tail"][:, 1].tolist()
        arrays: list[NDArray[Any]] = []
        for head_stop, body, tail_stop in zip(head_stops, bodies, tail_stops, strict=True):
            arrays += head[:head_stop], body, tail[:tail_stop]
        return np.concatenate(arrays, dtype=dtype, casting="unsafe")

    def blocks(self, dtype: str, first: int) -> Iterator[bytes]:
        """Yield the stream's bytes from the block `first` on, as a `GrowingFile` needs them."""
        return (self.ids(block, dtype).tobytes() for block in self.block_positions[first:])


def _framing(request: SplitRequest) -> Framing:
    return Framing.of(request.documents.tokenizer, "causal")


def _stem(request: SplitRequest) -> str:
    return "val" if request.rows.split == "validation" else "train"


def nanogpt_outputs(request: SplitRequest) -> SplitOutputs:
    """Describe one file of bare 16-bit ids."""
    stream = DocumentStream(request, _framing(request))
    output = GrowingFile(f"{_stem(request)}.bin", partial(stream.blocks, "<u2"))
    return SplitOutputs([output], stream.plan)


def megatron_outputs(request: SplitRequest) -> SplitOutputs:
    """Describe one file of bare ids, and the index that says where each document lies in it."""
    stream = DocumentStream(request, _framing(request))
    dtype = "<u2" if request.documents.tokenizer.vocab_size < _MEGATRON_UINT16_BELOW else "<i4"
    outputs: list[Output] = [
        GrowingFile(f"{_stem(request)}.bin", partial(stream.blocks, dtype)),
        WholeFile(f"{_stem(request)}.idx", partial(_write_megatron_index, stream, dtype)),
    ]
    return SplitOutputs(outputs, stream.plan)


def _write_megatron_index(stream: DocumentStream, dtype: str, path: Path) -> None:
    """Write a header, each sequence's length, each one's byte offset, and the documents' bounds.

    Megatron-LM allows several sequences in a document. Here each document is one.
    """
    count = len(stream)
    code = _MEGATRON_DTYPE_CODES[dtype]
    with path.open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, count, count + 1))
        for block in stream.block_positions:
            file.write(stream.lengths(block).astype("<i4").tobytes())
        offset = 0
        for block in stream.block_positions:
            sizes = stream.lengths(block) * np.dtype(dtype).itemsize
            file.write((offset + np.cumsum(sizes) - sizes).astype("<i8").tobytes())
            offset += int(sizes.sum())
        for bounds in slices(range(count + 1), _BLOCK_TOKENS):
            file.write(np.arange(bounds.start, bounds.stop, dtype="<i8").tobytes())


def llmc_outputs(request: SplitRequest) -> SplitOutputs:
    """Describe shards that have a header, and the EOS before each document instead of after it."""
    # Every document gets an EOS, even if it ends in one, and `_write_llmc` moves it to the front.
    stream = DocumentStream(request, Framing([], _framing(request).tail, each_piece=True))
    dtype = "<u2" if request.documents.tokenizer.vocab_size <= 1 << 16 else "<u4"
    shards = even_shards(len(stream), request.shard_tokens // stream.mean_length)
    outputs: list[Output] = [
        WholeFile(f"{_stem(request)}_{number:06}.bin", partial(_write_llmc, stream, dtype, shard))
        for number, shard in enumerate(shards)
    ]
    return SplitOutputs(outputs, stream.plan)


def _write_llmc(stream: DocumentStream, dtype: str, positions: range, path: Path) -> None:
    blocks = list(slices(positions, len(stream.block_positions[0])))
    count = sum(int(stream.lengths(block).sum()) for block in blocks)
    if count > _INT32_MAX:
        raise CorpusmillError(
            f"A file would hold {count:,} tokens, and llm.c reads fewer than 2^31. "
            "Lower --shard-tokens."
        )
    header = np.zeros(256, "<i4")
    header[:3] = *_LLMC_MAGIC_AND_VERSION[dtype], count
    with path.open("wb") as file:
        file.write(header.tobytes())
        for block in blocks:
            # Rolling by one turns "a a EOS b EOS" into "EOS a a EOS b".
            file.write(np.roll(stream.ids(block, dtype), 1).tobytes())
