"""Finding clusters of near-duplicates among signatures, in time and memory linear in their number.

Documents that agree in a whole band share a bucket. Each is compared with the bucket's first and
with the one before it, so a bucket of a million copies costs two million comparisons at most. A
pair is confirmed if enough of all its bins agree, and a cluster is what confirmed pairs connect.
`copies` then decides which of a cluster's members resemble one that is kept.

The signatures wait in a temporary file, and only one band is in memory at a time. The file has 168
bytes for each document: twice that for examples, and three times for preference pairs.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.console import Console
from corpusmill._base.errors import explain_os_errors
from corpusmill._base.hashing import scrambled, seed_of
from corpusmill._curate.attributes import Attributes, Measure
from corpusmill._curate.measures.minhash import BANDS, BINS, Signatures, Unreadable, band_numbers
from corpusmill._curate.measures.words import Hashes, mixed
from corpusmill._store.table import Bools

Numbers = NDArray[np.int32]

_SLICE = 1 << 18  # Long arrays are worked on in such slices, to spare temporary copies.
_PAIRS_AT_ONCE = 1 << 22
_LOW = np.uint64(2**32 - 1)  # A pair is one number, with a document in each half.


class Clusters(NamedTuple):
    """The documents that have a near-copy, cluster by cluster and then in the corpus's order."""

    members: Numbers
    numbers: Numbers  # Each member is in this cluster.
    distances: NDArray[np.uint8]  # Each differs in so many bins from its cluster's first.
    most_distance: int  # Near-copies differ in no more.
    signatures: Signatures

    @property
    def size(self) -> int:
        """The number of clusters."""
        return int(self.numbers[-1]) + 1 if len(self.numbers) else 0


class Comparison(NamedTuple):
    """How the documents of one corpus are compared."""

    signatures: Signatures
    unreadable: Unreadable | None  # The documents that this marks are in no cluster.
    joins_chains: bool = False  # All the members of a cluster then count as alike.

    @classmethod
    def of(cls, attributes: Attributes, is_first_revision: bool = False) -> "Comparison":
        if is_first_revision:
            return cls(Signatures(Counter()), None, joins_chains=True)
        holds = attributes.corpus.holds
        signatures, may_hide = Signatures(holds), attributes.has_unknown_token or holds["images"]
        return cls(signatures, Unreadable(signatures) if may_hide else None)

    @property
    def measures(self) -> list[Measure]:
        return [self.signatures, *filter(None, [self.unreadable])]


def find_clusters(
    attributes: Attributes, comparison: Comparison, similarity: float, console: Console
) -> Clusters:
    signatures, unreadable, joins_chains = comparison
    most_distance = BINS - math.ceil(round(similarity * BINS, 6))

    def find() -> bytes:
        is_alone = np.zeros(len(attributes.corpus), bool)
        if unreadable:
            is_alone = attributes.column(unreadable, "is_unreadable")
        with explain_os_errors(tempfile.gettempdir()), tempfile.TemporaryFile() as file:
            return _Clustering(attributes, signatures, file, most_distance).run(is_alone, console)

    key = ["cluster members", most_distance, [measure.key for measure in comparison.measures]]
    stored = attributes.remembered(key, find)
    count = len(stored) // 9
    members, numbers = np.frombuffer(stored, "<i4", 2 * count).reshape(2, count)
    distances = np.frombuffer(stored, np.uint8, offset=8 * count)
    return Clusters(
        members, numbers, distances, 2 * BINS if joins_chains else most_distance, signatures
    )


def slices(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _SLICE, count)) for start in range(0, count, _SLICE))


class _Clustering:
    def __init__(
        self, attributes: Attributes, signatures: Signatures, file: IO[bytes], most_distance: int
    ) -> None:
        self._attributes, self._signatures, self._file = attributes, signatures, file
        self._count, self._most_distance = len(attributes.corpus), most_distance
        self._firsts = np.arange(self._count, dtype=np.int32)  # Each is the first of its cluster.
        self._band = np.empty(self._count, np.uint64)

    def run(self, is_alone: Bools, console: Console) -> bytes:
        """Return the three arrays of `Clusters`."""
        bands = self._signatures.parts * BANDS
        with console.progress("Finding near-duplicates", bands + 1) as update:
            self._write_bands(is_alone)
            pending = np.empty(0, np.uint64)
            for band in range(bands):
                update(band + 1, f"band {band + 1} of {bands}")
                first_document = 0
                # A band with very many pairs is gone through again after each round of them.
                while first_document < self._count:
                    found, first_document = self._candidates(band, first_document)
                    pending = _distinct(np.concatenate([pending, *found]))
                    if len(pending) >= _PAIRS_AT_ONCE:
                        self._join(self._confirmed(pending))
                        pending = pending[:0].copy()
            self._join(self._confirmed(pending))
            del pending
            return self._members()

    def _members(self) -> bytes:
        pairs = self._members_with_firsts()
        distances = self._distances(pairs)
        del self._band, self._firsts
        members, firsts = pairs.astype("<u8", copy=False).view("<i4").reshape(-1, 2).T
        # Each cluster starts with its first, so counting those numbers the clusters, in place.
        np.cumsum(members == firsts, dtype=np.int32, out=firsts)
        firsts -= 1
        return b"".join([members.tobytes(), firsts.tobytes(), distances.data])

    def _members_with_firsts(self) -> Hashes:
        firsts, is_member = self._firsts, self._firsts != np.arange(self._count, dtype=np.int32)
        for part in slices(self._count):
            is_member[firsts[part][is_member[part]]] = True
        pairs = np.flatnonzero(is_member).view(np.uint64)
        for part in slices(len(pairs)):
            pairs[part] |= firsts.take(pairs[part].view(np.int64)).astype(np.uint64) << np.uint64(
                32
            )
        pairs.sort()
        return pairs

    def _write_bands(self, is_alone: Bools) -> None:
        """Store the signatures band after band."""
        for span, (signatures,) in self._attributes.by_chunk([self._signatures]):
            alone = np.flatnonzero(is_alone[span.documents])
            numbers = (span.documents.start + alone).astype(np.uint64)
            for band in range(self._signatures.parts * BANDS):
                values = band_numbers(signatures["bands"][:, band : band + 1]).ravel()
                # A signature that is drawn at random agrees with no other.
                values[alone] = scrambled(numbers, seed_of("alone", band)) >> np.uint64(16)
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
        return np.asarray(pairs[self._distances(pairs) <= self._most_distance])

    def _distances(self, pairs: Hashes) -> NDArray[np.uint8]:
        """This is `minhash.distances`, with one band in memory at a time."""
        most = np.zeros(len(pairs), np.uint8)
        for first_band in range(0, self._signatures.parts * BANDS if len(pairs) else 0, BANDS):
            differing = np.zeros(len(pairs), np.uint8)
            for band in range(first_band, first_band + BANDS):
                values = self._read_band(band)
                for part in slices(len(pairs)):
                    a, b = map(values.take, _documents_of(pairs[part]))
                    is_other = a.view(np.uint8) != b.view(np.uint8)
                    differing[part] += np.bitwise_count(is_other.view(np.uint64))
            np.maximum(most, differing, out=most)
        return most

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
