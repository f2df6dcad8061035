"""The job of `train` and `pretrain`: a language model on corpora, and which model it delivers."""

import math
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from corpusmill._base.console import Console
from corpusmill._base.files import display_path
from corpusmill._base.units import plural
from corpusmill._inspect.summary import padding_warning
from corpusmill._model.families import Batch
from corpusmill._model.lora import has_adapters
from corpusmill._parallel.shards import count_parameters
from corpusmill._parallel.strategy import Strategy
from corpusmill._run.card_files import refresh_card
from corpusmill._run.checkpoint_files import stored_shards
from corpusmill._run.checkpoints import Checkpoints
from corpusmill._run.data import RunData
from corpusmill._run.folder import CorpusInfo
from corpusmill._run.metrics import INITIAL, Line, read_metrics
from corpusmill._run.recipe import Fresh, ValidationSpec, public_name
from corpusmill._run.saved_model import save_finished_model
from corpusmill._store.manifest import describe_sample
from corpusmill._train import answering, sheets
from corpusmill._train.budget import SizePlan
from corpusmill._train.call import Call
from corpusmill._train.callbacks import Callback
from corpusmill._train.diagnosis import Diagnosis, warn_of_many_passes
from corpusmill._train.estimate import count_trained
from corpusmill._train.evaluators import EVALUATORS, Validator
from corpusmill._train.fit import Job
from corpusmill._train.objectives import CORPUS_LOSSES
from corpusmill._train.sampling import Sampler, can_sample
from corpusmill._train.shortage import StopForText
from corpusmill._train.spikes import SpikeScorer
from corpusmill._train.starts import starter_of
from corpusmill._train.step import Trainer
from corpusmill._train.training_state import restore_best

_LEAST_STEPS_BETWEEN_MEASUREMENTS = 20
_TRANSFER_HINT = (
    "This run starts from scratch. --transfer MODEL is usually far better: see docs/choosing.md."
)


