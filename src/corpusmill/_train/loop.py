"""The loop around the training step: it evaluates, logs, saves and decides when to stop.

`transformers.Trainer` would not do. It cannot resume from a kill during a save, does not resume
masking exactly, and scales the gradient of BERT-like models wrongly under gradient accumulation.
"""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

import torch

from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import write_bytes
from corpusmill._model.families import Batch
from corpusmill._run.checkpoints import Checkpoints, Restored
from corpusmill._run.metrics import (
    INITIAL,
    Line,
    MetricsWriter,
    parse_metrics,
    title_of,
    tokens_trained,
)
from corpusmill._run.plot import plot_metrics
from corpusmill._train.call import Call
from corpusmill._train.callbacks import Callback
from corpusmill._train.evaluators import Validator
from corpusmill._train.micro_batches import StepCancelledError
from corpusmill._train.step import Fp16OverflowError, StepResult, Trainer
from corpusmill._train.training_state import collect_state

Batches = Callable[[int, int], Generator[Batch, None, None]]  # They follow a step, up to a step.

_ENDLESS = 10**10  # No run takes so many steps.
_MOST_OVERFLOWS = 10  # So many losses in a row are more than a few unusual rows.
_SLOW_SAVE_SECONDS = 1.0  # A quicker save is not worth a copy of the weights.


