"""Finding clusters of near-duplicates among signatures, in time and memory linear in their number.

Documents that agree in a whole band share a bucket. Each is compared with the bucket's first and
with the one before it, so a bucket of a million copies costs two million comparisons at most. A
pair is confirmed if enough of all its bins agree, and a cluster is what confirmed pairs connect.

The signatures wait in a temporary file, and only one band is in memory at a time.
"""

import math
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.console import Console
from corpusmill._base.errors import explain_os_errors
from corpusmill._base.hashing import scrambled, seed_of
from corpusmill._curate.attributes import Attributes
from corpusmill._curate.measures.minhash import BAND_BINS, BANDS, BINS, Signatures, Unreadable
from corpusmill._curate.measures.words import Hashes, mixed
from corpusmill._store.table import Bools

Numbers = NDArray[np.int32]

_SLICE = 1 << 18  # Long arrays are worked on in such slices, to spare temporary copies.
_PAIRS_AT_ONCE = 1 << 22
_LOW = np.uint64(2**32 - 1)  # A pair is one number, with a document in each half.


class Clusters(NamedTuple):
    """The documents that have a near-copy. Those of one cluster come in the corpus's order."""

    members: Numbers
    numbers: Numbers  # Each member is in this cluster. They are numbered by their first members.
    size: int  # There are so many clusters.


def find_clusters(
    attributes: Attributes, similarity: float, unreadable: Unreadable | None, console: Console
) -> Clusters:
    """The documents that `unreadable` marks are in no cluster."""
    least_agreeing = math.ceil(round(similarity * BINS, 6))

    def find() -> bytes:
        is_alone = np.zeros(len(attributes.corpus), bool)
        if unreadable:
            is_alone = attributes.column(unreadable, "is_unreadable")
        with explain_os_errors(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
            firsts = _Clustering(attributes, file, least_agreeing).run(is_alone, console)
        copies = np.flatnonzero(firsts != np.arange(len(firsts), dtype=np.int32))
        return np.array([copies, firsts[copies]], "<i4").tobytes()

    key = ["clusters", least_agreeing, *([unreadable.key] if unreadable else [])]
    stored = attributes.remembered(key, find)
    copies, their_firsts = np.frombuffer(stored, "<i4").reshape(2, -1)
    has_copy = np.zeros(len(attributes.corpus), bool)
    has_copy[their_firsts] = True
    firsts = np.flatnonzero(has_copy).astype(np.int32)
    members, number_of = np.append(firsts, copies), np.empty(len(has_copy), np.int32)
    number_of[firsts] = np.arange(len(firsts), dtype=np.int32)
    number_of[copies] = number_of[their_firsts]
    return Clusters(members, number_of[members], len(firsts))


def slices(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _SLICE, count)) for start in range(0, count, _SLICE))


