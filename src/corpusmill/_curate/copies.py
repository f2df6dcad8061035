"""Choosing which near-duplicates are dropped, and for which kept document.

A cluster may be a chain whose ends have nothing in common. So its members are taken from the best
down, and one is dropped only if it resembles a member that has been kept before it.

Most members are settled against their cluster's best by their `distances` alone. For the others,
the signatures wait in a temporary file and are compared in batches.

Only a cluster's latest kept documents are remembered. So in a chain that keeps over about 100,000,
a copy of one that lies further back may stay.
"""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._base.errors import explain_os_errors
from corpusmill._curate.attributes import Attributes
from corpusmill._curate.clusters import Clusters, Numbers, slices
from corpusmill._curate.measures.minhash import Bands, Signatures, band_numbers, distances
from corpusmill._curate.measures.words import mixed
from corpusmill._store.table import Bools

_BLOCK = 1 << 15  # So many signatures are read at once.
_BATCH = 512  # Each of so many documents is compared with every kept one among them.
_REMEMBERED_BYTES = 1 << 25  # This holds the signatures of a cluster's latest kept documents.
_SLOT_BITS = 22


class Copies(NamedTuple):
    """Some dropped documents, each with the kept one that it resembles."""

    documents: Numbers
    kept: Numbers


class CopyFinder:
    """It can be asked again and again, as the viewer does while other choices change."""

    def __init__(
        self,
        attributes: Attributes,
        clusters: Clusters,
        scores: NDArray[np.float32] | None,
        by_slice: bool = True,
    ) -> None:
        """Without scores, the earlier document is the better one. With `by_slice` an earlier
        slice always is, since a run may have held out or learnt it before the next was there.
        """
        self._attributes, self._lock = attributes, threading.Lock()
        self.clusters = clusters
        if scores is not None:
            borders = _slice_borders(attributes) if by_slice else []
            self.clusters = _best_first(clusters, scores, borders)

    def among(self, is_left: Bools) -> Iterator[Copies]:
        """Yield the copies among some documents. `is_left` is read before the first is yielded."""
        clusters = self.clusters
        is_open = np.zeros(len(clusters.members), bool)
        best = np.full(clusters.size, len(is_open), np.int32)  # These are places among the members.
        for part in slices(len(is_open)):
            is_open[part] = is_left.take(clusters.members[part])
            places = part.start + np.flatnonzero(is_open[part]).astype(np.int32)
            np.minimum.at(best, clusters.numbers.take(places), places)
        has_open = np.zeros(clusters.size, bool)
        for part in slices(len(is_open)):
            places = part.start + np.flatnonzero(is_open[part])
            bests = best.take(clusters.numbers.take(places))
            # Two documents differ in no more bins than both together do from a third.
            most = clusters.distances.take(places) + clusters.distances.take(bests)
            is_copy = (most <= clusters.most_distance) & (places != bests)
            is_open[places[is_copy]] = False
            has_open[clusters.numbers.take(places[~is_copy & (places != bests)])] = True
            yield Copies(*(clusters.members.take(each[is_copy]) for each in (places, bests)))
        if has_open.any():
            yield from self._compare(is_open, has_open)

    def _compare(self, is_open: Bools, has_open: Bools) -> Iterator[Copies]:
        clusters = self.clusters
        earlier = _KeptEarlier(clusters.signatures, clusters.most_distance)
        for start in range(0, len(is_open), _BLOCK):
            block = slice(start, start + _BLOCK)
            places = np.flatnonzero(is_open[block] & has_open.take(clusters.numbers[block]))
            if not len(places):
                continue
            with self._lock, explain_os_errors(tempfile.gettempdir()):
                bands = self._file.read(start)[places]
            members, numbers = clusters.members[block][places], clusters.numbers[block][places]
            kept = np.empty_like(members)
            for at in range(0, len(places), _BATCH):
                batch = slice(at, at + _BATCH)
                kept[batch] = self._keepers(members[batch], numbers[batch], bands[batch], earlier)
            yield Copies(members[kept != members], kept[kept != members])

    def _keepers(
        self, members: Numbers, numbers: Numbers, bands: Bands, earlier: "_KeptEarlier"
    ) -> Numbers:
        """Return the document that stays for each of a batch, which may be itself."""
        kept = np.full(len(members), -1, np.int32)
        goes_on = numbers == earlier.cluster
        kept[goes_on] = earlier.find(bands[goes_on])
        # In each round, the best that is left of each cluster stays and takes its copies.
        while len(places := np.flatnonzero(kept < 0)):
            own = numbers[places]
            bests = places[np.searchsorted(own, own)]
            is_near = distances(bands[places], bands[bests]) <= self.clusters.most_distance
            kept[places[is_near]] = members[bests[is_near]]
        is_new = (kept == members) & (numbers == numbers[-1])
        earlier.add(int(numbers[-1]), members[is_new], bands[is_new])
        return kept

    @cached_property
    def _file(self) -> "_SignatureFile":
        return _SignatureFile(self._attributes, self.clusters)


