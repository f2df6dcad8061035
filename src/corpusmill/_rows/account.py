"""Where every stored token went: stored = in_rows + cut + left out."""

from typing import Any

import msgspec
from numpy.typing import NDArray

from corpusmill._base.units import plural
from corpusmill._store.table import DocumentTable

LEFT_OUT = {
    "duplicate": ("document", "an exact copy"),
    "too-short": ("document", "too short"),
    "too-long": ("document", "too long"),
    "no-target": ("document", "nothing to train on"),
    "short-piece": ("piece", "too short"),
    "short-row": ("row", "too short"),
    "row-without-target": ("row", "nothing to train on"),
}


class Count(msgspec.Struct):
    items: int = 0
    tokens: int = 0


class Account(msgspec.Struct):
    documents: int = 0
    stored: int = 0
    left_out: dict[str, Count] = {}
    cut: Count = msgspec.field(default_factory=Count)
    cut_targets: int = 0  # of the tokens cut, those that would have been trained on
    split: int = 0  # documents that lie in more than one row
    rows: int = 0
    pieces: int = 0
    in_rows: int = 0
    added: int = 0  # BOS, EOS and the like, less those that a document had already
    targets: int = 0  # under mlm, the tokens that may be chosen
    rows_without_target: int = 0  # among `rows`

    def see(self, table: DocumentTable) -> None:
        self.documents += len(table)
        self.stored += int(table.lengths.sum())

    def leave_out(self, reason: str, items: int, tokens: int) -> None:
        if items:
            count = self.left_out.setdefault(reason, Count())
            count.items, count.tokens = count.items + int(items), count.tokens + int(tokens)

    def without(self, table: DocumentTable, which: NDArray[Any], reason: str) -> DocumentTable:
        self.leave_out(reason, which.sum(), table.lengths[which].sum())
        return table.pick(~which)

    def losses(self) -> str:
        """What did not get into a row, as a clause."""
        found = [f"{plural(self.cut.items, 'document')} cut by {plural(self.cut.tokens, 'token')}"]
        found = found[: bool(self.cut.items)]
        for reason, count in self.left_out.items():
            noun, why = LEFT_OUT[reason]
            found.append(
                f"{plural(count.items, noun)} left out ({why if count.tokens else 'only an EOS'})"
            )
        return ", ".join(found)

    def lost_to_length(self) -> int:
        return self.cut.tokens + self.left_out.get("too-long", Count()).tokens

    def is_heavy_loss(self) -> bool:
        return self.lost_to_length() > self.stored / 10

    @property
    def filled(self) -> int:
        """Positions that are not padding."""
        return self.in_rows + self.added