@dataclass
class CorpusJob(Job):
    call: Call
    data: RunData
    strategy: Strategy
    asked_steps: int
    eval_every: int | None  # This is --eval-every, if it was given.
    plan: SizePlan | None = None  # It is shown before training.
    share: float = 1.0  # The corpus has this share of an input, of which the caller can add more.

    def __post_init__(self) -> None:
        self.recipe, self.tokenizer = self.data.recipe, self.data.tokenizer
        self.useful_steps = useful_steps_of(self.data, self.share)
        self.stop_for_text = StopForText(self.call, self.data)
        self._best_weights: _BestWeights | None = None

    @cached_property
    def _answers(self) -> answering.AnswersAsWritten | None:
        sheet = self.recipe.validation.sheet
        return answering.AnswersAsWritten(self.data, sheet) if sheet else None

    @property
    def _ends_when_learnt(self) -> bool:
        """A length that this call or an earlier one has given is kept to."""
        most = sheets.most_steps(self.recipe, len(self.data.loader.rows))
        is_open = self.call.state.steps == most and not self.call.settings.length
        can_count = self.strategy.name != "tensor"
        return self.recipe.learns_answers and is_open and can_count

    def corpus_info(self) -> CorpusInfo:
        return self.data.corpora.info(self.tokenizer, self.recipe)

    def prepare(self, trainer: Trainer) -> None:
        loss = trainer.objective
        assert isinstance(loss, CORPUS_LOSSES[self.recipe.objective.name])
        if not self.call.settings.dry_run:
            loss.prepare(self.call, trainer, self.data, self.asked_steps)

    def start(self, trainer: Trainer) -> None:
        starter_of(self.recipe).start(trainer, self.data, self.call.console)

    def announce(self, trainer: Trainer) -> None:
        if self.plan:
            self.call.console.say(self.plan.describe(round(self.data.corpora.tokens / self.share)))
        _announce(
            self.data, self.call.state.steps, self._ends_when_learnt, trainer, self.call.console
        )
        if self.share == 1:  # Otherwise the run takes more text before it makes many passes.
            warn_of_many_passes(self.data, self.call.state.steps, self.call.console)
        assert self.call.state.corpus
        for sample in self.call.state.corpus.samples:
            self.call.console.say(f"The text is {describe_sample(sample.share, sample.unsampled)}.")
        self.call.console.say(_describe_aim(self.data, self._ends_when_learnt))
        if isinstance(self.recipe.start, Fresh) and not self.call.state.has_saved:
            self.call.console.say(_TRANSFER_HINT)

    def store(self) -> None:
        """Pin the corpora, so that `prune` keeps them."""
        for corpus in self.data.corpora.versions:
            corpus.pin(str(self.call.run.path))

    def batches(self, after: int, last: int) -> Generator[Batch, None, None]:
        return self.data.loader.batches(after, last)

    def validator(self) -> Validator:
        recipe, validation = self.recipe, self.recipe.validation
        # A small corpus is measured more often, or its best model would go by unseen.
        one_pass = len(self.data.loader.rows) // recipe.data.batch_size
        often = validation.every or max(_LEAST_STEPS_BETWEEN_MEASUREMENTS, one_pass)
        evaluators = [evaluator(self.data) for evaluator in EVALUATORS.values()]
        every = min(self.call.settings.eval_every, often)
        if self._answers:
            evaluators.append(self._answers)
            every = answering.steps_between_counts(one_pass)
        return Validator(
            evaluators=evaluators,
            every=self.eval_every or every,
            best_by=None if validation.best_margin is None else "val_loss",
            lower_is_better=True,
            # Each best model costs a save, and fresh weights cannot overfit before some text comes
            # round again, as a large corpus never does.
            best_from=1 if recipe.start.init else min(self.data.steps_of_passes(1)),
        )

    def callbacks(
        self, trainer: Trainer, validator: Validator, checkpoints: Checkpoints
    ) -> list[Callback]:
        call = self.call
        callbacks: list[Callback] = [Diagnosis(self.data, trainer, validator, call.console)]
        callbacks.append(SpikeScorer(call, trainer))
        if call.ranks.is_rank0 and can_sample(trainer):
            callbacks.append(Sampler(call.run, self.data, trainer, call.console))
        if self._answers and self._ends_when_learnt:
            one_pass = math.ceil(len(self.data.loader.rows) / self.data.recipe.data.batch_size)
            reach = self._answers.within_reach
            callbacks.append(answering.EndWhenLearnt(call, checkpoints, reach, one_pass))
        if call.ledger and self.share < 1:
            callbacks.append(self.stop_for_text)
        # A further machine may have its own disk, even if it began with a copy of the folder.
        if call.ranks.spans_machines():
            self._best_weights = _BestWeights(trainer, validator)
            callbacks.append(self._best_weights)
        return callbacks

    def is_pausing(self) -> bool:
        call = self.call
        if not self.stop_for_text.shortage or call.stopped_by:
            return False
        return not call.ranks.any(call.clock.is_time_up())

    def deliver(self, trainer: Trainer, best_step: int) -> None:
        call, model = self.call, trainer.model
        run, state, console, ranks = call.run, call.state, call.console, call.ranks
        step = ranks.on_rank0(
            lambda: step_to_deliver(self.recipe.validation, read_metrics(run), best_step)
        )
        if step == 0 and not starter_of(self.recipe).start_again(trainer, self.data, console):
            step = best_step
        if step and self._best_weights and self._best_weights.copies:
            self._best_weights.restore()
        elif step and step != state.steps:
            step = restore_best(model, run, step, state.steps, ranks, console)
        save_finished_model(run, state, model, self.tokenizer, ranks, console, step)
        ranks.on_rank0(lambda: refresh_card(run, state, console))
        if step == 0:
            self.say_that_it_failed()
            return
        which = f" of step {step:,}, with the lowest validation loss," if step else ""
        console.say(f"Finished. The model{which} is in {display_path(run.model)}.")
        if words := self.last_words():
            console.say(words)

    def last_words(self) -> str | None:
        """Say how many answers the model knows, or why its run has left some of its budget."""
        run, steps = self.call.run, self.call.state.steps
        if answers := self._answers:
            passes = steps * self.recipe.data.batch_size / len(self.data.loader.rows)
            return self.call.ranks.on_rank0(lambda: answers.verdict(read_metrics(run), passes))
        if not self.call.ledger or steps < (self.useful_steps or math.inf):
            return None
        return (
            f"The run ends after {self.recipe.data.useful_passes} passes over its text, whatever "
            "is left of its --budget: more would gain little, and then teach the text by heart. "
            "More text would put the time to use. --epochs in place of --budget sets no limit."
        )

    def say_that_it_failed(self) -> None:
        """Say that the run has delivered the model that it began with, and what to try."""
        run, recipe = self.call.run, self.recipe
        assert recipe.start.init
        losses = self.call.ranks.on_rank0(lambda: _losses(read_metrics(run)), dict[int, float])
        first, last = losses.pop(0), run.checkpoint(max(losses))
        kept = f" The trained weights are in {display_path(last)}." * last.exists()
        self.call.console.warn(
            f"training made {public_name(recipe.start.init)} worse: its validation loss of "
            f"{first:.3f} became {min(losses.values()):.3f} at best. So {display_path(run.model)} "
            f"has the weights that the run began with. Try --lr {recipe.schedule.lr / 5:.2g} with "
            f"another --out, or more text.{kept}"
        )


class _BestWeights(Callback):
    """Copies this rank's weights at each best step, since it may not see a whole checkpoint."""

    def __init__(self, trainer: Trainer, validator: Validator) -> None:
        self._model, self._validator = trainer.model, validator
        self.copies: dict[str, Tensor] = {}

    def after_step(self, line: Line) -> None:
        if line["step"] == self._validator.best_step():
            for name, shard in stored_shards(self._model):
                self.copies[name] = shard.local.to("cpu", copy=True)

    def restore(self) -> None:
        for name, shard in stored_shards(self._model):
            shard.local.copy_(self.copies[name])


