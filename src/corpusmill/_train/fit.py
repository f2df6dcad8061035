"""The driver of every run: pick it up where it stands, and take it as far as time allows.

`train`, `pretrain` and `finetune` each open a `Call`, decide on a `Job`, and hand both to `fit`.
"""

import math
import signal
from abc import ABC, abstractmethod
from collections.abc import Generator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from corpusmill._device import accelerators
from corpusmill._model.families import Batch
from corpusmill._model.lora import count_in_adapters
from corpusmill._parallel.shards import count_parameters
from corpusmill._parallel.strategy import Strategy
from corpusmill._run import inventory
from corpusmill._run.checkpoints import Checkpoints, Restored
from corpusmill._run.folder import CorpusInfo
from corpusmill._run.recipe import Recipe
from corpusmill._run.schedules import Scheduler
from corpusmill._run.slimming import tell_of_large_checkpoints
from corpusmill._run.status import Ending
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train import estimate
from corpusmill._train.autotune.workload import TrialBudget
from corpusmill._train.call import Call
from corpusmill._train.callbacks import (
    Callback,
    KeepToBudget,
    OverflowCount,
    UserCallback,
    UserFunction,
)
from corpusmill._train.dashboards import dashboards_for
from corpusmill._train.evaluators import Validator
from corpusmill._train.loop import TrainingLoop
from corpusmill._train.resolving import trainer_for
from corpusmill._train.starts import starter_of
from corpusmill._train.step import Fp16OverflowError, Trainer
from corpusmill._train.training_state import restore_state


class Job(ABC):
    """What one kind of run brings to the driver. All ranks call its methods, unless they say."""

    recipe: Recipe
    tokenizer: Tokenizer
    strategy: Strategy
    asked_steps: int  # Once the run has been picked up, its length is `RunState.steps` alone.
    useful_steps: int | None = None  # A budget ends here, even if there is time left.

    @abstractmethod
    def corpus_info(self) -> CorpusInfo: ...

    def prepare(self, trainer: Trainer) -> None:  # noqa: B027
        """Do what must come before any checkpoint is restored."""

    @abstractmethod
    def start(self, trainer: Trainer) -> None:
        """Set the weights for step 1."""

    @abstractmethod
    def announce(self, trainer: Trainer) -> None:
        """Say what is about to be trained. This is for rank 0."""

    @abstractmethod
    def store(self) -> None:
        """Write what the run needs beside its state and its tokenizer. This is for rank 0."""

    @abstractmethod
    def batches(self, after: int, last: int) -> Generator[Batch, None, None]: ...

    @abstractmethod
    def validator(self) -> Validator: ...

    def callbacks(
        self, trainer: Trainer, validator: Validator, checkpoints: Checkpoints
    ) -> list[Callback]:
        return []

    def is_pausing(self) -> bool:
        """Tell whether the loop has stopped only for something that this call will see to."""
        return False

    @abstractmethod
    def deliver(self, trainer: Trainer, best_step: int) -> None:
        """Write the finished model. `best_step` is 0 if no step has competed."""


class Resumed(NamedTuple):
    """A trainer that is ready for its next step, and the bytes that it needs on a device."""

    trainer: Trainer
    memory: int
    checkpoints: Checkpoints
    restored: Restored


def fit(call: Call, job: Job, user_function: UserFunction | None = None) -> int:
    """Train, and return the step that was reached. At the last one, deliver the model."""
    call.refuse_unasked_cpu()
    call.ranks.on_rank0(call.claim)
    try:
        return _fit(call, job, user_function)
    except Fp16OverflowError as error:
        if call.settings.precision != "auto" or call.ranks.world_size > 1:
            raise
        call.console.warn(f"{error.cause}, so the run goes on in fp32, which is slower.")
    # Only now that the error has gone is the first trainer's memory free.
    call.settings = replace(call.settings, precision="fp32")
    return _fit(call, job, user_function)


