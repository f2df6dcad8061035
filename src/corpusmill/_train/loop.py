"""The training loop."""

import math
import time
from contextlib import ExitStack, closing

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.files import write_bytes
from corpusmill._train.checkpoints import Checkpoints
from corpusmill._train.families import Batch
from corpusmill._train.heartbeat import Heartbeat
from corpusmill._train.learner import AbandonedError, Learner
from corpusmill._train.metrics import Line, Metrics, parse
from corpusmill._train.plot import loss_plot
from corpusmill._train.recipe import decay_start
from corpusmill._train.run import Run, RunState
from corpusmill._train.settings import CallSettings
from corpusmill._train.setup import Plan
from corpusmill._train.stopping import Clock


class Loop:
    """All ranks go through it in step. The first one alone keeps the metrics and the heartbeat."""

    def __init__(
        self,
        run: Run,
        record: RunState,
        plan: Plan,
        learner: Learner,
        clock: Clock,
        console: Console,
    ) -> None:
        self._run, self._record, self._plan = run, record, plan
        self._learner, self._clock, self._console = learner, clock, console
        self._ranks = plan.strategy.ranks
        self._checkpoints = Checkpoints(run, record, console, self._ranks)
        self.done = self._saved = self._checkpoints.restore(learner.load, plan.steps)
        self._metrics: Metrics | None = None

    def train(self, session: CallSettings, heartbeat: Heartbeat) -> None:
        """Go on until the last step, the time limit or a signal, and save there."""
        steps, clock, ranks = self._plan.steps, self._clock, self._ranks
        with ExitStack() as stack:
            with ranks.apart():
                if ranks.is_first:
                    self._metrics = Metrics(
                        self._run, self._checkpoints.metrics, session.tensorboard
                    )
                    stack.callback(self._metrics.close)
            batches = stack.enter_context(closing(self._plan.feed.batches(self.done, steps)))
            update = stack.enter_context(self._console.progress("Training", steps, self.done))
            while self.done < steps and not ranks.any(clock.is_time_up()):
                began = time.monotonic()
                try:
                    with ranks.apart():
                        batch = next(batches)
                except CorpusmillError:  # the corpus failed, not the model
                    self._save(heartbeat)
                    raise
                try:
                    line = self._step(batch, began)
                except AbandonedError:
                    break
                if self.done % session.eval_every == 0 or self.done == steps:
                    self._validate(line)
                with ranks.apart():
                    if self._metrics:
                        heartbeat.check()
                        self._metrics.add(line)
                clock.stepped(time.monotonic() - began)
                speed = f"{line['tokens_per_second']:,.0f} tokens/s"
                update(self.done, f"step {self.done:,}/{steps:,}, loss {line['loss']:.3f}, {speed}")
                if ranks.any(clock.is_save_due(self.done)) or self.done == decay_start(steps):
                    self._save(heartbeat)
            self._save(heartbeat)

    def _step(self, batch: Batch, began: float) -> Line:
        step = self.done + 1
        lr = self._plan.recipe.rate(step, self._plan.steps)
        loss, norm = self._learner.step(batch, step, lr, self._clock.is_stopping)
        self.done = step
        tokens = self._plan.strategy.total(int(batch["attention_mask"].sum()))
        speed = tokens / (time.monotonic() - began)
        line = {"step": step, "loss": loss, "lr": lr, "tokens_per_second": round(speed, 1)}
        return line | ({"grad_norm": norm} if math.isfinite(norm) else {})

    def _validate(self, line: Line) -> None:
        if rows := self._plan.feed.validation:
            line["val_loss"] = self._learner.evaluate(rows)
            losses = f"loss {line['loss']:.3f}, validation loss {line['val_loss']:.3f}"
            self._console.say(f"Step {self.done:,}: {losses}.")

    def _save(self, heartbeat: Heartbeat) -> None:
        if self.done == self._saved:
            return
        began, learner = time.monotonic(), self._learner
        self._ranks.led(lambda: heartbeat.check(look=True))
        self._record.choices = learner.choices
        lines = bytes(self._metrics.data) if self._metrics else b""
        scaler = learner.optimizer.scaler.state_dict()
        self._checkpoints.save(self.done, learner.tensors(), scaler, lines)
        self._ranks.led(lambda: write_bytes(self._run.plot, loss_plot(parse(lines))))
        self._saved = self.done
        self._clock.saved(time.monotonic() - began)
