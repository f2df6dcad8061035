"""Keeping what a user has written into a model card, when the card is written again.

A card ends with a comment that has a short hash of each line that corpusmill wrote. Comparing with
those shows which lines the user has added or removed, and the new card gets the same edits.
"""

import re
from collections import defaultdict
from difflib import SequenceMatcher

import xxhash

_STAMP = "<!-- corpusmill updates its own lines, and keeps yours: {} -->"
_STAMP_PATTERN = re.compile(_STAMP.format("([0-9a-f]*)") + "\n?")
_DIGITS = 6


def _hashes(lines: list[str]) -> list[str]:
    data = (line.rstrip().encode(errors="surrogateescape") for line in lines)
    return [xxhash.xxh3_64_hexdigest(line)[:_DIGITS] for line in data]


def without_stamp(card: str) -> str:
    return _STAMP_PATTERN.sub("", card)


def stamp_of(card: str) -> str:
    """Return the comment that marks all of a card's lines as corpusmill's."""
    return _STAMP.format("".join(_hashes(card.rstrip().split("\n"))))


def updated(card: str | None, fresh: str) -> str:
    """Return the fresh card with the edits of `card`. One without the comment is all the user's."""
    new = fresh.rstrip().split("\n")
    lines = new
    if card and card.strip():
        if not (stamp := _STAMP_PATTERN.search(card)):
            return card
        old = re.findall(f".{{{_DIGITS}}}", stamp[1])
        lines = _merged(old, without_stamp(card).rstrip().split("\n"), new)
    return "\n".join([*lines, "", stamp_of(fresh), ""])


def _merged(old: list[str], edited: list[str], new: list[str]) -> list[str]:
    """`old` has the hashes of the lines that both of the others come from."""
    removed: set[int] = set()
    added_before: dict[int, list[str]] = defaultdict(list)
    for kind, start, stop, first, last in _changes(old, edited):
        if kind != "equal":
            removed.update(range(start, stop))
            added_before[start] += edited[first:last]
    lines = []
    for kind, start, stop, first, last in _changes(old, new):
        # Line by line, a new line takes the place of the old one unless the user has removed that.
        if kind == "equal" or stop - start == last - first:
            for index, line in enumerate(new[first:last], start):
                lines += added_before.pop(index, [])
                is_gone = index in removed and kind == "equal"
                lines += [] if is_gone else [line]
            continue
        if last > first and not new[first].startswith("|"):  # A new row stays with its table.
            lines += added_before.pop(start, [])
        lines += new[first:last]
        for index in range(start, stop):
            lines += added_before.pop(index, [])
    return lines + added_before.pop(len(old), [])


def _changes(old: list[str], lines: list[str]) -> list[tuple[str, int, int, int, int]]:
    return list(SequenceMatcher(None, old, _hashes(lines), autojunk=False).get_opcodes())
