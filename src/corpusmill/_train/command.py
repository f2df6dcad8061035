"""One call of `train`: pick the run up where it stands, and take it as far as time allows."""

import math
import signal
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import display_path
from corpusmill._base.heartbeat import Heartbeat
from corpusmill._base.settings import flag
from corpusmill._device import accelerators, devices
from corpusmill._model.building import silence_transformers
from corpusmill._model.lora import count_in_adapters
from corpusmill._parallel.ranks import Ranks, join_ranks
from corpusmill._parallel.shards import count_parameters
from corpusmill._run import adapting
from corpusmill._run.card_files import refresh_card
from corpusmill._run.checkpoints import Checkpoints, Restored
from corpusmill._run.data import Corpora
from corpusmill._run.folder import Run, RunState
from corpusmill._run.metrics import (
    count_skipped,
    is_extra,
    last_lines,
    lines_up_to,
    read_metrics,
    tokens_trained,
)
from corpusmill._run.saved_model import has_finished_model, save_finished_model
from corpusmill._run.settings import CallSettings, TrainOptions
from corpusmill._train import best_model, budget, estimate
from corpusmill._train.diagnosis import Diagnosis
from corpusmill._train.evaluators import EVALUATORS
from corpusmill._train.loop import Callback, Evaluation, TrainingLoop
from corpusmill._train.pacing import Pacer, TimeLedger, open_ledger, refunding_mistakes
from corpusmill._train.references import measure_references
from corpusmill._train.sampling import Sampler, can_sample
from corpusmill._train.spec import RunSpec, resolve_spec
from corpusmill._train.starting import start, start_again
from corpusmill._train.step import Trainer
from corpusmill._train.stopping import Clock
from corpusmill._train.training_state import WeightsInMemory, restore_best, restore_state


def train(
    corpora: Any,
    options: TrainOptions,
    console: Console,
    began: float,
    callback: Callback | None = None,
) -> dict[str, Any]:
    """Train on what `Corpora.open` takes. The time limit counts from the monotonic time `began`."""
    settings = options.call
    run, clock = Run(settings.out), Clock(settings, began)
    with (
        refunding_mistakes(run, began),
        explain_os_errors(run),
        join_ranks(settings.parallel, settings.rank_timeout, settings.out) as ranks,
        accelerators.explain_out_of_memory(),
        silence_transformers(),
        torch.random.fork_rng(devices=[]),
        devices.reusing_memory(settings.device, settings.parallel),
    ):
        console = ranks.console(console)
        state = ranks.on_rank0(run.read_state_or_new, RunState)
        opened = ranks.local_rank0_first(lambda: Corpora.open(corpora))
        if settings.budget and any(corpus.holds["pairs"] for corpus in opened.members):
            raise CorpusmillError("--budget is not for preference pairs. Give --epochs or --steps.")
        ranks.require_same({"--budget": settings.budget, "--finish": settings.finish})
        with ranks.independently():
            ledger = open_ledger(run, state, settings, began)
        plan, planned = None, options
        if ledger and not ranks.on_rank0(lambda: run.has_saved(state)):
            _refuse_unasked_cpu(settings, state, ranks)
            plan = budget.make_plan(opened, options, ranks.on_rank0(ledger.left), ranks, console)
            size = plan.chosen.size if budget.chooses_size(options) else None
            planned = budget.with_plan(options, size, plan.chosen.tokens)
        spec = ranks.local_rank0_first(
            lambda: resolve_spec(opened, run, state, planned, ranks, console)
        )
        most = spec.useful_steps
        if ledger and not plan:
            spec.steps = ranks.on_rank0(lambda: budget.steps_of_kept_run(run, state, ledger, most))
        elif ledger and most:
            spec.steps = min(spec.steps, most)
        ranks.require_same(_what_ranks_must_share(spec, settings))
        call = _Call(run, state, spec, options, clock, ranks, console, ledger, plan)
        if ranks.on_rank0(lambda: spec.steps == state.steps and has_finished_model(run, state)):
            return call.already_finished()
        _refuse_unasked_cpu(settings, state, ranks)
        result = call.dry_run() if settings.dry_run else call.train(callback)
        caught_signal = max(ranks.all_gather(clock.signal or 0))
    if caught_signal and result["status"] == "stopped":
        signal.raise_signal(caught_signal)  # Now that the run is safe, end as was asked.
    return result


def _refuse_unasked_cpu(settings: CallSettings, state: RunState, ranks: Ranks) -> None:
    with ranks.independently():
        devices.refuse_unasked_cpu(settings.device, state.device)


def _what_ranks_must_share(spec: RunSpec, settings: CallSettings) -> dict[str, Any]:
    names = ("parallel", "eval_every", "micro_batch_size", "dry_run")
    values = {flag(name): getattr(settings, name) for name in names}
    return values | {"--steps": spec.steps, "the corpus or the model's options": spec.recipe.key}


class _Resumed(NamedTuple):
    """A trainer that is ready for its next step, and the bytes that it needs on a device."""

    trainer: Trainer
    memory: int
    checkpoints: Checkpoints
    restored: Restored


