"""The loop around the training step: it evaluates, logs, saves and decides when to stop."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import write_bytes
from corpusmill._base.heartbeat import Heartbeat
from corpusmill._base.units import plural
from corpusmill._model.families import Batch
from corpusmill._run.background import has_room_for_copy
from corpusmill._run.checkpoints import Checkpoints, Restored
from corpusmill._run.folder import RunState
from corpusmill._run.metrics import (
    INITIAL,
    Line,
    MetricsWriter,
    count_skipped,
    parse_metrics,
    plot_metrics,
    title_of,
    tokens_trained,
)
from corpusmill._run.settings import CallSettings
from corpusmill._train.dashboards import open_dashboards
from corpusmill._train.evaluators import Evaluator
from corpusmill._train.pacing import Pacer
from corpusmill._train.step import StepCancelledError, StepResult, Trainer, no_progress_error
from corpusmill._train.stopping import Clock
from corpusmill._train.training_state import collect_state

Batches = Callable[[int, int], Generator[Batch, None, None]]  # They follow a step, up to a step.
Callback = Callable[[Line], object]  # It is a user's, and stops the run by returning False.

_ENDLESS = 10**10  # No run takes so many steps.
_SLOW_SAVE_SECONDS = 1.0  # A quicker save is not worth a copy of the weights.


class Evaluation(NamedTuple):
    """What is measured at step 0, at regular steps, and wherever the run stops."""

    evaluators: Sequence[Evaluator]
    every: int
    best_by: str | None = None  # The checkpoint with the best value of this metric is kept.
    lower_is_better: bool = False
    best_from: int = 1  # Earlier steps do not compete.
    # After each regular measurement, this is given the lines of all of them so far.
    watch: Callable[[list[Line]], None] = lambda lines: None
    on_best: Callable[[], None] = lambda: None  # It is called after each step that is the best yet.
    # After each measurement, this is given the step and whether the call stops there.
    sample: Callable[[int, bool], None] = lambda step, is_last: None


class TrainingLoop:
    """All ranks go through it together. Only rank 0 writes the metrics and has a heartbeat."""

    def __init__(
        self,
        trainer: Trainer,
        state: RunState,
        evaluation: Evaluation,
        checkpoints: Checkpoints,
        clock: Clock,
        heartbeat: Heartbeat,
        console: Console,
        pacer: Pacer | None = None,
    ) -> None:
        """With a `pacer`, the run's end moves so that it comes when the budget is spent."""
        assert state.recipe
        self._recipe, self.horizon = state.recipe, state.horizon
        self._pacer = pacer
        self._ranks = trainer.strategy.ranks
        self._trainer = trainer
        self._evaluation = evaluation
        self._checkpoints = checkpoints
        self._clock = clock
        self._heartbeat = heartbeat
        self._console = console
        self._metrics: MetricsWriter | None = None
        self._saved_step = 0
        self._are_saves_slow = False
        self._skipped = 0
        self._measurements: list[Line] = []
        self._bests: list[tuple[float, int]] = []  # Each score was the best yet at its step.

    @property
    def best_step(self) -> int:
        """The step with the best regular measurement, the later of equals, or 0 without any."""
        return self._bests[-1][1] if self._bests else 0

    def _steps_to_keep(self) -> list[int]:
        """List them by need. An extended run goes back to before the decay, and its best then."""
        decay_start = self.horizon.decay_start
        earlier = [step for _, step in self._bests if step <= decay_start]
        return [self.best_step, decay_start, *earlier[-1:]]

    def run(
        self,
        source: Batches,
        restored: Restored,
        settings: CallSettings,
        callback: Callback | None = None,
    ) -> int:
        """Train until the last step, the time limit or a signal. Save, and return the step."""
        trainer, clock, ranks = self._trainer, self._clock, self._ranks
        step = self._saved_step = measured_step = restored.step
        line: Line = {}
        for line in parse_metrics(restored.metrics):
            self._note_measurement(line)
            self._skipped += count_skipped([line])
        tokens = tokens_trained(line, self._recipe)
        with (
            self._writing_metrics(restored, settings),
            self._ending_with_the_save(),
            closing(source(step, _ENDLESS if self._pacer else self.horizon.steps)) as batches,
            self._console.progress("Training", *self._progress(step)) as show_progress,
        ):
            initial = {} if step or ranks.any(clock.is_time_up()) else self._evaluate(0)
            is_stopped = False
            while step < self.horizon.steps and not ranks.any(is_stopped or clock.is_time_up()):
                # Train.
                began = time.monotonic()
                batch = self._next_batch(batches, step)
                try:
                    lr = self.horizon.lr(step + 1)
                    result = trainer.step(batch, step + 1, lr, clock.is_stop_requested)
                except StepCancelledError:
                    break
                step += 1
                seconds = time.monotonic() - began
                clock.record_step(seconds)
                tokens += int(result.tokens)
                line = _metrics_line(step, result, tokens, seconds)
                self._note_if_skipped(line)
                if step == 1:
                    line |= {INITIAL + name: score for name, score in initial.items()}

                # Evaluate.
                if self._is_evaluation_due(step):
                    line |= self._evaluate(step, result.loss)
                    measured_step = step
                    self._note_measurement(line)
                    self._evaluation.watch(self._measurements)
                    if step == self.best_step:
                        self._evaluation.on_best()

                # Log.
                with ranks.independently():
                    if self._metrics:
                        self._heartbeat.check()
                        self._checkpoints.background.check()
                        self._metrics.add(line)
                        is_stopped = callback is not None and callback(dict(line)) is False
                show_progress(self._progress(step)[1], _status(line, self.horizon.steps))

                # Save. A run can be extended later only from where its decay starts.
                self._keep_to_budget(step)
                must_keep = step in (self.horizon.decay_start, self.best_step)
                if ranks.any(clock.is_save_due(step)) or must_keep:
                    self._save(step, may_go_on=step < self.horizon.steps)

            # The save comes first, since the machine may be about to go.
            self._save(step)
            if measured_step != step:
                scores = self._evaluate(step, result.loss, is_stopping=True)
                if self._metrics:
                    self._metrics.amend(scores)
        if self._skipped:
            self._console.say(f"{self._skipped:,} of {plural(step, 'step')} skipped for overflow.")
        return step

    def _note_if_skipped(self, line: Line) -> None:
        if not count_skipped([line]):
            return
        self._skipped += 1
        if self._skipped == line["step"] == self.horizon.steps:
            raise no_progress_error("in every step")
        if self._skipped == 1:
            self._console.say(
                f"Step {line['step']:,} overflowed fp16, so it was skipped and the loss scale "
                "halved. A few such steps are normal."
            )

    @contextmanager
    def _ending_with_the_save(self) -> Iterator[None]:
        """Even after an error, nothing must still be writing once the run is given up."""
        try:
            yield
        finally:
            with suppress(Exception):  # The error that ends the run comes first.
                self._checkpoints.background.wait()

    def _is_evaluation_due(self, step: int) -> bool:
        return step % self._evaluation.every == 0 or step == self.horizon.steps

    def _note_measurement(self, line: Line) -> None:
        """A measurement at a stop does not count, or the result would depend on the stops."""
        if not self._is_evaluation_due(line["step"]):
            return
        self._measurements.append(line)
        score = line.get(self._evaluation.best_by or "")
        if score is not None and line["step"] >= self._evaluation.best_from:
            score *= -1 if self._evaluation.lower_is_better else 1
            if score >= (self._bests[-1][0] if self._bests else -math.inf):
                self._bests.append((score, line["step"]))

    def _progress(self, step: int) -> tuple[float, float]:
        """Return the whole and the part that is done: in steps, or in seconds of the budget."""
        return self._pacer.progress() if self._pacer else (self.horizon.steps, step)

    def _keep_to_budget(self, step: int) -> None:
        if not self._pacer:
            return
        horizon = self.horizon
        steps = self._ranks.all_gather(self._pacer.last_step(step, horizon.steps))[0]
        if steps != horizon.steps:
            self.horizon = horizon.moved(step, steps)
            self._checkpoints.move_horizon(self.horizon)

    @contextmanager
    def _writing_metrics(self, restored: Restored, settings: CallSettings) -> Iterator[None]:
        try:
            with self._ranks.independently():
                if self._ranks.is_rank0:
                    run, recipe = self._checkpoints.run, self._recipe
                    dashboards = open_dashboards(run, recipe, settings, restored.step + 1)
                    self._metrics = MetricsWriter(run, restored.metrics, dashboards)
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
    def _evaluate(
        self, step: int, loss: float | None = None, is_stopping: bool = False
    ) -> dict[str, float]:
        began = time.monotonic()
        self._trainer.model.eval()
        scores: dict[str, float] = {}
        for evaluator in self._evaluation.evaluators:
            scores |= evaluator.evaluate(self._trainer)
        self._evaluation.sample(step, is_stopping or step == self.horizon.steps)
        self._clock.record_evaluation(time.monotonic() - began)
        if scores:
            listed = [f"{title_of(name)} {score:.3f}" for name, score in scores.items()]
            if loss is not None:
                listed.insert(0, f"loss {loss:.3f}")
            self._console.say(f"Step {step:,}: {', '.join(listed)}.")
        return scores

    def _save(self, step: int, may_go_on: bool = False) -> None:
        """With `may_go_on`, a save that would take long is left to finish in the background."""
        ranks, checkpoints = self._ranks, self._checkpoints
        ranks.on_rank0(checkpoints.background.wait)
        if step == self._saved_step:
            return
        began = time.monotonic()
        ranks.on_rank0(self._heartbeat.check_now)
        metrics = bytes(self._metrics.data) if self._metrics else b""
        execution = self._trainer.micro_batcher.execution
        state = collect_state(self._trainer)
        saved = step, state, execution, metrics, self._steps_to_keep()
        # Sharded weights are saved by all ranks together, and only one thread may talk to those.
        may_go_on = may_go_on and not self._trainer.strategy.shards_weights
        in_background = may_go_on and ranks.on_rank0(
            lambda: self._are_saves_slow and has_room_for_copy(state)
        )
        if in_background:
            ranks.on_rank0(lambda: checkpoints.start_saving(*saved))
        else:
            checkpoints.save(*saved)
        plot = checkpoints.run.plot
        ranks.on_rank0(lambda: write_bytes(plot, plot_metrics(parse_metrics(metrics))))
        self._saved_step = step
        if in_background:
            self._clock.record_start_of_save()
        else:
            seconds = time.monotonic() - began
            self._are_saves_slow = seconds > _SLOW_SAVE_SECONDS
            self._clock.record_save(seconds)


def _status(line: Line, steps: int) -> str:
    speed = f"{line['tokens_per_second']:,.0f} tokens/s"
    return f"step {line['step']:,}/{steps:,}, loss {line['loss']:.3f}, {speed}"


def _metrics_line(step: int, result: StepResult, tokens: int, seconds: float) -> Line:
    line = {"step": step, "loss": result.loss, "lr": result.lr, "tokens": tokens}
    line["tokens_per_second"] = round(result.tokens / seconds, 1)
    if math.isfinite(result.grad_norm):
        line["grad_norm"] = result.grad_norm
    return line | result.metrics | {"time": round(time.time())}