def useful_steps_of(data: RunData, share: float) -> int | None:
    """Return the steps that all of the input is good for, if the data has only `share` of it."""
    return data.useful_steps and int(data.useful_steps / share)


def step_to_deliver(
    validation: ValidationSpec, lines: Iterable[Line], best_step: int
) -> int | None:
    """Return the step whose model is delivered, or None for the last. 0 stands for --init.

    `best_step` has the lowest validation loss among the candidates, and is 0 without any.
    """
    if not best_step:
        return None
    losses = _losses(lines)
    if validation.start_competes and losses.get(0, math.inf) < losses[best_step]:
        return 0
    if not validation.best_margin:  # Then any gain counts.
        return best_step
    # The last model has had the whole decay, so one that is only just better has been lucky.
    has_overfitted = losses[max(losses)] > (1 + validation.best_margin) * losses[best_step]
    return best_step if has_overfitted else None


def _losses(lines: Iterable[Line]) -> dict[int, float]:
    """Map each step that was measured to its validation loss."""
    losses = {}
    for line in lines:
        for step, name in ((0, f"{INITIAL}val_loss"), (line["step"], "val_loss")):
            if line.get(name) is not None:
                losses[step] = line[name]
    return losses


def _announce(
    data: RunData, steps: int, ends_early: bool, trainer: Trainer, console: Console
) -> None:
    """Say what is about to be trained, and warn of lost text and of much padding."""
    recipe, mixture = data.recipe, data.loader.rows
    trained_rows = steps * recipe.data.batch_size
    documents = sum(map(len, data.corpora.versions))
    execution = trainer.micro_batcher.execution
    parameters = count_parameters(trainer.model)
    rows_of_step = plural(recipe.data.batch_size, "row")
    console.say(
        f"{recipe.model.name}: {parameters:,} parameters, {execution.describe()}.\n"
        f"{'At most ' * ends_early}{plural(steps, 'step')} of {rows_of_step} of "
        f"{recipe.data.seq_len:,} tokens: "
        f"{trained_rows / len(mixture):.3g} passes over the text, whose "
        f"{plural(documents, 'document')} fill {plural(len(mixture), 'such row')}."
    )
    if has_adapters(trainer.model):
        console.say(f"With --lora, {count_trained(trainer.model):,} of the parameters are trained.")
    if steps + recipe.schedule.earlier_steps < recipe.schedule.warmup_steps:
        console.say(
            f"The run ends within its warm-up of {recipe.schedule.warmup_steps:,} steps, so it "
            "misses its learning rate. If this is no test, train for longer or lower "
            "--warmup-steps."
        )
    for rows, rate in zip(mixture.parts, mixture.rates, strict=True):
        folder, account = rows.documents.folder, rows.source.plan.account
        if data.corpora.members[1:]:
            epochs = trained_rows * float(rate) / len(rows)
            console.say(f"  {folder}: {float(rate):.1%} of the rows, {epochs:.3g} passes over it.")
        if lost := account.losses():
            tell = console.warn if account.is_heavy_loss() else console.say
            tell(f"in {folder}, {lost}. `corpusmill show` tells more.")
        can_pack = recipe.data.attention.keeps_documents_apart
        if not recipe.data.unpadded_length and (padding := padding_warning(rows, can_pack)):
            console.warn(f"in {folder}, {padding}")


def _describe_aim(data: RunData, ends_when_learnt: bool) -> str:
    """Say how many documents are held out, and whether examples are learnt as a sheet."""
    recipe, documents = data.recipe, sum(map(len, data.corpora.versions))
    if recipe.learns_answers:
        end = " The run ends as soon as the model knows them." * ends_when_learnt
        return (
            f"This is a sheet of questions, so its answers are learnt as written: 0 of "
            f"{plural(documents, 'record')} held out, and the last model is kept.{end} To learn "
            "only their style, give a new run --validation-fraction 0.1."
        )
    trained = sum(rows.source.plan.account.documents for rows in data.loader.rows.parts)
    text = f"{documents - trained:,} of {plural(documents, 'document')} held out for validation"
    if data.loader.validation_batch is not None:
        text += ", and never trained on."
    else:
        text += ", so no validation loss is measured."
        if recipe.validation.fraction:
            text += " To hold some out, give a new run a higher --validation-fraction, such as 0.1."
    may_be_sheet = recipe.name == "tuned" and recipe.objective.name == "causal"
    if may_be_sheet and sheets.has_prompts(data.corpora):
        why = sheets.why_no_sheet(data.corpora)
        text += (
            f" The examples are learnt as a style{f', since {why}' if why else ''}. To learn their "
            "answers as written, give a new run --validation-fraction 0 --epochs 20."
        )
    return text
