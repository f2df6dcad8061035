"""One call of `finetune`: train on from where the run stands, keep the best epoch, and score it."""

import shutil
import signal
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from corpusmill._base.console import Console, printable
from corpusmill._base.errors import CorpusmillError, explain_os_errors
from corpusmill._base.files import display_path
from corpusmill._base.hashing import digest
from corpusmill._device.devices import (
    choose_eager_device,
    refuse_unasked_cpu,
    reusing_memory,
)
from corpusmill._finetune import report
from corpusmill._finetune.predicting import HeldOutScores
from corpusmill._finetune.report import Report
from corpusmill._finetune.settings import FinetuneOptions
from corpusmill._finetune.spec import TaskSpec, resolve_spec
from corpusmill._model.building import fresh_model, silence_transformers
from corpusmill._model.configs import config_from_dict
from corpusmill._parallel.shards import count_parameters
from corpusmill._read.sources import absolute, names_of, storable
from corpusmill._run.card_files import refresh_card
from corpusmill._run.checkpoints import Checkpoints
from corpusmill._run.folder import CorpusInfo, Run, RunState
from corpusmill._run.model_folders import is_weights, is_whole
from corpusmill._run.pretrained import open_pretrained, open_run
from corpusmill._run.results import Result, keep_result
from corpusmill._run.saved_model import has_finished_model, save_finished_model
from corpusmill._run.settings import CallSettings
from corpusmill._train import estimate
from corpusmill._train.loop import Evaluation, TrainingLoop
from corpusmill._train.step import Trainer
from corpusmill._train.stopping import Clock
from corpusmill._train.training_state import restore_best, restore_state


def finetune(
    model: str, file: str, options: FinetuneOptions, console: Console, began: float
) -> tuple[dict[str, Any], str]:
    """Return what `--json` prints, and the same for people. The time limit counts from `began`."""
    settings = options.call
    run, clock = Run(settings.out), Clock(settings, began)
    device = choose_eager_device(settings.device, "finetune")
    with explain_os_errors(run), silence_transformers(), torch.random.fork_rng(devices=[]):
        state = run.read_state_or_new()
        spec = resolve_spec(model, file, run, state, options, console)
        if has_finished_model(run, state):
            console.say(f"{run} is finished, so its model is only scored.")
            step = spec.steps
        else:
            refuse_unasked_cpu(settings.device, state.device)
            step = _Call(run, state, spec, settings, clock, console).train()
        result = {"run": str(run.path), "task": spec.recipe.objective, "step": step}
        result |= {"steps": spec.steps, "epochs": spec.task.epochs}
        if step == spec.steps:
            scores, text = _score(run, spec, device, console)
            return result | {"status": "finished", "model": str(run.model)} | scores, text
    console.say(
        f"Stopped after step {step:,} of {spec.steps:,}. The same command goes on from there."
    )
    if clock.signal:
        signal.raise_signal(clock.signal)  # Now that the run is safe, end as was asked.
    return result | {"status": "stopped"} | dict.fromkeys(("model", "accuracy", "f1", "floor")), ""


def _score(
    run: Run, spec: TaskSpec, device: torch.device, console: Console
) -> tuple[dict[str, Any], str]:
    """Score the folder that was saved, which is what users will load."""
    source = open_run(str(run.path))
    model, step, _ = source.load(console)
    assert step
    found = Report.measure(model.to(device), spec)
    name, caveats = names_of([found.data])[0], list(found.caveats())
    result = Result(name, found.amount, step, spec.steps, found.figures(), caveats)
    keep_result(run, result, digest(found.examples))
    refresh_card(run, source.state)
    epoch = step // spec.loader.steps_per_epoch
    where = f"The model of epoch {epoch} of {spec.task.epochs} is in {display_path(run.model)}."
    return found.as_json() | {"best_epoch": epoch}, f"{found.text()}\n{printable(where)}"


