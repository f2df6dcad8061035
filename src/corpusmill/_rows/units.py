"""Turning documents into units, which are what a packer packs.

A unit is one sequence with its frame. Its body is the stored tokens that go inside the frame. Most
documents become one unit, and all of those are handled at once with NumPy. Three kinds are handled
one by one:

    a document that is too long and may not be split     is truncated, or left out
    a preference pair                                    becomes two units
    a document with images                               tells the packer where not to split it

A document that was stored with its BOS or EOS must not get a second one. So the body excludes that
token, and the frame puts it back. These two documents give the same row:

    stored       start  head  body  tail  stored_head  stored_tail    row
    a b c        0      1     3     1     0            0              BOS a b c EOS
    BOS a b c    1      1     3     1     1            0              BOS a b c EOS
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpusmill._base.arrays import Ints
from corpusmill._base.hashing import scrambled, seed_of
from corpusmill._rows.account import Account
from corpusmill._rows.filters import NoTarget
from corpusmill._rows.fim import MARKER_COUNT
from corpusmill._rows.layout import Layout
from corpusmill._rows.packing import ImageRun, PackingInput
from corpusmill._rows.subset import with_chance
from corpusmill._rows.truncation import KeptLengths
from corpusmill._store.documents import Documents
from corpusmill._store.table import Bools, DocumentTable
from corpusmill._tokenize.spans import ENDED, IMAGE, VERBATIM

UNIT = np.dtype(
    [
        ("document", np.int64),  # This is the document's number in the corpus.
        ("start", np.int64),  # The body starts at this place in the corpus's token stream.
        ("head", np.int64),  # The head, the body and the tail have this many tokens.
        ("body", np.int64),
        ("tail", np.int64),
        ("stored_head", np.int8),  # This is 1 if the head stands in for a stored token.
        ("stored_tail", np.int8),  # The same goes for the tail.
        ("each_piece", np.bool_),  # Every piece of the unit gets the whole frame.
        ("is_fim", np.bool_),
    ]
)

Ranges = list[tuple[int, int]]  # Each range is a start in the token stream and a length.


@dataclass
class Units:
    """The units of one group of documents."""

    items: NDArray[np.void]  # The dtype is `UNIT`.
    kept_ranges: dict[int, Ranges]  # For each truncated unit, this says what stays of its body.
    packing_input: PackingInput


class _FittedUnit(NamedTuple):
    item: Any  # It is one `UNIT`.
    kept_ranges: Ranges | None  # It is None if the body has lost nothing.


def units_of(table: DocumentTable, documents: Documents, layout: Layout, account: Account) -> Units:
    """Make the units of a group, and count in `account` what is truncated or left out."""
    items = _frame(table, layout)
    rooms = layout.seq_len - items["head"] - items["tail"] - MARKER_COUNT * items["is_fim"]
    must_fit = _must_fit_one_row(table, layout)
    is_too_long = must_fit & (items["body"] > rooms)
    is_pair = table.any_mark(table.marks["sequence"])
    has_image = table.any_mark(table.marks["flags"] & IMAGE)

    # Both of these are keyed by a document's index in the table.
    replacements: dict[int, list[_FittedUnit]] = {}
    image_runs: dict[int, list[ImageRun]] = {}
    for index in np.flatnonzero(is_too_long | is_pair | has_image).tolist():
        item, room = items[index], int(rooms[index])
        marks = _body_marks(table, index, item)
        if must_fit[index]:
            replacements[index] = _fit_to_row(marks, item, room, documents, layout, account)
            continue
        runs = _image_runs(marks, item, layout.image_margin)
        if any(run.stop - run.start > room for run in runs):
            account.leave_out("too-long", 1, table.lengths[index])
            replacements[index] = []
        else:
            image_runs[index] = runs

    # A document may have become no unit or several, so from here on the indices are of units.
    counts = np.ones(len(table), np.int64)
    for index, fitted in replacements.items():
        counts[index] = len(fitted)
    first_units = np.cumsum(counts) - counts
    items = np.repeat(items, counts)
    kept_ranges = {}
    for index, fitted in replacements.items():
        for number, unit in enumerate(fitted, start=int(first_units[index])):
            items[number] = unit.item
            if unit.kept_ranges is not None:
                kept_ranges[number] = unit.kept_ranges
    image_runs = {int(first_units[index]): runs for index, runs in image_runs.items()}
    return Units(items, kept_ranges, _packing_input(items, image_runs, layout))


def _frame(table: DocumentTable, layout: Layout) -> NDArray[np.void]:
    """Make one unit of each document, with the frame that it needs."""
    framing, flags = layout.framing, table.marks["flags"]
    # A chat has all the special tokens that its template wrote, and a causal model wants no more.
    is_framed = framing.each_piece | ~table.any_mark(flags & VERBATIM)
    has_head, has_tail = framing.found_in(table)
    has_head &= is_framed
    has_tail &= is_framed

    items = np.zeros(len(table), UNIT)
    items["document"] = table.numbers
    items["start"] = table.starts + has_head
    items["head"] = np.where(is_framed, len(framing.head), 0)
    items["body"] = table.lengths - has_head - has_tail
    items["tail"] = np.where(is_framed, len(framing.tail), 0)
    items["stored_head"] = has_head
    items["stored_tail"] = has_tail
    if not framing.each_piece:
        has_inner_eos = table.any_mark(flags & ENDED) & ~has_tail
        items["tail"][has_inner_eos] = 0
    if layout.fim:
        draws = scrambled(table.digests, seed_of("fim", layout.fim_seed))
        items["is_fim"] = with_chance(draws, layout.fim.rate) & ~table.any_mark(flags & IMAGE)
    # Fill-in-the-middle rearranges each piece by itself, so each needs a frame.
    items["each_piece"] = items["is_fim"] | framing.each_piece
    return items


def _must_fit_one_row(table: DocumentTable, layout: Layout) -> Bools:
    """Tell which documents may not be split over several rows."""
    if layout.too_long == "auto":  # An answer must not be parted from its prompt.
        return table.any_mark(table.marks["weight"] == 0)
    return np.full(len(table), layout.too_long != "split")


def _body_marks(table: DocumentTable, index: int, item: Any) -> NDArray[np.void]:
    """Return a document's marks, without the stored tokens that its frame stands in for."""
    marks = table.marks_of(index).copy()
    marks["length"][0] -= np.uint32(item["stored_head"])
    marks["length"][-1] -= np.uint32(item["stored_tail"])
    return marks


