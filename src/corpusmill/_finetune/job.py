"""What every run of `finetune` does on the driver, whatever its task."""

import shutil
from abc import abstractmethod
from typing import Any

import torch

from corpusmill._model.building import fresh_model
from corpusmill._model.configs import config_from_dict
from corpusmill._model.heads import rescale_output
from corpusmill._parallel.strategy import Strategy
from corpusmill._read.sources import absolute, names_of, storable
from corpusmill._run.folder import CorpusInfo
from corpusmill._run.pretrained import RunModel
from corpusmill._run.recipe import Recipe, Regress, Task
from corpusmill._run.saved_model import save_finished_model
from corpusmill._tasks.files import Cleaned
from corpusmill._tasks.judging import Known
from corpusmill._tasks.scorecard import Scorecard
from corpusmill._tokenize.tokenizer import Tokenizer
from corpusmill._train.call import Call
from corpusmill._train.fit import Job
from corpusmill._train.starts import NewHeadStarter
from corpusmill._train.step import Trainer
from corpusmill._train.training_state import restore_best


class TuningJob(Job):
    """A trained model, for some epochs over the examples."""

    useful_steps: int

    def __init__(
        self,
        call: Call,
        recipe: Recipe,
        tokenizer: Tokenizer,
        cleaned: Cleaned,
        known: Known,
        steps_per_epoch: int,
        tokens: int,
    ) -> None:
        assert isinstance(recipe.objective, Task)
        self.call, self.recipe, self.task, self.tokenizer = (
            call,
            recipe,
            recipe.objective,
            tokenizer,
        )
        self.cleaned, self.known, self._tokens = cleaned, known, tokens
        self.strategy = Strategy(call.ranks)
        self.steps_per_epoch = steps_per_epoch
        self.useful_steps = self.task.epochs * steps_per_epoch
        # A budget may have moved the end.
        self.asked_steps = call.state.steps if call.state.has_saved else self.useful_steps

    def corpus_info(self) -> CorpusInfo:
        name = self.cleaned.files.data.name
        return CorpusInfo(
            path=storable(absolute(name)),
            documents=len(self.known.train),
            tokens=self._tokens,
            tokenizer=self.tokenizer.info,
            sources=[storable(names_of([name])[0])],
        )

    def start(self, trainer: Trainer) -> None:
        NewHeadStarter(self.recipe).load_body(trainer.model, self.call.console)

    def store(self) -> None:
        self.cleaned.save(self.call.run)
        self.known.save(self.call.run)

    def step_to_deliver(self, best_step: int) -> int:
        return best_step or self.call.state.steps

    def deliver(self, trainer: Trainer, best_step: int) -> None:
        """Write the best model. No checkpoint is of use after that, and they are large."""
        call = self.call
        run, state, ranks, console = call.run, call.state, call.ranks, call.console
        model = fresh_model(config_from_dict(self.recipe.model.config), 0, self.task.head)
        if step := self.step_to_deliver(best_step):
            step = restore_best(model, run, step, state.steps, ranks, console)
        else:
            NewHeadStarter(self.recipe).load_body(model, console)
        if isinstance(self.task, Regress):
            rescale_output(model, self.task.scale, self.task.mean)
        save_finished_model(run, state, model, self.tokenizer, ranks, console, step)
        shutil.rmtree(run.checkpoints, ignore_errors=True)

    @abstractmethod
    def score(self, source: RunModel, device: torch.device) -> tuple[Scorecard, int]:
        """Score the finished model, and return the step that it is of."""

    @abstractmethod
    def outcome(self, card: Scorecard, step: int) -> tuple[dict[str, Any], str]:
        """Return what `--json` adds to the scores, and the last sentence for people."""
