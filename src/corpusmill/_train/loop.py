"""The loop around the training step: it evaluates, logs, saves and decides when to stop."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import write_bytes
from corpusmill._model.families import Batch
from corpusmill._train.checkpoints import Checkpoints, Restored
from corpusmill._train.evaluators import Evaluator
from corpusmill._train.heartbeat import Heartbeat
from corpusmill._train.metrics import (
    INITIAL,
    Line,
    MetricsWriter,
    parse_metrics,
    plot_metrics,
    title_of,
)
from corpusmill._train.micro_batches import StepCancelledError
from corpusmill._train.step import StepResult, Trainer
from corpusmill._train.stopping import Clock
from corpusmill._train.training_state import collect_state

Batches = Callable[[int, int], Generator[Batch, None, None]]  # They follow a step, up to a step.


class Evaluation(NamedTuple):
    """What is measured at step 0, at regular steps, and wherever the run stops."""

    evaluators: Sequence[Evaluator]
    every: int
    best_by: str | None = None  # The checkpoint with the highest value of this metric is kept.


class TrainingLoop:
    """All ranks go through it together. Only rank 0 writes the metrics and has a heartbeat."""

    def __init__(
        self,
        trainer: Trainer,
        evaluation: Evaluation,
        checkpoints: Checkpoints,
        clock: Clock,
        heartbeat: Heartbeat,
        console: Console,
    ) -> None:
        self._ranks = trainer.strategy.ranks
        self._trainer = trainer
        self._evaluation = evaluation
        self._checkpoints = checkpoints
        self._clock = clock
        self._heartbeat = heartbeat
        self._console = console
        self._metrics: MetricsWriter | None = None
        self._saved_step = 0
        self._best: tuple[float, int] = (-math.inf, 0)  # It is a score and its step.

    @property
    def best_step(self) -> int:
        """The step with the best regular measurement, the later of equals, or 0 without any."""
        return self._best[1]

    def run(self, source: Batches, restored: Restored, tensorboard: bool) -> int:
        """Train until the last step, the time limit or a signal. Save, and return the step."""
        steps, clock, ranks = self._trainer.steps, self._clock, self._ranks
        decay_start = self._trainer.schedule.decay_start(steps)
        step = self._saved_step = measured_step = restored.step
        if self._evaluation.best_by:
            for line in parse_metrics(restored.metrics):
                self._note_if_best(line)
        with (
            self._writing_metrics(restored.metrics, tensorboard),
            closing(source(step, steps)) as batches,
            self._console.progress("Training", steps, step) as show_progress,
        ):
            initial = {} if step or ranks.any(clock.is_time_up()) else self._evaluate(0)
            while step < steps and not ranks.any(clock.is_time_up()):
                # Train.
                began = time.monotonic()
                batch = self._next_batch(batches, step)
                try:
                    result = self._trainer.step(batch, step + 1, clock.is_stop_requested)
                except StepCancelledError:
                    break
                step += 1
                seconds = time.monotonic() - began
                clock.record_step(seconds)
                line = _metrics_line(step, result, seconds)
                if step == 1:
                    line |= {INITIAL + name: score for name, score in initial.items()}

                # Evaluate.
                if self._is_evaluation_due(step):
                    line |= self._evaluate(step, result.loss)
                    measured_step = step
                    self._note_if_best(line)

                # Log.
                with ranks.independently():
                    if self._metrics:
                        self._heartbeat.check()
                        self._metrics.add(line)
                speed = f"{line['tokens_per_second']:,.0f} tokens/s"
                show_progress(step, f"step {step:,}/{steps:,}, loss {result.loss:.3f}, {speed}")

                # Save. A run can be extended later only from where its decay starts.
                if ranks.any(clock.is_save_due(step)) or step in (decay_start, self.best_step):
                    self._save(step)

            # The save comes first, since the machine may be about to go.
            self._save(step)
            if measured_step != step:
                scores = self._evaluate(step, result.loss)
                if self._metrics:
                    self._metrics.amend(scores)
        return step

    def _is_evaluation_due(self, step: int) -> bool:
        return step % self._evaluation.every == 0 or step == self._trainer.steps

    def _note_if_best(self, line: Line) -> None:
        """A measurement at a stop does not count, or the result would depend on the stops."""
        name = self._evaluation.best_by
        if name in line and self._is_evaluation_due(line["step"]):
            self._best = max(self._best, (line[name], line["step"]))

    @contextmanager
    def _writing_metrics(self, earlier: bytes, tensorboard: bool) -> Iterator[None]:
        try:
            with self._ranks.independently():
                if self._ranks.is_rank0:
                    self._metrics = MetricsWriter(self._checkpoints.run, earlier, tensorboard)
            yield
        finally:
            if self._metrics:
                self._metrics.close()

    def _next_batch(self, batches: Iterator[Batch], last_step: int) -> Batch:
        try:
            with self._ranks.independently():
                return next(batches)
        except CorpusmillError:  # The corpus has failed, but the model is sound and worth saving.
            self._save(last_step)
            raise

    @torch.no_grad()
    def _evaluate(self, step: int, loss: float | None = None) -> dict[str, float]:
        began = time.monotonic()
        self._trainer.model.eval()
        scores: dict[str, float] = {}
        for evaluator in self._evaluation.evaluators:
            scores |= evaluator.evaluate(self._trainer)
        self._clock.record_evaluation(time.monotonic() - began)
        if scores:
            listed = [f"{title_of(name)} {score:.3f}" for name, score in scores.items()]
            if loss is not None:
                listed.insert(0, f"loss {loss:.3f}")
            self._console.say(f"Step {step:,}: {', '.join(listed)}.")
        return scores

    def _save(self, step: int) -> None:
        if step == self._saved_step:
            return
        began = time.monotonic()
        self._ranks.on_rank0(self._heartbeat.check_now)
        metrics = bytes(self._metrics.data) if self._metrics else b""
        execution = self._trainer.micro_batcher.execution
        state = collect_state(self._trainer)
        self._checkpoints.save(step, state, execution, metrics, self.best_step)
        plot = self._checkpoints.run.plot
        self._ranks.on_rank0(lambda: write_bytes(plot, plot_metrics(parse_metrics(metrics))))
        self._saved_step = step
        self._clock.record_save(time.monotonic() - began)


def _metrics_line(step: int, result: StepResult, seconds: float) -> Line:
    speed = round(result.tokens / seconds, 1)
    line = {"step": step, "loss": result.loss, "lr": result.lr, "tokens_per_second": speed}
    if math.isfinite(result.grad_norm):
        line["grad_norm"] = result.grad_norm
    return line | result.metrics
