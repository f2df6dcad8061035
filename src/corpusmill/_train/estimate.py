"""What a run will take, for the first message and for --dry-run."""

import shutil
import time
from typing import Any

from corpusmill._base.console import Console
from corpusmill._base.units import format_duration, format_size, plural
from corpusmill._train.checkpoints import KEPT
from corpusmill._train.learner import Learner, describe
from corpusmill._train.run import Run
from corpusmill._train.setup import Plan
from corpusmill._train.shards import count_parameters

_MEASURED_FOR = 3.0  # seconds


def parameters(learner: Learner) -> int:
    return count_parameters(learner.model)


def checkpoint_size(learner: Learner) -> int:
    return 12 * parameters(learner)


def _disk(learner: Learner) -> int:
    """The kept checkpoints, the one from before the decay, one being written, and the model."""
    return (KEPT + 2) * checkpoint_size(learner) + 4 * parameters(learner)


def announce(run: Run, plan: Plan, learner: Learner, console: Console) -> None:
    recipe, feed = plan.recipe, plan.feed
    passes = plan.steps * recipe.batch_size / len(feed.rows)
    console.say(
        f"{recipe.model}: {parameters(learner):,} parameters, {describe(learner.choices)}.\n"
        f"{plural(plan.steps, 'step')} of {plural(recipe.batch_size, 'row')} of {recipe.seq_len:,} "
        f"tokens: {passes:.3g} passes over {plural(len(feed.rows), 'row')}."
    )
    for rows, rate in zip(feed.rows.parts, feed.rows.rates, strict=True):
        name, account = rows.documents.folder, rows.source.plan.account
        if len(feed.rows.parts) > 1:
            its = plan.steps * recipe.batch_size * float(rate) / len(rows)
            console.say(f"  {name}: {float(rate):.1%} of the rows, {its:.3g} passes over it.")
        if losses := account.losses():
            tell = console.warn if account.is_heavy_loss() else console.say
            tell(f"in {name}, {losses}. `corpusmill show` tells more.")
    if feed.validation is None and recipe.validation_fraction:
        console.say(
            "No document fell into the validation split, so no validation loss is measured."
        )
    there = next(path for path in (run.path, *run.path.parents) if path.exists())
    held = sum(path.stat().st_size for path in run.checkpoints.glob("*/*"))
    if (free := shutil.disk_usage(there).free) + held < _disk(learner):
        console.warn(
            f"checkpoints and the model need up to {format_size(_disk(learner))}, and the disk "
            f"has {format_size(free)} free. Make room, or name another --out."
        )


def dry_run(
    plan: Plan, learner: Learner, done: int, memory: int, console: Console
) -> dict[str, Any]:
    """Time real steps. Where a step has many micro-batches, two of them stand for the rest."""
    strategy = plan.strategy
    batch, size = plan.feed.batch(done + 1), strategy.most(plan.recipe.batch_size)
    rows = min(size, 2 * learner.choices.micro_batch_size)
    part = {name: tensor[:rows] for name, tensor in batch.items()}
    learner.step(part, 1, 0.0)  # the first one also allocates
    passes = whole = 0.0
    count = 0
    while strategy.ranks.any(whole < _MEASURED_FOR / 2):
        began = time.monotonic()
        learner.gradient(part, 1)
        middle = time.monotonic()
        learner.step(part, 1, 0.0)
        passes, whole, count = passes + middle - began, whole + time.monotonic() - middle, count + 1
    a_step = (whole + passes * (size / rows - 1)) / count
    left = (plan.steps - done) * a_step
    speed = strategy.total(int(batch["attention_mask"].sum())) / a_step
    each = " on each rank" if strategy.name else ""
    console.say(
        f"Memory: about {format_size(memory)} for the model, its optimizer and its activations"
        f"{each}.\n"
        f"Disk: up to {format_size(_disk(learner))}; "
        f"a checkpoint is {format_size(checkpoint_size(learner))}.\n"
        f"Time: {format_duration(left)} for {plural(plan.steps - done, 'step')}, "
        f"measured at {speed:,.0f} tokens/s. Nothing was trained."
    )
    return {"memory": memory, "disk": _disk(learner), "seconds": left, "tokens_per_second": speed}