class _Clustering:
    def __init__(self, attributes: Attributes, file: IO[bytes], least_agreeing: int) -> None:
        self._attributes, self._file, self._least_agreeing = attributes, file, least_agreeing
        self._count = len(attributes.corpus)
        self._firsts = np.arange(self._count, dtype=np.int32)
        self._band = np.empty(self._count, np.uint64)

    def run(self, is_alone: Bools, console: Console) -> Numbers:
        """Return, for each document, the first of its cluster. That may be itself."""
        with console.progress("Finding near-duplicates", BANDS + 1) as update:
            self._write_bands(is_alone)
            pending = np.empty(0, np.uint64)
            for band in range(BANDS):
                update(band + 1, f"band {band + 1} of {BANDS}")
                first_document = 0
                # A band with very many pairs is gone through again after each round of them.
                while first_document < self._count:
                    found, first_document = self._candidates(band, first_document)
                    pending = _distinct(np.concatenate([pending, *found]))
                    if len(pending) >= _PAIRS_AT_ONCE:
                        self._join(self._confirmed(pending))
                        pending = pending[:0].copy()
            self._join(self._confirmed(pending))
        return self._firsts

    def _write_bands(self, is_alone: Bools) -> None:
        """Store the signatures band after band, each band's six bytes padded to a number."""
        for span, (signatures,) in self._attributes.by_chunk([Signatures()]):
            padded = np.zeros((BANDS, len(signatures), 8), np.uint8)
            padded[..., :BAND_BINS] = signatures["bands"].transpose(1, 0, 2)
            alone = np.flatnonzero(is_alone[span.documents])
            numbers = (span.documents.start + alone).astype(np.uint64)
            for band, values in enumerate(padded):
                # A signature that is drawn at random agrees with no other.
                drawn = scrambled(numbers, seed_of("alone", band)).view(np.uint8).reshape(-1, 8)
                values[alone, :BAND_BINS] = drawn[:, :BAND_BINS]
                self._file.seek(8 * (band * self._count + span.documents.start))
                self._file.write(values.data)

    def _read_band(self, band: int) -> Hashes:
        self._file.seek(8 * band * self._count)
        self._file.readinto(self._band.data)  # type: ignore[attr-defined]
        return self._band

    def _candidates(self, band: int, start: int) -> tuple[list[Hashes], int]:
        """Pair documents that share a bucket and no cluster, from `start` in the buckets' order.

        Return the pairs, and where to go on.
        """
        # With the document's number in the low bits of its bucket's hash, one plain sort will do.
        keys, shift = self._read_band(band), np.uint64(self._count.bit_length())
        for part in slices(self._count):
            numbers = np.arange(part.start, part.stop, dtype=np.uint64)
            keys[part] = mixed(keys[part]) >> shift << shift | numbers
        keys.sort()
        found: list[Hashes] = []
        while start < self._count and sum(map(len, found)) < _PAIRS_AT_ONCE:
            buckets = keys[start : start + _SLICE + 1] >> shift
            later = start + 1 + np.flatnonzero(buckets[1:] == buckets[:-1])
            leaders = np.searchsorted(keys, keys[later] >> shift << shift)
            is_third = leaders < later - 1
            for pairs in ((leaders, later), (later[is_third] - 1, later[is_third])):
                a, b = (keys[places] & np.uint64(2 ** int(shift) - 1) for places in pairs)
                is_apart = self._firsts[a.view(np.int64)] != self._firsts[b.view(np.int64)]
                found.append(a[is_apart] << np.uint64(32) | b[is_apart])
            start += _SLICE
        return found, start

    def _confirmed(self, pairs: Hashes) -> Hashes:
        differing = np.zeros(len(pairs), np.uint8)
        for band in range(BANDS if len(pairs) else 0):
            values = self._read_band(band)
            for part in slices(len(pairs)):
                a, b = map(values.take, _documents_of(pairs[part]))
                is_other = a.view(np.uint8) != b.view(np.uint8)
                differing[part] += np.bitwise_count(is_other.view(np.uint64))
        return np.asarray(pairs[BINS - differing >= self._least_agreeing])

    def _join(self, pairs: Hashes) -> None:
        """Merge the clusters of each pair. This is union-find, on all the pairs at once."""
        firsts = self._firsts
        while len(pairs):
            apart = []
            for part in slices(len(pairs)):
                a, b = map(firsts.take, _documents_of(pairs[part]))
                apart.append(pairs[part][a != b])
                np.minimum.at(firsts, np.maximum(a, b), np.minimum(a, b))
            pairs = np.concatenate(apart)
            # An entry points to an earlier one, so one pass in order can take each to its end.
            for part in slices(self._count):
                while ((further := firsts.take(firsts[part])) != firsts[part]).any():
                    firsts[part] = further


def _documents_of(pairs: Hashes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    return (pairs >> np.uint64(32)).view(np.int64), (pairs & _LOW).view(np.int64)


def _distinct(values: Hashes) -> Hashes:
    """This sorts in place, and is many times faster than `np.unique`, which hashes."""
    values.sort()
    return np.asarray(values[np.append(True, values[1:] != values[:-1])[: len(values)]])
