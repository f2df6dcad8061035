"""Planning for --budget: the size and the length that suit the time, as measured on this device.

The plan need not be exact. `KeepToBudget` moves the last step as the run goes on.
"""

import gc
import math
from typing import Any, NamedTuple

import torch

from corpusmill._base.console import Console, SilentConsole
from corpusmill._base.errors import CorpusmillError
from corpusmill._base.text_tables import aligned
from corpusmill._base.units import format_count, format_duration
from corpusmill._device.devices import (
    SpoiltDeviceError,
    choose_device,
    likely_precision,
    matrix_rate,
)
from corpusmill._model.configs import config_from_dict, depth_and_width
from corpusmill._model.families import FAMILIES
from corpusmill._model.sizes import LADDER, Size
from corpusmill._parallel.ranks import Ranks
from corpusmill._parallel.shards import count_parameters
from corpusmill._run.corpora import Corpora
from corpusmill._run.folder import Run, RunState
from corpusmill._run.ledger import BudgetSpentError, TimeLedger
from corpusmill._run.metrics import read_metrics, seconds_trained
from corpusmill._run.recipe import Transfer
from corpusmill._train import transferring
from corpusmill._train.autotune.build import time_a_step
from corpusmill._train.autotune.workload import TrialBudget
from corpusmill._train.defaults import Sizing
from corpusmill._train.passes import useful_passes
from corpusmill._train.resolving import fresh_recipe, strategy_for, trainer_for
from corpusmill._train.settings import TrainOptions

# A given time buys the lowest loss at about this many tokens for each weight of the layers
# (Hoffmann et al., 2022).
_TOKENS_PER_WEIGHT = 20
# Where the text runs out first, a larger model still gains, up to so many weights for each token.
# Beyond that, it gained only 1%.
_MOST_WEIGHTS_PER_TOKEN = 2
_TRAINING_SHARE = 0.93  # The rest of the time goes on measuring and saving.
_TIMED_SHARE, _MOST_TIMED_SECONDS = 0.0005, 2  # Each size is timed for this share of the budget.
_SECONDS_FOR_TRIALS = 1800
# Under --transfer, the first of these depths is taken that gets through enough tokens. Below half
# too much is lost, so only a lack of memory leads there.
_SHARES_OF_DEPTH = (1, 3 / 4, 1 / 2, 1 / 4)
# Layers that keep their tokens need little training, and lose more by a cut than any brings back.
_TOKENS_TO_ADAPT, _TOKENS_FOR_NEW_VOCABULARY = 100_000, 400_000
_WORTH_EXTENDING = 1.25  # A decay is taken again only for a run that is this much longer.


class Candidate(NamedTuple):
    """A model, and how far it would get in the time."""

    size: str
    parameters: int
    tokens_per_second: float
    tokens: int


class SizePlan(NamedTuple):
    """The chosen model, and those measured on either side of it."""

    chosen: Candidate
    candidates: list[Candidate]

    def describe(self, corpus_tokens: int) -> str:
        rows = [("", "Size", "Parameters", "Tokens/s", "Tokens", "Passes", "")]
        for each in self.candidates:
            figures = f"{each.parameters:,}", f"{each.tokens_per_second:,.0f}"
            amounts = format_count(each.tokens), f"{each.tokens / corpus_tokens:.3g}"
            rows.append(("", each.size, *figures, *amounts, "chosen" * (each is self.chosen)))
        return "\n".join(aligned(rows, "<<>>>><"))

    def as_json(self) -> list[dict[str, Any]]:
        return [each._asdict() | {"chosen": each is self.chosen} for each in self.candidates]


def chooses_size(options: TrainOptions) -> bool:
    given = options.recipe
    has_sizes = given.model in FAMILIES or bool(given.transfer and not given.model)
    is_open = has_sizes and not (given.size or given.init or given.branch)
    return is_open and options.call.budget is not None


def _weights(size: Size) -> int:
    return 12 * size.layers * size.width**2


def _wanted_tokens(size: Size, corpora: Corpora, options: TrainOptions) -> int:
    """Return the tokens that suit a size, or as many as the text has to give."""
    assert options.recipe.model
    objective = FAMILIES[options.recipe.model].default_objective
    passes = useful_passes(objective, 0 if options.recipe.recipe == "classic" else math.inf)
    return int(min(_TOKENS_PER_WEIGHT * _weights(size), passes * corpora.tokens_of_a_pass))


