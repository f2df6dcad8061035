"""The account of a plan: every stored token is in a row, truncated, or left out for a reason."""

import msgspec

from corpusmill._base.units import plural
from corpusmill._rows.filters import FILTERS, NoTarget
from corpusmill._store.table import DocumentTable

_FILTER_REASONS = [*(kind.reason for kind in FILTERS), NoTarget.reason]

# For each reason, this gives the noun for what is counted and the wording that users read.
LEFT_OUT = {
    **{reason.name: ("document", reason.wording) for reason in _FILTER_REASONS},
    "too-long": ("document", "too long"),
    "equal-once-cut": ("pair", "the answers are equal once cut"),
    "short-piece": ("piece", "too short"),
    "short-row": ("row", "too short"),
    "row-without-target": ("row", "nothing to train on"),
}
TOO_LONG = ("too-long", "equal-once-cut")  # Longer rows would keep what these leave out.


class Count(msgspec.Struct):
    """A number of documents, pieces or rows, and a number of stored tokens that they lost."""

    items: int = 0
    tokens: int = 0


class Account(msgspec.Struct):
    """Where the tokens of one split went. It is stored in the plan, and users see its fields.

    `documents` and `stored` count the split's documents and their tokens, before any filter. Then

        stored = in_rows + cut.tokens + the tokens in left_out
    """

    documents: int = 0
    stored: int = 0
    left_out: dict[str, Count] = {}  # The keys are those of `LEFT_OUT`.
    cut: Count = msgspec.field(default_factory=Count)  # These documents were truncated.
    cut_targets: int = 0  # This many of the truncated tokens would have been trained on.
    split: int = 0  # This many documents lie in more than one row.
    rows: int = 0
    pieces: int = 0
    in_rows: int = 0
    added: int = 0  # The rows add this many special tokens that the documents did not have.
    targets: int = 0  # These tokens are trained on or, under mlm, may be masked.
    rows_without_target: int = 0  # These rows were kept, so `rows` counts them too.

    @property
    def filled(self) -> int:
        """The number of positions in the rows that are not padding."""
        return self.in_rows + self.added

    def add_documents(self, table: DocumentTable) -> None:
        self.documents += len(table)
        self.stored += int(table.lengths.sum())

    def leave_out(self, reason: str, items: int, tokens: int) -> None:
        if items:
            count = self.left_out.setdefault(reason, Count())
            count.items += int(items)
            count.tokens += int(tokens)

    def losses(self) -> str:
        """Describe what did not get into a row, as part of a sentence. It is empty if all did."""
        clauses = []
        if self.cut.items:
            documents, tokens = plural(self.cut.items, "document"), plural(self.cut.tokens, "token")
            clauses.append(f"{documents} cut by {tokens}")
        for reason, count in self.left_out.items():
            noun, wording = LEFT_OUT[reason]
            if not count.tokens:
                wording = "only an EOS"
            clauses.append(f"{plural(count.items, noun)} left out ({wording})")
        return ", ".join(clauses)

    def lost_to_length(self) -> int:
        """Count the tokens that were truncated or left out because the rows are too short."""
        return self.cut.tokens + sum(self.left_out.get(why, Count()).tokens for why in TOO_LONG)

    def is_heavy_loss(self) -> bool:
        """Tell whether short rows cost more than a tenth of the tokens."""
        return self.lost_to_length() > self.stored / 10