def _image_runs(marks: NDArray[np.void], item: Any, margin: int) -> list[ImageRun]:
    """Find where a unit must not be split: in an image, or in the `margin` tokens after it."""
    # The packer's offsets count the frame only if it goes around the whole unit.
    head, tail = (0, 0) if item["each_piece"] else (int(item["head"]), int(item["tail"]))
    mark_stops = head + np.cumsum(marks["length"], dtype=np.int64)
    runs: list[ImageRun] = []
    for mark in np.flatnonzero(marks["flags"] & IMAGE):
        start = int(mark_stops[mark] - marks["length"][mark])
        stop = int(min(mark_stops[mark] + margin, mark_stops[-1] + tail))
        if runs and start < runs[-1].stop:  # It starts in the margin of the image before.
            runs[-1] = ImageRun(runs[-1].start, stop, runs[-1].images + 1)
        else:
            runs.append(ImageRun(start, stop, 1))
    return runs


def _fit_to_row(
    marks: NDArray[np.void],
    item: Any,
    room: int,
    documents: Documents,
    layout: Layout,
    account: Account,
) -> list[_FittedUnit]:
    """Return a unit for each of a document's sequences, with a body of at most `room` tokens.

    The list is empty if the document is left out. That happens if it cannot be made to fit, if one
    of its sequences would have nothing to train on, or if a pair's two would be the same.
    """
    borders = np.flatnonzero(np.diff(marks["sequence"])) + 1
    sequences = np.split(marks, borders)
    lengths = marks["length"].astype(np.int64)
    is_too_long = any(sequence["length"].sum() > room for sequence in sequences)

    kept: list[KeptLengths] | None = None
    if not is_too_long:
        kept = [KeptLengths(part, np.zeros(len(part), bool)) for part in np.split(lengths, borders)]
    elif layout.truncator and room >= 0:
        spare_tail = 0 if item["each_piece"] else int(item["tail"])
        kept = layout.truncator(sequences, room, spare_tail)

    stored = item["body"] + item["stored_head"] + item["stored_tail"]
    if not kept or not all(map(_keeps_a_target, sequences, kept)):
        account.leave_out("too-long" if is_too_long else NoTarget.reason.name, 1, stored)
        return []
    mark_starts = np.split(item["start"] + np.cumsum(lengths) - lengths, borders)
    if is_too_long and layout.drops_ties:
        chosen, rejected = map(partial(_kept_ids, documents), sequences, mark_starts, kept)
        if np.array_equal(chosen, rejected):
            account.leave_out("equal-once-cut", 1, stored)
            return []
    if is_too_long:
        account.cut.items += 1
    return [
        _sequence_unit(item, sequence, starts, kept_lengths, account)
        for sequence, starts, kept_lengths in zip(sequences, mark_starts, kept, strict=True)
    ]


