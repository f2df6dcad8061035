"""Objectives: what a model is trained to predict, and how its loss is computed.

To add one, write a class here, enter it in `OBJECTIVES`, add its name to `ObjectiveName` in
`_rows/settings.py`, and run `make keywords`. The metrics that its `loss` returns reach
metrics.jsonl, the plot, the card and the viewer. They are also measured on the validation rows,
with `val_` before their names.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from corpusmill._base.errors import CorpusmillError
from corpusmill._model.experts import losses_with_router, with_router_loss
from corpusmill._model.families import Batch, family_of
from corpusmill._model.forward import cross_entropy_sum
from corpusmill._model.heads import label_logits
from corpusmill._rows.fim import Fim
from corpusmill._rows.masking import IGNORED
from corpusmill._rows.settings import DocumentSettings, ObjectiveName
from corpusmill._run.data import Corpora
from corpusmill._run.recipe import Recipe, look_up
from corpusmill._store.documents import Documents
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train.preferences import Preferences

Sums = dict[str, Tensor]  # Each is a scalar on the device: a sum over one micro-batch.


class Loss(Protocol):
    """Turns rows into a loss. Only `loss` runs on the device, and the rest on the host."""

    def __init__(self, recipe: Recipe, static_shapes: bool = False) -> None:
        """With `static_shapes`, all that `make_inputs` yields must have the same shapes."""

    def count(self, rows: Batch) -> int:
        """Count what the sums are divided by. A row whose labels are all -100 counts nothing."""

    def make_inputs(self, rows: Batch) -> Iterator[Batch]:
        """Turn a micro-batch of rows into the input of `loss`, or rarely into several.

        Whatever depends on the rows' values is found here, so that `loss` never waits for a GPU.
        """

    def loss(self, model: Any, batch: Batch) -> Sums:
        """Return the summed "loss", and any other metrics, under the same names every time."""

    def example_row(self, token: int) -> Batch:
        """Make a row of this token that needs as much memory as any real row."""

    def describe(self) -> str:
        """Name the objective for the model card."""


class Objective(Loss, Protocol):
    """A loss on the rows of a corpus."""

    # The rows are laid out and labelled as for this objective. "mlm" needs a masked model, and the
    # others need a causal one.
    row_objective: ClassVar[ObjectiveName]

    @classmethod
    def check_corpus(cls, documents: Documents) -> None:
        """Refuse a corpus that this objective cannot train on."""


class TokenPrediction(Objective):
    """The cross-entropy of tokens of plain text. A subclass says which tokens are the targets."""

    def __init__(self, recipe: Recipe, static_shapes: bool = False) -> None:
        self.recipe = recipe
        self.static_shapes = static_shapes

    @classmethod
    def check_corpus(cls, documents: Documents) -> None:
        if documents.holds["pairs"]:
            raise CorpusmillError(
                f"{documents.folder} holds preference pairs. Train on those in a run of their own, "
                "with --objective dpo and a causal model as --init."
            )
        if documents.holds["images"]:
            raise CorpusmillError(
                f"{documents.folder} holds images, and `train` trains language models on text. "
                "Give its rows to a trainer for those: `corpus.rows()`, or `corpusmill export`."
            )

    @abstractmethod
    def targets(self, labels: Tensor) -> Tensor:
        """Return the id that each position is to predict, or -100."""

    @abstractmethod
    def target_share(self) -> float:
        """Return the share of a full row's positions that have a target."""

    def count(self, rows: Batch) -> int:
        return int((self.targets(rows["labels"]) != IGNORED).sum())

    def make_inputs(self, rows: Batch) -> Iterator[Batch]:
        """Add the targets, and their indices in the flattened rows. For the next token, that is:

        labels            -100     7     8  -100     9
        target_indices       0     1     3
        targets              7     8     9
        """
        attention = self.recipe.attention
        if attention and not attention.keeps_documents_apart and self.row_objective != "mlm":
            # The run began with each row as one text, even if its family now knows better.
            positions = torch.arange(rows["labels"].shape[1]).repeat(len(rows["labels"]), 1)
            rows = rows | {"position_ids": positions}
        targets = self.targets(rows["labels"]).flatten()
        indices = (targets != IGNORED).nonzero().squeeze(1)
        if not self.static_shapes:
            yield rows | {"target_indices": indices, "targets": targets[indices]}
            return
        # Both are padded to one length. Masking whole words can give more targets than that, and
        # then the same rows take another pass for the rest.
        per_row = math.ceil(self.target_share() * self.recipe.seq_len) + 1
        length = min(len(targets), len(rows["labels"]) * per_row)
        for part in indices.split(length):  # type: ignore[no-untyped-call]
            padding = (0, length - len(part))
            yield rows | {
                "target_indices": functional.pad(part, padding),
                "targets": functional.pad(targets[part], padding, value=IGNORED),
            }

    def loss(self, model: Any, batch: Batch) -> Sums:
        if weight := self.recipe.router_loss_weight:
            losses, router_loss = losses_with_router(model, batch)
            count = (batch["targets"] != IGNORED).sum()
            return with_router_loss({"loss": losses.sum()}, count * router_loss, weight)
        return {"loss": cross_entropy_sum(model, batch, self.static_shapes)}

    def example_row(self, token: int) -> Batch:
        positions = torch.arange(self.recipe.seq_len)[None]
        ids = torch.full_like(positions, token)
        return {
            "input_ids": ids,
            "labels": ids.masked_fill(
                positions > self.target_share() * self.recipe.seq_len, IGNORED
            ),
            "position_ids": positions,
            "attention_mask": torch.ones_like(positions),
        }


