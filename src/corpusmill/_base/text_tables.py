"""Aligned columns of plain text, for the reports that commands print."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

Row = Sequence[str]


def aligned(rows: Iterable[Row], alignment: str, gap: int = 2) -> list[str]:
    """Return a line for each row, with each column as wide as its widest cell.

    `alignment` has "<" or ">" for each column, and its last holds for any further ones. A row may
    lack its last cells. A plain string is a line of its own, which widens no column.
    """
    rows = list(rows)
    columns = zip_longest(*(row for row in rows if not isinstance(row, str)), fillvalue="")
    formats = [
        f"{alignment[min(number, len(alignment) - 1)]}{max(map(len, column))}"
        for number, column in enumerate(columns)
    ]
    return [
        row if isinstance(row, str) else (" " * gap).join(map(format, row, formats)).rstrip()
        for row in rows
    ]