def _slice_borders(attributes: Attributes) -> list[int]:
    """Return the number of the first document of each slice."""
    manifest = attributes.corpus.manifest
    counts = (sum(e.chunk.info.documents for e in group.entries) for group in manifest.file_groups)
    firsts = [0, *accumulate(counts)]
    return [firsts[group] for group in manifest.slice_starts]


def _best_first(clusters: Clusters, scores: NDArray[np.float32], borders: list[int]) -> Clusters:
    members, own_distances = clusters.members.copy(), clusters.distances.copy()
    numbers = clusters.numbers
    starts = [int(np.searchsorted(numbers, numbers[p.start])) for p in slices(len(members))]
    for start, stop in pairwise([*starts, len(members)]):
        part = slice(start, stop)
        own = members[part]
        order = np.lexsort(
            (-scores.take(own), np.searchsorted(borders, own, "right"), numbers[part])
        )
        members[part], own_distances[part] = members[part][order], own_distances[part][order]
    return clusters._replace(members=members, distances=own_distances)


class _SignatureFile:
    """The members' signatures, block by block. Within a block they lie in the corpus's order."""

    def __init__(self, attributes: Attributes, clusters: Clusters) -> None:
        self._members, self._dtype = clusters.members, clusters.signatures.dtype
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        ends = list(range(0, len(self._members), _BLOCK))
        block_of = np.full(len(attributes.corpus), -1, np.int32)
        for block, start in enumerate(ends):
            block_of[self._members[start : start + _BLOCK]] = block
        for span, (signatures,) in attributes.by_chunk([clusters.signatures]):
            blocks = block_of[span.documents]
            for block in np.unique(blocks[blocks >= 0]).tolist():
                own = signatures[blocks == block]
                self._file.seek(ends[block] * self._dtype.itemsize)
                self._file.write(own.tobytes())
                ends[block] += len(own)

    def read(self, start: int) -> Bands:
        """Return those of the block that starts here, in the members' order."""
        members = self._members[start : start + _BLOCK]
        self._file.seek(start * self._dtype.itemsize)
        stored = np.frombuffer(self._file.read(len(members) * self._dtype.itemsize), self._dtype)
        return np.asarray(stored["bands"][np.searchsorted(np.sort(members), members)])


class _KeptEarlier:
    """What earlier batches have kept of one cluster, found by its bands, in a fixed memory.

    What is overwritten here can only leave a copy in, since every find is checked.
    """

    def __init__(self, signatures: Signatures, most_distance: int) -> None:
        self.cluster, self._most_distance = -1, most_distance
        size = _REMEMBERED_BYTES // signatures.dtype.itemsize
        self._bands = np.zeros(size, signatures.dtype)["bands"]
        self._documents = np.zeros(size, np.int32)
        # Kept documents are counted from 1. Each slot has the latest with a band that leads there.
        self._slots = np.zeros(1 << _SLOT_BITS, np.int32)
        self._first = self._next = 1

    def add(self, cluster: int, documents: Numbers, bands: Bands) -> None:
        if cluster != self.cluster:
            self.cluster, self._first = cluster, self._next
        counted = np.arange(self._next, self._next + len(documents), dtype=np.int32)
        rows = counted % len(self._documents)
        self._documents[rows], self._bands[rows] = documents, bands
        slots = _slots_of(bands)
        np.maximum.at(self._slots, slots.ravel(), counted.repeat(slots.shape[1]))
        self._next += len(documents)

    def find(self, bands: Bands) -> Numbers:
        """Return a kept document that each of these resembles, or -1."""
        counted = np.sort(self._slots.take(_slots_of(bands)), axis=1)
        is_candidate = counted >= max(self._first, self._next - len(self._documents))
        is_candidate[:, 1:] &= counted[:, 1:] != counted[:, :-1]
        owners, rows = np.nonzero(is_candidate)[0], counted[is_candidate] % len(self._documents)
        is_near = distances(bands[owners], self._bands[rows]) <= self._most_distance
        owners, firsts = np.unique(owners[is_near], return_index=True)
        found = np.full(len(bands), -1, np.int32)
        found[owners] = self._documents[rows[is_near][firsts]]
        return found


def _slots_of(bands: Bands) -> Ints:
    numbers = band_numbers(bands)
    numbers |= np.arange(numbers.shape[1], dtype=np.uint64) << np.uint64(48)
    return (mixed(numbers) >> np.uint64(64 - _SLOT_BITS)).view(np.int64)