class NextToken(TokenPrediction):
    """Predicts each token from those before it."""

    row_objective: ClassVar[ObjectiveName] = "causal"

    def targets(self, labels: Tensor) -> Tensor:
        return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)

    def target_share(self) -> float:
        return 1.0

    def describe(self) -> str:
        return "next token"


class FillInTheMiddle(NextToken):
    """Predicts the next token, in rows where some documents have their middle moved to the end."""

    row_objective = "fim"

    def describe(self) -> str:
        return "fill-in-the-middle"


class MaskedTokens(TokenPrediction):
    """Predicts the tokens that were masked, each at its own position."""

    row_objective = "mlm"

    def targets(self, labels: Tensor) -> Tensor:
        return labels

    def target_share(self) -> float:
        tuning = self.recipe.tuning
        return max(
            self.recipe.mask_probability, tuning.validation_mask_probability if tuning else 0
        )

    def describe(self) -> str:
        unit = ", in whole words" if self.recipe.whole_word_masking else ""
        return f"masked, {self.recipe.mask_probability:.0%} of tokens{unit}"


OBJECTIVES: dict[str, type[Objective]] = {
    "causal": NextToken,
    "mlm": MaskedTokens,
    "fim": FillInTheMiddle,
    "dpo": Preferences,
}


class LabelPrediction(Loss):
    """What `finetune` trains: a label for each row, or for each of its tokens."""

    def __init__(self, recipe: Recipe, static_shapes: bool = False) -> None:
        assert recipe.task
        self._labels = len(recipe.task.labels)
        self._is_tagging = recipe.objective == "tag"
        self._seq_len = recipe.seq_len

    def count(self, rows: Batch) -> int:
        return int((rows["labels"] != IGNORED).sum())

    def make_inputs(self, rows: Batch) -> Iterator[Batch]:
        """Drop the columns that only the batch's other rows needed."""
        length = int(rows["attention_mask"].sum(1).max())
        yield {name: t[:, :length] if t.dim() == 2 else t for name, t in rows.items()}

    def loss(self, model: Any, batch: Batch) -> Sums:
        logits, labels = label_logits(model, batch).flatten(0, -2), batch["labels"].flatten()
        return {"loss": functional.cross_entropy(logits, labels, reduction="sum")}

    def example_row(self, token: int) -> Batch:
        ids = torch.full((1, self._seq_len), token)
        labels = torch.zeros_like(ids if self._is_tagging else ids[:, 0])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}

    def describe(self) -> str:
        return f"one of {self._labels} labels for each {'word' if self._is_tagging else 'text'}"


def objective_of(recipe: Recipe, static_shapes: bool = False) -> Loss:
    if recipe.task:
        return LabelPrediction(recipe, static_shapes)
    return look_up(OBJECTIVES, recipe.objective)(recipe, static_shapes)


def choose_objective(config: Any, given: ObjectiveName | None) -> ObjectiveName:
    """Return the objective that was given, if it suits the model, or else the family's default."""
    family = family_of(config)
    if given and (OBJECTIVES[given].row_objective == "mlm") != family.is_masked:
        raise CorpusmillError(
            f"A {config.model_type} has the objective {family.default_objective}, not {given}. "
            "Leave out --objective, or choose another --model."
        )
    return given or family.default_objective


def check_corpora(corpora: Corpora, objective: str) -> None:
    for corpus in corpora.members:
        OBJECTIVES[objective].check_corpus(corpus)


def tokenizer_for(corpora: Corpora, objective: str, per_document: DocumentSettings) -> Tokenizer:
    """Return the model's tokenizer, which is the corpus's with any tokens that the rows add."""
    check_corpora(corpora, objective)
    tokenizer = corpora.load_tokenizer()
    if OBJECTIVES[objective].row_objective == "fim":
        return tokenizer.with_tokens(Fim.of(tokenizer, per_document).added)
    return tokenizer
