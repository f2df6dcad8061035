"""A run on a sheet of questions: counting the answers that it knows, and ending once it does.

An answer is given as written if each of its tokens, and the one that ends it, is the likeliest
after those before it. That is what greedy decoding would write, and one forward pass tells it.
"""

from collections.abc import Iterator
from typing import Any

import torch

from corpusmill._base.settings import changed
from corpusmill._base.units import plural
from corpusmill._model.families import Batch
from corpusmill._model.forward import target_logits
from corpusmill._rows.dataset import RowDataset
from corpusmill._rows.masking import IGNORED
from corpusmill._run.checkpoints import Checkpoints
from corpusmill._run.data import RunData, row_options
from corpusmill._run.metrics import INITIAL, Line, last_lines
from corpusmill._run.recipe import SheetSpec
from corpusmill._train import sheets
from corpusmill._train.call import Call
from corpusmill._train.callbacks import Callback
from corpusmill._train.evaluators import Evaluator, totals_of
from corpusmill._train.step import Sums, Trainer

METRIC = "answers_as_written"  # It is a share of the records.
_ENOUGH = 0.95  # The decay of the learning rate brings the rest.
_PASSES_OF_THE_DECAY = 2  # In fewer, a missed answer may not come round again.
_PASSES_BETWEEN_COUNTS, _LEAST_STEPS_BETWEEN_COUNTS = 2, 20
_ROWS_AT_ONCE = 256
_EVERY_WHOLE_RECORD = {"too_long": "drop", "cut_field": (), "dedupe": False, "min_tokens": 0}


def steps_between_counts(steps_of_a_pass: int) -> int:
    return max(_LEAST_STEPS_BETWEEN_COUNTS, _PASSES_BETWEEN_COUNTS * steps_of_a_pass)


class AnswersAsWritten(Evaluator):
    """Counts on rows of whole records. One that is too long for a row counts as missed."""

    def __init__(self, data: RunData, sheet: SheetSpec) -> None:
        self._sheet, self._loader, self._parts = sheet, data.loader, []
        recipe, corpora = data.recipe, data.corpora.members
        packing = "best-fit" if recipe.data.attention.keeps_documents_apart else "none"
        for index, corpus in enumerate(corpora):
            options = row_options(recipe, corpora, index, "all")
            whole = changed(options.per_document, **_EVERY_WHOLE_RECORD)
            # A layout that leaves out every record is refused.
            if min(sheets.row_lengths(corpus)) <= recipe.data.seq_len:
                self._parts.append(
                    RowDataset(corpus, changed(options.rows, packing=packing), whole)
                )

    @property
    def too_long(self) -> int:
        whole = sum(rows.source.plan.account.pieces for rows in self._parts)
        return self._sheet.records - whole

    @property
    def within_reach(self) -> float:
        """The share of the records that a model can get right."""
        return 1 - (self.too_long + self._sheet.contradictions) / self._sheet.records

    def _batches(self) -> Iterator[Batch]:
        for rows in self._parts:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                stop = min(len(rows), start + _ROWS_AT_ONCE)
                yield self._loader.stack(map(rows.__getitem__, range(start, stop)))

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        if hasattr(trainer.model.get_output_embeddings(), "vocab_shard"):
            return {}  # Under tensor parallelism no rank has all the logits.
        static_shapes = trainer.strategy.needs_static_shapes

        def count(model: Any, batch: Batch) -> Sums:
            is_target = batch["targets"] != IGNORED
            is_wrong = target_logits(model, batch, static_shapes).argmax(1) != batch["targets"]
            starts = (batch["position_ids"] == 0).flatten()
            records = starts.cumsum(0)[batch["target_indices"]] - 1
            zeros = torch.zeros_like(starts, dtype=torch.float32)
            targets, errors = (
                zeros.index_add(0, records, each.float())
                for each in (is_target, is_target & is_wrong)
            )
            return {"right": ((targets > 0) & (errors == 0)).sum()}

        right = sum(totals_of(trainer, batch, count)["right"] for batch in self._batches())
        return {METRIC: right / self._sheet.records}

    def verdict(self, lines: list[Line], passes: float) -> str:
        """Say how many answers the model knows, and what to do about the others."""
        sheet = self._sheet
        answers = answers_in(lines, sheet)
        if not answers:
            return "Its answers were not counted. `corpusmill eval --test` counts them."
        known = f"It answers {answers['as_written']:,} of {sheet.records:,} as written"
        before = answers.get("before_training")
        sentences = [f"{known}." if before is None else f"{known} ({before:,} before training)."]
        if sheet.contradictions:
            sentences.append(
                f"{plural(sheet.contradictions, 'answer')} cannot be learnt, since another row has "
                "the same question with another answer."
            )
        if self.too_long:
            sentences.append(
                f"{plural(self.too_long, 'record')} {'does' if self.too_long == 1 else 'do'} not "
                "fit a row: shorten the text, or give a new run a higher --seq-len."
            )
        if answers["as_written"] < round(self.within_reach * sheet.records):
            sentences.append(
                "`corpusmill eval --test` shows the rows that it misses. To train on, run it again "
                f"with --epochs {max(20, round(2 * passes))}."
            )
        return " ".join(sentences)


class EndWhenLearnt(Callback):
    """Starts the decay once nearly all answers are known. It goes by the logged counts alone."""

    ends_early = True

    def __init__(
        self, call: Call, checkpoints: Checkpoints, share_within_reach: float, steps_of_a_pass: int
    ) -> None:
        self._call, self._checkpoints = call, checkpoints
        self._enough = _ENOUGH * share_within_reach
        self._least_steps = _PASSES_OF_THE_DECAY * steps_of_a_pass

    def after_step(self, line: Line) -> None:
        scheduler, step = self._call.state.scheduler, line["step"]
        if not scheduler.decay and METRIC in line and line[METRIC] >= self._enough:
            self._checkpoints.move_end(scheduler.finishing(step, self._least_steps))


def answers_in(lines: list[Line], sheet: SheetSpec) -> dict[str, int] | None:
    """Return the last count and the first, as `--json` gives them."""
    last = last_lines(lines)
    if METRIC not in last:
        return None
    names = {"as_written": METRIC, "before_training": INITIAL + METRIC}
    return {"count": sheet.records} | {
        key: round(last[name][name] * sheet.records) for key, name in names.items() if name in last
    }