def _refuse_to_replace_edits(run: Run, state: RunState) -> None:
    """Where the weights are whole, a file that does not parse is most likely a user's slip."""
    assert state.finished
    names = state.finished.files
    broken = [n for n in names if (run.model / n).is_file() and not is_whole(run.model, [n])]
    if broken and is_whole(run.model, filter(is_weights, names)):
        raise CorpusmillError(
            f"{display_path(run.model / broken[0])} is not valid JSON. Mend it; or to train the "
            "model again, delete it and run the same command."
        )


@dataclass
class _Call:
    """The training of one call."""

    run: Run
    state: RunState
    spec: TaskSpec
    settings: CallSettings
    clock: Clock
    console: Console

    def train(self) -> int:
        """Train as far as time allows, and return the step. At the last, write the model."""
        run, state, spec, console = self.run, self.state, self.spec, self.console
        if state.finished and not any(run.checkpoints.glob("step-*")):
            _refuse_to_replace_edits(run, state)
            console.say(f"The model in {run} is damaged, so it is trained again.")
            state.has_saved, state.finished = False, None
        run.create(state)
        with run.heartbeat(console) as heartbeat, reusing_memory(self.settings.device):
            run.remove_temporary_files()
            saved = state.execution if state.has_saved else None
            trainer = spec.build_trainer(saved, self.settings, console).trainer
            self._fill_in_state(trainer)
            checkpoints = Checkpoints(run, state, spec.strategy.ranks, console)
            restored = checkpoints.restore(partial(restore_state, trainer))
            report.announce(spec, trainer, console)
            checkpoints.room = estimate.room_for_checkpoints(
                run, trainer.model, spec.recipe, console
            )
            if restored.step:
                console.say(f"Going on from the checkpoint of step {restored.step:,}.")
            else:
                self._load_body(trainer.model)
            spec.tokenizer.save(run.tokenizer)
            spec.cleaned.save(run)
            run.write_state(state)
            self.clock.expect_save(estimate.checkpoint_bytes(trainer.model, spec.recipe))

            held_out = HeldOutScores(spec)
            evaluation = Evaluation([held_out], spec.loader.steps_per_epoch, held_out.best_by)
            loop = TrainingLoop(
                trainer, state, evaluation, checkpoints, self.clock, heartbeat, console
            )
            with self.clock.catch_signals(has_launcher=False):
                step = loop.run(spec.loader.batches, restored, self.settings)
                if step == spec.steps:
                    self._finish(loop.best_step or step)
        return step

    def _fill_in_state(self, trainer: Trainer) -> None:
        state, spec = self.state, self.spec
        tokens = sum(len(row.ids) for row in spec.loader.rows)
        path = storable(absolute(spec.files.data.name))
        state.recipe, state.steps = spec.recipe, spec.steps
        state.corpus = CorpusInfo(path, len(spec.train), tokens, spec.tokenizer.info)
        state.corpus.sources = [storable(names_of([spec.files.data.name])[0])]
        state.parameters = count_parameters(trainer.model)
        state.execution = trainer.micro_batcher.execution

    def _load_body(self, model: Any) -> None:
        """Take over all the pretrained weights below the head. A pooler may have none to take."""
        assert self.spec.recipe.init
        trained, _, _ = open_pretrained(self.spec.recipe.init).load(self.console, "none")
        model.base_model.load_state_dict(trained.base_model.state_dict(), strict=False)

    def _finish(self, best_step: int) -> None:
        """Write the best epoch's model. No checkpoint is of use after that, and they are large."""
        run, spec = self.run, self.spec
        model = fresh_model(config_from_dict(spec.recipe.config), 0, spec.recipe.head)
        ranks = spec.strategy.ranks
        best_step = restore_best(model, run, best_step, spec.steps, ranks, self.console)
        save_finished_model(run, self.state, model, spec.tokenizer, ranks, self.console, best_step)
        shutil.rmtree(run.checkpoints, ignore_errors=True)
