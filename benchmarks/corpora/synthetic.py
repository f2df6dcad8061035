"""Writing corpora with no text behind them: of given ids, or of zeros that take no room."""

import io
import os
from collections.abc import Iterable

import numpy as np

from corpusmill._base.files import atomic_write
from corpusmill._base.hashing import digest
from corpusmill._store.chunk import ChunkInfo, ChunkWriter, chunk_name, describe_chunk
from corpusmill._store.container import ContainerWriter
from corpusmill._store.folder import CorpusFolder
from corpusmill._store.manifest import (
    ChunkEntry,
    FileGroup,
    InputStamp,
    Manifest,
    Segment,
    fingerprint_of,
)
from corpusmill._tokenize.tokenizer import Tokenizer, load_tokenizer


class _SparseFile(io.FileIO):
    """While `is_hole` is set, a write only moves on, which leaves a hole that reads as zeros."""

    is_hole = True

    def write(self, data):
        return self.seek(len(data), os.SEEK_CUR) if self.is_hole else super().write(data)


def write_index(
    out: str,
    tokenizer_name: str,
    documents: int,
    median: int,
    per_chunk: int,
    with_ids: bool = False,
) -> None:
    """Write a corpus whose documents have log-normal lengths, as those of a web crawl do.

    Without `with_ids` its rows can be planned, but not read.
    """
    folder = CorpusFolder(out)
    tokenizer = load_tokenizer(tokenizer_name)
    rng = np.random.default_rng(0)
    folder.claim()
    entries = []
    for first in range(0, documents, per_chunk):
        count = min(per_chunk, documents - first)
        lengths = 1 + rng.lognormal(np.log(median), 1, count).astype(int)
        key = digest(first)
        path = folder.chunk(chunk_name(key, "reference"))
        _write_chunk(path, key, lengths, rng.integers(0, 2**64, count, np.uint64), with_ids)
        segment = Segment(0, "", "line", first + 1, count, key)
        entries.append(ChunkEntry([segment], describe_chunk(path, verify=False)))
    _publish(folder, tokenizer, entries)


def write_corpus(out: str, tokenizer_name: str, blocks: Iterable[np.ndarray]) -> None:
    """Write a whole corpus. Each block is a chunk's ids, with a row for each document."""
    folder, tokenizer, entries, first = CorpusFolder(out), load_tokenizer(tokenizer_name), [], 0
    folder.claim()
    for block in blocks:
        key, numbers = digest(first), np.arange(len(block))
        with atomic_write(path := folder.chunk(chunk_name(key, "reference"))) as pending:
            writer = ChunkWriter(pending.file, tokenizer.info.vocab_size)
            lengths = np.full(len(block), block.shape[1])
            writer.add(block.ravel(), lengths, np.column_stack([numbers, numbers]))
            writer.finish(key, "reference", 4 * block.size, {})
        segment = Segment(0, "", "line", first + 1, len(block), key)
        entries.append(ChunkEntry([segment], describe_chunk(path, verify=False)))
        first += len(block)
    _publish(folder, tokenizer, entries)


def _publish(folder: CorpusFolder, tokenizer: Tokenizer, entries: list[ChunkEntry]) -> None:
    file_groups = [FileGroup([InputStamp("synthetic", 0, "")], entries, closed=True)]
    tokenizer.save(folder.tokenizer(tokenizer.info))
    manifest = Manifest(
        fingerprint=fingerprint_of(tokenizer.info, file_groups),
        tokenizer=tokenizer.info,
        arguments=[],
        reading={},
        shaping={},
        file_groups=file_groups,
    )
    folder.publish(manifest.fingerprint, manifest)


def _write_chunk(path, key: str, lengths, digests, with_ids: bool) -> None:
    offsets = np.cumsum([0, *lengths])
    info = ChunkInfo(
        key=key,
        engine="reference",
        documents=len(lengths),
        tokens=int(offsets[-1]),
        text_bytes=0,
        chain=key[:8],
        skipped={},
        noticed={},
        first_bad=None,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with _SparseFile(path, "wb") as file:
        writer = ContainerWriter(file)
        writer.append("ids", np.zeros(info.tokens if with_ids else 0, np.uint16))
        file.is_hole = False
        writer.append("offsets", offsets)
        writer.append("digests", digests)
        for name in ("first_ids", "last_ids"):  # Any id will do that is neither BOS nor EOS.
            writer.append(name, np.full(len(lengths), 9, np.uint16))
        writer.finish(info)
