"""Where the matches of a document lie among a corpus's rows."""

import numpy as np

from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.source import PackedRow
from corpusmill._view.search import Hit, count_in


class Places:
    """`rows` has every row that a match touches. `best` is the number of the match to show."""

    def __init__(self, dataset: RowDataset, hit: Hit) -> None:
        self._dataset, self._hit = dataset, hit
        self._table = dataset.documents.table(hit.item, hit.item + 1)
        first, size = int(self._table.starts[0]), len(hit.ids)
        self._ranges = first + hit.matches
        starts, stops = hit.matches.T
        opened = np.bincount(starts, minlength=size + 1) - np.bincount(stops, minlength=size + 1)
        matched = np.flatnonzero(np.cumsum(opened))

        # Each token of a match gets its row, and all others -1.
        self._row_of = np.full(size, -1)
        packed_rows = dataset.source.plan.rows_of(hit.item, first + matched)
        self._row_of[matched] = packed_rows // dataset.sequences
        self.rows = np.unique(self._row_of[self._row_of >= 0])
        # It counts most that a match is in a row, then that it is certain, then that none is cut.
        in_rows = count_in(hit.matches, self._row_of >= 0)
        self._merits = 4 * (in_rows > 0) + 2 * hit.is_certain + (in_rows == stops - starts)
        self.best = int(np.argmax(self._merits))

    def under(self, dataset: RowDataset) -> "Places":
        """Return the places among other rows of the same documents."""
        is_same = dataset.source.plan.key == self._dataset.source.plan.key
        return self if is_same else Places(dataset, self._hit)

    def targets(self, most: int) -> list[dict[str, int]]:
        """Tell what to mark in each row. The row in which the best match begins comes first."""
        start, stop = self._hit.matches[self.best]
        first = next((row for row in self._row_of[start:stop].tolist() if row >= 0), None)
        rows = [] if first is None else [first, *self.rows[self.rows != first][: most - 1].tolist()]
        return [{"row": row} | self.marked_in(self._dataset.pack(row)) for row in rows]

    def marked_in(self, sequences: list[PackedRow]) -> dict[str, int]:
        """Return the side and the ends of a row's best match, as far as it goes on unbroken."""
        places = np.concatenate([packed.places for packed in sequences])
        ordered = np.sort(places)
        lows, highs = np.searchsorted(ordered, self._ranges).T
        best = np.argmax(np.where(lows < highs, self._merits, -1))
        wanted = ordered[lows[best] : highs[best]]
        side, token = divmod(int(np.argmax(places == wanted[0])), len(sequences[0].places))
        following = sequences[side].places[token : token + len(wanted)]
        size = int(np.cumprod(following == wanted[: len(following)]).sum())
        return {"side": side, "token": token, "until": token + size - 1}

    def why_in_no_row(self) -> str:
        dataset = self._dataset
        if len(dataset.source.layout.subset.in_split(self._table, dataset.documents)):
            return "cut or left out"
        return "held out for validation" if dataset.settings.split == "train" else "in training"
