"""Several corpora in one training order. Which row comes at a position needs no state."""

import math
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from corpusmill._base.errors import CorpusmillError
from corpusmill._rows.dataset import Row, RowDataset, ShuffledRows, checked_index
from corpusmill._store.documents import Documents


def check_mixable(parts: Sequence[Documents]) -> None:
    first = parts[0]
    for number, other in enumerate(parts[1:], start=1):
        if other.tokenizer.identity != first.tokenizer.identity:
            infos = (first.tokenizer, other.tokenizer)
            names = [i.name + f" with {' '.join(i.added)}" * bool(i.added) for i in infos]
            raise CorpusmillError(
                f"{first.folder} and {other.folder} have different tokenizers ({names[0]}; "
                f"{names[1]}), so their ids do not mean the same. Prepare both with the same "
                "--tokenizer and --add-token."
            )
        if twin := next((p for p in parts[:number] if p.fingerprint == other.fingerprint), None):
            raise CorpusmillError(
                f"{twin.folder} and {other.folder} are the same corpus. Name it once."
            )


class RowMixture:
    """Rows of several corpora, mixed by weight. Users see it through `corpusmill.mix`.

    A weight is a share of the tokens, padding aside. Each corpus goes through its own epochs.
    """

    def __init__(self, parts: Sequence[RowDataset], weights: Sequence[float] | None) -> None:
        if (
            len({(rows.settings.seq_len, rows.masker is None, rows.sequences) for rows in parts})
            != 1
        ):
            raise CorpusmillError("Only rows of the same length and kind mix. Lay them out alike.")
        if not all(0 < weight < math.inf for weight in weights or ()):
            raise CorpusmillError(f"The weights cannot be {weights}. Give numbers above 0.")
        check_mixable([rows.documents for rows in parts])
        self.parts = list(parts)
        tokens = [rows.source.plan.account.filled for rows in parts]
        given = [Fraction(str(weight)) for weight in weights or tokens]
        # Rows that are half padding must come twice as often.
        rates = [
            weight * len(rows) / count if count else Fraction(0)
            for weight, rows, count in zip(given, parts, tokens, strict=True)
        ]
        # Each corpus in turn takes its share of the positions that those before it left.
        self._shares = [rate / (sum(rates[i:]) or 1) for i, rate in enumerate(rates)]
        self.rates = [rate / (sum(rates) or 1) for rate in rates]

    def __repr__(self) -> str:
        return f"<Mixture of {', '.join(map(repr, self.parts))}>"

    def __len__(self) -> int:
        """The rows of all the corpora together."""
        return sum(map(len, self.parts))

    def locate(self, position: int) -> tuple[int, int]:
        """A corpus, and the position in its own order."""
        for number, share in enumerate(self._shares):
            taken, then = (
                share.numerator * p // share.denominator for p in (position, position + 1)
            )
            if then > taken:
                return number, taken
            position -= taken
        raise CorpusmillError("The mixture has no rows.")

    def shuffled(self, count: int | None = None, *, start: int = 0) -> "MixedRows":
        """The training order from position `start`, which is all that resuming needs."""
        count = len(self) if count is None else count
        if min(count, start) < 0:
            raise CorpusmillError(f"{self!r} has no {count} rows to give from position {start}.")
        return MixedRows(self, start, count)

    def collate(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return self.parts[0].collate(rows)


class MixedRows:
    def __init__(self, mixture: RowMixture, start: int, count: int) -> None:
        self._mixture, self._start, self._count = mixture, start, count
        self._orders = [ShuffledRows(rows, 0, start + count) for rows in mixture.parts]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        part, position = self._mixture.locate(
            self._start + checked_index(index, self._count, "row")
        )
        return self._orders[part][position]

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(self._count))
