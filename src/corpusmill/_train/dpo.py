"""DPO (Rafailov et al., 2023): make the chosen answer of each pair likelier than the rejected one.

An answer's reward is beta times the log-probability that it has gained since the run began. A
pair's margin is the chosen answer's reward less the rejected one's, and its loss is
-log sigmoid(margin).

The log-probabilities at the start, the references, are measured before training and kept in the
run, so no second model is needed. Each line of references.jsonl has the pairs that a step is the
first to meet, and step 0 has the held-out ones.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import takewhile
from typing import Any, ClassVar

import msgspec
import torch
import xxhash
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.journal import Journal
from corpusmill._base.settings import changed
from corpusmill._model import configs
from corpusmill._model.experts import losses_with_router, with_router_loss
from corpusmill._model.families import Batch
from corpusmill._model.forward import target_losses
from corpusmill._model.kernels.switching import COMPILED, FUSED_LOSS
from corpusmill._rows.dataset import SIDES
from corpusmill._rows.masking import IGNORED
from corpusmill._run.adapting import init_digest
from corpusmill._run.corpora import Corpora
from corpusmill._run.data import RunData
from corpusmill._run.recipe import DataSpec, Dpo, Objective, Recipe
from corpusmill._store.documents import Documents
from corpusmill._train.call import Call
from corpusmill._train.micro_batches import count_rows, take_rows
from corpusmill._train.settings import CallSettings, TrainOptions
from corpusmill._train.starts import require_unchanged_init, starter_of
from corpusmill._train.step import Loss, Trainer

# It maps a pair's key to its two answers' values.
LogProbabilities = dict[str, tuple[float, float]]

_ROW_TOKENS = 512  # Attention over a packed row is wasted between its sequences, so rows are short.
# In another batch, the same model's log-probabilities differ by up to this share of themselves.
_ROUNDING = 1e-6

_LR_FACTOR, _BATCH_SIZE, _MOST_WARMUP_STEPS = 0.05, 16, 50
_HELD_OUT_PAIRS, _MOST_HELD_OUT, _MEASUREMENTS = 256, 0.1, 4


class _References(msgspec.Struct):
    """One line of references.jsonl."""

    key: str  # It covers the recipe and the weights of --init.
    step: int
    pairs: LogProbabilities


def _summed(batch: Batch, losses: Tensor) -> Tensor:
    return -(batch["in_sequence"] * losses).sum(1).view(-1, 2)


class DpoLoss(Loss):
    """The `CorpusLoss` of --objective dpo."""

    objective: ClassVar[type[Objective]] = Dpo
    passes: ClassVar[int | None] = 1
    unsuited_kernels: Mapping[str, str] = dict.fromkeys(
        (FUSED_LOSS, COMPILED), "it does not know preference pairs"
    )

    def __init__(self, objective: Objective, data: DataSpec, static_shapes: bool = False) -> None:
        if static_shapes:
            raise CorpusmillError("--objective dpo runs on cpu, cuda and mps. Choose one of those.")
        assert isinstance(objective, Dpo)
        self._spec, self._data, self._beta = objective, data, objective.beta
        # Until these are set, the loss is fit only for measuring memory and time.
        self.references: LogProbabilities | None = None

    @classmethod
    def check_options(cls, options: TrainOptions, config: Any) -> None:
        require_unchanged_init(options, config, "--objective dpo")

    @classmethod
    def check_call(cls, settings: CallSettings) -> None:
        settings.require_whole_weights("--objective dpo")
        if settings.budget:
            raise CorpusmillError("--budget is not for preference pairs. Give --epochs or --steps.")

    @classmethod
    def check_corpus(cls, documents: Documents) -> None:
        if not documents.holds["pairs"]:
            raise CorpusmillError(
                f"{documents.folder} holds no preference pairs, as --objective dpo needs. Prepare "
                "records with a prompt, a chosen and a rejected answer."
            )

    @classmethod
    def adjust(cls, recipe: Recipe, corpora: Corpora, options: TrainOptions, ranks: int) -> Recipe:
        """A row is one pair, however short, and there is one pass over them."""
        batch_size = options.recipe.batch_size or max(ranks, _BATCH_SIZE)
        pairs = sum(map(len, corpora.members))
        steps = math.ceil((options.call.epochs or 1) * pairs / batch_size)
        model, data, validation = recipe.model, recipe.data, recipe.validation
        if model.dropout is None:  # Dropout would be noise in the margin.
            config = configs.config_from_dict(model.config)
            configs.set_dropout(config, 0.0)
            model = replace(model, config=configs.config_to_dict(config))
        if "split_by" not in options.given:
            data = replace(data, per_document=changed(data.per_document, split_by="prompt"))
        data = replace(data, unpadded_length=sum(c.tokens for c in corpora.members) // pairs)
        if recipe.name == "tuned":
            every = math.ceil(steps / _MEASUREMENTS)
            validation = replace(validation, rows=_HELD_OUT_PAIRS, every=every)
        return replace(recipe, model=model, data=data, validation=validation).with_options(
            {
                "batch_size": batch_size,
                "lr": round(recipe.schedule.lr * _LR_FACTOR, 10),
                "warmup_steps": max(1, min(_MOST_WARMUP_STEPS, steps // 10)),
                "validation_fraction": min(_MOST_HELD_OUT, _HELD_OUT_PAIRS / pairs),
            }
        )

    def prepare(self, call: Call, trainer: Trainer, data: RunData, steps: int) -> None:
        """Get all the references that the run will need, or as many as the time limit allows."""
        state, ranks, journal = call.state, call.ranks, Journal(call.run.references, _References)
        last = steps
        if len(data.corpora.members) == 1:  # After one pass, no pair is new.
            last = min(last, math.ceil(len(data.loader.rows) / self._data.batch_size))

        def read() -> list[_References]:
            ours = (line for line in journal.read() if line.key == state.key + state.init_digest)
            return [line for step, line in takewhile(lambda x: x[0] == x[1].step, enumerate(ours))]

        lines = ranks.on_rank0(read, list[_References]) if state.has_saved else []
        if len(lines) <= last:
            starter_of(data.recipe).start(trainer, data, call.console)
            state.require_same_init(init_digest(trainer.model))
            lines = ranks.on_rank0(read, list[_References])
            ranks.on_rank0(lambda: journal.rewrite(lines))
        known = self.references = {key: x for line in lines for key, x in line.pairs.items()}

        with call.console.progress("Scoring the pairs", last + 1, len(lines)) as show_progress:
            for step in range(len(lines), last + 1):
                if ranks.any(call.clock.is_time_up()):
                    return
                measured: LogProbabilities = {}
                for batch in _batches_of(step, data, trainer):
                    for part in ranks.all_gather(self._measure(trainer, batch), LogProbabilities):
                        measured |= {key: x for key, x in part.items() if key not in known}
                known |= measured
                line = _References(state.key + state.init_digest, step, measured)
                ranks.on_rank0(partial(journal.append, line))
                show_progress(step + 1, f"those of step {step:,} of {last:,}")

    @torch.no_grad()
    def _measure(self, trainer: Trainer, batch: Batch) -> LogProbabilities:
        def work() -> LogProbabilities:
            measured: LogProbabilities = {}
            for rows, _ in trainer.micro_batcher.split(batch):
                keys = self.keys_of(rows)
                values = trainer.forward(
                    self.packed(rows, list(keys)),
                    lambda model, inputs: {"": self.log_probabilities(model, inputs)},
                )[""]
                measured |= zip(keys.values(), map(tuple, values.tolist()), strict=True)
            return measured

        trainer.model.eval()
        return trainer.micro_batcher.retry_if_out_of_memory(work)

    def target_share(self) -> float:
        return 1.0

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
        if self._data.attention.keeps_documents_apart:
            fewest = math.ceil(sum(lengths) / max(_ROW_TOKENS, *lengths))
            for height in range(fewest, len(lengths)):
                filled, places = [0] * height, [(0, 0)] * len(lengths)
                for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
                    row = filled.index(min(filled))
                    places[index] = row, filled[row]
                    filled[row] += lengths[index]
                if max(filled) <= self._data.seq_len:
                    return places
        return [(row, 0) for row in range(len(lengths))]

    def log_probabilities(self, model: Any, batch: Batch) -> Tensor:
        """Return a row for each pair, with the values of its chosen and its rejected answer."""
        return _summed(batch, target_losses(model, batch))

    def loss(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        if weight := self._spec.router_loss_weight:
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
        ids = torch.full((1, self._data.seq_len), token)
        row = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
        return {f"{side}_{name}": tensor for side in SIDES for name, tensor in row.items()}


def _batches_of(step: int, data: RunData, trainer: Trainer) -> list[Batch]:
    """Return this rank's rows, as a step or an evaluation will be given them."""
    if step:
        return [data.loader.batch(step)]
    held_out = [*data.loader.validation_batches_by_corpus(), data.loader.validation_batch]
    local_rows = trainer.strategy.local_rows
    return [take_rows(rows, local_rows(count_rows(rows))) for rows in held_out if rows]
