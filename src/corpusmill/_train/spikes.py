"""Scoring the rows of a step that spikes, so that the viewer can name the document at fault.

Any other step costs the medians of a few numbers on the host. Training cannot notice a scoring: it
has no gradients, draws nothing at random, and leaves the micro-batch as it is if memory runs out.
"""

import math
import time
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from corpusmill._base.errors import first_line
from corpusmill._device.devices import is_out_of_memory
from corpusmill._model.families import Batch
from corpusmill._model.forward import target_losses
from corpusmill._run.checkpoints import Restored
from corpusmill._run.metrics import Line, parse_metrics
from corpusmill._run.spikes import WATCHED, WINDOW, RowLosses, Spike, SpikeFile, spike_of
from corpusmill._train.call import Call
from corpusmill._train.callbacks import Callback
from corpusmill._train.micro_batches import StepCancelledError, count_rows, take_rows
from corpusmill._train.objectives import TokenPrediction
from corpusmill._train.step import Sums, Trainer

# A call scores no further spike while those so far have taken these seconds and this share of it.
_FREE_SECONDS, _TIME_SHARE = 5.0, 0.01
_STOPPING = "the run was about to stop, and its checkpoint came first"


class SpikeScorer(Callback):
    """All ranks have one. Rank 0 tells a spike, since unlike devices round the norm differently."""

    def __init__(self, call: Call, trainer: Trainer) -> None:
        self._call, self._trainer = call, trainer
        self._file = SpikeFile(call.run)
        self._recent: dict[str, list[float]] = {name: [] for name in WATCHED}
        self._began, self._spent = time.monotonic(), 0.0

    def on_start(self, restored: Restored) -> None:
        count = 4 * WINDOW  # A step that fp16 has skipped has no norm.
        for line in parse_metrics(b"\n".join(restored.metrics.rsplit(b"\n", count)[-count:])):
            self._note(line)
        if self._call.ranks.is_rank0:
            self._file.go_back_to(restored.step)

    def _note(self, line: Line) -> dict[str, list[float]]:
        """Return the recent values of the metrics that this line has."""
        noted = {n: [*old[-WINDOW:], line[n]] for n, old in self._recent.items() if n in line}
        self._recent |= noted
        return noted

    def on_batch(self, line: Line, batch: Batch) -> None:
        ranks = self._call.ranks
        spike = ranks.all_gather(spike_of(line["step"], self._note(line)), Spike | None)[0]
        if not spike:
            return
        began = time.monotonic()
        spike.why_no_rows = max(ranks.all_gather(self._why_not()))
        if not spike.why_no_rows:
            self._score(spike, batch)
        with ranks.independently(), suppress(OSError):  # The page says that there is no record.
            if ranks.is_rank0:
                self._file.add(spike)
        self._spent += time.monotonic() - began

    def _why_not(self) -> str:
        if self._trainer.strategy.needs_static_shapes:
            return "XLA and Gaudi would have to compile the model again to score them"
        if self._call.clock.is_time_up():
            return _STOPPING
        if self._spent > _FREE_SECONDS + _TIME_SHARE * (time.monotonic() - self._began):
            return f"earlier spikes had used up their {_TIME_SHARE:.0%} of the run's time"
        return ""

    @torch.no_grad()
    def _score(self, spike: Spike, batch: Batch) -> None:
        trainer, call = self._trainer, self._call
        trainer.model.eval()
        scored: list[RowLosses] = []
        failure = ""
        try:
            for rows, _ in trainer.micro_batcher.split(batch, call.clock.is_stop_requested):
                try:
                    scored += _losses_of(trainer, rows)
                except Exception as error:  # No scoring is worth a run, and the ranks keep in step.
                    if is_out_of_memory(error) and trainer.strategy.shards_weights:
                        raise trainer.micro_batcher.error_in_shared_pass() from None
                    failure = f"scoring them failed ({first_line(error)})"
        except StepCancelledError:
            failure = _STOPPING
        del scored[count_rows(batch) :]  # These only filled up a micro-batch.
        if not all(math.isfinite(loss) for row in scored for loss, _ in row):
            failure = f"scoring them overflowed {trainer.precision}"
        spike.why_no_rows = max(call.ranks.all_gather(failure))
        if not spike.why_no_rows:
            parts = call.ranks.all_gather(scored, list[RowLosses])
            spike.rows = [r for part in parts[: trainer.strategy.data_parallel_size] for r in part]


def _losses_of(trainer: Trainer, rows: Batch) -> list[RowLosses]:
    # Under tensor parallelism no rank has a token's own loss, as it has only some of its logits.
    if isinstance(trainer.objective, TokenPrediction) and trainer.strategy.name != "tensor":
        return _by_piece(trainer, rows)
    # A pass may need every rank, so all take as many.
    numbers = range(trainer.micro_batcher.execution.micro_batch_size)
    return [[_as_a_whole(trainer, take_rows(rows, range(n, n + 1)))] for n in numbers]


def _as_a_whole(trainer: Trainer, row: Batch) -> tuple[float, int]:
    objective = trainer.objective
    total = sum(float(trainer.forward(inputs)["loss"]) for inputs in objective.make_inputs(row))
    return _mean(total, objective.count(row))


def _by_piece(trainer: Trainer, rows: Batch) -> list[RowLosses]:
    def measure(model: Any, batch: Batch) -> Sums:
        return {"losses": target_losses(model, batch)}

    (inputs,) = trainer.objective.make_inputs(rows)
    losses = trainer.forward(inputs, measure)["losses"].cpu().numpy()
    is_start = ((rows["position_ids"] == 0) & (rows["attention_mask"] == 1)).numpy()
    pieces = (is_start.cumsum() - 1)[inputs["target_indices"].numpy()]
    totals, counts = (np.bincount(pieces, x, is_start.sum()).tolist() for x in (losses, None))
    means = map(_mean, totals, counts)
    return [[next(means) for _ in range(count)] for count in is_start.sum(1)]


def _mean(total: float, targets: int) -> tuple[float, int]:
    return round(total / max(1, targets), 4), targets
