"""Working out each row's pieces from the documents' lengths and marks, without reading their ids.

Take three documents, for a causal model with rows of 8 and the packing concat. The corpus stores
their tokens end to end. This is its token stream, and a token's index in it is its place:

    place     0 1 2   3 4 5 6 7   8
    token     a b c   d e f g h   i

1. `units_of` frames each document, here with BOS (<) and EOS (>). That gives three units:

    < a b c >      < d e f g h >      < i >         The lengths are 5, 7 and 3.

2. The packer sees only those lengths. It answers with pieces, as offsets into the units:

    row  unit  offset  length
    0    0     0       5
    0    1     0       3
    1    1     3       4
    1    2     0       3

3. `_draft_pieces` turns each into a range of the stream, and the slices of the frame's head and
   tail that go around it. The plan stores these, and the index of each row's first piece:

    row  document  start  length  head  tail
    0    0         0      3       0:1   0:1         < a b c >
    0    1         3      2       0:1   0:0         < d e
    1    1         5      3       1:1   0:1         f g h >
    1    2         8      1       0:1   0:1         < i >

4. When a row is wanted, `source` reads those ranges and `dataset` adds the labels. Nothing predicts
   the first token of a piece, so it has no label (-), and neither has padding (_):

                 row 0               row 1
    ids          < a b c > < d e     f g h > < i > _
    positions    0 1 2 3 4 0 1 2     0 1 2 3 0 1 2 0
    labels       - a b c > - d e     - g h > - i > -

The account says that 9 tokens are stored and 9 are in rows, that 6 were added, and that 11 are
targets.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._rows.account import Account
from corpusmill._rows.fim import MARKER_COUNT
from corpusmill._rows.layout import Layout
from corpusmill._rows.packing import Pieces
from corpusmill._rows.units import UNIT, Units, units_of
from corpusmill._store.documents import Documents
from corpusmill._store.table import Bools, DocumentTable

# This many documents are packed together, which bounds the memory. Groups ignore the chunks, so
# rows do not depend on how the input was split.
GROUP = 4096

# A plan stores each piece in this form.
PIECE = np.dtype(
    [
        ("start", "<i8"),  # The piece's stored tokens start at this place in the stream.
        ("source", "<i8"),  # This is the document's number << FLAG_BITS, with the flags below.
        ("length", "<i4"),
        ("head", "u1", 2),  # This slice of the frame's head goes before the stored tokens.
        ("tail", "u1", 2),  # This slice of the frame's tail goes after them.
    ]
)
FLAG_BITS = 2
JOINED = 1  # The entry continues the piece before it, after tokens that truncation took out.
IS_FIM = 2  # The piece is rearranged for fill-in-the-middle.

# A draft is a piece with the counts that decide whether it, and its row, are kept.
_DRAFT = np.dtype(
    [
        ("piece", PIECE),
        ("row", np.int64),
        ("stored", np.int64),  # The piece accounts for this many of the corpus's tokens.
        ("size", np.int64),  # It fills this many positions, with its frame and markers.
        ("targets", np.int64),
    ]
)


class PlannedRows(NamedTuple):
    """Consecutive rows that are complete."""

    pieces: NDArray[np.void]  # The dtype is `PIECE`.
    row_starts: Ints  # Each row starts at this index of `pieces`.


def plan_rows(documents: Documents, layout: Layout, account: Account) -> Iterator[PlannedRows]:
    """Plan all the rows, a group of documents at a time, and fill in `account` on the way."""
    # Every piece is charged for a gap after it. A row's last piece needs none, so the row is longer
    # by one gap.
    packer = layout.packer(layout.seq_len + layout.gap)
    open_row = np.empty(0, _DRAFT)
    for table in layout.subset.groups(documents, GROUP, account):
        units = units_of(table, documents, layout, account)
        packed = packer.pack(units.packing_input)
        account.split += int(np.count_nonzero(np.bincount(packed.units) > 1))

        drafts = _draft_pieces(table, units, packed, layout)
        unit_of_draft = packed.units
        is_short = drafts["size"] < layout.shortest_piece
        if is_short.any():
            account.leave_out("short-piece", int(is_short.sum()), drafts["stored"][is_short].sum())
            drafts, unit_of_draft = drafts[~is_short], unit_of_draft[~is_short]
        drafts = _expand_truncated(drafts, unit_of_draft, units, table, layout)

        # The last row is held back, because the next group may add pieces to it.
        drafts = np.concatenate([_as_bytes(open_row), _as_bytes(drafts)]).view(_DRAFT)
        last_row_start = np.searchsorted(drafts["row"], drafts["row"].max(initial=0))
        open_row = drafts[last_row_start:]
        yield _finish_rows(drafts[:last_row_start], layout, account)
    yield _finish_rows(open_row, layout, account)


def _as_bytes(structs: NDArray[np.void]) -> NDArray[np.void]:
    """NumPy copies structs field by field, and these at once."""
    return structs.view(np.dtype((np.void, structs.itemsize)))


def _draft_pieces(
    table: DocumentTable, units: Units, packed: Pieces, layout: Layout
) -> NDArray[np.void]:
    """Turn the packer's offsets into ranges of the stream, and slices of the frame."""
    # These have an entry for each piece. NumPy is several times slower on whole structs.
    unit = {name: units.items[name].take(packed.units) for name in UNIT.names or ()}
    head, body, tail, each_piece = unit["head"], unit["body"], unit["tail"], unit["each_piece"]
    start, stop = packed.offsets, packed.offsets + packed.lengths
    drafts = np.zeros(len(packed.rows), _DRAFT)
    pieces = drafts["piece"]

    # If each piece is framed, the offsets count only the body, and the piece gets the whole frame.
    # Otherwise they count head, body and tail in turn, and the piece gets the parts that it covers.
    body_offset = np.where(each_piece, 0, head)
    tail_offset = head + body
    body_start = (start - body_offset).clip(0, body)
    body_stop = (stop - body_offset).clip(0, body)
    pieces["start"] = unit["start"] + body_start
    pieces["length"] = body_stop - body_start
    pieces["head"][:, 0] = np.where(each_piece, 0, np.minimum(start, head))
    pieces["head"][:, 1] = np.where(each_piece, head, np.minimum(stop, head))
    pieces["tail"][:, 0] = np.where(each_piece, 0, (start - tail_offset).clip(0, tail))
    pieces["tail"][:, 1] = np.where(each_piece, tail, (stop - tail_offset).clip(0, tail))
    pieces["source"] = (unit["document"] << FLAG_BITS) | np.where(unit["is_fim"], IS_FIM, 0)

    # A stored BOS is counted with its unit's first piece, and a stored EOS with the last.
    is_last = stop == units.packing_input.lengths[packed.units]
    stored_head = np.where(start == 0, unit["stored_head"], 0)
    stored_tail = np.where(is_last, unit["stored_tail"], 0)
    frame = _slice_lengths(pieces["head"]) + _slice_lengths(pieces["tail"])
    drafts["row"] = packed.rows
    drafts["stored"] = pieces["length"] + stored_head + stored_tail
    drafts["size"] = pieces["length"] + frame + MARKER_COUNT * unit["is_fim"]
    drafts["targets"] = _count_targets(table, pieces, layout)
    return drafts


