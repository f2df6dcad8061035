"""One call of `train`: pick the run up where it stands, and take it as far as time allows."""

import signal
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch

from corpusmill._base.console import Console
from corpusmill._base.errors import explain_os_errors
from corpusmill._base.files import display_path
from corpusmill._base.hashing import digest
from corpusmill._base.settings import flag
from corpusmill._model.building import copy_weights, silence_transformers
from corpusmill._parallel.ranks import Ranks, join_ranks
from corpusmill._parallel.shards import count_parameters, edit_in_full
from corpusmill._store.folder import Pin
from corpusmill._train import accelerators, estimate
from corpusmill._train.checkpoints import Checkpoints, Restored
from corpusmill._train.data import Corpora
from corpusmill._train.evaluators import EVALUATORS
from corpusmill._train.heartbeat import Heartbeat
from corpusmill._train.loop import Evaluation, TrainingLoop
from corpusmill._train.metrics import is_extra, last_lines, read_metrics
from corpusmill._train.pretrained import open_to_train
from corpusmill._train.run import Run, RunState
from corpusmill._train.saved_model import has_finished_model, save_finished_model
from corpusmill._train.settings import CallSettings, TrainOptions
from corpusmill._train.setup import build_trainer
from corpusmill._train.spec import RunSpec, resolve_spec
from corpusmill._train.step import Trainer
from corpusmill._train.stopping import Clock
from corpusmill._train.training_state import restore_state


def train(corpora: Any, options: TrainOptions, console: Console, began: float) -> dict[str, Any]:
    """Train on what `Corpora.open` takes. The time limit counts from the monotonic time `began`."""
    settings = options.call
    run, clock = Run(settings.out), Clock(settings, began)
    with (
        explain_os_errors(run),
        join_ranks(settings.parallel, settings.rank_timeout, settings.out) as ranks,
        accelerators.explain_out_of_memory(),
        silence_transformers(),
        torch.random.fork_rng(devices=[]),
    ):
        console = ranks.console(console)
        state = ranks.on_rank0(run.read_state_or_new, RunState)
        spec = ranks.local_rank0_first(
            lambda: resolve_spec(Corpora.open(corpora), run, state, options, ranks, console)
        )
        ranks.require_same(_what_ranks_must_share(spec, settings))
        call = _Call(run, state, spec, settings, clock, ranks, console)
        if ranks.on_rank0(lambda: spec.steps == state.steps and has_finished_model(run, state)):
            return call.already_finished()
        result = call.dry_run() if settings.dry_run else call.train()
        caught_signal = max(ranks.all_gather(clock.signal or 0))
    if caught_signal and result["status"] == "stopped":
        signal.raise_signal(caught_signal)  # Now that the run is safe, end as was asked.
    return result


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
    settings: CallSettings
    clock: Clock
    ranks: Ranks
    console: Console

    def already_finished(self) -> dict[str, Any]:
        if not self.settings.dry_run:
            self.ranks.on_rank0(self._write_run_files)
        steps = self.spec.steps
        self.console.say(f"{self.run} is finished at step {steps:,}. Raise --steps to train on.")
        return self._result("finished", steps)

    def dry_run(self) -> dict[str, Any]:
        trainer, memory, _, restored = self._resume()
        figures = estimate.dry_run(self.spec, trainer, restored.step, memory, self.console)
        return self._result("dry-run", restored.step) | figures

    def train(self) -> dict[str, Any]:
        spec, settings, ranks, console = self.spec, self.settings, self.ranks, self.console
        heartbeat = Heartbeat(self.run, console)
        with ExitStack() as stack:
            ranks.on_rank0(lambda: self._claim_run(heartbeat, stack))
            trainer, _, checkpoints, restored = self._resume()
            ranks.on_rank0(self._write_run_files)
            self._warn_if_folder_is_not_shared()
            writers = ranks.world_size if spec.strategy.shards_weights else 1
            self.clock.expect_save(estimate.checkpoint_bytes(trainer.model, spec.recipe) / writers)

            evaluators = [evaluator(spec) for evaluator in EVALUATORS.values()]
            evaluation = Evaluation(evaluators, settings.eval_every)
            loop = TrainingLoop(trainer, evaluation, checkpoints, self.clock, heartbeat, console)
            with self.clock.catch_signals(has_launcher=settings.parallel is not None):
                step = loop.run(spec.loader.batches, restored, settings.tensorboard)
                if step == spec.steps:
                    model, tokenizer = trainer.model, spec.tokenizer
                    save_finished_model(self.run, self.state, model, tokenizer, ranks, console)
                    console.say(f"Finished. The model is in {display_path(self.run.model)}.")
                    return self._result("finished", step)
        console.say(
            f"Stopped after step {step:,} of {spec.steps:,}. The same command goes on from there."
        )
        return self._result("stopped", step)

    def _claim_run(self, heartbeat: Heartbeat, stack: ExitStack) -> None:
        self.run.create(self.state)
        stack.enter_context(heartbeat)
        self.run.remove_temporary_files()

    def _resume(self) -> _Resumed:
        """Build the trainer as the run left it, and update `state`. Nothing is written."""
        state, spec, console = self.state, self.spec, self.console
        saved = state.execution if state.has_saved else None
        trainer, memory = build_trainer(spec, saved, self.settings, console)
        state.recipe = spec.recipe
        state.corpus = spec.corpora.info(spec.tokenizer)
        checkpoints = Checkpoints(self.run, state, self.ranks, console)
        restored = checkpoints.restore(partial(restore_state, trainer), spec.steps)
        if not restored.step:
            self._init_weights(trainer.model)
        state.steps = spec.steps
        state.parameters = count_parameters(trainer.model)
        state.execution = trainer.micro_batcher.execution
        self.ranks.on_rank0(lambda: estimate.announce(self.run, spec, trainer, console))
        if restored.step:
            console.say(f"Going on from the checkpoint of step {restored.step:,}.")
        return _Resumed(trainer, memory, checkpoints, restored)

    def _init_weights(self, model: Any) -> None:
        """Draw fresh weights, and then overwrite those that --init has."""
        recipe, strategy = self.spec.recipe, self.spec.strategy
        step = None
        with self.ranks.independently():
            strategy.init_weights(model, recipe.seed)
            if recipe.init:
                source = open_to_train(recipe.init)
                trained, step, missing = source.load(
                    self.console, keep_dtype=strategy.shards_weights
                )
                if missing or not trained.get_output_embeddings():
                    self.console.warn(
                        f"{source.described} has no language-model head, so that starts from "
                        "fresh weights."
                    )
                copy_weights(trained, model, edit_in_full)
        # A run that is still training may save between one rank's look and another's.
        self.ranks.require_same({"the step of --init": step})

    def _write_run_files(self) -> None:
        """Write the tokenizer and the state, and pin the corpora so that `prune` keeps them."""
        path = str(self.run.path)
        self.spec.tokenizer.save(self.run.tokenizer)
        self.run.write_state(self.state)
        for corpus in self.spec.corpora.members:
            corpus.folder.pin(digest(path), Pin(path, corpus.fingerprint))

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
        result |= msgspec.structs.asdict(state.execution)
    last = last_lines(read_metrics(run))
    for name in ("loss", "val_loss", *filter(is_extra, last)):
        result.setdefault(name, last[name][name] if name in last else None)
    return result | {"model": str(run.model) if status == "finished" else None}
