"""What the losses of `finetune` share: each row is one text, padded at its end."""

from collections.abc import Iterator

import torch

from corpusmill._model.families import Batch
from corpusmill._rows.masking import IGNORED
from corpusmill._train.step import Loss


class PaddedRowsLoss(Loss):
    def __init__(self, seq_len: int) -> None:
        self._seq_len = seq_len

    def target_share(self) -> None:
        return None

    def count(self, rows: Batch) -> int:
        return int((rows["labels"] != IGNORED).sum())

    def make_inputs(self, rows: Batch) -> Iterator[Batch]:
        """Drop the columns that only the batch's other rows needed."""
        length = int(rows["attention_mask"].sum(1).max())
        yield {name: t[:, :length] if t.dim() == 2 else t for name, t in rows.items()}

    def example_row(self, token: int) -> Batch:
        ids = torch.full((1, self._seq_len), token)
        labels = torch.zeros_like(ids[:, 0])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