def _slice_lengths(slices: NDArray[np.uint8]) -> Ints:
    return slices[:, 1].astype(np.int64) - slices[:, 0]


def _count_targets(table: DocumentTable, pieces: NDArray[np.void], layout: Layout) -> Ints:
    """Count the tokens of each piece that will have a label or, under mlm, may be masked."""
    starts, lengths = pieces["start"], pieces["length"]
    stops = starts + lengths
    if layout.framing.each_piece:  # A masked model predicts any stored token, and never the frame.
        return table.count_targets(starts, stops)

    # A causal model is trained on the markers and the tail too, but never on the head. And nothing
    # predicts a piece's first token, so a piece without a head loses whichever token comes first.
    is_fim = pieces["source"] & IS_FIM > 0
    loses_first = (_slice_lengths(pieces["head"]) == 0) & (pieces["source"] & JOINED == 0)
    loses_stored = loses_first & ~is_fim & (lengths > 0)
    loses_added = loses_first & ~loses_stored
    stored_targets = table.count_targets(starts + loses_stored, stops)
    added_targets = _slice_lengths(pieces["tail"]) + MARKER_COUNT * is_fim - loses_added
    return np.asarray(stored_targets + added_targets)


def _expand_truncated(
    drafts: NDArray[np.void],
    unit_of_draft: Ints,
    units: Units,
    table: DocumentTable,
    layout: Layout,
) -> NDArray[np.void]:
    """Replace the draft of each truncated unit with an entry for each range that it kept.

    Such a unit is one piece to the packer and in the row, but the stream has gaps in it. If
    "a b c d e", at place 0, loses "b c", the plan gets these two entries:

        start 0, length 1, with the head
        start 3, length 2, with the tail, and flagged as JOINED
    """
    if not units.kept_ranges:
        return drafts
    is_truncated = np.isin(unit_of_draft, list(units.kept_ranges))
    if not is_truncated.any():
        return drafts
    ranges_by_unit = [units.kept_ranges[unit] for unit in unit_of_draft[is_truncated].tolist()]
    counts = np.ones(len(drafts), np.int64)
    counts[is_truncated] = [len(ranges) for ranges in ranges_by_unit]
    drafts = np.repeat(drafts, counts)
    is_entry = np.repeat(is_truncated, counts)

    entries = drafts[is_entry]
    pieces = entries["piece"]
    all_ranges = np.array([kept for ranges in ranges_by_unit for kept in ranges])
    pieces["start"], pieces["length"] = all_ranges.T
    is_joined = np.array([index > 0 for ranges in ranges_by_unit for index in range(len(ranges))])
    is_continued = np.roll(is_joined, -1)
    pieces["source"][is_joined] |= JOINED
    pieces["head"][is_joined] = 0
    pieces["tail"][is_continued] = 0
    # The first entry keeps these two counts for the whole unit.
    entries["stored"][is_joined] = 0
    entries["size"][is_joined] = 0
    entries["targets"] = _count_targets(table, pieces, layout)
    drafts[is_entry] = entries
    return drafts


