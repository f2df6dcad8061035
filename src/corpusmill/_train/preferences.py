"""DPO (Rafailov et al., 2023): make the chosen answer of each pair likelier than the rejected one.

An answer's reward is beta times the log-probability that it has gained since the run began. A
pair's margin is the chosen answer's reward less the rejected one's, and its loss is
-log sigmoid(margin). The log-probabilities at the start come from `references`.
"""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import xxhash
from torch import Tensor
from torch.nn import functional

from corpusmill._base.errors import CorpusmillError
from corpusmill._model.experts import losses_with_router, with_router_loss
from corpusmill._model.families import Batch
from corpusmill._model.forward import target_losses
from corpusmill._rows.dataset import SIDES
from corpusmill._rows.masking import IGNORED
from corpusmill._rows.settings import ObjectiveName
from corpusmill._run.recipe import Recipe
from corpusmill._store.documents import Documents

LogProbabilities = dict[
    str, tuple[float, float]
]  # It maps a pair's key to its two answers' values.

_ROW_TOKENS = 512  # Attention over a packed row is wasted between its sequences, so rows are short.
# In another batch, the same model's log-probabilities differ by up to this share of themselves.
_ROUNDING = 1e-6


def _summed(batch: Batch, losses: Tensor) -> Tensor:
    return -(batch["in_sequence"] * losses).sum(1).view(-1, 2)


class Preferences:
    """The `Objective` of --objective dpo."""

    row_objective: ClassVar[ObjectiveName] = "causal"

    def __init__(self, recipe: Recipe, static_shapes: bool = False) -> None:
        if static_shapes:
            raise CorpusmillError("--objective dpo runs on cpu, cuda and mps. Choose one of those.")
        assert recipe.preference
        self._recipe, self._beta = recipe, recipe.preference.beta
        # Until these are set, the loss is fit only for measuring memory and time.
        self.references: LogProbabilities | None = None

    @classmethod
    def check_corpus(cls, documents: Documents) -> None:
        if not documents.holds["pairs"]:
            raise CorpusmillError(
                f"{documents.folder} holds no preference pairs, as --objective dpo needs. Prepare "
                "records with a prompt, a chosen and a rejected answer."
            )

    def count(self, rows: Batch) -> int:
        return int((rows["chosen_labels"] != IGNORED).any(1).sum())

    def keys_of(self, rows: Batch) -> dict[int, str]:
        """Name each row that has targets by its content."""
        labels = torch.cat(
            [rows[f"{s}_{name}"] for s in SIDES for name in ("input_ids", "labels")], 1
        )
        has_targets = (rows["chosen_labels"] != IGNORED).any(1).nonzero().flatten().tolist()
        return {
            row: xxhash.xxh3_128_hexdigest(labels[row].numpy().tobytes()) for row in has_targets
        }

    def make_inputs(self, rows: Batch) -> Iterator[Batch]:
        keys = self.keys_of(rows)
        known = self.references
        references = [(0.0, 0.0) if known is None else known[key] for key in keys.values()]
        yield self.packed(rows, list(keys)) | {"references": torch.tensor(references).view(-1, 2)}

    def packed(self, rows: Batch, pairs: list[int]) -> Batch:
        """Lay the pairs' sequences into few rows. Each target also gets its sequence's number."""
        sequences = []
        for row in pairs or [0]:  # A rank without a pair must still take its pass.
            for side in SIDES:
                length = int(rows[f"{side}_attention_mask"][row].sum())
                sequences.append(
                    [rows[f"{side}_{x}"][row, :length] for x in ("input_ids", "labels")]
                )
        places = self._places([len(ids) for ids, _ in sequences])
        height = 1 + max(row for row, _ in places)
        width = max(at + len(ids) for (_, at), (ids, _) in zip(places, sequences, strict=True))
        ids, positions, mask, numbers = torch.zeros(4, height, width, dtype=torch.long)
        targets = torch.full_like(ids, IGNORED)
        for number, ((row, start), (own_ids, labels)) in enumerate(
            zip(places, sequences, strict=True)
        ):
            here = row, slice(start, start + len(labels))
            ids[here], positions[here] = own_ids, torch.arange(len(labels))
            mask[here], numbers[here] = 1, number
            targets[row, start : start + len(labels) - 1] = labels[1:]
        indices = (targets.flatten() != IGNORED).nonzero().squeeze(1)
        return {
            "input_ids": ids,
            "position_ids": positions,
            "attention_mask": mask,
            "target_indices": indices,
            "targets": targets.flatten()[indices],
            # A sum under this mask always gives the same bits, unlike `index_add` on a GPU.
            "in_sequence": numbers.flatten()[indices] == torch.arange(2 * len(pairs))[:, None],
        }

    def _places(self, lengths: list[int]) -> list[tuple[int, int]]:
        """Give each sequence a row and a start. The longest go first, each to the emptiest row."""
        attention = self._recipe.attention
        if attention and attention.keeps_documents_apart:
            fewest = math.ceil(sum(lengths) / max(_ROW_TOKENS, *lengths))
            for height in range(fewest, len(lengths)):
                filled, places = [0] * height, [(0, 0)] * len(lengths)
                for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
                    row = filled.index(min(filled))
                    places[index] = row, filled[row]
                    filled[row] += lengths[index]
                if max(filled) <= self._recipe.seq_len:
                    return places
        return [(row, 0) for row in range(len(lengths))]

    def log_probabilities(self, model: Any, batch: Batch) -> Tensor:
        """Return a row for each pair, with the values of its chosen and its rejected answer."""
        return _summed(batch, target_losses(model, batch))

    def loss(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        if weight := self._recipe.router_loss_weight:
            losses, router_loss = losses_with_router(model, batch)
            sums = self._sums(_summed(batch, losses), batch)
            return with_router_loss(sums, len(batch["references"]) * router_loss, weight)
        return self._sums(self.log_probabilities(model, batch), batch)

    def _sums(self, log_probabilities: Tensor, batch: Batch) -> dict[str, Tensor]:
        rewards = self._beta * (log_probabilities - batch["references"])
        margins = rewards[:, 0] - rewards[:, 1]
        is_decided = margins.abs() > self._beta * _ROUNDING * batch["references"].abs().sum(1)
        return {
            "loss": -functional.logsigmoid(margins).sum(),
            "margin": margins.sum(),
            "accuracy": (margins.sign() * is_decided + 1).sum() / 2,  # A tie counts half.
        }

    def example_row(self, token: int) -> Batch:
        ids = torch.full((1, self._recipe.seq_len), token)
        row = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
        return {f"{side}_{name}": tensor for side in SIDES for name, tensor in row.items()}

    def describe(self) -> str:
        return f"preferences (DPO), beta {self._beta:g}"
