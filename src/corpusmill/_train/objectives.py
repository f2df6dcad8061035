"""Objectives: what a model is trained to predict, and how its loss is computed.

To add one, write its struct in `_run/recipe.py`, its loss here with a row in `CORPUS_LOSSES`, and
its name in `ObjectiveName` in `_rows/settings.py`. The metrics that its `loss` returns reach
metrics.jsonl, the plot, the card and the viewer. They are also measured on the validation rows,
with `val_` before their names. For a task of `finetune`, see `_tasks/rules.py`.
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
from corpusmill._model.kernels.switching import FUSED_LOSS
from corpusmill._model.sampled_loss import SCORED_IDS, Candidates, sampled_cross_entropy_sum
from corpusmill._rows.fim import Fim
from corpusmill._rows.masking import IGNORED
from corpusmill._rows.settings import DocumentSettings, ObjectiveName
from corpusmill._run.corpora import Corpora
from corpusmill._run.data import RunData
from corpusmill._run.recipe import (
    DataSpec,
    Embed,
    FillInTheMiddle,
    Masked,
    NextToken,
    Objective,
    Recipe,
    Task,
)
from corpusmill._store.documents import Documents
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train.call import Call
from corpusmill._train.contrastive import ContrastiveLoss
from corpusmill._train.dpo import DpoLoss
from corpusmill._train.padded_rows import PaddedRowsLoss
from corpusmill._train.settings import CallSettings, TrainOptions
from corpusmill._train.step import Loss, Sums, Trainer


class CorpusLoss(Loss, Protocol):
    """A loss on the rows of a corpus, with the rules of the runs that have it."""

    objective: ClassVar[type[Objective]]
    passes: ClassVar[int | None]  # If this is set, a new run makes so many by default.

    def __init__(self, objective: Objective, data: DataSpec, static_shapes: bool = False) -> None:
        """With `static_shapes`, all that `make_inputs` yields must have the same shapes."""

    @classmethod
    def check_options(cls, options: TrainOptions, config: Any) -> None:
        """Refuse what a new run cannot have, as far as that needs no corpus."""

    @classmethod
    def check_call(cls, settings: CallSettings) -> None:
        """Refuse what no call on such a run can have."""
        return

    @classmethod
    def check_corpus(cls, documents: Documents) -> None:
        """Refuse a corpus that this objective cannot train on."""

    @classmethod
    def adjust(cls, recipe: Recipe, corpora: Corpora, options: TrainOptions, ranks: int) -> Recipe:
        """Change those defaults of a new recipe that do not suit this objective."""
        return recipe

    def prepare(self, call: Call, trainer: Trainer, data: RunData, steps: int) -> None:
        """Get ready for a run of so many steps. All ranks call this before restoring."""
        return


class TokenPrediction(CorpusLoss):
    """The cross-entropy of tokens of plain text. A subclass says which tokens are the targets."""

    passes = None

    def __init__(self, objective: Objective, data: DataSpec, static_shapes: bool = False) -> None:
        self.spec, self.data = objective, data
        self.static_shapes = static_shapes
        self._candidates: Candidates | None = None
        if objective.sampled_logits:
            self.unsuited_kernels = {FUSED_LOSS: "the softmax is sampled"}

    def prepare(self, call: Call, trainer: Trainer, data: RunData, steps: int) -> None:
        if self.spec.sampled_logits:
            counts = data.loader.count_tokens(trainer.model.config.vocab_size)
            self.sample_by(trainer, torch.from_numpy(counts))

    def sample_by(self, trainer: Trainer, token_counts: Tensor) -> None:
        """Sample the softmax from now on, if the recipe does so and this rank has all of it."""
        is_split = hasattr(trainer.model.get_output_embeddings(), "vocab_shard")
        if self.spec.sampled_logits and not (self.static_shapes or is_split):
            self._candidates = Candidates(token_counts, self.spec.sampled_logits)

    def begin_step(self, seed: int) -> None:
        if self._candidates:
            self._candidates.draw(seed)

    @classmethod
    def check_options(cls, options: TrainOptions, config: Any) -> None:
        if options.recipe.beta:
            raise CorpusmillError("--beta is for --objective dpo. Leave it out.")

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
    def target_share(self) -> float: ...

    def count(self, rows: Batch) -> int:
        return int((self.targets(rows["labels"]) != IGNORED).sum())

    def make_inputs(self, rows: Batch) -> Iterator[Batch]:
        """Add the targets, and their indices in the flattened rows. For the next token, that is:

        labels            -100     7     8  -100     9
        target_indices       0     1     3
        targets              7     8     9
        """
        targets = self.targets(rows["labels"]).flatten()
        indices = (targets != IGNORED).nonzero().squeeze(1)
        if not self.static_shapes:
            candidates = self._candidates if torch.is_grad_enabled() else None
            sampled = candidates.inputs(targets[indices]) if candidates else {}
            yield rows | {"target_indices": indices, "targets": targets[indices]} | sampled
            return
        # Both are padded to one length. Masking whole words can give more targets than that, and
        # then the same rows take another pass for the rest.
        per_row = math.ceil(self.target_share() * self.data.seq_len) + 1
        length = min(len(targets), len(rows["labels"]) * per_row)
        for part in indices.split(length):  # type: ignore[no-untyped-call]
            padding = (0, length - len(part))
            yield rows | {
                "target_indices": functional.pad(part, padding),
                "targets": functional.pad(targets[part], padding, value=IGNORED),
            }

    def loss(self, model: Any, batch: Batch) -> Sums:
        if weight := self.spec.router_loss_weight:
            losses, router_loss = losses_with_router(model, batch)
            count = (batch["targets"] != IGNORED).sum()
            return with_router_loss({"loss": losses.sum()}, count * router_loss, weight)
        if SCORED_IDS in batch:
            return {"loss": sampled_cross_entropy_sum(model, batch)}
        return {"loss": cross_entropy_sum(model, batch, self.static_shapes)}

    def example_row(self, token: int) -> Batch:
        positions = torch.arange(self.data.seq_len)[None]
        ids = torch.full_like(positions, token)
        return {
            "input_ids": ids,
            "labels": ids.masked_fill(positions > self.target_share() * self.data.seq_len, IGNORED),
            "position_ids": positions,
            "attention_mask": torch.ones_like(positions),
        }


class NextTokenLoss(TokenPrediction):
    """Predicts each token from those before it."""

    objective: ClassVar[type[Objective]] = NextToken

    def targets(self, labels: Tensor) -> Tensor:
        return functional.pad(labels[:, 1:], (0, 1), value=IGNORED)

    def target_share(self) -> float:
        return 1.0

    def make_inputs(self, rows: Batch) -> Iterator[Batch]:
        if not self.data.attention.keeps_documents_apart:  # Each row is then one text.
            positions = torch.arange(rows["labels"].shape[1]).repeat(len(rows["labels"]), 1)
            rows = rows | {"position_ids": positions}
        return super().make_inputs(rows)


class FillInTheMiddleLoss(NextTokenLoss):
    """Predicts the next token, in rows where some documents have their middle moved to the end."""

    objective = FillInTheMiddle


class MaskedLoss(TokenPrediction):
    """Predicts the tokens that were masked, each at its own position."""

    objective = Masked

    def targets(self, labels: Tensor) -> Tensor:
        return labels

    def target_share(self) -> float:
        masked = self.spec
        assert isinstance(masked, Masked)
        return max(masked.mask_probability, masked.validation_probability or 0)

    def make_inputs(self, rows: Batch) -> Iterator[Batch]:
        if self.data.attention.counts_on:
            positions = torch.arange(rows["labels"].shape[1]) * rows["attention_mask"]
            rows = rows | {"position_ids": positions}
        return super().make_inputs(rows)


CORPUS_LOSSES: dict[str, type[CorpusLoss]] = {
    "causal": NextTokenLoss,
    "mlm": MaskedLoss,
    "fim": FillInTheMiddleLoss,
    "dpo": DpoLoss,
}


class ClassifyLoss(PaddedRowsLoss):
    """What `finetune` trains: by default, a label for each row."""

    def __init__(self, objective: Objective, data: DataSpec, static_shapes: bool = False) -> None:
        super().__init__(data.seq_len)

    def loss(self, model: Any, batch: Batch) -> Sums:
        return {"loss": self.of_logits(label_logits(model, batch), batch["labels"])}

    def of_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")


class TagLoss(ClassifyLoss):
    """A label for each token."""

    def example_row(self, token: int) -> Batch:
        row = super().example_row(token)
        return row | {"labels": torch.zeros_like(row["input_ids"])}


class MultiLabelLoss(ClassifyLoss):
    """Each label is present or not, whatever the others are."""

    def __init__(self, objective: Objective, data: DataSpec, static_shapes: bool = False) -> None:
        super().__init__(objective, data)
        assert isinstance(objective, Task)
        self._width = len(objective.labels)

    def count(self, rows: Batch) -> int:
        return len(rows["labels"])

    def make_inputs(self, rows: Batch) -> Iterator[Batch]:
        """The columns of the labels are no tokens, so they all stay."""
        return (batch | {"labels": rows["labels"]} for batch in super().make_inputs(rows))

    def of_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum")

    def example_row(self, token: int) -> Batch:
        return super().example_row(token) | {"labels": torch.zeros(1, self._width)}


class RegressLoss(MultiLabelLoss):
    """The squared error of a number."""

    def of_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits.flatten() - labels.flatten()).square().sum()


TASK_LOSSES: dict[str, type[ClassifyLoss]] = {
    "classify": ClassifyLoss,
    "multilabel": MultiLabelLoss,
    "tag": TagLoss,
    "regress": RegressLoss,
}


def loss_of(objective: Objective, data: DataSpec, static_shapes: bool = False) -> Loss:
    if isinstance(objective, Embed):
        return ContrastiveLoss(objective, data)
    kind = TASK_LOSSES.get(objective.name) or CORPUS_LOSSES[objective.name]
    return kind(objective, data, static_shapes)


def choose_objective(config: Any, given: ObjectiveName | None) -> ObjectiveName:
    """Return the objective that was given, if it suits the model, or else the family's default."""
    family = family_of(config)
    if given and (CORPUS_LOSSES[given].objective.rows_like == "mlm") != family.is_masked:
        raise CorpusmillError(
            f"A {config.model_type} has the objective {family.default_objective}, not {given}. "
            "Leave out --objective, or choose another --model."
        )
    return given or family.default_objective


def check_corpora(corpora: Corpora, objective: str) -> None:
    for corpus in corpora.members:
        CORPUS_LOSSES[objective].check_corpus(corpus)


def tokenizer_for(corpora: Corpora, objective: str, per_document: DocumentSettings) -> Tokenizer:
    """Return the model's tokenizer, which is the corpus's with any tokens that the rows add."""
    check_corpora(corpora, objective)
    tokenizer = corpora.load_tokenizer()
    if CORPUS_LOSSES[objective].objective.rows_like == "fim":
        return tokenizer.with_tokens(Fim.of(tokenizer, per_document).added)
    return tokenizer