@dataclass
class _Call:
    """The three ways in which a call can go. Each returns what `--json` prints."""

    run: Run
    state: RunState
    spec: RunSpec
    options: TrainOptions
    clock: Clock
    ranks: Ranks
    console: Console
    ledger: TimeLedger | None  # A run has one under --budget, and a plan in its first call.
    plan: budget.Plan | None

    @property
    def settings(self) -> CallSettings:
        return self.options.call

    def already_finished(self) -> dict[str, Any]:
        if not self.settings.dry_run:
            self.state.corpus = self.spec.corpora.info(self.spec.tokenizer, self.spec.recipe)
            self.ranks.on_rank0(self._write_run_files)
            self.ranks.on_rank0(lambda: refresh_card(self.run, self.state))
        steps = self.spec.steps
        length = "--budget" if self.ledger else flag(self.settings.length or "steps")
        advice = self._why_it_ended_early() or f"Raise {length} to train on."
        self.console.say(f"{self.run} is finished at step {steps:,}. {advice}")
        if self.state.finished and self.state.finished.step == 0:
            self._say_that_it_failed()
        return self._result("finished", steps)

    def _why_it_ended_early(self) -> str | None:
        if not self.ledger or self.state.steps < (self.spec.useful_steps or math.inf):
            return None
        return (
            f"The run ends after {self.spec.recipe.useful_passes} passes over its text, whatever "
            "is left of its --budget: more would gain little, and then teach the text by heart. "
            "More text would put the time to use. --epochs in place of --budget sets no limit."
        )

    def dry_run(self) -> dict[str, Any]:
        trainer, memory, _, restored = self._resume()
        figures = estimate.dry_run(self.spec, trainer, restored.step, memory, self.console)
        if self.plan:
            figures["sizes"] = self.plan.as_json()
        return self._result("dry-run", restored.step) | figures

    def train(self, callback: Callback | None) -> dict[str, Any]:
        spec, settings, ranks, console = self.spec, self.settings, self.ranks, self.console
        heartbeat = self.run.heartbeat(console, self.ledger.write if self.ledger else None)
        with ExitStack() as stack:
            ranks.on_rank0(lambda: self._claim_run(heartbeat, stack))
            trainer, _, checkpoints, restored = self._resume()
            checkpoints.room = ranks.on_rank0(
                lambda: estimate.room_for_checkpoints(self.run, trainer.model, spec.recipe, console)
            )
            ranks.on_rank0(self._write_run_files)
            self._warn_if_folder_is_not_shared()
            writers = ranks.world_size if spec.strategy.shards_weights else 1
            self.clock.expect_save(estimate.checkpoint_bytes(trainer.model, spec.recipe) / writers)

            evaluation, best = self._evaluation(trainer), WeightsInMemory(trainer.model)
            if ranks.is_rank0 and can_sample(trainer):
                sampler = Sampler(self.run, spec, trainer, restored.step, console)
                evaluation = evaluation._replace(sample=sampler)
            # A further machine may have its own disk, even if it began with a copy of the folder.
            if ranks.spans_machines():
                evaluation = evaluation._replace(on_best=best.save)
            pacer = Pacer(self.ledger, self.clock, spec.useful_steps) if self.ledger else None
            loop = TrainingLoop(
                trainer, self.state, evaluation, checkpoints, self.clock, heartbeat, console, pacer
            )
            with self.clock.catch_signals(has_launcher=settings.parallel is not None):
                step = loop.run(spec.loader.batches, restored, settings, callback)
                steps = loop.horizon.steps
                if step == steps:
                    self._finish(trainer, loop.best_step, best)
                    return self._result("finished", step)
        console.say(
            f"Stopped after step {step:,} of {steps:,}. The same command goes on from there."
        )
        return self._result("stopped", step)

    def _evaluation(self, trainer: Trainer) -> Evaluation:
        every, recipe, rows = self.settings.eval_every, self.spec.recipe, self.spec.loader.rows
        if "eval_every" not in self.options.given:
            every = best_model.steps_between_measurements(recipe, rows, every)
        return Evaluation(
            evaluators=[evaluator(self.spec) for evaluator in EVALUATORS.values()],
            every=every,
            best_by="val_loss" if recipe.keeps_best else None,
            lower_is_better=True,
            best_from=best_model.first_candidate(recipe, rows),
            watch=Diagnosis(self.spec, trainer, self.console),
        )

    def _finish(self, trainer: Trainer, best_step: int, best: WeightsInMemory) -> None:
        """Write the model that is worth having. `best_step` is 0 if no step competes."""
        run, state, console, ranks = self.run, self.state, self.console, self.ranks
        model, recipe = trainer.model, self.spec.recipe
        step = ranks.on_rank0(
            lambda: best_model.step_to_deliver(recipe, read_metrics(run), best_step)
        )
        if step == 0:
            start_again(trainer, self.spec)
        elif step and best:
            best.restore()
        elif step and step != state.steps:
            step = restore_best(model, run, step, state.steps, ranks, console)
        save_finished_model(run, state, model, self.spec.tokenizer, ranks, console, step)
        ranks.on_rank0(lambda: refresh_card(run, state))
        if step == 0:
            self._say_that_it_failed()
            return
        which = f" of step {step:,}, with the lowest validation loss," if step else ""
        console.say(f"Finished. The model{which} is in {display_path(run.model)}.")
        if why := self._why_it_ended_early():
            console.say(why)

    def _say_that_it_failed(self) -> None:
        run, recipe = self.run, self.spec.recipe
        self.console.warn(
            self.ranks.on_rank0(
                lambda: best_model.failure_to_improve(run, recipe, read_metrics(run))
            )
        )

    def _claim_run(self, heartbeat: Heartbeat, stack: ExitStack) -> None:
        self.run.create(self.state)
        stack.enter_context(heartbeat)
        self.run.remove_temporary_files()
        if not self.ledger:
            self.run.time.unlink(missing_ok=True)

    def _resume(self) -> _Resumed:
        """Build the trainer as the run left it, and update `state`. A dry run writes nothing."""
        state, spec, console = self.state, self.spec, self.console
        state.recipe = spec.recipe
        saved = state.execution if state.has_saved else None
        checkpoints = Checkpoints(self.run, state, self.ranks, console)
        done = max(self.ranks.on_rank0(checkpoints.committed_steps), default=0)
        trainer, memory, _ = spec.build_trainer(saved, self.settings, console, done)
        if accelerators.is_emulated(trainer.device):
            console.warn(
                "XLA runs on the CPU here. For a TPU, install libtpu and set PJRT_DEVICE=TPU."
            )
        state.corpus = spec.corpora.info(spec.tokenizer, spec.recipe)
        if spec.recipe.lora:
            expected = state.init_digest if state.has_saved else ""
            state.init_digest = adapting.checked_init(trainer.model, spec.recipe, expected)
        if spec.recipe.preference and not self.settings.dry_run:
            measure_references(trainer, spec, self.run, state, self.clock, console)
        state.budget = self.ledger.budget if self.ledger else None
        if state.steps != spec.steps or not state.has_saved:
            state.steps, state.decay = spec.steps, None
        restored = checkpoints.restore(partial(restore_state, trainer))
        if not restored.step:
            start(trainer, spec, console)
        if self.settings.finish:
            horizon = state.horizon.finishing(restored.step)
            state.steps, state.decay = horizon.steps, horizon.decay
            spec.steps = state.steps
        state.parameters = count_parameters(trainer.model) - count_in_adapters(trainer.model)
        state.execution = trainer.micro_batcher.execution
        if self.plan and (self.settings.dry_run or budget.chooses_size(self.options)):
            console.say(self.plan.describe(spec.corpora.tokens))
        self.ranks.on_rank0(lambda: estimate.announce(spec, trainer, console))
        if restored.step:
            console.say(f"Going on from the checkpoint of step {restored.step:,}.")
        return _Resumed(trainer, memory, checkpoints, restored)

    def _write_run_files(self) -> None:
        """Write the tokenizer and the state, and pin the corpora so that `prune` keeps them."""
        self.spec.tokenizer.save(self.run.tokenizer)
        self.run.write_state(self.state)
        for corpus in self.spec.corpora.members:
            corpus.pin(str(self.run.path))

    def _warn_if_folder_is_not_shared(self) -> None:
        sees_run = self.ranks.all_gather(self.run.state_file.exists())
        if not all(sees_run):
            self.console.warn(
                f"rank {sees_run.index(False)} does not see the files of {self.run}. Saving works, "
                "but to go on after a stop, every machine needs the checkpoints' files of all of "
                "them."
            )

    def _result(self, status: str, step: int) -> dict[str, Any]:
        return self.ranks.on_rank0(lambda: _read_result(self.run, self.state, status, step))


def _read_result(run: Run, state: RunState, status: str, step: int) -> dict[str, Any]:
    result: dict[str, Any] = {"run": str(run.path), "status": status, "step": step}
    result |= {"steps": state.steps, "parameters": state.parameters}
    if state.execution:
        result |= state.execution.as_json()
    lines = list(read_metrics(run))
    last = last_lines(lines)
    assert state.recipe
    result["tokens"] = tokens_trained(last.get("step", {}), state.recipe)
    result["skipped_steps"] = count_skipped(lines)
    result |= {"recipe": state.recipe.name, "size": state.recipe.size}
    best_step = state.finished.step if status == "finished" and state.finished else None
    if best_step is not None:
        result["best_step"] = best_step
        last = last_lines(lines_up_to(lines, best_step))
    if status == "finished" and state.recipe.init:
        result["improved"] = best_step != 0
    for name in ("loss", "val_loss", *filter(is_extra, last)):
        result.setdefault(name, last[name][name] if name in last else None)
    return result | {"model": str(run.model) if status == "finished" else None}