def _finish_rows(drafts: NDArray[np.void], layout: Layout, account: Account) -> PlannedRows:
    """Leave out the rows that the layout does not want, and count all of them in `account`."""
    if not len(drafts):
        return PlannedRows(drafts["piece"], np.empty(0, np.int64))
    row_starts = np.flatnonzero(np.diff(drafts["row"], prepend=-1))
    # Each of these has an entry for each row.
    piece_counts = np.diff(row_starts, append=len(drafts))
    stored = np.add.reduceat(drafts["stored"], row_starts)
    sizes = np.add.reduceat(drafts["size"], row_starts)
    targets = np.add.reduceat(drafts["targets"], row_starts)

    is_short: Bools = sizes < layout.shortest_row
    lacks_target = ~is_short & (targets == 0) & layout.needs_target
    account.leave_out("short-row", int(is_short.sum()), stored[is_short].sum())
    account.leave_out("row-without-target", int(lacks_target.sum()), stored[lacks_target].sum())
    is_kept = ~is_short & ~lacks_target

    pieces = _as_bytes(drafts["piece"])[np.repeat(is_kept, piece_counts)].view(PIECE)
    account.rows += int(is_kept.sum())
    account.pieces += int(np.count_nonzero(pieces["source"] & JOINED == 0))
    account.rows_without_target += int((targets[is_kept] == 0).sum())
    account.in_rows += int(stored[is_kept].sum())
    account.added += int((sizes - stored)[is_kept].sum())
    account.targets += int(targets[is_kept].sum())
    kept_counts = piece_counts[is_kept]
    return PlannedRows(pieces, np.cumsum(kept_counts) - kept_counts)
