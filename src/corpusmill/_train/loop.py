"""The loop around the training step: it evaluates, logs, saves and decides when to stop."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import write_bytes
from corpusmill._model.families import Batch
from corpusmill._train.checkpoints import Checkpoints, Restored
from corpusmill._train.evaluators import EVALUATORS
from corpusmill._train.heartbeat import Heartbeat
from corpusmill._train.metrics import Line, MetricsWriter, parse_metrics, plot_metrics, title_of
from corpusmill._train.micro_batches import StepCancelledError
from corpusmill._train.spec import RunSpec
from corpusmill._train.step import StepResult, Trainer
from corpusmill._train.stopping import Clock
from corpusmill._train.training_state import collect_state


class TrainingLoop:
    """All ranks go through it together. Only rank 0 writes the metrics and has a heartbeat."""

    def __init__(
        self,
        spec: RunSpec,
        trainer: Trainer,
        checkpoints: Checkpoints,
        clock: Clock,
        heartbeat: Heartbeat,
        console: Console,
    ) -> None:
        self._spec = spec
        self._ranks = spec.strategy.ranks
        self._trainer = trainer
        self._evaluators = [evaluator(spec) for evaluator in EVALUATORS.values()]
        self._checkpoints = checkpoints
        self._clock = clock
        self._heartbeat = heartbeat
        self._console = console
        self._metrics: MetricsWriter | None = None
        self._saved_step = 0

    def run(self, restored: Restored, eval_every: int, tensorboard: bool) -> int:
        """Train until the last step, the time limit or a signal. Save, and return the step."""
        steps, clock, ranks = self._spec.steps, self._clock, self._ranks
        decay_start = self._trainer.schedule.decay_start(steps)
        step = self._saved_step = restored.step
        with (
            self._writing_metrics(restored.metrics, tensorboard),
            closing(self._spec.loader.batches(step, steps)) as batches,
            self._console.progress("Training", steps, step) as show_progress,
        ):
            while step < steps and not ranks.any(clock.is_time_up()):
                # Train.
                began = time.monotonic()
                batch = self._next_batch(batches, step)
                try:
                    result = self._trainer.step(batch, step + 1, clock.is_stop_requested)
                except StepCancelledError:
                    break
                step += 1
                line = _metrics_line(step, result, time.monotonic() - began)

                # Evaluate.
                if step % eval_every == 0 or step == steps:
                    line |= self._evaluate(step, result.loss)

                # Log.
                with ranks.independently():
                    if self._metrics:
                        self._heartbeat.check()
                        self._metrics.add(line)
                clock.record_step(time.monotonic() - began)
                speed = f"{line['tokens_per_second']:,.0f} tokens/s"
                show_progress(step, f"step {step:,}/{steps:,}, loss {result.loss:.3f}, {speed}")

                # Save. A run can be extended later only from where its decay starts.
                if ranks.any(clock.is_save_due(step)) or step == decay_start:
                    self._save(step)
            self._save(step)
        return step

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
    def _evaluate(self, step: int, loss: float) -> dict[str, float]:
        self._trainer.model.eval()
        scores: dict[str, float] = {}
        for evaluator in self._evaluators:
            scores |= evaluator.evaluate(self._trainer)
        if scores:
            listed = ", ".join(f"{title_of(name)} {score:.3f}" for name, score in scores.items())
            self._console.say(f"Step {step:,}: loss {loss:.3f}, {listed}.")
        return scores

    def _save(self, step: int) -> None:
        if step == self._saved_step:
            return
        began = time.monotonic()
        self._ranks.on_rank0(self._heartbeat.check_now)
        metrics = bytes(self._metrics.data) if self._metrics else b""
        execution = self._trainer.micro_batcher.execution
        self._checkpoints.save(step, collect_state(self._trainer), execution, metrics)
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
