"""One call of `train`: pick the run up where it stands, and take it as far as time allows."""

import signal
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import explain_os_errors
from corpusmill._base.files import display_path
from corpusmill._base.hashing import digest
from corpusmill._base.settings import flag
from corpusmill._base.units import MB
from corpusmill._store.folder import CorpusFolder, Pin
from corpusmill._train import accelerators, estimate, finished, models, setup
from corpusmill._train.corpora import Corpora
from corpusmill._train.heartbeat import Heartbeat
from corpusmill._train.joining import joined
from corpusmill._train.learner import Learner
from corpusmill._train.loop import Loop
from corpusmill._train.metrics import read_metrics
from corpusmill._train.ranks import Ranks
from corpusmill._train.run import Run, RunState
from corpusmill._train.settings import CallSettings, TrainOptions
from corpusmill._train.stopping import Clock

_SLOW_DRIVE = 20 * MB  # bytes a second, assumed until a save has been timed


def train(corpora: Any, options: TrainOptions, console: Console, began: float) -> dict[str, Any]:
    """`corpora` is what `Corpora.given` takes."""
    settings = options.call
    run, clock = Run(settings.out), Clock(settings, began)
    with (
        explain_os_errors(run),
        joined(settings) as ranks,
        accelerators.plain_shortage(),
        models.library_silenced(),
        torch.random.fork_rng(devices=[]),
    ):
        console, record = ranks.console(console), ranks.led(run.record_or_new, RunState)
        plan = ranks.in_turn(
            lambda: setup.plan(Corpora.given(corpora), run, record, options, console, ranks)
        )
        ranks.insist_on_same(_to_agree_on(plan, settings))
        session = _Session(run, record, plan, settings, clock, console, ranks)
        if ranks.led(lambda: plan.steps == record.steps and finished.is_whole(run, record)):
            return session.nothing_to_do()
        result = session.dry_run() if settings.dry_run else session.train()
        asked = max(ranks.gather(clock.signal or 0))
    if asked and result["status"] == "stopped":
        signal.raise_signal(asked)  # now that the run is safe, end as was asked
    return result


def _to_agree_on(plan: setup.Plan, settings: CallSettings) -> dict[str, Any]:
    names = ("parallel", "eval_every", "micro_batch_size", "dry_run")
    facts = {flag(name): getattr(settings, name) for name in names}
    return facts | {"--steps": plan.steps, "the corpus or the model's options": plan.recipe.key}


@dataclass
class _Session:
    run: Run
    record: RunState
    plan: setup.Plan
    settings: CallSettings
    clock: Clock
    console: Console
    ranks: Ranks

    def nothing_to_do(self) -> dict[str, Any]:
        if not self.settings.dry_run:
            self.ranks.led(self._write_record)
        steps = self.plan.steps
        self.console.say(f"{self.run} is finished at step {steps:,}. Raise --steps to train on.")
        return self._result("finished", steps)

    def dry_run(self) -> dict[str, Any]:
        learner, loop, memory = self._pick_up()
        figures = estimate.dry_run(self.plan, learner, loop.done, memory, self.console)
        return self._result("dry-run", loop.done) | figures

    def train(self) -> dict[str, Any]:
        run, record, plan, console, ranks = (
            self.run,
            self.record,
            self.plan,
            self.console,
            self.ranks,
        )
        heartbeat = Heartbeat(run, console)
        with ExitStack() as stack:
            ranks.led(lambda: self._claim(stack, heartbeat))
            learner, loop, _ = self._pick_up()
            ranks.led(self._write_record)
            self._look_at_sharing()
            writers = ranks.count if plan.strategy.splits_weights else 1
            self.clock.saved(estimate.checkpoint_size(learner) / writers / _SLOW_DRIVE)
            with self.clock.catching_signals(is_launched=self.settings.parallel is not None):
                loop.train(self.settings, heartbeat)
                if loop.done == plan.steps:
                    finished.finish(run, record, learner.model, plan.tokenizer, console, ranks)
                    console.say(f"Finished. The model is in {display_path(run.model)}.")
                    return self._result("finished", loop.done)
        where = f"step {loop.done:,} of {plan.steps:,}"
        console.say(f"Stopped after {where}. The same command goes on from there.")
        return self._result("stopped", loop.done)

    def _claim(self, stack: ExitStack, heartbeat: Heartbeat) -> None:
        if not self.run.marker.exists():
            self.run.save(self.record)
        stack.enter_context(heartbeat)
        self.run.sweep()

    def _look_at_sharing(self) -> None:
        if not all(seen := self.ranks.gather(self.run.marker.exists())):
            self.console.warn(
                f"rank {seen.index(False)} does not see the files of {self.run}. Saving works, but "
                "to go on after a stop, every machine needs the checkpoints' files of all of them."
            )

    def _pick_up(self) -> tuple[Learner, Loop, int]:
        """The learner as the run left it, its loop, and the memory needed. Nothing is written."""
        record, plan, console = self.record, self.plan, self.console
        saved = record.choices if record.has_saved else None
        learner, memory = setup.build_learner(plan, saved, self.settings, console)
        record.recipe, record.corpus = plan.recipe, plan.facts()
        loop = Loop(self.run, record, plan, learner, self.clock, console)
        if not loop.done:
            self._begin(learner.model)
        record.steps, record.parameters = plan.steps, estimate.parameters(learner)
        record.choices = learner.choices
        self.ranks.led(lambda: estimate.announce(self.run, plan, learner, console))
        if loop.done:
            console.say(f"Going on from the checkpoint of step {loop.done:,}.")
        return learner, loop, memory

    def _begin(self, model: Any) -> None:
        recipe, strategy = self.plan.recipe, self.plan.strategy
        with self.ranks.apart():
            strategy.draw(model, recipe.seed)
            if recipe.init:
                models.take_weights(model, recipe.init, strategy.splits_weights, self.console)

    def _result(self, status: str, step: int) -> dict[str, Any]:
        return self.ranks.led(lambda: _result(self.run, self.record, status, step))

    def _write_record(self) -> None:
        """And what goes with it: the tokenizer, and the claims on the corpora's versions."""
        path = str(self.run.path)
        self.plan.tokenizer.save(self.run.tokenizer)
        self.run.save(self.record)
        for corpus in self.plan.corpora.members:
            CorpusFolder(corpus.path).pin(digest(path), Pin(path, corpus.fingerprint))


def _result(run: Run, record: RunState, status: str, step: int) -> dict[str, Any]:
    result: dict[str, Any] = {"run": str(run.path), "status": status, "step": step}
    result |= {"steps": record.steps, "parameters": record.parameters}
    if choices := record.choices:
        result |= {name: getattr(choices, name) for name in choices.__struct_fields__}
    for name in ("loss", "val_loss"):
        last = deque((line[name] for line in read_metrics(run) if name in line), maxlen=1)
        result[name] = last[0] if last else None
    return result | {"model": str(run.model) if status == "finished" else None}
