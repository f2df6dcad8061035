"""A corpus with no ids, or with zeros that take no room, for sizes beyond the disk's."""

import io
import os

import numpy as np

from corpusmill._base.hashing import digest
from corpusmill._store.chunk import ChunkInfo, chunk_name, describe_chunk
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
from corpusmill._tokenize.tokenizer import load_tokenizer


class _Sparse(io.FileIO):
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
    """The lengths are log-normal, as a web crawl's are."""
    folder, tokenizer, rng = (
        CorpusFolder(out),
        load_tokenizer(tokenizer_name),
        np.random.default_rng(0),
    )
    folder.claim()
    entries = []
    for first in range(0, documents, per_chunk):
        count = min(per_chunk, documents - first)
        offsets = np.cumsum([0, *(1 + rng.lognormal(np.log(median), 1, count).astype(int))])
        key = digest(first)
        path = folder.chunk(chunk_name(key, "reference"))
        path.parent.mkdir(parents=True, exist_ok=True)
        with _Sparse(path, "wb") as file:
            writer = ContainerWriter(file)
            writer.append("ids", np.zeros(offsets[-1] * with_ids, np.uint16))
            file.is_hole = False
            writer.append("offsets", offsets)
            writer.append("digests", rng.integers(0, 2**64, count, np.uint64))
            for name in ("first_ids", "last_ids"):
                writer.append(name, np.full(count, 9, np.uint16))
            writer.finish(
                ChunkInfo(key, "reference", count, int(offsets[-1]), 0, key[:8], {}, {}, None)
            )
        segment = Segment(0, "", "line", first + 1, count, key)
        entries.append(ChunkEntry([segment], describe_chunk(path, verify=False)))
    file_groups = [FileGroup([InputStamp("synthetic", 0, "")], entries, closed=True)]
    tokenizer.save(folder.tokenizer(tokenizer.info))
    fingerprint = fingerprint_of(tokenizer.info, file_groups)
    empty = {"arguments": [], "reading": {}, "shaping": {}}
    folder.publish(
        Manifest(
            fingerprint=fingerprint, tokenizer=tokenizer.info, file_groups=file_groups, **empty
        )
    )