def plan_size(
    corpora: Corpora, options: TrainOptions, seconds: float, ranks: Ranks, console: Console
) -> SizePlan:
    """Find the size that the time and the text suit, and its tokens. All ranks call this."""
    whole = options.call.budget or 0
    if seconds <= 0:
        raise BudgetSpentError(
            f"--budget {format_duration(whole)} was spent before the first step. Give more: what "
            "has been prepared is kept."
        )
    gone = ""
    if seconds < _TRAINING_SHARE * whole:
        gone = f", since {format_duration(whole - seconds)} have gone on starting and preparing"
    console.say(f"Measuring the device, to plan for {format_duration(seconds)}{gone}.")
    if not chooses_size(options):
        only = _measure(
            corpora, options, Sizing(options.recipe.size, corpora.tokens), seconds, ranks
        )
        return SizePlan(only, [only])
    if ranks.local_rank0_first(lambda: transferring.takes_layers(options.recipe)):
        return _plan_depth(corpora, options, seconds, ranks, console)

    measured: dict[int, Candidate] = {}  # The keys are rungs of the ladder.
    errors: dict[int, CorpusmillError] = {}

    def fit(rung: int) -> float | None:
        """Return 0 for the best size, and less if it is too large for the time or for the text."""
        if rung not in measured and rung not in errors:
            sizing = Sizing(LADDER[rung].name, _wanted_tokens(LADDER[rung], corpora, options))
            try:
                measured[rung] = _measure(corpora, options, sizing, seconds, ranks)
            except CorpusmillError as error:  # It lacks memory, or does not suit another option.
                errors[rung] = _set_aside(error)
        if rung in errors:
            return None
        size, in_time = LADDER[rung], measured[rung].tokens_per_second * _TRAINING_SHARE * seconds
        by_text = _MOST_WEIGHTS_PER_TOKEN * corpora.tokens / _weights(size)
        return math.log(min(in_time / _wanted_tokens(size, corpora, options), by_text))

    # Only the sign of a fit steers the search. Small models take about the same time for a step
    # on a GPU, so that noise can make one of them seem to fit better than the next.
    start = ranks.all_gather(LADDER.index(rough_size(options, ranks, corpora.tokens)))[0]
    for rung in range(start, len(LADDER)):
        if (fit(rung) or 0) < 0:
            break
    for lower in range(rung, -1, -1):
        if (fit(lower) or 0) > 0:
            break
    if not measured:
        raise errors[0]
    chosen = min(measured, key=lambda rung: abs(fit(rung) or 0))
    around = [rung for rung in (chosen - 1, chosen, chosen + 1) if rung in range(len(LADDER))]
    if options.call.dry_run:
        for rung in around:
            fit(rung)
    return SizePlan(measured[chosen], [measured[rung] for rung in around if rung in measured])


def _plan_depth(
    corpora: Corpora, options: TrainOptions, seconds: float, ranks: Ranks, console: Console
) -> SizePlan:
    """Keep as many of the source's layers as the memory holds and the time can train."""
    with ranks.independently():
        whole, _ = fresh_recipe(corpora, options, Sizing(None, None), ranks, SilentConsole())
    assert isinstance(whole.start, Transfer)
    depth, width = depth_and_width(config_from_dict(whole.model.config))
    useful = (whole.data.useful_passes or 1) * corpora.tokens_of_a_pass
    is_replaced = whole.start.vocabulary == "replaced"
    enough = min(_TOKENS_FOR_NEW_VOCABULARY if is_replaced else _TOKENS_TO_ADAPT, int(useful))
    # A decoder's job is to predict, and under its own tokens no cut one would catch up.
    is_best_whole = whole.objective.rows_like != "mlm" and not is_replaced
    measured, errors = [], []
    for layers in dict.fromkeys(math.ceil(share * depth) for share in _SHARES_OF_DEPTH):
        sizing = Sizing(f"{layers}x{width}", max(enough, 1))
        try:
            measured.append(_measure(corpora, options, sizing, seconds, ranks))
        except CorpusmillError as error:  # It lacks memory, or cannot have this depth.
            errors.append(_set_aside(error))
            continue
        if is_best_whole or measured[-1].tokens >= enough or layers <= math.ceil(depth / 2):
            break
    if not measured:
        raise errors[0]
    if is_replaced and measured[-1].tokens < enough:
        console.warn(
            f"{format_count(measured[-1].tokens)} tokens are too few for these layers to learn a "
            "new vocabulary. In this time a small model with only the token vectors gets much "
            "further: add --size tiny, with another --out."
        )
    return SizePlan(measured[-1], measured[::-1])


