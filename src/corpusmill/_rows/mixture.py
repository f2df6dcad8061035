"""Several corpora in one training order. Which row comes at a position needs no state.

Each corpus in turn takes its share of the positions that the corpora before it have left, evenly
spaced. Say that A, B and C are to give 1/2, 1/4 and 1/4 of the rows. Then A takes half of all
positions, B takes half of the rest, and C takes all that remain:

    position    0   1   2   3   4   5   6   7
    A               A0      A1      A2      A3
    B                   B0              B1
    C           C0              C1

A2 is position 2 of A's own training order. So the weights hold over any range of positions.
"""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from corpusmill._base.arrays import Ints
from corpusmill._base.errors import CorpusmillError
from corpusmill._rows.dataset import Row, RowDataset, ShuffledRows, checked_index
from corpusmill._store.documents import Documents


def check_mixable(parts: Sequence[Documents]) -> None:
    """Refuse corpora with different tokenizers, and a corpus that is named twice."""
    first = parts[0]
    for number, other in enumerate(parts[1:], start=1):
        if other.tokenizer.identity != first.tokenizer.identity:
            raise CorpusmillError(
                f"{first.folder} and {other.folder} have different tokenizers "
                f"({_tokenizer_name(first)}; {_tokenizer_name(other)}), so their ids do not mean "
                "the same. Prepare both with the same --tokenizer and --add-token."
            )
        for earlier in parts[:number]:
            if earlier.fingerprint == other.fingerprint:
                raise CorpusmillError(
                    f"{earlier.folder} and {other.folder} are the same corpus. Name it once."
                )


def _tokenizer_name(documents: Documents) -> str:
    info = documents.tokenizer
    return f"{info.name} with {' '.join(info.added)}" if info.added else info.name


class RowMixture:
    """Rows of several corpora, mixed by weight. Users see it through `corpusmill.mix`.

    A weight is a share of the tokens, padding aside. Without weights, each corpus counts by its
    size. Each corpus goes through its own epochs.
    """

    def __init__(
        self,
        parts: Sequence[RowDataset],
        weights: Sequence[float] | None,
        starts: Sequence[int] | None = None,
    ) -> None:
        """Each corpus's own order is taken up at its position in `starts`, or else at 0."""
        kinds = {(rows.settings.seq_len, rows.masker is None, rows.sequences) for rows in parts}
        if len(kinds) != 1:
            raise CorpusmillError("Only rows of the same length and kind mix. Lay them out alike.")
        if not all(0 < weight < math.inf for weight in weights or ()):
            raise CorpusmillError(f"The weights cannot be {weights}. Give numbers above 0.")
        check_mixable([rows.documents for rows in parts])
        self.parts = list(parts)
        self.starts = list(starts or [0] * len(parts))

        # Rows that are half padding must come twice as often. The fractions are exact, so that
        # 0.6 and 0.3 give the same order as 6 and 3.
        tokens = [rows.source.plan.account.filled for rows in parts]
        row_weights = [
            Fraction(str(weight)) * len(rows) / count if count else Fraction(0)
            for weight, rows, count in zip(weights or tokens, parts, tokens, strict=True)
        ]
        # Each corpus gives this share of all the rows.
        self.rates = [weight / (sum(row_weights) or 1) for weight in row_weights]
        self._shares_of_rest = [
            weight / (sum(row_weights[number:]) or 1) for number, weight in enumerate(row_weights)
        ]

    def __repr__(self) -> str:
        return f"<Mixture of {', '.join(map(repr, self.parts))}>"

    def __len__(self) -> int:
        """Count the rows of all the corpora together."""
        return sum(map(len, self.parts))

    @property
    def tokens_per_row(self) -> float:
        """The mean number of a row's positions that are not padding."""
        return sum(
            float(rate) * rows.source.plan.account.filled / len(rows)
            for rate, rows in zip(self.rates, self.parts, strict=True)
        )

    @property
    def unrepeated(self) -> int:
        """So many positions can be taken before a corpus begins a pass that is not its first."""
        places = zip(self.parts, self.starts, self.rates, strict=True)
        return min(math.floor((len(rows) - start) / rate) for rows, start, rate in places)

    def positions_after(self, count: int) -> list[int]:
        """Return where each corpus stands in its own order, once so many rows have been taken."""
        positions = []
        for start, share in zip(self.starts, self._shares_of_rest, strict=True):
            taken = share.numerator * count // share.denominator
            positions.append(start + taken)
            count -= taken
        return positions

    def locate(self, position: int) -> tuple[int, int]:
        """Return the number of the corpus that has a position, and the position in its order."""
        for number, share in enumerate(self._shares_of_rest):
            taken_before = share.numerator * position // share.denominator
            taken_after = share.numerator * (position + 1) // share.denominator
            if taken_after > taken_before:
                return number, self.starts[number] + taken_before
            position -= taken_before
        raise CorpusmillError("The mixture has no rows.")

    def position_of(self, number: int, position_in_corpus: int) -> int:
        """Undo `locate`."""
        taken = position_in_corpus - self.starts[number]
        position = math.ceil((taken + 1) / self._shares_of_rest[number]) - 1
        for share in reversed(self._shares_of_rest[:number]):
            position = math.floor(position / (1 - share))
        return position

    def positions_of(self, number: int, rows: int | Ints, count: int) -> Iterator[int]:
        """Yield each of the first `count` positions that has one of these rows of this corpus."""
        order, start = self.parts[number].order, self.starts[number]
        stop = self.positions_after(count)[number]
        for epoch in range(start // order.rows, math.ceil(stop / order.rows)):
            for position in order.positions_of(np.atleast_1d(rows), epoch):
                if position >= stop:
                    return
                if position >= start:
                    yield self.position_of(number, position)

    def shuffled(self, count: int | None = None, *, start: int = 0) -> "MixedRows":
        """Return the training order from position `start`, which is all that resuming needs."""
        count = len(self) if count is None else count
        if min(count, start) < 0:
            raise CorpusmillError(f"{self!r} has no {count} rows to give from position {start}.")
        return MixedRows(self, start, count)


class MixedRows:
    """Consecutive positions of a mixture's training order, as a map-style data set."""

    def __init__(self, mixture: RowMixture, start: int, count: int) -> None:
        self._mixture = mixture
        self._start = start
        self._count = count
        end = max(mixture.starts) + start + count
        self._orders = [ShuffledRows(rows, 0, end) for rows in mixture.parts]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        position = self._start + checked_index(index, self._count, "row")
        number, position_in_corpus = self._mixture.locate(position)
        return self._orders[number][position_in_corpus]

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(self._count))
