"""The loss of an embedder: each query is to pick its own passage among all those of the batch.

A row is one text, and the longest come first. For a query, `labels` has the number of its passage
among the passages, and `excused` those of the others that are right too, padded with their count.

    row      text                  labels   excused
    0        passage A              -100       -
    1        passage B              -100       -
    2        a question on B           1       2
    3        a question on both        0       1
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from corpusmill._model.families import Batch
from corpusmill._model.forward import to_device
from corpusmill._model.text_vectors import groups_by_length, text_vectors
from corpusmill._rows.masking import IGNORED
from corpusmill._run.recipe import DataSpec, Embed
from corpusmill._train.padded_rows import PaddedRowsLoss
from corpusmill._train.step import Sums, WholeBatchLoss

_INPUTS = ("input_ids", "attention_mask", "is_pooled")


class ContrastiveLoss(PaddedRowsLoss, WholeBatchLoss):
    """Without copies, this is sentence-transformers' MultipleNegativesRankingLoss."""

    def __init__(self, objective: Embed, data: DataSpec) -> None:
        super().__init__(data.seq_len)
        self._task = objective
        self.rows_per_example = 2 + objective.negatives

    def make_inputs(self, rows: Batch) -> Iterator[Batch]:
        return super().make_inputs({name: rows[name] for name in _INPUTS})

    def groups(self, rows: Batch, device: torch.device) -> Iterator[Batch]:
        for group in groups_by_length(rows["attention_mask"].sum(1).tolist(), device):
            yield from self.make_inputs({name: rows[name][group] for name in _INPUTS})

    def encode(self, model: Any, batch: Batch) -> Sums:
        return {"vectors": text_vectors(model, batch, self._task.embedding.pooling)}

    def of_vectors(self, model: Any, vectors: Tensor, batch: Batch) -> Tensor:
        is_query = batch["labels"] != IGNORED
        on_host = {name: batch[name][is_query] for name in ("labels", "excused")}
        on_host |= {"queries": is_query.nonzero()[:, 0], "passages": (~is_query).nonzero()[:, 0]}
        known = to_device(model, on_host, vectors.device)
        scores = self._task.scale * vectors[known["queries"]] @ vectors[known["passages"]].T
        scores = functional.pad(scores, (0, 1)).scatter(1, known["excused"], -torch.inf)[:, :-1]
        return functional.cross_entropy(scores, known["labels"], reduction="sum")

    def loss(self, model: Any, batch: Batch) -> Sums:
        """Stand in for the real loss where rows are only timed and measured."""
        return {"loss": (1 - self.encode(model, batch)["vectors"][:, 0]).sum()}

    def example_row(self, token: int) -> Batch:
        row = super().example_row(token)
        return row | {"is_pooled": row["attention_mask"] > 0}