def _set_aside(error: CorpusmillError) -> CorpusmillError:
    """Keep one size's error while others are tried, but not the model that its frames hold."""
    if isinstance(error, SpoiltDeviceError):
        raise error
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)


def _measure(
    corpora: Corpora, options: TrainOptions, sizing: Sizing, seconds: float, ranks: Ranks
) -> Candidate:
    """Take real steps, at the batch that the size would have, on rows that need no plan."""
    quiet, tokens = SilentConsole(), max(1, sizing.tokens or 0)
    sizing = sizing._replace(tokens=tokens)
    with ranks.independently():
        recipe, tokenizer = fresh_recipe(corpora, options, sizing, ranks, quiet)
        strategy = strategy_for(recipe, options.call, ranks, quiet)
    # Kernels change the speed and so the size, but each size needs trials of its own. Compiling
    # each would take too long.
    steps = (
        tokens // (recipe.data.batch_size * recipe.data.seq_len)
        if seconds >= _SECONDS_FOR_TRIALS
        else 1
    )
    trials = TrialBudget(max(1, steps), may_compile=False)
    trainer = trainer_for(recipe, strategy, options.call, trials, quiet).trainer
    row = trainer.objective.example_row(tokenizer.info.vocab_size // 2)
    rows = strategy.max_local_rows(recipe.data.batch_size)
    batch = {name: tensor.repeat(rows, 1) for name, tensor in row.items()}
    at_least = min(_MOST_TIMED_SECONDS, max(0.01, _TIMED_SHARE * seconds))
    step_seconds = max(ranks.all_gather(time_a_step(trainer, batch, at_least)))
    parameters = count_parameters(trainer.model)
    del trainer
    gc.collect()
    torch.cuda.empty_cache()
    speed = recipe.data.batch_size * recipe.data.seq_len / step_seconds
    passes = recipe.data.useful_passes or math.inf
    if recipe.optimizer.name == "muon" and not options.recipe.branch:
        # The run's own recipe will be regularized for the length that is found here.
        passes = max(passes, useful_passes(recipe.objective.rows_like, math.inf))
    useful = passes * corpora.tokens_of_a_pass
    tokens = int(min(speed * _TRAINING_SHARE * seconds, useful))
    return Candidate(recipe.model.size, parameters, speed, tokens)


def _weights_times_tokens(options: TrainOptions, ranks: Ranks) -> float:
    """Guess how much training the budget buys, from the device's matrix rate."""
    call = options.call
    assert call.budget
    device = choose_device(call.device, ranks)
    precision = likely_precision(device) if call.precision == "auto" else call.precision
    # Training reaches about a quarter of that rate, and takes 6 operations a weight and token.
    return 0.25 * ranks.world_size * call.budget * matrix_rate(device, precision) / 6


def rough_tokens(options: TrainOptions, ranks: Ranks, size: Size) -> float:
    """Guess how far a size gets. The head is left out, so this errs on the high side."""
    return _weights_times_tokens(options, ranks) / _weights(size)


def rough_size(options: TrainOptions, ranks: Ranks, corpus_tokens: float) -> Size:
    """Guess the size from the device and the amount of text, without any model."""
    by_time = math.sqrt(_weights_times_tokens(options, ranks) / _TOKENS_PER_WEIGHT)
    weights = min(by_time, _MOST_WEIGHTS_PER_TOKEN * max(1, corpus_tokens))
    return min(LADDER, key=lambda size: abs(math.log(weights / _weights(size))))


def steps_of_kept_run(run: Run, state: RunState, ledger: TimeLedger, most: int | None) -> int:
    """Return a new length only if more time makes it worth going back to before the decay."""
    assert state.recipe
    if state.budget and ledger.budget.seconds <= state.budget.seconds:
        return state.steps
    scheduler, lines = state.scheduler, read_metrics(run)
    if not lines or lines[-1]["step"] <= scheduler.decay_start:
        return state.steps
    seconds_per_step = seconds_trained(lines, state.recipe) / len(lines)
    steps = scheduler.decay_start + int(_TRAINING_SHARE * ledger.left() / seconds_per_step)
    steps = min(steps, most or steps)
    least = scheduler.schedule.steps_to_decay_from(scheduler.decay_start + 1)
    is_worth_it = steps >= max(least, _WORTH_EXTENDING * state.steps)
    return steps if is_worth_it and run.checkpoint(scheduler.decay_start).is_dir() else state.steps
