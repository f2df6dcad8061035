"""Working out every row's pieces from the documents' lengths and marks, a group at a time."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from corpusmill._rows.account import Account
from corpusmill._rows.fim import MARKERS
from corpusmill._rows.layout import Layout
from corpusmill._rows.packing import Pieces
from corpusmill._rows.units import Units, units_of
from corpusmill._store.documents import Documents
from corpusmill._store.table import DocumentTable

GROUP = 4096  # documents packed together

# Stored tokens, and the parts of the frame's head and tail that go around them. `source` is the
# document's number, shifted past two flags.
PIECE = np.dtype(
    [("start", "<i8"), ("source", "<i8"), ("length", "<i4"), ("head", "u1", 2), ("tail", "u1", 2)]
)
JOINED, IS_FIM, FLAG_BITS = 1, 2, 2  # JOINED: it goes on after a cut in the piece before
_DRAFT = np.dtype(
    [("piece", PIECE), *((name, np.int64) for name in ("row", "stored", "size", "targets"))]
)


def plan_rows(
    documents: Documents, layout: Layout, account: Account
) -> Iterator[tuple[NDArray[np.void], NDArray[np.int64]]]:
    """Whole rows: their pieces, and where among those each row begins."""
    # Every piece is charged a gap, and the row is given one for its last.
    packer = layout.packer(layout.seq_len + layout.gap)
    held = np.empty(0, _DRAFT)
    for table in layout.selection.groups(documents, GROUP, account):
        units = units_of(table, layout, account)
        packed = packer.pack(units.load)
        account.split += int(np.count_nonzero(np.bincount(packed.documents) > 1))
        drafts = _drafts(table, units, packed, layout)
        is_short = drafts["size"] < layout.shortest_piece
        account.leave_out("short-piece", int(is_short.sum()), drafts["stored"][is_short].sum())
        drafts = np.concatenate([held, _with_cuts(drafts, units, packed, table, layout, is_short)])
        # The next group may go on in the last row.
        last = np.searchsorted(drafts["row"], drafts["row"].max(initial=0))
        held = drafts[last:]
        yield _settled(drafts[:last], layout, account)
    yield _settled(held, layout, account)


def _drafts(table: DocumentTable, units: Units, packed: Pieces, layout: Layout) -> NDArray[np.void]:
    unit, drafts = units.items[packed.documents], np.zeros(len(packed.rows), _DRAFT)
    head, body, tail, each = (unit[name] for name in ("head", "body", "tail", "each_piece"))
    pieces, edges = drafts["piece"], []
    for side, at in enumerate((packed.offsets, packed.offsets + packed.lengths)):
        pieces["head"][:, side] = np.where(each, head * side, np.minimum(at, head))
        pieces["tail"][:, side] = np.where(each, tail * side, (at - head - body).clip(0, tail))
        edges.append((at - head * ~each).clip(0, body))
    lengths = edges[1] - edges[0]
    pieces["start"], pieces["length"] = unit["start"] + edges[0], lengths
    pieces["source"] = unit["document"] << FLAG_BITS | IS_FIM * unit["is_fim"]
    heads, tails = (pieces[n][:, 1].astype(int) - pieces[n][:, 0] for n in ("head", "tail"))
    is_last = packed.offsets + packed.lengths == units.load.lengths[packed.documents]
    drafts["stored"] = (
        lengths + (unit["own"] & 1) * (packed.offsets == 0) + (unit["own"] >> 1) * is_last
    )
    drafts["row"], drafts["size"] = packed.rows, lengths + heads + tails + MARKERS * unit["is_fim"]
    drafts["targets"] = _targets(table, pieces, layout)
    return drafts


def _targets(table: DocumentTable, pieces: NDArray[np.void], layout: Layout) -> NDArray[np.int64]:
    starts, lengths = pieces["start"], pieces["length"]
    if layout.framing.each_piece:
        return table.targets(starts, starts + lengths)
    heads, tails = (pieces[n][:, 1].astype(int) - pieces[n][:, 0] for n in ("head", "tail"))
    markers = MARKERS * (pieces["source"] & IS_FIM > 0)
    # Nothing predicts a piece's first token, be it of the head, the text or the tail.
    opens = (heads + markers == 0) & (pieces["source"] & JOINED == 0)
    inner = table.targets(starts + (opens & (lengths > 0)), starts + lengths)
    return np.asarray(
        inner + tails + markers - (opens & (lengths == 0)) - (markers > 0) * (heads == 0)
    )


def _with_cuts(
    drafts: NDArray[np.void],
    units: Units,
    packed: Pieces,
    table: DocumentTable,
    layout: Layout,
    is_dropped: NDArray[np.bool_],
) -> NDArray[np.void]:
    """A unit that was cut is one piece to the packer, and several stretches of the stream."""
    counts = (~is_dropped).astype(np.int64)
    cut = np.flatnonzero(np.isin(packed.documents, list(units.ranges)) & ~is_dropped)
    if not len(cut):
        return drafts[~is_dropped] if is_dropped.any() else drafts
    ranges = [units.ranges[unit] for unit in packed.documents[cut].tolist()]
    counts[cut] = list(map(len, ranges))
    is_part = np.repeat(np.isin(np.arange(len(drafts)), cut), counts)
    drafts = np.repeat(drafts, counts)
    parts = drafts[is_part]
    pieces = parts["piece"]
    pieces["start"], pieces["length"] = np.array([one for unit in ranges for one in unit]).T
    is_later = np.array([number > 0 for unit in ranges for number in range(len(unit))])
    pieces["source"] |= JOINED * is_later
    pieces["head"][is_later] = 0
    pieces["tail"][np.roll(is_later, -1)] = 0
    parts["stored"][is_later] = parts["size"][is_later] = 0
    parts["targets"] = _targets(table, pieces, layout)
    drafts[is_part] = parts
    return drafts


def _settled(
    drafts: NDArray[np.void], layout: Layout, account: Account
) -> tuple[NDArray[np.void], NDArray[np.int64]]:
    if not len(drafts):
        return drafts["piece"], np.empty(0, np.int64)
    firsts = np.flatnonzero(np.diff(drafts["row"], prepend=-1))
    counts = np.diff(firsts, append=len(drafts))
    stored, sizes, targets = (
        np.add.reduceat(drafts[n], firsts) for n in ("stored", "size", "targets")
    )
    kept = np.ones(len(firsts), bool)
    for reason, is_out in (
        ("short-row", sizes < layout.shortest_row),
        ("row-without-target", (targets == 0) & layout.needs_target),
    ):
        account.leave_out(reason, int((is_out & kept).sum()), stored[is_out & kept].sum())
        kept &= ~is_out
    pieces = drafts["piece"][np.repeat(kept, counts)]
    account.rows += int(kept.sum())
    account.pieces += int(np.count_nonzero(pieces["source"] & JOINED == 0))
    account.rows_without_target += int((targets[kept] == 0).sum())
    account.in_rows += int(stored[kept].sum())
    account.added += int((sizes - stored)[kept].sum())
    account.targets += int(targets[kept].sum())
    return pieces, np.cumsum(counts[kept]) - counts[kept]