class TrainingLoop:
    """All ranks go through it together. Only rank 0 writes the metrics."""

    def __init__(
        self,
        call: Call,
        trainer: Trainer,
        checkpoints: Checkpoints,
        validator: Validator,
        callbacks: Sequence[Callback],
    ) -> None:
        self._call, self._state, self._ranks, self._clock = call, call.state, call.ranks, call.clock
        self._trainer = trainer
        self._checkpoints = checkpoints
        self._validator = validator
        self._callbacks = callbacks
        self._metrics: MetricsWriter | None = None
        self._saved_step = 0
        self._are_saves_slow = False
        self._last_loss: float | None = None
        self._overflows = 0

    def run(self, source: Batches, restored: Restored) -> int:
        """Train until the last step, the time limit or a signal. Save, and return the step."""
        state, clock, ranks, validator = self._state, self._clock, self._ranks, self._validator
        step = self._saved_step = measured_step = restored.step
        tokens = self._replay(restored)
        with (
            self._logging(restored),
            # Under a budget, the last step may still move.
            closing(source(step, _ENDLESS if self._call.ledger else state.steps)) as batches,
            self._call.console.progress("Training", *self._progress(step)) as show_progress,
        ):
            initial = {} if step or ranks.any(clock.is_time_up()) else self._evaluate(0)
            is_stopped = False
            while step < state.steps and not ranks.any(is_stopped or clock.is_time_up()):
                # Train.
                began = time.monotonic()
                batch, lr = self._next_batch(batches, step), state.scheduler.lr(step + 1)
                try:
                    result = self._trainer.step(batch, step + 1, lr, clock.is_stop_requested)
                except StepCancelledError:
                    break
                step += 1
                result = self._with_finite_loss(result, step)
                seconds = time.monotonic() - began
                clock.record_step(seconds)
                tokens += int(result.tokens)
                line = _metrics_line(step, result, lr, tokens, seconds)
                if step == 1:
                    line |= {INITIAL + name: score for name, score in initial.items()}
                for callback in self._callbacks:
                    callback.on_batch(line, batch)

                # Evaluate.
                if validator.is_due(step, state.steps):
                    line |= self._evaluate(step, result.loss)
                    measured_step = step
                    validator.note(line)

                # Log.
                is_stopped = self._log(line)
                show_progress(self._progress(step)[1], _status(line, state.steps))
                for callback in self._callbacks:
                    callback.after_step(line)

                # Save. A run can be extended later only from where its decay starts.
                must_keep = step in (state.scheduler.decay_start, validator.best_step())
                if ranks.any(clock.is_save_due(step)) or must_keep:
                    self._save(step, may_go_on=step < state.steps)

            # The save comes first, since the machine may be about to go.
            self._save(step)
            scores = {} if measured_step == step else self._evaluate(step, result.loss, True)
            if self._metrics and scores:
                self._metrics.amend(scores)
            for callback in self._callbacks:
                callback.on_stop(step, scores)
        return step

    def _replay(self, restored: Restored) -> int:
        """Note the earlier calls' measurements, and return the tokens that they trained on."""
        line: Line = {}
        for line in parse_metrics(restored.metrics):
            if self._validator.is_due(line["step"], self._state.steps):
                self._validator.note(line)
        self._last_loss = line.get("loss")
        assert self._state.recipe
        return tokens_trained(line, self._state.recipe)

    def _with_finite_loss(self, result: StepResult, step: int) -> StepResult:
        """Where fp16 has overflowed in the forward pass, the last loss is logged again.

        Step 1 has none before it. It is the first to compute with the real weights, and so tells
        whether those suit fp16 at all.
        """
        if math.isfinite(result.loss):
            self._last_loss, self._overflows = result.loss, 0
            return result
        self._overflows += 1
        if self._last_loss is None:
            raise Fp16OverflowError("in its first step")
        if self._overflows == _MOST_OVERFLOWS:
            raise Fp16OverflowError(f"in {_MOST_OVERFLOWS} steps in a row, up to step {step:,}")
        return result._replace(loss=self._last_loss, metrics={})

    @contextmanager
    def _logging(self, restored: Restored) -> Iterator[None]:
        call = self._call
        with ExitStack() as stack:
            with self._ranks.independently():
                for callback in self._callbacks:
                    callback.on_start(restored)
                    stack.callback(callback.close)
                # This comes last, since a call that has written metrics counts against the budget.
                if self._ranks.is_rank0:
                    self._metrics = MetricsWriter(
                        call.run, restored.metrics, call.heartbeat.check_now
                    )
                    stack.callback(self._metrics.close)
            try:
                yield
            finally:
                # Nothing must still be writing once the run is given up.
                with suppress(Exception):  # The error that ends the run comes first.
                    self._checkpoints.wait()

    def _log(self, line: Line) -> bool:
        """Return whether a callback asks to stop."""
        with self._ranks.independently():
            if self._metrics:
                self._call.heartbeat.check()
                self._checkpoints.check()
                self._metrics.add(line)
            answers = [callback.on_log(line) for callback in self._callbacks]
        return any(answers)

    def _progress(self, step: int) -> tuple[float | None, float]:
        """Return the whole and the part that is done: in steps, or in seconds of the budget."""
        if any(callback.ends_early for callback in self._callbacks):
            return None, step
        ledger = self._call.ledger
        return (ledger.budget.seconds, ledger.spent()) if ledger else (self._state.steps, step)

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
        for evaluator in self._validator.evaluators:
            scores |= evaluator.evaluate(self._trainer)
        for callback in self._callbacks:
            callback.on_evaluation(step, is_stopping or step == self._state.steps)
        self._clock.record_evaluation(time.monotonic() - began)
        if scores:
            listed = [f"{title_of(name)} {score:.3f}" for name, score in scores.items()]
            if loss is not None:
                listed.insert(0, f"loss {loss:.3f}")
            self._call.console.say(f"Step {step:,}: {', '.join(listed)}.")
        return scores

    def _save(self, step: int, may_go_on: bool = False) -> None:
        """With `may_go_on`, a save that would take long is left to finish in the background."""
        call, ranks, checkpoints = self._call, self._ranks, self._checkpoints
        ranks.on_rank0(checkpoints.wait)
        if step == self._saved_step:
            return
        began = time.monotonic()
        ranks.on_rank0(call.heartbeat.check_now)
        metrics = bytes(self._metrics.data) if self._metrics else b""
        self._state.execution = self._trainer.micro_batcher.execution
        training = collect_state(self._trainer)
        may_go_on = may_go_on and not self._trainer.strategy.shards_weights
        in_background = may_go_on and ranks.on_rank0(
            lambda: self._are_saves_slow and training.has_room_for_copy()
        )
        # The most needed come first. An extended run goes back to before the decay.
        decay_start, best_step = self._state.scheduler.decay_start, self._validator.best_step
        steps_to_keep = [best_step(), decay_start, best_step(decay_start)]
        checkpoints.save(step, training, metrics, steps_to_keep, in_background)
        ranks.on_rank0(lambda: write_bytes(call.run.plot, plot_metrics(parse_metrics(metrics))))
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


def _metrics_line(step: int, result: StepResult, lr: float, tokens: int, seconds: float) -> Line:
    line = {"step": step, "loss": result.loss, "lr": lr, "tokens": tokens}
    line["tokens_per_second"] = round(result.tokens / seconds, 1)
    if math.isfinite(result.grad_norm):
        line["grad_norm"] = result.grad_norm
    return line | result.metrics | {"time": round(time.time())}
