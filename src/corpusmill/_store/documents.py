"""Reading one version of a corpus as a single stream of documents, whatever its cuts."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.errors import plain_os_errors
from corpusmill._store.container import Container, PageCache
from corpusmill._store.folder import Folder
from corpusmill._store.manifest import Manifest

_OPEN_CHUNKS = 4096
_READ_THROUGH = 1 << 15  # tokens: a gap this small costs less to read than to seek over


class Table(NamedTuple):
    """What row planning needs to know of consecutive documents."""

    starts: NDArray[np.int64]  # in the stream of all the corpus's tokens
    lengths: NDArray[np.int64]
    digests: NDArray[np.uint64]
    first_ids: NDArray[Any]
    last_ids: NDArray[Any]

    def pick(self, which: slice | NDArray[np.bool_]) -> "Table":
        return Table._make(column[which] for column in self)


class Documents:
    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.folder = folder
        self.fingerprint = manifest.fingerprint
        self.tokenizer = manifest.tokenizer
        self.cache = PageCache()
        self._chunks = [chunk for chunk in manifest.chunks() if chunk.info.documents]
        self._documents = [0, *accumulate(chunk.info.documents for chunk in self._chunks)]
        self._tokens = [0, *accumulate(chunk.info.tokens for chunk in self._chunks)]
        self._open: dict[int, Container] = {}

    def __len__(self) -> int:
        return self._documents[-1]

    @property
    def tokens(self) -> int:
        return self._tokens[-1]

    def _read(self, number: int, name: str, start: int, stop: int) -> NDArray[Any]:
        with plain_os_errors(self.folder):
            if (container := self._open.get(number)) is None:
                chunk = self._chunks[number]
                remedy = (
                    "Run `corpusmill cache verify` on the corpus, then the same "
                    "`corpusmill prepare` again: only damaged chunks are redone."
                )
                container = Container(self.folder.chunk(chunk.name), remedy, self.cache)
                if container.checksum != chunk.checksum:
                    raise container.damaged("is not the chunk that the manifest lists")
                if len(self._open) >= _OPEN_CHUNKS:
                    self._open.clear()
                self._open[number] = container
            return container.read(name, start, stop)

    def document(self, index: int) -> NDArray[Any]:
        number = bisect_right(self._documents, index) - 1
        index -= self._documents[number]
        start, stop = self._read(number, "offsets", index, index + 2).tolist()
        return self._read(number, "ids", start, stop)

    def gather(self, starts: NDArray[Any], lengths: NDArray[Any]) -> list[NDArray[Any]]:
        """Spans of the token stream, each within a document. Neighbours come in one long read."""
        order = np.argsort(starts, kind="stable")
        firsts, ends = starts[order], starts[order] + lengths[order]
        chunks = np.minimum(np.searchsorted(self._tokens, firsts, "right"), len(self._chunks)) - 1
        is_far = (firsts[1:] - ends[:-1] > _READ_THROUGH) | (chunks[1:] != chunks[:-1])
        borders = [0, *(np.flatnonzero(is_far) + 1).tolist(), len(order)]
        spans: list[Any] = [None] * len(order)
        for a, b in pairwise(borders):
            number, first = int(chunks[a]), int(firsts[a])
            base = self._tokens[number]
            ids = self._read(number, "ids", first - base, int(ends[a:b].max()) - base)
            for i, start, end in zip(
                order[a:b], firsts[a:b] - first, ends[a:b] - first, strict=True
            ):
                spans[i] = ids[start:end].copy()
        return spans

    def tables(self, size: int) -> Iterator[Table]:
        """The documents in groups of `size`."""
        for first in range(0, len(self), size):
            parts, at, stop = [], first, min(first + size, len(self))
            while at < stop:
                number = bisect_right(self._documents, at) - 1
                base, end = self._documents[number], min(stop, self._documents[number + 1])
                offsets = self._read(number, "offsets", at - base, end - base + 1)
                rest = (self._read(number, n, at - base, end - base) for n in Table._fields[2:])
                parts.append((offsets[:-1] + self._tokens[number], np.diff(offsets), *rest))
                at = end
            yield Table(*map(np.concatenate, zip(*parts, strict=True)))