def _fit(call: Call, job: Job, user_function: UserFunction | None) -> int:
    run, state, ranks, console = call.run, call.state, call.ranks, call.console
    trainer, _, checkpoints, restored = resume(call, job)
    each = estimate.checkpoint_bytes(trainer.model, job.recipe)
    checkpoints.room = ranks.on_rank0(
        lambda: estimate.room_for_checkpoints(run, trainer.model, each, console)
    )
    call.clock.expect_save(each / (ranks.world_size if job.strategy.shards_weights else 1))
    ranks.on_rank0(call.note_command)
    ranks.on_rank0(lambda: write_run_files(call, job))
    _warn_if_folder_is_not_shared(call)

    validator = job.validator()
    callbacks = [OverflowCount(call), *job.callbacks(trainer, validator, checkpoints)]
    if call.ledger:
        callbacks.append(KeepToBudget(call, call.ledger, checkpoints, job.useful_steps))
    if ranks.is_rank0:
        callbacks += dashboards_for(run, state, call.settings)
        callbacks += [UserCallback(call, user_function)] if user_function else []

    loop = TrainingLoop(call, trainer, checkpoints, validator, callbacks)
    with call.clock.catch_signals(has_launcher=call.settings.parallel is not None):
        step = loop.run(job.batches, restored)
        if step == state.steps:
            job.deliver(trainer, validator.best_step())
            ranks.on_rank0(lambda: tell_of_large_checkpoints(run, console))
    if step == state.steps:
        call.release()
        return step
    call.stopped_by = max(ranks.all_gather(call.clock.signal or 0))
    if not job.is_pausing():
        ending = _why_stopped(call, step)
        call.release(ending)
        console.say(ending.message)
    return step


def _why_stopped(call: Call, step: int) -> Ending:
    is_late = call.ranks.any(call.clock.has_run_out) and not call.stopped_by
    why = "at its --time-limit" if is_late else "as its callback asked"
    if call.stopped_by:
        why = "by Ctrl-C" if call.stopped_by == signal.SIGINT else "by SIGTERM"
    where = f"after step {step:,} of {call.state.steps:,}" if step else "before its first step"
    message = f"Stopped {where}, {why}. The same command goes on from there."
    return Ending("time-limit" if is_late else "stopped", message)


def resume(call: Call, job: Job) -> Resumed:
    """Build the trainer as the run left it, and bring the state up to date, but only in memory."""
    state, ranks, console, settings = call.state, call.ranks, call.console, call.settings
    state.adopt(job.recipe)
    state.corpus, state.budget = job.corpus_info(), call.ledger.budget if call.ledger else None
    checkpoints = Checkpoints(call.run, state, ranks, console)

    saved = state.execution if state.has_saved else None
    done = max(ranks.on_rank0(call.run.committed_steps), default=0)
    seconds = min(settings.time_limit or math.inf, settings.budget or math.inf)
    trials = TrialBudget(job.asked_steps, done, seconds)
    trainer, memory, _ = trainer_for(job.recipe, job.strategy, settings, trials, console, saved)
    if accelerators.is_emulated(trainer.device):
        console.warn("XLA runs on the CPU here. For a TPU, install libtpu and set PJRT_DEVICE=TPU.")
    state.parameters = count_parameters(trainer.model) - count_in_adapters(trainer.model)
    starter_of(job.recipe).check_model(trainer.model, state)
    job.prepare(trainer)

    asked = state.scheduler
    if asked.steps != job.asked_steps or not state.has_saved:
        asked = Scheduler(asked.schedule, job.asked_steps)
    restored = checkpoints.restore(partial(restore_state, trainer), asked)
    reached = restored.scheduler
    state.scheduler = reached.finishing(restored.step) if settings.finish else reached
    if not restored.step:
        job.start(trainer)
    state.execution = trainer.micro_batcher.execution

    ranks.on_rank0(lambda: job.announce(trainer))
    if restored.step:
        console.say(f"Going on from the checkpoint of step {restored.step:,}.")
    return Resumed(trainer, memory, checkpoints, restored)


def write_run_files(call: Call, job: Job) -> None:
    job.tokenizer.save(call.run.tokenizer)
    job.store()
    inventory.remember(call.run)
    call.run.write_state(call.state)


def _warn_if_folder_is_not_shared(call: Call) -> None:
    sees_run = call.ranks.all_gather(call.run.state_file.exists())
    if not all(sees_run):
        call.console.warn(
            f"rank {sees_run.index(False)} does not see the files of {call.run}. Saving works, but "
            "to go on after a stop, every machine needs the checkpoints' files of all of them."
        )
