"""From documents to what is packed: framed, made to fit, and a pair as its two sequences."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._base.hashing import scrambled, seed_of
from corpusmill._rows.account import Account
from corpusmill._rows.fim import MARKERS
from corpusmill._rows.layout import Layout
from corpusmill._rows.packing import PackingInput, Solid
from corpusmill._rows.selection import below
from corpusmill._rows.truncation import KeptLengths
from corpusmill._store.table import DocumentTable
from corpusmill._tokenize.spans import ENDED, IMAGE, VERBATIM

UNIT = np.dtype(
    [
        *((name, np.int64) for name in ("document", "start", "body", "head", "tail", "own")),
        *((name, np.bool_) for name in ("each_piece", "is_fim")),
    ]
)


@dataclass
class Units:
    """`own` counts stored tokens that the frame stands in for: 1 for the head, 2 for the tail."""

    items: NDArray[np.void]
    ranges: dict[int, list[tuple[int, int]]]  # of a unit that was cut: what stays, in the stream
    load: PackingInput


def units_of(table: DocumentTable, layout: Layout, account: Account) -> Units:
    items = _framed(table, layout)
    room = layout.seq_len - items["head"] - items["tail"] - MARKERS * items["is_fim"]
    must_fit = np.full(len(table), layout.too_long != "split")
    if layout.too_long == "auto":
        must_fit = table.have(table.marks["weight"] == 0)
    is_pair, has_image = (
        table.have(x) for x in (table.marks["sequence"], table.marks["flags"] & IMAGE)
    )
    special = np.flatnonzero((must_fit & (items["body"] > room)) | is_pair | has_image)
    counts, changed, solid = np.ones(len(table), np.int64), {}, {}
    for index in special.tolist():
        marks, item = _body_marks(table, index, items[index]), items[index]
        if must_fit[index]:
            found = _fitted(marks, item, int(room[index]), layout, account)
        else:
            found, solid[index] = [(item, None)], _solid(marks, item, layout.image_margin)
            if any(stop - start > room[index] for start, stop, _ in solid[index]):
                account.leave_out("too-long", 1, table.lengths[index])
                found = []
        counts[index], changed[index] = len(found), found
    firsts, ranges = np.cumsum(counts) - counts, {}
    items = np.repeat(items, counts)
    for index, found in changed.items():
        for at, (item, kept) in enumerate(found, start=int(firsts[index])):
            items[at] = item
            if kept is not None:
                ranges[at] = kept
    frames = items["head"] + items["tail"]
    lengths = items["body"] + frames * ~items["each_piece"]
    overheads = frames * items["each_piece"] + MARKERS * items["is_fim"] + layout.gap
    solid = {int(firsts[index]): stretches for index, stretches in solid.items() if counts[index]}
    load = PackingInput(
        np.maximum(lengths, 1), overheads, solid, layout.most_images, layout.shortest_piece
    )
    return Units(items, ranges, load)


def _framed(table: DocumentTable, layout: Layout) -> NDArray[np.void]:
    framing, items = layout.framing, np.zeros(len(table), UNIT)
    is_framed = framing.each_piece | ~table.have(table.marks["flags"] & VERBATIM)
    has_head, has_tail = (has & is_framed for has in framing.found_in(table))
    items["document"], items["start"] = table.numbers, table.starts + has_head
    items["body"], items["own"] = table.lengths - has_head - has_tail, has_head + 2 * has_tail
    items["head"], items["tail"] = len(framing.head) * is_framed, len(framing.tail) * is_framed
    if not framing.each_piece:
        items["tail"] *= has_tail | ~table.have(table.marks["flags"] & ENDED)
    if layout.fim:
        draws = scrambled(table.digests, seed_of("fim", layout.fim_seed))
        items["is_fim"] = below(draws, layout.fim.rate) & ~table.have(table.marks["flags"] & IMAGE)
    items["each_piece"] = items["is_fim"] | framing.each_piece
    return items


def _body_marks(table: DocumentTable, index: int, item: Any) -> NDArray[np.void]:
    marks = table.marks_of(index).copy()
    marks["length"][0] -= np.uint32(item["own"] & 1)
    marks["length"][-1] -= np.uint32(item["own"] >> 1)
    return marks


def _solid(marks: NDArray[np.void], item: Any, margin: int) -> Solid:
    head, tail = (int(item[side]) * (not item["each_piece"]) for side in ("head", "tail"))
    stops = head + np.cumsum(marks["length"], dtype=np.int64)
    solid: Solid = []
    for mark in np.flatnonzero(marks["flags"] & IMAGE):
        start, images = int(stops[mark] - marks["length"][mark]), 1
        if solid and start < solid[-1][1]:
            start, images = solid[-1][0], solid.pop()[2] + 1
        solid.append((start, int(min(stops[mark] + margin, stops[-1] + tail)), images))
    return solid


def _fitted(
    marks: NDArray[np.void], item: Any, room: int, layout: Layout, account: Account
) -> list[tuple[Any, list[tuple[int, int]] | None]]:
    """A unit for each sequence, with its ranges if it was cut. None if the document is dropped."""
    borders = np.flatnonzero(np.diff(marks["sequence"])) + 1
    lengths = marks["length"].astype(np.int64)
    starts = item["start"] + np.cumsum(lengths) - lengths
    sequences, firsts = np.split(marks, borders), np.split(starts, borders)
    kept: list[KeptLengths] | None = [
        KeptLengths(n, np.zeros(len(n), bool)) for n in np.split(lengths, borders)
    ]
    if is_cut := any(sequence["length"].sum() > room for sequence in sequences):
        tail = int(item["tail"]) * (not item["each_piece"])
        kept = layout.cutter(sequences, room, tail) if layout.cutter and room >= 0 else None
    if not kept or not all(
        k.lengths[sequence["weight"] != 0].any()
        for k, sequence in zip(kept, sequences, strict=True)
    ):
        account.leave_out(
            "too-long" if is_cut else "no-target", 1, item["body"] + int(item["own"]).bit_count()
        )
        return []
    found = []
    for sequence, begins, its in zip(sequences, firsts, kept, strict=True):
        unit, lost = item.copy(), sequence["length"] - its.lengths
        unit["start"], unit["body"] = begins[0], its.lengths.sum()
        account.cut.tokens += int(lost.sum())
        account.cut_targets += int(lost[sequence["weight"] != 0].sum())
        if not its.is_whole and not unit["each_piece"]:
            account.cut.tokens += int(unit["own"] >> 1)
            unit["tail"], unit["own"] = 0, unit["own"] & 1
        ranges = _ranges(begins + lost * its.loses_start, its.lengths) if lost.any() else None
        found.append((unit, ranges))
    account.cut.items += is_cut
    return found


def _ranges(starts: Ints, lengths: Ints) -> list[tuple[int, int]]:
    ranges: list[tuple[int, int]] = []
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        if ranges and sum(ranges[-1]) == start:
            ranges[-1] = ranges[-1][0], ranges[-1][1] + length
        elif length:
            ranges.append((start, length))
    return ranges