def _keeps_a_target(marks: NDArray[np.void], kept: KeptLengths) -> bool:
    return bool(kept.lengths[marks["weight"] != 0].any())


def _kept_starts(marks: NDArray[np.void], mark_starts: Ints, kept: KeptLengths) -> Ints:
    return np.asarray(mark_starts + np.where(kept.loses_start, marks["length"] - kept.lengths, 0))


def _kept_ids(
    documents: Documents, marks: NDArray[np.void], mark_starts: Ints, kept: KeptLengths
) -> NDArray[Any]:
    return np.concatenate(documents.gather(_kept_starts(marks, mark_starts, kept), kept.lengths))


def _sequence_unit(
    document: Any, marks: NDArray[np.void], mark_starts: Ints, kept: KeptLengths, account: Account
) -> _FittedUnit:
    """Narrow a document's unit to what stays of one sequence, and count the tokens that go."""
    item = document.copy()
    item["start"] = mark_starts[0]
    item["body"] = kept.lengths.sum()
    lost = marks["length"] - kept.lengths
    account.cut.tokens += int(lost.sum())
    account.cut_targets += int(lost[marks["weight"] != 0].sum())
    if not kept.is_whole and not item["each_piece"]:
        # An EOS here would teach the model to stop in mid-sentence.
        account.cut.tokens += int(item["stored_tail"])
        item["tail"] = item["stored_tail"] = 0
    if not lost.any():
        return _FittedUnit(item, None)
    return _FittedUnit(item, _merge_ranges(_kept_starts(marks, mark_starts, kept), kept.lengths))


def _merge_ranges(starts: Ints, lengths: Ints) -> Ranges:
    """Join the ranges that touch, and drop the empty ones."""
    ranges: Ranges = []
    previous_stop = None
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        if not length:
            continue
        if start == previous_stop:
            previous_start, previous_length = ranges[-1]
            ranges[-1] = previous_start, previous_length + length
        else:
            ranges.append((start, length))
        previous_stop = start + length
    return ranges


def _packing_input(
    items: NDArray[np.void], image_runs: dict[int, list[ImageRun]], layout: Layout
) -> PackingInput:
    """Describe the units to a packer.

    A frame around the whole unit is part of its length, and can be split like any other tokens. A
    frame around each piece is overhead, as are the markers of fill-in-the-middle and the gap.
    """
    frames, each_piece = items["head"] + items["tail"], items["each_piece"]
    lengths = items["body"] + np.where(each_piece, 0, frames)
    overheads = np.where(each_piece, frames, 0) + MARKER_COUNT * items["is_fim"] + layout.gap
    return PackingInput(
        lengths=np.maximum(lengths, 1),  # A unit that is all frame must still get a piece.
        overheads=overheads,
        image_runs=image_runs,
        most_images=layout.most_images,
        shortest_piece=layout.shortest_piece,
    )
